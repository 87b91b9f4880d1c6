"""Interpolation and grid sampling. Coordinates are computed in PyTorch's order of roundings."""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from operator import add, and_, mul
from typing import Any

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.activations import clamp, relu
from fuseline.compiler.ops.byte_resampling import resized_bytes
from fuseline.compiler.ops.pointwise import as_stored
from fuseline.compiler.ops.reductions import finish
from fuseline.compiler.ops.registry import Result, UnsupportedError, lowers
from fuseline.compiler.ops.views import replaced

Taps = list[tuple[Scalar, Scalar]]  # whole positions, as floats, with their weights


def _triangle(distance: Scalar) -> Scalar:
    return relu(1 - apply("abs", distance))


def _cubic(distance: Scalar, a: float) -> Scalar:
    """Keys' kernel."""
    x = apply("abs", distance)
    near, far = ((x * (a + 2) - (a + 3)) * x * x + 1), ((x * a - 5 * a) * x + 8 * a) * x - 4 * a
    return where(x < 1, near, where(x < 2, far, 0))


def _taps(mode: str, point: Scalar) -> Taps:
    first = apply("floor", point)
    part = point - first
    if mode == "linear":
        return [(first, 1 - part), (first + 1, part)]
    return [(first + n, _cubic(part - n, -0.75)) for n in range(-1, 3)]


