"""Recurrent layers: one product for all the inputs, then a loop with one for each step's state."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fuseline.compiler.ir.build import at, loop
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply
from fuseline.compiler.ops.activations import relu, sigmoid
from fuseline.compiler.ops.control_flow import Values, scan
from fuseline.compiler.ops.joining import cat, stack
from fuseline.compiler.ops.matmul import linear
from fuseline.compiler.ops.norms import dropout
from fuseline.compiler.ops.pointwise import elementwise
from fuseline.compiler.ops.registry import Result, UnsupportedError, lowers
from fuseline.compiler.ops.views import narrow, replaced, transpose

Cell = Callable[[Value, Value, list[Value]], list[Value]]  # both projections, and the state
_MOST_UNROLLED = 8  # steps; a loop would cost these a few dispatches more
_tanh = partial(apply, "tanh")


def _gates(x: Value, count: int) -> list[Value]:
    width = x.shape[-1] // count
    return [narrow(x, -1, n * width, width) for n in range(count)]


def _each(formula: Callable[..., Scalar], *parts: Value) -> Value:
    return elementwise(Result(parts[0].shape, parts[0].dtype), formula, *parts)


def _lstm(x: Value, h: Value, state: list[Value]) -> list[Value]:
    i, f, g, o = _gates(_each(lambda a, b: a + b, x, h), 4)
    c = _each(lambda i, f, g, c: sigmoid(f) * c + sigmoid(i) * _tanh(g), i, f, g, state[1])
    return [_each(lambda o, c: sigmoid(o) * _tanh(c), o, c), c]


def _gru(x: Value, h: Value, state: list[Value]) -> list[Value]:
    def formula(old: Scalar, *gates: Scalar) -> Scalar:
        xr, xz, xn, hr, hz, hn = gates
        new = _tanh(xn + sigmoid(xr + hr) * hn)
        return new + sigmoid(xz + hz) * (old - new)

    return [_each(formula, state[0], *_gates(x, 3), *_gates(h, 3))]


def _plain(activation: Callable[[Scalar], Scalar], x: Value, h: Value, _: Any) -> list[Value]:
    return [_each(lambda a, b: activation(a + b), x, h)]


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
        h, *others = cell(_row(inputs, turn), _project(old[0], weight, *biases), list(old))
        h = _project(h, *projections) if projections else h
        return [h, *others, h]

    steps, captured = inputs.shape[0], [inputs, *weights]
    if not isinstance(steps, int) or steps > _MOST_UNROLLED:
        outputs = Result((steps, *state[0].shape), state[0].dtype)
        return scan(steps, state, [outputs], captured, step, reverse=reverse)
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


lowers("lstm.input")(partial(_layers, _lstm))
lowers("gru.input")(partial(_layers, _gru))
lowers("rnn_tanh.input")(partial(_layers, partial(_plain, _tanh)))
lowers("rnn_relu.input")(partial(_layers, partial(_plain, relu)))
