"""Tilings of the GEMM template: each is the cheapest under a small cost model.

Costs are microseconds on an H100. On other cards only their order matters.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from heapq import nsmallest
from itertools import product
from typing import NamedTuple

from fuseline.compiler.ir.index import Index, ceil_div, upper

Grid = tuple[Index, int, int]  # both templates take a one-dimensional one
PORTABLE = "sm_86"  # has no clusters and the least shared memory, so its tilings suit every card


class Problem(NamedTuple):
    """A product at its largest sizes."""

    batches: int
    rows: int
    columns: int
    depth: int
    padded: bool = False  # whether each address of its first operand needs a test

    @property
    def uncached_megabytes(self) -> float:
        """Of the activations. Padded windows overlap, so they are taken to be 3 x 3."""
        row = self.columns + self.depth / (9 if self.padded else 1)
        return max(2e-6 * self.batches * self.rows * row - _CACHED_MEGABYTES, 0)


class GemmCost(NamedTuple):
    """What a GEMM spends, counted on its busiest multiprocessor."""

    waves: float
    slices: float
    waited_kilobytes: float
    preloaded_kilobytes: float
    fragment_kilobytes: float
    partial_kilobytes: float
    store_rounds: float
    cluster_waves: float
    remote_kilobytes: float
    split_megaflops: float


GEMM_PRICES = GemmCost(1.06, 0.19, 0.0047, 0.0074, 0.0057, 0.0165, 0.1, 0.73, 0.04, 1.2)
FLOAT_BITS = 32
RING_BYTES = 200 * 1024  # a deep ring gains more than room for the next kernel would
_CACHED_MEGABYTES = 20
_RANKED = 64


def generation(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af"))


def shared_limit(arch: str) -> int:
    """The most shared memory that a block can have. A multiprocessor has 1 KB more."""
    return {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(generation(arch), 99) * 1024


def resident_blocks(arch: str, scratch: int, threads: int, registers: int) -> int:
    by_memory = (shared_limit(arch) + 1024) // (scratch + 1024)
    return max(1, min(by_memory, 65536 // (threads * registers)))


def clusters_at_once(units: int, split: int) -> int:
    """One lies within a group of about 16 multiprocessors, which strands some."""
    used = {3: 0.89, 4: 0.91, 5: 0.8, 6: 0.73, 7: 0.75, 8: 0.91}.get(split, 1)
    return max(int(units * used) // split, 1)


def price(cost: tuple[float, ...], prices: tuple[float, ...]) -> float:
    return sum(amount * each for amount, each in zip(cost, prices, strict=True))


def slice_bytes(rows: int, columns: int, depth: int, bits: int) -> int:
    """A stage of the GEMM's ring. Floats have a chunk of padding."""
    return (rows + columns) * (4 * depth + 16 if bits == FLOAT_BITS else 2 * depth)


def gemm_grid(
    batches: Index, rows: Index, columns: Index, tile: tuple[int, int], split: int
) -> Grid:
    """A cluster of `split` blocks for each tile."""
    return batches * ceil_div(rows, tile[0]) * ceil_div(columns, tile[1]) * split, 1, 1


