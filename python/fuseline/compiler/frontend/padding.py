"""A tensor whose size depends on the data takes its largest shape. Its count stays on the device.

What lies past the count is arbitrary. It reaches nothing, since whatever runs along such an axis
stops there, or first puts something neutral in its place.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from torch.utils._pytree import tree_leaves

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, attach, copy, loop, scatter, streamed
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import (
    ControlFlow,
    Graph,
    HostCall,
    Loop,
    Scatter,
    Scratch,
    Template,
    Value,
    originating,
)
from fuseline.compiler.ir.index import Binary, Index, Lookup, Shape, Sum, Symbol, Symbolic, Var
from fuseline.compiler.ir.scalar import Scalar, where
from fuseline.compiler.ops.convolution import Conv
from fuseline.compiler.ops.counted import Count, Counts
from fuseline.compiler.ops.matmul import Matmul
from fuseline.compiler.ops.registry import UnsupportedError
from fuseline.compiler.ops.scans import Scan, scan_of
from fuseline.compiler.ops.sorting import WORD, Select, Sort, least_words

_MOST_TRIED = 1 << 22


def is_counted(*indices: Index) -> bool:
    parts = (part for index in indices for part in ix.walk(index))
    return any(
        isinstance(x, Count) or (isinstance(x, Var | Lookup) and is_counted(x.extent))
        for x in parts
    )


def always_holds(condition: Index) -> bool:
    """Whether it is sure to be positive. With one symbol, each of its values is tried."""
    symbols = {x for x in ix.walk(condition) if isinstance(x, Symbol)}
    if ix.lower(condition) > 0 or len(symbols) != 1 or (only := symbols.pop()).hi > _MOST_TRIED:
        return ix.lower(condition) > 0
    with np.errstate(divide="ignore"):
        return bool(np.all(ix.evaluate(condition, {only: np.arange(only.lo, only.hi + 1)}) > 0))


def _grows(x: Index) -> bool:
    """Whether it is largest where its counts are."""
    if not is_counted(x) or isinstance(x, Count):
        return True
    if isinstance(x, Sum):
        terms = ((atoms, n) for atoms, n in x.terms.items() if is_counted(*atoms))
        return all(n > 0 and all(y.lo >= 0 and _grows(y) for y in atoms) for atoms, n in terms)
    assert isinstance(x, Binary)
    divides = x.op == "%" or (x.op == "/" and is_counted(x.parts[1]))
    return not divides and all(map(_grows, x.parts))


def _expressions(value: Value) -> Sequence[Scalar]:
    match op := value.op:
        case Loop():
            return [op.body]
        case Scatter():
            return [*op.position, op.element, op.valid]
        case Template():
            return op.hooks
    return []


def _has_counts(value: Value) -> bool:
    op, nodes = value.op, sc.walk(_expressions(value))
    indices = [*value.shape, *(index for x in nodes for index in x.indices)]
    indices += (var for x in nodes if x.op in ("fold", "reduce") for var in x.attr[1])
    if isinstance(op, Scatter):
        indices += op.domain
    elif not isinstance(op, Loop):
        indices += (size for x in value.inputs for size in x.shape)
    if isinstance(op, HostCall):
        indices += (x for x in tree_leaves(op.call) if isinstance(x, Symbolic))
    if isinstance(op, ControlFlow):
        indices += [getattr(op, "count", 0)]
        if any(_has_counts(x) for body in op.bodies for x in body.nodes()):
            return True
    return is_counted(*indices)


def _checking_only(roots: Sequence[Scalar], condition: Scalar) -> list[Scalar]:
    """What a point past the count computes must not raise the program's flag."""

    def restrict(x: Scalar) -> Scalar:
        return sc.make(x.op, x.dtype, (x.args[0], x.args[1] & condition)) if x.op == "check" else x

    return sc.rewrite(roots, change=restrict)


