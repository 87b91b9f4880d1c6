"""Reductions and softmax."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, broadcast_at, loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply
from fuseline.compiler.ops.constants import constant
from fuseline.compiler.ops.division import power
from fuseline.compiler.ops.pointwise import convert, elementwise, is_nan
from fuseline.compiler.ops.registry import Result, UnsupportedError, lowers
from fuseline.compiler.ops.views import axis, reshape

Dims = Sequence[int] | int | None


def _dims(x: Value, dims: Dims) -> list[int]:
    """Dimensions in order. As in PyTorch, naming none means all."""
    named = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted({axis(dim, x.rank) for dim in named}) if x.rank else []


def widened(x: Value, formula: Callable[..., Scalar], *others: Value) -> Value:
    """An intermediate of an operator, which is never rounded to a narrow float."""
    return elementwise(Result(x.shape, x.dtype.compute), formula, x, *others)


def reduce(combiner: str, x: Value, dims: Dims) -> Value:
    """Combine along `dims`, which stay with size 1."""
    over = _dims(x, dims)

    def body(*i: Index) -> Scalar:
        def element(*k: Index) -> Scalar:
            return at(x, *(k[over.index(d)] if d in over else i[d] for d in range(x.rank)))

        return sc.combine("reduce", combiner, [x.shape[d] for d in over], element)

    return loop([1 if d in over else n for d, n in enumerate(x.shape)], x.dtype.compute, body)


def count(x: Value, dims: Dims) -> Index:
    return ix.product(x.shape[d] for d in _dims(x, dims))


def mean(x: Value, dims: Dims) -> Value:
    size = sc.of_index(count(x, dims), x.dtype)
    return widened(reduce("add", x, dims), lambda total: total / size)


def finish(out: Result, result: Value) -> Value:
    return elementwise(out, lambda x: x, reshape(result, out.shape))


def _reduction(combiner: str, out: Result, x: Value, dims: Dims = None, *_: Any) -> Value:
    return finish(out, reduce(combiner, convert(x, out.dtype), dims))


lowers("sum")(partial(_reduction, "add"))
lowers("prod")(partial(_reduction, "mul"))
lowers("amax", "max.default")(partial(_reduction, "maximum"))
lowers("amin", "min.default")(partial(_reduction, "minimum"))


def _logical(combiner: str, out: Result, x: Value, dims: Dims = None, *_: Any) -> Value:
    truth = convert(x, DType.BOOL)
    return finish(out, truth if dims == [] else reduce(combiner, truth, dims))


lowers("any")(partial(_logical, "maximum"))
lowers("all")(partial(_logical, "minimum"))


@lowers("mean")
def _mean(out: Result, x: Value, dims: Dims = None, *_: Any) -> Value:
    return finish(out, mean(convert(x, out.dtype), dims))


def position_of(combiner: str, x: Value, dim: int) -> Value:
    """The first position of the extreme, or of a NaN."""
    extreme = reduce(combiner, x, dim)

    def candidate(*i: Index) -> Scalar:
        here = sc.rounded(at(x, *i), x.dtype)
        found = apply("eq", here, sc.rounded(broadcast_at(extreme, i), x.dtype)) | is_nan(here)
        return sc.where(found, sc.of_index(i[dim]), sc.of_index(x.shape[dim] - 1))

    return reduce("minimum", loop(x.shape, DType.INT64, candidate), dim)


def _position(combiner: str, out: Result, x: Value, dim: int | None, *_: Any) -> Value:
    x = reshape(x, [x.size]) if dim is None or not x.rank else x
    return finish(out, position_of(combiner, x, axis(dim or 0, x.rank)))


lowers("argmax")(partial(_position, "maximum"))
lowers("argmin")(partial(_position, "minimum"))


def _extreme(combiner: str, out: Result, x: Value, dim: int, *_: Any) -> list[Value]:
    positions = _position(combiner, Result(out.shape, DType.INT64), x, dim)
    return [_reduction(combiner, out, x, dim), positions]


lowers("max.dim")(partial(_extreme, "maximum"))
lowers("min.dim")(partial(_extreme, "minimum"))


def _spread(
    root: bool, out: Result, x: Value, dims: Dims, *, correction: float | None = None
) -> list[Value]:
    """The variance or its root, and the mean."""
    centre = mean(x, dims)
    squares = reduce("add", widened(x, lambda a, m: (a - m) * (a - m), centre), dims)
    freedom = sc.of_index(count(x, dims), x.dtype) - (1 if correction is None else correction)
    variance = widened(squares, lambda total: total / apply("maximum", freedom, 0))
    spread = widened(variance, partial(apply, "sqrt")) if root else variance
    return [finish(out, spread), finish(out, centre)]


lowers("var.correction", "var_mean.correction")(partial(_spread, False))
lowers("std.correction", "std_mean.correction")(partial(_spread, True))


def norm(x: Value, order: float, dims: Dims) -> Value:
    sizes = widened(x, partial(apply, "abs"))
    if math.isinf(order):
        largest = widened(reduce("maximum", sizes, dims), lambda a: apply("maximum", a, 0))
        return largest if order > 0 else reduce("minimum", sizes, dims)
    if order == 0:
        return reduce("add", widened(x, lambda a: sc.cast(apply("ne", a, 0), a.dtype)), dims)
    total = reduce("add", widened(sizes, lambda a: power(a, sc.const(order, a.dtype))), dims)
    return widened(total, lambda a: power(a, sc.const(1 / order, a.dtype)))


@lowers("linalg_vector_norm")
def _vector_norm(out: Result, x: Value, order: float, dims: Dims, *_: Any) -> Value:
    return finish(out, norm(convert(x, out.dtype), order, dims))


@lowers("_cdist_forward")
def _distances(out: Result, a: Value, b: Value, order: float, *_: Any) -> Value:
    def gap(*i: Index) -> Scalar:
        *batch, m, n, k = i
        return broadcast_at(a, (*batch, m, k)) - broadcast_at(b, (*batch, n, k))

    return finish(out, norm(loop((*out.shape, a.shape[-1]), out.dtype.compute, gap), order, -1))


@lowers("_pdist_forward")
def _pair_distances(out: Result, x: Value, order: float) -> Value:
    rows = x.shape[0]
    if not isinstance(rows, int):
        raise UnsupportedError("the number of rows must be static")
    pairs = constant(torch.triu_indices(rows, rows, 1, dtype=torch.int32))

    def gap(pair: Index, k: Index) -> Scalar:
        a, b = (at(x, sc.clamped(at(pairs, side, pair), rows), k) for side in (0, 1))
        return a - b

    return finish(out, norm(loop((*out.shape, x.shape[1]), out.dtype.compute, gap), order, -1))


def softmax(x: Value, dim: int, *, safe: bool = False) -> Value:
    """In the compute type. If `safe`, a row that is all -inf gives zeros instead of NaN."""
    peak = reduce("maximum", x, dim)
    weights = widened(x, lambda a, top: apply("exp", a - top), peak)
    scale = widened(reduce("add", weights, dim), lambda total: 1 / total)
    if not safe:
        return widened(weights, lambda weight, k: weight * k, scale)
    return widened(
        weights, lambda w, k, top: sc.where(apply("eq", top, -math.inf), 0, w * k), scale, peak
    )


@lowers("softmax.int", "_softmax")
def _softmax(out: Result, x: Value, dim: int, *_: Any) -> Value:
    return finish(out, softmax(convert(x, out.dtype), dim))


@lowers("_safe_softmax")
def _safe_softmax(out: Result, x: Value, dim: int, *_: Any) -> Value:
    return finish(out, softmax(convert(x, out.dtype), dim, safe=True))


@lowers("log_softmax.int", "_log_softmax")
def _log_softmax(out: Result, x: Value, dim: int, *_: Any) -> Value:
    x = convert(x, out.dtype)
    shifted = widened(x, lambda a, top: a - top, reduce("maximum", x, dim))
    total = reduce("add", widened(shifted, partial(apply, "exp")), dim)
    return elementwise(out, lambda a, b: a - b, shifted, widened(total, partial(apply, "log")))
