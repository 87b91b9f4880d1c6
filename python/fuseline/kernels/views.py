"""Operators that only rearrange. Each is an index map, and costs no dispatch."""

from collections.abc import Sequence
from typing import Any

from fuseline.ir import index as ix
from fuseline.ir.build import at, broadcast_at, loop
from fuseline.ir.graph import Value
from fuseline.ir.index import Index
from fuseline.ir.scalar import Scalar
from fuseline.plugins.registry import Result, UnsupportedError, reads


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


@reads("alias", "detach", "clone", "contiguous", "lift_fresh", "lift_fresh_copy", "positive")
@reads("resolve_conj", "resolve_neg")
def _same(_out: Result, x: Value, *_: Any) -> Value:
    return x


# A `view` may be valid only for the strides that eager happened to have, so it is a reshape too.
@reads("view.default", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
@reads("view_as", "reshape_as", "ravel")
def _reshape(out: Result, x: Value, *_: Any) -> Value:
    return reshape(x, out.shape)


@reads("permute")
def _permute(_out: Result, x: Value, dims: list[int]) -> Value:
    return permute(x, *dims)


@reads("transpose.int", "t", "mT")
def _transpose(_out: Result, x: Value, a: int = -2, b: int = -1) -> Value:
    return transpose(x, a, b)


@reads("expand", "expand_as", "broadcast_to")
def _expand(out: Result, x: Value, *_: Any) -> Value:
    return expand(x, out.shape)


@reads("slice.Tensor")
def _slice(out: Result, x: Value, dim: int, start: Index | None, _end: Any, step: Index) -> Value:
    return narrow(x, dim, slice_start(start, x.shape[dim]), out.shape[dim], step)


@reads("select.int")
def _select(out: Result, x: Value, dim: int, position: Index) -> Value:
    return reshape(narrow(x, dim, from_end(position, x.shape[dim]), 1), out.shape)


@reads("split_with_sizes")
def _split_with_sizes(_out: Result, x: Value, sizes: list[Index], dim: int) -> list[Value]:
    return [narrow(x, dim, ix.total(sizes[:n]), size) for n, size in enumerate(sizes)]


@reads("flip")
def _flip(out: Result, x: Value, dims: list[int]) -> Value:
    flipped = {axis(dim, x.rank) for dim in dims}

    def body(*i: Index) -> Scalar:
        return at(x, *(x.shape[d] - 1 - i[d] if d in flipped else i[d] for d in range(x.rank)))

    return loop(out.shape, x.dtype, body)


@reads("repeat")
def _repeat(out: Result, x: Value, _counts: list[Index]) -> Value:
    def body(*i: Index) -> Scalar:
        return at(x, *(j % size for j, size in zip(i[len(i) - x.rank :], x.shape, strict=True)))

    return loop(out.shape, x.dtype, body)
