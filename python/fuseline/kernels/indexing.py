"""Operators whose positions come from data.

A position out of range reads zero, writes nothing and raises the program's flag.
"""

from collections.abc import Sequence
from typing import Any

from fuseline.ir import scalar as sc
from fuseline.ir.build import at, broadcast_at, loop, scatter
from fuseline.ir.dtype import DType
from fuseline.ir.graph import Value
from fuseline.ir.index import Index
from fuseline.ir.scalar import Scalar
from fuseline.kernels.pointwise import convert
from fuseline.kernels.views import axis, replaced, reshape
from fuseline.plugins.registry import Result, UnsupportedError, reads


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


def _ranked(x: Value) -> Value:
    return x if x.rank else reshape(x, [1])


@reads("embedding")
def embedding(out: Result, table: Value, ids: Value, *_: Any) -> Value:
    return loop(out.shape, out.dtype, lambda *i: _take(table, [at(ids, *i[:-1]), i[-1]]))


@reads("gather.default")
def gather(out: Result, x: Value, dim: int, positions: Value) -> Value:
    x, positions = _ranked(x), _ranked(positions)
    dim = axis(dim, x.rank)
    taken = loop(positions.shape, x.dtype, lambda *i: _take(x, _with(i, dim, at(positions, *i))))
    return reshape(taken, out.shape)


@reads("index_select.default")
def index_select(out: Result, x: Value, dim: int, positions: Value) -> Value:
    x, positions = _ranked(x), _ranked(positions)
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


@reads("index.Tensor", "_unsafe_index.Tensor")
def index(out: Result, x: Value, positions: list[Value | None]) -> Value:
    where = _AdvancedIndex(x, positions)
    return loop(out.shape, out.dtype, lambda *i: _take(x, where(i), wrap=True))


@reads("index_put.default")
def index_put(
    _out: Result, x: Value, positions: list[Value | None], new: Value, add: bool
) -> Value:
    if add:
        raise UnsupportedError("accumulate=True is not supported")
    where = _AdvancedIndex(x, positions)
    new = convert(reshape(new, new.shape[max(new.rank - len(where.shape), 0) :]), x.dtype)

    def body(*i: Index) -> tuple[list[Index], Scalar, Scalar]:
        indices, valid = _locate(x, where(i), wrap=True)
        return indices, broadcast_at(new, i), valid

    return scatter(x, where.shape, body)


@reads("index_copy.default")
def index_copy(out: Result, x: Value, dim: int, positions: Value, new: Value) -> Value:
    x, positions, new = _ranked(x), _ranked(positions), _ranked(new)
    dim = axis(dim, x.rank)

    def body(*i: Index) -> tuple[list[Index], Scalar, Scalar]:
        indices, valid = _locate(x, _with(i, dim, at(positions, i[dim])))
        return indices, at(new, *i), valid

    return reshape(scatter(x, new.shape, body), out.shape)
