"""CUDA's templates for attention over many queries, and the hooks that they are given."""

from collections.abc import Sequence
from dataclasses import dataclass

from fuseline.compiler.backends.cuda.attention_tiling import (
    AttentionTiling,
    Tiling,
    WarpgroupAttentionTiling,
)
from fuseline.compiler.backends.cuda.launch import Forms
from fuseline.compiler.backends.gpu_templates import CHUNK, Launch, write_attention
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.syntax import literal
from fuseline.compiler.backends.target import SelectedAttention
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.index import Index, Var
from fuseline.compiler.ir.operand import Operand
from fuseline.format.steps import TensorMap


def _row_stride(x: Operand) -> Index:
    """Between the positions of a head, or 0 if that varies."""
    position = x.value.axes[2]
    return (ix.stride(x.offset, position) or 0) if isinstance(position, Var) else x.value.shape[3]


def suit_copy_engine(operands: Sequence[Operand]) -> bool:
    """Whether each head of each is a matrix that a tensor map can describe."""
    return all(
        not x.is_padded
        and ix.lower(_row_stride(x)) > 0
        and ix.lower(x.value.shape[2]) > 0
        and ix.upper(x.base.size) // CHUNK < 1 << 31
        for x in operands
    )


def _write_tensor_map(hooks: Hooks, name: str, box_rows: int) -> TensorMap:
    x = hooks.group.operand(name)
    (_, heads, rows, columns), batches = x.value.shape, hooks.group.root.shape[0]
    with hooks.method(f"int {name}_start", {"batch": batches, "head": heads}) as (b, h):
        point = b if name == "q" else hooks.slot(b), h
        start = ix.substitute(x.offset, ix.bind(x.value.axes, (*point, 0, 0)))
        hooks.give(sc.of_index(start // CHUNK))
    buffer = hooks.out.arguments.pointers.index(hooks.pointers[name])
    return TensorMap(buffer, ix.upper(columns), rows, 2 * _row_stride(x), box_rows)


@dataclass(frozen=True)
class FlashAttention(SelectedAttention):
    tiles: Tiling

    @property
    def _scale(self) -> float:
        """What the dot product is multiplied by, if a score is no more than that, or else 0."""
        score = self.attention.score
        if score.op != "mul" or [x.op for x in score.args] != ["hook", "const"]:
            return float(score.op == "hook")
        factor: float = score.args[1].attr
        return factor if 1e-20 < factor < 1e20 else 0

    def _by_warpgroups(self, hooks: Hooks, tiles: WarpgroupAttentionTiling) -> Launch:
        scale = literal(self._scale, DType.FLOAT32).code
        hooks.out.line(f"static constexpr float scale = {scale};")
        is_mapped = tiles.mapped and suit_copy_engine(hooks.group.operands)
        boxes = {"q": 64, "k": tiles.keys, "v": tiles.keys} if is_mapped else {}
        maps = tuple(_write_tensor_map(hooks, name, rows) for name, rows in boxes.items())
        grid = tiles.grid(*hooks.group.operand("q").value.shape[:3])
        shape = grid, tiles.threads, tiles.scratch
        return Launch("warpgroup_attention", tiles.arguments, *shape, None, tiles.resident, maps)

    def write(self, hooks: Hooks) -> Forms:
        def by_warps(tiles: AttentionTiling) -> Launch:
            grid = tiles.grid(*hooks.group.operand("q").value.shape[:3])
            shape = grid, tiles.threads, tiles.scratch
            # Left alone, ptxas starves the main loop of registers to speed up `redo_queries`.
            resident = 65536 // (tiles.threads * tiles.registers)
            cluster = (tiles.split, 1, 1) if tiles.split > 1 else None
            return Launch("attention", tiles.arguments, *shape, cluster, resident)

        write_attention(hooks, self.attention, 2)
        tiles = self.tiles
        native = (
            by_warps(tiles)
            if isinstance(tiles, AttentionTiling)
            else self._by_warpgroups(hooks, tiles)
        )
        return Forms(native, by_warps(tiles.portable()))
