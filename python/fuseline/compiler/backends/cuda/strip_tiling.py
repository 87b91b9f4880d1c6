"""Tilings of the products of many rows with weights in strips."""

from dataclasses import dataclass
from functools import cache
from itertools import product

from fuseline.compiler.backends.cuda.strips import GROUP, STRIP, Strips
from fuseline.compiler.backends.cuda.tiling import (
    FLOAT_BITS,
    GemmTiling,
    Grid,
    generation,
    shared_limit,
)
from fuseline.compiler.ir.index import Index, ceil_div, minimum, upper

HEIGHTS = 32, 64, 96, 128, 192, 256
CLUSTERS = (1, 1), (2, 1), (1, 2)
_LEAST_IN_CLUSTERS = 256  # rows
# By the warpgroups of a block, which share its registers. A pass in FP8 has sums of its own.
_TALLEST, _TALLEST_IN_ONE_PASS = {1: 256, 2: 256, 3: 128}, {1: 192, 2: 192, 3: 96}
_MOST_STAGES = 8
# In cycles of an H100's multiprocessor.
_BYTES_PER_CYCLE = 45  # from L2
_UNPACKING = 330  # of a group, by one warpgroup. Only the others' products hide it.
_FP8_ROW, _FP8_GROUP = 2.5, 80  # of a group in one warpgroup: for each row, and besides
_EPILOGUE = 8  # for each row of each warpgroup
_CLUSTER = 500  # to start and to leave


@dataclass(frozen=True)
class StripTiling:
    """Of `fl::strip_gemm`."""

    rows: int
    groups: int
    format: Strips
    blocks: int
    slabs: int = 2  # of the rows, that a group of weights meets: one in FP8
    cluster: tuple[int, int] = 1, 1  # its blocks down the rows, and across the columns
    rows_first: bool = True

    @property
    def threads(self) -> int:
        return 128 * (1 + self.groups)

    @property
    def _slab_bytes(self) -> int:
        return 128 * self.rows

    @property
    def _weight_bytes(self) -> int:
        return 4 * STRIP * self.groups * self.format.words

    @property
    def _other_bytes(self) -> int:
        return self.groups * 2 * 16 * 68 * 4 + 512

    @property
    def stages(self) -> tuple[int, int]:
        """Of each operand."""
        room = shared_limit("sm_90") - self._other_bytes
        weights = min(
            max(room // (self._weight_bytes + self.slabs * self._slab_bytes), 2), _MOST_STAGES
        )
        return min(
            (room - weights * self._weight_bytes) // self._slab_bytes, self.slabs * weights + 1
        ), weights

    @property
    def scratch(self) -> int:
        slabs, weights = self.stages
        return slabs * self._slab_bytes + weights * self._weight_bytes + self._other_bytes

    def arguments(self, run_registers: int) -> tuple[int, ...]:
        """Given what the epilogue reads for 8 columns."""
        registers = {1: 0, 2: 232, 3: 160}[self.groups]
        ahead = min(max(32 // max(run_registers, 1), 1), self.rows // 16)
        passes = 2 if self.slabs == 1 and self.rows > _TALLEST_IN_ONE_PASS[self.groups] else 1
        shape = self.rows, self.groups, *self.cluster, int(self.rows_first)
        return *shape, *self.stages, registers, passes, ahead

    def _tiles(self, rows: Index) -> Index:
        down, across = self.cluster
        columns = ceil_div(self.format.strips, STRIP * self.groups * across)
        return ceil_div(rows, self.rows * down) * columns * down * across

    def grid(self, rows: Index) -> Grid:
        return minimum(self._tiles(rows), self.blocks), 1, 1

    def cycles(self, rows: int) -> float:
        down, across = self.cluster
        products = _FP8_ROW * self.rows + _FP8_GROUP if self.slabs == 1 else 4 * self.rows
        loaded = self._weight_bytes / down + self.slabs * self._slab_bytes / across
        loads = loaded / _BYTES_PER_CYCLE
        unpacking = _UNPACKING * (1 if self.slabs == 1 else self.groups)
        group = max(self.groups * products, products + unpacking, loads) + loads / 8
        tile = self.format.groups * group + _EPILOGUE * self.rows * self.groups
        waves = ceil_div(upper(self._tiles(rows)), self.blocks)
        return waves * tile + (_CLUSTER if down * across > 1 else 0)


@cache
def warp_tiling(arch: str, units: int, format: Strips, rows: int) -> GemmTiling:
    """Of `fl::gemm`: the largest tile that fills the device. No warps share the depth."""
    bits, group_bytes = FLOAT_BITS * (not format.dtype.is_narrow_float), 4 * format.words
    shapes = [(128, 128, 2, 4), (64, 128, 1, 8), (64, 64, 1, 4)]
    shapes += [(32, 128, 1, 8), (32, 64, 1, 4), (16, 32, 1, 4)]
    found = []
    for m, n, row_warps, column_warps in shapes[1:] if bits else shapes:
        bare = GemmTiling(m, n, GROUP, row_warps, column_warps, 1, 1, 1, bits, group_bytes)
        stages = min(shared_limit(arch) // bare.stage_bytes, 4)
        if stages >= 2 and m < max(2 * rows, 32):
            found.append(
                GemmTiling(m, n, GROUP, row_warps, column_warps, 1, stages, 1, bits, group_bytes)
            )
    filling = (x for x in found if upper(x.grid(1, rows, format.columns)[0]) >= units * 3 // 4)
    return next(filling, found[-1])


@cache
def strip_tiling(
    arch: str, units: int, format: Strips, in_fp8: bool, rows: int
) -> StripTiling | GemmTiling:
    if generation(arch) != 90 or not format.dtype.is_narrow_float:
        return warp_tiling(arch, units, format, rows)
    clusters = CLUSTERS if rows >= _LEAST_IN_CLUSTERS and units % 2 == 0 else CLUSTERS[:1]
    candidates = (
        StripTiling(m, n, format, units, 1 if in_fp8 else 2, cluster, rows <= format.columns)
        for m, n, cluster in product(HEIGHTS, _TALLEST, clusters)
        if m <= _TALLEST[n]
    )
    return min(candidates, key=lambda x: x.cycles(rows))
