"""All the sizes that a method is compiled for, and a sample of them to search in."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.export import Dim, ExportedProgram
from torch.utils._sympy.value_ranges import ValueRanges

from fuseline.compiler.frontend.size_one import Axis, affine, hint, symbol_of, tensor_arguments
from fuseline.compiler.frontend.sizes import Sizes
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.index import Index, Symbol

Point = Mapping[Symbol, int]
Mask = NDArray[np.bool_]  # of the sample's points
_GRID = 1 << 16  # points in the sample, beside those on lines through the example
_LINE = 1 << 20  # values that are tried one by one


def is_promised(dim: Any) -> bool:
    """Whether all of its range must work. `Dim.AUTO` takes what the example's trace allows."""
    return isinstance(dim, Dim) or getattr(dim, "type", None) is Dim.DYNAMIC.type


def as_auto(dim: Any) -> Any:
    """Export refuses to fix the size of a `Dim.DYNAMIC`, as one side of a branch may."""
    return dim if isinstance(dim, Dim) else replace(dim, type=Dim.AUTO.type)


def restore_ranges(program: ExportedProgram, dims: Mapping[Axis, Any]) -> None:
    """Export narrows a symbol's range to the example's side of each branch."""
    arguments, found = tensor_arguments(program), dict[Any, Any]()
    for (n, axis), dim in dims.items():
        size = arguments[n].shape[axis]
        if is_promised(dim) and (form := affine(size)):
            symbol, scale, offset = form
            least = ix.ceil_div((1 if dim.min is None else dim.min) - offset, scale)
            most = program.range_constraints[symbol].upper
            most = (dim.max - offset) // scale if isinstance(dim.max, int) else most
            declared = ValueRanges(max(least, 0), most)
            found[symbol] = found.get(symbol, declared) & declared
    program.range_constraints.update(found)


def symbols_in(x: Index) -> list[Symbol]:
    return [*dict.fromkeys(part for part in ix.walk(x) if isinstance(part, Symbol))]


def solved(shapes: Sequence[Sequence[Any]], sizes: Mapping[Axis, Index]) -> dict[Axis, Index]:
    """For each symbol of a trace: an axis that has it, and its value if the axes have `sizes`.

    Where the trace has tied several axes, it is the one with the least bound.
    """
    found: dict[Any, tuple[Axis, Index]] = {}
    for (n, axis), size in sizes.items():
        if form := affine(shapes[n][axis]):
            symbol, scale, offset = form
            value = (size - offset) // scale
            if symbol not in found or ix.upper(value) < ix.upper(found[symbol][1]):
                found[symbol] = (n, axis), value
    return dict(found.values())


def _grid(values: Mapping[Symbol, Any]) -> dict[Symbol, Any]:
    spread = np.meshgrid(*values.values(), indexing="ij")
    return {symbol: x.ravel() for symbol, x in zip(values, spread, strict=True)}


