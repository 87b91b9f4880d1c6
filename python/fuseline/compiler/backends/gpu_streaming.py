"""Sorts and scans on CUDA and Metal: a block takes a tile, and later dispatches join them."""

from dataclasses import dataclass, replace

from fuseline.compiler.backends import streaming
from fuseline.compiler.backends.gpu_templates import Launch
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.streaming import SelectedStreaming
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop
from fuseline.compiler.ir.graph import Streaming, Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.scans import Scan, combined, scan_of
from fuseline.compiler.ops.sorting import Sort, least_words, merged_whole
from fuseline.compiler.ops.views import narrow, reshape

_HELD = 4  # elements of a thread, as sort.cuh and scan.cuh have it
_WIDEST_SORT = 2048
_WAYS = 4  # runs that merge at a time
_SCAN_THREADS = 256
_BUSY_THREADS = 1 << 15


def _power_of_two(size: Index, least: int, most: int) -> int:
    return min(max(1 << (max(ix.upper(size), 1) - 1).bit_length(), least), most)


@dataclass(frozen=True)
class TileSort(SelectedStreaming[Sort]):
    """Its result is `[row, tile, word]`: the least words of each tile of `width`, or padding."""

    width: int

    def write(self, hooks: Hooks) -> Launch:
        root, team = hooks.group.root, self.width // _HELD
        (rows, tiles, kept), threads = root.shape, max(team, 128)
        hooks.sizes(rows=rows, tiles=tiles, kept=kept, length=root.inputs[0].shape[1])
        streaming.write_input(hooks, "word", 0, "row j")
        streaming.write_store(hooks, "row tile j")
        blocks = ix.ceil_div(rows * tiles, threads // team)
        return Launch("sort", (self.width, threads), (blocks,), threads)


def sorts_whole_rows(value: Value) -> bool:
    """Whether it is a sort of rows of several tiles, which keeps too much to thin them first."""
    is_long = isinstance(value.op, Sort) and ix.upper(value.inputs[0].shape[1]) > _WIDEST_SORT
    return is_long and 4 * ix.upper(value.shape[1]) > _WIDEST_SORT


def _select_sort(value: Value, op: Sort) -> Value:
    (rows, length), count = value.inputs[0].shape, value.shape[1]
    most = _power_of_two(8 * count, _WIDEST_SORT // 2, _WIDEST_SORT)
    is_one_tile = ix.upper(length) <= _WIDEST_SORT
    width = _power_of_two(length, _HELD, _WIDEST_SORT) if is_one_tile else most
    tiles = 1 if is_one_tile else ix.ceil_div(length, width)
    kept = count if is_one_tile else width if sorts_whole_rows(value) else ix.upper(count)
    runs = replace(value, op=TileSort(op, width), shape=(rows, tiles, kept), order=())
    runs = reshape(runs, (rows, tiles * kept))
    if is_one_tile:
        return runs
    if kept != width:
        return least_words(runs, count)
    return narrow(merged_whole(runs, width, _WAYS), 1, 0, count)


@dataclass(frozen=True)
class TileScan(SelectedStreaming[Scan]):
    """It starts anew after each `span`. A `team` of threads takes one line of such a span."""

    team: int
    span: int

    def write(self, hooks: Hooks) -> Launch:
        outer, length, inner = hooks.group.root.shape
        streaming.write_scan(hooks, self.op.combiner, hooks.group.root.dtype)
        lines = outer * ix.ceil_div(length, self.span) * inner
        arguments = self.team, self.span, _SCAN_THREADS, int(inner != 1)
        blocks = ix.ceil_div(lines, _SCAN_THREADS // self.team)
        return Launch("scan", arguments, (blocks,), _SCAN_THREADS)


def _select_scan(value: Value, op: Scan) -> Value:
    outer, length, inner = value.shape
    abreast = _power_of_two(inner, 1, 32)  # lines that lie side by side in memory
    team = _power_of_two(ix.ceil_div(length, _HELD), 1, _SCAN_THREADS // abreast)
    step, longest = team * _HELD, ix.upper(length)
    if longest <= 4 * step or ix.upper(outer * inner) * team >= _BUSY_THREADS:
        return replace(value, op=TileScan(op, team, ix.round_up(longest, step)))
    span = 2 * step
    tiles = replace(value, op=TileScan(op, team, span))

    def last(o: Index, n: Index, c: Index) -> Scalar:
        return at(tiles, o, ix.minimum(n * span + span, length) - 1, c)

    carries = scan_of(
        op.combiner, loop((outer, ix.ceil_div(length, span), inner), value.dtype, last)
    )

    def body(o: Index, j: Index, c: Index) -> Scalar:
        both = combined(op.combiner, at(carries, o, j // span - 1, c), at(tiles, o, j, c))
        return sc.where(sc.below(j, span), at(tiles, o, j, c), both)

    return loop(value.shape, value.dtype, body)


def select_streaming(value: Value) -> Value:
    op = value.op
    assert isinstance(op, Streaming)
    if isinstance(op, Sort):
        return _select_sort(value, op)
    return _select_scan(value, op) if isinstance(op, Scan) else op.decompose(value)
