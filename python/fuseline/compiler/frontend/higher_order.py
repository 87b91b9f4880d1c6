"""`torch.cond`, `while_loop`, `scan` and `map`, as control flow of the program's own."""

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from fuseline.compiler.frontend.constant_folding import Constants
from fuseline.compiler.frontend.fallback import Fallback, needs_pytorch
from fuseline.compiler.frontend.python_state.dry_run import is_random
from fuseline.compiler.ir.build import at, loop
from fuseline.compiler.ir.deferred import ITEMS, Deferred
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ops import control_flow
from fuseline.compiler.ops.constants import filled
from fuseline.compiler.ops.control_flow import Values
from fuseline.compiler.ops.random_bits import drawing_from, new_key, next_key
from fuseline.compiler.ops.registry import Result, UnsupportedError

NAMES = "cond", "while_loop", "scan", "map_impl"

Run = Callable[[GraphModule, list[Any]], Any]


def _values_in(x: Any) -> list[Value]:
    if isinstance(x, Deferred):
        return _values_in(x.args)
    if isinstance(x, list | tuple):
        return [value for part in x for value in _values_in(part)]
    return [x] if isinstance(x, Value) else []


def draws(node: Node) -> bool:
    """Whether it, or a graph that it runs, makes random numbers. Dropout does not, in eval mode."""
    if node.op == "get_attr":
        found = operator.attrgetter(str(node.target))(node.graph.owning_module)
        return isinstance(found, GraphModule) and any(map(draws, found.graph.nodes))
    if is_random(node.target):
        return not any(part in str(node.target) for part in ("dropout", "lstm", "gru", "rnn_"))
    return any(draws(x) for x in node.all_input_nodes if x.op == "get_attr")


def _keys_for(*modules: GraphModule) -> list[Value]:
    """A key for their random numbers, if they have any."""
    return [new_key()] if any(draws(x) for module in modules for x in module.graph.nodes) else []


def _with_values(operands: Sequence[Any], values: Values) -> list[Any]:
    """With these in place of their own, in order."""
    new = iter(values)

    def inner(x: Any) -> Any:
        if isinstance(x, Deferred):
            return replace(x, args=tuple(map(inner, x.args)))
        return next(new) if isinstance(x, Value) else x

    return [*map(inner, operands)]


class HigherOrder:
    """Its methods raise UnsupportedError where PyTorch has to run the whole operator."""

    def __init__(self, run: Run, constants: Constants, fallback: Fallback) -> None:
        self._run, self._constants, self._fallback = run, constants, fallback

    def lower(self, name: str, args: Sequence[Any], example: Any) -> list[Any]:
        if any(map(needs_pytorch, tree_leaves(args))):
            raise UnsupportedError("it takes what only PyTorch can hold")
        results: list[Any] = getattr(self, f"_{name}")(tree_leaves(example), *args)
        return results

    def _tensor(self, x: Any, dtype: DType = DType.INT64) -> Value:
        """A number is a tensor with no axes."""
        if needs_pytorch(x) or x is None:
            raise UnsupportedError("it gives what only PyTorch can hold")
        if isinstance(x, torch.Tensor):
            return self._constants(x)
        return x if isinstance(x, Value) else filled(Result((), dtype), x)

    def _results(self, module: GraphModule, inputs: list[Any], keys: Values) -> list[Value]:
        with drawing_from(*keys) if keys else nullcontext():
            return [*map(self._tensor, tree_leaves(self._run(module, inputs)))]

    def _planned(self, examples: Sequence[Any]) -> list[Result]:
        found = [Result(*x) for x in map(self._fallback.planned, examples) if x]
        if len(found) < len(examples):
            raise UnsupportedError("the size of a result depends on the data")
        return found

    def _cond(self, examples: list[Any], condition: Any, *args: Any) -> list[Value]:
        *branches, operands = args
        values = _values_in(operands)

        def branch(module: GraphModule, captured: Values) -> list[Value]:
            return self._results(module, _with_values(operands, captured), captured[len(values) :])

        return control_flow.choose(
            self._tensor(condition, DType.BOOL),
            self._planned(examples),
            [*values, *_keys_for(*branches)],
            [partial(branch, module) for module in branches],
        )

    def _while_loop(self, examples: list[Any], *args: Any) -> list[Any]:
        test, body, first, operands = args
        is_int = [isinstance(x, int | torch.SymInt) for x in examples]
        self._planned([x for x, number in zip(examples, is_int, strict=True) if not number])

        def as_given(values: Values) -> list[Any]:
            pairs = zip(values, is_int, strict=True)
            return [Deferred(ITEMS[0], (x,), int) if number else x for x, number in pairs]

        count = len(first)

        def run(module: GraphModule, carried: Values, captured: Values) -> list[Value]:
            inputs = as_given(carried[:count]) + _with_values(operands, captured)
            keys = carried[count:]
            own = keys if module is test else [*map(next_key, keys)]
            following = (next_key(x) for x in own if module is body)
            return [*self._results(module, inputs, own), *following]

        results = control_flow.loop_while(
            [*map(self._tensor, first), *_keys_for(test, body)],
            _values_in(operands),
            lambda *given: run(test, *given)[0],
            partial(run, body),
        )
        return as_given(results[:count])

    def _scan(self, examples: list[Any], *args: Any) -> list[Value]:
        module, first, sequences, operands = args
        sequences = [*map(self._tensor, sequences)]
        if not sequences or sequences[0].shape[0] == 0:
            raise UnsupportedError("it has no turns")

        def body(turn: Index, carried: Values, captured: Values) -> list[Value]:
            rows = [
                loop(x.shape[1:], x.dtype, partial(at, x, turn)) for x in captured[: len(sequences)]
            ]
            others, own = _with_values(operands, captured[len(sequences) :]), carried[len(first) :]
            results = self._results(module, [*carried[: len(first)], *rows, *others], own)
            return [*results[: len(first)], *map(next_key, own), *results[len(first) :]]

        keys = _keys_for(module)
        results = control_flow.scan(
            sequences[0].shape[0],
            [*map(self._tensor, first), *keys],
            self._planned(examples)[len(first) :],
            [*sequences, *_values_in(operands)],
            body,
        )
        return [*results[: len(first)], *results[len(first) + len(keys) :]]

    def _map_impl(self, examples: list[Any], module: GraphModule, *args: Any) -> list[Value]:
        return self._scan(examples, module, [], *args)
