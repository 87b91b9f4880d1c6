"""How the CPU templates cut their work into register tiles and tasks.

A tiling is correct at any sizes, and fastest near the positive ones that it was chosen for. The
counts of tasks take the actual sizes, which may be symbolic, and mirror those in `cpu_kernels/`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from fuseline.compiler.ir.index import Index, ceil_div
from fuseline.compiler.ops.weight_formats import DEPTH_MULTIPLE

# A program does not know its machine, so a tiling has to suit all of these.
_THREADS = (2, 4, 8, 16)
# What fetching a task's operands adds to its time, given that most of it overlaps the arithmetic.
_BYTES_PER_CYCLE = 32
# With these, a task's sums, its chunk of each operand and the next chunk of weights fit in L2.
_TASK_SIDE = 256
_CHUNK = 384
_FLOAT_BYTES = 4
_DEQUANTIZE_CYCLES = 2  # for a vector of weights
_TYPICAL = 128
_TRANSFORMED_BYTES = 384 << 10  # of a task's patches, which every panel reads again from L2
_SHARED_COLUMNS = 64  # the fewest that repay transforming a task's patches
_INTEGER_ROWS, _INTEGER_COLUMNS = 128, 64  # of a task, whose rounded rows then stay in L2
_UNPACKED_BYTES = 16 << 10  # of 16-bit weights, which stay in L1 while a task's rows pass


def typical(*sizes: Index) -> list[int]:
    """Sizes to choose a tiling for. One chosen for a large bound starves threads on small calls."""
    return [max(x if isinstance(x, int) else min(x.hi, _TYPICAL), 1) for x in sizes]


def float_lanes(arch: str) -> int:
    """The floats in one vector register."""
    return {"x86-64-v4": 16, "x86-64-v3": 8}.get(arch, 4)


def _tile_heights(arch: str) -> dict[int, int]:
    """For each width of a register tile, in vectors, the rows that leave it in registers."""
    sixteen_registers = arch.startswith("x86-64") and arch != "x86-64-v4"
    return {2: 6, 1: 8} if sixteen_registers else {4: 6, 3: 8, 2: 8, 1: 8}


@dataclass(frozen=True)
class _Panels:
    """How a product with packed weights is cut up."""

    lanes: int
    height: int  # rows of a register tile
    vectors: int  # its width
    tiles: int  # register tiles down a task
    panels: int  # panels across a task

    @property
    def panel(self) -> int:
        """Columns in a panel of the packed weight."""
        return self.vectors * self.lanes

    def tasks(self, batches: Index, rows: Index, columns: Index) -> Index:
        down = ceil_div(rows, self.tiles * self.height)
        return batches * down * ceil_div(columns, self.panels * self.panel)


@dataclass(frozen=True)
class GemmTiling(_Panels):
    chunk: int  # depth that is summed in registers
    bits: int = 0  # of a quantised weight

    @property
    def arguments(self) -> tuple[int, ...]:
        return (self.height, self.vectors, self.tiles, self.panels, self.chunk)

    @property
    def scratch(self) -> int:
        columns = self.panels * self.panel
        dequantized = columns * self.chunk if self.bits and self.tiles > 2 else 0
        return _FLOAT_BYTES * (self.height * (self.tiles * columns + self.chunk) + dequantized)


class Task(NamedTuple):
    """The most that a task of the GEMM covers, and the depth that it takes at a time."""

    rows: int
    columns: int
    chunk: int


# For tuning: the small ones suit many threads, and the deep ones a large cache.
TASKS = [Task(48, 64, 384), Task(48, 256, 192), Task(256, 64, 768), Task(256, 256, 768)]
# For a decode step: all its rows by one panel, which streams fastest in the order it is stored.
STREAMING = Task(32, 0, _CHUNK)


def _panel_vectors(arch: str, columns: int) -> int:
    """The widest panel that pads the columns by at most an eighth."""
    needed = ceil_div(columns, float_lanes(arch))
    widest = max(v for v in _tile_heights(arch) if -needed % v * 8 <= needed)
    # One row has a task for each panel. Tiles of 3 vectors are as fast, so take an even count.
    return 3 if widest == 4 and needed % 8 and needed % 6 == 0 else widest


def gemm_tiling(
    arch: str,
    dtype_bytes: int,
    batches: int,
    rows: int,
    columns: int,
    depth: int,
    run: int,
    *,
    bits: int = 0,
    task: Task | None = None,
) -> GemmTiling:
    """The tiling of `fl::gemm`. Its panel depends on `arch` and `columns` alone."""
    lanes, vectors = float_lanes(arch), _panel_vectors(arch, columns)
    height = ceil_div(rows, ceil_div(rows, _tile_heights(arch)[vectors]))
    all_tiles, all_panels = ceil_div(rows, height), ceil_div(columns, lanes * vectors)
    if task:
        tiles, panels = task.rows // height, max(task.columns // (lanes * vectors), 1)
        shape = min(tiles, all_tiles), ceil_div(all_panels, ceil_div(all_panels, panels))
        return GemmTiling(lanes, height, vectors, *shape, min(task.chunk, max(depth, _CHUNK)))

    def cycles(shape: tuple[int, int]) -> float:
        """The time that threads spend, working or idle: small tasks fetch more, large ones wait."""
        tiles, panels = shape
        tasks = batches * ceil_div(all_tiles, tiles) * ceil_div(all_panels, panels)
        weights = panels * vectors * depth  # in vectors
        fetched = dtype_bytes * tiles * height * run + (bits / 8 or dtype_bytes) * weights * lanes
        per_weight = tiles * height / 2 + (_DEQUANTIZE_CYCLES if bits else 0)
        each = weights * per_weight + fetched / _BYTES_PER_CYCLE
        return each * sum(ceil_div(tasks, threads) * threads for threads in _THREADS)

    # A single tile reuses no weight, and streams them fastest in the order that they are stored.
    most_panels = 1 if all_tiles == 1 else min(all_panels, _TASK_SIDE // (lanes * vectors))
    shapes = [
        (tiles, panels)
        for tiles in range(min(all_tiles, 4), min(all_tiles, _TASK_SIDE // height) + 1)
        for panels in range(1, most_panels + 1)
    ]
    tiles, panels = min(shapes, key=cycles)
    return GemmTiling(lanes, height, vectors, tiles, panels, _CHUNK, bits)


@dataclass(frozen=True)
class IntegerTiling(_Panels):
    chunk: int  # depth that is unpacked at a time, or 0 if the codes are read where they lie

    @property
    def arguments(self) -> tuple[int, ...]:
        return (self.height, self.vectors, self.tiles, self.panels, self.chunk)

    @property
    def scratch(self) -> int:
        sums = self.tiles * self.panels * self.height
        return _FLOAT_BYTES * self.panel * (sums + self.chunk // 2)


def integer_tiling(arch: str, rows: int, columns: int, *, few_rows: bool) -> IntegerTiling:
    """The tiling of `fl::integer_gemm`. Its panel depends on `arch` and `columns` alone."""
    lanes, vectors = float_lanes(arch), _panel_vectors(arch, columns)
    height = ceil_div(rows, ceil_div(rows, _tile_heights(arch)[vectors]))
    all_tiles, all_panels = ceil_div(rows, height), ceil_div(columns, lanes * vectors)
    if few_rows or all_tiles <= 2:
        return IntegerTiling(lanes, height, vectors, all_tiles, 1, 0)
    tiles = min(all_tiles, ceil_div(_INTEGER_ROWS, height))
    panels = min(all_panels, ceil_div(_INTEGER_COLUMNS, lanes * vectors))
    chunk = _UNPACKED_BYTES // (2 * lanes * vectors) // DEPTH_MULTIPLE * DEPTH_MULTIPLE
    return IntegerTiling(lanes, height, vectors, tiles, panels, chunk)


@dataclass(frozen=True)
class WinogradTiling(_Panels):
    """Its rows are patches."""

    channels: int

    @property
    def arguments(self) -> tuple[int, ...]:
        return (self.height, self.vectors, self.tiles, self.panels, self.scratch)

    @property
    def scratch(self) -> int:
        return 16 * _FLOAT_BYTES * (self.tiles * self.height * (self.channels + self.panel) + 32)


def winograd_tiling(arch: str, patches: int, filters: int, channels: int) -> WinogradTiling:
    """The tiling of `fl::winograd`. Each row of tasks reads all the weights."""
    lanes, vectors = float_lanes(arch), _panel_vectors(arch, filters)
    height = ceil_div(patches, ceil_div(patches, _tile_heights(arch)[vectors]))
    all_tiles, all_panels = ceil_div(patches, height), ceil_div(filters, lanes * vectors)
    room = _TRANSFORMED_BYTES // (16 * _FLOAT_BYTES * height * (channels + lanes * vectors))
    down = ceil_div(all_tiles, min(max(room, 9), 12))
    across = min(ceil_div(2 * max(_THREADS), down), max(filters // _SHARED_COLUMNS, 1))
    shape = ceil_div(all_tiles, down), ceil_div(all_panels, across)
    return WinogradTiling(lanes, height, vectors, *shape, channels)


@dataclass(frozen=True)
class AttentionTiling:
    height: int  # queries in a register tile
    vectors: int  # its width
    queries: int  # in a task
    keys: int  # in a block
    scratch: int

    @property
    def arguments(self) -> tuple[int, ...]:
        return (self.height, self.vectors, self.queries, self.keys, self.scratch)

    def tasks(self, batches: Index, heads: Index, queries: Index) -> Index:
        return batches * heads * ceil_div(queries, self.queries)


def attention_tiling(
    arch: str, head_size: int, value_size: int, batches: int, heads: int, queries: int, keys: int
) -> AttentionTiling:
    """The tiling of `fl::attention`."""
    lanes = float_lanes(arch)
    vectors, height = max(_tile_heights(arch).items())
    width = vectors * lanes
    if queries <= 3:  # too few to repay transposing the keys
        height, task_queries, block = 1, queries, 64
    else:
        # Every task packs the keys and values for itself, which 48 queries repay.
        wanted = min(ceil_div(2 * max(_THREADS), batches * heads), ceil_div(queries, 48))
        parts = max(wanted, ceil_div(queries, _TASK_SIDE))
        task_queries = ceil_div(queries, parts * height) * height
        block = min(ceil_div(keys, width) * width, _TASK_SIDE)

    # An upper bound on the workspace; the kernel asserts that it fits.
    head, value = head_size + lanes, ceil_div(value_size, width) * width
    per_query, per_key = head + value + lanes + 1, head + value + height
    floats = task_queries * per_query + (block + lanes) * per_key
    return AttentionTiling(height, vectors, task_queries, block, _FLOAT_BYTES * floats)
