"""The operands and the hooks that the templates of CUDA and Metal have in common."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from fuseline.compiler.backends.gpu_loops import write_block_row
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.kernel_selection import FLOATS, matmul_as_loops, with_rows
from fuseline.compiler.backends.nest import Nest
from fuseline.compiler.backends.operands import Layouts
from fuseline.compiler.backends.syntax import lanes_type
from fuseline.compiler.backends.target import as_loops
from fuseline.compiler.fusion.few_rows import FewRowProduct, row_axis, unit_axis
from fuseline.compiler.fusion.group import RESULT
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import FewRows, Index
from fuseline.compiler.ir.operand import Operand
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.attention import LARGEST_HEAD, Attention
from fuseline.compiler.ops.constants import is_known
from fuseline.compiler.ops.joining import pad_axis
from fuseline.compiler.ops.matmul import with_bias
from fuseline.compiler.ops.quantized import format_of
from fuseline.compiler.ops.views import narrow
from fuseline.compiler.ops.weight_formats import BlockFormat, WeightFormat
from fuseline.format.steps import TensorMap

CHUNK = 8  # the templates read runs of this many elements


class Launch(NamedTuple):
    template: str
    arguments: tuple[int, ...]  # after the struct of hooks
    grid: tuple[Index, ...]
    threads: int
    scratch: int = 0
    # The rest is for CUDA alone.
    cluster: tuple[int, int, int] | None = None
    resident: int = 0  # blocks that a multiprocessor's registers must hold, if that matters
    tensor_maps: tuple[TensorMap, ...] = ()


def sums(count: int) -> str:
    """The parameter in which an epilogue takes its sums."""
    return f"{lanes_type(DType.FLOAT32, count)} {RESULT}"


def write_gemm_operands(hooks: Hooks, format: WeightFormat, a_run: int, b_run: int) -> None:
    """The sizes of a product, and the addresses of runs along its depth."""
    batches, rows, columns = hooks.group.root.shape
    depth = hooks.group.operand("a").value.shape[2]
    hooks.sizes(batches=batches, rows=rows, columns=columns, depth=depth)
    hooks.address("a", "a", "batch m k", a_run)
    hooks.presence("has", "a", "batch m k", a_run)
    if not isinstance(format, BlockFormat):
        hooks.address("b", "b", "batch n k", b_run)
        return
    sizes = {"batch": batches, "n": columns, "k": depth}
    for part in format.parts:
        with hooks.method(f"{hooks.address_type(part)} {part}", sizes) as (i, n, k):
            hooks.give_address(part, (i, n, format.column(part, k)))


def has_few_rows(product: Value) -> bool:
    """Whether a product is one row of whole runs, or a decode step's, times a known weight."""
    (x, weight), (batches, rows, _) = product.inputs[:2], product.shape
    fits = product.dtype in FLOATS and x.shape[2] % CHUNK == 0
    return fits and batches == 1 and (rows == 1 or isinstance(rows, FewRows)) and is_known(weight)


def as_gemv(product: Value, op: FewRowProduct, layouts: Layouts) -> Value:
    """The product by `op`, on row-major weights. Its bias is left for fusion to attach."""
    x, *rest = product.inputs
    count = len(format_of(product).parts)
    whole = (layouts.ensure(w, lambda y: y.is_dense() and y.start() == 0) for w in rest[:count])
    return with_bias(product, replace(product, op=op, inputs=(x, *whole)), *rest[count:])


def select_gathered(value: Value, layouts: Layouts, tiled: Callable[[Value], Value]) -> Value:
    """A single row reads its matrix once, as fast in a loop. Both ways take row-major weights."""
    a, *parts, chosen = value.inputs
    parts = [layouts.ensure(x, Operand.is_dense) for x in parts]
    value = replace(value, inputs=(a, *parts, chosen))
    return matmul_as_loops(value, thin=1 in (*value.shape[1:], a.shape[2])) or tiled(value)


def units_of(hooks: Hooks) -> tuple[int, int]:
    """The units of a product with few rows, and the columns that each has."""
    return ix.upper(unit_axis(hooks.group)) + 1, len(hooks.group.hooks)


def write_columns(hooks: Hooks) -> None:
    """The sizes of a product with few rows, and the columns that each unit needs."""
    group, (units, span) = hooks.group, units_of(hooks)
    hooks.constants(depth=ix.upper(group.root.inputs[0].shape[2]), units=units, span=span)
    with hooks.method("int column", {"unit": units, "which": span}) as (unit, which):
        columns = sc.rewrite(hooks.expressions, ix.bind([unit_axis(group)], [unit]))
        hooks.give(sc.where(sc.below(which, 1), columns[0], columns[-1]))


def write_row_major(hooks: Hooks, format: WeightFormat) -> None:
    for part, name in zip(format.parts, ("weights", "scales"), strict=False):
        head, pointer = f"{hooks.address_type(part)} {name}()", hooks.pointers[part].name
        hooks.out.line(f"FL_INLINE {head} const {{ return {pointer}; }}")


def write_prologue(hooks: Hooks, row: Index, worker: str, wait: str, threads: int) -> None:
    """The body of the member in which so many threads fill the array `x`."""
    out, prologue = hooks.out, hooks.group.prologue
    assert prologue is not None
    out.line(f"const int worker = {worker};")
    own = prologue.substituted(ix.bind([row_axis(hooks.group)], [row]))
    write_block_row(out, Nest.of(own, out.arguments), wait, threads)


def unit_epilogue(hooks: Hooks, row: Index, unit: Index) -> list[Scalar]:
    hooks.out.hooks.update({f"{RESULT}{n}": f"{RESULT}[{n}]" for n in range(2)})
    axes = row_axis(hooks.group), unit_axis(hooks.group)
    return sc.rewrite(hooks.writes, ix.bind(axes, [row, unit]))


def has_flash_attention(value: Value) -> bool:
    sizes = (value.inputs[0].shape[3], value.shape[3])
    return value.dtype in FLOATS and all(isinstance(x, int) and x <= LARGEST_HEAD for x in sizes)


def select_attention(value: Value, layouts: Layouts, choose: Callable[[Value], Value]) -> Value:
    """`choose` selects the kernel once its rows are whole, aligned runs."""
    if not has_flash_attention(value):
        return as_loops(value, f"attention needs a static head size of at most {LARGEST_HEAD}")
    q, k, v = (pad_axis(x, 3, CHUNK) for x in value.inputs[:3])
    shape = (*value.shape[:3], v.shape[3])
    padded = replace(value, inputs=(q, k, v, *value.inputs[3:]), shape=shape)
    return narrow(choose(with_rows(padded, layouts, CHUNK)), 3, 0, value.shape[3])


def write_attention(hooks: Hooks, attention: Attention, lanes: int) -> None:
    """All the members for an attention that scores one key, and stores `lanes` columns, at once."""
    with hooks.method("float score", hooks.attention_operands(attention), "float dot") as point:
        hooks.out.hooks["dot"] = "dot"
        hooks.give(hooks.of_scores(hooks.expressions[0], point))
    batches, queries, heads, columns = hooks.group.root.shape
    sizes = {"batch": batches, "head": heads, "query": queries, "column": columns}
    with hooks.method("void store", sizes, sums(lanes)) as (b, h, i, d):
        hooks.out.emit(hooks.epilogue((b, i, h, hooks.across(d, lanes, RESULT, RESULT))))
