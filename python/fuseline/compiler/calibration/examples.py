"""Calibrating an exported model on calls of its methods. The model's own state does not change."""

import math
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from fuseline.compiler.calibration import Calibration, Samples, calibrated
from fuseline.compiler.frontend.capture import ExportedModel, arguments_of
from fuseline.compiler.frontend.example import Example
from fuseline.compiler.frontend.program_importer import inputs_of
from fuseline.compiler.frontend.pytree_nodes import registering
from fuseline.compiler.ops.weight_formats import BlockFormat
from fuseline.errors import FuselineError, FuselineWarning
from fuseline.format.flat import Json

Call = tuple[ExportedProgram, list[Any]]
_TRIALS, _HELD_OUT = 4, 8  # The error is measured on so many of a user's calls, or one in so many.


def as_example(call: Any) -> Example:
    if isinstance(call, Example):
        return call
    if isinstance(call, Mapping):
        return Example((), {**call})
    return Example(call if isinstance(call, tuple) else (call,))


def _examples(given: Any, methods: Sequence[str]) -> list[tuple[str, Example]]:
    by_method = given if isinstance(given, Mapping) else {methods[0]: given}
    found = []
    for name, calls in by_method.items():
        if name not in methods:
            raise FuselineError(f"calibrate names '{name}', and the methods are {[*methods]}.")
        found += [(name, as_example(x)) for x in calls]
    return found


def _call(model: ExportedModel, name: str, example: Example) -> Call:
    importer = model.importers()[name]
    with registering(arguments_of({name: example})):
        return importer.program, importer.ordered(example.args, example.kwargs or {})


def _split(calls: Sequence[Call]) -> tuple[list[Call], list[Call]]:
    """Those to fit and those to measure on. A method's only call has to be both."""
    fitted, trials = list[Call](), list[Call]()
    for program in dict.fromkeys(x for x, _ in calls):
        own = [x for x in calls if x[0] is program]
        count = min(-(-len(own) // _HELD_OUT), _TRIALS)
        fitted += own[:-count] or own
        trials += own[-count:]
    return fitted, trials


def _run(program: ExportedProgram, arguments: list[Any]) -> Any:
    nodes, given = program.graph.find_nodes(op="placeholder"), inputs_of(program, arguments, {})
    placed = (
        x.to(node.meta["val"].device) if isinstance(x, Tensor) else x
        for node, x in zip(nodes, given, strict=True)
    )
    gpus = {
        x.device
        for x in tree_leaves([y.meta.get("val") for y in program.graph.nodes])
        if isinstance(x, Tensor) and x.is_cuda
    }
    with torch.random.fork_rng(gpus):
        return program.graph_module(*placed)


def _refuse_loops(calls: Sequence[Call]) -> None:
    for program, _ in calls:
        graphs = (x.graph for x in program.graph_module.modules() if isinstance(x, GraphModule))
        if any(
            "while_loop" in str(x.target)
            for graph in graphs
            for x in graph.nodes
            if x.op == "call_function"
        ):
            raise FuselineError("its while_loop may not end on an example. Give calibrate calls.")


def _relative_error(original: Any, rounded: Any) -> Json:
    """The largest among the results, if any is a float."""
    errors = []
    for x, y in zip(tree_leaves(original), tree_leaves(rounded), strict=True):
        if isinstance(x, Tensor) and x.is_floating_point() and x.shape == y.shape:
            x, y = (each.double().where(x.isfinite(), 0) for each in (x, y))  # noqa: PLW2901
            errors.append(float((y - x).norm() / x.norm()))
    finite = [*filter(math.isfinite, errors)]
    return {"relative_error": max(finite)} if finite else {}


def calibrate_on_examples(
    model: ExportedModel,
    examples: Mapping[str, Example],
    format: BlockFormat,
    given: Any,
    gpu: str | None,
) -> Calibration | None:
    """`given` is the option: True for the examples, False for none, or else the user's calls."""
    is_own = not isinstance(given, bool)
    try:
        chosen = _examples(given, [*examples]) if is_own else [*examples.items()]
        calls = [_call(model, *x) for x in chosen]
        if not is_own:
            _refuse_loops(calls)
        fitted, trials = _split(calls)
        runs = [partial(_run, *x) for x in fitted] if given else []
        is_held_out = len(fitted) + len(trials) == len(calls)
        samples = Samples(runs, lambda: [_run(*x) for x in trials], _relative_error, is_held_out)
        described = [(str(x.graph), y) for x, y in calls]
        recipe = (described, model.narrow_to, model.keep_float32) if given else None
        return calibrated(model.parameters, format, gpu, lambda: samples, recipe)
    except Exception as error:  # of any operator, on what may be a placeholder
        cause = f"PyTorch cannot run the model to calibrate it: {error}"
        if is_own:
            raise FuselineError(
                f"{cause}\nEach of calibrate's calls is like an example."
            ) from error
        if given:
            warnings.warn(f"{cause}\nIts weights are rounded plainly.", FuselineWarning, 3)
        return None