def _resized(x: Value, dim: int, size: Index, mode: str, corners: bool, factor: Any) -> Value:
    old, real = x.shape[dim], x.dtype.compute if x.dtype.is_float else DType.FLOAT32
    before, after = sc.of_index(old, real), sc.of_index(size, real)
    if corners:
        scale = where(after > 1, (before - 1) / (after - 1), 0)
    else:
        scale = sc.const(1 / factor, real) if factor else before / after
    if mode.endswith("aa"):
        by_sizes = ix.ceil_div(old, ix.maximum(size - corners, 1))
        most = math.ceil(1 / factor) if factor and not corners else by_sizes
        scale = where(apply("eq", before, after), 1, scale)  # whatever the factor
        return _antialiased(x, dim, size, mode == "linear_aa", scale, most)
    times = size // old
    repeats = times in (1, 2, 4, 8) and size == times * old and factor in (None, times)

    def body(*i: Index) -> Scalar:
        def element(position: Scalar) -> Scalar:
            return at(x, *replaced(i, dim, sc.clamped(sc.cast(position, DType.INT32), old)))

        if mode.startswith("nearest") and repeats:  # a view
            return at(x, *replaced(i, dim, i[dim] // times))
        here = sc.of_index(i[dim], real)
        if mode.startswith("nearest"):
            return element((here if mode == "nearest" else here + 0.5) * scale)
        point = here * scale if corners else (here + 0.5) * scale - 0.5
        if mode == "linear":
            point = where(apply("eq", before, after), here, relu(point))
        return reduce(add, (element(tap) * weight for tap, weight in _taps(mode, point)))

    dtype = x.dtype if mode.startswith("nearest") else real
    return loop(replaced(x.shape, dim, size), dtype, body)


def _antialiased(
    x: Value, dim: int, size: Index, linear: bool, scale: Scalar, most: Index
) -> Value:
    """Shrinking by up to `most` stretches the kernel, whose weights are a table."""
    old, real, radius = x.shape[dim], scale.dtype, 1 if linear else 2
    stretch, taps = apply("maximum", scale, 1), 2 * radius * most + 2

    def span(j: Index) -> tuple[Scalar, Scalar, Scalar]:
        centre = (sc.of_index(j, real) + 0.5) * scale
        first = relu(apply("trunc", centre - stretch * radius + 0.5))
        end = apply(
            "minimum", apply("trunc", centre + stretch * radius + 0.5), sc.of_index(old, real)
        )
        return centre, sc.cast(first, DType.INT32), sc.cast(end - first, DType.INT32)

    def weight(j: Index, k: Index) -> Scalar:
        centre, first, _ = span(j)
        distance = (sc.cast(first, real) + sc.of_index(k, real) - centre + 0.5) / stretch
        return _triangle(distance) if linear else _cubic(distance, -0.5)

    def entry(j: Index, k: Index) -> Scalar:
        """A row has its first position and its count, and then the weights."""
        _, first, count = span(j)
        share = weight(j, k - 2) / sc.fold_first("add", count, taps, partial(weight, j))
        return where(sc.below(k, 2), sc.cast(where(sc.below(k, 1), first, count), real), share)

    table = copy(loop((size, taps + 2), real, entry))

    def body(*i: Index) -> Scalar:
        first, count = (sc.cast(at(table, i[dim], k), DType.INT32) for k in (0, 1))

        def term(k: Index) -> Scalar:
            position = sc.clamped(first + sc.of_index(k, DType.INT32), old)
            return at(x, *replaced(i, dim, position)) * at(table, i[dim], k + 2)

        return sc.fold_first("add", count, taps, term)

    return loop(replaced(x.shape, dim, size), real, body)


def _interpolate(mode: str, out: Result, x: Value, _size: Any, *args: Any) -> Value:
    """The factors come as one list, or one by one."""
    corners, *factors = (False, *args) if mode.startswith("nearest") else args
    factors = factors[0] if isinstance(factors[0], list) else factors * (x.rank - 2)
    if not x.dtype.is_float and not mode.startswith("nearest"):
        if x.dtype is not DType.UINT8 or x.rank != 4:
            raise UnsupportedError("of integers, only images of bytes are interpolated")
        for dim in (3, 2):
            x = resized_bytes(x, dim, out.shape[dim], mode, corners, factors[dim - 2])
        return x
    if mode == "nearest" and x.rank == 4 and x.shape == out.shape:  # whatever the factors
        return x
    # Lanes share their taps along all axes but the last. So when shrinking, that one goes last.
    for dim in range(2, x.rank)[:: 1 if mode.endswith("aa") else -1]:
        x = _resized(x, dim, out.shape[dim], mode, corners, factors[dim - 2])
    return finish(out, x)


for _mode, _operators in {
    "nearest": [f"upsample_nearest{n}d" for n in (1, 2, 3)],
    "nearest_exact": [f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)],
    "linear": ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"],
    "cubic": ["upsample_bicubic2d"],
    "linear_aa": ["_upsample_bilinear2d_aa"],
    "cubic_aa": ["_upsample_bicubic2d_aa"],
}.items():
    lowers(*_operators)(partial(_interpolate, _mode))

_ZEROS, _BORDER, _REFLECTION = range(3)


def _padded(point: Scalar, size: Scalar, padding: int, corners: bool) -> Scalar:
    if padding == _REFLECTION:
        low, span = (0, size - 1) if corners else (-0.5, size)
        distance = apply("abs", point - low)
        rest, flips = apply("fmod", distance, span), apply("floor", distance / span)
        even = apply("eq", apply("fmod", flips, 2), 0)
        point = where(span > 0, where(even, rest, span - rest) + low, 0)
    return point if padding == _ZEROS else clamp(point, sc.const(0, point.dtype), size - 1)


@lowers("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(
    out: Result, x: Value, grid: Value, mode: int, padding: int, corners: bool
) -> Value:
    name, real = ("linear", "nearest", "cubic")[mode], out.dtype.compute
    grid = as_stored(grid)

    def taps_of(dim: int, i: Sequence[Index]) -> Taps:
        size = sc.of_index(x.shape[dim], real)
        unit = sc.cast(at(grid, i[0], *i[2:], x.rank - 1 - dim), real) + 1
        point = unit * ((size - 1) * 0.5) if corners else unit * (size * 0.5) - 0.5
        pad = partial(_padded, size=size, padding=padding, corners=corners)
        if name == "cubic":
            return [(pad(tap), weight) for tap, weight in _taps(name, point)]
        nearest = [(apply("rint", pad(point)), sc.const(1, real))]
        return nearest if name == "nearest" else _taps(name, pad(point))

    def body(*i: Index) -> Scalar:
        def sample(taps: Sequence[tuple[Scalar, Scalar]]) -> Scalar:
            pairs = [(tap, size) for (tap, _), size in zip(taps, x.shape[2:], strict=True)]
            inside = reduce(and_, ((tap >= 0) & (tap < sc.of_index(n, real)) for tap, n in pairs))
            point = (sc.clamped(sc.cast(where(inside, tap, 0), DType.INT32), n) for tap, n in pairs)
            return where(inside, at(x, *i[:2], *point), 0) * reduce(mul, (w for _, w in taps))

        each = (taps_of(dim, i) for dim in range(2, x.rank))
        return reduce(add, map(sample, itertools.product(*each)))

    return loop(out.shape, out.dtype, body)