class Padding:
    """Its methods raise UnsupportedError where a count meets what cannot be padded."""

    def __init__(self, counts: Counts) -> None:
        self._counts, self._done = counts, dict[Value, Value]()
        self._count = cache(self._read)

    def __call__(self, value: Value) -> Value:
        if value not in self._done:
            for x in Graph([], [value]).nodes():
                if x not in self._done:
                    with originating(x.origin):
                        self._done[x] = self._padded(x)
        return self._done[value]

    def done(self, value: Value) -> Value | None:
        """What stands for it in the padded graph, if that has its shape."""
        return None if is_counted(*value.shape) else self._done.get(value)

    def size(self, size: Index) -> Value:
        return loop((), DType.INT64, lambda: sc.of_index(self._real(size)))

    def check(self, holds: Index) -> Value:
        """Raises the program's flag unless it is positive."""
        return copy(loop((), DType.BOOL, lambda: sc.checked(sc.below(0, self._real(holds)))))

    def zeroed(self, value: Value) -> Value:
        """With zeros past its counts."""
        return self._filled(value, value.shape, lambda *_: 0)

    def _filled(self, value: Value, sizes: Shape, fill: Callable[..., Scalar | int]) -> Value:
        x = self(value)
        if not is_counted(*sizes):
            return x
        return loop(x.shape, x.dtype, lambda *i: where(self._within(i, sizes), at(x, *i), fill(*i)))

    def _within(self, point: Sequence[Index], sizes: Sequence[Index]) -> Scalar:
        found = sc.TRUE
        for index, size in zip(point, sizes, strict=True):
            found &= sc.below(index, self._real(size)) if is_counted(size) else sc.TRUE
        return found

    def _read(self, count: Count) -> Index:
        value, bound = self._counts.values[count]
        return Lookup(at(self(value)), self._largest(bound) + 1)

    def _with(self, x: Index, count: Callable[[Count], Index]) -> Index:
        if not is_counted(x):
            return x
        match x:
            case Count():
                return count(x)
            case Lookup():
                return Lookup(x.scalar, self._largest(x.extent))
            case Sum():
                products = ((n, [self._with(y, count) for y in ys]) for ys, n in x.terms.items())
                return ix.total(n * ix.product(factors) for n, factors in products)
        assert isinstance(x, Binary), f"{x} is still in use"
        a, b = (self._with(part, count) for part in x.parts)
        if x.op in "/%":  # The points of an empty tensor are computed too.
            return a // ix.maximum(b, 1) if x.op == "/" else a % ix.maximum(b, 1)
        return ix.minimum(a, b) if x.op == "min" else ix.maximum(a, b)

    def _real(self, x: Index) -> Index:
        return self._with(x, self._count)

    def _largest(self, size: Index) -> Index:
        if not is_counted(size):
            return size
        if not _grows(size):
            return max(ix.upper(size), 1)
        return ix.maximum(self._with(size, lambda x: self._largest(self._counts.values[x][1])), 1)

    def _shape(self, shape: Shape) -> Shape:
        return tuple(map(self._largest, shape))

    def _scalars(self, value: Value, sizes: Shape, point: Shape) -> list[Scalar]:
        """Its expressions over `sizes`, at a point of the padded ones."""
        roots = attach(_expressions(value), [*map(self, value.inputs)])
        loops = (x for x in sc.walk(roots) if x.op in ("fold", "reduce"))
        wider: dict[Var, Index] = {
            var: type(var)(var.name, self._largest(var.extent)) if var.extent != 1 else var
            for x in loops
            for var in x.attr[1]
        }

        def change(x: Scalar) -> Scalar:
            if x.op not in ("fold", "reduce"):
                return sc.make(x.op, x.dtype, x.args, tuple(map(self._real, x.indices)), x.attr)
            combiner, over = x.attr
            new = tuple(wider[var] for var in over)
            real = self._within(new, [var.extent for var in over])
            term = where(real, _checking_only(x.args[:1], real)[0], sc.identity(combiner, x.dtype))
            return sc.make(x.op, x.dtype, (term, *x.args[1:]), attr=(combiner, new))

        roots = sc.rewrite(roots, wider | ix.bind(ix.axes(sizes), point), change)
        return _checking_only(roots, self._within(point, sizes))

    def _loop(self, value: Value) -> Value:
        assert isinstance(value.op, Loop)
        found = loop(
            self._shape(value.shape),
            value.dtype,
            lambda *i: self._scalars(value, value.shape, i)[0],
        )
        return copy(found) if value.op.stored else found

    def _scatter(self, value: Value, op: Scatter) -> Value:
        def put(*i: Index) -> tuple[Sequence[Index], Scalar, Scalar]:
            *position, new, valid = self._scalars(value, op.domain, i)
            indices = [x.attr if x.op == "const" else x.indices[0] for x in position]
            return indices, new, valid & self._within(i, op.domain)

        return scatter(self(value.inputs[0]), self._shape(op.domain), put)

    def _words(self, words: Value, key_bits: int = 32) -> Value:
        """Those past the count sort last."""
        last = (1 << min(key_bits, 31)) - 1 << 32
        sizes = self(words).shape[0], words.shape[1]
        return self._filled(words, sizes, lambda _, j: sc.of_index(j, WORD) + last)

    def _padded(self, value: Value) -> Value:
        op, shape = value.op, self._shape(value.shape)
        inputs = tuple(map(self, value.inputs))
        if not _has_counts(value):
            return value if inputs == value.inputs else replace(value, inputs=inputs)
        match op:
            case Loop():
                return self._loop(value)
            case Scatter():
                return self._scatter(value, op)
            case Scratch():
                return replace(value, shape=shape)
            case Matmul():
                a, b = (
                    self._filled(x, (*self(x).shape[:2], x.shape[2]), lambda *_: 0)
                    for x in value.inputs[:2]
                )
                return replace(value, inputs=(a, b, *inputs[2:]), shape=shape)
            case Conv() if not is_counted(*value.inputs[0].shape[1:], *value.inputs[1].shape):
                return replace(value, inputs=inputs, shape=shape)
            case Scan():
                return scan_of(op.combiner, inputs[0])
            case Sort():
                words = self._words(value.inputs[0], op.key_bits)
                return least_words(words, ix.minimum(shape[1], words.shape[1]), op.key_bits)
            case Select():
                words, ranks = self._words(value.inputs[0]), inputs[1]
                ranks = loop(ranks.shape, ranks.dtype, lambda *i: _rank(ranks, words, *i))
                op = Select(streamed(words), streamed(ranks, 1))
                return replace(value, op=op, inputs=(words, ranks), shape=shape)
            case Template() if type(op).decompose is not Template.decompose:
                return self(op.decompose(value))
        raise UnsupportedError(f"{value.origin} takes a size that depends on the data")


def _rank(ranks: Value, words: Value, *i: Index) -> Scalar:
    """A row that is padding may ask for any."""
    return sc.of_index(sc.clamped(at(ranks, *i), words.shape[1]), ranks.dtype)
