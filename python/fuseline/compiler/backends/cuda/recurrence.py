"""A recurrent layer in one kernel, with its weights in registers."""

from dataclasses import dataclass

from fuseline.compiler.backends import streaming
from fuseline.compiler.backends.cuda.launch import Forms
from fuseline.compiler.backends.cuda.tiling import generation
from fuseline.compiler.backends.gpu_templates import Launch
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.streaming import SelectedStreaming
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ops.recurrent import Recurrence

_PARTS = 8  # threads that share a unit, as recurrence.cuh has it
_UNITS = 32  # of a block
_MOST_BLOCKS = 8  # of a cluster
_MOST_WAVES = 2  # beyond that, a product over all rows at once is faster


def _blocks(value: Value) -> int:
    return ix.ceil_div(ix.upper(value.shape[2]), _UNITS)


def has_recurrence(value: Value, arch: str, units: int) -> bool:
    """Each row of the batch takes a cluster."""
    blocks = _blocks(value)
    fits = blocks <= (_MOST_BLOCKS if generation(arch) == 90 else 1)
    few = ix.upper(value.shape[1]) * blocks <= _MOST_WAVES * units
    return fits and few and value.dtype.compute is DType.FLOAT32


@dataclass(frozen=True)
class ResidentRecurrence(SelectedStreaming[Recurrence]):
    def flops(self, value: Value) -> Index:
        return 2 * value.inputs[0].size * value.shape[2]

    def write(self, hooks: Hooks) -> Forms:
        root, out = hooks.group.root, hooks.out
        (steps, rows, gates, width), parts = root.inputs[0].shape, ix.upper(root.inputs[3].shape[0])
        hooks.sizes(steps=steps)
        hooks.constants(gates=ix.upper(gates), width=ix.upper(width), parts=parts)
        hooks.constants(reverse=self.op.reverse)
        members = {"input": "step row gate unit", "weight": "gate unit k", "bias": "gate unit"}
        for n, (name, axes) in enumerate((members | {"initial": "part row unit"}).items()):
            streaming.write_input(hooks, name, n, axes)

        def lanes(name: str, count: int) -> list[sc.Scalar]:
            out.hooks.update({f"{name}{n}": f"{name}[{n}]" for n in range(count)})
            return [sc.hook(f"{name}{n}", DType.FLOAT32, ()) for n in range(count)]

        given = "fl::Lanes<float, gates> x, fl::Lanes<float, gates> h, fl::Lanes<float, parts> old"
        with hooks.method("fl::Lanes<float, parts> advance", {}, given):
            count = self.op.cell.gates
            new = self.op.cell.step(lanes("x", count), lanes("h", count), lanes("old", parts))
            new = [sc.rounded(new[0], root.dtype), *new[1:]]
            out.hoist(new)
            out.line(f"return {{{', '.join(out.names[x].code for x in new)}}};")
        streaming.write_store(hooks, "step row unit")
        blocks, threads = _blocks(root), _PARTS * _UNITS
        alone = Launch("recurrence", (1, blocks), (rows,), threads, 0)
        together = Launch("recurrence", (blocks, 1), (rows * blocks,), threads, 0, (blocks, 1, 1))
        return Forms(together if blocks > 1 else alone, alone)
