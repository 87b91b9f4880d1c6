"""The statistics of a group norm whose input is channels-last.

A group's elements lie far apart there, and groups are few. So each channel's moments are taken
over short pieces of the image first, by wide loads that fill the device. They are taken about the
piece's first element, so that they do not cancel.
"""

from collections.abc import Callable

import torch

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.constants import torch_dtype
from fuseline.compiler.ops.reductions import reduce
from fuseline.compiler.ops.views import reshape

_PIECE = 128  # pixels
_LEAST_PIXELS = 512  # with fewer, one dispatch is faster than three
_NARROW_GROUP = 16  # channels, each of which can afford to merge its group's moments by itself


def is_spread(x: Value) -> bool:
    """Whether it has many pixels, each with its channels side by side."""
    inner = [d for d in x.order if x.shape[d] != 1][-1:]
    pixels = ix.product(x.shape[2:])
    return inner == [1] and ix.upper(pixels) >= _LEAST_PIXELS and ix.lower(pixels) > 0


def _both(which: Index, first: Scalar, second: Scalar) -> Scalar:
    """Two results in one value, so that one dispatch makes them."""
    return where(sc.below(which, 1), first, second)


def centres_and_factors(x: Value, groups: int, eps: float) -> tuple[Value, Value]:
    """Each is `[batch, channel]`."""
    (batch, channels), pixels, real = x.shape[:2], ix.product(x.shape[2:]), x.dtype.compute
    x, width = reshape(x, (batch, channels, pixels)), channels // groups
    pieces, total = ix.ceil_div(pixels, _PIECE), sc.of_index(pixels * width, real)

    def of_piece(n: Index, piece: Index, which: Index, c: Index) -> Scalar:
        def term(k: Index) -> Scalar:
            step = at(x, n, c, piece * _PIECE + k) - at(x, n, c, piece * _PIECE)
            return where(sc.below(piece * _PIECE + k, pixels), _both(which, step, step * step), 0)

        return sc.combine("reduce", "add", [_PIECE], term)

    sums = copy(loop((batch, pieces, 2, channels), real, of_piece))
    shared = 1 if ix.upper(width) <= _NARROW_GROUP else width  # channels with one result
    shape = batch, 2, channels // shared

    def over_group(term: Callable[..., Scalar]) -> Value:
        """`term` gets a result's indices, and a piece's count, distance from the pivot and sums."""

        def each(n: Index, which: Index, own: Index, piece: Index, k: Index) -> Scalar:
            first = own * shared // width * width
            count = sc.of_index(ix.minimum(pixels - piece * _PIECE, _PIECE), real)
            shift = at(x, n, first + k, piece * _PIECE) - at(x, n, first, 0)
            plain, squares = (at(sums, n, piece, m, first + k) for m in (0, 1))
            return term((n, which, own), count, shift, plain, squares)

        return reshape(reduce("add", loop((*shape, pieces, width), real, each), (3, 4)), shape)

    distances = over_group(lambda _, count, shift, plain, __: count * shift + plain)

    def spread(i: Shape, count: Scalar, shift: Scalar, plain: Scalar, squares: Scalar) -> Scalar:
        """One that has overflowed stays infinite."""
        own = apply("minimum", plain * (plain / count), torch.finfo(torch_dtype(real)).max)
        apart = shift + plain / count - at(distances, *i) / total
        return apply("maximum", squares - own, 0) + count * apart * apart

    squares = over_group(spread)

    def statistic(n: Index, which: Index, own: Index) -> Scalar:
        centre = at(x, n, own * shared // width * width, 0) + at(distances, n, which, own) / total
        return _both(which, centre, apply("rsqrt", at(squares, n, which, own) / total + eps))

    both = copy(loop(shape, real, statistic))

    def part(which: int) -> Value:
        return loop((batch, channels), real, lambda n, c: at(both, n, which, c // shared))

    return part(0), part(1)
