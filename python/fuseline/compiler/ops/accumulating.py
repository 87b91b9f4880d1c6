"""Scatters that combine what lands on one position, with the same bits at every run.

Atomics would add in any order. Here the positions are sorted, and each result folds its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, broadcast_at, copy, loop, through_views
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.constants import filled
from fuseline.compiler.ops.division import floor_divide
from fuseline.compiler.ops.pointwise import Argument, convert, elementwise, operand
from fuseline.compiler.ops.registry import Result, UnsupportedError, lowers
from fuseline.compiler.ops.sorting import POSITION, count_leading, picked, sort_order
from fuseline.compiler.ops.views import axis, moved, ranked, replaced, reshape

_FEW = 32  # sources, which each result can afford to try one by one
_COMBINERS = {
    **dict.fromkeys(("sum", "add", "mean"), "add"),
    **dict.fromkeys(("prod", "multiply"), "mul"),
    "amax": "maximum",
    "amin": "minimum",
}


class Bins:
    """Which sources of each row fall into each of `size` bins."""

    def __init__(
        self, shape: Sequence[Index], size: Index, locate: Callable[..., tuple[Index, Scalar]]
    ) -> None:
        """`shape` ends with the sources, and `locate` gives one's bin and whether it has any."""
        if ix.upper(size) >= 1 << 30:
            raise UnsupportedError("it scatters to more than 2^30 positions")

        def key(*i: Index) -> Scalar:
            position, valid = locate(*i)
            return where(valid, sc.of_index(position, POSITION), sc.of_index(size, POSITION))

        self._keys, self._sources = loop(shape, POSITION, key), shape[-1]
        self._sorted: tuple[Value, Value] | None = None
        if ix.upper(self._sources) > _FEW:
            order = copy(sort_order(self._keys))
            keys = picked(self._keys, order)

            def start(*i: Index) -> Scalar:
                edge = sc.of_index(i[-1], POSITION)
                return count_leading(self._sources, lambda j: at(keys, *i[:-1], j) < edge)

            self._sorted = order, copy(loop((*shape[:-1], size + 1), POSITION, start))

    def fold(
        self, combiner: str, row: Sequence[Index], bin_: Index, term: Callable[[Index], Scalar]
    ) -> Scalar:
        """Combine the terms of a bin's sources, in their order."""
        if self._sorted is None:

            def tried(k: Index) -> Scalar:
                falls = apply(
                    "eq", broadcast_at(self._keys, (*row, k)), sc.of_index(bin_, POSITION)
                )
                return where(falls, term(k), sc.identity(combiner, term(k).dtype))

            return sc.combine("fold", combiner, [self._sources], tried)
        order, starts = self._sorted
        first, end = (broadcast_at(starts, (*row, bin_ + n)) for n in (0, 1))

        def sorted_term(k: Index) -> Scalar:
            place = sc.clamped(first + sc.of_index(k, POSITION), self._sources)
            return term(sc.clamped(broadcast_at(order, (*row, place)), self._sources))

        # Outside its tensor a result is discarded, but it must still end.
        count = apply("minimum", end - first, sc.of_index(self._sources, POSITION))
        return sc.fold_first(combiner, count, self._sources, sorted_term)


