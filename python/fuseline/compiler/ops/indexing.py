"""Operators whose positions come from data.

A position out of range reads zero, writes nothing and raises the program's flag.
"""

from collections.abc import Sequence
from typing import Any

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, broadcast_at, loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.accumulating import binned, changed_at, keys_of
from fuseline.compiler.ops.constants import filled
from fuseline.compiler.ops.pointwise import convert
from fuseline.compiler.ops.registry import Result, UnsupportedError, lowers
from fuseline.compiler.ops.scans import running
from fuseline.compiler.ops.sorting import count_leading
from fuseline.compiler.ops.views import axis, expand, ranked, replaced, reshape
from fuseline.compiler.ops.writes import written


def _locate(
    x: Value, positions: Sequence[Index | Scalar], *, wrap: bool = False
) -> tuple[list[Index], Scalar]:
    """Safe indices into `x`, and whether those that come from data were all in range."""
    indices, valid = [], sc.TRUE
    for position, size in zip(positions, x.shape, strict=True):
        if isinstance(position, Scalar):
            index, in_range = sc.lookup(position, size, wrap=wrap)
            valid = valid & in_range
        else:
            index = position
        indices.append(index)
    return indices, valid


def _take(x: Value, positions: Sequence[Index | Scalar], *, wrap: bool = False) -> Scalar:
    indices, valid = _locate(x, positions, wrap=wrap)
    return sc.where(valid, at(x, *indices), 0)


def _with(i: Sequence[Index], dim: int, position: Scalar) -> list[Index | Scalar]:
    return [*i[:dim], position, *i[dim + 1 :]]


@lowers("embedding")
def embedding(out: Result, table: Value, ids: Value, *_: Any) -> Value:
    return loop(out.shape, out.dtype, lambda *i: _take(table, [at(ids, *i[:-1]), i[-1]]))


@lowers("gather.default")
def gather(out: Result, x: Value, dim: int, positions: Value) -> Value:
    x, positions = ranked(x), ranked(positions)
    dim = axis(dim, x.rank)
    taken = loop(positions.shape, x.dtype, lambda *i: _take(x, _with(i, dim, at(positions, *i))))
    return reshape(taken, out.shape)


@lowers("index_select.default")
def index_select(out: Result, x: Value, dim: int, positions: Value) -> Value:
    x, positions = ranked(x), ranked(positions)
    dim = axis(dim, x.rank)
    shape = replaced(x.shape, dim, positions.size)
    taken = loop(shape, x.dtype, lambda *i: _take(x, _with(i, dim, at(positions, i[dim]))))
    return reshape(taken, out.shape)


class _AdvancedIndex:
    """`x[positions]`, where None takes a whole axis."""

    def __init__(self, x: Value, positions: list[Value | None]) -> None:
        self.positions = [*positions, *[None] * (x.rank - len(positions))]
        tensors = {dim: p for dim, p in enumerate(self.positions) if p is not None}
        if any(p.dtype in (DType.BOOL, DType.UINT8) for p in tensors.values()):
            raise UnsupportedError("indexing by a mask is not supported")
        rank = max(p.rank for p in tensors.values())
        sizes = ([p.shape[d] for p in tensors.values() if p.rank >= -d] for d in range(-rank, 0))
        joint = [next((size for size in found if size != 1), 1) for found in sizes]
        whole = [size for dim, size in enumerate(x.shape) if dim not in tensors]
        # The tensors' axes stay in place if they are adjacent, and go first if not.
        first = min(tensors) if max(tensors) - min(tensors) < len(tensors) else 0
        self.span = slice(first, first + rank)
        self.shape = (*whole[:first], *joint, *whole[first:])

    def __call__(self, i: Sequence[Index]) -> list[Index | Scalar]:
        whole = iter([*i[: self.span.start], *i[self.span.stop :]])
        return [next(whole) if p is None else broadcast_at(p, i[self.span]) for p in self.positions]


def indexed_shape(x: Value, positions: list[Value | None]) -> tuple[Index, ...]:
    return _AdvancedIndex(x, positions).shape


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(out: Result, x: Value, positions: list[Value | None]) -> Value:
    where = _AdvancedIndex(x, positions)
    return loop(out.shape, out.dtype, lambda *i: _take(x, where(i), wrap=True))


def _accumulated(x: Value, where: _AdvancedIndex, new: Value) -> Value:
    dims = [dim for dim, positions in enumerate(where.positions) if positions is not None]
    sizes, sources = [x.shape[dim] for dim in dims], where.shape[where.span]
    rest = [size for dim, size in enumerate(x.shape) if dim not in dims]

    def point(whole: Sequence[Index], source: Index) -> list[Index]:
        first = where.span.start
        return [*whole[:first], *ix.unflatten(source, sources), *whole[first:]]

    def locate(_: Index, source: Index, __: Index) -> tuple[Index, Scalar]:
        indices, valid = _locate(x, where(point([0] * len(rest), source)), wrap=True)
        return ix.flatten([indices[dim] for dim in dims], sizes), valid

    def term(_: Index, source: Index, c: Index) -> Scalar:
        return broadcast_at(new, point(ix.unflatten(c, rest), source))

    count, size = ix.product(sources), ix.product(sizes)
    terms = loop((1, count, ix.product(rest)), x.dtype, term)
    totals = binned("add", keys_of((1, count, 1), size, locate), terms, size)

    def body(*i: Index) -> Scalar:
        c = ix.flatten([index for dim, index in enumerate(i) if dim not in dims], rest)
        return at(x, *i) + totals(0, ix.flatten([i[dim] for dim in dims], sizes), c)

    return changed_at(x, where.shape, count, lambda *i: _locate(x, where(i), wrap=True), body)


