"""Recurrent layers: one product for all the inputs, then a loop with one for each step's state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop, streamed
from fuseline.compiler.ir.graph import Either, Streaming, Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply
from fuseline.compiler.ops.activations import relu, sigmoid
from fuseline.compiler.ops.constants import filled
from fuseline.compiler.ops.control_flow import Values, scan
from fuseline.compiler.ops.joining import cat, stack
from fuseline.compiler.ops.matmul import linear
from fuseline.compiler.ops.norms import dropout
from fuseline.compiler.ops.registry import Result, UnsupportedError, lowers
from fuseline.compiler.ops.views import narrow, replaced, reshape, transpose

_MOST_UNROLLED = 8  # steps; a loop would cost these a few dispatches more
_tanh = partial(apply, "tanh")

Scalars = Sequence[Scalar]


class Cell(NamedTuple):
    gates: int
    step: Callable[[Scalars, Scalars, Scalars], Scalars]  # both projections and the state: the next


def _lstm(x: Scalars, h: Scalars, state: Scalars) -> Scalars:
    i, f, g, o = (a + b for a, b in zip(x, h, strict=True))
    c = sigmoid(f) * state[1] + sigmoid(i) * _tanh(g)
    return sigmoid(o) * _tanh(c), c


def _gru(x: Scalars, h: Scalars, state: Scalars) -> Scalars:
    new = _tanh(x[2] + sigmoid(x[0] + h[0]) * h[2])
    return [new + sigmoid(x[1] + h[1]) * (state[0] - new)]


def _tanh_cell(x: Scalars, h: Scalars, _: Scalars) -> Scalars:
    return [_tanh(x[0] + h[0])]


def _relu_cell(x: Scalars, h: Scalars, _: Scalars) -> Scalars:
    return [relu(x[0] + h[0])]


@dataclass(frozen=True)
class Recurrence(Streaming):
    """One direction of a layer. Its result has each step's output, and then the last cell state.

    Its inputs are the projected steps `[step, row, gate, unit]`, the weight `[gate, unit, unit]`,
    the bias `[gate, unit]`, and the first state `[part, row, unit]`.
    """

    cell: Cell
    reverse: bool
    elements: tuple[Scalar, ...]

    @property
    def hooks(self) -> tuple[Scalar, ...]:
        return self.elements


def _advanced(cell: Cell, x: Value, h: Value, state: Values) -> list[Value]:
    width = x.shape[-1] // cell.gates

    def formulas(row: Index, unit: Index) -> Scalars:
        xs, hs = ([at(y, row, gate * width + unit) for gate in range(cell.gates)] for y in (x, h))
        return cell.step(xs, hs, [at(y, row, unit) for y in state])

    def output(*i: Index) -> Scalar:
        """It reads the other parts, and so joins their dispatch."""
        first, *rest = formulas(*i)
        known = {y: at(z, *i) for y, z in zip(rest, others, strict=True)}
        return sc.rewrite([first], known=known)[0]

    shape = x.shape[0], width
    others = [loop(shape, x.dtype, lambda *i: formulas(*i)[1]) for _ in state[1:]]
    return [loop(shape, x.dtype, output), *others]


def _on_chip(
    cell: Cell, inputs: Value, state: Values, weights: Values, looped: Values, reverse: bool
) -> list[Value]:
    """The same results as the loop's, from a kernel that keeps the weights, where there is one."""
    (steps, rows, _), width = inputs.shape, state[0].shape[1]
    bias = weights[1] if weights[1:] else filled(Result(weights[0].shape[:1], inputs.dtype), 0)
    given = (
        reshape(inputs, (steps, rows, cell.gates, width)),
        reshape(weights[0], (cell.gates, width, width)),
        reshape(bias, (cell.gates, width)),
        _stacked(list(state)),
    )
    op = Recurrence(cell, reverse, tuple(streamed(x, n) for n, x in enumerate(given)))
    whole = Value(op, given, (steps + len(state) - 1, rows, width), inputs.dtype)
    last = [_row(whole, 0 if reverse else steps - 1), *[_row(whole, steps)] * (len(state) - 1)]
    pairs = zip((*last, narrow(whole, 0, 0, steps)), looped, strict=True)
    return [Value(Either(), (a, b), b.shape, b.dtype) for a, b in pairs]


def _project(x: Value, weight: Value, bias: Value | None = None) -> Value:
    return linear(Result((*x.shape[:-1], weight.shape[0]), x.dtype), x, weight, bias)


def _row(x: Value, n: Index) -> Value:
    return loop(x.shape[1:], x.dtype, partial(at, x, n))


def _stacked(rows: list[Value]) -> Value:
    return stack(Result((len(rows), *rows[0].shape), rows[0].dtype), rows, 0)


def _run(
    cell: Cell, inputs: Value, state: list[Value], weights: list[Value], biased: bool, reverse: bool
) -> list[Value]:
    """One direction of a layer, on its projected inputs. Gives the last state, then all outputs."""

    def step(turn: Index, old: Values, captured: Values) -> list[Value]:
        inputs, weight, *rest = captured
        biases, projections = (rest[:1], rest[1:]) if biased else ([], rest)
        h, *others = _advanced(cell, _row(inputs, turn), _project(old[0], weight, *biases), old)
        h = _project(h, *projections) if projections else h
        return [h, *others, h]

    steps, captured = inputs.shape[0], [inputs, *weights]
    if not isinstance(steps, int) or steps > _MOST_UNROLLED:
        outputs = Result((steps, *state[0].shape), state[0].dtype)
        looped = scan(steps, state, [outputs], captured, step, reverse=reverse)
        projects = len(weights) > 1 + biased
        return looped if projects else _on_chip(cell, inputs, state, weights, looped, reverse)
    seen = {}
    for turn in reversed(range(steps)) if reverse else range(steps):
        *state, seen[turn] = step(turn, state, captured)
    return [*state, _stacked([seen[turn] for turn in range(steps)])]


def _layers(
    cell: Cell, out: Result, x: Value, first: Any, weights: list[Value], *args: Any
) -> list[Value]:
    biased, layers, probability, training, both_ways, batch_first = args
    dropout(out, x, probability * (layers > 1), training)
    x, ways = transpose(x, 0, 1) if batch_first else x, 1 + both_ways
    if x.shape[0] == 0:
        raise UnsupportedError("it has no steps")
    count, finals = len(weights) // (layers * ways), []
    for layer in range(layers):
        results = []
        for way in range(ways):
            number = layer * ways + way
            from_input, *rest = weights[number * count :][:count]
            inputs = _project(x, from_input, rest.pop(1) if biased else None)
            state = [_row(y, number) for y in (first if isinstance(first, list) else [first])]
            *state, outputs = _run(cell, inputs, state, rest, biased, reverse=way == 1)
            results.append(outputs)
            finals.append(state)
        x = cat(Result(replaced(results[0].shape, 2, out.shape[2]), out.dtype), results, 2)
    last = (_stacked(list(parts)) for parts in zip(*finals, strict=True))
    return [transpose(x, 0, 1) if batch_first else x, *last]


lowers("lstm.input")(partial(_layers, Cell(4, _lstm)))
lowers("gru.input")(partial(_layers, Cell(3, _gru)))
lowers("rnn_tanh.input")(partial(_layers, Cell(1, _tanh_cell)))
lowers("rnn_relu.input")(partial(_layers, Cell(1, _relu_cell)))
