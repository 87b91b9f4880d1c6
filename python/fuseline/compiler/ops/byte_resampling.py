"""Resizing of uint8 images, in eager's fixed point: an axis at a time, with weights of 16 bits."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

import torch

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops import reductions
from fuseline.compiler.ops.constants import constant
from fuseline.compiler.ops.registry import UnsupportedError
from fuseline.compiler.ops.views import replaced

Taps = dict[int, float]  # a weight for each position
_MOST_BITS = 22  # of a weight's fraction
_LONGEST_SIDE = 4096  # if it is dynamic


@dataclass(frozen=True)
class _Filter:
    is_cubic: bool
    antialiases: bool
    corners: bool

    def weight(self, distance: float) -> float:
        x, a = abs(distance), -0.5 if self.antialiases else -0.75
        if not self.is_cubic:
            return max(1 - x, 0)
        if x < 1:
            return ((a + 2) * x - (a + 3)) * x * x + 1
        return ((a * x - 5 * a) * x + 8 * a) * x - 4 * a if x < 2 else 0

    def taps(self, old: int, size: int, factor: float | None) -> Iterator[Taps]:
        if self.corners:
            scale = (old - 1) / (size - 1) if size > 1 else 0
        else:
            scale = 1 / factor if factor else old / size
        for i in range(size):
            yield (self._stretched if self.antialiases else self._nearby)(i, scale, old)

    def _stretched(self, i: int, scale: float, old: int) -> Taps:
        stretch, centre = max(scale, 1), scale * (i + 0.5)
        reach = (1 + self.is_cubic) * stretch
        span = range(max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), old))
        weights = {j: self.weight((j - centre + 0.5) * (1 / stretch)) for j in span}
        total = sum(weights.values()) or 1
        return {j: x / total for j, x in weights.items()}

    def _nearby(self, i: int, scale: float, old: int) -> Taps:
        point = scale * i if self.corners else scale * (i + 0.5) - 0.5
        point, radius = point if self.is_cubic else max(point, 0), 1 + self.is_cubic
        first = min(int(point // 1), old - 1)
        part, weights = min(max(point - first, 0), 1), defaultdict[int, float](float)
        for step in range(1 - radius, 1 + radius):
            weights[min(max(first + step, 0), old - 1)] += self.weight(step - part)
        return weights


def _table(rows: list[Taps]) -> tuple[torch.Tensor, int]:
    """Each row has its first position and then its weights, which have so many bits of fraction."""
    largest = max(x for row in rows for x in (0, *row.values()))
    bits = next(
        (n for n in range(_MOST_BITS) if int(0.5 + largest * (2 << n)) >= 1 << 15), _MOST_BITS
    )
    width, firsts = max(map(len, rows)), [min(row, default=0) for row in rows]

    def fixed(x: float) -> int:
        return int(x * (1 << bits) + (0.5 if x >= 0 else -0.5))

    table = [
        [first, *(fixed(row.get(first + k, 0)) for k in range(width))]
        for first, row in zip(firsts, rows, strict=True)
    ]
    return torch.tensor(table, dtype=torch.int32, device="cpu"), bits


def _linear_table(
    old: Index, size: Index, rule: _Filter, factor: float | None
) -> tuple[Value, Scalar]:
    """As `_table`, at the call. Its integers are exact, and so round as eager's float64 does.

    Only a weight that is halfway between two codes could differ, and none is at these sizes.
    """
    above, below = (old - 1, size - 1) if rule.corners else (old, size)
    if factor and not rule.corners:
        below, above = factor.as_integer_ratio()
    if rule.is_cubic or max(map(ix.upper, (old, size, above, below))) > _LONGEST_SIDE:
        raise UnsupportedError("eager's weights for bytes are made in float64, from known sizes")
    below = ix.maximum(below, 1)
    taps = 2 * ix.maximum(ix.ceil_div(above, below), 1) + 1 if rule.antialiases else 2
    # The scale is p / q, and positions are in units of 1 / 2q.
    p, q = (
        where(apply("eq", sc.of_index(old), sc.of_index(size)), 1, sc.of_index(x))
        for x in (above, below)
    )
    p = where(sc.below(1, size), p, 0) if rule.corners else p
    reach = 2 * (apply("maximum", p, q) if rule.antialiases else q)

    def centre(i: Index) -> Scalar:
        is_aligned = rule.corners and not rule.antialiases
        return sc.of_index(2 * i) * p + (q if is_aligned else p)

    def first(i: Index) -> Scalar:
        return apply("maximum", centre(i) - reach + q, 0) / (2 * q)

    def weight(i: Index, k: Index) -> Scalar:
        position = first(i) + sc.of_index(k)
        distance = (2 * position + 1) * q - centre(i)
        height = apply("maximum", reach - apply("maximum", distance, -distance), 0)
        return where(position < sc.of_index(old), height, 0)

    def share(i: Index, k: Index) -> Scalar:
        total = sc.combine("fold", "add", [taps], partial(weight, i))
        return sc.cast(weight(i, k) * (2 << _MOST_BITS) / apply("maximum", total, 1), DType.INT32)

    shares = copy(loop((size, taps), DType.INT32, share))

    def precision() -> Scalar:
        largest = at(reductions.reduce("maximum", shares, [0, 1]), 0, 0)
        fits = (apply("shift_right", largest, n) < 0xFFFF for n in range(_MOST_BITS))
        return reduce(add, (sc.cast(x, DType.INT32) for x in fits))

    bits = at(copy(loop((), DType.INT32, precision)))

    def entry(i: Index, k: Index) -> Scalar:
        doubled = apply("shift_right", at(shares, i, k - 1), _MOST_BITS - bits)
        code = apply("shift_right", doubled + 1, 1)
        return where(sc.below(k, 1), sc.cast(first(i), DType.INT32), code)

    return copy(loop((size, taps + 1), DType.INT32, entry)), bits


def resized_bytes(
    x: Value, dim: int, size: Index, mode: str, corners: bool, factor: float | None
) -> Value:
    old, rule = x.shape[dim], _Filter(mode.startswith("cubic"), mode.endswith("aa"), corners)
    if old == size:
        return x
    if not isinstance(factor, float | None):
        raise UnsupportedError("its factor is not known")
    if isinstance(old, int) and isinstance(size, int):
        data, count = _table([*rule.taps(old, size, factor)])
        table, bits = constant(data), sc.const(count, DType.INT32)
    else:
        table, bits = _linear_table(old, size, rule, factor)

    def body(*i: Index) -> Scalar:
        def term(k: Index) -> Scalar:
            position = sc.clamped(at(table, i[dim], 0) + sc.of_index(k, DType.INT32), old)
            byte = sc.cast(at(x, *replaced(i, dim, position)), DType.INT32)
            return byte * at(table, i[dim], k + 1)

        half = apply("shift_left", 1, bits - 1)
        total = sc.combine("fold", "add", [table.shape[1] - 1], term) + half
        level = apply("shift_right", total, bits)
        return sc.cast(apply("minimum", apply("maximum", level, 0), 255), DType.UINT8)

    return loop(replaced(x.shape, dim, size), DType.UINT8, body)
