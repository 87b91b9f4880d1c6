"""Tilings for Apple GPUs, from shape alone. They are reasoned from sizes, and were never timed.

Metal does not say how many cores a GPU has, and a saved program may run on any: from 7 to 80.
"""

from typing import NamedTuple

from fuseline.compiler.backends.gpu_loops import WARP
from fuseline.compiler.backends.gpu_templates import CHUNK
from fuseline.compiler.ir.index import ceil_div

_BUSY_BLOCKS = 128  # threadgroups: a few for each core of a large GPU
_MOST_MATRICES = 4  # on each side of a SIMD group's sums
_GEMV_ROWS = 4  # that a SIMD group takes at a time
_MOST_TURNS = 8
_GROUPS = ((2, 2, 1), (2, 1, 2), (1, 2, 2), (1, 1, 4))  # of a threadgroup; the largest tile first
_SPLIT_KEYS = 512  # the least part of a full cache that is worth a threadgroup
_SHORT_CACHE = 1024  # up to here, merging splits would take longer than they save

HELD_BYTES = 16 * 1024  # of x; with more, few threadgroups would fit on a core
DECODE_THREADS = 256
ATTENTION_THREADS, ATTENTION_QUERIES = 128, 32


class GemmTiling(NamedTuple):
    """The template arguments of `fl::Gemm`."""

    m: int
    n: int
    groups_m: int
    groups_n: int
    groups_k: int

    @property
    def rows(self) -> int:
        return 8 * self.m * self.groups_m

    @property
    def columns(self) -> int:
        return 8 * self.n * self.groups_n

    @property
    def threads(self) -> int:
        return WARP * self.groups_m * self.groups_n * self.groups_k


def gemm_tiling(batches: int, rows: int, columns: int, depth: int) -> GemmTiling:
    """The largest tile that the product fills, and that still makes enough threadgroups."""
    m, n = (min(ceil_div(size, 8), _MOST_MATRICES) for size in (rows, columns))

    def suits(tiles: GemmTiling) -> bool:
        down, across = ceil_div(rows, tiles.rows), ceil_div(columns, tiles.columns)
        needed = ceil_div(rows, 8 * m) * ceil_div(columns, 8 * n)
        wasteful = 3 * down * across * tiles.groups_m * tiles.groups_n > 4 * needed
        shallow = depth <= 16 * tiles.groups_k  # further groups along the depth would be idle
        return not wasteful and (shallow or batches * down * across >= _BUSY_BLOCKS)

    *larger, smallest = (GemmTiling(m, n, *groups) for groups in _GROUPS)
    return next(filter(suits, larger), smallest)


def gemm_tilings(rows: int, columns: int) -> list[GemmTiling]:
    """Those worth timing."""
    m, n = (min(ceil_div(size, 8), _MOST_MATRICES) for size in (rows, columns))
    sides = dict.fromkeys([(m, n), (ceil_div(m, 2), n), (ceil_div(m, 2), ceil_div(n, 2))])
    return [GemmTiling(*side, *groups) for side in sides for groups in _GROUPS]


def gemv_tiling(rows: int, *, held: bool) -> tuple[int, int, int]:
    """The threadgroups, their SIMD groups, and their turns. A `held` x must serve many rows."""
    pieces = ceil_div(rows, _GEMV_ROWS)
    groups = 2 if not held else 4 if pieces < 8 * _BUSY_BLOCKS else 8
    turns = min(max(pieces // (groups * 4 * _BUSY_BLOCKS), 1), _MOST_TURNS)
    return ceil_div(pieces, groups * turns), groups, turns


def decode_team(size: int) -> int:
    """The threads that share a row of `size` elements."""
    return max(1 << (size // CHUNK - 1).bit_length(), 4)


def decode_splits(heads: int, keys: int) -> int:
    """The threadgroups that share a head's keys."""
    if keys <= _SHORT_CACHE:
        return 1
    return min(ceil_div(keys, _SPLIT_KEYS), ceil_div(_BUSY_BLOCKS, heads))
