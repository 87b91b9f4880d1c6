"""Operators that compute each element from the same element of their broadcast operands."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fuseline.ir import scalar as sc
from fuseline.ir.build import broadcast_at, loop
from fuseline.ir.dtype import DType
from fuseline.ir.graph import Value
from fuseline.ir.index import Index
from fuseline.ir.scalar import Scalar, apply, where
from fuseline.kernels.constants import dtype_of, number, torch_dtype
from fuseline.plugins.registry import Result, reads

Argument = Value | Index | float
Formula = Callable[..., Scalar]


def operand(x: Argument, indices: tuple[Index, ...], dtype: DType) -> Scalar:
    return sc.cast(broadcast_at(x, indices), dtype) if isinstance(x, Value) else number(x, dtype)


def as_stored(x: Value) -> Value:
    """`x` rounded to its type even where it is fused, for a reader that jumps at some value.

    Such a reader must see what eager does, and the same number as any other dispatch.
    """
    if not x.dtype.is_narrow_float:
        return x
    return loop(x.shape, x.dtype, lambda *i: sc.rounded(broadcast_at(x, i), x.dtype))


def elementwise(out: Result, formula: Formula, *args: Any) -> Value:
    """`formula` of the arguments in the result's type. Strings and None pass as they are."""

    def body(*i: Index) -> Scalar:
        return formula(
            *(x if x is None or isinstance(x, str) else operand(x, i, out.dtype) for x in args)
        )

    return loop(out.shape, out.dtype, body)


def stepwise(out: Result, formula: Formula, *args: Any) -> Value:
    """`elementwise`, for a formula with jumps."""
    return elementwise(out, formula, *(as_stored(x) if isinstance(x, Value) else x for x in args))


def pointwise(*operators: str, jumps: bool = False) -> Callable[[Formula], Formula]:
    """Register a formula whose arguments are an operator's positional ones."""

    def register(formula: Formula) -> Formula:
        build = stepwise if jumps else elementwise
        reads(*operators)(lambda out, *args: build(out, formula, *args))
        return formula

    return register


def convert(x: Value, dtype: DType) -> Value:
    """A cast that rounds, even when it is fused."""
    if x.dtype is dtype:
        return x
    x = x if dtype.is_float else as_stored(x)
    return loop(x.shape, dtype, lambda *i: sc.rounded(broadcast_at(x, i), dtype))


@reads("to", "_to_copy", "type_as", "prims::convert_element_type")
def _to(out: Result, x: Value, *_: Any) -> Value:
    return convert(x, out.dtype)


@reads("copy.default", "fill.Tensor")
def _copy(out: Result, _old: Value, new: Value, *_: Any) -> Value:
    return elementwise(out, lambda x: x, convert(new, out.dtype))


for _name in (
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
    *("neg", "abs", "maximum", "minimum", "mul"),
):
    pointwise(_name)(partial(apply, _name))


def _logical(name: str, out: Result, *args: Value) -> Value:
    truths = (convert(x, DType.BOOL) for x in args)
    return convert(
        elementwise(Result(out.shape, DType.BOOL), partial(apply, name), *truths), out.dtype
    )


for _name in ("and", "or", "xor", "not"):
    pointwise(f"bitwise_{_name}", f"__{_name}__")(partial(apply, _name))
    reads(f"logical_{_name}")(partial(_logical, _name))

pointwise("reciprocal")(lambda x: 1 / x)
pointwise("square")(lambda x: x * x)


def _whole(name: str, x: Scalar) -> Scalar:
    return apply(name, x) if x.dtype.is_float else x


for _name in ("floor", "ceil", "trunc"):
    pointwise(_name, jumps=True)(partial(_whole, _name))
pointwise("round.default", jumps=True)(partial(_whole, "rint"))


@reads("add.Tensor", "add.Scalar")
def add(out: Result, a: Argument, b: Argument, scale: float = 1, *, alpha: float = 1) -> Value:
    return elementwise(out, lambda x, y, k: x + y * k, a, b, scale * alpha)


@reads("sub.Tensor", "sub.Scalar")
def sub(out: Result, a: Argument, b: Argument, scale: float = 1, *, alpha: float = 1) -> Value:
    return elementwise(out, lambda x, y, k: x - y * k, a, b, scale * alpha)


@reads("rsub")
def rsub(out: Result, a: Argument, b: Argument, scale: float = 1, *, alpha: float = 1) -> Value:
    return sub(out, b, a, scale * alpha)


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


@reads("div", "true_divide")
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


@pointwise("relu")
def relu(x: Scalar) -> Scalar:
    return apply("maximum", x, 0)


@pointwise("clamp", "clamp_min", "hardtanh")
def clamp(x: Scalar, least: Scalar | None, greatest: Scalar | None = None) -> Scalar:
    x = x if least is None else apply("maximum", x, least)
    return x if greatest is None else apply("minimum", x, greatest)


pointwise("clamp_max")(partial(apply, "minimum"))


@pointwise("sigmoid")
def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + apply("exp", -x))


@pointwise("silu")
def silu(x: Scalar) -> Scalar:
    return x / (1 + apply("exp", -x))


def gelu_erf(x: Scalar) -> Scalar:
    return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


def gelu_tanh(x: Scalar) -> Scalar:
    return x * 0.5 * (1 + apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))


@reads("gelu")
def gelu(out: Result, x: Value, *, approximate: str = "none") -> Value:
    return elementwise(out, gelu_tanh if approximate == "tanh" else gelu_erf, x)


def _common_type(a: Argument, b: Argument) -> DType:
    def stand_in(x: Argument) -> Any:
        if isinstance(x, Value):
            return torch.empty([1] * min(x.rank, 1), dtype=torch_dtype(x.dtype), device="meta")
        return x if isinstance(x, int | float) else 1

    return dtype_of(torch.result_type(stand_in(a), stand_in(b)))


def _compare(formula: Formula, out: Result, *args: Argument) -> Value:
    common = _common_type(*args)

    def side(x: Argument, i: tuple[Index, ...]) -> Scalar:
        return sc.rounded(operand(as_stored(x) if isinstance(x, Value) else x, i, common), common)

    def body(*i: Index) -> Scalar:
        return sc.cast(formula(*(side(x, i) for x in args)), out.dtype)

    return loop(out.shape, out.dtype, body)


for _name in ("lt", "le", "gt", "ge"):
    reads(_name)(partial(_compare, getattr(operator, _name)))
for _name in ("eq", "ne"):
    reads(_name)(partial(_compare, partial(apply, _name)))


@reads("isnan")
def isnan(out: Result, x: Value) -> Value:
    return _compare(partial(apply, "ne"), out, x, x)


@reads("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def select(out: Result, condition: Value, a: Argument, b: Argument) -> Value:
    def branch(x: Argument, i: tuple[Index, ...]) -> Scalar:
        element = operand(x, i, out.dtype)
        return element if isinstance(x, Value) else sc.rounded(element, out.dtype)

    def body(*i: Index) -> Scalar:
        return where(operand(condition, i, DType.BOOL), branch(a, i), branch(b, i))

    return loop(out.shape, out.dtype, body)


@reads("masked_fill")
def masked_fill(out: Result, x: Value, mask: Value, fill: Argument) -> Value:
    return select(out, mask, fill, x)
