"""Integer expressions with known bounds, over loop variables and symbolic sizes.

An index is a Python int, or a polynomial over atoms in one normal form. Equal expressions are one
object, so `==` compares structure. Division rounds down, and divisors are positive.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Self, TypeAlias, TypeVar, overload
from weakref import WeakValueDictionary

_interned: WeakValueDictionary[Any, Any] = WeakValueDictionary()
_serials = itertools.count()
Result = TypeVar("Result")


class Symbolic:
    """An index that is not a constant."""

    serial: int  # orders the atoms of a monomial
    lo: int
    hi: int
    parts: Shape = ()  # the indices that it is made of
    vars: frozenset[Var] = frozenset()
    lookups: tuple[Lookup, ...] = ()

    def __new__(cls, *key: Any) -> Self:
        self: Self | None = _interned.get((cls, *key))
        if self is None:
            self = super().__new__(cls)
            self.serial = next(_serials)
            self._build(*key)
            for part in self.parts:
                self.vars |= variables(part)
            nested = (x for part in self.parts if isinstance(part, Symbolic) for x in part.lookups)
            self.lookups = self.lookups or tuple(dict.fromkeys(nested))
            _interned[cls, *key] = self
        return self

    def _build(self, *key: Any) -> None:
        raise NotImplementedError

    def __add__(self, other: Index) -> Index:
        return _add(self, other) if isinstance(other, int | Symbolic) else total((self, other))

    def __mul__(self, other: Index) -> Index:
        return _multiply(self, other) if isinstance(other, int | Symbolic) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return _divmod(self, other)[0]

    def __rfloordiv__(self, other: Index) -> Index:
        return _divmod(other, self)[0]

    def __mod__(self, other: Index) -> Index:
        return _divmod(self, other)[1]

    def __rmod__(self, other: Index) -> Index:
        return _divmod(other, self)[1]


class Sum(Symbolic):
    """Monomials with their coefficients. The constant has the empty monomial."""

    def _build(self, *key: Any) -> None:
        self.terms: Terms = dict(sorted(key[0], key=lambda term: [a.serial for a in term[0]]))
        self.parts = tuple(dict.fromkeys(atom for monomial in self.terms for atom in monomial))
        self.lo, self.hi = _bounds(self.terms, lambda atom: (atom.lo, atom.hi))
        if any(len(monomial) > 1 for monomial in self.terms) and min(self.terms.values()) < 0:
            # Measured from the atoms' least values, the terms of (h - 2) * (w - 2) all grow.
            lo, hi = _bounds(_from_least(self.terms), lambda atom: (0, atom.hi - atom.lo))
            self.lo, self.hi = max(self.lo, lo), min(self.hi, hi)

    def __repr__(self) -> str:
        products = ([*map(repr, m), *[str(c)] * (c != 1 or not m)] for m, c in self.terms.items())
        return "(" + " + ".join("*".join(product) for product in products) + ")"


class Atom(Symbolic):
    """What polynomials are made of."""


class Symbol(Atom):
    """`Symbol(name, lo, hi)`: a size that is known only at the call."""

    def _build(self, *key: Any) -> None:
        self.name: str
        self.name, self.lo, self.hi = key

    def __repr__(self) -> str:
        return self.name


class FewRows(Symbol):
    """The rows of a decode step. A row's bits must not depend on how many there are."""


class Counter(Symbol):
    """The turn of a loop of steps. No shape depends on it."""


class Var(Atom):
    """`Var(name, extent)`: a loop variable, from 0 to just below its extent."""

    def _build(self, *key: Any) -> None:
        self.name: str = key[0]
        self.extent: Index = key[1]
        self.lo, self.hi = 0, max(upper(self.extent) - 1, 0)
        self.vars = frozenset([self])

    def __repr__(self) -> str:
        return self.name


class Fresh(Var):
    """One whose name means nothing."""


class Lookup(Atom):
    """`Lookup(scalar, extent)`: an index that is read from data, and is below the extent."""

    def _build(self, *key: Any) -> None:
        self.scalar: Any = key[0]
        self.extent: Index = key[1]
        self.lo, self.hi = 0, max(upper(self.extent) - 1, 0)
        self.vars = self.scalar.vars
        self.lookups = (self,)

    def __repr__(self) -> str:
        return f"[{self.scalar!r}]"


