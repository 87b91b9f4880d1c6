"""The steps that are no dispatch."""

from collections.abc import Callable, Mapping

from fuseline.compiler.fusion.group import Group
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.graph import ControlFlow, Graph, HostCall, If, Repeat, Value
from fuseline.compiler.memory.storage import Buffer, Ref, Storage
from fuseline.errors import FuselineError
from fuseline.format.steps import HostStep, IfStep, RepeatStep, Step, Tensor, WhileStep

Lower = Callable[[Graph, Mapping[Value, Buffer]], list[Step]]  # a body, on given buffers


def host_step(group: Group, storage: Storage, results: Mapping[int, Value]) -> HostStep:
    """`results` are the values that later steps use, by position."""
    op = group.root.op
    assert isinstance(op, HostCall)

    def tensor(value: Value, access: str) -> Tensor:
        return Tensor(Ref(access, storage[value]), value.dtype.value, value.shape)

    planned = ((n, x) for n, x in enumerate(op.results) if not isinstance(x, int))
    return HostStep(
        **op.call,
        inputs=[tensor(x.base, "r") for x in group.operands if not x.base.is_held],
        outputs=[tensor(results.get(n) or Value(op, (), *x), "w") for n, x in planned],
        held=[(n, slot) for n, slot in enumerate(op.results) if isinstance(slot, int)],
    )


def control_step(group: Group, storage: Storage, lower: Lower) -> Step:
    op, buffers = group.root.op, [storage[x.base] for x in group.operands]
    assert isinstance(op, ControlFlow)
    bodies = [lower(x, dict(zip(x.inputs, buffers, strict=True))) for x in op.bodies]
    if hosted := [x for body in bodies for x in body if isinstance(x, HostStep)]:
        raise FuselineError(
            f"cannot compile {group.origin}: Python would have to run {hosted[0].label} inside it."
        )
    if isinstance(op, If):
        return IfStep(condition=Ref("r", buffers[-1]), then=bodies[0], otherwise=bodies[1])
    if isinstance(op, Repeat):
        each = {name: ix.total(x.notes[name] for x in bodies[0]) for name in ("flops", "bytes")}
        notes = {name: op.count * ix.substitute(n, {op.counter: 0}) for name, n in each.items()}
        return RepeatStep(count=op.count, counter=op.counter.name, body=bodies[0], notes=notes)
    return WhileStep(test=bodies[0], condition=Ref("r", buffers[op.carried - 1]), body=bodies[1])
