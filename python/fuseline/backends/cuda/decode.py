"""The templates of a decode step: a product with one row, and one query over a cache."""

from dataclasses import dataclass, replace
from functools import partial

from fuseline.backends.backend import Placed, PlacedAttention
from fuseline.backends.cuda.decode_tiling import (
    LONGEST_PORTABLE_ROW,
    DecodeAttentionTiling,
    GemvTiling,
    decode_attention_tiling,
    gemv_tiling,
)
from fuseline.backends.cuda.launch import IF_PORTABLE, WAIT, Forms, Launch, write_fetch
from fuseline.backends.cuda.tiling import PORTABLE, shared_limit
from fuseline.backends.gpu_templates import (
    as_one_row,
    bits_of,
    is_one_row,
    sums,
    unit_epilogue,
    units_of,
    write_prologue,
    write_units,
)
from fuseline.backends.hooks import Hooks
from fuseline.backends.operands import Layouts
from fuseline.fusion.group import RESULT
from fuseline.fusion.one_row import OneRow
from fuseline.ir import index as ix
from fuseline.ir import scalar as sc
from fuseline.ir.dtype import DType
from fuseline.ir.graph import Op, State, Value
from fuseline.kernels.attention import Attention

_LARGEST_GROUP = 16
_MOST_BATCHES = 64


@dataclass(frozen=True)
class Gemv(Placed, OneRow):
    arch: str
    multiprocessors: int
    bits: int

    def tiles(
        self, arch: str, value: Value, units: int, span: int, *, spills: bool = False
    ) -> GemvTiling | None:
        sizes = (value.dtype.itemsize, self.bits, ix.upper(value.inputs[0].shape[2]), units, span)
        return gemv_tiling(arch, self.multiprocessors, *sizes, spills=spills)

    def write(self, hooks: Hooks) -> Forms:
        out, root, (units, span) = hooks.out, hooks.group.root, units_of(hooks)
        row = Value(Op(), (), root.inputs[0].shape[2:], root.dtype)
        native = self.tiles(self.arch, root, units, span)
        assert native is not None
        fits = native.scratch <= shared_limit(PORTABLE)
        spills = not fits and ix.upper(row.size) * row.dtype.itemsize > LONGEST_PORTABLE_ROW
        portable = native if fits else self.tiles(PORTABLE, root, units, span, spills=spills)
        assert portable is not None

        def prologue(tiles: GemvTiling) -> None:
            with hooks.method("void prologue", {}, "T* x, int64_t* scratch"):
                write_prologue(hooks, "threadIdx.x", WAIT, tiles.threads)

        def launch(tiles: GemvTiling) -> Launch:
            return Launch("gemv", tiles.arguments, (tiles.blocks,), tiles.threads, tiles.scratch)

        write_units(hooks, self.bits)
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
        write_fetch(hooks, {"unit": units}, span, partial(unit_epilogue, hooks))
        return Forms(launch(native), launch(portable))


def place_gemv(value: Value, arch: str, multiprocessors: int, layouts: Layouts) -> Value | None:
    """A product of one row with a known weight, if it is one and the row fits in shared memory."""
    op = Gemv(arch, multiprocessors, bits_of(value))
    if not is_one_row(value) or op.tiles(arch, value, ix.upper(value.size), 1) is None:
        return None
    return as_one_row(value, op, layouts)


@dataclass(frozen=True)
class DecodeAttention(PlacedAttention):
    """Its last input is the workspace in which blocks meet."""

    tiles: DecodeAttentionTiling
    portable: DecodeAttentionTiling

    def write(self, hooks: Hooks) -> Forms:
        group, out = hooks.group, hooks.out
        q, k, v = (operand.value for operand in group.operands)
        batches, heads, keys, shared = *q.shape[:2], k.shape[2], self.attention.group
        # State is as the last call left it, but for the one row that this call appends.
        lengths = all(isinstance(load.attr.op, State) for load in sc.loads(group.hooks[1:]))
        cached = all(x.buffer and x.buffer.space == "state" for x in hooks.pointers[1:])
        hooks.constants(head_size=ix.upper(q.shape[3]), value_size=ix.upper(v.shape[3]))
        hooks.constants(kv_heads=ix.upper(heads // shared), group=shared, early=lengths and cached)
        hooks.constants(safe=self.attention.safe, shrink=self.attention.shrink)
        hooks.sizes(batches=batches, keys=keys)
        hooks.address("q", 0, "batch head")
        for number, name in enumerate("kv", 1):
            sizes = {"batch": batches, "head": heads // shared, "position": keys}
            with hooks.method(f"const T* {name}", sizes) as (b, h, j):
                hooks.give_address(number, (b, h * shared, j))
        with hooks.method("int visible", {"batch": batches}) as (b,):
            hooks.give(hooks.of_scores(hooks.expressions[1], (b, 0, 0, 0)))
        sizes = {"batch": batches, "head": heads}
        with hooks.method("float score", {**sizes, "key": keys}, "float dot") as (b, h, j):
            out.hooks["dot"] = "dot"
            hooks.give(hooks.of_scores(hooks.expressions[0], (b, h, 0, j)))
        with hooks.method("void store", {**sizes, "column": v.shape[3]}, sums(2)) as (b, h, d):
            out.emit(hooks.epilogue((b, 0, h, hooks.across(d, 2, RESULT, RESULT))))
        workspace = out.arguments.pointer(group.root.inputs[-1], "rw").name
        out.line(
            f"FL_INLINE char* workspace() const {{ return reinterpret_cast<char*>({workspace}); }}"
        )

        def launch(tiles: DecodeAttentionTiling) -> Launch:
            shape = (tiles.grid(batches), tiles.threads, tiles.scratch, tiles.cluster)
            return Launch("decode_attention", tiles.arguments, *shape, resident=1)

        return Forms(launch(self.tiles), launch(self.portable))


def place_decode_attention(value: Value, arch: str, multiprocessors: int) -> Value | None:
    """One query over a cache, if it is that. Its operands are in place already."""
    op = value.op
    assert isinstance(op, Attention)
    q, k, v = value.inputs[:3]
    batches, heads, queries, size = map(ix.upper, q.shape)
    if not op.cached or queries != 1 or op.group > _LARGEST_GROUP or batches > _MOST_BATCHES:
        return None
    sizes = (size, ix.upper(v.shape[3]), batches, heads // op.group, op.group, ix.upper(k.shape[2]))
    tiles, portable = (
        decode_attention_tiling(x, multiprocessors, value.dtype.itemsize, *sizes)
        for x in (arch, PORTABLE)
    )
    name = "workspace." + ".".join(map(str, sizes))  # layers of one shape share it
    workspace = Value(
        State(name, None), (), (max(tiles.workspace, portable.workspace),), DType.UINT8
    )
    return replace(
        value, op=DecodeAttention(op, tiles, portable), inputs=(*value.inputs, workspace)
    )
