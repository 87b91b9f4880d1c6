"""The CPU's templates: when each is chosen, and the hooks that it is given."""

from dataclasses import dataclass, replace

from fuseline.compiler.backends.cpu import tiling
from fuseline.compiler.backends.cpu.epilogues import SUMS, by_width, write_results
from fuseline.compiler.backends.cpu.integer_gemm import select_integer_gemm
from fuseline.compiler.backends.cpu.launch import Launch
from fuseline.compiler.backends.cpu.panels import in_panels
from fuseline.compiler.backends.cpu.rounding import run_of
from fuseline.compiler.backends.cpu.winograd import (
    WINOGRAD,
    has_winograd,
    select_winograd,
    winograd_pays,
)
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.kernel_selection import (
    FLOATS,
    conv_as_loops,
    conv_as_matmul,
    is_tiled,
    matmul_as_loops,
    with_rows,
)
from fuseline.compiler.backends.operands import Layouts, is_channels_last, with_margins
from fuseline.compiler.backends.syntax import lanes_type
from fuseline.compiler.backends.target import (
    KernelConfig,
    SelectedAttention,
    SelectedMatmul,
    as_loops,
)
from fuseline.compiler.fusion.group import RESULT
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Binary, FewRows, Index, Var
from fuseline.compiler.ir.operand import Operand, locate
from fuseline.compiler.ops.attention import Attention
from fuseline.compiler.ops.constants import is_known
from fuseline.compiler.ops.convolution import Conv
from fuseline.compiler.ops.experts import GatheredMatmul
from fuseline.compiler.ops.quantized import format_of
from fuseline.compiler.ops.weight_formats import PLAIN

_SHORT_RUN = 16  # elements; the inner loop of a shorter run is mostly overhead


@dataclass(frozen=True)
class PackedGemm(SelectedMatmul):
    """Its second operand is in panels: `[batch, panel, depth, column]`."""

    run: Index
    step: Index
    tiles: tiling.GemmTiling
    swaps = True

    def write(self, hooks: Hooks, lanes: int) -> Launch:
        batches, rows, columns = hooks.group.root.shape
        depth = hooks.group.operand("a").value.shape[2]
        hooks.sizes(batches=batches, rows=rows, columns=columns, depth=depth, run=self.run)
        hooks.sizes(step=self.step)
        hooks.constants(few_rows=isinstance(rows, FewRows))
        hooks.address("a", "a", "batch m k", self.run)
        hooks.presence("has", "a", "batch m k", self.run)
        hooks.address("b", "b", "batch panel")
        if self.format is not PLAIN:
            hooks.format(self.format)
            hooks.address("scales", "scales", "batch panel")
        write_results(hooks, lanes, gathered=self.gathered)
        tasks = self.tiles.tasks(batches, rows, columns)
        return Launch("gemm", self.tiles.arguments, tasks, self.tiles.scratch)


@dataclass(frozen=True)
class BlockedAttention(SelectedAttention):
    tiles: tiling.AttentionTiling

    def write(self, hooks: Hooks, lanes: int) -> Launch:
        sizes, out = hooks.attention_operands(self.attention), hooks.out
        scores = lanes_type(DType.FLOAT32, "N")
        with hooks.method("auto score", sizes, f"{scores} dot", "int N") as (b, h, i, j):

            def score(width: int) -> None:
                point = (b, h, i, hooks.across(j, width, "dot", "dot"))
                hooks.give_lanes("dot", hooks.of_scores(hooks.expressions[0], point))

            by_width(hooks, sizes["key"], lanes, score)
            out.line("return dot;")
        del sizes["key"]
        sizes["column"] = hooks.group.root.shape[3]
        with hooks.method("void store", sizes, SUMS, "int N") as (b, h, i, d):

            def store(width: int) -> None:
                out.emit(hooks.epilogue((b, i, h, hooks.across(d, width, RESULT, RESULT))))

            by_width(hooks, sizes["column"], lanes, store)
        tasks = self.tiles.tasks(sizes["batch"], sizes["head"], sizes["query"])
        return Launch("attention", self.tiles.arguments, tasks, self.tiles.scratch)


