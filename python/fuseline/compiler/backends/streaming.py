"""The hooks of the templates that stream their input: sorts, scans and accumulations."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.syntax import c_type
from fuseline.compiler.backends.target import Selected
from fuseline.compiler.fusion.group import RESULT
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import source_axes
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Streaming, Value
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.scans import combined

Op = TypeVar("Op", bound=Streaming)


@dataclass(frozen=True)
class SelectedStreaming(Streaming, Selected, Generic[Op]):
    op: Op

    @property
    def hooks(self) -> tuple[Scalar, ...]:
        return self.op.hooks

    def flops(self, value: Value) -> Index:
        return 0


def hook_at(hooks: Hooks, number: int, source: Value, point: Shape) -> Scalar:
    return sc.rewrite([hooks.expressions[number]], ix.bind(source_axes(source), point))[0]


def write_input(hooks: Hooks, name: str, number: int, axes: str) -> None:
    """A member that gives an element of an input."""
    source = hooks.group.root.inputs[number]
    sizes = dict(zip(axes.split(), source.shape, strict=True))
    with hooks.method(f"{c_type(source.dtype.compute)} {name}", sizes) as point:
        hooks.give(hook_at(hooks, number, source, point))


def write_store(hooks: Hooks, axes: str) -> None:
    root = hooks.group.root
    sizes = dict(zip(axes.split(), root.shape, strict=True))
    with hooks.method("void store", sizes, f"{c_type(root.dtype.compute)} {RESULT}") as point:
        hooks.out.hooks[RESULT] = RESULT
        hooks.out.emit(hooks.epilogue(point))


def write_combine(hooks: Hooks, combiner: str, dtype: DType) -> None:
    """`Total` is the type in which results are combined."""
    hooks.out.line(f"using Total = {c_type(dtype)};")
    with hooks.method("Total combine", {}, "Total left, Total right"):
        hooks.out.hooks.update(left="left", right="right")
        hooks.give(combined(combiner, *(sc.hook(x, dtype, ()) for x in ("left", "right"))))


def write_scan(hooks: Hooks, combiner: str, total: DType) -> None:
    outer, length, inner = hooks.group.root.shape
    hooks.sizes(outer=outer, length=length, inner=inner)
    write_input(hooks, "element", 0, "o j c")
    write_combine(hooks, combiner, total)
    write_store(hooks, "o j c")
