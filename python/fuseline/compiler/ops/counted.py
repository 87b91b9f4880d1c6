"""Operators whose results have a size that depends on the data, within a bound.

Such a size is a `Count`, a symbol like any other until frontend/padding.py replaces it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop, scatter, unwritten
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index, Shape, Symbol, Symbolic
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops import indexing
from fuseline.compiler.ops.pointwise import as_stored, convert
from fuseline.compiler.ops.registry import Result, UnsupportedError
from fuseline.compiler.ops.scans import running
from fuseline.compiler.ops.sorting import POSITION, count_leading, picked, sort_order
from fuseline.compiler.ops.suppression import survivors
from fuseline.compiler.ops.views import axis, expand, narrow, ranked, reshape, slice_start


class Count(Symbol):
    """A size that only the device knows."""


@dataclass
class Counts:
    """Those of one graph, each with its value and its bound."""

    values: dict[Count, tuple[Value, Index]] = field(default_factory=dict)
    _picks: dict[Value, Value] = field(default_factory=dict)

    def sources(self, ends: Value, bound: Index) -> Value:
        """For each of a running sum's total, the position at which the sum passes it."""
        length = ends.shape[0]
        if length == 0 or ix.upper(bound) == 0:
            return loop((0,), POSITION, lambda _: sc.const(0, POSITION))
        count = Count(f"u{len(self.values)}", 0, ix.upper(bound))

        def total() -> Scalar:
            found = where(sc.below(0, length), at(ends, length - 1), 0)
            fits = sc.checked(found <= sc.of_index(bound, ends.dtype))
            return sc.cast(where(fits, found, 0), POSITION)

        def source(i: Index) -> Scalar:
            return count_leading(length, lambda j: at(ends, j) <= sc.of_index(i, ends.dtype))

        self.values[count] = copy(loop((), POSITION, total)), bound
        return copy(loop((count,), POSITION, source))

    def picks(self, mask: Value) -> Value:
        """Where its elements are not zero, counted in row-major order."""
        if mask not in self._picks:
            flat = convert(convert(reshape(mask, [mask.size]), DType.BOOL), POSITION)
            self._picks[mask] = self.sources(running("add", flat, 0), mask.size)
        return self._picks[mask]

    def coordinates(self, mask: Value) -> list[Value]:
        picks = self.picks(mask)

        def along(dim: int) -> Value:
            def body(i: Index) -> Scalar:
                flat = sc.clamped(at(picks, i), mask.size)
                return sc.of_index(ix.unflatten(flat, mask.shape)[dim])

            return loop(picks.shape, DType.INT64, body)

        return [*map(along, range(mask.rank))]

    def without_masks(self, positions: list[Value | None]) -> list[Value | None]:
        found: list[Value | None] = []
        for x in positions:
            if x is not None and is_mask(x) and x.rank == 0:
                raise UnsupportedError("a mask with no axes adds one")
            found += self.coordinates(x) if x is not None and is_mask(x) else [x]
        return found


def is_mask(x: Any) -> bool:
    return isinstance(x, Value) and x.dtype in (DType.BOOL, DType.UINT8)


def _nonzero(counts: Counts, x: Value) -> Value:
    columns = counts.coordinates(x)

    def body(i: Index, dim: Index) -> Scalar:
        found = at(columns[-1], i)
        for n in reversed(range(x.rank - 1)):
            found = where(sc.below(dim, n + 1), at(columns[n], i), found)
        return found

    return loop((*counts.picks(x).shape, x.rank), DType.INT64, body)


def _masked_select(counts: Counts, x: Value, mask: Value) -> Value:
    rank = max(x.rank, mask.rank)
    shapes = ((1,) * (rank - y.rank) + y.shape for y in (x, mask))
    shape = tuple(b if a == 1 else a for a, b in zip(*shapes, strict=True))
    if ix.product(shape) != x.size:
        raise UnsupportedError("export bounds the result by the tensor's size before it broadcasts")
    return picked(reshape(x, [x.size]), counts.picks(expand(mask, shape)))


def _index(counts: Counts, x: Value, positions: list[Value | None]) -> Value:
    positions = counts.without_masks(positions)
    return indexing.index(Result(indexing.indexed_shape(x, positions), x.dtype), x, positions)


