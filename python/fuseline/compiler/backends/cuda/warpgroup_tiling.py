"""Tilings of the GEMM that uses sm_90's warpgroups, and what each costs on an H100."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from heapq import nsmallest
from itertools import product
from typing import NamedTuple

from fuseline.compiler.backends.cuda.tiling import (
    PORTABLE,
    Grid,
    Problem,
    clusters_at_once,
    gemm_grid,
    price,
    shared_limit,
)
from fuseline.compiler.ir.index import Index, ceil_div, minimum, round_up

SLAB = 64  # the depth of a stage
_WIDTHS = (16, 24, 32, 40, 48, 64, 80, 96, 128, 192, 256)  # that warpgroups.cuh has
_TEAMS = ((1, 1), (1, 2), (1, 3), (2, 1), (2, 2))  # the stack and the warpgroups of one
_SPARE_REGISTERS = 48  # for addresses and an epilogue's arithmetic
_MOST_REGISTERS = 232
_BARRIER_BYTES = 512
_MOST_STAGES = 24
_RANKED = 256


class WarpgroupCost(NamedTuple):
    """Megabytes are counted over the device, and the rest on its busiest multiprocessor."""

    launches: float
    product_kilocycles: float
    tested_passes: float
    row_megabytes: float
    preloaded_megabytes: float
    streamed_megabytes: float
    result_megabytes: float
    uncached_megabytes: float
    kilostores: float
    peers: float
    sent_kilosums: float


PRICES = WarpgroupCost(1.1, 0.42, 0.0055, 0.042, 0.125, 0.052, 0.21, 0.19, 0.19, 0.053, 0.14)


@dataclass(frozen=True)
class PackedTiling:
    """Of `fl::packed_gemm`, which reads the same weights on cards that have no warpgroups."""

    stack: int
    columns: int
    threads = 128
    split = 1

    @property
    def stage_bytes(self) -> int:
        return 2 * (64 * self.stack + self.columns) * SLAB

    @property
    def stages(self) -> int:
        return min(shared_limit(PORTABLE) // self.stage_bytes, 4)

    @property
    def arguments(self) -> tuple[int, ...]:
        return self.stack, self.columns, self.stages

    @property
    def scratch(self) -> int:
        return self.stages * self.stage_bytes

    def grid(self, batches: Index, rows: Index, columns: Index) -> Grid:
        return gemm_grid(batches, rows, columns, (64 * self.stack, self.columns), 1)


@dataclass(frozen=True)
class WarpgroupTiling:
    """The first template arguments of `fl::warpgroup_gemm`, and what else shapes its launch."""

    rows: int
    columns: int
    stack: int
    groups: int
    teams: int
    loaders: int
    stages: int
    split: int
    blocks: int  # the most in its grid, or 0 if each has one tile
    reserved: int = 0  # registers

    @property
    def threads(self) -> int:
        return 128 * (self.loaders + self.groups * self.teams)

    def lanes(self, columns: int) -> int:
        """The length of the runs that it stores."""
        return next(n for n in (8, 4, 2) if self.columns % (4 * n) == 0 and columns % n == 0)

    @property
    def scratch(self) -> int:
        ring = self.stages * 2 * (self.rows + self.columns) * SLAB
        inbox = 4 * round_up(self.rows, 16) * self.columns + 1024 * (self.split - 1)
        return ring + inbox * (self.split > 1) + _BARRIER_BYTES

    @property
    def registers(self) -> tuple[int, int]:
        """Of a thread that loads, and of one that multiplies. They are equal if that will do."""
        even, workers = (
            min(65536 // self.threads // 8 * 8, _MOST_REGISTERS),
            self.groups * self.teams,
        )
        few = 64 if self.rows <= 128 else 80
        wanted = min(self.stack * self.columns // 2 + 2 * _SPARE_REGISTERS, _MOST_REGISTERS)
        if even >= wanted or even <= few:
            return even, even
        rest = even * self.threads // 128 - few * self.loaders
        return few, min(rest // workers // 8 * 8, _MOST_REGISTERS)

    @property
    def free_registers(self) -> int:
        """What a thread has left for its epilogue's reads."""
        return self.registers[1] - self.stack * self.columns // 2 - _SPARE_REGISTERS - self.reserved

    @property
    def fits(self) -> bool:
        # The assembler wants room for one product in what a thread starts with.
        issues = self.threads * (self.columns // 2 + 32) <= 65536
        roomy = issues and self.free_registers >= -8 and self.registers[0] >= 64
        return roomy and self.threads <= 640 and self.scratch <= shared_limit("sm_90")

    def normalising(self, bands: int) -> "WarpgroupTiling | None":
        """The same with room for its rows' moments, if it has that, and a block is a whole tile."""
        tiling = replace(self, reserved=4 * self.stack * ceil_div(bands, 4))
        whole = (self.blocks, self.split) == (0, 1)
        return tiling if whole and tiling.free_registers >= 0 else None

    def arguments(self, lanes: int, column_registers: int, run_registers: int) -> tuple[int, ...]:
        """Given what the epilogue reads for a run's columns, once and in each row."""
        band = max(column_registers + 2 * self.stack * run_registers, 1)
        ahead = min(max(self.free_registers // band, 1), self.columns // (4 * lanes))
        few, many = self.registers
        return (
            *tuple(vars(self).values())[:-2],
            int(self.blocks > 0),
            *((few, many) if few < many else (0, 0)),
            ahead,
        )

    def grid(self, batches: Index, rows: Index, columns: Index) -> Grid:
        count = gemm_grid(batches, rows, columns, (self.rows, self.columns), self.split)[0]
        return minimum(count, self.blocks) if self.blocks else count, 1, 1

    def portable(self) -> PackedTiling:
        """A tile of about the same size, or a small one in the place of a cluster."""
        if self.split > 1:
            return PackedTiling(1, 32)
        return PackedTiling(2 if self.rows > 96 else 1, min(round_up(self.columns, 32), 128))

    def cost(self, units: int, problem: Problem) -> WarpgroupCost:
        batches, rows, columns, depth, padded = problem
        down, across = ceil_div(rows, self.rows), ceil_div(columns, self.columns)
        load = ceil_div(batches * down * across, clusters_at_once(units, self.split))
        steps, area = load * ceil_div(depth, SLAB * self.split), min(self.rows, rows) * self.columns
        # Shared memory cannot feed a narrow product at the full rate.
        cycles = self.stack * self.groups * max(2 * self.columns, 64 + self.columns)
        weights, early = 2e-6 * batches * columns * depth * down, min(self.stages / steps, 1)
        return WarpgroupCost(
            launches=1 if self.blocks else load,
            product_kilocycles=steps * cycles / 1000,
            tested_passes=padded * steps * ceil_div(self.rows, 16) / self.loaders,
            row_megabytes=2e-6 * batches * rows * depth * across,
            preloaded_megabytes=weights * early,
            streamed_megabytes=weights * (1 - early),
            result_megabytes=2e-6 * batches * rows * columns,
            uncached_megabytes=problem.uncached_megabytes,
            kilostores=load * area / self.lanes(columns) / self.split / 1000,
            peers=self.split - 1,
            sent_kilosums=(self.split > 1) * area / 1000,
        )

    def time(self, _arch: str, units: int, problem: Problem) -> float:
        return price(self.cost(units, problem), PRICES)


def _heights(rows: int, strips: int) -> list[int]:
    """For each count of tiles, the lowest that gives it."""
    heights = range(64 * strips, max(64 * strips - 64, 8), -8)
    return [*{ceil_div(rows, x): x for x in heights if x - 8 < max(rows, 16)}.values()]


def warpgroup_candidates(units: int, problem: Problem) -> Iterator[WarpgroupTiling]:
    batches, rows, columns, depth, _ = problem
    slabs = ceil_div(depth, SLAB)
    widths = [x for x in _WIDTHS if x < max(2 * columns, 32) and columns % 2 == 0]
    for (stack, groups), width in product(_TEAMS, widths):
        for height in _heights(rows, stack * groups):
            if 64 * stack * groups > height + width:
                continue
            tiles = batches * ceil_div(rows, height) * ceil_div(columns, width)
            load, stage = ceil_div(tiles, units), 2 * (height + width) * SLAB
            if load > 1:
                kinds = [(1, 1, 1), (1, 2, 1), (2, 1, 1), (3, 1, 1)]
            else:
                small = stack == 1 and height * width <= 128 * 128
                splits = [
                    x for x in (2, 3, 4, 6, 8) if small and tiles <= clusters_at_once(units, x)
                ]
                kinds = [(1, n, x) for x in (1, *splits) for n in (1, 2) if slabs >= x * n]
            for teams, loaders, split in kinds:
                shape = height, width, stack, groups, teams, loaders
                bare = WarpgroupTiling(*shape, 0, split, 0)
                steps = load * ceil_div(slabs, split)
                stages = min((shared_limit("sm_90") - bare.scratch) // stage, steps, _MOST_STAGES)
                tiling = WarpgroupTiling(*shape, stages, split, units * (load > 1))
                if tiling.fits and stages >= min(steps, 3) and teams <= load:
                    yield tiling


@cache
def ranked_warpgroup_tilings(units: int, problem: Problem) -> list[WarpgroupTiling]:
    """The best, fastest first."""
    found = warpgroup_candidates(units, problem)
    return nsmallest(_RANKED, found, key=lambda x: x.time("sm_90", units, problem))