class Binary(Atom):
    """`Binary(op, a, b)`, for what a polynomial cannot say: `/`, `%`, `min` and `max`."""

    def _build(self, *key: Any) -> None:
        self.op: str = key[0]
        a, b = self.parts = key[1:]
        if self.op == "%":
            self.lo, self.hi = 0, max(upper(b) - 1, 0)
        elif self.op == "/":
            ends = [x // max(y, 1) for x in (lower(a), upper(a)) for y in (lower(b), upper(b))]
            self.lo, self.hi = min(ends), max(ends)
        else:
            pick = min if self.op == "min" else max
            self.lo, self.hi = pick(lower(a), lower(b)), pick(upper(a), upper(b))

    def __repr__(self) -> str:
        a, b = self.parts
        return f"({a} {self.op} {b})" if self.op in "/%" else f"{self.op}({a}, {b})"


Index: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Index, ...]
Terms: TypeAlias = dict[tuple[Atom, ...], int]


def _bounds(found: Terms, range_of: Callable[[Atom], tuple[int, int]]) -> tuple[int, int]:
    lo = hi = 0
    for monomial, coefficient in found.items():
        ends = [coefficient]
        for atom in monomial:
            ends = [end * bound for end in ends for bound in range_of(atom)]
        lo, hi = lo + min(ends), hi + max(ends)
    return lo, hi


def _from_least(found: Terms) -> Terms:
    """The same polynomial, with each atom standing for its excess over its least value."""
    shifted: Terms = {}
    for monomial, coefficient in found.items():
        for kept in itertools.product((True, False), repeat=len(monomial)):
            rest = tuple(itertools.compress(monomial, kept))
            scale = math.prod(
                atom.lo for atom, keep in zip(monomial, kept, strict=True) if not keep
            )
            shifted[rest] = shifted.get(rest, 0) + coefficient * scale
    return shifted


def lower(x: Index) -> int:
    return x if isinstance(x, int) else x.lo


def upper(x: Index) -> int:
    return x if isinstance(x, int) else x.hi


def variables(x: Index) -> frozenset[Var]:
    return frozenset() if isinstance(x, int) else x.vars


def terms(x: Index) -> Terms:
    if isinstance(x, Atom):
        return {(x,): 1}
    if isinstance(x, Sum):
        return x.terms
    assert isinstance(x, int)
    return {(): x} if x else {}


def from_terms(found: Terms) -> Index:
    items = [(monomial, coefficient) for monomial, coefficient in found.items() if coefficient]
    if not items:
        return 0
    if len(items) == 1:
        monomial, coefficient = items[0]
        if not monomial:
            return coefficient
        if len(monomial) == 1 and coefficient == 1:
            return monomial[0]
    return Sum(frozenset(items))


