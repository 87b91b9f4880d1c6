"""A method's exports as graphs, each under a guard that says which sizes it serves."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fuseline.compiler.frontend.export import Exported
from fuseline.compiler.frontend.program_importer import ProgramImporter
from fuseline.compiler.frontend.size_cases import Case, ExportedMethod, shapes_of
from fuseline.compiler.frontend.size_domain import Domain, Mask, solved, symbols_in
from fuseline.compiler.frontend.size_one import Axis
from fuseline.compiler.frontend.size_regions import Region, in_short, inside, points_in
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Constant, Graph, HostCall, Input, State, Value
from fuseline.compiler.ir.index import Index, Symbol, Symbolic
from fuseline.compiler.ir.module import Specialization
from fuseline.compiler.ops.constants import filled
from fuseline.compiler.ops.registry import Result
from fuseline.errors import FuselineError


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


def _is_size(x: Any) -> bool:
    return type(x) is int or isinstance(x, Symbolic)


def _interface(importer: ProgramImporter) -> Any:
    """What the specializations of one method must agree on. Results may differ in size."""
    results = [
        (x.rank, x.dtype, x.is_held and x.op) if isinstance(x, Value) else _is_size(x) or (x,)
        for x in importer.returned
    ]
    exported = importer.exported
    written = {name for is_argument, name in importer.mutated if is_argument}
    effects = written, exported.write_backs, exported.kept
    return importer.program.call_spec.out_spec, results, effects, importer.conversions


@dataclass
class _Part:
    """One graph, and all the sizes that it serves."""

    importer: ProgramImporter
    graph: Graph
    regions: list[Region]


def find_specializations(importer: ProgramImporter, method: ExportedMethod) -> list[Specialization]:
    """Ends with the general graph. The sizes that no export serves are refused at the call."""
    general, domain = _Part(importer, importer.graph(), [method.region]), method.domain
    if domain is None:
        return [Specialization(1, general.graph)]
    sizes = {(n, d): general.graph.inputs[n].shape[d] for n, d in domain.sizes}
    parts, empty, refused = [general], list[Region](), list[Case]()
    returned = [(method.region, importer.returned)]
    for case in method.others:
        if case.exported is None:
            empty.append(case.region)
            continue
        try:
            if isinstance(case.exported, str):
                raise FuselineError(case.exported)
            part = _imported(case.exported, general, sizes)
        except FuselineError as error:
            refused.append(Case(case.region, str(error).partition("\n")[0].rstrip(".")))
            continue
        returned.append((case.region, part.importer.returned))
        alike = (x for x in parts[1:] if _same_graph(x.graph, part.graph))
        part = general if _serves(general, part, sizes) else next(alike, part)
        parts += [] if part.regions else [part]
        part.regions.append(case.region)
    for part in parts:
        _narrow(part, general, domain, sizes)
    importer.returned = _with_sizes(importer.returned, returned)
    served = [*(x for part in parts for x in part.regions), *empty][1:]
    general.graph.requires += _refusals(method, domain, served, refused)
    return _guarded(parts, empty)


def _imported(exported: Exported, general: _Part, sizes: Mapping[Axis, Index]) -> _Part:
    first = general.importer
    importer = ProgramImporter(exported, replace(first.options, refused=None), two_is_meant=False)
    is_empty = any(
        isinstance(n, int) and n == 0 for n in (shapes_of(exported)[i][d] for i, d in sizes)
    )
    try:
        graph = importer.graph(solved(shapes_of(exported), sizes))
    except (ArithmeticError, AssertionError, LookupError, ValueError) as error:
        if not is_empty:
            raise
        raise FuselineError("one of its operators has no kernel for an empty tensor") from error
    _count_like(first, importer, graph)
    ordered = exported.orders.fixed.keys() - first.exported.orders.fixed.keys()
    fussier = ordered or exported.strided - first.exported.strided
    if fussier or _interface(importer) != _interface(first):
        raise FuselineError("the model returns or changes other things")
    if any(ix.upper(graph.inputs[n].shape[d]) > ix.upper(x) for (n, d), x in sizes.items()):
        raise FuselineError("the model ties a size to others, whose bounds exceed its own")
    return _Part(importer, _without_empties(graph, general.graph) if is_empty else graph, [])


def _count_like(general: ProgramImporter, importer: ProgramImporter, graph: Graph) -> None:
    """A size that depends on the data in general may be known here, as that of no boxes is."""
    wanted, own = (x.conversions.get("counted", []) for x in (general, importer))
    sizes = {(x["output"], x["axis"]): graph.outputs[x["size"]] for x in own}
    results = graph.outputs[: len(graph.outputs) - len(own)]
    axes = [(x["output"], x["axis"]) for x in wanted]
    fits = all(n < len(results) and d < results[n].rank for n, d in axes)
    if axes and fits and sizes.keys() <= set(axes):
        count = Result((), DType.INT64)
        counts = (sizes.get((n, d)) or filled(count, results[n].shape[d]) for n, d in axes)
        graph.outputs, importer.conversions["counted"] = [*results, *counts], wanted


def _narrow(part: _Part, general: _Part, domain: Domain, sizes: Mapping[Axis, Index]) -> None:
    """Memory is planned for a symbol's bound, and a way for short inputs may be quadratic."""
    used = {x for n, d in sizes for x in symbols_in(part.graph.inputs[n].shape[d])}
    bounds: dict[Symbol, Index] = {}
    for x in (x for size in sizes.values() for x in symbols_in(size)):
        most = max(domain.greatest(x.name, [y.holds for y in region]) for region in part.regions)
        bounds[x] = Symbol(x.name, x.lo, max(most, x.lo)) if x in used and 2 * most < x.hi else x
    if any(x is not narrow for x, narrow in bounds.items()):
        narrowed = {axis: ix.evaluate(size, bounds) for axis, size in sizes.items()}
        exported = part.importer.exported
        if part is general:
            part.graph = part.importer.graph(solved(shapes_of(exported), narrowed))
        else:
            part.graph = _imported(exported, general, narrowed).graph


