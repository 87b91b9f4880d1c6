"""Scalar expressions: what a loop computes for one element.

Equal expressions are one object. No expression can fault: a load outside its tensor gives some
value, which a `where` around it discards. So a branch may be computed whether it is taken or not.

| op | meaning |
|---|---|
| `const`, `index` | a number; the value of an index |
| `load` | an element of `attr`: an input's position in a node, a value once fused |
| `nonnegative` | whether an index is at least 0 |
| `check` | its first argument; raises the range flag if that is false while the second is true |
| `reduce` | `attr` is (combiner, variables) |
| `fold` | the same, in one thread; a second argument says how far its one variable runs |
| `total` | a `reduce` once fused: it runs over the inner axes of its dispatch |
| `hook` | what a template hands to generated code, such as a finished sum |
| `swap` | in an epilogue, its argument in the other column of an even and odd pair |
| `read`, `write`, `accumulate` | memory and running totals, once a backend has lowered a dispatch |
| `cast`, `where`, `add`, ... | arithmetic, as in C |
"""

from __future__ import annotations

import ctypes
import operator
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import torch

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.index import Index, Lookup, Shape, Symbolic, Var

Operand: TypeAlias = "Scalar | float"
COMPARISONS = ("lt", "le", "eq", "ne")
_NARROW = {"round_half": torch.float16, "round_bfloat": torch.bfloat16}

_interned: WeakValueDictionary[Any, Scalar] = WeakValueDictionary()


