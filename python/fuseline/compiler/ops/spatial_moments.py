"""The statistics of a group norm whose input is channels-last.

A group's elements lie far apart there, and groups are few. So each channel's moments are taken
over short pieces of the image first, by wide loads that fill the device. They are taken about the
piece's first element, so that they do not cancel. A target may instead have the product that
makes the image take them, over patches, and spare that pass.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop, streamed
from fuseline.compiler.ir.graph import Either, Loop, Streaming, Value
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.constants import torch_dtype
from fuseline.compiler.ops.reductions import reduce
from fuseline.compiler.ops.views import moved, narrow, reshape

_PIECE = 128  # pixels
_LEAST_PIXELS = 512  # with fewer, one dispatch is faster than three
_NARROW_GROUP = 16  # channels, each of which can afford to merge its group's moments by itself
PATCH_ROWS = 8  # pixels


def is_spread(x: Value) -> bool:
    """Whether it has many pixels, each with its channels side by side."""
    inner = [d for d in x.order if x.shape[d] != 1][-1:]
    pixels = ix.product(x.shape[2:])
    return inner == [1] and ix.upper(pixels) >= _LEAST_PIXELS and ix.lower(pixels) > 0


def _both(which: Index, first: Scalar, second: Scalar) -> Scalar:
    """Two results in one value, so that one dispatch makes them."""
    return where(sc.below(which, 1), first, second)


def patch_width(moments: Value, rows: Index, columns: Index) -> int:
    return ix.upper(2 * rows * columns // (PATCH_ROWS * moments.size))


def patch_of(moments: Value, rows: Index, columns: Index, m: Index, n: Index) -> Scalar:
    """The mean of the patch that has an element."""
    pixels, width = rows // moments.shape[0], columns // moments.shape[1]
    own = patch_width(moments, rows, columns)
    patch = m % pixels // PATCH_ROWS * (width // own) + n % width // own
    return at(moments, m // pixels, n // width, 0, patch)


@dataclass(frozen=True)
class PatchLoop(Loop):
    """`PatchMoments` as a loop, whose work an epilogue may take over."""


@dataclass(frozen=True)
class PatchMoments(Streaming):
    """`[1, pixel, channel]` gives `[batch, group, mean and variance, patch]`."""

    element: Scalar

    @property
    def hooks(self) -> tuple[Scalar, ...]:
        return (self.element,)

    def decompose(self, value: Value) -> Value:
        (x,) = value.inputs
        (_, rows, columns), (batch, groups, _, _) = x.shape, value.shape
        extents = PATCH_ROWS, patch_width(value, rows, columns)
        across = columns // groups // extents[1]

        def body(b: Index, group: Index, which: Index, patch: Index) -> Scalar:
            row = b * (rows // batch) + patch // across * PATCH_ROWS
            column = (group * across + patch % across) * extents[1]

            def average(term: Callable[[Scalar], Scalar]) -> Scalar:
                total = sc.combine(
                    "fold", "add", extents, lambda m, n: term(at(x, 0, row + m, column + n))
                )
                return total / math.prod(extents)

            mean = average(lambda y: y)
            return _both(which, mean, average(lambda y: (y - mean) * (y - mean)))

        moments = loop(value.shape, value.dtype, body)
        assert isinstance(moments.op, Loop)
        return replace(moments, op=PatchLoop(moments.op.body, stored=True), order=())


def _from_patches(x: Value, groups: int, eps: float) -> Value:
    """The statistics of `[batch, channel, pixel]`, as `[batch, 2, group]`."""
    (batch, channels, pixels), real = map(ix.upper, x.shape), x.dtype.compute
    rows, width = reshape(moved(x, 1, 2), (1, batch * pixels, channels)), channels // groups
    count = pixels // PATCH_ROWS * width // math.gcd(width, 4)
    patches = Value(PatchMoments(streamed(rows)), (rows,), (batch, groups, 2, count), real)

    def pivot(n: Index, group: Index) -> Scalar:
        return at(patches, n, group, 0, 0)

    def average(term: Callable[..., Scalar]) -> Value:
        def each(n: Index, which: Index, group: Index, patch: Index) -> Scalar:
            mean, variance = (at(patches, n, group, m, patch) for m in (0, 1))
            return term((n, which, group), mean - pivot(n, group), variance) * (1 / count)

        return reshape(
            reduce("add", loop((batch, 2, groups, count), real, each), 3), (batch, 2, groups)
        )

    offsets = average(lambda _, distance, __: distance)
    variances = average(lambda i, d, own: own + (d - at(offsets, *i)) * (d - at(offsets, *i)))

    def statistic(n: Index, which: Index, group: Index) -> Scalar:
        centre = pivot(n, group) + at(offsets, n, which, group)
        return _both(which, centre, apply("rsqrt", at(variances, n, which, group) + eps))

    return copy(loop((batch, 2, groups), real, statistic))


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

    def by_channel(y: Value) -> Value:
        count = channels // y.shape[2]
        return loop((batch, 2, channels), real, lambda n, which, c: at(y, n, which, c // count))

    both = by_channel(copy(loop(shape, real, statistic)))
    is_static = all(isinstance(size, int) for size in x.shape)
    if is_static and x.dtype.is_narrow_float and pixels % PATCH_ROWS == 0 and width % 2 == 0:
        patched = by_channel(_from_patches(x, groups, eps))
        both = Value(Either(), (patched, both), both.shape, real)
    centres, factors = (reshape(narrow(both, 1, n, 1), (batch, channels)) for n in (0, 1))
    return centres, factors
