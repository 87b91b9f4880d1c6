"""Tilings of the two templates of a decode step, with constants from sweeps on an H100.

Both are bound by memory, and start before their producer ends. A multiprocessor's shared memory is
then a queue of the next kernels' operands, which keeps memory busy during the short kernels.
"""

from dataclasses import dataclass
from functools import cache

from fuseline.compiler.backends.cuda.tiling import Grid, generation, shared_limit
from fuseline.compiler.ir.index import Index, ceil_div, round_up

BLOCK_BYTES, BLOCK_WARPS = 150 * 1024, 8
PIECE_BYTES = 6 * 1024  # the most weights that a warp waits for at once
PIECE_ROWS = 2
MANY_ROWS = 256  # for a multiprocessor, from which short ones go in larger pieces
MOST_COLUMNS = 2048  # of a piece, whose loop is unrolled
MOST_SUMS = 2048  # that a block holds until its epilogue
LONGEST_PORTABLE_ROW = 64 * 1024  # bytes that leave a small card room for the weights

ATTENTION_WARPS = 4
ATTENTION_BYTES = 72 * 1024
CLUSTER_BLOCKS = 8
BATCH_WAVES = 4  # a full batch may take this many, so that a lone sequence still fills the device
COUNTER_BYTES = 4 * 4096  # fl::Workspace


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


def _piece_columns(depth: int, most: int, groups: int, warps: int) -> int:
    """The width that leaves the busiest warp least to do, counting a step for a piece's sums."""

    def work(columns: int) -> int:
        return ceil_div(groups * ceil_div(depth, columns), warps) * (columns + 256)

    return depth if depth <= most else min(range(most, most // 2, -256), key=work)


@cache
def gemv_tiling(
    arch: str,
    units_of_device: int,
    dtype_bytes: int,
    depth: int,
    units: int,
    span: int,
    *,
    spills: bool = False,
) -> GemvTiling | None:
    """The tiling for a product with one row, or None if that does not fit in shared memory.

    If it `spills`, the row lies in global memory.
    """
    x_bytes = dtype_bytes * (8 if spills else depth)
    rows, budget, most_warps = PIECE_ROWS, min(BLOCK_BYTES, shared_limit(arch)), BLOCK_WARPS
    if units * span >= MANY_ROWS * units_of_device:  # a copy should not be tiny
        rows = min(max(1 << (PIECE_BYTES // (dtype_bytes * depth)).bit_length() >> 2, rows), 8)
    room = (budget - x_bytes) // (2 * most_warps)  # for each of two stages
    fitting = min(PIECE_BYTES, max(room, 2048)) // (rows * dtype_bytes)
    most_columns = min(max(fitting // 256, 1) * 256, MOST_COLUMNS)
    sums = units * span * ceil_div(depth, most_columns)
    blocks = min(units, units_of_device * ceil_div(sums, MOST_SUMS * units_of_device))
    groups = ceil_div(ceil_div(units, blocks) * span, rows)
    columns = _piece_columns(depth, most_columns, groups, most_warps)
    pieces = groups * ceil_div(depth, columns)
    slot = rows * columns * dtype_bytes

    def tiling(warps: int, stages: int) -> GemvTiling:
        ring = min(pieces, warps * stages) * slot
        rest = x_bytes + 8 * (32 + warps * stages) + 4 * rows * pieces
        ahead = int(pieces > warps * (2 * stages + 1))  # it pays on long streams only
        return GemvTiling(blocks, warps, stages, ahead, rows, columns, round_up(ring + rest, 128))

    # A long x takes from the next kernel's room first, and only then from this one's warps.
    turns = ceil_div(pieces, most_warps)
    deep = [tiling(most_warps, stages) for stages in range(turns, 2, -1)]
    shallow = [tiling(warps, min(turns, 2)) for warps in range(most_warps, 0, -1)]
    choices = [x for x in deep if x.scratch <= budget] + shallow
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
    columns = round_up(size, 16)
    swizzled = dtype_bytes == 2 and columns % 64 == 0
    return columns * dtype_bytes + (0 if swizzled else 16)


def decode_attention_tiling(
    arch: str,
    units_of_device: int,
    dtype_bytes: int,
    head_size: int,
    value_size: int,
    usual_batches: int,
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
    partials = warps * group * (4 * (round_up(value_size, 16) | 8) + 8)
    scratch = round_up(max(tiles, result + partials), 16)

    splits = max(1, units_of_device // (kv_heads * ceil_div(usual_batches, BATCH_WAVES)))
    blocks = min(CLUSTER_BLOCKS if generation(arch) == 90 else 1, 1 << splits.bit_length() - 1)
    clusters = min(splits // blocks, ceil_div(keys, blocks * stages * warps * 16))
    workspace = COUNTER_BYTES + (batches * kv_heads * clusters * result if clusters > 1 else 0)
    return DecodeAttentionTiling(clusters, blocks, warps, stages, kv_heads, scratch, workspace)