def _put_by_mask(x: Value, positions: list[Value | None], new: Value, add: bool) -> Value | None:
    """`x[mask] = new` needs no count of the mask, if `new` is the same for each that it picks."""
    (first, mask), *others = ((n, p) for n, p in enumerate(positions) if p is not None)
    end = first + mask.rank
    if (
        others
        or mask.dtype is not DType.BOOL
        or ix.product(new.shape[: max(new.rank - x.rank + end, 0)]) != 1
    ):
        return None
    new = reshape(new, new.shape[max(new.rank - x.rank + end, 0) :])

    def body(*i: Index) -> Scalar:
        put = at(x, *i) + broadcast_at(new, i) if add else broadcast_at(new, i)
        return sc.where(at(mask, *i[first:end]), put, at(x, *i))

    return loop(x.shape, x.dtype, body)


@lowers("index_put.default", "_unsafe_index_put.default")
def index_put(
    _out: Result, x: Value, positions: list[Value | None], new: Value, add: bool
) -> Value:
    new = convert(new, x.dtype)
    if masked := _put_by_mask(x, positions, new, add):
        return masked
    where = _AdvancedIndex(x, positions)
    new = reshape(new, new.shape[max(new.rank - len(where.shape), 0) :])

    def body(*i: Index) -> tuple[list[Index], Scalar, Scalar]:
        indices, valid = _locate(x, where(i), wrap=True)
        return indices, broadcast_at(new, i), valid

    return _accumulated(x, where, new) if add else written(x, where.shape, body)


@lowers("take.default")
def _take_flat(out: Result, x: Value, positions: Value) -> Value:
    return index(out, reshape(x, [x.size]), [positions])


@lowers("put.default")
def _put_flat(out: Result, x: Value, positions: Value, new: Value, add: bool) -> Value:
    x, positions, new = (reshape(y, [y.size]) for y in (x, positions, new))
    return reshape(index_put(out, x, [positions], new, add), out.shape)


@lowers("scatter.src", "scatter.value")
def _scatter(out: Result, x: Value, dim: int, positions: Value, new: Any) -> Value:
    x, positions, dim = ranked(x), ranked(positions), axis(dim, x.rank)
    new = ranked(new) if isinstance(new, Value) else filled(Result(positions.shape, x.dtype), new)

    def body(*i: Index) -> tuple[list[Index], Scalar, Scalar]:
        indices, valid = _locate(x, _with(i, dim, at(positions, *i)))
        return indices, at(new, *i), valid

    return reshape(written(x, positions.shape, body), out.shape)


@lowers("masked_scatter.default")
def _masked_scatter(out: Result, x: Value, mask: Value, new: Value) -> Value:
    flat = reshape(expand(mask, out.shape), [ix.product(out.shape)])
    counts, new = running("add", convert(flat, DType.INT64), 0), reshape(new, [new.size])

    def body(*i: Index) -> Scalar:
        chosen, count = broadcast_at(mask, i), at(counts, ix.flatten(i, out.shape))
        enough = sc.checked(count <= sc.of_index(new.size))
        put = sc.where(enough, at(new, sc.clamped(count - 1, new.size)), 0)
        return sc.where(chosen, put, broadcast_at(x, i))

    return loop(out.shape, out.dtype, body)


@lowers("one_hot")
def _one_hot(out: Result, x: Value, _classes: Index) -> Value:
    def body(*i: Index) -> Scalar:
        label, valid = sc.lookup(at(x, *i[:-1]), out.shape[-1])
        return sc.cast(valid & sc.apply("eq", sc.of_index(label), sc.of_index(i[-1])), out.dtype)

    return loop(out.shape, out.dtype, body)


@lowers("repeat_interleave.Tensor")
def _repeated_positions(out: Result, counts: Value) -> Value:
    """With an `output_size`, or the size would depend on the data."""
    ends, size = running("add", convert(ranked(counts), DType.INT64), 0), out.shape[0]

    def body(i: Index) -> Scalar:
        fits = sc.checked(sc.apply("eq", at(ends, ends.size - 1), sc.of_index(size)))
        source = count_leading(ends.size, lambda j: at(ends, j) <= sc.of_index(i))
        return sc.cast(sc.where(fits, source, 0), out.dtype)

    return loop(out.shape, out.dtype, body)


@lowers("nonzero_static")
def _first_positions(out: Result, x: Value, *, fill_value: int = -1) -> Value:
    if x.size == 0:
        return filled(out, fill_value)
    ends = running("add", convert(convert(reshape(x, [x.size]), DType.BOOL), DType.INT64), 0)

    def body(i: Index, dim: Index) -> Scalar:
        place = count_leading(x.size, lambda j: at(ends, j) <= sc.of_index(i))
        found = sc.const(fill_value, out.dtype)
        for n, index in enumerate(ix.unflatten(sc.clamped(place, x.size), x.shape)):
            is_own = sc.inside([dim - n], [1]) & (place < sc.of_index(x.size, place.dtype))
            found = sc.where(is_own, sc.of_index(index), found)
        return found

    return loop(out.shape, out.dtype, body)


@lowers("index_copy.default")
def index_copy(out: Result, x: Value, dim: int, positions: Value, new: Value) -> Value:
    x, positions, new = ranked(x), ranked(positions), ranked(new)
    dim = axis(dim, x.rank)

    def body(*i: Index) -> tuple[list[Index], Scalar, Scalar]:
        indices, valid = _locate(x, _with(i, dim, at(positions, i[dim])))
        return indices, at(new, *i), valid

    return reshape(written(x, new.shape, body), out.shape)