@dataclass(frozen=True)
class GemmTiling:
    """The template arguments of `fl::gemm`, in order, and how its operands are stored."""

    rows: int
    columns: int
    depth: int
    row_warps: int
    column_warps: int
    depth_warps: int
    stages: int
    split: int
    bits: int = 0  # unless they are 16
    group_bytes: int = 0  # of weights in strips

    @property
    def arguments(self) -> tuple[int, ...]:
        return tuple(vars(self).values())[:-2]

    @property
    def stage_bytes(self) -> int:
        plain = slice_bytes(
            self.rows, 0 if self.group_bytes else self.columns, self.depth, self.bits
        )
        return plain + self.columns // 8 * self.group_bytes

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.column_warps * self.depth_warps

    @property
    def partial_bytes(self) -> int:
        return 4 * self.depth_warps * self.rows * (self.columns | 8)

    @property
    def scratch(self) -> int:
        return max(self.stages * self.stage_bytes, self.partial_bytes)

    def grid(self, batches: Index, rows: Index, columns: Index) -> Grid:
        return gemm_grid(batches, rows, columns, (self.rows, self.columns), self.split)

    def portable(self) -> "GemmTiling":
        """The same tile with no cluster, and with as much of the ring as any card has room for."""
        room, depth = shared_limit(PORTABLE), self.depth
        while 2 * (stage := slice_bytes(self.rows, self.columns, depth, self.bits)) > room:
            depth //= 2
        return replace(self, depth=depth, stages=min(self.stages, room // stage), split=1)

    def time(self, arch: str, units: int, problem: Problem) -> float:
        return price(self.cost(arch, units, problem), GEMM_PRICES)

    def cost(self, arch: str, units: int, problem: Problem) -> GemmCost:
        batches, rows, columns, depth, _ = problem
        blocks = upper(self.grid(batches, rows, columns)[0])
        load = ceil_div(blocks // self.split, clusters_at_once(units, self.split))
        area = self.rows * self.columns
        is_float = self.bits == FLOAT_BITS
        size = 4 if is_float else 2
        registers = 48 + 8 * size + size // 2 * area * self.depth_warps // self.threads
        resident = resident_blocks(arch, self.scratch, self.threads, registers)
        waves = ceil_div(load, resident)
        part = ceil_div(depth, 64 * self.split) * 64
        slices = ceil_div(part, self.depth)
        padded = slices * self.depth
        read = size * (min(self.rows, rows) + min(self.columns, columns)) * part
        preloaded = size * self.columns * min(part, self.stages * self.depth) * (load < resident)
        fragments = self.rows * self.column_warps + self.columns * self.row_warps
        return GemmCost(
            waves=waves,
            slices=waves * slices,
            waited_kilobytes=load * (read - preloaded) / 1024,
            preloaded_kilobytes=load * preloaded / 1024,
            fragment_kilobytes=load * size * fragments * padded / 1024,
            partial_kilobytes=load * self.partial_bytes / 1024,
            store_rounds=waves * ceil_div(area, 8 * self.split * self.threads),
            cluster_waves=waves * (self.split > 1),
            remote_kilobytes=load * self.partial_bytes * (self.split > 1) / 1024,
            split_megaflops=is_float * load * 2 * area * padded / 1e6,
        )


def gemm_candidates(
    arch: str, rows: int, columns: int, depth: int, ring: int, bits: int = 0
) -> Iterator[GemmTiling]:
    """Tilings whose ring of slices takes up to `ring` bytes."""
    heights = [m for m in (16, 32, 48, 64, 80, 112, 128) if m < max(2 * rows, 32)]
    widths = [n for n in (16, 24, 32, 48, 64, 96, 128) if n < max(2 * columns, 32)]
    splits = [s for s in (1, 2, 4, 8) if s == 1 or (generation(arch) == 90 and depth >= 128 * s)]
    step = 16 if bits == FLOAT_BITS else 32  # of a warp, along the depth
    warps = [w for w in product((1, 2, 4), repeat=3) if w[0] * w[1] * w[2] in (4, 8)]
    for m, n, (wm, wn, wk) in product(heights, widths, warps):
        if m % (16 * wm) or n % (8 * wn) or m * n > 2048 * wm * wn or (bits and n > 64 * wn):
            continue
        for k, split in product((2 * step, 4 * step, 8 * step), splits):
            part = ceil_div(depth, 64 * split) * 64
            wanted = ceil_div(part, k) + 1
            stages = min(wanted, ring // slice_bytes(m, n, k, bits))
            if step * wk <= k <= max(part, 64) and stages >= min(wanted, 3):
                tiling = GemmTiling(m, n, k, wm, wn, wk, max(stages, 2), split, bits)
                if tiling.scratch <= ring:
                    yield tiling


def library_time(units: int, problem: Problem) -> float:
    """Its launch, its walk along the depth until it splits that, its arithmetic and its memory.

    It is charged for starting late, and for half a pass over an epilogue that it may not have.
    """
    batches, rows, columns, depth, _ = problem
    results = 1e-6 * batches * rows * columns
    memory = 1.7 * results + 0.15 * problem.uncached_megabytes
    return 3.9 + 0.0016 * min(depth, 4096) + 0.27 * results * depth / units + memory


@cache
def ranked_gemm_tilings(arch: str, units: int, problem: Problem, bits: int = 0) -> list[GemmTiling]:
    """The best for a GEMM on `units` multiprocessors, fastest first."""
    found = gemm_candidates(arch, *problem[1:4], min(shared_limit(arch), RING_BYTES), bits)
    return nsmallest(_RANKED, found, key=lambda x: x.time(arch, units, problem))