def _spread(symbol: Symbol, count: int) -> NDArray[np.int64]:
    """At most about `count` of its values, with the least and the greatest among them."""
    if symbol.hi - symbol.lo < count:
        return np.arange(symbol.lo, symbol.hi + 1)
    drawn = np.random.default_rng(0).integers(symbol.lo, symbol.hi, max(count // 2 - 1, 0))
    least = np.arange(symbol.lo, symbol.lo + (count + 1) // 2)
    return np.unique(np.concatenate([least, drawn, [symbol.hi]]))


def evaluate(x: Index, values: Mapping[Symbol, Any]) -> Any:
    """With NumPy's integers, whose division by zero raises nothing."""
    with np.errstate(divide="ignore"):
        return ix.evaluate(x, {symbol: np.asarray(value) for symbol, value in values.items()})


class Domain:
    """The symbols of a method's general export, each with the whole range of its `Dim`.

    They have the names of those in the graph, but may start at 0 where a graph's start at 1.
    """

    def __init__(
        self, program: ExportedProgram, dims: Mapping[Axis, Any], *, two_is_meant: bool
    ) -> None:
        arguments = tensor_arguments(program)
        promised = (arguments[n].shape[d] for (n, d), x in dims.items() if is_promised(x))
        own = {symbol_of(size) for size in promised} - {None}
        empty = {symbol for symbol in own if program.range_constraints[symbol].lower == 0}
        sizes = Sizes(program, two_is_meant=two_is_meant, refused=[], may_be_zero=empty)
        names = tensor_names(program)
        for name, x in zip(names, arguments, strict=True):
            sizes.declare(name, x.shape)
        self.sizes: dict[Axis, Index] = {
            (n, axis): sizes.index(size)
            for n, x in enumerate(arguments)
            for axis, size in enumerate(x.shape)
            if not isinstance(sizes.index(size), int)
        }
        self.names = {(n, axis): f"{names[n]}.shape[{axis}]" for n, axis in self.sizes}
        self.promised = {x for axis in dims if is_promised(dims[axis]) for x in self._at(axis)}
        self.example = self.point_of({(n, d): hint(arguments[n].shape[d]) for n, d in self.sizes})
        self.sample = self._sample()
        self.count = max(map(len, self.sample.values()), default=1)
        self._masks: dict[Index, Mask] = {}

    def _at(self, axis: Axis) -> list[Symbol]:
        return symbols_in(self.sizes.get(axis, 0))

    def point_of(self, shapes: Mapping[Axis, int]) -> Point:
        found: dict[Symbol, int] = {}
        for axis, size in self.sizes.items():
            terms = dict(ix.terms(size))
            offset = terms.pop((), 0)
            match list(terms.items()):
                case [((Symbol() as symbol,), scale)]:
                    found.setdefault(symbol, (shapes[axis] - offset) // scale)
        return found

    def _sample(self) -> dict[Symbol, Any]:
        symbols = list(self.example)
        if math.prod(x.hi - x.lo + 1 for x in symbols) <= _GRID:
            return _grid({x: _spread(x, _GRID) for x in symbols})
        count = int(_GRID ** (1 / len(symbols)))
        parts = [_grid({x: _spread(x, count) for x in symbols})] if count > 2 else []
        parts += [_grid({**self.example, x: _spread(x, _GRID)}) for x in symbols]
        return {x: np.concatenate([part[x] for part in parts]) for x in symbols}

    def where(self, conditions: Iterable[Index]) -> Mask:
        """The points at which all are positive."""
        found = np.ones(self.count, np.bool_)
        for x in conditions:
            if x not in self._masks:
                self._masks[x] = evaluate(x, self.sample) > 0
            found &= self._masks[x]
        return found

    def point(self, position: int) -> Point:
        return {symbol: int(values[position]) for symbol, values in self.sample.items()}

    def sizes_at(self, point: Point) -> dict[Axis, int]:
        return {axis: int(ix.evaluate(size, point)) for axis, size in self.sizes.items()}

    def greatest(self, name: str, conditions: Iterable[Index]) -> int:
        """A bound on that symbol where all are positive, from those that are about it alone."""
        symbol = next(x for x in self.example if x.name == name)
        own = [x for x in conditions if symbols_in(x) == [symbol]]
        if symbol.hi - symbol.lo >= _LINE or all(evaluate(x, {symbol: symbol.hi}) > 0 for x in own):
            return symbol.hi
        values = _spread(symbol, _LINE)
        holds = np.all([evaluate(x, {symbol: values}) > 0 for x in own], axis=0)
        return int(values.max(where=holds, initial=symbol.lo))

    def always(self, condition: Index) -> bool:
        """Whether its bounds, or a trial of every size, show that it is positive."""
        symbols = symbols_in(condition)
        if ix.lower(condition) > 0 or not self.where([condition]).all():
            return ix.lower(condition) > 0
        if math.prod(x.hi - x.lo + 1 for x in symbols) > _LINE:
            return False
        every = _grid({x: _spread(x, _LINE) for x in symbols})
        return bool(np.all(evaluate(condition, every) > 0))


def tensor_names(program: ExportedProgram) -> list[str]:
    names = set(program.graph_signature.user_inputs)
    nodes = (x for x in program.graph.find_nodes(op="placeholder") if x.name in names)
    return [x.name for x in nodes if isinstance(x.meta.get("val"), torch.Tensor)]
