"""The programs of one module: one for each set of arguments."""

import inspect
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fuseline import api
from fuseline.compiler.calibration.examples import as_example
from fuseline.compiler.frontend.example import Example
from fuseline.compiler.frontend.export import with_signature_of
from fuseline.compiler.frontend.pytree_nodes import registering
from fuseline.compiler.pipeline import Settings
from fuseline.dropin.axes import Bounds, DynamicAxis, dynamic_axes, dynamic_shapes
from fuseline.dropin.calls import Binder, Call
from fuseline.errors import FuselineError, FuselineWarning, suggestion
from fuseline.format.sizes import evaluate
from fuseline.native.device import resolve_device
from fuseline.program import Program

_MOST_PROGRAMS = 8  # each has its own weights
_MOST_SHAPES = 4096  # for which the program is remembered


def check_options(options: Mapping[str, Any]) -> None:
    """Now, and not at the first call."""
    each = inspect.signature(api.compile).parameters.values()
    known = {x.name for x in each if x.kind is x.KEYWORD_ONLY} - {"dynamic_shapes", "methods"}
    if unknown := options.keys() - known:
        hint = suggestion(min(unknown), [*known, "max_batch", "max_length"])
        raise FuselineError(f"accelerate has no option '{min(unknown)}'.{hint}")
    names = options.keys() & {"dtype", "quantize", "calibrate", "fallback", "keep_float32"}
    Settings(**{name: options[name] for name in names})
    if options.get("device") is not None:
        resolve_device(str(options["device"]))


def _fits(program: Program, shapes: Sequence[torch.Size]) -> bool:
    method, sizes = program.methods.default()._header, {}
    for x in (x for x in method["symbols"] if "input" in x):
        sizes[x["name"]] = size = (shapes[x["input"]][x["axis"]] - x["offset"]) // x["scale"]
        if not x["min"] <= size <= x["max"]:
            return False
    due = [tuple(evaluate(size, sizes) for size in port["shape"]) for port in method["inputs"]]
    return due == [*shapes] and all(evaluate(x["holds"], sizes) > 0 for x in method["requires"])


def _check_bounds(call: Call, axes: Sequence[DynamicAxis], programs: Sequence[Program]) -> None:
    for x in (x for x in axes if x.size > x.bound):
        sizes = (program.inputs[x.tensor].shape[x.axis] for program in programs)
        if x.is_certain or any(isinstance(size, tuple) for size in sizes):
            raise FuselineError(
                f"input '{call.name_of(x.tensor)}' has the size {x.size} on axis {x.axis}, and "
                f"{x.option} is {x.bound}.\nGive accelerate a {x.option} of {x.size} or more."
            )


def _bare_forward(model: nn.Module, call: Call) -> nn.Module:
    """Without its own hooks, which run around the program, and with each keyword declared.

    Export cannot match dynamic shapes to the arguments if one of them goes into `**kwargs`.
    """
    model._forward_hooks.clear()
    model._forward_pre_hooks.clear()
    signature = inspect.signature(model.forward)
    if extra := [x for x in call.kwargs if x not in signature.parameters]:
        declared = [x for x in signature.parameters.values() if x.kind is not x.VAR_KEYWORD]
        if len(declared) < len(signature.parameters):
            declared += [inspect.Parameter(x, inspect.Parameter.KEYWORD_ONLY) for x in extra]
            model.forward = forward = with_signature_of(model.forward, model.forward)
            forward.__signature__ = signature.replace(parameters=declared)
    return model


def _calls_like(call: Call, model: nn.Module, given: Sequence[Any]) -> list[Example]:
    """Those that suit its program. The rest are for another, or for `generate`."""
    binder = Binder(inspect.signature(model.forward))
    examples = (as_example(x) for x in given if not isinstance(x, str | list))
    calls = (binder.bind(tuple(x.args), dict(x.kwargs or {})) for x in examples)
    return [Example(x.args, x.kwargs) for x in calls if x.signature == call.signature]


class Programs:
    """Any thread may `find`. The rest is for one at a time."""

    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        self._programs: dict[Program, Hashable] = {}  # with its signature, the oldest first
        self._by_shapes: dict[Hashable, Program] = {}
        self._compiles = 0

    def find(self, call: Call) -> Program | None:
        return self._by_shapes.get((call.signature, call.shapes))

    def clear(self) -> None:
        self._programs, self._by_shapes = {}, {}

    def search(self, call: Call) -> Program | None:
        """For sizes that have not been seen."""
        alike = [x for x, signature in self._programs.items() if signature == call.signature]
        if (found := next((x for x in alike if _fits(x, call.shapes)), None)) is None:
            _check_bounds(call, [*dynamic_axes(call.tensors, self._bounds)], alike)
            return None
        if len(self._by_shapes) >= _MOST_SHAPES:
            self._by_shapes = {}
        self._by_shapes[call.signature, call.shapes] = found
        return found

    def compile(
        self, model: Callable[[], nn.Module], call: Call, home: torch.device, options: Any
    ) -> Program:
        """`model` makes a plain copy of the module, with its weights on `home`."""
        if len(self._programs) == _MOST_PROGRAMS:
            del self._programs[next(iter(self._programs))]
            self._by_shapes = {}
        axes = [*dynamic_axes(call.tensors, self._bounds)]
        with registering(given := (call.args, call.kwargs)):
            examples = tree_map_only(Tensor, lambda x: x.detach().to(home, copy=True), given)
            tensors = [x for x in tree_leaves(examples) if isinstance(x, Tensor)]
        options = {**options, "dynamic_shapes": dynamic_shapes(tensors, axes)}
        plain = _bare_forward(model(), call)
        if isinstance(options.get("calibrate"), list | tuple):
            options["calibrate"] = _calls_like(call, plain, options["calibrate"]) or True
        program = api.compile(plain, *examples, **options)
        program._reloader = None  # which keeps some of the weights
        _check_bounds(call, axes, [program])
        if state := [*program.get_state()]:
            raise FuselineError(
                f"the model changes '{state[0]}' in a call, and the module would not show that.\n"
                "Use fuseline.compile, whose program keeps the state."
            )
        self._programs[program] = call.signature
        self._by_shapes[call.signature, call.shapes] = program
        self._compiles += 1
        if self._compiles > _MOST_PROGRAMS:
            message = (
                f"the module has compiled more than {_MOST_PROGRAMS} times. It does so for each "
                "set of arguments, value that is no tensor and size of an image, and after each "
                "change to itself."
            )
            warnings.warn(message, FuselineWarning, stacklevel=1)
        return program
