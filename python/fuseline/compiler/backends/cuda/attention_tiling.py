"""Tilings of the two attention templates, and the microseconds that each takes on an H100."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from fuseline.compiler.backends.cuda.tiling import (
    PORTABLE,
    Grid,
    clusters_at_once,
    generation,
    price,
    resident_blocks,
    shared_limit,
)
from fuseline.compiler.ir.index import Index, ceil_div, minimum, round_up, upper
from fuseline.compiler.ops.attention import Attention


class AttentionCost(NamedTuple):
    """What an attention spends, counted on its busiest multiprocessor."""

    waves: float
    steps: float
    warp_megaflops: float
    megaflops: float
    partial_kilobytes: float


ATTENTION_PRICES = AttentionCost(1.9, 0.27, 1.0, 0.44, 0.0098)
_MEETING = 1.5  # of a cluster
_RAGGED = 1.5  # times slower, where rows do not fill whole swizzled tiles
_LEAST_SHARE, _MOST_SHARES = 112, 8  # of the keys, for the blocks of a cluster
FLOAT_SLOWDOWN = 10  # of plain FMAs against the matrix units
_WIDTHS = (64, 80, 96, 128, 192, 256)  # of the products whose left operand is in registers
# By warpgroups that multiply, and blocks on a multiprocessor: the loaders' registers, and theirs.
_REGISTERS = {(1, 1): (0, 0), (1, 2): (56, 200), (2, 1): (56, 224)}
# The same where the copy engine loads.
_MAPPED_REGISTERS = {(1, 1): (0, 0), (1, 2): (24, 232), (2, 1): (24, 240), (4, 1): (24, 112)}
_SPARE_REGISTERS = 22
_CAUSAL_BLOCK = 128  # of attention.cuh, which a tile's queries must divide


@dataclass(frozen=True)
class AttentionTiling:
    """The template arguments of `fl::attention`, and the sizes that set its shared memory."""

    query_warps: int
    key_warps: int
    warp_keys: int
    dtype_bytes: int
    head_size: int
    value_size: int
    split: int = 1

    @property
    def arguments(self) -> tuple[int, ...]:
        return self.query_warps, self.key_warps, self.warp_keys, self.split

    @property
    def order(self) -> tuple[int, ...]:
        """Tilings with the same give the same bits."""
        return self.arguments[1:]

    @property
    def threads(self) -> int:
        return 32 * self.query_warps * self.key_warps

    @property
    def registers(self) -> int:
        return 64 + (self.value_size + self.warp_keys) // 2

    @property
    def partial_bytes(self) -> int:
        columns = ceil_div(self.value_size, 16) * 16
        return 4 * 16 * self.query_warps * self.key_warps * (columns | 8)

    @property
    def scratch(self) -> int:
        def row_bytes(size: int) -> int:
            columns = ceil_div(size, 16) * 16
            swizzled = self.dtype_bytes == 2 and columns % 64 == 0
            return columns * self.dtype_bytes + (0 if swizzled else 16)

        queries, keys = 16 * self.query_warps, self.key_warps * self.warp_keys
        tiles = (queries + keys) * row_bytes(self.head_size) + keys * row_bytes(self.value_size)
        return 8 * queries * (self.key_warps + 1) + max(tiles, self.partial_bytes)

    def grid(self, batches: Index, heads: Index, queries: Index) -> Grid:
        return batches * heads * ceil_div(queries, 16 * self.query_warps) * self.split, 1, 1

    def portable(self) -> "AttentionTiling":
        """Itself if any card has room for it, or else the largest with no more queries."""
        if self.scratch <= shared_limit(PORTABLE):
            return replace(self, split=1)
        found = attention_candidates(PORTABLE, self.dtype_bytes, self.head_size, self.value_size)
        fewer = (x for x in found if x.query_warps <= self.query_warps)
        return max(fewer, key=lambda x: (x.query_warps, x.scratch))

    def time(self, arch: str, units: int, *sizes: int) -> float:
        is_ragged = self.dtype_bytes == 2 and self.head_size > 64 and self.head_size % 64 != 0
        own = price(self.cost(arch, units, *sizes), ATTENTION_PRICES) * (
            _RAGGED if is_ragged else 1
        )
        return own + _MEETING * (self.split > 1)

    def cost(
        self, arch: str, units: int, batches: int, heads: int, queries: int, keys: int
    ) -> AttentionCost:
        load = ceil_div(upper(self.grid(batches, heads, queries)[0]), units)
        waves = ceil_div(load, resident_blocks(arch, self.scratch, self.threads, self.registers))
        steps = ceil_div(keys, self.split * self.key_warps * self.warp_keys)
        sizes = self.head_size + self.value_size
        slowdown = FLOAT_SLOWDOWN if self.dtype_bytes == 4 else 1
        warp_megaflops = slowdown * 2 * 16 * steps * self.warp_keys * sizes / 1e6
        return AttentionCost(
            waves=waves,
            steps=waves * steps,
            warp_megaflops=waves * warp_megaflops,
            megaflops=load * warp_megaflops * self.threads / 32,
            partial_kilobytes=load * self.partial_bytes / 1024,
        )


def attention_candidates(
    arch: str, dtype_bytes: int, head_size: int, value_size: int
) -> Iterator[AttentionTiling]:
    # Wider steps would spill registers or, in FMAs, unroll into too much code.
    area = 2048 if dtype_bytes == 4 else 8192
    widths = [keys for keys in (16, 32, 64) if keys == 16 or keys * value_size <= area]
    for query_warps, key_warps, keys in product((1, 2, 4, 8), (1, 2, 4, 8), widths):
        tiling = AttentionTiling(query_warps, key_warps, keys, dtype_bytes, head_size, value_size)
        if 64 <= tiling.threads <= 256 and tiling.scratch <= shared_limit(arch):
            yield tiling


@dataclass(frozen=True)
class WarpgroupAttentionTiling:
    """Of `fl::warpgroup_attention`."""

    groups: int
    keys: int
    resident: int
    head_size: int
    value_size: int
    mapped: bool
    blocks: int = 0  # the most in its grid, or 0 if each has one tile

    @property
    def order(self) -> tuple[int, ...]:
        return (self.keys,)

    @property
    def width(self) -> int:
        return next(n for n in _WIDTHS if n >= self.value_size)

    @property
    def threads(self) -> int:
        return 128 * (self.groups + 1)

    @property
    def _bytes(self) -> tuple[int, int]:
        """Of the queries and the barriers, and of a stage."""
        head, value = (2 * round_up(x, 64) for x in (self.head_size, self.width))
        return 64 * self.groups * head + 256, self.keys * (head + value)

    @property
    def stages(self) -> int:
        room = (shared_limit("sm_90") + 1024) // self.resident - 1024
        return min((room - self._bytes[0]) // self._bytes[1], 4)

    @property
    def scratch(self) -> int:
        return self._bytes[0] + self.stages * self._bytes[1]

    @property
    def overlaps(self) -> bool:
        """Two blocks on a multiprocessor overlap with each other."""
        return self.resident == 1

    @property
    def _registers(self) -> tuple[int, int]:
        return (_MAPPED_REGISTERS if self.mapped else _REGISTERS)[self.groups, self.resident]

    @property
    def fits(self) -> bool:
        held = self.width // 2 + self.keys // 2 + self.keys // 4 * self.overlaps
        return self.stages >= 2 and held + _SPARE_REGISTERS <= (self._registers[1] or 255)

    @property
    def arguments(self) -> tuple[int, ...]:
        flags = map(int, (self.overlaps, self.blocks > 0))
        return self.groups, self.keys, self.stages, self.width, *flags, *self._registers

    def grid(self, batches: Index, heads: Index, queries: Index) -> Grid:
        count = batches * heads * ceil_div(queries, 64 * self.groups)
        return minimum(count, self.blocks) if self.blocks else count, 1, 1

    def portable(self) -> AttentionTiling:
        found = attention_candidates(PORTABLE, 2, self.head_size, self.value_size)
        return max(found, key=lambda x: (x.query_warps, x.scratch))

    def time(
        self, _arch: str, units: int, batches: int, heads: int, queries: int, keys: int
    ) -> float:
        load = ceil_div(batches * heads * ceil_div(queries, 64 * self.groups), units)
        side_by_side = self.groups * min(load, self.resident)
        # For 64 queries and 128 keys. More groups hide more of the softmax behind the products.
        products = 0.003 * (round_up(self.head_size, 16) + self.width)
        softmax = (0.5 if side_by_side > 2 else 0.63) + 0.04 * (self.keys < 128)
        alone = products + softmax - 0.13 * self.overlaps
        step = alone if side_by_side == 1 else math.cbrt(products**3 + softmax**3)
        later = (ceil_div(load, self.resident) - 1) * (1.3 if self.blocks else 2.6)
        return 2.6 + later + load * self.groups * round_up(keys, self.keys) / 128 * step


def warpgroup_candidates(
    head: int, value: int, *, mapped: bool
) -> Iterator[WarpgroupAttentionTiling]:
    for (groups, resident), keys in product(_MAPPED_REGISTERS if mapped else _REGISTERS, (128, 64)):
        if (tiling := WarpgroupAttentionTiling(groups, keys, resident, head, value, mapped)).fits:
            yield tiling


Tiling = AttentionTiling | WarpgroupAttentionTiling


def ranked_attention_tilings(
    arch: str,
    units: int,
    dtype_bytes: int,
    head: int,
    value: int,
    *sizes: int,
    op: Attention,
    mapped: bool,
) -> list[Tiling]:
    """Fastest first, for these batches, heads, queries and keys on `units` multiprocessors."""
    whole = [*attention_candidates(arch, dtype_bytes, head, value)]
    found: list[Tiling] = [*whole]
    if generation(arch) == 90 and not op.causal:
        for n in range(2, min(sizes[3] // _LEAST_SHARE, _MOST_SHARES) + 1):
            most = min(clusters_at_once(units, n), 0.9 * units / n)
            found += (replace(x, split=n) for x in whole if upper(x.grid(*sizes[:3])[0]) <= most)
    if generation(arch) == 90 and dtype_bytes == 2 and min(head, value) > 48:
        for x in warpgroup_candidates(head, value, mapped=mapped):
            blocks, tiles = units * x.resident, upper(x.grid(*sizes[:3])[0])
            if not op.causal or _CAUSAL_BLOCK % (64 * x.groups) == 0:
                # Tiles that take unequal times are better handed out by the device.
                found.append(x if tiles <= blocks or op.visible.vars else replace(x, blocks=blocks))
    return sorted(found, key=lambda x: x.time(arch, units, *sizes))
