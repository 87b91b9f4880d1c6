"""Which nodes share a dispatch. It looks at structure, never at a model's name or size."""

from collections.abc import Callable

from fuseline.compiler.fusion.few_rows import FewRowProduct, fuse_few_rows
from fuseline.compiler.fusion.group import Group
from fuseline.compiler.fusion.inline import form_groups
from fuseline.compiler.fusion.limits import Limits
from fuseline.compiler.fusion.merge import merge_groups
from fuseline.compiler.fusion.schedule import Schedule
from fuseline.compiler.ir.build import copy
from fuseline.compiler.ir.graph import (
    ControlFlow,
    Graph,
    Input,
    Loop,
    Scatter,
    Scratch,
    Value,
)
from fuseline.compiler.ir.operand import locate


def _lies_whole(value: Value) -> bool:
    """Whether it is row-major, in memory that is not the caller's."""
    in_place = locate(value).base is value and value.order == tuple(range(value.rank))
    return in_place and not isinstance(value.op, Input)


def scatters_under(value: Value) -> list[Value]:
    """If it is a scatter: itself, and those that it writes over in turn."""
    found = []
    while isinstance(value.op, Scatter):
        found.append(value)
        value = value.inputs[0]
        value = value.inputs[0] if isinstance(value.op, Loop) and value.op.stored else value
    return found


def _need_own_memory(graph: Graph) -> set[Value]:
    """What a library or a call reads. Neither can be pointed at the next caller's tensors."""
    nodes = (x for x in graph.nodes() if x.op.is_foreign)
    return {locate(x).base for node in nodes for x in node.inputs}


def _isolate(graph: Graph) -> None:
    """Give memory of its own to all that is handed out or overwritten. Most copies fuse away."""
    own, users = _need_own_memory(graph), graph.users()
    for value in users:
        if isinstance(value.op, Scatter):
            base = value.inputs[0]
            if not (isinstance(base.op, Scatter | Scratch) and len(users[base]) == 1):
                value.inputs = (copy(base), *value.inputs[1:])
        elif isinstance(value.op, ControlFlow):
            carried, others = value.inputs[: value.op.carried], value.inputs[value.op.carried :]
            value.inputs = (
                *(x if isinstance(x.op, Scratch) else copy(x) for x in carried),
                *(x if _lies_whole(x) else copy(x) for x in others),
            )

    def can_be_callers(x: Value) -> bool:
        return isinstance(x.op, Scatter) and own.isdisjoint(scatters_under(x))

    graph.outputs = [
        x if can_be_callers(x) and users[x].count(None) == 1 else copy(x) for x in graph.outputs
    ]
    taken: set[Value] = set()
    for target, new in list(graph.updates.items()):
        if new is target:
            del graph.updates[target]
        elif (
            isinstance(new.op, Scatter)
            and new not in taken
            and (not isinstance(target.op, Input) or can_be_callers(new))
        ):
            taken.add(new)
        else:
            graph.updates[target] = copy(new)


def fuse(graph: Graph, accepts: Callable[[Group], bool], limits: Limits) -> list[Group]:
    """The dispatches in order. `accepts` says whether the target can run a template's epilogue."""
    _isolate(graph)
    results = {*graph.outputs, *graph.updates.values(), *graph.effects}
    schedule = Schedule(form_groups(graph, limits), results, limits)
    merge_groups(schedule, accepts)
    for group in schedule.in_order():
        if isinstance(group.root.op, FewRowProduct):
            fuse_few_rows(group, schedule)
    return schedule.in_order()
