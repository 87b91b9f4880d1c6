"""The templates of a decode step: a product with one row, and one query over a cache."""

from dataclasses import dataclass, replace
from functools import partial

from fuseline.compiler.backends.cuda.decode_tiling import (
    LONGEST_PORTABLE_ROW,
    DecodeAttentionTiling,
    GemvTiling,
    decode_attention_tiling,
    gemv_tiling,
)
from fuseline.compiler.backends.cuda.launch import IF_PORTABLE, WAIT, Forms, write_fetch
from fuseline.compiler.backends.cuda.tiling import PORTABLE, shared_limit
from fuseline.compiler.backends.gpu_templates import (
    Launch,
    as_gemv,
    has_few_rows,
    sums,
    unit_epilogue,
    units_of,
    write_columns,
    write_prologue,
    write_row_major,
)
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.operands import Layouts
from fuseline.compiler.backends.target import SelectedAttention, SelectedMatmul
from fuseline.compiler.fusion.few_rows import FewRowProduct
from fuseline.compiler.fusion.group import RESULT
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Scratch, State, Value, Workspace
from fuseline.compiler.ops.attention import Attention
from fuseline.compiler.ops.weight_formats import PLAIN

_LARGEST_GROUP = 16
_MOST_BATCHES = 64


@dataclass(frozen=True)
class Gemv(SelectedMatmul, FewRowProduct):
    arch: str
    multiprocessors: int

    def tiles(
        self, arch: str, value: Value, units: int, span: int, *, spills: bool = False
    ) -> GemvTiling | None:
        sizes = (
            value.dtype.itemsize,
            ix.upper(value.inputs[0].shape[2]),
            units,
            span,
        )
        return gemv_tiling(arch, self.multiprocessors, *sizes, spills=spills)

    def write(self, hooks: Hooks) -> Forms:
        out, root, (units, span) = hooks.out, hooks.group.root, units_of(hooks)
        row = Value(Scratch(), (), root.inputs[0].shape[2:], root.dtype)
        native = self.tiles(self.arch, root, units, span)
        assert native is not None
        fits = native.scratch <= shared_limit(PORTABLE)
        spills = not fits and ix.upper(row.size) * row.dtype.itemsize > LONGEST_PORTABLE_ROW
        portable = native if fits else self.tiles(PORTABLE, root, units, span, spills=spills)
        assert portable is not None

        def prologue(tiles: GemvTiling) -> None:
            with hooks.method("void prologue", {}, "T* x, int64_t* scratch"):
                write_prologue(hooks, 0, "threadIdx.x", WAIT, tiles.threads)

        def launch(tiles: GemvTiling) -> Launch:
            return Launch("gemv", tiles.arguments, (tiles.blocks,), tiles.threads, tiles.scratch)

        write_columns(hooks)
        write_row_major(hooks, self.format)
        if spills or portable.threads != native.threads:
            out.line(IF_PORTABLE)
            prologue(portable)
            if spills:
                name = out.arguments.pointer(row, "w").name
                out.line(f"FL_INLINE T* spilled_x() const {{ return {name}; }}")
            out.line("#else")
            prologue(native)
            out.line("#endif")
        else:
            prologue(native)
        write_fetch(hooks, {"unit": units}, span, partial(unit_epilogue, hooks, 0))
        return Forms(launch(native), launch(portable))


def select_gemv(value: Value, arch: str, multiprocessors: int, layouts: Layouts) -> Value | None:
    """A product of one row with a known weight, if it is one and the row fits in shared memory."""
    op = Gemv(PLAIN, arch, multiprocessors)
    if not has_few_rows(value) or op.tiles(arch, value, ix.upper(value.size), 1) is None:
        return None
    return as_gemv(value, op, layouts)


@dataclass(frozen=True)
class DecodeAttention(SelectedAttention):
    tiles: DecodeAttentionTiling
    portable: DecodeAttentionTiling
    workspace: Workspace  # in which blocks meet

    def write(self, hooks: Hooks) -> Forms:
        group, out = hooks.group, hooks.out
        q, k, v = (operand.value for operand in group.operands)
        batches, heads, keys, shared = *q.shape[:2], k.shape[2], self.attention.group
        # State is as the last call left it, but for the rows that this call appends.
        lengths = all(isinstance(load.attr.op, State) for load in sc.loads(group.hooks[1:4]))
        cached = all(
            x and x.space == "state" for x in (hooks.pointers[name].buffer for name in "kv")
        )
        hooks.constants(head_size=ix.upper(q.shape[3]), value_size=ix.upper(v.shape[3]))
        hooks.constants(kv_heads=ix.upper(heads // shared), group=shared, early=lengths and cached)
        hooks.constants(safe=self.attention.safe, shrink=self.attention.shrink)
        hooks.sizes(batches=batches, keys=keys)
        hooks.sinks(heads)
        hooks.address("q", "q", "batch head")
        for name in "kv":
            sizes = {"slot": k.shape[0], "head": heads // shared, "position": keys}
            with hooks.method(f"const T* {name}", sizes) as (b, h, j):
                hooks.give_address(name, (b, h * shared, j))
        with hooks.method("int slot", {"batch": batches}) as (b,):
            hooks.give(sc.of_index(hooks.slot(b)))
        for name, edge in zip(("visible", "first"), hooks.expressions[1:3], strict=True):
            with hooks.method(f"int {name}", {"batch": batches}) as (b,):
                hooks.give(hooks.of_scores(edge, (b, 0, 0, 0)))
        sizes = {"batch": batches, "head": heads}
        with hooks.method("float score", {**sizes, "key": keys}, "float dot") as (b, h, j):
            out.hooks["dot"] = "dot"
            hooks.give(hooks.of_scores(hooks.expressions[0], (b, h, 0, j)))
        with hooks.method("void store", {**sizes, "column": v.shape[3]}, sums(2)) as (b, h, d):
            out.emit(hooks.epilogue((b, 0, h, hooks.across(d, 2, RESULT, RESULT))))
        size = max(self.tiles.workspace, self.portable.workspace)
        workspace = out.arguments.pointer(
            Value(self.workspace, (), (size,), DType.UINT8), "rw"
        ).name
        out.line(
            f"FL_INLINE char* workspace() const {{ return reinterpret_cast<char*>({workspace}); }}"
        )

        def launch(tiles: DecodeAttentionTiling) -> Launch:
            shape = (tiles.grid(batches), tiles.threads, tiles.scratch, tiles.cluster)
            return Launch("decode_attention", tiles.arguments, *shape, resident=1)

        return Forms(launch(self.tiles), launch(self.portable))


def select_decode_attention(value: Value, arch: str, multiprocessors: int) -> Value | None:
    """One query over a cache, if it is that. Its operands are in place already."""
    op = value.op
    assert isinstance(op, Attention)
    q, k, v = value.inputs[:3]
    batches, heads, queries, size = map(ix.upper, q.shape)
    if not op.cached or queries != 1 or op.group > _LARGEST_GROUP or batches > _MOST_BATCHES:
        return None
    rows = ix.usual(q.shape[0]), batches
    sizes = (size, ix.upper(v.shape[3]), *rows, heads // op.group, op.group, ix.upper(k.shape[2]))
    tiles, portable = (
        decode_attention_tiling(x, multiprocessors, value.dtype.itemsize, *sizes)
        for x in (arch, PORTABLE)
    )
    workspace = Workspace(f"attention{sizes}")  # layers of one shape share it
    return replace(value, op=DecodeAttention(op, tiles, portable, workspace))
