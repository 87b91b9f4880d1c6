"""The templates of a decode step: a product with one row, and one query over a cache."""

from dataclasses import dataclass, replace

from fuseline.backends.arguments import Pointer
from fuseline.backends.backend import Placed, PlacedAttention
from fuseline.backends.cuda import decode_tiling
from fuseline.backends.cuda.launch import WAIT, Launch, write_fetch
from fuseline.backends.gpu_loops import write_block_row
from fuseline.backends.hooks import Hooks
from fuseline.backends.nest import Nest, extent
from fuseline.backends.operands import Layouts
from fuseline.backends.syntax import lanes_type
from fuseline.fusion.group import RESULT
from fuseline.fusion.one_row import OneRow
from fuseline.ir import index as ix
from fuseline.ir import scalar as sc
from fuseline.ir.dtype import DType
from fuseline.ir.graph import State, Value
from fuseline.ir.scalar import Scalar
from fuseline.kernels.attention import Attention
from fuseline.kernels.constants import is_known
from fuseline.kernels.matmul import with_bias
from fuseline.kernels.quantized import QuantizedMatmul
from fuseline.program.storage import Buffer

_LARGEST_GROUP = 16
_MOST_BATCHES = 64


@dataclass(frozen=True)
class Gemv(Placed, OneRow):
    arch: str
    multiprocessors: int
    bits: int

    def tiles(self, value: Value, units: int, span: int) -> decode_tiling.GemvTiling | None:
        sizes = (value.dtype.itemsize, self.bits, ix.upper(value.inputs[0].shape[2]), units, span)
        return decode_tiling.gemv_tiling(self.arch, self.multiprocessors, *sizes)

    def write(self, hooks: Hooks) -> Launch:
        group, out = hooks.group, hooks.out
        units, span = ix.upper(extent(group.outer)), len(group.hooks)
        tiles = self.tiles(group.root, units, span)
        assert tiles is not None
        assert group.prologue is not None
        (row,) = group.prologue.writes()
        hooks.constants(bits=self.bits, depth=ix.upper(row.size), units=units, span=span)
        for name, pointer in zip(("weights", "scales"), hooks.pointers, strict=False):
            out.line(f"FL_INLINE const auto* {name}() const {{ return {pointer.name}; }}")
        with hooks.method("int row", {"unit": units, "which": span}) as (unit, which):
            columns = sc.rewrite(hooks.expressions, ix.bind(group.outer, [unit] * len(group.outer)))
            hooks.give(sc.where(sc.below(which, 1), columns[0], columns[-1]))
        with hooks.method("void prologue", {}, "T* x, int64_t* scratch"):
            out.arguments.provide(row, Pointer("x", row.dtype, Buffer("shared", row), "w"))
            out.line("const int worker = threadIdx.x;")
            write_block_row(out, Nest.of(group.prologue, out.arguments), WAIT, tiles.threads)

        def writes(unit: ix.Index) -> list[Scalar]:
            out.hooks.update({f"{RESULT}{n}": f"{RESULT}[{n}]" for n in range(span)})
            return sc.rewrite(hooks.writes, dict.fromkeys(group.outer, unit))

        write_fetch(hooks, {"unit": units}, span, writes)
        return Launch("gemv", tiles.arguments, (tiles.blocks,), tiles.threads, tiles.scratch)


def place_gemv(value: Value, arch: str, multiprocessors: int, layouts: Layouts) -> Value | None:
    """A product of one row with a known weight, if it is one and the row fits in shared memory."""
    bits = value.op.bits if isinstance(value.op, QuantizedMatmul) else 0
    x, *rest = value.inputs
    weights, bias = rest[: 2 if bits else 1], rest[2 if bits else 1 :]
    op = Gemv(arch, multiprocessors, bits)
    if value.shape[:2] != (1, 1) or not is_known(weights[0]) or x.shape[2] % 8 != 0:
        return None
    if op.tiles(value, ix.upper(value.size), 1) is None:
        return None
    whole = (layouts.ensure(w, lambda y: y.is_dense() and y.start() == 0) for w in weights)
    return with_bias(value, replace(value, op=op, inputs=(x, *whole)), *bias)


@dataclass(frozen=True)
class DecodeAttention(PlacedAttention):
    """Its last input is the workspace in which blocks meet."""

    tiles: decode_tiling.DecodeAttentionTiling

    def write(self, hooks: Hooks) -> Launch:
        group, out, tiles = hooks.group, hooks.out, self.tiles
        q, k, v = (operand.value for operand in group.operands)
        batches, heads, keys, shared = *q.shape[:2], k.shape[2], self.attention.group
        # State is as the last call left it, but for the one row that this call appends.
        lengths = all(isinstance(load.attr.op, State) for load in sc.loads(group.hooks[1:]))
        cached = all(x.buffer and x.buffer.space == "state" for x in hooks.pointers[1:])
        hooks.constants(head_size=ix.upper(q.shape[3]), value_size=ix.upper(v.shape[3]))
        hooks.constants(kv_heads=ix.upper(heads // shared), group=shared, early=lengths and cached)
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
        sums = f"{lanes_type(DType.FLOAT32, 2)} {RESULT}"
        with hooks.method("void store", {**sizes, "column": v.shape[3]}, sums) as (b, h, d):
            out.emit(hooks.epilogue((b, 0, h, hooks.across(d, 2, RESULT, RESULT))))
        workspace = out.arguments.pointer(group.root.inputs[-1], "rw").name
        out.line(
            f"FL_INLINE char* workspace() const {{ return reinterpret_cast<char*>({workspace}); }}"
        )
        shape = (tiles.grid(batches), tiles.threads, tiles.scratch, tiles.cluster)
        return Launch("decode_attention", tiles.arguments, *shape)


def place_decode_attention(value: Value, arch: str, multiprocessors: int) -> Value | None:
    """One query over a cache, if it is that. Its operands are in place already."""
    op = value.op
    assert isinstance(op, Attention)
    q, k, v = value.inputs[:3]
    batches, heads, queries, size = map(ix.upper, q.shape)
    if not op.cached or queries != 1 or op.group > _LARGEST_GROUP or batches > _MOST_BATCHES:
        return None
    sizes = (size, ix.upper(v.shape[3]), batches, heads // op.group, op.group, ix.upper(k.shape[2]))
    tiles = decode_tiling.decode_attention_tiling(
        arch, multiprocessors, value.dtype.itemsize, *sizes
    )
    name = "workspace." + ".".join(map(str, sizes))  # layers of one shape share it
    workspace = Value(State(name, None), (), (max(tiles.workspace, 1),), DType.UINT8)
    return replace(value, op=DecodeAttention(op, tiles), inputs=(*value.inputs, workspace))
