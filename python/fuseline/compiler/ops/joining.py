"""Tensors pieced together from others: concatenation, padding and replaced slices."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop, scatter
from fuseline.compiler.ir.deferred import number
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.constants import derived, filled, is_known
from fuseline.compiler.ops.pointwise import convert
from fuseline.compiler.ops.registry import Result, lowers
from fuseline.compiler.ops.views import axis, from_end, replaced, reshape, slice_start, strided
from fuseline.compiler.ops.writes import with_view_replaced

_MOST_CHOICES = 8  # an element of a concatenation tries all of its parts


def _padded(data: torch.Tensor, widths: list[int], fill: float) -> torch.Tensor:
    return torch.nn.functional.pad(data, widths, value=fill)


def pad(x: Value, shape: Sequence[Index], before: Sequence[Index] = (), fill: float = 0) -> Value:
    """`x` within a tensor of `shape`, starting at `before`. A constant stays one."""
    starts = before or [0] * x.rank
    if tuple(shape) == x.shape and not any(starts):
        return x
    edges = [
        n for d in reversed(range(x.rank)) for n in (starts[d], shape[d] - x.shape[d] - starts[d])
    ]
    widths = [n for n in edges if isinstance(n, int)]
    if is_known(x) and widths == edges and isinstance(fill, int | float):
        return derived(shape, x.dtype, _padded, x, widths, fill)

    def body(*i: Index) -> Scalar:
        point = [index - start for index, start in zip(i, starts, strict=True)]
        outside = sc.rounded(number(fill, x.dtype), x.dtype)
        return sc.where(sc.inside(point, x.shape), at(x, *point), outside)

    return loop(shape, x.dtype, body)


def pad_axis(x: Value, dim: int, multiple: int) -> Value:
    """`x` with zeros after it, so that one size is a multiple of `multiple`."""
    dim = axis(dim, x.rank)
    return pad(x, replaced(x.shape, dim, ix.ceil_div(x.shape[dim], multiple) * multiple))


@lowers("constant_pad_nd")
def _constant_pad(out: Result, x: Value, widths: list[Index], fill: float) -> Value:
    before = widths[-2::-2]
    return pad(x, out.shape, [*[0] * (x.rank - len(before)), *before], fill)


def _laid_in_turn(out: Result, parts: list[Value], dim: int) -> Value:
    """A few parts at a time are written into one buffer, so that the work stays linear."""

    def laid(base: Value, piece: Value, start: Index) -> Value:
        def body(*i: Index) -> tuple[Shape, Scalar, Scalar]:
            return replaced(i, dim, start + i[dim]), at(piece, *i), sc.TRUE

        return scatter(base, piece.shape, body)

    result, start = filled(out, 0), ix.total([])
    for first in range(0, len(parts), _MOST_CHOICES):
        some = parts[first : first + _MOST_CHOICES]
        size = ix.total(x.shape[dim] for x in some)
        piece = cat(Result(replaced(out.shape, dim, size), out.dtype), some, dim)
        result, start = laid(result, piece, start), start + size
    return result


@lowers("cat.default", "concat.default", "concatenate.default")
def cat(out: Result, tensors: list[Value], dim: int) -> Value:
    dim = axis(dim, len(out.shape))
    parts = [convert(x, out.dtype) for x in tensors if 0 not in x.shape]
    if len(parts) > _MOST_CHOICES:
        return _laid_in_turn(out, parts, dim)

    def body(*i: Index) -> Scalar:
        def piece(among: list[Value], start: Index) -> Scalar:
            if len(among) == 1:
                return at(among[0], *replaced(i, dim, i[dim] - start))
            left, right = among[: len(among) // 2], among[len(among) // 2 :]
            middle = start + ix.total(x.shape[dim] for x in left)
            return sc.where(sc.below(i[dim], middle), piece(left, start), piece(right, middle))

        return piece(parts, 0)

    return loop(out.shape, out.dtype, body)


@lowers("stack")
def stack(out: Result, tensors: list[Value], dim: int) -> Value:
    dim = axis(dim, len(out.shape))
    return cat(out, [reshape(x, replaced(out.shape, dim, 1)) for x in tensors], dim)


@lowers("slice_scatter")
def slice_scatter(
    _out: Result, x: Value, new: Value, dim: int, start: Index | None, _end: Any, step: Index
) -> Value:
    dim, new = axis(dim, x.rank), convert(new, x.dtype)
    first = slice_start(start, x.shape[dim])

    def body(*i: Index) -> Scalar:
        position = (i[dim] - first) // step
        taken = sc.inside([position], [new.shape[dim]]) & sc.below((i[dim] - first) % step, 1)
        return sc.where(taken, at(new, *replaced(i, dim, position)), at(x, *i))

    def place(*i: Index) -> Shape:
        return replaced(i, dim, first + i[dim] * step)

    return x if 0 in new.shape else with_view_replaced(x, new, place, body)


@lowers("select_scatter")
def select_scatter(out: Result, x: Value, new: Value, dim: int, position: Index) -> Value:
    dim = axis(dim, x.rank)
    new = reshape(new, replaced(x.shape, dim, 1))
    return slice_scatter(out, x, new, dim, from_end(position, x.shape[dim]), None, 1)


@lowers("diagonal_scatter")
def _diagonal_scatter(out: Result, x: Value, new: Value, offset: int, *dims: int) -> Value:
    first, second = (axis(dim, x.rank) for dim in dims)

    def body(*i: Index) -> Scalar:
        others = (index for dim, index in enumerate(i) if dim not in (first, second))
        put = at(convert(new, x.dtype), *others, i[first if offset >= 0 else second])
        return sc.where(sc.inside([i[second] - i[first] - offset], [1]), put, at(x, *i))

    return loop(out.shape, out.dtype, body)


@lowers("as_strided_scatter")
def _as_strided_scatter(out: Result, x: Value, new: Value, _size: Any, *layout: Any) -> Value:
    position, new = strided(x.size, new.shape, *layout), convert(new, out.dtype)
    return scatter(
        x, new.shape, lambda *i: (ix.unflatten(position(*i), x.shape), at(new, *i), sc.TRUE)
    )


def _triangle(side: int, out: Result, x: Value, diagonal: Index) -> Value:
    def body(*i: Index) -> Scalar:
        return sc.where(sc.below(-1, side * (i[-1] - i[-2] - diagonal)), at(x, *i), 0)

    return loop(out.shape, out.dtype, body)


lowers("triu")(partial(_triangle, 1))
lowers("tril")(partial(_triangle, -1))
