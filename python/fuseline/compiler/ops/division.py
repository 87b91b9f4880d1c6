"""Quotients, remainders and powers, for floats and for integers."""

import operator

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.pointwise import Argument, elementwise, pointwise, stepwise
from fuseline.compiler.ops.registry import Result, lowers


def _truncated_divide(a: Scalar, b: Scalar) -> Scalar:
    if a.dtype.is_float:
        return apply("trunc", a / b)
    # The hardware traps on a zero divisor, and on the least integer over -1.
    negates, defined = apply("eq", sc.cast(b, DType.INT64), -1), sc.checked(apply("ne", b, 0))
    return where(negates, -a, a / where(negates | ~defined, 1, b))


@pointwise("fmod", jumps=True)
def fmod(a: Scalar, b: Scalar) -> Scalar:
    return apply("fmod", a, b) if a.dtype.is_float else a - _truncated_divide(a, b) * b


def _rounds_up(rest: Scalar, b: Scalar) -> Scalar:
    """Whether truncation, which left `rest`, gave a quotient above the floor."""
    return apply("ne", rest, 0) & apply("ne", rest < 0, b < 0)


@pointwise("remainder", jumps=True)
def remainder(a: Scalar, b: Scalar) -> Scalar:
    rest = fmod(a, b)
    return where(_rounds_up(rest, b), rest + b, rest)


@pointwise("floor_divide", jumps=True)
def floor_divide(a: Scalar, b: Scalar) -> Scalar:
    rest = fmod(a, b)
    quotient = apply("rint", (a - rest) / b) if a.dtype.is_float else _truncated_divide(a, b)
    floor = where(_rounds_up(rest, b), quotient - 1, quotient)
    return where(apply("eq", b, 0), a / b, floor) if a.dtype.is_float else floor


@lowers("div", "true_divide")
def div(out: Result, a: Argument, b: Argument, *, rounding_mode: str | None = None) -> Value:
    formulas = {None: operator.truediv, "trunc": _truncated_divide, "floor": floor_divide}
    return (stepwise if rounding_mode else elementwise)(out, formulas[rounding_mode], a, b)


@pointwise("pow")
def power(x: Scalar, exponent: Scalar) -> Scalar:
    known = exponent.attr if exponent.op == "const" else None
    if known in (1, 2, 3):
        return x if known == 1 else x * x if known == 2 else x * x * x
    if not x.dtype.is_float:
        return _integer_power(x, exponent)
    if known in (-1, -2):
        return 1 / power(x, sc.const(-known, x.dtype))
    if known in (0.5, -0.5):
        return apply("sqrt" if known > 0 else "rsqrt", x)
    return apply("pow", x, exponent)


def _integer_power(x: Scalar, exponent: Scalar) -> Scalar:
    """By squaring. A negative power of anything but 1 and -1 truncates to 0."""
    result, square = sc.const(1, x.dtype), x
    for bit in range(8 * x.dtype.itemsize):
        result = where(apply("ne", exponent & (1 << bit), 0), result * square, result)
        square = square * square
    return where((exponent < 0) & apply("ne", apply("abs", x), 1), 0, result)
