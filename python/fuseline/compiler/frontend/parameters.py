"""A model's parameters and persistent buffers, as the sources of a module's weights."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fuseline.compiler.frontend.raw_reads import Memory
from fuseline.compiler.frontend.state_dict_hooks import (
    fingerprint,
    hooked_state_dict,
    untouched_by_loading,
)
from fuseline.compiler.frontend.type_promotion import saturated_weight
from fuseline.compiler.ir.weight import Source, Weight, fixed_value
from fuseline.compiler.ops.constants import strided_view

View = tuple[tuple[int, ...], tuple[int, ...], int]  # the arguments of `as_strided`


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """What `state_dict` has, without its hooks, which may put copies there."""
    found: dict[str, Tensor] = {}
    for path, part in module.named_modules(remove_duplicate=False):
        for name, x in (*part._parameters.items(), *part._buffers.items()):
            if x is not None and name not in part._non_persistent_buffers_set:
                found[f"{path}.{name}".removeprefix(".")] = x
    return found


@dataclass(frozen=True)
class Binding:
    """What a name stands for: a source, or a view of one that is contiguous."""

    source: Source
    view: View | None = None

    @property
    def weight(self) -> Weight:
        return strided_view(self.source, *self.view) if self.view else self.source

    @property
    def identity(self) -> object:
        return self.source.name, self.source.shape, self.source.dtype, self.view


def _memory(x: Tensor) -> tuple[torch.device, int] | None:
    is_plain = x.layout is torch.strided and type(x) in (Tensor, nn.Parameter)
    return (x.device, x.untyped_storage().data_ptr()) if is_plain and x.numel() else None


class Parameters:
    """It knows a tensor by its memory, so a tie is one source, whatever names export gives it."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.values: dict[Source, Tensor] = {}
        self._in_memory: dict[object, list[Source]] = defaultdict(list)
        self._casts: dict[object, Weight] = {}
        self._kept: list[Tensor] = []  # so that no other tensor gets their addresses
        tensors = {name: x.detach() for name, x in tensors.items() if not nn.parameter.is_lazy(x)}
        found = {}
        for name in sorted(tensors, key=lambda name: -tensors[name].numel()):
            found[name] = self._find(tensors[name]) or self._add(name, tensors[name])
        self.bindings = self.saved_as = {name: found[name] for name in tensors}
        self.extras: dict[str, bytes | None] = {}  # the other entries, by their fingerprints

    def _add(self, name: str, x: Tensor) -> Binding:
        source = Source(name, x)
        self.values[source] = x
        if not x.is_meta:
            self._in_memory[_memory(x)].append(source)
        return Binding(source)

    def _overlapping(self, x: Tensor) -> list[Source]:
        if x.is_meta or not (memory := _memory(x)):
            return []
        own = Memory.of(x).span
        spans = {y: Memory.of(self.values[y]).span for y in self._in_memory.get(memory, ())}
        return [y for y, span in spans.items() if span.start < own.stop and own.start < span.stop]

    def _find(self, x: Tensor) -> Binding | None:
        for source in self._overlapping(x):
            whole = self.values[source]
            if whole.is_set_to(x) and whole.dtype is x.dtype:
                return Binding(source)
            part, around = (Memory.of(y).span for y in (x, whole))
            inside = part.start in around and part[-1] in around
            if inside and whole.is_contiguous() and whole.dtype is x.dtype:
                start = int(x.storage_offset() - whole.storage_offset())
                return Binding(source, (tuple(x.shape), x.stride(), start))
        return None

    def name_as(self, module: nn.Module) -> None:
        """Takes the names that `state_dict` gives, where hooks or extra state make others.

        An entry is a weight if hooks do no more than rename it. Any other must stay as it is.
        """
        if given := hooked_state_dict(module):
            kept = untouched_by_loading(module, given)
            found = {name: self._find(given[name].detach()) for name in kept}
            self.saved_as = {name: x for name, x in found.items() if x}
            self.extras = {x: fingerprint(y) for x, y in given.items() if x not in self.saved_as}

    def add_casts(self, narrow: nn.Module) -> None:
        """`narrow` is the model with some of its tensors in another type."""
        for name, x in named_tensors(narrow).items():
            if name in self.bindings and not self._find(x) and _memory(x):
                self._casts[_memory(x)] = saturated_weight(self.bindings[name].weight, x.dtype)
                self._kept.append(x)

    def fix(self, memory: Memory) -> None:
        """New weights must leave it as it is."""
        for source, x in self.values.items():
            if _memory(x) and memory.overlaps(Memory.of(x)):
                fixed_value(source, f"to stay as it is, for the sake of '{memory.name}'")
        for x in self._kept:
            if memory.overlaps(Memory.of(x)):
                fixed_value(self._casts[_memory(x)], f"to stay, for the sake of '{memory.name}'")

    def identity_of(self, x: object) -> object:
        """What a tensor is to the model, whatever its values. None if it is no weight."""
        if not isinstance(x, Tensor):
            return None
        if cast := self._casts.get(_memory(x)):
            return [source.name for source in cast.sources], x.shape, x.dtype
        return (binding := self._find(x)) and binding.identity

    def place_of(self, x: Tensor) -> Binding | None:
        """As a view of a source in row-major order, if it is a part of one or of its cast."""
        if cast := self._casts.get(_memory(x)):
            (source,), start = cast.sources, 0
            if cast.shape != source.shape:
                return None
        elif found := self._overlapping(x):
            source, start = found[0], int(self.values[found[0]].storage_offset())
        else:
            return None
        view = tuple(x.shape), x.stride(), int(x.storage_offset() - start)
        return Binding(source, view) if self.values[source].is_contiguous() else None

    def weight_of(self, x: Tensor, name: str) -> Weight | None:
        """None for a tensor that new weights would leave alone in eager too."""
        if cast := self._casts.get(_memory(x)):
            return cast
        if binding := self._find(x):
            return binding.weight
        related = self._overlapping(x)
        if not _memory(x) and name in self.bindings:
            related.append(self.bindings[name].source)
        for source in related:
            fixed_value(source, f"to stay as it is, for the sake of '{name}'")
        return None
