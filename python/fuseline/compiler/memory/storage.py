"""Which memory each stored value lives in."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fuseline.compiler.fusion.group import Group, Store
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.build import at
from fuseline.compiler.ir.graph import (
    CallResult,
    Constant,
    ControlFlow,
    Graph,
    Input,
    Scatter,
    State,
    Value,
    Workspace,
)
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar
from fuseline.format import steps


@dataclass(frozen=True)
class Buffer:
    """The memory of `value`, in one of the spaces of docs/format.md."""

    space: str
    value: Value
    index: int = 0  # of an input or output

    @property
    def nbytes(self) -> int:
        """At the largest sizes."""
        by_axes = math.prod(map(ix.upper, self.value.shape))
        return min(by_axes, ix.upper(self.value.size)) * self.value.dtype.itemsize


@dataclass(frozen=True)
class Ref(steps.Ref):
    """A step's use of a buffer, from an element on. The range flag has no buffer."""

    buffer: Buffer | None
    start: Index = 0


def buffers_of(step: steps.Step) -> Iterator[tuple[Buffer, bool]]:
    """Each that it touches, and whether it writes it."""
    for ref in step.refs():
        if isinstance(ref, Ref) and ref.buffer:
            yield ref.buffer, "w" in ref.access


def _offset(load: Scalar) -> Index:
    value: Value = load.attr
    return value.offset(load.indices)


def _copied(group: Group) -> Value | None:
    """What a group copies, if that is all it does, and element for element."""
    if not group.is_loop or len(group.stores) != 1:
        return None
    store = group.stores[0]
    if store.over or store.value.op != "load" or _offset(store.value) != _offset(store.place):
        return None
    source: Value = store.value.attr
    return (
        source if (source.size, source.dtype) == (store.target.size, store.target.dtype) else None
    )


def _can_overwrite(group: Group, old: Value, new: Value) -> bool:
    """Whether `group` may put `new` where `old` is: each point reads only what it writes."""
    if not group.is_loop or group.inner:
        return False
    (place,) = (store.place for store in group.stores if store.target is new)
    return all(_offset(x) == _offset(place) for x in group.loads() if x.attr is old)


class Storage:
    """Finds the buffers. Updates happen in place wherever nothing still needs the old value."""

    def __init__(self, graph: Graph, groups: list[Group], given: Mapping[Value, Buffer]) -> None:
        """`given` has the memory of a body's parameters."""
        self._callers = {value: Buffer("input", value, n) for n, value in enumerate(graph.inputs)}
        self._callers |= given
        self._shares: dict[Value, Value] = {}
        for value in graph.nodes():
            if isinstance(value.op, CallResult) and isinstance(value.inputs[0].op, ControlFlow):
                self._shares[value] = value.inputs[0].inputs[value.op.position]
        written = {value: time for time, group in enumerate(groups) for value in group.writes()}
        reads: dict[Value, list[int]] = defaultdict(list)
        for time, group in enumerate(groups):
            for value in group.reads():
                reads[value].append(time)
        for value in (*graph.updates.values(), *graph.outputs):
            reads[value].append(len(groups))
        scattered = {x.over: written[x.target] for group in groups for x in group.stores if x.over}
        disjoint = {x.inputs[0] for x in written if isinstance(x.op, Scatter) and x.op.disjoint}
        taken: set[Value] = set()

        def is_done_with(old: Value, copy: Value) -> bool:
            """Whether the scatter that writes over a copy of `old` could write over that itself."""
            if old in taken or copy not in scattered or _copied(groups[written[copy]]) is not old:
                return False
            end = scattered[copy] + (copy in disjoint)
            return all(n == written[copy] or n < end for n in reads[old])

        overs = {x.target: x.over for group in groups for x in group.stores if x.over}
        foreign = (x for x in groups if x.root.op.is_foreign)
        own = {value for group in foreign for value in (*group.reads(), *group.writes())}
        for value, over in overs.items():  # neither can be pointed at the caller's memory
            own |= {value} if over in own else set()
        handed = {*graph.outputs, *(y for x, y in graph.updates.items() if isinstance(x.op, Input))}
        for value, over in reversed(overs.items()):
            self._shares[value] = over
            source = _copied(groups[written[over]]) if over in written else None
            follows = source in overs and not (value in handed and source in own)
            if source and follows and is_done_with(source, over):
                self._shares[over] = source  # one scatter after another
                taken.add(source)
            handed |= {over, self._shares.get(over, over)} if value in handed else set()

        write_backs = []
        for old, new in graph.updates.items():
            first = self._owner(new)
            time, needed_until = written.get(first, -1), max(reads[old], default=-1)
            in_step = needed_until == time >= 0 and _can_overwrite(groups[time], old, first)
            if needed_until < time or in_step or is_done_with(old, first):
                self._shares[first] = old
            else:
                store = Store.whole(old, at(new, *old.axes))
                write_backs.append(Group(new, ix.only_vars(old.axes), [store], members=[new]))
        for n, value in enumerate(graph.outputs):
            self._callers[self._owner(value)] = Buffer("output", value, n)
        self.groups = [group for group in groups + write_backs if not self._is_idle(group)]

    def _owner(self, value: Value) -> Value:
        while value in self._shares:
            value = self._shares[value]
        return value

    def _is_idle(self, group: Group) -> bool:
        if group.stores and all(store.target.size == 0 for store in group.stores):
            return True
        source = _copied(group)
        return source is not None and self._owner(source) is self._owner(group.stores[0].target)

    def __getitem__(self, value: Value) -> Buffer:
        owner = self._owner(value)
        spaces: dict[type, str] = {Constant: "weight", State: "state", Workspace: "workspace"}
        return self._callers.get(owner) or Buffer(spaces.get(type(owner.op), "arena"), owner)
