"""Special functions, for distributions and windows. Their series end at float32's precision."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.pointwise import is_nan, stepwise
from fuseline.compiler.ops.registry import Result, UnsupportedError, lowers

Function = Callable[[Scalar], Scalar]

_ASYMPTOTIC = 8  # from where Stirling's series is good
_EULER, _ROOT_PI = 0.5772156649015329, math.sqrt(math.pi)
_ORDERS = torch.arange(2, 13, dtype=torch.float64, device="cpu")
# Of log gamma about 2, from the first power on.
_TAYLOR = [1 - _EULER, *((-1) ** _ORDERS * torch.special.zeta(_ORDERS, 2) / _ORDERS).tolist()]


def _special(*operators: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        def lowering(out: Result, x: Value) -> Value:
            if out.dtype is DType.FLOAT64:
                raise UnsupportedError("its series is too short for float64")
            return stepwise(out, function, x)

        lowers(*operators)(lowering)
        return function

    return register


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """From the constant upwards."""
    first, *rest = coefficients
    return _polynomial(x, rest) * x + first if rest else sc.const(first, x.dtype)


def _log(x: Scalar) -> Scalar:
    return apply("log", x)


@_special("lgamma")
def _log_gamma(x: Scalar) -> Scalar:
    """A small argument is brought within a half of 2, so that both zeros keep their digits."""
    y = apply("abs", x)
    whole = apply("rint", y)
    product = where(whole < 1, y * (1 + y), where(whole < 2, y, 1))
    for n in range(1, _ASYMPTOTIC - 1):
        product = product * where(whole - 2 >= n, y - n, 1)
    near = _polynomial(y - whole, _TAYLOR) * (y - whole) + where(
        whole < 2, -1, sc.const(1, y.dtype)
    ) * _log(product)
    series = _polynomial(1 / (y * y), [1 / 12, -1 / 360, 1 / 1260]) / y
    far = (y - 0.5) * (_log(y) - 1) + (math.log(math.tau) - 1) / 2 + series
    positive = where(y < _ASYMPTOTIC, near, far)
    sine = apply("abs", apply("sin", (y - whole) * math.pi))
    reflected = math.log(math.pi) - _log(y) - _log(sine) - positive
    return where(apply("eq", y, math.inf), y, where(x < 0, reflected, positive))


@_special("digamma")
def _digamma(x: Scalar) -> Scalar:
    y, part = where(x < 0, 1 - x, x), x - apply("rint", x)
    z = y + _ASYMPTOTIC
    found = _log(z) - 0.5 / z - _polynomial(1 / (z * z), [0, 1 / 12, -1 / 120, 1 / 252])
    for n in reversed(range(_ASYMPTOTIC)):
        found = found - 1 / (y + n if n else y)
    reflected = where(
        apply("eq", part, 0), math.nan, found - math.pi / apply("tan", part * math.pi)
    )
    return where(x < 0, reflected, found)


@_special("special_erfcx")
def _scaled_erfc(x: Scalar) -> Scalar:
    """From 3 on, by Laplace's continued fraction."""
    fraction = x
    for n in range(10, 0, -1):
        fraction = x + (n / 2) / fraction
    return where(x < 3, apply("exp", x * x) * apply("erfc", x), 1 / _ROOT_PI / fraction)


@_special("special_log_ndtr")
def _log_of_normal_cdf(x: Scalar) -> Scalar:
    t = x * math.sqrt(0.5)
    return where(x < -1, _log(_scaled_erfc(-t) / 2) - t * t, apply("log1p", -apply("erfc", t) / 2))


def _inverse_erf(y: Scalar, rest: Scalar) -> Scalar:
    """By Newton's method. `rest` is 1 - |y|, with the digits that it has in the tails."""
    size, log = apply("abs", y), _log(rest)
    near, far = size * (_ROOT_PI / 2), apply("sqrt", -log) * 0.8
    for _ in range(4):
        near = near - (apply("erf", near) - size) * apply("exp", near * near) * (_ROOT_PI / 2)
        scaled = _scaled_erfc(far)
        far = far + (_log(scaled) - far * far - log) * scaled * (_ROOT_PI / 2)
    return apply("copysign", where(apply("eq", rest, 0), math.inf, where(size < 0.5, near, far)), y)


_special("erfinv")(lambda y: _inverse_erf(y, 1 - apply("abs", y)))
_special("special_ndtri")(
    lambda p: _inverse_erf(2 * p - 1, 2 * apply("minimum", p, 1 - p)) * math.sqrt(2)
)


def _bessel(order: int, x: Scalar, *, scaled: bool) -> Scalar:
    """Modified, and of the first kind: by its power series, and from 10 on by Hankel's."""
    y, square = apply("abs", x), x * x / 4
    near = far = sc.const(1, x.dtype)
    for k in range(18, 0, -1):
        near = 1 + near * square * (1 / (k * (k + order)))
    for k in range(8, 0, -1):
        far = 1 + far * (((2 * k - 1) ** 2 - 4 * order) / (8 * k)) / y
    near, far = near * y / 2 if order else near, far / math.sqrt(math.tau) / apply("sqrt", y)
    if scaled:
        found = where(y < 10, near * apply("exp", -y), far)
    else:
        found = where(y < 10, near, far * apply("exp", y))
    return apply("copysign", found, x) if order else found


_special("i0", "special_modified_bessel_i0")(partial(_bessel, 0, scaled=False))
_special("special_i1", "special_modified_bessel_i1")(partial(_bessel, 1, scaled=False))
_special("special_i0e")(partial(_bessel, 0, scaled=True))
_special("special_i1e")(partial(_bessel, 1, scaled=True))


@lowers("angle")
def _angle(out: Result, x: Value) -> Value:
    return stepwise(
        out, lambda y: where(is_nan(y), y, where(y < 0, math.pi, sc.const(0, y.dtype))), x
    )