def _memoised(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a function of indices. Every layer of a model asks it the same."""
    cached = lru_cache(maxsize=1 << 13)(function)

    def call(*indices: Index) -> Result:
        for x in indices:
            if not isinstance(x, int) and x.lookups:  # which lead to tensors, not to be kept alive
                return function(*indices)
        return cached(*indices)

    return call


@_memoised
def _add(a: Index, b: Index) -> Index:
    return total((a, b))


@_memoised
def _multiply(x: Index, y: Index) -> Index:
    found: Terms = {}
    for (a, m), (b, n) in itertools.product(terms(x).items(), terms(y).items()):
        monomial = tuple(sorted(a + b, key=lambda atom: atom.serial))
        found[monomial] = found.get(monomial, 0) + m * n
    return from_terms(found)


def total(addends: Iterable[Index]) -> Index:
    found: Terms = {}
    for addend in addends:
        for monomial, coefficient in terms(addend).items():
            found[monomial] = found.get(monomial, 0) + coefficient
    return from_terms(found)


def product(factors: Iterable[Index]) -> Index:
    result: Index = 1
    for factor in factors:
        result = result * factor
    return result


def walk(x: Index) -> Iterator[Symbolic]:
    """An index and everything that it is made of."""
    if isinstance(x, Symbolic):
        yield x
        for part in x.parts:
            yield from walk(part)


def at_most(a: Index, b: Index) -> bool:
    """Whether `a <= b` can be proved."""
    return upper(a) <= lower(b) or upper(_ceiling(a - b)) <= 0


def within(x: Index, extent: Index) -> bool:
    """Whether `0 <= x < extent` can be proved."""
    return at_most(0, x) and at_most(x + 1, extent)


def minimum(a: Index, b: Index) -> Index:
    return a if at_most(a, b) else b if at_most(b, a) else Binary("min", a, b)


def maximum(a: Index, b: Index) -> Index:
    return b if at_most(a, b) else a if at_most(b, a) else Binary("max", a, b)


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Index, b: Index) -> Index: ...
def ceil_div(a: Index, b: Index) -> Index:
    return (a + b - 1) // b


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


@_memoised
def _ceiling(x: Index) -> Index:
    """A bound on `x` from above that keeps symbols, so that `i < s` follows from i's extent."""

    def highest(atom: Atom) -> Index:
        if isinstance(atom, Var | Lookup):
            return atom.extent - 1
        if isinstance(atom, Binary) and atom.vars and atom.op == "%":
            return atom.parts[1] - 1
        if isinstance(atom, Binary) and atom.vars and atom.op == "/":
            return _ceiling(atom.parts[0]) // atom.parts[1]
        return atom

    return total(
        coefficient * product(map(highest, monomial))
        if coefficient > 0 and all(atom.lo >= 0 for atom in monomial)
        else from_terms({monomial: coefficient})
        for monomial, coefficient in terms(x).items()
    )


@_memoised
def _long_division(x: Index, divisor: Index) -> tuple[Index, Index]:
    """Some `q` and `r` with `x == q * divisor + r`, taking out every term that divides evenly."""
    lead, scale = max(terms(divisor).items(), key=lambda term: len(term[0]))
    quotient: Terms = {}
    for monomial, coefficient in terms(x).items():
        rest = list(monomial)
        for atom in lead:
            if atom in rest:
                rest.remove(atom)
        if len(rest) + len(lead) == len(monomial) and (coefficient % scale == 0 or not monomial):
            quotient[tuple(rest)] = coefficient // scale
    q = from_terms(quotient)
    return q, x - q * divisor


def coarsen(x: Index, multiple: int = 0) -> tuple[int, Index, Index]:
    """The largest `g` that divides `multiple`, with `x == g * a + b` and `0 <= b < g`: g, a, b."""
    candidates = {math.gcd(multiple, c) for monomial, c in terms(x).items() if monomial}
    for g in sorted(candidates - {1}, reverse=True):
        a, b = _long_division(x, g)
        if within(b, g):
            return g, a, b
    return 1, x, 0


def _divmod(x: Index, divisor: Index) -> tuple[Index, Index]:
    if divisor == 0:  # a size of an empty tensor: no loop over it ever runs
        return 0, 0
    if isinstance(x, int) and isinstance(divisor, int):
        return divmod(x, divisor)
    return _divide(x, divisor)


@_memoised
def _divide(x: Index, divisor: Index) -> tuple[Index, Index]:
    q, r = _long_division(x, divisor)
    for shift in (0, -1, 1):
        if within(r - shift * divisor, divisor):
            return q + shift, r - shift * divisor
    if len(terms(divisor)) > 1:
        return (0, x) if within(x, divisor) else (Binary("/", x, divisor), Binary("%", x, divisor))
    g, a, b = coarsen(r, *terms(divisor).values())
    if g > 1:
        inner_q, inner_r = _divmod(a, divisor // g)
        return q + inner_q, inner_r * g + b
    if isinstance(r, Binary) and r.op == "/":
        return q + r.parts[0] // (r.parts[1] * divisor), Binary("%", r, divisor)
    if isinstance(r, Binary) and r.op == "%":
        count, left = _long_division(r.parts[1], divisor)
        if left == 0:
            return q + r.parts[0] // divisor % count, r.parts[0] % divisor
    return q + Binary("/", r, divisor), Binary("%", r, divisor)


@_memoised
def _recombine(x: Index) -> Index:
    """Join digits again: `y/d*d + y%d` is `y`, and `y/d%e*d + y%d` is `y%(d*e)`."""
    remainders = [
        (atom, coefficient * product(other for other in monomial if other is not atom))
        for monomial, coefficient in terms(x).items()
        for atom in monomial
        if isinstance(atom, Binary) and atom.op == "%" and monomial.count(atom) == 1
    ]
    for low, scale in remainders:
        y, d = low.parts
        above = y // d
        digits = [(h, y % (d * h.parts[1])) for h, _ in remainders if h.parts[0] == above]
        for high, joined in [(above, y), *digits]:
            rest = x - scale * (high * d + low)
            if len(terms(rest)) < len(terms(x)) - 1:
                return _recombine(rest + scale * joined)
    return x


@_memoised
def _with_atoms(x: Sum, *atoms: Index) -> Index:
    new = dict(zip(x.parts, atoms, strict=True))
    return _recombine(total(c * product(new[a] for a in m) for m, c in x.terms.items()))


def substitute(x: Index, mapping: Mapping[Any, Index]) -> Index:
    """Replace variables and lookups, all at once, and simplify."""
    if isinstance(x, int) or (x.vars.isdisjoint(mapping) and not x.lookups):
        return x
    if isinstance(x, Sum):
        return _with_atoms(x, *[substitute(atom, mapping) for atom in x.parts])
    if isinstance(x, Binary):
        a, b = (substitute(part, mapping) for part in x.parts)
        if x.op in "/%":
            return _divmod(a, b)[x.op == "%"]
        return minimum(a, b) if x.op == "min" else maximum(a, b)
    return mapping.get(x, x)


def evaluate(x: Index, values: Mapping[Any, Any]) -> Any:
    """`x` at given values of its variables and symbols, which may be ints or arrays of them."""
    if isinstance(x, Sum):
        return sum(c * math.prod(evaluate(a, values) for a in m) for m, c in x.terms.items())
    if isinstance(x, Binary):
        a, b = (evaluate(part, values) for part in x.parts)
        if x.op in "/%":
            return a // b if x.op == "/" else a % b
        return (a + b + abs(a - b) * (1 if x.op == "max" else -1)) // 2
    return x if isinstance(x, int) else values[x]


def usual(x: Index) -> int:
    """The size to choose a tiling for: the largest, but with one of a step's few rows."""
    symbols = (part for part in walk(x) if isinstance(part, Symbol))
    sizes = {y: 1 if isinstance(y, FewRows) else y.hi for y in symbols}
    return int(evaluate(x, sizes)) if any(isinstance(y, FewRows) for y in sizes) else upper(x)


def stride(x: Index, var: Var) -> Index | None:
    """How far `x` moves for each step of `var`, or None if that varies."""
    step, rest = _long_division(x, var)
    return None if var in variables(rest) or variables(step) else step


def partner(x: Index) -> Index:
    """The other of the even and odd pair that `x` is in."""
    return x + 1 - 2 * (x % 2)


def flatten(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    """The row-major position of an element."""
    flat: Index = 0
    for index, size in zip(indices, shape, strict=True):
        flat = flat * size + index
    return _recombine(flat)


def unflatten(flat: Index, shape: Sequence[Index]) -> Shape:
    """The element at a row-major position."""
    indices = []
    for size in reversed(shape[1:]):
        flat, index = _divmod(flat, size)
        indices.append(index)
    return (flat, *reversed(indices)) if shape else ()


def invert(flat: Index, axes: Sequence[Var], position: Index) -> dict[Var, Index] | None:
    """The values of `axes` at which `flat == position`, if `flat` numbers their points in a row."""
    by_stride = {stride(flat, axis): axis for axis in axes}
    ordered: list[Var] = []
    while len(ordered) < len(axes):
        axis = by_stride.pop(product(found.extent for found in ordered), None)
        if axis is None:
            return None
        ordered.insert(0, axis)
    extents = [axis.extent for axis in ordered]
    if flatten(ordered, extents) != flat:
        return None
    return dict(zip(ordered, unflatten(position, extents), strict=True))


def axes(shape: Sequence[Index], prefix: str = "i") -> Shape:
    """The variables of a loop over `shape`. An axis of size 1 needs none."""
    return _axes(prefix, *shape)


@lru_cache(maxsize=1 << 10)
def _axes(prefix: str, *shape: Index) -> Shape:
    return tuple(0 if size == 1 else Var(f"{prefix}{n}", size) for n, size in enumerate(shape))


def only_vars(indices: Iterable[Index]) -> tuple[Var, ...]:
    return tuple(index for index in indices if isinstance(index, Var))


def bind(variables_: Sequence[Index], values: Sequence[Index]) -> dict[Var, Index]:
    """The substitution that gives a loop's axes these values."""
    return {v: x for v, x in zip(variables_, values, strict=True) if isinstance(v, Var)}


def fresh(extent: Index) -> Var:
    """A variable that nothing else uses."""
    return Fresh(f"v{next(_serials)}", extent)


def postfix(x: Index) -> list[int | str]:
    """A size as docs/format.md has it."""
    if isinstance(x, int):
        return [x]
    if isinstance(x, Symbol):
        return [x.name]
    if isinstance(x, Binary):
        a, b = x.parts
        return [*postfix(a), *postfix(maximum(b, 1) if x.op in "/%" else b), x.op]
    assert isinstance(x, Sum), f"{x} is not a size"
    tokens: list[int | str] = []
    for monomial, coefficient in x.terms.items():
        factors = (token for atom in monomial for token in (*postfix(atom), "*"))
        tokens += [coefficient, *factors, *(["+"] if tokens else [])]
    return tokens
