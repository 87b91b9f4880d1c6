"""Sorting and searching, as loops in which every element finds its own place.

A short run is sorted by counting what precedes each element. Runs then merge in pairs, each result
searching for where it comes from. That is O(n log² n) work with no step waiting for another, and
top-k cuts every run to k.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.comparisons import common_type
from fuseline.compiler.ops.pointwise import as_stored, convert, elementwise, is_nan, operand
from fuseline.compiler.ops.reductions import reduce
from fuseline.compiler.ops.registry import Result, UnsupportedError, lowers
from fuseline.compiler.ops.views import moved, ranked, reshape

POSITION = DType.INT32
_LONGEST_COUNTED = 128  # a row up to this long is one run
_RUN = 32


def count_leading(size: Index, holds: Callable[[Index], Scalar]) -> Scalar:
    """By binary search, how many positions below `size` pass a test that the first ones pass."""
    if ix.upper(size) >= 1 << 30:
        raise UnsupportedError("a row of 2^30 elements is too long to search")
    found = sc.const(0, POSITION)
    for bit in reversed(range(ix.upper(size).bit_length())):
        more = found + (1 << bit)
        passes = (more <= sc.of_index(size, POSITION)) & holds(sc.clamped(more - 1, size))
        found = where(passes, more, found)
    return found


def _less(a: Scalar, b: Scalar) -> Scalar:
    """A NaN is greater than everything else."""
    return (a < b) | (is_nan(b) & ~is_nan(a))


class _Runs:
    """Makes values of `[..., run, place]`: positions in a row of keys, with `size` for none."""

    def __init__(self, keys: Value, *, descending: bool) -> None:
        self.keys, self.descending = keys, descending
        self.rows, self.size = keys.shape[:-1], keys.shape[-1]
        self.none = sc.of_index(self.size, POSITION)

    def _before(self, row: Sequence[Index], a: Index, b: Index) -> Scalar:
        first, second = at(self.keys, *row, a), at(self.keys, *row, b)
        return _less(second, first) if self.descending else _less(first, second)

    def counted(self, width: int, kept: int) -> Value:
        shape = (*self.rows, ix.ceil_div(self.size, width))

        def rank(*i: Index) -> Scalar:
            *row, run, j = i
            own = run * width + j

            def precedes(k: Index) -> Scalar:
                other = run * width + k
                earlier = ~self._before(row, own, other) & sc.below(k, j)  # which keeps it stable
                first = (earlier | self._before(row, other, own)) & sc.below(other, self.size)
                return sc.cast(first, POSITION)

            places = sc.combine("fold", "add", [width], precedes)
            return where(sc.below(own, self.size), places, width)

        ranks = loop((*shape, width), POSITION, rank)

        def occupant(*i: Index) -> Scalar:
            def candidate(k: Index) -> Scalar:
                found = apply("eq", at(ranks, *i[:-1], k), sc.of_index(i[-1], POSITION))
                return where(found, sc.of_index(i[-2] * width + k, POSITION), self.none)

            return sc.combine("fold", "minimum", [width], candidate)

        return loop((*shape, kept), POSITION, occupant)

    def merged(self, runs: Value, kept: int) -> Value:
        count, length = runs.shape[-2:]

        def body(*i: Index) -> Scalar:
            *row, pair, place = i

            def entry(run: Index, j: Scalar) -> Scalar:
                exists = sc.below(run, count) & (j < sc.of_index(length, POSITION))
                return where(exists, at(runs, *row, run, sc.clamped(j, length)), self.none)

            def contest(taken: Scalar, both: Index) -> tuple[Scalar, Scalar, Scalar]:
                """The two runs' next entries after `both` in all, and whether the first's wins."""
                a = entry(2 * pair, taken)
                b = entry(2 * pair + 1, sc.of_index(both, POSITION) - taken)
                loses = self._before(row, sc.clamped(b, self.size), sc.clamped(a, self.size))
                return (b >= self.none) | ((a < self.none) & ~loses), a, b

            def is_taken(j: Index) -> Scalar:
                return sc.below(j, place) & contest(sc.of_index(j, POSITION), place - 1)[0]

            return where(*contest(count_leading(length, is_taken), place))

        return copy(loop((*self.rows, ix.ceil_div(count, 2), kept), POSITION, body))


def sort_order(keys: Value, count: Index | None = None, *, descending: bool = False) -> Value:
    """Where the first `count` elements of each sorted row are. Equal keys keep their order."""
    runs, longest = _Runs(as_stored(keys), descending=descending), ix.upper(keys.shape[-1])
    count = runs.size if count is None else count
    width, wanted = max(longest, 1) if longest <= _LONGEST_COUNTED else _RUN, ix.upper(count)
    order = runs.counted(width, min(width, wanted))
    while width < longest:
        width *= 2
        order = runs.merged(order, min(width, wanted))
    return loop((*runs.rows, count), POSITION, lambda *i: at(order, *i[:-1], 0, i[-1]))


def picked(x: Value, positions: Value) -> Value:
    """The elements of each row at positions that are known to be in it."""

    def body(*i: Index) -> Scalar:
        return at(x, *i[:-1], sc.clamped(at(positions, *i), x.shape[-1]))

    return loop(positions.shape, x.dtype, body)


def _along(out: Result, x: Value, dim: int, choose: Callable[[Value], Value]) -> list[Value]:
    """The values and the positions that `choose` takes from the rows along `dim`."""
    rows = moved(ranked(x), dim, -1)
    positions = choose(rows)
    results = picked(rows, positions), convert(positions, DType.INT64)
    return [reshape(moved(result, -1, dim), out.shape) for result in results]


@lowers("sort.default")
def sort(out: Result, x: Value, dim: int, descending: bool) -> list[Value]:
    return _along(out, x, dim, partial(sort_order, descending=descending))


@lowers("sort.stable")
def _stable(out: Result, x: Value, *, dim: int = -1, descending: bool = False) -> list[Value]:
    return sort(out, x, dim, descending)


@lowers("topk.default")
def _top(out: Result, x: Value, count: Index, dim: int, largest: bool, *_: Any) -> list[Value]:
    return _along(out, x, dim, partial(sort_order, count=count, descending=largest))


@lowers("kthvalue.default")
def _kth(out: Result, x: Value, k: Index, dim: int, *_: Any) -> list[Value]:
    def choose(rows: Value) -> Value:
        order = sort_order(rows, k)
        return loop((*rows.shape[:-1], 1), POSITION, lambda *i: at(order, *i[:-1], k - 1))

    return _along(out, x, dim, choose)


def _median(skips: bool, out: Result, x: Value, dim: int | None = None, *_: Any) -> list[Value]:
    """The lower of two middle values. Unless it `skips` NaNs, the first NaN if there is one."""
    if x.size == 0:
        raise UnsupportedError("an empty tensor has no median")

    def choose(rows: Value) -> Value:
        numbers = loop(rows.shape, POSITION, lambda *i: sc.cast(~is_nan(at(rows, *i)), POSITION))
        size = sc.of_index(rows.shape[-1], POSITION)

        def place(count: Scalar) -> Scalar:
            middle = apply("maximum", count - 1, 0) / 2
            return middle if skips else where(count < size, count, middle)

        counts = reduce("add", numbers, -1)
        return picked(sort_order(rows), elementwise(Result(counts.shape, POSITION), place, counts))

    return _along(out, reshape(x, [x.size]) if dim is None else x, dim or 0, choose)


lowers("median.default", "median.dim")(partial(_median, False))
lowers("nanmedian.default", "nanmedian.dim")(partial(_median, True))


@lowers("searchsorted.Tensor", "searchsorted.Scalar")
def search_sorted(
    out: Result,
    edges: Value,
    x: Any,
    *,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    common = common_type(edges, x)
    edges = as_stored(convert(edges if sorter is None else picked(edges, sorter), common))
    x = as_stored(x) if isinstance(x, Value) else x

    def body(*i: Index) -> Scalar:
        sought = sc.rounded(operand(x, i, common), common)

        def is_passed(j: Index) -> Scalar:
            edge = at(edges, *i[: edges.rank - 1], j)
            return ~(edge > sought if right or side == "right" else edge >= sought)

        return sc.cast(count_leading(edges.shape[-1], is_passed), out.dtype)

    return loop(out.shape, out.dtype, body)


@lowers("bucketize.Tensor", "bucketize.Scalar")
def _bucketize(out: Result, x: Any, edges: Value, *, right: bool = False) -> Value:
    return search_sorted(out, edges, x, right=right)
