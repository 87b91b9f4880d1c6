"""The way through the compiler, from an exported model to a program."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram

from fuseline.compiler import cache
from fuseline.compiler.assemble import assemble, lower
from fuseline.compiler.backends.notes import IN_FP8
from fuseline.compiler.backends.target import Target
from fuseline.compiler.blobs import Blobs
from fuseline.compiler.calibration import Calibration
from fuseline.compiler.calibration.examples import calibrate_on_examples
from fuseline.compiler.compiled import Compiled
from fuseline.compiler.extensions import Candidate, Extensions
from fuseline.compiler.frontend.capture import ExportedModel, export_model
from fuseline.compiler.frontend.example import Example
from fuseline.compiler.frontend.quantized_weights import kinds_of_codes
from fuseline.compiler.frontend.torch_patches import compile_turn
from fuseline.compiler.ir.graph import Graph, HostCall, Template, Value
from fuseline.compiler.ir.module import Module
from fuseline.compiler.ir.weight import Weight, Weights, compiling, current_weights
from fuseline.compiler.ops.weight_formats import FORMATS
from fuseline.compiler.passes import built_in_passes, run_late_passes, run_passes
from fuseline.compiler.tuning import tune
from fuseline.errors import FuselineError, FuselineWarning
from fuseline.format.flat import Json
from fuseline.format.steps import json_bodies
from fuseline.native.device import Device
from fuseline.progress import track
from fuseline.runtime.report import operator_names


@dataclass
class Settings:
    """The options of a compile, checked before any work is done."""

    dtype: torch.dtype | None = None
    quantize: str | None = None
    fallback: str = "error"
    keep_float32: Sequence[str] = ()
    extensions: Extensions = field(default_factory=Extensions)
    tune_on: Sequence[Device] = ()  # a device for each target, if there is to be tuning
    calibrate: Any = True
    fp8_products: bool = False  # whether a target may round the rows of FP8 weights too

    def __post_init__(self) -> None:
        self.fp8_products |= self.quantize == "fp8"
        if self.dtype not in (None, torch.float32, torch.float16, torch.bfloat16):
            raise FuselineError(
                f"dtype must be torch.float16, bfloat16 or float32, not {self.dtype!r}."
            )
        if self.quantize not in (None, *FORMATS):
            raise FuselineError(
                f'quantize must be "int8", "int4", "fp8" or None, not {self.quantize!r}.'
            )
        if not isinstance(self.calibrate, bool):
            if not (isinstance(self.calibrate, list | tuple | Mapping) and self.calibrate):
                raise FuselineError(
                    "calibrate must be True, False, or a list of inputs with at least one in it."
                )
            if self.quantize is None:
                raise FuselineError('calibrate is for quantised weights: give quantize="int4" too.')
        elif self.quantize == "int8":  # whose plain rounding loses next to nothing
            self.calibrate = False
        if self.fallback not in ("torch", "error"):
            raise FuselineError(f'fallback must be "torch" or "error", not {self.fallback!r}.')
        if isinstance(self.keep_float32, str):
            raise FuselineError(
                f"keep_float32 must be a list of module paths: [{self.keep_float32!r}]."
            )

    def for_model(self, model: Any) -> "Settings":
        """What its maker has quantised stays as it is, with all that they left plain."""
        kinds = kinds_of_codes(model) if isinstance(model, torch.nn.Module) else set()
        if not kinds or self.quantize is None:
            return self
        if self.quantize != "fp8" or "fp8" not in kinds:
            listed = " and ".join(sorted(kinds))
            raise FuselineError(f"the model's weights are in {listed} already: leave quantize out.")
        return replace(self, quantize=None, calibrate=False)


def compile_model(
    model: ExportedModel,
    targets: Sequence[Target],
    settings: Settings,
    make_module: Callable[[], Module] | None = None,
    recipe: object = None,
    calibration: Calibration | None = None,
) -> Compiled:
    """`make_module` may stand in for the plain import. The cache then knows it by `recipe`."""

    def compiled() -> Compiled:
        module = make_module() if make_module else model.module(settings.extensions.matcher)
        return compile_module(module, targets, settings)

    key = None
    if settings.extensions.is_empty and not settings.tune_on:
        places = [(x.name, x.arch, x.units) for x in targets]
        rounding = settings.quantize, settings.fp8_products
        key = cache.key_of(model, (places, rounding, settings.fallback, recipe))
    weights = Weights(model.parameters.values, targets[0].gpu)
    if calibration is not None and calibration.codes:
        weights.calibrated = Weights(calibration, weights.gpu)
    with compile_turn(), compiling(weights):
        result = cache.recall_or(key, compiled)
    for variant in result.header["variants"] if settings.quantize else ():
        in_fp8 = any(_multiplies_in_fp8(x["steps"]) for x in variant["methods"])
        variant["quantization"] = {"calibrated": 0}
        if calibration is not None:
            variant["quantization"] = calibration.findings_for(result.recipes.values(), in_fp8)
    result.records = model.records()
    return result.build_kernels()


def _multiplies_in_fp8(steps: list[Json]) -> bool:
    own = any(x.get("notes", {}).get("weights") == IN_FP8 for x in steps)
    return own or any(_multiplies_in_fp8(body) for x in steps for body in json_bodies(x))


def compile_with_examples(
    model: Any, examples: Mapping[str, Example], targets: Sequence[Target], settings: Settings
) -> tuple[ExportedModel, Compiled]:
    settings = settings.for_model(model)
    exported = export_model(model, examples, settings.dtype, settings.keep_float32)
    calibration = None
    if isinstance(model, ExportedProgram) and model.example_inputs:
        own = Example(*model.example_inputs)
        examples = {name: x if x.args or x.kwargs else own for name, x in examples.items()}
    if format := FORMATS.get(settings.quantize or ""):
        with compile_turn():
            given = format, settings.calibrate, targets[0].gpu
            calibration = calibrate_on_examples(exported, examples, *given)
    return exported, compile_model(exported, targets, settings, calibration=calibration)


def compile_module(module: Module, targets: Sequence[Target], settings: Settings) -> Compiled:
    """A variant for each target, on the current weights. Its kernels are not built yet."""
    module, blobs, variants, warned = optimise(module, settings), Blobs(), [], set[str]()
    for n, target in enumerate(targets):
        own = module.clone()
        graphs, extensions = own.graphs(), settings.extensions
        tuned = tune(graphs, extensions, settings.tune_on[n]) if settings.tune_on else {}
        for graph in graphs:
            implement(graph, target, extensions, tuned)
        _review_fallbacks(graphs, warned, allowed=settings.fallback == "torch")
        variants.append(assemble(own, lower(own, target), target, blobs))
    return Compiled({"variants": variants}, blobs.all, current_weights())


def optimise(module: Module, settings: Settings) -> Module:
    """Runs the passes. If graphs would each keep their own form of a weight, they run again."""
    format = FORMATS.get(settings.quantize or "")
    passes = settings.extensions.passes(built_in_passes(format, settings.fp8_products))
    weights, shared = current_weights(), frozenset[Weight]()
    assumed = dict(weights.assumptions)
    while True:
        result = module.clone() if module.graphs()[1:] else module
        result.share(shared)
        for graph in track(result.graphs(), "Optimising"):
            run_passes(graph, passes)
        forms = result.forms() if result is not module else {}
        if not (split := {leaf for leaf, each in forms.items() if len(set(each)) > 1} - shared):
            break
        shared, weights.assumptions = shared | split, dict(assumed)
    settings.extensions.after_passes()
    if result is not module:
        result.share(frozenset(leaf for leaf, each in forms.items() if each[1:]))
        result.merge_constants()
    for graph in result.graphs():
        run_late_passes(graph)
    return result


def implement(
    graph: Graph, target: Target, extensions: Extensions, tuned: Mapping[Value, Candidate]
) -> None:
    """Gives each template to the candidate that won, or else to its default."""

    def implemented(value: Value) -> Value | None:
        if not isinstance(value.op, Template):
            return None
        return (tuned.get(value) or extensions.candidates(value, target)[0]).implement(
            value, target
        )

    graph.transform(implemented)


def _review_fallbacks(graphs: Sequence[Graph], warned: set[str], *, allowed: bool) -> None:
    """Refuse, or warn of, the operators that PyTorch would have to run."""
    calls = [x for graph in graphs for x in graph.nodes() if isinstance(x.op, HostCall)]
    if calls and not allowed:
        listed = "".join(f"\n  {origin}" for origin in dict.fromkeys(x.origin for x in calls))
        raise FuselineError(
            f'these operators have no kernel:{listed}\nWith fallback="torch" PyTorch runs them.'
        )
    names = ", ".join(operator_names(x.op.call for x in calls if isinstance(x.op, HostCall)))
    if calls and names not in warned:
        warned.add(names)
        message = f"PyTorch will run these operators, which have no kernel: {names}"
        warnings.warn(message, FuselineWarning, stacklevel=1)
