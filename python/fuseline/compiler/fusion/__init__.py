"""Which nodes share a dispatch. It looks at structure, never at a model's name or size."""

from collections.abc import Callable

from fuseline.compiler.fusion.group import Group
from fuseline.compiler.fusion.inline import form_groups
from fuseline.compiler.fusion.limits import Limits
from fuseline.compiler.fusion.merge import merge_groups
from fuseline.compiler.fusion.one_row import OneRow, fuse_one_row
from fuseline.compiler.fusion.schedule import Schedule
from fuseline.compiler.ir.build import copy
from fuseline.compiler.ir.graph import (
    ControlFlow,
    Graph,
    Input,
    Parameter,
    Scatter,
    Scratch,
    State,
    Value,
)
from fuseline.compiler.ir.operand import locate


def _lies_whole(value: Value) -> bool:
    """Whether it is row-major, in memory that is not the caller's."""
    in_place = locate(value).base is value and value.order == tuple(range(value.rank))
    return in_place and not isinstance(value.op, Input)


def _isolate(graph: Graph) -> None:
    """Give memory of its own to all that is handed out or overwritten. Most copies fuse away."""
    for value in graph.nodes():
        if isinstance(value.op, Scatter):
            value.inputs = (copy(value.inputs[0]), *value.inputs[1:])
        elif isinstance(value.op, ControlFlow):
            carried, others = value.inputs[: value.op.carried], value.inputs[value.op.carried :]
            value.inputs = (
                *(x if isinstance(x.op, Scratch) else copy(x) for x in carried),
                *(x if _lies_whole(x) else copy(x) for x in others),
            )
    graph.outputs = [copy(value) for value in graph.outputs]
    taken: set[Value] = set()
    for target, new in list(graph.updates.items()):
        if new is target:
            del graph.updates[target]
        elif (
            isinstance(target.op, State | Parameter)
            and isinstance(new.op, Scatter)
            and new not in taken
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
        if isinstance(group.root.op, OneRow):
            fuse_one_row(group, schedule)
    return schedule.in_order()
