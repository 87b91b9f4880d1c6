"""The invariants of a graph."""

from collections.abc import Iterator
from functools import lru_cache

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.graph import Constant, Graph, Input, Loop, Parameter, Value
from fuseline.errors import FuselineError


@lru_cache(maxsize=1 << 12)
def _loads(body: sc.Scalar) -> list[sc.Scalar]:
    """A body names its inputs by position, so layers share it."""
    return sc.loads([body])


def _faults(value: Value, graph: Graph) -> Iterator[str]:
    op = value.op
    if sorted(value.order) != list(range(value.rank)):
        yield f"its order {value.order} is not a permutation of its axes"
    if isinstance(op, Input | Parameter) and value not in graph.inputs:
        yield "it is not among the graph's inputs"
    if isinstance(op, Constant) and op.weight.shape != value.shape:
        yield f"its data has shape {list(op.weight.shape)}"
    if isinstance(op, Loop):
        if op.body.dtype is not value.dtype.compute:
            yield f"its body is {op.body.dtype}"
        if unbound := op.body.vars - set(ix.only_vars(value.axes)):
            yield f"its body uses {sorted(map(str, unbound))}, which are not its axes"
        for load in _loads(op.body):
            operand = value.inputs[load.attr]
            if len(load.indices) != operand.rank or load.dtype is not operand.dtype.compute:
                yield f"{load} reads {load.dtype} from {operand}"


def verify(graph: Graph, after: str) -> None:
    """Raise if the stage named `after` has left the graph inconsistent."""
    faults = [f"{v} from {v.origin}: {fault}" for v in graph.nodes() for fault in _faults(v, graph)]
    faults += [
        f"{target} is updated with {new}"
        for target, new in graph.updates.items()
        if (target.shape, target.dtype) != (new.shape, new.dtype)
    ]
    if faults:
        raise FuselineError(f"'{after}' left an invalid graph. " + "\n".join(faults[:5]))
