"""Metal's templates, and the hooks that each is given."""

from dataclasses import dataclass

from fuseline.compiler.backends import gpu_templates as gpu
from fuseline.compiler.backends.gpu_loops import WARP
from fuseline.compiler.backends.gpu_templates import Launch
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.metal import tiling
from fuseline.compiler.backends.target import SelectedAttention, SelectedMatmul
from fuseline.compiler.fusion.few_rows import FewRowProduct
from fuseline.compiler.fusion.group import RESULT
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.operand import Operand

_RUNS = (8, 4, 2, 1)


def _runs(operand: Operand) -> tuple[bool, int]:
    """Whether a matrix is transposed, and how many of its elements to read at once."""
    strides, rows = operand.strides(), operand.value.shape[1]
    if strides is not None and strides[1] == 1 and strides[2] != 1:
        return True, next(run for run in _RUNS if rows % run == 0)
    return False, next(filter(operand.has_runs, _RUNS))


@dataclass(frozen=True)
class Gemm(SelectedMatmul):
    """It reads its operands wherever they lie."""

    tiles: tiling.GemmTiling
    swaps = True

    def write(self, hooks: Hooks) -> Launch:
        batches, rows, columns = hooks.group.root.shape
        a, b = map(hooks.group.operand, "ab")
        (a_transposed, a_run), (b_transposed, b_run) = _runs(a), _runs(b)
        lanes = next(n for n in _RUNS[1:] if columns % n == 0)
        hooks.constants(a_transposed=a_transposed, a_run=a_run)
        hooks.format(self.format)
        hooks.constants(b_transposed=b_transposed, b_run=b_run, store_lanes=lanes)
        gpu.write_gemm_operands(hooks, self.format, a_run, b_run)
        sizes = {"batch": batches, "m": rows, "n": columns}
        with hooks.method("void store", sizes, gpu.sums(lanes)) as (i, m, n):
            hooks.out.emit(hooks.epilogue((i, m, hooks.across(n, lanes, RESULT, RESULT))))
        tiles = self.tiles
        grid = (ix.ceil_div(rows, tiles.rows), ix.ceil_div(columns, tiles.columns), batches)
        return Launch("gemm", tiles, grid, tiles.threads)


@dataclass(frozen=True)
class Gemv(SelectedMatmul, FewRowProduct):
    def holds(self, x: Value) -> bool:
        return ix.upper(x.shape[2]) * x.dtype.itemsize <= tiling.HELD_BYTES

    def write(self, hooks: Hooks) -> Launch:
        (units, span), held = gpu.units_of(hooks), hooks.group.prologue is not None
        blocks, groups, turns = tiling.gemv_tiling(units * span, held=held)
        rows = hooks.group.root.shape[1]
        hooks.constants(held=held)
        hooks.format(self.format)
        gpu.write_columns(hooks)
        gpu.write_row_major(hooks, self.format)
        head = f"{'threadgroup' if held else 'device'} const T* prologue"
        with hooks.method(head, {"row": rows}, "threadgroup T* x, fl::Team scratch") as (row,):
            if held:
                gpu.write_prologue(hooks, row, "scratch.member", "", WARP * groups)
                hooks.out.line("return x;")
            else:
                hooks.give_address("a", (0, row))
        with hooks.method("void store", {"row": rows, "unit": units}, gpu.sums(span)) as point:
            hooks.out.emit(gpu.unit_epilogue(hooks, *point))
        return Launch("gemv", (groups, turns), (rows, blocks), WARP * groups)


@dataclass(frozen=True)
class FlashAttention(SelectedAttention):
    def write(self, hooks: Hooks) -> Launch:
        gpu.write_attention(hooks, self.attention, gpu.CHUNK)
        batches, queries, heads, _ = hooks.group.root.shape
        grid = (ix.ceil_div(queries, tiling.ATTENTION_QUERIES), heads, batches)
        return Launch("attention", (), grid, tiling.ATTENTION_THREADS)


@dataclass(frozen=True)
class DecodeAttention(SelectedAttention):
    """Its result has splits where another's has queries. Several have a peak and a total each."""

    def write(self, hooks: Hooks) -> Launch:
        gpu.write_attention(hooks, self.attention, 1)
        batches, splits, heads, _ = hooks.group.root.shape
        size = max(ix.upper(operand.value.shape[3]) for operand in hooks.group.operands)
        threads, grid = tiling.DECODE_THREADS, (heads, splits, batches)
        arguments = (threads, tiling.decode_team(size), ix.upper(splits))
        return Launch("decode_attention", arguments, grid, threads)
