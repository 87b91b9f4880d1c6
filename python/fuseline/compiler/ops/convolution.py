"""Convolution. It is channels-last inside, and the values after it inherit that layout."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import conv2d

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop
from fuseline.compiler.ir.graph import Constant, Template, Value
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ir.weight import assume
from fuseline.compiler.ops.constants import all_finite, constant, filled, is_known, weight_of
from fuseline.compiler.ops.joining import pad
from fuseline.compiler.ops.matmul import batched_matmul, with_bias
from fuseline.compiler.ops.pointwise import convert
from fuseline.compiler.ops.pooling import each_axis
from fuseline.compiler.ops.reductions import reduce, widened
from fuseline.compiler.ops.registry import Result, lowers
from fuseline.compiler.ops.views import moved, permute, reshape


def _rearranged(weight: Value) -> Value:
    """A known weight, stored in the order of this view of it."""
    is_view = is_known(weight) and not isinstance(weight.op, Constant)
    return constant(weight_of(weight)) if is_view else weight


@dataclass(frozen=True)
class Conv(Template):
    """`x[N, H, W, C]` and `w[K, R, S, C / groups]`, with an optional bias, give `[N, P, Q, K]`."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def operand_names(self) -> tuple[str, ...]:
        return "x", "w", "bias"

    def check(self, x: Any, w: Any, bias: Any = None) -> str | None:
        shaped = len(x.shape) == len(w.shape) == 4 and x.shape[3] == w.shape[3] * self.groups
        fits = shaped and x.dtype is w.dtype and (bias is None or bias.shape == w.shape[:1])
        pairs = len(self.stride) == len(self.padding) == len(self.dilation) == 2
        return None if fits and pairs else "it takes x[N, H, W, C], w[K, R, S, C / groups], bias[K]"

    def reference(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        image, weight = x.movedim(-1, 1), w.movedim(-1, 1)
        y = conv2d(image, weight, None, self.stride, self.padding, self.dilation, self.groups)
        return (y.movedim(1, -1) + (0 if bias is None else bias)).to(x.dtype)

    def tap(self, x: Value, n: Index, p: Index, q: Index, r: Index, s: Index, c: Index) -> Scalar:
        """What tap (r, s) of the window at (p, q) sees."""
        row = p * self.stride[0] - self.padding[0] + r * self.dilation[0]
        column = q * self.stride[1] - self.padding[1] + s * self.dilation[1]
        valid = sc.TRUE
        for position, size, padding in zip((row, column), x.shape[1:3], self.padding, strict=True):
            valid = valid & sc.inside([position], [size]) if padding else valid
        return sc.where(valid, at(x, n, row, column, c), 0)

    def decompose(self, value: Value) -> Value:
        """A loop across output channels, which is the fast form for a depthwise convolution."""
        x, w, *bias = value.inputs
        taps = _rearranged(permute(w, 1, 2, 3, 0))
        per_group = w.shape[0] // self.groups

        def body(n: Index, p: Index, q: Index, k: Index) -> Scalar:
            def product(r: Index, s: Index, c: Index) -> Scalar:
                channel = k // per_group * w.shape[3] + c
                return self.tap(x, n, p, q, r, s, channel) * at(taps, r, s, c, k)

            return sc.combine("fold", "add", w.shape[1:], product)

        return with_bias(value, loop(value.shape, value.dtype.compute, body), *bias)

    def as_matmul(self, value: Value) -> Value:
        """A product with the matrix of windows, which a template reads in place."""
        x, w, *bias = value.inputs
        points, window = value.shape[:3], w.shape[1:]

        def body(group: Index, m: Index, k: Index) -> Scalar:
            r, s, c = ix.unflatten(k, window)
            n, p, q = ix.unflatten(m, points)
            return self.tap(x, n, p, q, r, s, group * window[2] + c)

        windows = loop([self.groups, ix.product(points), ix.product(window)], x.dtype, body)
        weights = reshape(
            _rearranged(w), [self.groups, w.shape[0] // self.groups, ix.product(window)]
        )
        if self.groups == 1:
            return reshape(batched_matmul(windows, weights, *bias), value.shape)
        sums = reshape(permute(batched_matmul(windows, weights), 1, 0, 2), value.shape)
        return with_bias(value, sums, *bias)


@dataclass(frozen=True)
class _Geometry:
    """With a number for each axis of the image."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def result(self, x: Value, w: Value) -> Shape:
        axes = zip(x.shape[1:], w.shape[1:], self.stride, self.padding, self.dilation, strict=False)
        sizes = (
            (n + 2 * pad - gap * (taps - 1) - 1) // step + 1 for n, taps, step, pad, gap in axes
        )
        return (x.shape[0], *sizes, w.shape[0])


def _convolve(x: Value, w: Value, bias: Value | None, g: _Geometry) -> Value:
    """All channels-last. One axis gains another, and the first of three goes into the channels."""
    shape = g.result(x, w)
    if x.rank == 3:
        x, w = (reshape(y, [y.shape[0], 1, *y.shape[1:]]) for y in (x, w))
        flat = _Geometry((1, *g.stride), (0, *g.padding), (1, *g.dilation), g.groups)
        return reshape(_convolve(x, w, bias, flat), shape)
    if x.rank == 5:
        taps, per_group = w.shape[1], w.shape[4]

        def slices(image: Index, row: Index, column: Index, channel: Index) -> Scalar:
            n, p = ix.unflatten(image, shape[:2])
            group, tap, c = ix.unflatten(channel, (g.groups, taps, per_group))
            depth = p * g.stride[0] - g.padding[0] + tap * g.dilation[0]
            element = at(x, n, depth, row, column, group * per_group + c)
            return sc.where(sc.inside([depth], x.shape[1:2]), element, 0)

        images = copy(
            loop((shape[0] * shape[1], *x.shape[2:4], x.shape[4] * taps), x.dtype, slices)
        )
        w = _rearranged(reshape(moved(w, 1, 3), (w.shape[0], *w.shape[2:4], taps * per_group)))
        flat = _Geometry(g.stride[1:], g.padding[1:], g.dilation[1:], g.groups)
        return reshape(_convolve(images, w, bias, flat), shape)
    inputs = (x, w) if bias is None else (x, w, bias)
    return Value(Conv(g.stride, g.padding, g.dilation, g.groups), inputs, shape, x.dtype)


def _phases(taps: int, period: int) -> list[tuple[range, int]]:
    """Every `period`th tap makes a phase. For each length: the first taps, and the length."""
    length, longer = divmod(taps, period)
    kinds = (range(longer), length + 1), (range(longer, period), length)
    return [kind for kind in kinds if all(kind)]


def _spread_out(x: Value, w: Value, bias: Value | None, g: _Geometry, shape: Shape) -> Value:
    """A transposed convolution, as plain ones with a channel for each phase of the stride.

    Tap `t` reaches only the results of phase `t * dilation % stride`. Phases share a convolution
    if they have as many taps, since a zero added to the others would spread an infinity or a NaN.
    """
    axes, inputs, outputs = range(len(g.stride)), w.shape[0] // g.groups, w.shape[-1]
    common = [math.gcd(g.stride[d], g.dilation[d]) for d in axes]
    period, gap = ([sizes[d] // common[d] for d in axes] for sizes in (g.stride, g.dilation))

    def convolved(firsts: Sequence[range], taps: Sequence[int]) -> Value:
        channels = (g.groups, *map(len, firsts), outputs)

        def weight(k: Index, *i: Index) -> Scalar:
            group, *phases, c = ix.unflatten(k, channels)
            point = (firsts[d].start + phases[d] + (taps[d] - 1 - i[d]) * period[d] for d in axes)
            return at(w, group * inputs + i[-1], *point, c)

        def offset(k: Index) -> Scalar:
            assert bias is not None
            group, *_, c = ix.unflatten(k, channels)
            return at(bias, group * outputs + c)

        count, padding = ix.product(channels), tuple((taps[d] - 1) * gap[d] for d in axes)
        return _convolve(
            x,
            _rearranged(loop((count, *taps, inputs), w.dtype, weight)),
            bias and _rearranged(loop((count,), bias.dtype, offset)),
            _Geometry((1,) * len(axes), padding, tuple(gap), g.groups),
        )

    kinds = itertools.product(*(_phases(ix.upper(w.shape[d + 1]), period[d]) for d in axes))
    parts = {
        firsts: convolved(firsts, taps) for firsts, taps in (zip(*x, strict=True) for x in kinds)
    }

    def body(n: Index, *i: Index) -> Scalar:
        places = [i[d] + g.padding[d] for d in axes]
        first = [places[d] // common[d] * pow(gap[d], -1, period[d]) % period[d] for d in axes]
        reached = sc.inside([places[d] % common[d] for d in axes], [1] * len(axes))
        result = at(bias, i[-1]) if bias else sc.const(0, x.dtype)
        for firsts, part in parts.items():
            counts, phases = [*map(len, firsts)], [first[d] - firsts[d].start for d in axes]
            own = [phases[d] % counts[d] for d in axes]  # the same where valid, and seen to fit
            starts = [places[d] - (firsts[d].start + own[d]) * g.dilation[d] for d in axes]
            point = [starts[d] // g.stride[d] for d in axes]
            valid = reached & sc.inside([*phases, *point], [*counts, *part.shape[1:-1]])
            k = ix.flatten((i[-1] // outputs, *own, i[-1] % outputs), (g.groups, *counts, outputs))
            result = sc.where(valid, at(part, n, *point, k), result)
        return result

    return loop(shape, x.dtype, body)


def _transpose(x: Value, w: Value, bias: Value | None, g: _Geometry, shape: Shape) -> Value:
    """`_spread_out` pads the image, so a weight that is not finite needs the definition."""
    y = _spread_out(x, w, bias, g, shape)
    axes, inputs, outputs = range(len(g.stride)), w.shape[0] // g.groups, w.shape[-1]
    if is_known(w) and assume("to be finite", all_finite, weight_of(w)):
        return y
    zero, window = reduce("add", widened(w, lambda tap: tap * 0), None), (*w.shape[1:-1], inputs)

    def body(n: Index, *i: Index) -> Scalar:
        def product(k: Index) -> Scalar:
            *taps, c = ix.unflatten(k, window)
            channel = i[-1] // outputs * inputs + c
            places = [i[d] + g.padding[d] - taps[d] * g.dilation[d] for d in axes]
            point = [places[d] // g.stride[d] for d in axes]
            reached = sc.inside([places[d] % g.stride[d] for d in axes], [1] * len(axes))
            term = at(x, n, *point, channel) * at(w, channel, *taps, i[-1] % outputs)
            return sc.where(reached & sc.inside(point, x.shape[1:-1]), term, 0)

        finite, size = sc.apply("eq", at(zero, *[0] * w.rank), 0), ix.product(window)
        total = sc.fold_first("add", sc.where(finite, 0, sc.of_index(size)), size, product)
        return sc.where(finite, at(y, n, *i), total + at(bias, i[-1]) if bias else total)

    return loop(shape, x.dtype, body)


@lowers("convolution")
def convolution(out: Result, x: Value, weight: Value, bias: Value | None, *args: Any) -> Value:
    stride, padding, dilation, transposed, _output_padding, groups = args
    if 0 in (*out.shape, *x.shape):
        return filled(out, 0)
    rank, bias = weight.rank - 2, bias and convert(bias, out.dtype)
    x = moved(reshape(convert(x, out.dtype), (1, *x.shape)[-weight.rank :]), 1, -1)
    w, dilation = moved(convert(weight, out.dtype), 1, -1), each_axis(dilation, rank)
    if isinstance(padding, str):  # an odd margin has its larger half at the end
        reach = zip(w.shape[1:], dilation, strict=False)
        margins = [ix.upper(size - 1) * gap * (padding == "same") for size, gap in reach]
        padding = [margin // 2 for margin in margins]
        x = pad(x, [size + n % 2 for size, n in zip(x.shape, [0, *margins, 0], strict=True)])
    g = _Geometry(each_axis(stride, rank), each_axis(padding, rank), dilation, groups)
    shape = (x.shape[0], *out.shape[-rank:], out.shape[-rank - 1])
    y = _transpose(x, w, bias, g, shape) if transposed else _convolve(x, w, bias, g)
    return reshape(moved(y, -1, 1), out.shape)


@lowers("conv1d", "conv2d", "conv3d")
def _plain(out: Result, x: Value, weight: Value, bias: Value | None, *args: Any) -> Value:
    stride, padding, dilation, groups = args
    return convolution(out, x, weight, bias, stride, padding, dilation, False, None, groups)


@lowers("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _transposed(out: Result, x: Value, weight: Value, bias: Value | None, *args: Any) -> Value:
    stride, padding, more, groups, dilation = args
    return convolution(out, x, weight, bias, stride, padding, dilation, True, more, groups)