def _scatter_reduce(
    x: Value, dim: int, positions: Value, new: Argument, how: str, include_self: bool
) -> Value:
    """`positions` has the rank of `x`, and is no larger off `dim`."""
    if 0 in positions.shape:
        return x
    combiner, rows = _COMBINERS[how], moved(positions, dim, -1)
    varying = through_views(at(rows, *rows.axes)).vars  # an expanded row is sorted only once
    shape = [n if i in varying else 1 for i, n in zip(rows.axes[:-1], rows.shape, strict=False)]
    size = x.shape[dim]
    bins = Bins((*shape, rows.shape[-1]), size, lambda *i: sc.lookup(at(rows, *i), size))

    def body(*i: Index) -> Scalar:
        def term(k: Index) -> Scalar:
            point = replaced(i, dim, k)
            return at(new, *point) if isinstance(new, Value) else operand(new, point, x.dtype)

        row, old = replaced(i, dim), at(x, *i)
        count = bins.fold("add", row, i[dim], lambda _: sc.const(1, POSITION))
        result = bins.fold(combiner, row, i[dim], term)
        result = apply(combiner, old, result) if include_self else result
        if how == "mean":
            divisor = sc.cast(apply("maximum", count + include_self, 1), x.dtype)
            result = result / divisor if x.dtype.is_float else floor_divide(result, divisor)
        reached = sc.inside(row, rows.shape[:-1])
        return where(reached if include_self else reached & (count > 0), result, old)

    return loop(x.shape, x.dtype, body)


@lowers("scatter_reduce.two")
def scatter_reduce(
    out: Result, x: Value, dim: int, where: Value, new: Any, how: str, *, include_self: bool = True
) -> Value:
    new = ranked(new) if isinstance(new, Value) else new
    result = _scatter_reduce(ranked(x), axis(dim, x.rank), ranked(where), new, how, include_self)
    return reshape(result, out.shape)


@lowers("scatter_add.default", "scatter.reduce", "scatter.value_reduce")
def _scatter_add(out: Result, *args: Any, reduce: str = "add") -> Value:
    x, dim, positions, new = args
    return scatter_reduce(out, x, dim, positions, new, reduce)


@lowers("index_reduce.default")
def index_reduce(
    out: Result,
    x: Value,
    dim: int,
    where: Value,
    new: Value,
    how: str,
    *,
    include_self: bool = True,
) -> Value:
    new, where, dim = ranked(new), ranked(where), axis(dim, x.rank)
    positions = loop(new.shape, where.dtype, lambda *i: at(where, i[dim]))
    return scatter_reduce(out, x, dim, positions, new, how, include_self=include_self)


@lowers("index_add.default")
def _index_add(
    out: Result, x: Value, dim: int, where: Value, new: Value, *, alpha: Any = 1
) -> Value:
    scaled = elementwise(Result(new.shape, out.dtype), lambda a, k: a * k, new, alpha)
    return index_reduce(out, x, dim, where, scaled, "add")


@lowers("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    out: Result, table: Value, ids: Value, offsets: Value, *args: Any
) -> list[Value]:
    _, mode, _, weights, _, padding = (*args, None)[:6]
    padding = None if padding is None else padding % table.shape[0]
    size, combiner = ids.size, "maximum" if mode == 2 else "add"
    if size == 0:
        return [filled(out, 0)]
    ids, offsets = reshape(ids, [size]), convert(offsets, DType.INT64)

    def edge(bag: Index) -> Scalar:
        found = where(sc.below(bag, offsets.size), at(offsets, bag), sc.of_index(size))
        return apply("maximum", apply("minimum", found, sc.of_index(size)), 0)

    def body(bag: Index, column: Index) -> Scalar:
        def over_bag(name: str, term: Callable[[Index], Scalar]) -> Scalar:
            def kept(k: Index) -> Scalar:
                j = sc.clamped(edge(bag) + sc.of_index(k), size)
                counts = sc.TRUE if padding is None else apply("ne", at(ids, j), padding)
                return where(counts, term(j), sc.identity(name, out.dtype))

            return sc.fold_first(name, edge(bag + 1) - edge(bag), size, kept)

        def entry(j: Index) -> Scalar:
            row, valid = sc.lookup(at(ids, j), table.shape[0])
            return where(valid, at(table, row, column), 0) * (at(weights, j) if weights else 1)

        result, count = over_bag(combiner, entry), over_bag("add", lambda _: sc.const(1, out.dtype))
        return result if mode == 0 else where(count > 0, result / count if mode == 1 else result, 0)

    return [loop(out.shape, out.dtype, body)]
