"""Operators that compute each element from the same element of their broadcast operands."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import broadcast_at, loop
from fuseline.compiler.ir.deferred import Deferred, number
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.registry import Result, lowers

Argument = Value | Index | Deferred | float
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
        lowers(*operators)(lambda out, *args: build(out, formula, *args))
        return formula

    return register


def convert(x: Value, dtype: DType) -> Value:
    """A cast that rounds, even when it is fused."""
    if x.dtype is dtype:
        return x
    x = x if dtype.is_float else as_stored(x)
    return loop(x.shape, dtype, lambda *i: sc.rounded(broadcast_at(x, i), dtype))


@lowers("to", "_to_copy", "type_as", "prims::convert_element_type")
def _to(out: Result, x: Value, *_: Any) -> Value:
    return convert(x, out.dtype)


@lowers("copy.default", "fill.Tensor")
def _copy(out: Result, _old: Value, new: Value, *_: Any) -> Value:
    return elementwise(out, lambda x: x, convert(new, out.dtype))


for _name in (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh", "copysign", "neg", "maximum", "minimum", "mul"),
):
    pointwise(_name)(partial(apply, _name))


def _logical(name: str, out: Result, *args: Value) -> Value:
    truths = (convert(x, DType.BOOL) for x in args)
    return convert(
        elementwise(Result(out.shape, DType.BOOL), partial(apply, name), *truths), out.dtype
    )


for _name in ("and", "or", "xor", "not"):
    pointwise(f"bitwise_{_name}", f"__{_name}__")(partial(apply, _name))
    lowers(f"logical_{_name}")(partial(_logical, _name))

pointwise("abs")(lambda x: apply("abs", x) if x.dtype.is_float else where(x < 0, -x, x))
pointwise("reciprocal")(lambda x: 1 / x)
pointwise("square")(lambda x: x * x)


def _whole(name: str, x: Scalar) -> Scalar:
    return apply(name, x) if x.dtype.is_float else x


for _name in ("floor", "ceil", "trunc"):
    pointwise(_name, jumps=True)(partial(_whole, _name))
pointwise("round.default", jumps=True)(partial(_whole, "rint"))


@lowers("round.decimals")
def _round(out: Result, x: Value, *, decimals: int) -> Value:
    def formula(a: Scalar) -> Scalar:
        unit = 10.0 ** abs(decimals)
        return apply("rint", a * unit) / unit if decimals >= 0 else apply("rint", a / unit) * unit

    return stepwise(out, formula, x)


@pointwise("sign", "sgn", jumps=True)
def sign(x: Scalar) -> Scalar:
    return x if x.dtype is DType.BOOL else sc.cast(x > 0, x.dtype) - sc.cast(x < 0, x.dtype)


def is_nan(x: Scalar) -> Scalar:
    return apply("ne", x, x) if x.dtype.is_float else ~sc.TRUE


def _ignoring_nan(name: str, a: Scalar, b: Scalar) -> Scalar:
    return where(is_nan(a), b, where(is_nan(b), a, apply(name, a, b)))


pointwise("fmax")(partial(_ignoring_nan, "maximum"))
pointwise("fmin")(partial(_ignoring_nan, "minimum"))


@pointwise("hypot")
def hypot(a: Scalar, b: Scalar) -> Scalar:
    """Scaled by the larger, so that no square overflows."""
    a, b = apply("abs", a), apply("abs", b)
    large, small = apply("maximum", a, b), apply("minimum", a, b)
    ratio = where(apply("eq", large, 0), 0, small / large)
    infinite = apply("eq", a, math.inf) | apply("eq", b, math.inf)
    return where(infinite, math.inf, large * apply("sqrt", 1 + ratio * ratio))


@pointwise("logaddexp")
def logaddexp(a: Scalar, b: Scalar) -> Scalar:
    gap = where(apply("eq", a, b), 0, apply("abs", a - b))  # of equal infinities too
    return apply("maximum", a, b) + apply("log1p", apply("exp", -gap))


def _shift(name: str, x: Scalar, count: Scalar) -> Scalar:
    """C leaves a count outside the width undefined. PyTorch shifts everything out."""
    last = 8 * x.dtype.itemsize - 1
    fits = (count >= 0) & (count <= last)
    shifted = apply(name, x, where(fits, count, last))
    keeps_sign = name == "shift_right" and x.dtype is not DType.UINT8
    return shifted if keeps_sign else where(fits, shifted, 0)


pointwise("bitwise_left_shift", "__lshift__")(partial(_shift, "shift_left"))
pointwise("bitwise_right_shift", "__rshift__")(partial(_shift, "shift_right"))


@lowers("add.Tensor", "add.Scalar")
def add(out: Result, a: Argument, b: Argument, scale: float = 1, *, alpha: float = 1) -> Value:
    return elementwise(out, lambda x, y, k: x + y * k, a, b, alpha if scale == 1 else scale)


@lowers("sub.Tensor", "sub.Scalar")
def sub(out: Result, a: Argument, b: Argument, scale: float = 1, *, alpha: float = 1) -> Value:
    return elementwise(out, lambda x, y, k: x - y * k, a, b, alpha if scale == 1 else scale)


@lowers("rsub")
def rsub(out: Result, a: Argument, b: Argument, scale: float = 1, *, alpha: float = 1) -> Value:
    return sub(out, b, a, scale, alpha=alpha)
