"""Scatters that combine what lands on one position, with the same bits at every run.

Atomics would add in any order. Here the sources of each position are combined in an order that
depends on the positions alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import (
    at,
    broadcast_at,
    copy,
    detach,
    element,
    loop,
    source_axes,
    streamed,
    through_views,
)
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Loop, Streaming, Value
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.constants import filled
from fuseline.compiler.ops.division import floor_divide
from fuseline.compiler.ops.pointwise import Argument, convert, elementwise, operand
from fuseline.compiler.ops.registry import Result, UnsupportedError, lowers
from fuseline.compiler.ops.sorting import POSITION, count_leading, key_in, position_in, sorted_words
from fuseline.compiler.ops.views import around, axis, moved, ranked, replaced, reshape
from fuseline.compiler.ops.writes import written

_FEW = 32  # sources, which each result can afford to try one by one
_CHEAP = 24  # operations
_COMBINERS = {
    **dict.fromkeys(("sum", "add", "mean"), "add"),
    **dict.fromkeys(("prod", "multiply"), "mul"),
    "amax": "maximum",
    "amin": "minimum",
}


def _computed(load: Scalar, depth: int = 4) -> Scalar:
    """The same element, from the gathers and the arithmetic that make it. None is then stored."""

    def expand(node: Scalar) -> Scalar:
        op = node.attr.op if node.op == "load" else None
        if not isinstance(op, Loop) or op.stored or not (depth or node.attr.is_view):
            return node
        parts = sc.walk([op.body])
        if len(parts) > _CHEAP or any(x.op in ("fold", "reduce") for x in parts):
            return node
        return _computed(element(node.attr, node.indices), depth - (not node.attr.is_view))

    return sc.rewrite([load], change=expand)[0]


@dataclass(frozen=True)
class Accumulate(Streaming):
    """`[outer, bin, inner]`, from the keys and the terms of `[outer, source, inner]`.

    A key is a bin, or their number for none. Keys broadcast. The two further inputs are for a
    target that gathers: each row of keys as sorted words, and where each bin starts in it.
    """

    combiner: str
    key: Scalar
    term: Scalar

    @property
    def hooks(self) -> tuple[Scalar, ...]:
        return self.key, self.term

    def decompose(self, value: Value) -> Value:
        """A segmented sum. The blocks of sources that lie within one bin are combined first."""
        keys, terms, words, starts = value.inputs
        (outer, sources, inner), combiner = terms.shape, self.combiner
        block = 1 << max(ix.upper(sources).bit_length() // 2 - 1, 4)
        blocks = ix.ceil_div(sources, block)

        def row(o: Index, c: Index) -> Index:
            sizes = keys.shape[::2]
            return ix.flatten(
                [0 if n == 1 else i for i, n in zip((o, c), sizes, strict=True)], sizes
            )

        def of_span(o: Index, c: Index, count: Scalar, place: Callable[[Scalar], Scalar]) -> Scalar:
            def term(k: Index) -> Scalar:
                word = at(words, row(o, c), sc.clamped(place(sc.of_index(k, POSITION)), sources))
                return _computed(at(terms, o, sc.clamped(position_in(word), sources), c))

            # Outside its tensor a result is discarded, but it must still end.
            return sc.fold_first(combiner, apply("minimum", count, 2 * block), 2 * block, term)

        def of_block(o: Index, n: Index, c: Index) -> Scalar:
            first, last = (key_in(at(words, row(o, c), n * block + k)) for k in (0, block - 1))
            whole = sc.below(n * block + block - 1, sources) & apply("eq", first, last)
            count = where(whole, sc.const(block, POSITION), 0)
            return of_span(o, c, count, lambda k: sc.of_index(n * block, POSITION) + k)

        totals = copy(loop((outer, blocks, inner), value.dtype, of_block))

        def body(o: Index, own: Index, c: Index) -> Scalar:
            begin, end = (at(starts, row(o, c), own + n) for n in (0, 1))
            first = (begin + (block - 1)) / block
            count = apply("maximum", end / block - first, 0)
            count = apply("minimum", count, sc.of_index(blocks, POSITION))

            def around_them(k: Scalar) -> Scalar:
                return begin + k + where(begin + k < first * block, 0, count * block)

            def total(k: Index) -> Scalar:
                return at(totals, o, sc.clamped(first + sc.of_index(k, POSITION), blocks), c)

            rest = of_span(o, c, end - begin - count * block, around_them)
            return apply(combiner, rest, sc.fold_first(combiner, count, blocks, total))

        return loop(value.shape, value.dtype, body)


def binned(combiner: str, keys: Value, terms: Value, size: Index) -> Callable[..., Scalar]:
    """The element of an `Accumulate` into `size` bins, at `(outer, bin, inner)`."""
    (outer, sources, inner), dtype = terms.shape, terms.dtype.compute
    if ix.upper(size) >= 1 << 30:
        raise UnsupportedError("it scatters to more than 2^30 positions")

    def tried(o: Index, own: Index, c: Index) -> Scalar:
        def term(k: Index) -> Scalar:
            falls = apply("eq", broadcast_at(keys, (o, k, c)), sc.of_index(own, POSITION))
            return where(falls, at(terms, o, k, c), sc.identity(combiner, dtype))

        return sc.combine("fold", combiner, [sources], term)

    if ix.upper(sources) <= _FEW or 0 in (outer, size, inner):
        return tried
    rows = reshape(moved(keys, 1, 2), (keys.shape[0] * keys.shape[2], sources))
    words = sorted_words(rows, ix.upper(size).bit_length())

    def start(row: Index, own: Index) -> Scalar:
        edge = sc.of_index(own, POSITION)
        return count_leading(sources, lambda j: key_in(at(words, row, j)) < edge)

    starts = copy(loop((rows.shape[0], size + 1), POSITION, start))
    (key,), _ = detach([broadcast_at(keys, source_axes(terms))])
    op = Accumulate(combiner, key, streamed(terms, 1))
    return partial(at, Value(op, (keys, terms, words, starts), (outer, size, inner), dtype))


def keys_of(
    shape: Sequence[Index], size: Index, locate: Callable[..., tuple[Index, Scalar]]
) -> Value:
    """`locate` gives the bin of a source, and whether it has one."""

    def key(*i: Index) -> Scalar:
        position, valid = locate(*i)
        return where(valid, sc.of_index(position, POSITION), sc.of_index(size, POSITION))

    return loop(shape, POSITION, key)


def _scatter_reduce(
    x: Value, dim: int, positions: Value, new: Argument, how: str, include_self: bool
) -> Value:
    """`positions` has the rank of `x`, and is no larger off `dim`."""
    if 0 in positions.shape:
        return x
    combiner, size, domain = _COMBINERS[how], x.shape[dim], positions.shape
    flat = around(positions, dim)
    varying = through_views(at(flat, *flat.axes)).vars  # what is expanded is sorted only once
    outer, inner = (flat.shape[d] if flat.axes[d] in varying else 1 for d in (0, 2))
    keys = keys_of((outer, domain[dim], inner), size, lambda *i: sc.lookup(at(flat, *i), size))

    def term(*i: Index) -> Scalar:
        return at(new, *i) if isinstance(new, Value) else operand(new, i, x.dtype)

    totals = binned(combiner, keys, around(loop(domain, x.dtype, term), dim), size)
    ones = loop(keys.shape, POSITION, lambda *_: sc.const(1, POSITION))
    counts = binned("add", keys, ones, size)

    def body(*i: Index) -> Scalar:
        o, c = ix.flatten(i[:dim], domain[:dim]), ix.flatten(i[dim + 1 :], domain[dim + 1 :])
        old, result = at(x, *i), totals(o, i[dim], c)
        count = counts(0 if outer == 1 else o, i[dim], 0 if inner == 1 else c)
        result = apply(combiner, old, result) if include_self else result
        if how == "mean":
            divisor = sc.cast(apply("maximum", count + include_self, 1), x.dtype)
            result = result / divisor if x.dtype.is_float else floor_divide(result, divisor)
        reached = sc.inside(replaced(i, dim), replaced(domain, dim))
        return where(reached if include_self else reached & (count > 0), result, old)

    def place(*i: Index) -> tuple[Sequence[Index], Scalar]:
        position, valid = sc.lookup(at(positions, *i), size)
        return replaced(i, dim, position), valid

    return changed_at(x, domain, domain[dim], place, body)


def changed_at(
    x: Value,
    domain: Shape,
    sources: Index,
    place: Callable[..., tuple[Sequence[Index], Scalar]],
    body: Callable[..., Scalar],
) -> Value:
    """The loop of `body`, which differs from `x` only at the places of the points of `domain`."""
    if ix.upper(sources) > _FEW:
        return loop(x.shape, x.dtype, body)
    new = copy(loop(domain, x.dtype, lambda *i: body(*place(*i)[0])))  # all reads come first
    return written(x, domain, lambda *i: (place(*i)[0], at(new, *i), place(*i)[1]), body)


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