def _longest_run(operand: Operand) -> tuple[Index, Index]:
    """How much of the depth is evenly spaced, and the spacing. In a window, it is a divisor."""
    depth, axis = operand.value.shape[2], operand.value.axes[2]
    step = ix.stride(operand.offset, axis) if isinstance(axis, Var) else 1
    if step is not None and axis not in operand.valid.vars:
        return depth, step
    parts = (x for index in (operand.offset, *operand.load.indices) for x in ix.walk(index))
    divisors = {x.parts[1] for x in parts if isinstance(x, Binary) and x.parts[0] == axis}
    return max(filter(operand.has_runs, divisors), key=ix.upper, default=1), 1


def product_configs(value: Value) -> list[KernelConfig]:
    """For a product, or a convolution that will be one."""
    return [*tiling.TASKS] if is_tiled(value) else []


def select_matmul(value: Value, arch: str, layouts: Layouts, config: KernelConfig | None) -> Value:
    a, *others = value.inputs
    (batches, rows, columns), depth = value.shape, a.shape[2]
    format = format_of(value)
    # Packing a thin product would cost as much as computing it.
    thin = 1 in (columns, depth) or (rows == 1 and not is_known(others[0]))
    if loops := matmul_as_loops(value, thin=thin and not run_of(format)):
        return loops
    if run_of(format):
        return select_integer_gemm(value, arch, layouts)
    a = layouts.ensure(
        a, lambda x: _longest_run(x)[0] != 1 if format is PLAIN else _longest_run(x) == (depth, 1)
    )
    run, step = _longest_run(locate(a))
    sizes = tiling.typical(batches, rows, columns, depth, run)
    task = config if isinstance(config, tiling.Task) else None
    task = tiling.STREAMING if isinstance(rows, FewRows) else task
    tiles = tiling.gemm_tiling(arch, value.dtype.itemsize, *sizes, bits=format.bits, task=task)
    packed = [in_panels(x, tiles.panel, layouts) for x in others[: len(format.parts)]]
    inputs = (a, *packed, *others[len(packed) :])
    op = PackedGemm(format, run, step, tiles, gathered=isinstance(value.op, GatheredMatmul))
    return replace(value, op=op, inputs=inputs)


def conv_configs(value: Value, arch: str) -> list[KernelConfig]:
    return product_configs(value) + ([WINOGRAD] if has_winograd(value, arch) else [])


def select_conv(value: Value, arch: str, layouts: Layouts, config: KernelConfig | None) -> Value:
    op = value.op
    assert isinstance(op, Conv)
    if loops := conv_as_loops(value):
        return loops
    pays = config == WINOGRAD or (config is None and winograd_pays(value))
    form = layouts.forms.setdefault(locate(value.inputs[1]).base, pays)
    if form is True and has_winograd(value, arch):
        return select_winograd(value, arch, layouts)
    taps, channels = tiling.typical(*value.inputs[1].shape[2:])
    short = op.groups == 1 and channels < _SHORT_RUN and taps > 1 and op.dilation[1] == 1
    if short and not is_channels_last(value.inputs[0]):
        value = with_margins(value, channels)
    x = value.inputs[0]
    return conv_as_matmul(value, layouts.ensure(x, lambda operand: operand.has_runs(x.shape[3])))


def select_attention(value: Value, arch: str, layouts: Layouts) -> Value:
    assert isinstance(value.op, Attention)
    q, k, v = value.inputs[:3]
    if value.dtype not in FLOATS or not isinstance(q.shape[3] + v.shape[3], int):
        return as_loops(value, "attention needs a static head size and at most 32 bits")
    sizes = tiling.typical(q.shape[3], v.shape[3], *q.shape[:3], k.shape[2])
    value = with_rows(value, layouts)
    assert isinstance(value.op, Attention)
    return replace(value, op=BlockedAttention(value.op, tiling.attention_tiling(arch, *sizes)))