class Scalar:
    """One operation. Build it with `make` or the functions below, which simplify."""

    __slots__ = ("__weakref__", "args", "attr", "children", "dtype", "indices", "op", "vars")

    def __init__(
        self, op: str, dtype: DType, args: tuple[Scalar, ...], indices: Shape, attr: Any
    ) -> None:
        self.op, self.dtype, self.args, self.indices, self.attr = op, dtype, args, indices, attr
        symbolic = [index for index in indices if isinstance(index, Symbolic)]
        self.children: tuple[Scalar, ...] = (
            *args,
            *(x.scalar for i in symbolic for x in i.lookups),
        )
        free = frozenset[Var]().union(*(x.vars for x in args), *(x.vars for x in symbolic))
        self.vars: frozenset[Var] = free - set(attr[1]) if op in ("fold", "reduce") else free

    def __add__(self, other: Operand) -> Scalar:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Scalar:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Scalar:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Scalar:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Scalar:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Scalar:
        return apply("div", other, self)

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __and__(self, other: Operand) -> Scalar:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Scalar:
        return apply("or", self, other)

    def __invert__(self) -> Scalar:
        return apply("not", self)

    def __lt__(self, other: Operand) -> Scalar:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Scalar:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Scalar:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Scalar:
        return apply("le", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __bool__(self) -> bool:
        raise TypeError("a scalar expression has no truth value until the program runs")

    def __repr__(self) -> str:
        """A part with several uses gets a name, or a binary search would take exponential space."""
        nodes, names, parts = walk([self]), dict[Scalar, Scalar](), []
        uses = Counter(child for node in nodes for child in node.children)
        for x in (x for x in nodes if uses[x] > 1 and x.children):
            name = make(f"t{len(names)}", x.dtype)
            parts.append(f"{name} = {rewrite([x], known=names)[0]}")
            names[x] = name
        return "; ".join([*parts, repr(rewrite([self], known=names)[0])]) if parts else self._text()

    def _text(self) -> str:
        if self.op == "const":
            return repr(self.attr)
        if self.op == "load":
            return f"${self.attr}{list(self.indices)}"
        parts = [*([] if self.attr is None else [self.attr]), *self.indices]
        parts += [x._text() for x in self.args]
        name = str(self.dtype) if self.op == "cast" else self.op
        return f"{name}({', '.join(map(str, parts))})" if parts else name


def make(
    op: str, dtype: DType, args: tuple[Scalar, ...] = (), indices: Shape = (), attr: Any = None
) -> Scalar:
    if op == "nonnegative":
        if ix.at_most(0, indices[0]) or ix.at_most(indices[0], -1):
            return const(ix.at_most(0, indices[0]), DType.BOOL)
        indices = (ix.coarsen(indices[0])[1],)
    elif (simpler := _simplify(op, dtype, args, indices)) is not None:
        return simpler
    # By its text, 0.0 differs from -0.0 and a NaN equals itself.
    key = (op, dtype, args, indices, repr(attr) if op == "const" else attr)
    found = _interned.get(key)
    if found is None:
        found = _interned[key] = Scalar(op, dtype, args, indices, attr)
    return found


def _simplify(op: str, dtype: DType, args: tuple[Scalar, ...], indices: Shape) -> Scalar | None:
    known = [arg.attr if arg.op == "const" else None for arg in args]
    if op == "index" and isinstance(indices[0], int):
        return const(indices[0], dtype)
    if op == "cast" and args[0].dtype is dtype:
        return args[0]
    if op == "cast" and known[0] is not None and (dtype.is_float or not args[0].dtype.is_float):
        return const(known[0], dtype)
    if op == "where" and (known[0] is not None or args[1] is args[2]):
        return args[1] if known[0] else args[2]
    if (op == "check" and known[0]) or (op in _NARROW and args[0].op == op):
        return args[0]
    if op in _NARROW and known[0] is not None:
        number = torch.tensor(known[0], dtype=torch.float32, device="cpu")
        return const(number.to(_NARROW[op]).item(), dtype)
    if op in COMPARISONS and None not in known:
        return const(getattr(operator, op)(*known), dtype)
    if op == "read" and known[0] is False:
        return const(0, dtype)
    if op == "not" and dtype is DType.BOOL and known[0] is not None:
        return const(not known[0], dtype)
    if op in ("mul", "div") and known[1] == 1:
        return args[0]
    if op in ("add", "sub") and known[1] == 0 and not dtype.is_float:
        return args[0]
    if op in ("and", "or") and dtype is DType.BOOL:
        for side in (0, 1):
            if known[side] is not None:
                return args[1 - side] if known[side] == (op == "and") else args[side]
    return None


def const(value: float, dtype: DType) -> Scalar:
    """`value` as the compute type of `dtype` holds it."""
    dtype = dtype.compute
    if dtype is DType.BOOL:
        value = bool(value)
    elif not dtype.is_float:
        least, greatest = map(int, dtype.limits)
        value = (int(value) - least) % (greatest - least + 1) + least
    elif dtype is DType.FLOAT32:
        value = ctypes.c_float(value).value
    else:
        value = float(value)
    return make("const", dtype, attr=value)


TRUE = const(True, DType.BOOL)


def apply(op: str, *operands: Operand) -> Scalar:
    """Arithmetic on operands of one type, which Python numbers take."""
    dtype = next(x.dtype for x in operands if isinstance(x, Scalar))
    args = tuple(x if isinstance(x, Scalar) else const(x, dtype) for x in operands)
    assert all(arg.dtype is dtype for arg in args), f"{op} of {[str(arg.dtype) for arg in args]}"
    if dtype is DType.BOOL:
        op = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}.get(op, op)
    return make(op, DType.BOOL if op in COMPARISONS else dtype, args)


def where(condition: Scalar, a: Operand, b: Operand) -> Scalar:
    dtype = next(x.dtype for x in (a, b) if isinstance(x, Scalar))
    branches = (x if isinstance(x, Scalar) else const(x, dtype) for x in (a, b))
    return make("where", dtype, (condition, *branches))


def cast(x: Scalar, dtype: DType) -> Scalar:
    """Convert to the compute type of `dtype`."""
    return make("cast", dtype.compute, (x,))


def rounded(x: Scalar, dtype: DType) -> Scalar:
    """Convert as storing in `dtype` and loading again would."""
    x = cast(x, dtype)
    if dtype.is_narrow_float:
        return apply("round_half" if dtype is DType.FLOAT16 else "round_bfloat", x)
    return x


def of_index(index: Index, dtype: DType = DType.INT64) -> Scalar:
    return make("index", dtype.compute, indices=(index,))


def hook(name: str, dtype: DType, indices: Shape) -> Scalar:
    return make("hook", dtype, indices=indices, attr=name)


