"""Normalisation."""

from collections.abc import Sequence
from typing import Any

import torch

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply
from fuseline.compiler.ir.weight import Transform
from fuseline.compiler.ops.constants import constant, is_known, torch_dtype, weights_in
from fuseline.compiler.ops.pointwise import elementwise
from fuseline.compiler.ops.reductions import mean, widened
from fuseline.compiler.ops.registry import Result, UnsupportedError, lowers
from fuseline.compiler.ops.spatial_moments import centres_and_factors, is_spread
from fuseline.compiler.ops.views import narrow, reshape
from fuseline.errors import FuselineError


def in_training(layer: str) -> FuselineError:
    return FuselineError(
        f"the model is in training mode, where {layer}. Call model.eval() before compiling."
    )


@lowers("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "native_dropout")
def dropout(_out: Result, x: Value, probability: float, training: bool | None) -> list[Value]:
    if probability > 0 and training is not False:
        raise in_training("dropout is random")
    return [x]


def _affine(x: Scalar, weight: Scalar | None, bias: Scalar | None = None) -> Scalar:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _mean_square(x: Value, dims: Sequence[int]) -> Value:
    return mean(widened(x, lambda a: a * a), dims)


def _factor(square: Value, eps: float) -> Value:
    return widened(square, lambda a: apply("rsqrt", a + eps))


def _standardise(x: Value, dims: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    """With the mean and the factor. It takes two passes, as one would cancel badly.

    The second also finds the first one's error, which the factor of an even row would magnify.
    """
    centre = mean(x, dims)
    centred = widened(x, lambda a, m: a - m, centre)
    rest, square = mean(centred, dims), _mean_square(centred, dims)

    def variance(s: Scalar, m: Scalar) -> Scalar:
        """One that has overflowed stays infinite."""
        largest = torch.finfo(torch_dtype(s.dtype)).max
        return apply("maximum", s - apply("minimum", m * m, largest), 0)

    factor = _factor(widened(square, variance, rest), eps)
    return widened(centred, lambda a, m, k: (a - m) * k, rest, factor), centre, factor


@lowers("layer_norm", "native_layer_norm")
def layer_norm(
    out: Result, x: Value, shape: list[Index], weight: Any, bias: Any, eps: float, *_: Any
) -> list[Value]:
    unit, *statistics = _standardise(x, range(-len(shape), 0), eps)
    return [elementwise(out, _affine, unit, weight, bias), *statistics]


@lowers("rms_norm")
def rms_norm(out: Result, x: Value, shape: list[Index], weight: Any, eps: float | None) -> Value:
    eps = torch.finfo(torch_dtype(x.dtype.compute)).eps if eps is None else eps
    factor = _factor(_mean_square(x, range(-len(shape), 0)), eps)
    return elementwise(out, _affine, widened(x, lambda a, k: a * k, factor), weight)


def _per_channel(x: Value, *parameters: Value | None) -> list[Value | None]:
    return [p and reshape(p, [p.size, *[1] * (x.rank - 2)]) for p in parameters]


@lowers("group_norm")
def group_norm(
    out: Result, x: Value, groups: int, weight: Any, bias: Any, eps: float, *_: Any
) -> list[Value]:
    if is_spread(x):
        both = centres_and_factors(x, groups, eps)
        centre, factor = (reshape(y, [*y.shape, *[1] * (x.rank - 2)]) for y in both)
        unit = widened(x, lambda a, m, k: (a - m) * k, centre, factor)
        result = elementwise(out, _affine, unit, *_per_channel(x, weight, bias))
        return [result, *(narrow(y, 1, 0, groups, x.shape[1] // groups) for y in both)]
    grouped = reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    unit, *statistics = _standardise(grouped, range(2, grouped.rank), eps)
    result = elementwise(out, _affine, reshape(unit, x.shape), *_per_channel(x, weight, bias))
    return [result, *(reshape(y, y.shape[:2]) for y in statistics)]


@lowers("native_group_norm")
def _native_group_norm(out: Result, x: Value, weight: Any, bias: Any, *args: Any) -> list[Value]:
    return group_norm(out, x, args[-2], weight, bias, args[-1])


@lowers("instance_norm")
def _instance_norm(out: Result, x: Value, weight: Any, bias: Any, *args: Any) -> list[Value]:
    centre, variance, uses_input, momentum, eps = args[:5]
    if not uses_input:
        return _frozen_batch_norm(out, x, weight, bias, centre, variance, momentum, eps)
    if centre is not None:
        raise in_training("instance norm changes its statistics")
    if not isinstance(x.shape[1], int):
        raise UnsupportedError("its channels are dynamic")
    return group_norm(out, x, x.shape[1], weight, bias, eps)[:1]


def _folded_statistics(parameters: Sequence[Any], eps: float, dtype: torch.dtype) -> list[Any]:
    weight, bias, centre, variance = parameters
    factor = (variance.double() + eps).rsqrt() * (1 if weight is None else weight)
    return [factor.to(dtype), ((0 if bias is None else bias) - centre * factor).to(dtype)]


def _scale_and_shift(parameters: Sequence[Any], eps: float, dtype: DType) -> tuple[Value, Value]:
    """Batch norm as `x * scale + shift`, which a pass can fold into a convolution."""
    weight, bias, centre, variance = parameters
    if not all(is_known(x) for x in parameters if x is not None):
        out = Result(variance.shape, dtype)
        scale = elementwise(out, lambda v, w: _affine(apply("rsqrt", v + eps), w), variance, weight)
        return scale, elementwise(out, lambda m, k, b: _affine(-m, k, b), centre, scale, bias)
    both = Transform(_folded_statistics, weights_in(parameters), eps, torch_dtype(dtype))
    scale, shift = (constant(both.result(variance.shape, torch_dtype(dtype), n)) for n in (0, 1))
    return scale, shift


@lowers("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(out: Result, x: Value, *args: Any) -> list[Value]:
    *parameters, _momentum, eps = args
    scale, shift = _scale_and_shift(parameters, eps, out.dtype.compute)

    def body(*i: Index) -> Scalar:
        return sc.cast(at(x, *i), out.dtype) * at(scale, i[1]) + at(shift, i[1])

    return [loop(out.shape, out.dtype, body)]


@lowers("batch_norm", "native_batch_norm", "_native_batch_norm_legit_functional")
def batch_norm(out: Result, x: Value, *args: Any) -> list[Value]:
    weight, bias, centre, variance, training, momentum, eps = args[:7]
    if not training:
        return _frozen_batch_norm(out, x, weight, bias, centre, variance, momentum, eps)
    if centre is not None:
        raise in_training("batch norm changes its statistics")
    return _batch_statistics(out, x, weight, bias, training, momentum, eps)


@lowers("_native_batch_norm_legit.no_stats")
def _batch_statistics(out: Result, x: Value, weight: Any, bias: Any, *args: Any) -> list[Value]:
    training, _momentum, eps = args
    if not training:
        raise UnsupportedError("batch norm needs statistics")
    unit, *statistics = _standardise(x, [0, *range(2, x.rank)], eps)
    result = elementwise(out, _affine, unit, *_per_channel(x, weight, bias))
    return [result, *(reshape(y, [y.size]) for y in statistics)]
