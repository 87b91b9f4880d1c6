"""Sorts, selections, scans and accumulations on the CPU. A task takes whole lines."""

from dataclasses import dataclass, replace

from fuseline.compiler.backends import streaming
from fuseline.compiler.backends.cpu.launch import Launch
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.streaming import SelectedStreaming
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ops.accumulating import Accumulate
from fuseline.compiler.ops.scans import Scan
from fuseline.compiler.ops.sorting import Select, Sort

_TASK_ELEMENTS = 1 << 12  # fewer are not worth handing to another thread
_SCAN_COLUMNS = 64
_BIN_COLUMNS = 32


def _lines_of_a_task(elements: Index) -> int:
    return max(_TASK_ELEMENTS // max(ix.upper(elements), 1), 1)


@dataclass(frozen=True)
class RowSort(SelectedStreaming[Sort | Select]):
    def write(self, hooks: Hooks, _lanes: int) -> Launch:
        root = hooks.group.root
        rows, length = root.inputs[0].shape
        hooks.sizes(rows=rows, length=length, count=root.shape[1])
        streaming.write_input(hooks, "word", 0, "row j")
        if selects := isinstance(self.op, Select):
            streaming.write_input(hooks, "rank", 1, "row j")
        streaming.write_store(hooks, "row j")
        lines, scratch = _lines_of_a_task(length), 2 * 8 * ix.upper(length)
        return Launch("sort", (lines, int(selects)), ix.ceil_div(rows, lines), scratch)


@dataclass(frozen=True)
class LineScan(SelectedStreaming[Scan]):
    def write(self, hooks: Hooks, _lanes: int) -> Launch:
        (outer, length, inner), dtype = hooks.group.root.shape, hooks.group.root.dtype
        rounds = dtype.is_float and self.op.combiner not in ("maximum", "minimum")
        streaming.write_scan(hooks, self.op.combiner, DType.FLOAT64 if rounds else dtype)
        columns = min(ix.upper(inner), _SCAN_COLUMNS)
        lines = _lines_of_a_task(length * columns)
        tasks = ix.ceil_div(outer * ix.ceil_div(inner, columns), lines)
        return Launch("scan", (lines, columns), tasks, 0)


@dataclass(frozen=True)
class DirectAccumulate(SelectedStreaming[Accumulate]):
    def write(self, hooks: Hooks, lanes: int) -> Launch:
        root, out, combiner = hooks.group.root, hooks.out, self.op.combiner
        (outer, bins, inner), (keys, terms) = root.shape, root.inputs
        columns = min(ix.upper(inner), _BIN_COLUMNS)
        wide = keys.shape[2] == 1 and root.dtype is DType.FLOAT32 and columns >= lanes
        hooks.sizes(outer=outer, bins=bins, inner=inner, sources=terms.shape[1])
        hooks.constants(lanes=lanes if wide else 1, shares_keys=keys.shape[2] == 1)
        streaming.write_combine(hooks, combiner, root.dtype)
        with hooks.method("Total identity", {}):
            hooks.give(sc.identity(combiner, root.dtype))
        sizes = dict(zip("okc", terms.shape, strict=True))
        with hooks.method("int32_t key", sizes) as point:
            hooks.give(streaming.hook_at(hooks, 0, terms, point))
        with hooks.method("auto terms", sizes, "", "int N") as (o, k, c):
            out.line("fl::Lanes<T, N> terms;")
            for width in dict.fromkeys((lanes if wide else 1, 1)):
                with out.block(f"if constexpr (N == {width})"):
                    point = o, k, hooks.across(c, width, "terms", "terms")
                    hooks.give_lanes("terms", streaming.hook_at(hooks, 1, terms, point))
            out.line("return terms;")
        streaming.write_store(hooks, "o bin c")
        lines = _lines_of_a_task((bins + terms.shape[1]) * columns)
        tasks = ix.ceil_div(outer * ix.ceil_div(inner, columns), lines)
        scratch = ix.upper(bins) * columns * root.dtype.itemsize
        return Launch("accumulate", (lines, columns), tasks, scratch)


def select_streaming(value: Value) -> Value:
    op = value.op
    if isinstance(op, Accumulate):
        return replace(value, op=DirectAccumulate(op), inputs=value.inputs[:2])
    assert isinstance(op, Scan | Sort | Select)
    return replace(value, op=LineScan(op) if isinstance(op, Scan) else RowSort(op))