def below(a: Index, b: Index) -> Scalar:
    return make("nonnegative", DType.BOOL, indices=(b - a - 1,))


def inside(indices: Sequence[Index], shape: Sequence[Index]) -> Scalar:
    """Whether an element is within its tensor."""
    result = TRUE
    for index, size in zip(indices, shape, strict=True):
        result = result & below(-1, index) & below(index, size)
    return result


def checked(condition: Scalar) -> Scalar:
    """`condition`, which raises the program's flag if it is false."""
    return make("check", DType.BOOL, (condition, TRUE))


def lookup(position: Scalar, size: Index, *, wrap: bool = False) -> tuple[Index, Scalar]:
    """An index from data that is safe to use, and whether it was in range."""
    position, limit = cast(position, DType.INT64), of_index(size)
    if wrap:
        position = where(position < 0, position + limit, position)
    valid = (position >= 0) & (position < limit)
    index = 0 if size == 1 else Lookup(where(valid, position, 0), size)
    return index, checked(valid)


def clamped(position: Scalar, size: Index) -> Index:
    """The index below `size` that is nearest to a position from data."""
    if size in (0, 1):
        return 0
    position = position if position.dtype is DType.INT32 else cast(position, DType.INT64)
    last = of_index(size - 1, position.dtype)
    return Lookup(apply("maximum", apply("minimum", position, last), 0), size)


def identity(combiner: str, dtype: DType) -> Scalar:
    """Where a reduction starts."""
    least, greatest = dtype.limits
    return const({"add": 0, "mul": 1, "maximum": least, "minimum": greatest}[combiner], dtype)


def combine(
    kind: str, combiner: str, extents: Sequence[Index], body: Callable[..., Scalar]
) -> Scalar:
    """A `fold` or a `reduce` of `body` over every point of `extents`."""
    over = ix.axes(extents, "k")
    element = body(*over)
    if 0 in extents:
        return identity(combiner, element.dtype)
    bound = ix.only_vars(over)
    return make(kind, element.dtype, (element,), attr=(combiner, bound)) if bound else element


def fold_first(
    combiner: str, count: Scalar, most: Index, body: Callable[[Index], Scalar]
) -> Scalar:
    """A `fold` over a number of points that comes from data, and is at most `most`."""
    k = ix.fresh(most)
    element = body(k)
    return make("fold", element.dtype, (element, count), attr=(combiner, (k,)))


def walk(roots: Iterable[Scalar], stop: Container[Scalar] = ()) -> list[Scalar]:
    """Every expression under `roots` once, each after its children, leaving out `stop`."""
    order: dict[Scalar, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order[node] = None
        elif node not in order and node not in stop:
            stack.append((node, True))
            stack.extend((child, False) for child in reversed(node.children))
    return list(order)


def loads(roots: Iterable[Scalar]) -> list[Scalar]:
    return [node for node in walk(roots) if node.op == "load"]


def rebuild(node: Scalar, new: Mapping[Scalar, Scalar], mapping: Mapping[Var, Index]) -> Scalar:
    """`node` on new children, with `mapping` applied to its own indices."""
    indices = node.indices
    if indices:
        atoms: dict[Any, Index] = dict(mapping)
        for index in indices:
            for old in () if isinstance(index, int) else index.lookups:
                atoms[old] = Lookup(new[old.scalar], old.extent)
        indices = tuple(ix.substitute(index, atoms) for index in indices)
    return make(node.op, node.dtype, tuple(new[arg] for arg in node.args), indices, node.attr)


def rewrite(
    roots: Sequence[Scalar],
    mapping: Mapping[Var, Index] | None = None,
    change: Callable[[Scalar], Scalar] = lambda node: node,
    known: Mapping[Scalar, Scalar] | None = None,
) -> list[Scalar]:
    """Substitute variables and the `known` expressions, and pass each new node to `change`."""
    new = dict(known or {})
    for node in walk(roots, stop=new):
        built = rebuild(node, new, mapping or {})
        collapsed = any(built is new[arg] for arg in node.args)  # which `change` has seen
        new[node] = built if collapsed else change(built)
    return [new[root] for root in roots]
