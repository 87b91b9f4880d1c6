"""The graphs that take over at sizes of 1, where the first export does not hold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fuseline.compiler.frontend.export import Exported
from fuseline.compiler.frontend.program_importer import ProgramImporter
from fuseline.compiler.frontend.size_one import Axis, sizes_at_one, turning_points
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.graph import Constant, Graph, Input, State, Value
from fuseline.compiler.ir.index import Index, Symbol
from fuseline.compiler.ir.module import Specialization
from fuseline.errors import FuselineError

# Exports with static sizes on some axes.
Export = Callable[[Mapping[Axis, int]], Exported]


@dataclass
class ExportedMethod:
    general: Exported
    two_is_meant: bool  # whether a least size of 2 is the user's own, and not export's default
    # By the axes whose symbols are 1: another export, or why there is none.
    at_one: dict[frozenset[Axis], Exported | str] = field(default_factory=dict)

    def export_turning_points(self, export_at: Export) -> None:
        pending = turning_points(self.general.program, self.general.conditions)
        while pending:
            axes = frozenset(pending.pop())
            sizes = sizes_at_one(self.general.program, axes, two_is_meant=self.two_is_meant)
            if axes in self.at_one or sizes is None:
                continue
            try:
                self.at_one[axes] = other = export_at(sizes)
                pending += (
                    {*axes, *more} for more in turning_points(other.program, other.conditions)
                )
            except FuselineError as error:
                self.at_one[axes] = str(error)


def _same_op(a: Any, b: Any) -> bool:
    if isinstance(a, Constant) and isinstance(b, Constant):
        return a.weight == b.weight
    return a.name == b.name if isinstance(a, Input | State) and type(a) is type(b) else bool(a == b)


def _same_graph(a: Graph, b: Graph) -> bool:
    ours, theirs = a.nodes(), b.nodes()
    twin = dict(zip(ours, theirs, strict=False))

    def same(x: Value, y: Value) -> bool:
        alike = (x.shape, x.dtype, tuple(twin[z] for z in x.inputs)) == (y.shape, y.dtype, y.inputs)
        return alike and _same_op(x.op, y.op)

    matched = len(ours) == len(theirs) and all(map(same, ours, theirs))
    return matched and [twin[x] for x in a.roots] == b.roots and a.requires == b.requires


def _interface(importer: ProgramImporter) -> Any:
    """What the specializations of one method must agree on. Results may differ in size."""
    results = [
        (x.rank, x.dtype, x.is_held and x.op) if isinstance(x, Value) else x
        for x in importer.returned
    ]
    exported = importer.exported
    effects = importer.mutated, exported.write_backs
    return importer.program.call_spec.out_spec, results, effects


def find_specializations(
    graph: Graph, importer: ProgramImporter, at_one: Mapping[frozenset[Axis], Exported | str]
) -> list[Specialization]:
    """Ends with `graph`. Where another export cannot serve, the sizes are refused at the call."""
    sizes = {(n, d): size for n, x in enumerate(graph.inputs) for d, size in enumerate(x.shape)}
    symbols = {axis: x for axis in sizes for x in ix.walk(sizes[axis]) if isinstance(x, Symbol)}
    found: dict[frozenset[Symbol], Graph | str | None] = {}
    options = replace(importer.options, refused=None)
    for axes, exported in at_one.items():
        ones = frozenset(symbols[axis] for axis in axes)
        fixed: dict[Axis, Index] = {axis: 1 if x in ones else x for axis, x in symbols.items()}
        try:
            if isinstance(exported, str):
                raise FuselineError(exported)
            other = ProgramImporter(exported, options, two_is_meant=False)
            special = other.graph(fixed)
            pairs = (
                (size, special.inputs[n].shape[d])
                for (n, d), size in sizes.items()
                if (n, d) not in axes
            )
            special.requires += [
                (1 - ix.maximum(a - b, b - a), f"the size {b}") for a, b in pairs if a != b
            ]
            own, general = other.exported, importer.exported
            ordered = own.orders.fixed.keys() - general.orders.fixed.keys()
            fussier = ordered or own.strided - general.strided
            if fussier or _interface(other) != _interface(importer):
                raise FuselineError("it then returns or changes other things")
            found[ones] = (
                None
                if _serves(ProgramImporter(general, options, two_is_meant=False), fixed, special)
                else special
            )
        except FuselineError as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            found[ones] = f"a size above 1, as the model is not the same for 1 ({cause})"
    return _guarded(graph, found)


def _serves(importer: ProgramImporter, fixed: Mapping[Axis, Index], special: Graph) -> bool:
    """Whether the general graph comes to the same at those sizes."""
    try:
        return _same_graph(importer.graph(fixed), special)
    except Exception:  # with a size that its shapes contradict, anything can go wrong
        return False


def _guarded(
    general: Graph, found: Mapping[frozenset[Symbol], Graph | str | None]
) -> list[Specialization]:
    """Each call goes to the first export that fits, and those with the most ones come first."""
    specializations, taken = [], ix.total([])
    left: Index = 1
    for ones in sorted(found, key=len, reverse=True):
        above = ix.total(symbol - 1 for symbol in sorted(ones, key=repr))
        guard = ix.minimum(left, 1 - ix.minimum(above, 1))
        left, special = left - guard, found[ones]
        if isinstance(special, str):
            general.requires.append((1 - guard, special))
        elif special is not None:
            specializations.append(Specialization(guard, special))
            taken += guard
    return [*specializations, Specialization(1 - taken, general)]
