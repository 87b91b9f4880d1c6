"""Pooling over the last two axes."""

from collections.abc import Sequence
from typing import Any

from fuseline.ir import index as ix
from fuseline.ir import scalar as sc
from fuseline.ir.build import at, loop
from fuseline.ir.graph import Value
from fuseline.ir.index import Index
from fuseline.ir.scalar import Scalar
from fuseline.kernels.pointwise import elementwise
from fuseline.kernels.reductions import mean
from fuseline.plugins.registry import Result, reads

Window = tuple[Index, Index]  # its first position, and the one after its last


def pair(values: Sequence[int]) -> tuple[int, int]:
    return values[0], values[-1]


@reads("max_pool2d", "max_pool2d_with_indices")
def max_pool2d(
    out: Result,
    x: Value,
    size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    _ceil_mode: bool,
) -> list[Value]:
    geometry = list(zip(pair(stride or size), pair(padding), pair(dilation), strict=True))

    def body(*i: Index) -> Scalar:
        def element(*taps: Index) -> Scalar:
            point = [
                p * s - d + t * k for p, t, (s, d, k) in zip(i[-2:], taps, geometry, strict=True)
            ]
            lowest = sc.identity("maximum", x.dtype)
            return sc.where(sc.inside(point, x.shape[-2:]), at(x, *i[:-2], *point), lowest)

        return sc.combine("fold", "maximum", pair(size), element)

    return [loop(out.shape, out.dtype, body)]


def _window_sum(
    x: Value, lead: Sequence[Index], windows: list[Window], most: list[Index]
) -> Scalar:
    def element(*taps: Index) -> Scalar:
        point = [first + tap for (first, _), tap in zip(windows, taps, strict=True)]
        counted = sc.inside(point, x.shape[-2:]) & sc.inside(point, [end for _, end in windows])
        return sc.where(counted, at(x, *lead, *point), 0)

    return sc.combine("fold", "add", most, element)


def _area(windows: list[Window]) -> Index:
    return ix.product(end - first for first, end in windows)


@reads("adaptive_avg_pool2d", "_adaptive_avg_pool2d")
def adaptive_avg_pool2d(out: Result, x: Value, _size: Any) -> Value:
    if out.shape[-2:] == (1, 1):
        return elementwise(out, lambda a: a, mean(x, [-2, -1]))
    sizes = list(zip(x.shape[-2:], out.shape[-2:], strict=True))
    most = [ix.ceil_div(n, m) + int(n % m != 0) for n, m in sizes]

    def body(*i: Index) -> Scalar:
        windows = [
            (p * n // m, ix.ceil_div((p + 1) * n, m))
            for p, (n, m) in zip(i[-2:], sizes, strict=True)
        ]
        return _window_sum(x, i[:-2], windows, most) / sc.of_index(_area(windows), x.dtype)

    return loop(out.shape, out.dtype, body)


@reads("avg_pool2d")
def avg_pool2d(
    out: Result,
    x: Value,
    size: list[int],
    stride: list[int],
    padding: list[int],
    _ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Value:
    geometry = list(zip(pair(size), pair(stride or size), pair(padding), x.shape[-2:], strict=True))

    def body(*i: Index) -> Scalar:
        windows, counted = [], []
        for p, (width, step, pad, limit) in zip(i[-2:], geometry, strict=True):
            first, margin = p * step - pad, pad * count_padding
            windows.append((first, first + width))
            counted.append((ix.maximum(first, -margin), ix.minimum(first + width, limit + margin)))
        total = _window_sum(x, i[:-2], windows, list(pair(size)))
        return total / sc.of_index(divisor or _area(counted), x.dtype)

    return loop(out.shape, out.dtype, body)
