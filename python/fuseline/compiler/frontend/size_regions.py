"""The sizes at which the model does what it did in one trace."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from fuseline.compiler.frontend.size_domain import Domain, Mask, Point, solved, symbols_in
from fuseline.compiler.frontend.size_one import (
    affine,
    example_values,
    holds_at,
    symbol_of,
    turning_points,
)
from fuseline.compiler.frontend.sizes import Sizes, as_python, is_not_one, name_of_symbol
from fuseline.compiler.frontend.torch_patches import TORCH
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ops.registry import UnsupportedError
from fuseline.errors import FuselineError


@dataclass(frozen=True)
class Condition:
    holds: Index  # positive where it does
    text: str
    opposite: str
    source: str = ""  # the line that asked


Region = list[Condition]  # where all hold


def inside(region: Iterable[Condition]) -> Index:
    """1 for the sizes in it, and 0 for the others."""
    least: Index = 1
    for condition in region:
        least = ix.minimum(least, condition.holds)
    return ix.maximum(least, 0)


def points_in(domain: Domain, region: Iterable[Condition]) -> Mask:
    return domain.where(x.holds for x in region)


def equal(name: str, size: Index, other: Index, other_name: str) -> Condition:
    holds = 1 - ix.maximum(size - other, other - size)
    return Condition(holds, f"{name} == {other_name}", f"{name} != {other_name}")


def at_least(name: str, size: Index, least: int) -> Condition:
    return Condition(size - least + 1, f"{name} >= {least}", f"{name} < {least}")


def may_ask_for_zero(asked: Sequence[torch.SymBool]) -> bool:
    """SymPy takes a size to be positive, so that `size == 0` has become a constant."""
    return any(not (x.node.expr.free_symbols and _is_plain(x.node.expr)) for x in asked)


def _is_plain(condition: Any) -> bool:
    return bool(condition.is_Relational) and all(x.is_integer for x in condition.args)


class TracedSizes:
    """The shapes of one trace's arguments, and what the model asked about them."""

    def __init__(
        self, domain: Domain, shapes: Sequence[Sequence[Any]], asked: Sequence[torch.SymBool]
    ) -> None:
        self._domain, self._shapes, self._asked = domain, shapes, asked
        self._sizes = Sizes(None, two_is_meant=False, refused=None)
        self._values: dict[Any, Index] = {}
        self._names: dict[Any, str] = {}
        self._environment: Any = None
        for (n, axis), value in solved(shapes, domain.sizes).items():
            size = shapes[n][axis]
            self._sizes.fix(size, value)
            self._values[symbol_of(size)] = value
            self._names[symbol_of(size)] = name_of_symbol(domain.names[n, axis], size)
            self._environment = size.node.shape_env

    def values_at(self, point: Point) -> dict[Any, int]:
        """Those of its own symbols."""
        return {symbol: int(ix.evaluate(x, point)) for symbol, x in self._values.items()}

    def with_names(self, text: str) -> str:
        """Those of the axes, in place of export's symbols."""
        names = {str(symbol): name for symbol, name in self._names.items()}
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)

    def from_size(self, least: int) -> Region:
        return [at_least(self._names[symbol], x, least) for symbol, x in self._values.items()]

    def path(self) -> Region:
        """What the model's way through its code turned on, if no symbol is below 2."""
        guards = (self._condition(x, line) for x, line, _ in self._guards() if not is_not_one(x))
        return self.needed([*self._axes(), *guards, *self._answers()])

    def failing(self) -> Region:
        """Where a trace that failed would fail again. The sizes at fault may broadcast at 1."""
        at_fault = [expr.free_symbols for expr, _, _ in self._guards()][-1:]
        least = 1 if may_ask_for_zero(self._asked) else 0
        bounds = (
            at_least(self._names[symbol], x, 2 if symbol in set().union(*at_fault) else least)
            for symbol, x in self._values.items()
        )
        return self.needed([*self.path(), *bounds])

    def served_by(self, program: ExportedProgram, *, saw_model: bool) -> Region:
        """Where the program holds, but for sizes of 0. `saw_model` is whether we traced it."""
        found = self.path()
        within = points_in(self._domain, [*found, *self.from_size(2)])
        for expr, line, is_torchs in self._guards():
            if is_not_one(expr) and not expr.lhs.is_Symbol:
                condition = self._condition(expr, line)
                points = np.flatnonzero(within & ~points_in(self._domain, [condition]))
                if not len(points):
                    continue
                values = self.values_at(self._domain.point(points[-1]))
                if not ((saw_model or is_torchs) and holds_at(program, values)):
                    found.append(condition)
        for ones in turning_points(program, self._asked):
            symbols = sorted({symbol_of(self._shapes[n][axis]) for n, axis in ones}, key=str)
            if all(x in self._values for x in symbols):
                above = ix.total(self._values[x] - 1 for x in symbols)
                names = [self._names[x] for x in symbols]
                text = " or ".join(f"{x} > 1" for x in names)
                found.append(Condition(above, text, " and ".join(f"{x} == 1" for x in names)))
        return self.needed(found)

    def needed(self, region: Region) -> Region:
        distinct = {x.holds: x for x in reversed(region)}
        return [x for x in reversed(distinct.values()) if not self._domain.always(x.holds)]

    def _axes(self) -> Iterator[Condition]:
        """The trace may have fixed a size, or tied it to another."""
        for (n, axis), size in self._domain.sizes.items():
            own = self._shapes[n][axis]
            text = str(own) if isinstance(own, int) else as_python(own.node.expr, self._names)
            name = self._domain.names[n, axis]
            if (form := affine(own)) and self._names[form[0]] == name_of_symbol(name, own):
                _, scale, offset = form
                left = f"({name} - {offset}) % {scale}" if offset else f"{name} % {scale}"
                yield equal(left, (size - offset) % scale, 0, "0")
            else:
                yield equal(name, size, self._sizes.index(own), text)

    def _guards(self) -> Iterator[tuple[Any, str, bool]]:
        """Each with the user's line, and whether PyTorch's own code asked."""
        for guard in self._environment.guards if self._environment else ():
            expr = self._environment.replace(guard.expr)
            if expr.free_symbols and expr.free_symbols <= self._values.keys():
                file = getattr(guard.sloc.framework_loc, "filename", TORCH)
                yield expr, guard.sloc.maybe_user_loc or "", file.startswith(TORCH)

    def _answers(self) -> Iterator[Condition]:
        """Export answers some questions with no guard, since it takes each size to be above 1."""
        example = example_values(size for shape in self._shapes for size in shape)
        for expr in dict.fromkeys(x.node.expr for x in self._asked):
            if expr.free_symbols and expr.free_symbols <= self._values.keys() & example.keys():
                with suppress(FuselineError):  # then it has a guard, or `turning_points` sees it
                    yield self._condition(expr if expr.subs(example) else ~expr, "")

    def _condition(self, expr: Any, source: str) -> Condition:
        try:
            holds = self._sizes.of_expression(expr)
        except UnsupportedError as error:
            place = f" at {source}" if source else ""
            raise FuselineError(f"cannot check what export assumed{place}: {error}.") from None
        return Condition(holds, as_python(expr, self._names), as_python(~expr, self._names), source)


def in_short(domain: Domain, region: Region, among: Mask) -> Region:
    """Without the conditions that say no more about those points than the others do."""
    kept, points = list(region), points_in(domain, region) & among
    for condition in region:
        others = [x for x in kept if x is not condition]
        if others and np.array_equal(points_in(domain, others) & among, points):
            kept = others
    return kept


def is_left_to_export(domain: Domain, condition: Condition) -> bool:
    """Whether it is about `Dim.AUTO`s alone."""
    return domain.promised.isdisjoint(symbols_in(condition.holds))
