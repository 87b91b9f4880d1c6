"""Layers that repeat are lowered once: a group like an earlier one takes that one's kernel."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from fuseline.compiler.backends.notes import work
from fuseline.compiler.backends.sources import label
from fuseline.compiler.fusion.group import Group, Store
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.graph import Local, Template, Value
from fuseline.compiler.ir.index import Binary, Fresh, Lookup, Sum
from fuseline.compiler.ir.operand import Operand
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.memory.storage import Buffer, Ref, Storage
from fuseline.format import steps
from fuseline.format.steps import KernelStep, Step


class _Signature:
    """All that a kernel is written from, with tensors and fresh variables numbered as they come."""

    def __init__(self, group: Group, storage: Storage) -> None:
        self._storage = storage
        self._numbers: dict[Any, int] = {}
        self._entries: list[Hashable] = []
        self.buffers: dict[Buffer, int] = {}
        self.key = label(group), self._of(group), tuple(self._entries)

    def _of(self, x: Any) -> Hashable:
        match x:
            case tuple() | list():
                return tuple(map(self._of, x))
            case Scalar() | Value() | Sum() | Binary() | Lookup() | Fresh():
                if x not in self._numbers:
                    self._entries.append(self._describe(x))
                    self._numbers[x] = len(self._entries)
                return "#", self._numbers[x]
            case Group():
                op = x.root.op if isinstance(x.root.op, Template) else None
                given = [(y.shape, y.dtype) for y in x.root.inputs] if op else ()
                parts = x.root, given, x.outer, x.inner, x.operands, x.stores, x.hooks, x.prologue
                return op, self._of((*parts, x.stages))
            case Store():
                return self._of((x.place, x.value, x.valid, x.over, x.result))
            case Operand():
                return self._of((x.value.shape, x.value.dtype, x.load, x.valid, x.name))
            case float():
                return repr(x)  # by its text, 0.0 differs from -0.0
        plain: Hashable = x
        return plain

    def _describe(self, x: Scalar | Value | Sum | Binary | Lookup | Fresh) -> Hashable:
        match x:
            case Scalar():
                for earlier in sc.walk(x.children, stop=self._numbers):  # so as not to recurse far
                    self._of(earlier)
                return x.op, x.dtype, self._of((x.args, x.indices, x.attr))
            case Value(op=Local() as op):
                return op, x.shape, x.dtype
            case Value():
                buffer = self._storage[x]
                number = self.buffers.setdefault(buffer, len(self.buffers))
                return x.shape, x.dtype, x.order, number, buffer.space, buffer.value.shape
            case Sum():
                return self._of([*x.terms.items()])
            case Binary():
                return x.op, self._of(x.parts)
            case Lookup():
                return "lookup", self._of((x.scalar, x.extent))
        return "fresh", self._of(x.extent)


class StepCache:
    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[KernelStep, dict[Buffer, int]]] = {}

    def step(self, group: Group, storage: Storage, write: Callable[[Group, Storage], Step]) -> Step:
        """With the notes on its work."""
        signature = _Signature(group, storage)
        if signature.key not in self._known:
            step = replace(write(group, storage), notes=work(group))
            if not isinstance(step, KernelStep):
                return step
            self._known[signature.key] = step, signature.buffers
        step, numbers = self._known[signature.key]
        buffers = list(signature.buffers)

        def moved(ref: steps.Ref) -> Ref:
            assert isinstance(ref, Ref)
            if ref.buffer is None or ref.buffer.space == "workspace":
                return ref
            if ref.buffer not in numbers:  # the kernel's own scratch, of which each step has one
                return replace(ref, buffer=replace(ref.buffer, value=replace(ref.buffer.value)))
            return Ref(ref.access, buffers[numbers[ref.buffer]], ref.start)

        return replace(step, buffers=[*map(moved, step.buffers)])
