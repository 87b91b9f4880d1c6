"""Products with weights of integer codes: a dispatch rounds the rows, and the next multiplies."""

from dataclasses import dataclass, replace

from fuseline.compiler.backends.cpu import tiling
from fuseline.compiler.backends.cpu.epilogues import write_results
from fuseline.compiler.backends.cpu.launch import Launch
from fuseline.compiler.backends.cpu.panels import in_panels
from fuseline.compiler.backends.cpu.rounding import run_of
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.operands import Layouts
from fuseline.compiler.backends.target import Selected, SelectedMatmul
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import FewRows, Index
from fuseline.compiler.ops.experts import GatheredMatmul
from fuseline.compiler.ops.quantized import format_of

_WORD = 4  # bytes of one column's codes, which a lane takes together
_TASK_ELEMENTS = 1 << 14  # fewer are not worth handing to another thread


@dataclass(frozen=True)
class RoundRows(Selected):
    """A row of its result is the words of an `fl::RoundedRun` for each run."""

    bits: int
    size: int

    @property
    def operand_names(self) -> tuple[str, ...]:
        return ("a",)

    def flops(self, value: Value) -> Index:
        return value.inputs[0].size

    def write(self, hooks: Hooks, _lanes: int) -> Launch:
        batches, rows, depth = hooks.group.operand("a").value.shape
        hooks.sizes(batches=batches, rows=rows, depth=depth)
        hooks.constants(bits=self.bits, size=self.size)
        hooks.address("a", "a", "batch m")
        with hooks.method("int32_t* rounded", {}):
            result = hooks.out.arguments.pointer(hooks.group.root, "w")
            hooks.out.line(f"return {hooks.out.address(result, 0)};")
        each = ix.ceil_div(_TASK_ELEMENTS, ix.upper(depth))
        return Launch("round_rows", (each,), ix.ceil_div(batches * rows, each), 0)


@dataclass(frozen=True)
class IntegerGemm(SelectedMatmul):
    """Its first operand is rounded rows, and its second is in panels of words."""

    depth: Index
    tiles: tiling.IntegerTiling
    swaps = True

    def flops(self, value: Value) -> Index:
        return 2 * value.size * self.depth

    def write(self, hooks: Hooks, lanes: int) -> Launch:
        batches, rows, columns = hooks.group.root.shape
        hooks.sizes(batches=batches, rows=rows, columns=columns, depth=self.depth, run=self.depth)
        hooks.constants(few_rows=isinstance(rows, FewRows), size=run_of(self.format))
        hooks.format(self.format)
        hooks.address("a", "a", "batch m")
        hooks.address("b", "b", "batch panel")
        hooks.address("scales", "scales", "batch panel")
        write_results(hooks, lanes, gathered=self.gathered)
        tasks = self.tiles.tasks(batches, rows, columns)
        return Launch("integer_gemm", self.tiles.arguments, tasks, self.tiles.scratch)


def select_integer_gemm(value: Value, arch: str, layouts: Layouts) -> Value:
    a, codes, scales, *others = value.inputs
    (_, rows, columns), depth, format = value.shape, a.shape[2], format_of(value)
    a = layouts.ensure(a, lambda x: not x.is_padded and x.has_runs(depth))
    size = run_of(format)
    words = depth // size * (size // 2 + 2)
    rounded = Value(RoundRows(format.bits, size), (a,), (*a.shape[:2], words), DType.INT32)
    sizes = tiling.typical(rows, columns)
    tiles = tiling.integer_tiling(arch, *sizes, few_rows=isinstance(rows, FewRows))
    codes = in_panels(codes, tiles.panel, layouts, _WORD)
    inputs = rounded, codes, in_panels(scales, tiles.panel, layouts), *others
    op = IntegerGemm(format, depth, tiles, gathered=isinstance(value.op, GatheredMatmul))
    return replace(value, op=op, inputs=inputs)
