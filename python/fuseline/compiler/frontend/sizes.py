"""Symbolic sizes, from PyTorch's SymPy expressions to indices."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._sympy.printers import PythonPrinter

from fuseline.compiler.frontend.size_one import affine, example_values, symbol_of
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.graph import Origin
from fuseline.compiler.ir.index import Index, Shape, Symbol
from fuseline.compiler.ops.registry import UnsupportedError
from fuseline.errors import FuselineError

# Export assumes these of every size, mostly to choose strides. size_one.py finds where they matter.
_NOT_ONE = (("!=", 1), (">", 1), (">=", 2))
_FINEST = 1 << 12  # a float with no larger denominator multiplies a size exactly


def is_not_one(guard: Any) -> bool:
    return (getattr(guard, "rel_op", None), getattr(guard, "rhs", None)) in _NOT_ONE


def name_of_symbol(axis: str, size: int | torch.SymInt) -> str:
    """In terms of the axis that has this size."""
    _, scale, offset = affine(size) or (None, 1, 0)
    shifted = f"({axis} {'-' if offset > 0 else '+'} {abs(offset)})" if offset else axis
    return shifted if scale == 1 else f"({shifted} // {scale})"


def as_python(expr: Any, names: Mapping[Any, str]) -> str:
    """Renaming the symbols in the expression would have SymPy simplify it anew, and wrongly."""

    class Printer(PythonPrinter):
        def _print_Symbol(self, symbol: Any) -> str:
            return names.get(symbol, str(symbol))

    return str(Printer().doprint(expr))


class Sizes:
    """The symbols of one exported program."""

    def __init__(
        self,
        program: ExportedProgram | None,
        *,
        two_is_meant: bool,
        refused: list[tuple[Origin, str]] | None,
        may_be_zero: Collection[Any] = (),
    ) -> None:
        """Export reports a least size of 2 for a `Dim` that has none, unless `two_is_meant`.

        With no program, each symbol has to be fixed.
        """
        self._may_be_zero = may_be_zero
        self._lowered = 1 if two_is_meant else 2
        self._refused = refused
        self._ranges = program.range_constraints if program else {}
        self._symbols: dict[Any, Index] = {}
        self._names: dict[Any, str] = {}
        self._environment: Any = None
        self._example: dict[Any, int] = {}
        self._divisors: dict[Index, Any] = {}  # taken to be positive, though their bounds are not

    def fix(self, size: int | torch.SymInt, value: Index) -> None:
        """Read the program with `value` for the symbol of a dynamic size."""
        if (symbol := symbol_of(size)) is not None:
            self._symbols[symbol] = value
            self._example |= example_values([size])

    def guards(self, start: int) -> list[tuple[Index, str]]:
        """What export assumed of the sizes, but for its first `start` guards."""
        found = []
        for guard in self._environment.guards[start:] if self._environment else ():
            expr = self._environment.replace(guard.expr)
            if is_not_one(expr):
                continue
            if expr.free_symbols and expr.free_symbols <= self._symbols.keys():
                named = as_python(expr, self._names)
                try:
                    found.append((self._convert(expr), f"{named}, for which it was exported"))
                except UnsupportedError as error:
                    raise FuselineError(f"cannot check what export assumed: {error}.") from None
        signs = ((x, f"{as_python(expr, self._names)} > 0") for x, expr in self._divisors.items())
        return [*found, *signs]

    def declare(self, name: str, shape: Sequence[int | torch.SymInt]) -> None:
        """Take the symbols of an input's shape."""
        self._example |= example_values(shape)
        for axis, size in enumerate(shape):
            for symbol in () if isinstance(size, int) else size.node.expr.free_symbols:
                assert isinstance(size, torch.SymInt)
                bounds, self._environment = self._ranges[symbol], size.node.shape_env
                self._names.setdefault(symbol, name_of_symbol(f"{name}.shape[{axis}]", size))
                least = 1 if bounds.lower <= self._lowered else int(bounds.lower)
                least = 0 if symbol in self._may_be_zero else least
                if not bounds.upper.is_Integer and symbol not in self._symbols:
                    self._unbounded(f"axis {axis} of input '{name}'")
                most = int(bounds.upper) if bounds.upper.is_Integer else size.node.hint
                new = Symbol(f"s{len(self._symbols)}", least, most)
                self._symbols.setdefault(symbol, new)

    def _unbounded(self, axis: str) -> None:
        problem = (
            "is dynamic but has no upper bound, which memory is planned for. "
            'Give it one: torch.export.Dim("size", max=512).'
        )
        if self._refused is None:
            raise FuselineError(f"{axis} {problem}")
        self._refused.append((Origin(axis), f"it {problem}"))

    def shape(self, tensor: torch.Tensor) -> Shape:
        return tuple(map(self.index, tensor.shape))

    def index(self, size: int | torch.SymInt) -> Index:
        return size if isinstance(size, int) else self._convert(size.node.expr)

    def condition(self, truth: torch.SymBool) -> Index:
        """An index that is positive exactly when `truth` holds."""
        return self._convert(truth.node.expr)

    def of_expression(self, expr: Any) -> Index:
        """The same, for a condition in SymPy. It does not hold where a divisor is not positive."""
        self._divisors.clear()
        holds = self._convert(expr)
        return functools.reduce(ix.minimum, self._divisors, holds)

    def _divides(self, divisor: Index, expr: Any) -> bool:
        """Whether it is positive. If the example's is, a call is held to that."""
        if ix.lower(divisor) >= 0:
            return True
        if isinstance(divisor, int) or not expr.subs(self._example).is_positive:
            return False
        self._divisors[divisor] = expr
        return True

    def _fraction(self, expr: Any) -> tuple[Index, Index]:
        """A float that is about to be rounded, if Python's arithmetic rounds the same way.

        That holds for one quotient of integers, and for any exact arithmetic on it.
        """
        kind = type(expr).__name__
        if expr.is_Number:
            above, below = float(expr).as_integer_ratio()
            if below <= _FINEST:
                return above, below
        elif kind in ("ToFloat", "IntTrueDiv"):
            top, bottom = (*map(self._convert, expr.args), 1)[:2]
            if ix.lower(bottom) > 0:
                return top, bottom
        elif kind in ("Add", "Mul", "FloatTrueDiv"):
            (a, b), *rest = parts = [self._fraction(arg) for arg in expr.args]
            if all(isinstance(d, int) and d.bit_count() == 1 for _, d in parts):
                for c, d in rest:
                    a, b = {"Add": (a * d + c * b, b * d), "Mul": (a * c, b * d)}.get(
                        kind, (a * d, b * c)
                    )
                if ix.lower(b) > 0:
                    return a, b
        elif expr.is_integer:
            return self._convert(expr), 1
        raise UnsupportedError(f"the size {expr} depends on how floats round")

    def _convert(self, expr: Any) -> Index:
        if expr.is_Integer:
            return int(expr)
        if expr in self._symbols:
            return self._symbols[expr]
        if expr.is_Symbol:
            raise UnsupportedError("a size depends on the data")
        if type(expr).__name__ in ("FloorToInt", "TruncToInt", "CeilToInt", "floor", "ceiling"):
            above, below = self._fraction(expr.args[0])
            if type(expr).__name__ in ("CeilToInt", "ceiling"):
                return ix.ceil_div(above, below)
            if type(expr).__name__ != "TruncToInt" or ix.lower(above) >= 0:
                return above // below
        if expr.is_Relational and not all(arg.is_integer for arg in expr.args):
            (p, q), (r, s) = map(self._fraction, expr.args)
            args = [p * s, r * q]
        else:
            args = [self._convert(arg) for arg in expr.args]
        match type(expr).__name__, args:
            case "Add", _:
                return ix.total(args)
            case "Mul", _:
                return ix.product(args)
            case "Pow" | "PowByNatural", [base, int(exponent)] if exponent >= 0:
                return ix.product([base] * exponent)
            case "FloorDiv" | "CleanDiv", [a, b] if self._divides(b, expr.args[1]):
                return a // b
            case "CeilDiv", [a, b] if self._divides(b, expr.args[1]):
                return ix.ceil_div(a, b)
            case "Mod" | "PythonMod", [a, b] if self._divides(b, expr.args[1]):
                return a % b
            case "Max" | "Or", _:
                return functools.reduce(ix.maximum, args)
            case "Min" | "And", _:
                return functools.reduce(ix.minimum, args)
            case "Equality", [a, b]:
                return 1 - ix.maximum(a - b, b - a)
            case "Unequality", [a, b]:
                return ix.maximum(a - b, b - a)
            case ("LessThan", [a, b]) | ("GreaterThan", [b, a]):
                return b - a + 1
            case ("StrictLessThan", [a, b]) | ("StrictGreaterThan", [b, a]):
                return b - a
            case "Not", [a]:
                return 1 - a
            case "BooleanTrue" | "BooleanFalse", _:
                return int(bool(expr))
        raise UnsupportedError(f"the size {expr} is not an integer expression")
