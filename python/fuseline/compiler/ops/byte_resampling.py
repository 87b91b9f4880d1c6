"""Resizing of uint8 images, in eager's fixed point: an axis at a time, with weights of 16 bits."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply
from fuseline.compiler.ops.constants import constant
from fuseline.compiler.ops.registry import UnsupportedError
from fuseline.compiler.ops.views import replaced

Taps = dict[int, float]  # a weight for each position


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
    bits = next((n for n in range(22) if int(0.5 + largest * (2 << n)) >= 1 << 15), 22)
    width, firsts = max(map(len, rows)), [min(row, default=0) for row in rows]

    def fixed(x: float) -> int:
        return int(x * (1 << bits) + (0.5 if x >= 0 else -0.5))

    table = [
        [first, *(fixed(row.get(first + k, 0)) for k in range(width))]
        for first, row in zip(firsts, rows, strict=True)
    ]
    return torch.tensor(table, dtype=torch.int32, device="cpu"), bits


def resized_bytes(
    x: Value, dim: int, size: Index, mode: str, corners: bool, factor: float | None
) -> Value:
    old = x.shape[dim]
    if not (isinstance(old, int) and isinstance(size, int) and isinstance(factor, float | None)):
        raise UnsupportedError("eager's weights for bytes are made in float64, from known sizes")
    if old == size:
        return x
    rule = _Filter(mode.startswith("cubic"), mode.endswith("aa"), corners)
    data, bits = _table([*rule.taps(old, size, factor)])
    table = constant(data)

    def body(*i: Index) -> Scalar:
        def term(k: Index) -> Scalar:
            position = sc.clamped(at(table, i[dim], 0) + sc.of_index(k, DType.INT32), old)
            byte = sc.cast(at(x, *replaced(i, dim, position)), DType.INT32)
            return byte * at(table, i[dim], k + 1)

        total = sc.combine("fold", "add", [table.shape[1] - 1], term) + (1 << bits - 1)
        level = apply("shift_right", total, bits)
        return sc.cast(apply("minimum", apply("maximum", level, 0), 255), DType.UINT8)

    return loop(replaced(x.shape, dim, size), DType.UINT8, body)
