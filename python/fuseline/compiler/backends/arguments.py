"""A kernel's parameters, and its expressions in terms of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fuseline.compiler.fusion.group import Store
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Local, Value
from fuseline.compiler.ir.index import Index, Symbol
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.memory.storage import Buffer, Ref, Storage
from fuseline.format import steps


@dataclass(eq=False)
class Pointer:
    """A parameter, or an array of the kernel's own."""

    name: str
    dtype: DType
    buffer: Buffer | None = None
    access: str = ""

    @property
    def is_weight(self) -> bool:
        return self.buffer is not None and self.buffer.space == "weight"


def read(pointer: Pointer, offset: Index, valid: Scalar = sc.TRUE) -> Scalar:
    return sc.make("read", pointer.dtype.compute, (valid,), (offset,), pointer)


def write(pointer: Pointer, offset: Index, value: Scalar, valid: Scalar = sc.TRUE) -> Scalar:
    return sc.make("write", value.dtype, (value, valid), (offset,), pointer)


class Arguments:
    """Names go by position, so that the same work in two layers gives the same source."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._pointers: dict[Buffer | None, Pointer] = {}
        self._own: dict[Value, Pointer] = {}
        self.symbols: dict[Symbol, None] = {}
        self.largest = 0  # of any index

    @property
    def pointers(self) -> list[Pointer]:
        return list(self._pointers.values())

    def refs(self) -> list[steps.Ref]:
        return [Ref(pointer.access, pointer.buffer) for pointer in self.pointers]

    def pointer(self, value: Value, access: str) -> Pointer:
        if isinstance(value.op, Local):
            own = Pointer(value.op.name, value.dtype, Buffer("shared", value))
            return self._own.setdefault(value, own)
        buffer = self._storage[value]
        if buffer not in self._pointers:
            role = "out" if access == "w" else "weight" if buffer.space == "weight" else "in"
            count = sum(pointer.name.startswith(role) for pointer in self.pointers)
            self._pointers[buffer] = Pointer(f"{role}{count}", value.dtype, buffer, access)
            self.note([value.size])
        pointer = self._pointers[buffer]
        pointer.access = access if pointer.access == access else "rw"
        return pointer

    def note(self, indices: Iterable[Index]) -> None:
        for part in (part for index in indices for part in (index, *ix.walk(index))):
            self.largest = max(self.largest, ix.upper(part), -ix.lower(part))

    def lower(self, roots: Sequence[Scalar]) -> list[Scalar]:
        """Turn loads into reads, guarded unless they are sure to be within their tensors."""

        def change(node: Scalar) -> Scalar:
            self.note(node.indices)
            if node.op == "check":
                self._pointers.setdefault(None, Pointer("flag", DType.INT32, None, "w"))
            if node.op != "load":
                return node
            value: Value = node.attr
            if value.size == 0:
                return sc.const(0, value.dtype)
            offset = value.offset(node.indices)
            self.note([offset])
            return read(self.pointer(value, "r"), offset, sc.inside(node.indices, value.shape))

        return sc.rewrite(roots, change=change)

    def lower_stores(self, stores: Sequence[Store]) -> list[Scalar]:
        parts = [(sc.of_index(s.target.offset(s.place.indices)), s.value, s.valid) for s in stores]
        lowered = iter(self.lower([x for part in parts for x in part]))
        writes = []
        for store in stores:
            place, value, valid = next(lowered), next(lowered), next(lowered)
            offset = place.attr if place.op == "const" else place.indices[0]
            writes.append(write(self.pointer(store.target, "w"), offset, value, valid))
        return writes