def _index_put(counts: Counts, x: Value, positions: list[Value | None], *new: Any) -> Value:
    return indexing.index_put(Result(x.shape, x.dtype), x, counts.without_masks(positions), *new)


def _slice(_: Counts, x: Value, dim: int, start: Any, end: Any, step: Any) -> Value:
    """Export gives a slice of such a tensor a size of its own."""
    if not all(isinstance(n, int | Symbolic | None) for n in (start, end, step)):
        raise UnsupportedError("its limits are not sizes")
    size = x.shape[dim]
    is_open = end is None or ix.lower(end) >= ix.upper(size)
    first, last = slice_start(start, size), size if is_open else slice_start(end, size)
    return narrow(x, axis(dim, x.rank), first, ix.ceil_div(ix.maximum(last - first, 0), step), step)


def _runs(counts: Counts, x: Value) -> tuple[Value, Value, Value]:
    """Of equal elements in a row: one from each, the run of each element, and their lengths."""
    (size,), x = x.shape, as_stored(x)
    begins = loop(
        x.shape, DType.BOOL, lambda i: sc.below(i, 1) | apply("ne", at(x, i), at(x, i - 1))
    )
    ends = running("add", convert(begins, POSITION), 0)
    starts = counts.sources(ends, size)

    def length(i: Index) -> Scalar:
        end = where(
            sc.below(i + 1, starts.shape[0]), at(starts, i + 1), sc.of_index(size, POSITION)
        )
        return sc.cast(end - at(starts, i), DType.INT64)

    runs = loop(x.shape, DType.INT64, lambda i: sc.cast(at(ends, i) - 1, DType.INT64))
    return picked(x, starts), runs, loop(starts.shape, DType.INT64, length)


def _unique_consecutive(counts: Counts, x: Value, *options: Any) -> list[Value]:
    if options[2] is not None and x.rank > 1:
        raise UnsupportedError("only single elements are compared")
    values, runs, lengths = _runs(counts, reshape(x, [x.size]))
    return [values, reshape(runs, x.shape), lengths]


def _unique(counts: Counts, x: Value, *_: Any) -> list[Value]:
    flat = reshape(x, [x.size])
    order = sort_order(flat)
    values, runs, lengths = _runs(counts, picked(flat, order))

    def put(i: Index) -> tuple[Shape, Scalar, Scalar]:
        return (sc.clamped(at(order, i), x.size),), at(runs, i), sc.TRUE

    inverse = scatter(unwritten(flat.shape, DType.INT64), flat.shape, put)
    return [values, reshape(inverse, x.shape), lengths]


def _nms(counts: Counts, boxes: Value, scores: Value, threshold: Any) -> Value:
    if not isinstance(threshold, int | float):
        raise UnsupportedError("its threshold is not known")
    if scores.size == 0:
        return loop((0,), DType.INT64, lambda _: sc.const(0, DType.INT64))
    order = sort_order(scores, descending=True)
    kept = survivors(boxes, order, threshold)
    return convert(picked(order, counts.picks(kept)), DType.INT64)


def repeated(counts: Counts, x: Value, repeats: Value, dim: int | None, bound: int) -> Value:
    """No bound follows from the input's shape, so the model must state one."""
    x, dim = (reshape(x, [x.size]), 0) if dim is None else (x, axis(dim, x.rank))
    repeats = expand(ranked(repeats), [x.shape[dim]])

    def checked(i: Index) -> Scalar:
        return where(sc.checked(at(repeats, i) >= 0), sc.cast(at(repeats, i), DType.INT64), 0)

    ends = running("add", loop(repeats.shape, DType.INT64, checked), 0)
    return _index(counts, x, [*[None] * dim, counts.sources(ends, bound)])


# By an operator's name. Each takes the counts, and then the positional arguments.
COUNTING: dict[str, Callable[..., Value | list[Value]]] = {
    "aten::nonzero": _nonzero,
    "aten::masked_select": _masked_select,
    "aten::slice": _slice,
    "aten::index": _index,
    "aten::index_put": _index_put,
    "aten::unique_consecutive": _unique_consecutive,
    "aten::_unique2": _unique,
    "aten::_unique": lambda *args: _unique(*args)[:2],
    "torchvision::nms": _nms,
}
