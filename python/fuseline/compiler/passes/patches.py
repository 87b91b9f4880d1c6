"""A write to part of a tensor is a scatter where that spares the rest, and otherwise a loop."""

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.build import attach, loop, put_of, scatter
from fuseline.compiler.ir.graph import Graph, Patch, Scatter, Value

_LEAST_SPARED = 1 << 12  # elements; fewer are not worth a dispatch
_LONGEST_FUSED = 4  # writes to one tensor, all of which each element of a loop has to try


def settle_patches(graph: Graph) -> None:
    """A loop fuses with its neighbours, which suits a tensor that has to be made anyway."""
    writes = [x for x in graph.nodes() if isinstance(x.op, Scatter)]
    first: dict[Value, Value] = {}
    count: dict[Value, int] = {}
    for x in writes:
        first[x] = first.get(x.inputs[0], x.inputs[0])
        count[first[x]] = count.get(first[x], 0) + 1
    in_place = {first[new] for old, new in graph.updates.items() if first.get(new) is old}

    def settled(x: Value) -> Value | None:
        if not isinstance(op := x.op, Patch):
            return None
        size, part = ix.upper(x.size), ix.upper(ix.product(op.domain))
        spares = size >= 2 * part and size - part >= _LEAST_SPARED
        if spares and (first[x] in in_place or count[first[x]] > _LONGEST_FUSED):
            return scatter(x.inputs[0], op.domain, put_of(x))
        return loop(x.shape, x.dtype, lambda *_: attach([op.body], x.inputs)[0])

    if any(isinstance(x.op, Patch) for x in writes):
        graph.transform(settled)
