"""Convolution. It is channels-last inside, and the values after it inherit that layout."""

from dataclasses import dataclass

from fuseline.ir import index as ix
from fuseline.ir import scalar as sc
from fuseline.ir.build import at, loop
from fuseline.ir.graph import Constant, Template, Value
from fuseline.ir.index import Index
from fuseline.ir.scalar import Scalar
from fuseline.kernels.constants import constant, data_of, filled
from fuseline.kernels.joining import pad
from fuseline.kernels.matmul import batched_matmul, with_bias
from fuseline.kernels.pointwise import convert
from fuseline.kernels.pooling import pair
from fuseline.kernels.views import permute, reshape
from fuseline.plugins.registry import Result, UnsupportedError, reads


def _rearranged(weight: Value) -> Value:
    """A known weight, stored in the order of this view of it."""
    data = data_of(weight)
    return weight if data is None or isinstance(weight.op, Constant) else constant(data)


@dataclass(frozen=True)
class Conv(Template):
    """`x[N, H, W, C]` and `w[K, R, S, C / groups]`, with an optional bias, give `[N, P, Q, K]`."""

    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int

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


@reads("conv2d")
def conv2d(
    out: Result,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    groups: int,
) -> Value:
    if 0 in out.shape:
        return filled(out, 0)
    x = permute(reshape(convert(x, out.dtype), (1, *x.shape)[-4:]), 0, 2, 3, 1)
    w = permute(convert(weight, out.dtype), 0, 2, 3, 1)
    if isinstance(padding, str):
        reach = zip(w.shape[1:3], pair(dilation), strict=True)
        rows, columns = (ix.upper(size - 1) * gap * (padding == "same") for size, gap in reach)
        padding = [rows // 2, columns // 2]
        x = pad(x, [x.shape[0], x.shape[1] + rows % 2, x.shape[2] + columns % 2, x.shape[3]])
    op = Conv(pair(stride), pair(padding), pair(dilation), groups)
    inputs = (x, w) if bias is None else (x, w, convert(bias, out.dtype))
    y = Value(op, inputs, (x.shape[0], *out.shape[-2:], w.shape[0]), out.dtype)
    return reshape(permute(y, 0, 3, 1, 2), out.shape)


@reads("conv1d")
def conv1d(
    out: Result,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    groups: int,
) -> Value:
    x, weight = (reshape(y, [*y.shape[:-1], 1, y.shape[-1]]) for y in (x, weight))
    tall = Result((*out.shape[:-1], 1, out.shape[-1]), out.dtype)
    padding = padding if isinstance(padding, str) else [0, *padding]
    y = conv2d(tall, x, weight, bias, [1, *stride], padding, [1, *dilation], groups)
    return reshape(y, out.shape)


@reads("convolution")
def convolution(
    out: Result,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    _output_padding: list[int],
    groups: int,
) -> Value:
    if transposed or weight.rank > 4:
        raise UnsupportedError("transposed and 3-D convolutions are not supported")
    read = conv2d if weight.rank == 4 else conv1d
    return read(out, x, weight, bias, stride, padding, dilation, groups)
