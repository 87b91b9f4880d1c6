"""Reductions, softmax and running sums."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fuseline.ir import index as ix
from fuseline.ir import scalar as sc
from fuseline.ir.build import at, broadcast_at, loop
from fuseline.ir.dtype import DType
from fuseline.ir.graph import Value
from fuseline.ir.index import Index
from fuseline.ir.scalar import Scalar, apply
from fuseline.kernels.pointwise import convert, elementwise
from fuseline.kernels.views import axis, replaced, reshape
from fuseline.plugins.registry import Result, reads

Dims = Sequence[int] | int | None
SCAN_BLOCK = 32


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


def _finish(out: Result, result: Value) -> Value:
    return elementwise(out, lambda x: x, reshape(result, out.shape))


def _reduction(combiner: str, out: Result, x: Value, dims: Dims = None, *_: Any) -> Value:
    return _finish(out, reduce(combiner, convert(x, out.dtype), dims))


reads("sum")(partial(_reduction, "add"))
reads("prod")(partial(_reduction, "mul"))
reads("amax", "max.default")(partial(_reduction, "maximum"))
reads("amin", "min.default")(partial(_reduction, "minimum"))


def _logical(combiner: str, out: Result, x: Value, dims: Dims = None, *_: Any) -> Value:
    truth = convert(x, DType.BOOL)
    return _finish(out, truth if dims == [] else reduce(combiner, truth, dims))


reads("any")(partial(_logical, "maximum"))
reads("all")(partial(_logical, "minimum"))


@reads("mean")
def _mean(out: Result, x: Value, dims: Dims = None, *_: Any) -> Value:
    return _finish(out, mean(convert(x, out.dtype), dims))


def position_of(combiner: str, x: Value, dim: int) -> Value:
    """The first position of the extreme, or of a NaN."""
    extreme = reduce(combiner, x, dim)

    def candidate(*i: Index) -> Scalar:
        here = sc.rounded(at(x, *i), x.dtype)
        found = apply("eq", here, sc.rounded(broadcast_at(extreme, i), x.dtype)) | apply(
            "ne", here, here
        )
        return sc.where(found, sc.of_index(i[dim]), sc.of_index(x.shape[dim] - 1))

    return reduce("minimum", loop(x.shape, DType.INT64, candidate), dim)


def _position(combiner: str, out: Result, x: Value, dim: int | None, *_: Any) -> Value:
    x = reshape(x, [x.size]) if dim is None or not x.rank else x
    return _finish(out, position_of(combiner, x, axis(dim or 0, x.rank)))


reads("argmax")(partial(_position, "maximum"))
reads("argmin")(partial(_position, "minimum"))


def softmax(x: Value, dim: int, *, safe: bool = False) -> Value:
    """In the compute type. If `safe`, a row that is all -inf gives zeros instead of NaN."""
    peak = reduce("maximum", x, dim)
    weights = widened(x, lambda a, top: apply("exp", a - top), peak)
    scale = widened(reduce("add", weights, dim), lambda total: 1 / total)
    if not safe:
        return widened(weights, lambda weight, k: weight * k, scale)
    nothing = float("-inf")
    return widened(
        weights, lambda w, k, top: sc.where(apply("eq", top, nothing), 0, w * k), scale, peak
    )


@reads("softmax.int", "_softmax")
def _softmax(out: Result, x: Value, dim: int, *_: Any) -> Value:
    return _finish(out, softmax(convert(x, out.dtype), dim))


@reads("_safe_softmax")
def _safe_softmax(out: Result, x: Value, dim: int, *_: Any) -> Value:
    return _finish(out, softmax(convert(x, out.dtype), dim, safe=True))


@reads("log_softmax.int", "_log_softmax")
def _log_softmax(out: Result, x: Value, dim: int, *_: Any) -> Value:
    x = convert(x, out.dtype)
    shifted = widened(x, lambda a, top: a - top, reduce("maximum", x, dim))
    total = reduce("add", widened(shifted, partial(apply, "exp")), dim)
    return elementwise(out, lambda a, b: a - b, shifted, widened(total, partial(apply, "log")))


def running_sum(x: Value, dim: int) -> Value:
    """Each element adds its own block up to itself to the running sum of the blocks before."""
    size = x.shape[dim]
    width = min(ix.upper(size), SCAN_BLOCK)

    def block_sum(i: Sequence[Index], first: Index, end: Index) -> Scalar:
        def element(k: Index) -> Scalar:
            return sc.where(sc.below(first + k, end), at(x, *replaced(i, dim, first + k)), 0)

        return sc.combine("fold", "add", [width], element)

    dtype = x.dtype.compute
    if ix.upper(size) <= SCAN_BLOCK:
        return loop(x.shape, dtype, lambda *i: block_sum(i, 0, i[dim] + 1))
    shape = replaced(x.shape, dim, ix.ceil_div(size, width))
    earlier = running_sum(loop(shape, dtype, lambda *i: block_sum(i, i[dim] * width, size)), dim)

    def body(*i: Index) -> Scalar:
        block = i[dim] // width
        before = sc.where(sc.below(0, block), at(earlier, *replaced(i, dim, block - 1)), 0)
        return before + block_sum(i, block * width, i[dim] + 1)

    return loop(x.shape, dtype, body)


@reads("cumsum.default")
def _cumsum(out: Result, x: Value, dim: int) -> Value:
    x = convert(x, out.dtype)
    return _finish(out, running_sum(x, axis(dim, x.rank))) if x.rank else x