def _with_sizes(general: list[Any], returned: list[tuple[Region, list[Any]]]) -> list[Any]:
    """An int among the results is that of the first export that holds."""
    (region, first), *others = returned
    found = [own if _is_size(own) else x for x, own in zip(general, first, strict=True)]
    earlier = inside(region)
    for region, results in others:
        guard = ix.minimum(inside(region), 1 - earlier)
        earlier = ix.maximum(earlier, inside(region))
        for n in (n for n, x in enumerate(results) if _is_size(x)):
            found[n] += guard * (results[n] - first[n])
    return found


def _without_empties(special: Graph, general: Graph) -> Graph:
    """Nothing has to be computed on the way to a tensor that has no elements."""

    def emptied(x: Value) -> Value | None:
        is_empty = x.inputs and not x.is_held and 0 in x.shape
        return filled(Result(x.shape, x.dtype), 0) if is_empty else None

    def falls_back(graph: Graph) -> set[str]:
        return {x.origin.operator for x in graph.nodes() if isinstance(x.op, HostCall)}

    if not any(isinstance(x.op, HostCall) for x in special.nodes()):
        special.transform(emptied)
    if more := falls_back(special) - falls_back(general):
        raise FuselineError(f"{min(more)} has no kernel")
    return special


def _serves(general: _Part, other: _Part, sizes: Mapping[Axis, Index]) -> bool:
    """Whether the general graph comes to the same at the other's sizes."""
    exported, options = general.importer.exported, other.importer.options
    own = {(n, d): other.graph.inputs[n].shape[d] for n, d in sizes}
    static = {axis: size for axis, size in own.items() if isinstance(size, int)}
    fixed = solved(shapes_of(exported), {**sizes, **static})
    if 0 in fixed.values():  # which no kernel of the general graph is made for
        return False
    try:
        graph = ProgramImporter(exported, options, two_is_meant=False).graph(fixed)
    except Exception:  # with a size that its shapes contradict, anything can go wrong
        return False
    return _same_graph(graph, other.graph)


def _union(regions: list[Region]) -> Index:
    found: Index = 0
    for region in regions:
        found = ix.maximum(found, inside(region))
    return found


def _guarded(parts: list[_Part], empty: list[Region]) -> list[Specialization]:
    """A call goes to the first that fits. The general one also gets those that are refused."""
    general, *others = parts
    specializations, earlier = [], _union([*general.regions, *empty])
    for part in others:
        guard = ix.minimum(_union(part.regions), 1 - earlier)
        earlier = ix.maximum(earlier, _union(part.regions))
        specializations.append(Specialization(guard, part.graph))
    taken = _union([*(x for part in others for x in part.regions), *empty])
    guard = ix.maximum(_union(general.regions), 1 - taken)
    return [*specializations, Specialization(guard, general.graph)]


def _least_size(domain: Domain, accepted: Mask, refused: Mask) -> str | None:
    """The plainest form of a condition, if the refused sizes are simply too small."""
    for axis, size in domain.sizes.items() if accepted.any() and refused.any() else ():
        sizes = ix.evaluate(size, domain.sample)
        least = sizes[accepted].min()
        if sizes[refused].max() < least and least - 1 in sizes:
            return f"{domain.names[axis]} >= {least}"
    return None


def _refusals(
    method: ExportedMethod, domain: Domain, served: list[Region], refused: list[Case]
) -> Iterator[tuple[Index, str]]:
    others, everywhere = _union(served), domain.where([])
    accepted = np.any([points_in(domain, x) for x in (method.region, *served)], axis=0)
    for case in refused:
        shown = in_short(domain, case.region, everywhere)
        needed = " or ".join(x.opposite for x in shown)
        needed = _least_size(domain, accepted, points_in(domain, case.region)) or needed
        holds = ix.maximum(ix.maximum(others, inside(method.region)), 1 - inside(case.region))
        yield holds, f"{needed} (otherwise {case.exported})"
    for condition in method.region:
        text = f"{condition.text}, for which it was exported"
        if domain.promised.isdisjoint(symbols_in(condition.holds)):
            text += " (compiling the module with a named Dim takes each side of a branch)"
        yield ix.maximum(others, condition.holds), text
