"""Tilings of the two templates of a decode step.

Both are bound by memory, and start before their producer ends. A multiprocessor's shared memory is
then a queue of the next kernels' operands, so each kernel takes less than half of it.
"""

from dataclasses import dataclass
from functools import cache

from fuseline.backends.cuda.tiling import Grid, generation, shared_limit
from fuseline.ir.index import Index, ceil_div

GEMV_BYTES = 104 * 1024  # of shared memory for a block, x included
GEMV_WARPS = 8
GEMV_BLOCKS = 1  # for each multiprocessor
PIECE_BYTES = 6 * 1024  # the most weights that a warp waits for at once
PLAIN_ROWS = 2  # in a piece
CODE_ROWS = 4  # more, because codes are small beside the x that they share
AHEAD_BYTES = 0  # that a block fetches into L2 beyond its shared memory
MOST_COLUMNS = 2048  # of a piece, whose loop is unrolled
MOST_SUMS = 2048  # that a block holds until its epilogue

ATTENTION_WARPS = 4
ATTENTION_BYTES = 72 * 1024
ATTENTION_BLOCKS = 1  # for each multiprocessor, at the longest lengths
CLUSTER_BLOCKS = 8
BATCH_WAVES = 4  # a full batch may take this many, so that a lone sequence still fills the device
COUNTER_BYTES = 4 * 4096  # fl::Workspace


def _round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


@dataclass(frozen=True)
class GemvTiling:
    """The template arguments of `fl::gemv`, and its shared memory."""

    blocks: int
    warps: int
    stages: int
    ahead: int
    rows: int
    columns: int
    scratch: int

    @property
    def arguments(self) -> tuple[int, ...]:
        return self.blocks, self.warps, self.stages, self.ahead, self.rows, self.columns

    @property
    def threads(self) -> int:
        return 32 * self.warps


def _slot_bytes(dtype_bytes: int, bits: int, depth: int, rows: int, columns: int) -> int:
    """A piece's weights and scales. Scales off a 16-byte boundary bring their neighbours."""
    if bits == 0:
        return rows * columns * dtype_bytes
    whole, part = (n // (64 if bits == 8 else 16) * dtype_bytes for n in (depth, columns))
    scales = _round_up(part, 16) + (16 if whole % 16 or part % 16 else 0)
    return rows * (columns * bits // 8 + scales)


def _piece_columns(depth: int, most: int, groups: int) -> int:
    """The width that leaves the busiest warp least to do, counting a step for a piece's sums."""

    def work(columns: int) -> int:
        return ceil_div(groups * ceil_div(depth, columns), GEMV_WARPS) * (columns + 256)

    return depth if depth <= most else min(range(most, most // 2, -256), key=work)


@cache
def gemv_tiling(
    arch: str, units_of_device: int, dtype_bytes: int, bits: int, depth: int, units: int, span: int
) -> GemvTiling | None:
    """The tiling for a product with one row, or None if that does not fit in shared memory."""
    rows = CODE_ROWS if bits else PLAIN_ROWS
    room = (GEMV_BYTES - depth * dtype_bytes) // (2 * GEMV_WARPS)  # for each of two stages
    fitting = 8 * min(PIECE_BYTES, max(room, 2048)) // (rows * (bits or 8 * dtype_bytes))
    most_columns = min(max(fitting // 256, 1) * 256, MOST_COLUMNS)
    sums = units * span * ceil_div(depth, most_columns)
    blocks = min(
        units, units_of_device * max(GEMV_BLOCKS, ceil_div(sums, MOST_SUMS * units_of_device))
    )
    groups = ceil_div(ceil_div(units, blocks) * span, rows)
    columns = _piece_columns(depth, most_columns, groups)
    pieces = groups * ceil_div(depth, columns)
    slot = _slot_bytes(dtype_bytes, bits, depth, rows, columns)

    def tiling(warps: int, stages: int) -> GemvTiling:
        ring = min(pieces, warps * stages) * slot
        rest = depth * dtype_bytes + 8 * (32 + warps * stages) + 4 * rows * pieces
        ahead = AHEAD_BYTES // (warps * slot) if pieces > warps * stages else 0
        return GemvTiling(blocks, warps, stages, ahead, rows, columns, _round_up(ring + rest, 128))

    # A long x takes from the next kernel's room first, and only then from this one's warps.
    turns = ceil_div(pieces, GEMV_WARPS)
    deep = [tiling(GEMV_WARPS, stages) for stages in range(turns, 2, -1)]
    shallow = [tiling(warps, min(turns, 2)) for warps in range(GEMV_WARPS, 0, -1)]
    choices = [x for x in deep if x.scratch <= GEMV_BYTES] + shallow
    return next((x for x in choices if x.scratch <= shared_limit(arch)), None)


@dataclass(frozen=True)
class DecodeAttentionTiling:
    """The template arguments of `fl::decode_attention`, and the memory that it needs."""

    clusters: int
    blocks: int
    warps: int
    stages: int
    kv_heads: int
    scratch: int
    workspace: int

    @property
    def arguments(self) -> tuple[int, ...]:
        return self.clusters, self.blocks, self.warps, self.stages

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def cluster(self) -> tuple[int, int, int] | None:
        return (self.blocks, 1, 1) if self.blocks > 1 else None

    def grid(self, batches: Index) -> Grid:
        return batches * (self.kv_heads * self.clusters * self.blocks), 1, 1


def _tile_row_bytes(dtype_bytes: int, size: int) -> int:
    columns = _round_up(size, 16)
    swizzled = dtype_bytes == 2 and columns % 64 == 0
    return columns * dtype_bytes + (0 if swizzled else 16)


def decode_attention_tiling(
    arch: str,
    units_of_device: int,
    dtype_bytes: int,
    head_size: int,
    value_size: int,
    batches: int,
    kv_heads: int,
    group: int,
    keys: int,
) -> DecodeAttentionTiling:
    """The tiling for one query per head. `keys` only drops clusters that could never have work."""
    k_row, v_row = (_tile_row_bytes(dtype_bytes, size) for size in (head_size, value_size))
    steps = max(2, (ATTENTION_BYTES - 16 * k_row) // (16 * (k_row + v_row)))
    warps = min(ATTENTION_WARPS, steps // 2)
    stages = min(steps // warps, 4)
    tiles = 16 * (k_row + stages * warps * (k_row + v_row))
    result = 8 * group * value_size
    partials = warps * group * (4 * (_round_up(value_size, 16) | 8) + 8)
    scratch = _round_up(max(tiles, result + partials), 16)

    splits = max(
        1, ATTENTION_BLOCKS * units_of_device // (kv_heads * ceil_div(batches, BATCH_WAVES))
    )
    blocks = min(CLUSTER_BLOCKS if generation(arch) == 90 else 1, 1 << splits.bit_length() - 1)
    clusters = min(splits // blocks, ceil_div(keys, blocks * stages * warps * 16))
    workspace = COUNTER_BYTES + (batches * kv_heads * clusters * result if clusters > 1 else 0)
    return DecodeAttentionTiling(clusters, blocks, warps, stages, kv_heads, scratch, workspace)
