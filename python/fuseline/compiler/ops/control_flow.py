"""Branches and loops, whose bodies are graphs of their own.

A body is built by a function of stand-ins: for what it carries, and for what it `captures` from
the graph around it. A known value stands for itself, so that it is packed like any weight.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, scatter, unwritten
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import (
    CallResult,
    ControlFlow,
    Graph,
    If,
    Parameter,
    Repeat,
    Value,
    While,
)
from fuseline.compiler.ir.index import Counter, Index, Shape
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.constants import is_known
from fuseline.compiler.ops.pointwise import convert
from fuseline.compiler.ops.registry import Result, UnsupportedError
from fuseline.compiler.ops.views import reshape

Values = Sequence[Value]

_bodies: ContextVar[tuple[Graph, ...]] = ContextVar("bodies", default=())


def open_body() -> Graph | None:
    """The innermost that is being built."""
    return _bodies.get()[-1] if _bodies.get() else None


def _unwritten(like: Result) -> Value:
    return unwritten(like.shape, like.dtype)


class _Builder:
    def __init__(self, carried: Values, captured: Values, *last: Value) -> None:
        self._count, self._captured = len(carried), captured
        self._inputs = (*carried, *dict.fromkeys(x for x in captured if not is_known(x)), *last)
        self.bodies: list[Graph] = []

    @contextmanager
    def body(self) -> Iterator[tuple[Graph, list[Value], list[Value]]]:
        """A new graph, and its stand-ins for what is carried and for what is captured."""
        graph = Graph([Value(Parameter(), (), x.shape, x.dtype) for x in self._inputs], [])
        inner = dict(zip(self._inputs[self._count :], graph.inputs[self._count :], strict=True))
        token = _bodies.set((*_bodies.get(), graph))
        try:
            yield graph, graph.inputs[: self._count], [inner.get(x, x) for x in self._captured]
        finally:
            _bodies.reset(token)
        self.bodies.append(graph)

    def results(self, make: Callable[[tuple[Graph, ...], int], ControlFlow]) -> list[Value]:
        call = Value(make(tuple(self.bodies), self._count), self._inputs, (0,), DType.UINT8)
        carried = enumerate(self._inputs[: self._count])
        return [Value(CallResult(n), (call,), x.shape, x.dtype) for n, x in carried]


def _update(graph: Graph, targets: Values, values: Values) -> None:
    for target, value in zip(targets, values, strict=True):
        if (target.shape, target.dtype) != (value.shape, value.dtype):
            raise UnsupportedError(f"it turns a {target} into a {value}")
        graph.updates[target] = value


def _truth(value: Value) -> Value:
    return reshape(convert(value, DType.BOOL), ())


def choose(
    condition: Value,
    results: Sequence[Result],
    captured: Values,
    branches: Sequence[Callable[[Values], Values]],
) -> list[Value]:
    """Only the branch that is taken runs: the first, if `condition` is true."""
    builder = _Builder([*map(_unwritten, results)], captured, _truth(condition))
    for branch in branches:
        with builder.body() as (graph, targets, outer):
            _update(graph, targets, branch(outer))
    return builder.results(If)


def loop_while(
    first: Values,
    captured: Values,
    test: Callable[[Values, Values], Value],
    body: Callable[[Values, Values], Values],
) -> list[Value]:
    builder = _Builder([*first, _unwritten(Result((), DType.BOOL))], captured)
    with builder.body() as (graph, (*carried, condition), outer):
        _update(graph, [condition], [_truth(test(carried, outer))])
    with builder.body() as (graph, (*carried, _), outer):
        _update(graph, carried, body(carried, outer))
    return builder.results(While)[:-1]


def scan(
    count: Index,
    first: Values,
    stacks: Sequence[Result],
    captured: Values,
    body: Callable[[Index, Values, Values], Values],
    *,
    reverse: bool = False,
) -> list[Value]:
    """`body(turn, carried, captured)` gives the next carried values, and then a row of each stack.

    The results are the last carried values, and then the stacks.
    """
    # With a bound of 0, a counter would not stay a symbol.
    counter = Counter(f"turn{len(_bodies.get())}", 0, max(ix.upper(count) - 1, 1))
    turn = count - 1 - counter if reverse else counter

    def place(row: Value, *i: Index) -> tuple[Shape, Scalar, Scalar]:
        return (turn, *i), at(row, *i), sc.TRUE

    builder, split = _Builder([*first, *map(_unwritten, stacks)], captured), len(first)
    with builder.body() as (graph, targets, outer):
        values = body(turn, targets[:split], outer)
        rows = zip(targets[split:], values[split:], strict=True)
        filled = (scatter(stack, row.shape, partial(place, row)) for stack, row in rows)
        _update(graph, targets, [*values[:split], *filled])
    return builder.results(partial(Repeat, count=count, counter=counter))
