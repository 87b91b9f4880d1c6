"""Values that a trace takes straight from a weight's memory, and so bakes into the graph.

Export puts fakes in a module's registries. A list, a closure or a NumPy view still has the weight.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from numpy.lib.array_utils import byte_bounds
from torch import Tensor

from fuseline.compiler.frontend.python_state.places import Kind
from fuseline.compiler.frontend.python_state.snapshot import Snapshot
from fuseline.compiler.frontend.torch_patches import VALUE_READERS, value_reader


@dataclass(frozen=True)
class Memory:
    name: str
    device: torch.device
    span: range  # of addresses

    @staticmethod
    def of(x: Tensor, name: str = "") -> "Memory":
        if x.layout is not torch.strided or x.is_meta or torch.nn.parameter.is_lazy(x):
            return Memory(name, x.device, range(0))
        last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        size = (last + 1) * x.itemsize if x.numel() else 0
        return Memory(name, x.device, range(x.data_ptr(), x.data_ptr() + size))

    def overlaps(self, other: "Memory") -> bool:
        a, b = self.span, other.span
        return self.device == other.device and max(a.start, b.start) < min(a.stop, b.stop)


@contextmanager
def raw_reads(snapshot: Snapshot) -> Iterator[list[Memory]]:
    """Nothing shows a read of an array, so each that the model's code names counts as read."""
    found = [
        Memory(place.name, torch.device("cpu"), range(*byte_bounds(x)))
        for place, x in snapshot.arrays
        if place.kind is not Kind.ATTRIBUTE or place.key in snapshot.names
    ]
    loose = {id(x): place.name for place, x in snapshot.tensors if not place.is_registered}

    def note(x: Tensor) -> None:
        found.append(Memory.of(x, loose.get(id(x), "a tensor")))

    with ExitStack() as stack:
        for method in VALUE_READERS if loose else ():
            stack.enter_context(value_reader(method, note))
        yield found
