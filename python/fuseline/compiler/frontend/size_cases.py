"""A method's exports: one for each way that the model takes, over the range of its sizes.

An export holds in a region of sizes. The model is exported again at a size that no region has,
until none is left. A call is checked against the regions, so a size that is missed is refused.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from fuseline.compiler.frontend.export import Exported, Failed
from fuseline.compiler.frontend.generators import DEFAULT, Source, only_source
from fuseline.compiler.frontend.size_domain import (
    Domain,
    Mask,
    Point,
    evaluate,
    restore_ranges,
    symbols_in,
    tensor_names,
)
from fuseline.compiler.frontend.size_one import (
    Axis,
    guards_of,
    hint,
    holds_at,
    size_at,
    tensor_arguments,
)
from fuseline.compiler.frontend.size_regions import (
    Condition,
    Region,
    TracedSizes,
    equal,
    in_short,
    is_left_to_export,
    may_ask_for_zero,
    points_in,
)
from fuseline.errors import FuselineError

# Exports at those sizes. The axes in the set are static, and the others stay dynamic.
Export = Callable[[Mapping[Axis, int], set[Axis]], Exported | Failed]
_MOST_WAYS = 16  # exports beside the first that have the same sizes at 0 and 1
_MOST_FAILURES = 48


@dataclass
class Case:
    region: Region
    exported: Exported | str | None  # or why there is none. None if all results are empty.


@dataclass
class ExportedMethod:
    general: Exported
    two_is_meant: bool  # whether a least size of 2 is the user's own, and not export's default
    region: Region = field(default_factory=list)  # where `general` holds
    others: list[Case] = field(default_factory=list)
    domain: Domain | None = None

    def bounds(self) -> dict[str, tuple[int, int]]:
        """Those of each symbol, by its name, over all the exports."""
        return {x.name: (x.lo, x.hi) for x in self.domain.example} if self.domain else {}

    def exports(self) -> list[Exported]:
        others = (x.exported for x in self.others)
        return [self.general, *(x for x in others if isinstance(x, Exported))]

    def source(self) -> Source:
        """Of the random numbers, at all sizes."""
        return only_source(x.source for x in self.exports()) or DEFAULT

    def general_serves(self, tensors: list[Any]) -> bool:
        if self.domain is None:
            return True
        point = self.domain.point_of({(n, d): tensors[n].shape[d] for n, d in self.domain.sizes})
        return all(evaluate(x.holds, point) > 0 for x in self.region)


class FixedSizeError(FuselineError):
    """The model has made a constant of a size that was to be dynamic."""


def shapes_of(exported: Exported) -> list[Any]:
    return [x.shape for x in tensor_arguments(exported.program)]


def export_cases(
    first: Exported, dims: Mapping[Axis, Any], export_at: Export, *, two_is_meant: bool
) -> ExportedMethod:
    general = _most_general(first, dims, export_at)
    restore_ranges(general.program, dims)
    method = ExportedMethod(general, two_is_meant)
    if any(isinstance(size, torch.SymInt) for shape in shapes_of(general) for size in shape):
        method.domain = Domain(general.program, dims, two_is_meant=two_is_meant)
        _Search(method, method.domain, export_at, saw_model=bool(dims)).run()
    return method


def _root(dim: Any) -> Any:
    return getattr(dim, "root", dim)


def _most_general(first: Exported, dims: Mapping[Axis, Any], export_at: Export) -> Exported:
    """The example may be on a side of a branch that fixes a size, or ties it to another."""
    named = {axis: dim for axis, dim in dims.items() if isinstance(dim, torch.export.Dim)}
    roots = {_root(dim).__name__: _root(dim) for dim in named.values()}

    def freedom(exported: Exported) -> int:
        sizes = (shapes_of(exported)[n][axis] for n, axis in named)
        symbolic = (size.node.expr for size in sizes if isinstance(size, torch.SymInt))
        return len({symbol for size in symbolic for symbol in size.free_symbols})

    best, example = first, {(n, d): hint(shapes_of(first)[n][d]) for n, d in named}
    for turn in (1, 2):
        if freedom(best) < len(roots):
            sizes = {}
            for axis, dim in named.items():
                root, size_for = _root(dim), getattr(dim, "fn", int)
                value = (example[axis] - size_for(0)) // (size_for(1) - size_for(0))
                least, step = max(root.min, 2), turn * (1 + [*roots].index(root.__name__))
                count = (root.max if isinstance(root.max, int) else value + step) - least + 1
                sizes[axis] = size_for(least + (value + step - least) % max(count, 1))
            other = export_at(sizes, set())
            if isinstance(other, Exported) and freedom(other) > freedom(best):
                best = other
    for (n, d), dim in named.items():
        if dim.max != 1 and size_at(shapes_of(best)[n][d], {}) is not None:
            raise _fixed(best, (n, d), dim)
    return best


def _fixed(exported: Exported, axis: Axis, dim: Any) -> FixedSizeError:
    size = hint(shapes_of(exported)[axis[0]][axis[1]])
    lines = (x.sloc.maybe_user_loc for x in reversed(exported.guards) if _fixes(x.expr, size))
    place = next((f" at {line}" for line in lines if line), "")
    name = tensor_names(exported.program)[axis[0]]
    return FixedSizeError(
        f"axis {axis[1]} of input '{name}' cannot be the Dim '{dim.__name__}': the model fixes "
        f"it at {size}{place}. A weight's shape does that, and so do int(), range(), math.log(), "
        "a Python loop and a few operators, such as logspace.\nLeave the axis out of "
        "dynamic_shapes, or compute with the size itself, as in n ** 0.5 or torch.arange(n)."
    )


def _fixes(guard: Any, size: int) -> bool:
    return getattr(guard, "rel_op", None) == "==" and size in guard.args


class _Search:
    def __init__(
        self, method: ExportedMethod, domain: Domain, export_at: Export, *, saw_model: bool
    ) -> None:
        self._method, self._domain, self._export_at = method, domain, export_at
        self._saw_model = saw_model
        self._general = self._traced(method.general)
        self._path = self._served(method.general, self._general)
        method.region = self._general.needed([*self._path, *self._general.from_size(1)])

    def run(self) -> None:
        domain, others = self._domain, self._method.others
        left, ways = self._wanted() & ~points_in(domain, self._method.region), list[Any]()
        while left.any() and sum(isinstance(x.exported, str) for x in others) < _MOST_FAILURES:
            position = self._next(left)
            point = domain.point(position)
            case = self._empty_case(point, position) or self._case(point)
            if isinstance(case.exported, Exported):
                ways.append([min(value, 2) for value in point.values()])
                if ways.count(ways[-1]) > _MOST_WAYS:
                    raise self._too_many_ways(position)
            others.append(case)
            left &= ~points_in(domain, case.region)
            left[position] = False

    def _traced(self, exported: Exported) -> TracedSizes:
        return TracedSizes(self._domain, shapes_of(exported), exported.conditions)

    def _served(self, exported: Exported, traced: TracedSizes) -> Region:
        region = traced.served_by(exported.program, saw_model=self._saw_model)
        exported.guards_in_region = len(guards_of(shapes_of(exported)))
        return region

    def _wanted(self) -> Mask:
        """A `Dim.AUTO` stays on the example's side of a branch, except at 1."""
        domain, wanted = self._domain, self._domain.where([])
        for condition in self._path:
            if is_left_to_export(domain, condition):
                above_one = domain.where(x - 1 for x in symbols_in(condition.holds))
                wanted &= points_in(domain, [condition]) | ~above_one
        return wanted

    def _next(self, left: Mask) -> int:
        """One of those with the fewest sizes of 0, and then of 1: its export serves the most."""
        values = self._domain.sample.values()
        cost = sum((x == 0) * len(values) + (x <= 1) for x in values)
        best = np.flatnonzero(left & (cost == np.min(cost, where=left, initial=1 << 30)))
        return int(best[len(best) // 2])

    def _zeros(self, point: Point) -> Region:
        axes = {symbols_in(size)[0]: axis for axis, size in reversed(self._domain.sizes.items())}
        sizes, names = self._domain.sizes_at(point), self._domain.names
        return [
            equal(names[axis], self._domain.sizes[axis], sizes[axis], str(sizes[axis]))
            for symbol, axis in axes.items()
            if point[symbol] == 0
        ]

    def _empty_case(self, point: Point, position: int) -> Case | None:
        """If the general export holds at a size of 0 and leaves nothing to compute."""
        general, domain = self._method.general, self._domain
        if may_ask_for_zero(general.conditions) or not (zeros := self._zeros(point)):
            return None
        positive = (x for x in self._general.from_size(1) if evaluate(x.holds, point) > 0)
        region = [*zeros, *positive, *self._path]
        values = self._general.values_at(point)
        at_zero = {symbol: 0 for symbol, value in values.items() if value == 0}

        def is_empty(node: Any) -> bool:
            x = node.meta.get("val") if isinstance(node, torch.fx.Node) else None
            return x is None or any(size_at(n, at_zero) == 0 for n in getattr(x, "shape", ()))

        results = tree_leaves(general.program.graph.output_node().args)
        if not (points_in(domain, region)[position] and all(map(is_empty, results))):
            return None
        return Case(region, None) if holds_at(general.program, values) else None

    def _case(self, point: Point) -> Case:
        domain = self._domain
        sizes = domain.sizes_at(point)
        small = {x for x in sizes if all(point[y] < 2 for y in symbols_in(domain.sizes[x]))}
        found = self._export_at(sizes, small)
        try:
            if isinstance(found, Exported):
                traced = self._traced(found)
                region = traced.needed([*self._served(found, traced), *traced.from_size(1)])
                return Case(region, found)
            if found.shapes is not None:
                traced = TracedSizes(domain, found.shapes, found.conditions)
                return Case(traced.failing(), traced.with_names(found.why))
        except FuselineError as error:
            found = Failed(str(error).rstrip("."))
        return Case(self._around(point, small), found.why)

    def _around(self, point: Point, static: set[Axis]) -> Region:
        """For a failure that left no trace: the sizes that are outside in the same way."""
        domain, sizes = self._domain, self._domain.sizes_at(point)
        fixed = [equal(domain.names[x], domain.sizes[x], sizes[x], str(sizes[x])) for x in static]
        broken = (x for x in self._path if evaluate(x.holds, point) <= 0)
        opposites = [Condition(1 - x.holds, x.opposite, x.text, x.source) for x in broken]
        return sorted(fixed, key=lambda x: x.text) or opposites

    def _too_many_ways(self, position: int) -> FuselineError:
        region = in_short(self._domain, self._method.region, self._domain.where([]))
        asked = next(x for x in region if not points_in(self._domain, [x])[position])
        place = f" at {asked.source}" if asked.source else ""
        return FuselineError(
            f"the model takes more than {_MOST_WAYS} ways through its code over the range of "
            f"dynamic_shapes, and each is a graph. The example's has {asked.text}{place}.\n"
            "Narrow the Dim, or use Dim.AUTO(max=...) to compile the example's way alone."
        )
