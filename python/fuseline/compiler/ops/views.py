"""Operators that only rearrange. Each is an index map, and costs no dispatch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, broadcast_at, element, loop, through_views
from fuseline.compiler.ir.deferred import Deferred
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Loop, Value
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.registry import Result, UnsupportedError, lowers


def axis(dim: int, rank: int) -> int:
    """A dimension that may count from the end."""
    return dim % max(rank, 1)


def replaced(items: Sequence[Index], dim: int, *new: Index) -> tuple[Index, ...]:
    return (*items[:dim], *new, *items[dim + 1 :])


def reshape(x: Value, shape: Sequence[Index]) -> Value:
    return loop(shape, x.dtype, lambda *i: at(x, *ix.unflatten(ix.flatten(i, shape), x.shape)))


def permute(x: Value, *dims: int) -> Value:
    dims = tuple(axis(dim, x.rank) for dim in dims)
    shape = [x.shape[dim] for dim in dims]
    return loop(shape, x.dtype, lambda *i: at(x, *(i[dims.index(d)] for d in range(x.rank))))


def transpose(x: Value, a: int = -2, b: int = -1) -> Value:
    a, b = axis(a, x.rank), axis(b, x.rank)
    return permute(x, *({a: b, b: a}.get(dim, dim) for dim in range(x.rank)))


def moved(x: Value, source: int, destination: int) -> Value:
    dims = [dim for dim in range(x.rank) if dim != axis(source, x.rank)]
    dims.insert(axis(destination, x.rank), source)
    return permute(x, *dims)


def ranked(x: Value) -> Value:
    """Operators that take a dimension treat a tensor with none as one of size 1."""
    return x if x.rank else reshape(x, [1])


def around(x: Value, dim: int) -> Value:
    """With three axes: all before `dim`, that one, and all after it."""
    return reshape(x, (ix.product(x.shape[:dim]), x.shape[dim], ix.product(x.shape[dim + 1 :])))


def expand(x: Value, shape: Sequence[Index]) -> Value:
    return loop(shape, x.dtype, lambda *i: broadcast_at(x, i))


def narrow(x: Value, dim: int, start: Index, length: Index, step: Index = 1) -> Value:
    dim = axis(dim, x.rank)

    def body(*i: Index) -> Scalar:
        return at(x, *replaced(i, dim, start + i[dim] * step))

    return loop(replaced(x.shape, dim, length), x.dtype, body)


def from_end(position: Index, size: Index) -> Index:
    """A position that may count from the end."""
    if ix.lower(position) < 0 <= ix.upper(position):
        raise UnsupportedError(f"the sign of the position {position} depends on the input's size")
    return position + size if ix.upper(position) < 0 else position


def slice_start(start: Index | None, size: Index) -> Index:
    return ix.minimum(ix.maximum(from_end(start or 0, size), 0), size)


@lowers("alias", "detach", "clone", "contiguous", "lift_fresh", "lift_fresh_copy", "positive")
@lowers("resolve_conj", "resolve_neg")
def _same(_out: Result, x: Value, *_: Any) -> Value:
    return x


# A `view` may be valid only for the strides that eager happened to have, so it is a reshape too.
@lowers("view.default", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
@lowers("view_as", "reshape_as", "ravel")
def _reshape(out: Result, x: Value, *_: Any) -> Value:
    return reshape(x, out.shape)


@lowers("permute")
def _permute(_out: Result, x: Value, dims: list[int]) -> Value:
    return permute(x, *dims)


@lowers("transpose.int", "t", "mT")
def _transpose(_out: Result, x: Value, a: int = -2, b: int = -1) -> Value:
    return transpose(x, a, b)


@lowers("expand", "expand_as", "broadcast_to")
def _expand(out: Result, x: Value, *_: Any) -> Value:
    return expand(x, out.shape)


@lowers("slice.Tensor")
def _slice(out: Result, x: Value, dim: int, start: Index | None, _end: Any, step: Index) -> Value:
    """One that lies within a part of a concatenation, as a cropped cache does, views that part."""
    view = narrow(x, dim, slice_start(start, x.shape[dim]), out.shape[dim], step)
    load = through_views(at(view, *view.axes))
    if isinstance(op := load.attr.op, Loop) and op.body.op == "where" and not op.stored:
        part = element(load.attr, load.indices)
        if part.op == "load" and part.attr.dtype is view.dtype:
            return loop(view.shape, view.dtype, lambda *_: part)
    return view


@lowers("select.int")
def _select(out: Result, x: Value, dim: int, position: Index | Deferred) -> Value:
    if isinstance(position, Deferred):  # as in x[y.argmax()]
        index, valid = sc.lookup(position.scalar(DType.INT64), x.shape[dim], wrap=True)
        dim = axis(dim, x.rank)
        return loop(
            out.shape, x.dtype, lambda *i: sc.where(valid, at(x, *i[:dim], index, *i[dim:]), 0)
        )
    return reshape(narrow(x, dim, from_end(position, x.shape[dim]), 1), out.shape)


@lowers("split_with_sizes")
def _split_with_sizes(_out: Result, x: Value, sizes: list[Index], dim: int) -> list[Value]:
    return [narrow(x, dim, ix.total(sizes[:n]), size) for n, size in enumerate(sizes)]


@lowers("flip")
def _flip(out: Result, x: Value, dims: list[int]) -> Value:
    flipped = {axis(dim, x.rank) for dim in dims}

    def body(*i: Index) -> Scalar:
        return at(x, *(x.shape[d] - 1 - i[d] if d in flipped else i[d] for d in range(x.rank)))

    return loop(out.shape, x.dtype, body)


@lowers("repeat")
def _repeat(out: Result, x: Value, _counts: list[Index]) -> Value:
    def body(*i: Index) -> Scalar:
        return at(x, *(j % size for j, size in zip(i[len(i) - x.rank :], x.shape, strict=True)))

    return loop(out.shape, x.dtype, body)


@lowers("roll")
def _roll(out: Result, x: Value, shifts: list[Index], dims: list[int]) -> Value:
    def rolled(y: Value, shift: Index, dim: int) -> Value:
        size = y.shape[dim]
        return loop(y.shape, y.dtype, lambda *i: at(y, *replaced(i, dim, (i[dim] - shift) % size)))

    x = x if dims else reshape(x, [x.size])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        x = rolled(ranked(x), shift, axis(dim, x.rank))
    return reshape(x, out.shape)


@lowers("unfold")
def _unfold(out: Result, x: Value, dim: int, _size: int, step: int) -> Value:
    dim = axis(dim, x.rank)
    if not x.rank:
        return expand(x, out.shape)
    return loop(out.shape, x.dtype, lambda *i: at(x, *replaced(i[:-1], dim, i[dim] * step + i[-1])))


@lowers("diagonal.default")
def _diagonal(out: Result, x: Value, offset: int, first: int, second: int) -> Value:
    starts = {axis(first, x.rank): max(-offset, 0), axis(second, x.rank): max(offset, 0)}

    def body(*i: Index) -> Scalar:
        others = iter(i)
        return at(x, *(i[-1] + starts[d] if d in starts else next(others) for d in range(x.rank)))

    return loop(out.shape, x.dtype, body)


def strided(
    size: Index, shape: Shape, strides: list[Index], start: Index | None
) -> Callable[..., Index]:
    """Where each element of a strided view is. The frontend has seen that its source is dense."""

    def position(*i: Index) -> Index:
        return ix.total([start or 0, *(j * step for j, step in zip(i, strides, strict=True))])

    if 0 not in shape and not ix.within(position(*ix.axes(shape)), size):
        raise UnsupportedError("it may reach outside its tensor")
    return position


@lowers("as_strided")
def _as_strided(out: Result, x: Value, _size: Any, *layout: Any) -> Value:
    position = strided(x.size, out.shape, *layout)
    return loop(out.shape, x.dtype, lambda *i: at(x, *ix.unflatten(position(*i), x.shape)))


def _edge_pad(
    fold: Callable[[Index, Index], Index], out: Result, x: Value, widths: list[Index]
) -> Value:
    """`fold` brings a position outside a size back into it."""
    before = [*[None] * (x.rank - len(widths) // 2), *widths[-2::-2]]

    def body(*i: Index) -> Scalar:
        axes = zip(i, before, x.shape, strict=True)
        return at(x, *(j if width is None else fold(j - width, size) for j, width, size in axes))

    return loop(out.shape, x.dtype, body)


def _reflected(position: Index, size: Index) -> Index:
    distance = ix.maximum(position, -position)
    return ix.minimum(distance, 2 * (size - 1) - distance)


def _replicated(position: Index, size: Index) -> Index:
    return ix.minimum(ix.maximum(position, 0), size - 1)


for _rank in (1, 2, 3):
    lowers(f"reflection_pad{_rank}d")(partial(_edge_pad, _reflected))
    lowers(f"replication_pad{_rank}d")(partial(_edge_pad, _replicated))
