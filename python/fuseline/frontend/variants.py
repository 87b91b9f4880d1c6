"""The graphs that take over at sizes of 1, where the first export does not hold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fuseline.errors import FuselineError
from fuseline.frontend.export import Exported
from fuseline.frontend.reading import Reading
from fuseline.frontend.size_one import Axis
from fuseline.ir import index as ix
from fuseline.ir.graph import Constant, Graph, Input, State, Value
from fuseline.ir.index import Index, Symbol

# Exports with static sizes on some axes. Returns the program and its own turning points.
Export = Callable[[Mapping[Axis, int]], tuple[Exported, list[set[Axis]]]]


@dataclass
class Variant:
    guard: Index  # 1 for the sizes that it serves, and 0 for the others
    graph: Graph


def _same_op(a: Any, b: Any) -> bool:
    if isinstance(a, Constant) and isinstance(b, Constant):
        return torch.equal(a.data, b.data)
    return a.name == b.name if isinstance(a, Input | State) and type(a) is type(b) else bool(a == b)


def _same_graph(a: Graph, b: Graph) -> bool:
    ours, theirs = a.nodes(), b.nodes()
    twin = dict(zip(ours, theirs, strict=False))

    def same(x: Value, y: Value) -> bool:
        alike = (x.shape, x.dtype, tuple(twin[z] for z in x.inputs)) == (y.shape, y.dtype, y.inputs)
        return alike and _same_op(x.op, y.op)

    matched = len(ours) == len(theirs) and all(map(same, ours, theirs))
    return matched and [twin[x] for x in a.roots] == b.roots and a.requires == b.requires


def _interface(reading: Reading) -> Any:
    """What the variants of one method must agree on. The sizes of results are not among it."""
    results = [
        (x.rank, x.dtype, x.is_held and x.op) if isinstance(x, Value) else x
        for x in reading.returned
    ]
    exported = reading.exported
    effects = reading.mutated, exported.write_backs
    return reading.program.call_spec.out_spec, results, effects


def find_variants(
    graph: Graph, reading: Reading, turns: list[set[Axis]], export_at: Export
) -> list[Variant]:
    """Ends with `graph`. Where another export cannot serve, the sizes are refused at the call."""
    sizes = {(n, d): size for n, x in enumerate(graph.inputs) for d, size in enumerate(x.shape)}
    symbols = {axis: x for axis in sizes for x in ix.walk(sizes[axis]) if isinstance(x, Symbol)}
    found: dict[frozenset[Symbol], Graph | str | None] = {}
    pending = list(turns)
    while pending:
        axes = pending.pop()
        ones = frozenset(symbols[axis] for axis in axes)
        if ones in found or any(symbol.lo > 1 for symbol in ones):
            continue
        fixed: dict[Axis, Index] = {axis: 1 if x in ones else x for axis, x in symbols.items()}
        try:
            exported, more = export_at(
                {x: ix.evaluate(sizes[x], dict.fromkeys(ones, 1)) for x in axes}
            )
            pending += [axes | others for others in more]
            other = Reading(exported)
            special = other.graph(fixed)
            pairs = (
                (size, special.inputs[n].shape[d])
                for (n, d), size in sizes.items()
                if (n, d) not in axes
            )
            special.requires += [
                (1 - ix.maximum(a - b, b - a), f"the size {b}") for a, b in pairs if a != b
            ]
            own, general = other.exported, reading.exported
            ordered = own.orders.fixed.keys() - general.orders.fixed.keys()
            fussier = ordered or own.strided - general.strided
            if fussier or _interface(other) != _interface(reading):
                raise FuselineError("it then returns or changes other things")
            found[ones] = None if _serves(reading, fixed, special) else special
        except FuselineError as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            found[ones] = f"a size above 1, as the model is not the same for 1 ({cause})"
    return _guarded(graph, found)


def _serves(reading: Reading, fixed: Mapping[Axis, Index], special: Graph) -> bool:
    """Whether the general graph comes to the same at those sizes."""
    try:
        return _same_graph(Reading(reading.exported).graph(fixed), special)
    except Exception:  # with a size that its shapes contradict, anything can go wrong
        return False


def _guarded(
    general: Graph, found: Mapping[frozenset[Symbol], Graph | str | None]
) -> list[Variant]:
    """Each call goes to the first export that fits, and those with the most ones come first."""
    variants, taken = [], ix.total([])
    left: Index = 1
    for ones in sorted(found, key=len, reverse=True):
        above = ix.total(symbol - 1 for symbol in sorted(ones, key=repr))
        guard = ix.minimum(left, 1 - ix.minimum(above, 1))
        left, special = left - guard, found[ones]
        if isinstance(special, str):
            general.requires.append((1 - guard, special))
        elif special is not None:
            variants.append(Variant(guard, special))
            taken += guard
    return [*variants, Variant(1 - taken, general)]
