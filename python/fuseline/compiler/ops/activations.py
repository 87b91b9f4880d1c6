"""Activation functions."""

import math
from functools import partial

from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.pointwise import elementwise, pointwise
from fuseline.compiler.ops.registry import Result, lowers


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
    return apply("quick_div", 1, 1 + apply("exp", -x))


@pointwise("silu")
def silu(x: Scalar) -> Scalar:
    return apply("quick_div", x, 1 + apply("exp", -x))


def gelu_erf(x: Scalar) -> Scalar:
    return x * apply("normal_cdf", x)


def gelu_tanh(x: Scalar) -> Scalar:
    return x * 0.5 * (1 + apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))


@lowers("gelu")
def gelu(out: Result, x: Value, *, approximate: str = "none") -> Value:
    return elementwise(out, gelu_tanh if approximate == "tanh" else gelu_erf, x)


pointwise("relu6")(lambda x: apply("minimum", relu(x), 6))
pointwise("leaky_relu", "_prelu_kernel")(lambda x, slope: where(x > 0, x, x * slope))
pointwise("threshold", jumps=True)(lambda x, least, fill: where(x <= least, fill, x))
pointwise("hardswish")(lambda x: x * hardsigmoid(x))
pointwise("mish")(lambda x: x * apply("tanh", apply("log1p", apply("exp", x))))


@pointwise("hardsigmoid")
def hardsigmoid(x: Scalar) -> Scalar:
    return apply("minimum", relu(x + 3), 6) / 6


@pointwise("elu")
def elu(x: Scalar, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Scalar:
    return where(x > 0, x * scale, apply("expm1", x * input_scale) * (alpha * scale))


@pointwise("softplus")
def softplus(x: Scalar, beta: Scalar, threshold: Scalar) -> Scalar:
    return where(x * beta > threshold, x, apply("log1p", apply("exp", x * beta)) / beta)
