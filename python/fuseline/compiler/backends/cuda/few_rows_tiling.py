"""Tilings of the product of a few rows with weights in strips, from sweeps on an H100 and an H200.

It is bound by memory, and starts before its producer ends. A short one takes no more shared memory
than holds its weights, so that the next kernels can load theirs meanwhile. A long one takes nearly
all: if two of its blocks fit, some multiprocessors get both and others none, and it is as slow as
those.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product, starmap
from typing import NamedTuple

from fuseline.compiler.backends.cuda.strips import GROUP, ScaledStrips, Strips
from fuseline.compiler.backends.cuda.tiling import generation, shared_limit
from fuseline.compiler.ir.index import ceil_div, round_up

RANGES = 1, 8, 16  # the most rows of each kernel
WARPS = 8
HALF_BYTES = 113 * 1024  # of a multiprocessor's shared memory
BLOCK_BYTES = 216 * 1024  # for a long stream, but of one row in 16 bits, which takes all
LONG_BYTES = 104 * 1024  # of a block's weights, from which they are a long stream
SLOT_BYTES = 9600  # the most weights that a warp waits for at once
RESIDENT_BYTES = 64 * 1024  # of x. More comes through the ring, unless a prologue makes it.
CLUSTER_BLOCKS = 4  # the most that share a head
PARTIAL_BYTES = 12 * 1024
TEAM_ELEMENTS = 32  # of a row, for each thread of a prologue
PACED_WARPS = 3  # whose weights are on their way at a time, which keeps memory busy enough
_MOST_GROUPS, _MOST_STAGES = 4, 10
_COPY_COST = 0.25  # in groups, so that a ring of larger slots wins among those of like size


class Work(NamedTuple):
    format: Strips
    tiles: int
    head: int  # tiles that the epilogue needs together, or 0
    locals: int  # arrays of such an epilogue
    has_prologue: bool
    is_gathered: bool


@dataclass(frozen=True)
class FewRowsTiling:
    """The template arguments of `fl::few_rows`."""

    blocks: int
    warps: int
    parts: int
    groups: int
    stages: int
    ahead: int
    batch: int
    rows: int
    resident: bool
    paced: bool = False

    @property
    def arguments(self) -> tuple[int, ...]:
        ring = self.groups, self.stages, self.ahead, PACED_WARPS if self.paced else self.warps
        return self.blocks, self.warps, self.parts, *ring, self.batch, self.rows, int(self.resident)

    def cluster(self, work: Work) -> tuple[int, int, int] | None:
        return (work.head // self.batch, 1, 1) if self.batch < work.head else None

    def scratch(self, work: Work) -> int:
        format, slots = work.format, self.warps * self.stages
        ring = slots * 2 * self.groups * format.words * 4
        copies, groups = (1, format.groups) if self.resident else (slots, self.groups)
        x = copies * self.rows * (groups * GROUP * format.dtype.itemsize + 16)
        sums = 64 * (self.batch * self.parts * self.rows + self.warps * work.locals * work.head)
        return round_up(ring + x + sums + 8 * (self.warps + slots) + 16, 128)


def prologue_team(depth: int) -> int:
    """The threads that make a row of x. Its bits depend on them, so they go by the depth alone."""
    return min(32 << (ceil_div(depth, 32 * TEAM_ELEMENTS) - 1).bit_length(), 32 * WARPS)


def _grain(arch: str, units: int, work: Work) -> int:
    """The tiles that stay in one block. A cluster shares a head if there are few."""
    most = min(CLUSTER_BLOCKS, units * work.head // work.tiles) if generation(arch) == 90 else 1
    return next((work.head // n for n in range(most, 1, -1) if work.head % n == 0), work.head or 1)


def _least(arch: str, units: int, work: Work) -> FewRowsTiling:
    """With no ring to speak of. It settles the order of the sums, so it must fit any rows, and
    weights of 16 bits where they have 12."""
    format, grain = work.format, _grain(arch, units, work)
    grains = ceil_div(work.tiles // grain, units)  # of a block
    blocks, is_scaled = ceil_div(work.tiles // grain, grains), isinstance(format, ScaledStrips)
    if not is_scaled:
        work = work._replace(format=Strips(format.name, format.dtype, format.columns, format.depth))

    def busiest(x: FewRowsTiling) -> float:
        share = ceil_div(format.groups, x.parts)
        turns = ceil_div(share, 4 if is_scaled else 2)
        return ceil_div(grains * grain, x.warps // x.parts) * (share + turns / 2)

    options = [
        FewRowsTiling(blocks, warps, parts, 1, 1, 0, batch, RANGES[-1], resident=False)
        for warps in (WARPS, WARPS // 2, WARPS // 4)
        for parts in range(warps, 0, -1)
        if warps % parts == 0 and (batch := grain if work.head else warps // parts)
        if batch * parts % warps == 0
    ]
    fitting = (x for x in options if x.scratch(work) <= shared_limit(arch))
    return min(fitting, key=lambda x: (-x.warps, busiest(x)))


def _block_tiles(x: FewRowsTiling, work: Work) -> int:
    grain = x.batch if work.head else 1
    return ceil_div(work.tiles // grain, x.blocks) * grain


def _with_ring(bare: FewRowsTiling, work: Work, budget: int) -> FewRowsTiling | None:
    """The largest ring that fits, or the smallest that holds all."""
    abreast, share = bare.warps // bare.parts, ceil_div(work.format.groups, bare.parts)
    rounds = ceil_div(_block_tiles(bare, work), abreast)
    held = min(max(PARTIAL_BYTES // (64 * bare.warps * bare.rows), 1), rounds)
    batch = bare.batch if work.head else abreast * held

    def tiling(most_groups: int, stages: int) -> FewRowsTiling:
        slices = ceil_div(share, most_groups)
        groups, turns = ceil_div(share, slices), rounds * slices
        ahead = bare.ahead * (turns > 2 * stages + 1)
        return replace(bare, groups=groups, stages=min(stages, turns), ahead=ahead, batch=batch)

    def merit(x: FewRowsTiling) -> tuple[bool, float]:
        slices = ceil_div(share, x.groups)
        if x.stages == rounds * slices:
            return True, -slices * (x.groups + _COPY_COST)
        return False, (x.groups - _COPY_COST) * x.stages

    most_groups = min(max(SLOT_BYTES // (8 * work.format.words), 1), _MOST_GROUPS)
    options = starmap(tiling, product(range(1, most_groups + 1), range(2, _MOST_STAGES + 1)))
    fitting = (x for x in options if batch % abreast == 0 and x.scratch(work) <= budget)
    return max(fitting, key=merit, default=None)


def _plans(
    arch: str, units: int, work: Work, least: FewRowsTiling
) -> Iterator[tuple[FewRowsTiling, int]]:
    """Tilings without their rings, each with the shared memory that it may take, the best first."""
    format, tiles, is_hopper = work.format, _block_tiles(least, work), generation(arch) == 90
    is_scaled = isinstance(format, ScaledStrips)
    if tiles * format.groups * 8 * format.words <= LONG_BYTES:
        yield replace(least, paced=is_hopper and not work.is_gathered), HALF_BYTES
    elif is_scaled or least.rows > 1:  # These have more arithmetic to hide, and so more warps.
        least = replace(least, ahead=1)
        if is_hopper and is_scaled and not work.head:
            blocks = ceil_div(work.tiles, ceil_div(work.tiles, 2 * units))
            yield replace(least, blocks=blocks), HALF_BYTES
        if is_hopper and not is_scaled and tiles * least.parts >= 2 * WARPS:
            yield replace(least, warps=2 * WARPS), BLOCK_BYTES
        yield least, BLOCK_BYTES
    yield least, shared_limit(arch)


@cache
def few_rows_tiling(arch: str, units: int, work: Work, rows: int) -> FewRowsTiling:
    format, least = work.format, replace(_least(arch, units, work), rows=rows)
    x_bytes = rows * format.groups * GROUP * format.dtype.itemsize
    ways = [True, False] if work.has_prologue or x_bytes <= RESIDENT_BYTES else [False]
    found = (
        _with_ring(
            replace(bare, resident=resident, paced=bare.paced and resident),
            work,
            min(budget, shared_limit(arch)),
        )
        for resident, (bare, budget) in product(ways, _plans(arch, units, work, least))
    )
    return next(filter(None, found), least)
