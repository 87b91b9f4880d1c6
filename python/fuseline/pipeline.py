"""The way through the compiler, from a model to a flat program."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fuseline.backends.backend import Backend
from fuseline.errors import FuselineError, FuselineWarning
from fuseline.frontend.capture import Captured
from fuseline.frontend.torch_patches import compile_lock
from fuseline.frontend.variants import Variant
from fuseline.ir import index as ix
from fuseline.ir.graph import Graph, HostCall
from fuseline.ir.index import Shape
from fuseline.plugins.choice import Chooser
from fuseline.program.assemble import Assembler, Method
from fuseline.program.blobs import Blobs
from fuseline.program.flat import FlatProgram
from fuseline.runtime import Device
from fuseline.runtime.report import operator_names
from fuseline.steps import Config, in_order, run_steps
from fuseline.steps.quantize import BITS
from fuseline.tuning import tune

_BITS = {"int8": 8, "int4": 4}


@dataclass
class Settings:
    """The options of a compile, checked before any work is done."""

    dtype: torch.dtype | None = None
    quantize: str | None = None
    fallback: str = "error"
    steps: Sequence[Any] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    tune_on: Sequence[Device] = ()  # a device for each target, if there is to be tuning

    def __post_init__(self) -> None:
        if self.dtype not in (None, torch.float32, torch.float16, torch.bfloat16):
            raise FuselineError(
                f"dtype must be torch.float16, bfloat16 or float32, not {self.dtype!r}."
            )
        if self.quantize not in (None, *_BITS):
            raise FuselineError(f'quantize must be "int8", "int4" or None, not {self.quantize!r}.')
        if self.fallback not in ("torch", "error"):
            raise FuselineError(f'fallback must be "torch" or "error", not {self.fallback!r}.')
        if not isinstance(self.steps, list | tuple):
            raise FuselineError(f"steps must be a list: [{self.steps!r}].")
        if not isinstance(self.options, Mapping) or BITS in self.options:
            raise FuselineError('options must be a dict such as {"my_step.threshold": 0.1}.')
        self.ordered = in_order(self.steps)


def compile_methods(
    methods: Mapping[str, Captured], backends: Sequence[Backend], settings: Settings
) -> FlatProgram:
    """One program whose methods share weights and state, with a variant for each backend."""
    with compile_lock:
        return _compile_methods(methods, backends, settings)


def _compile_methods(
    methods: Mapping[str, Captured], backends: Sequence[Backend], settings: Settings
) -> FlatProgram:
    config = Config({**settings.options, BITS: _BITS.get(settings.quantize or "")})
    chooser = Chooser(config.get("fuseline.language"))
    for variant in (x for method in methods.values() for x in method.variants):
        run_steps(variant.graph, settings.ordered, config)
    config.refuse_unread(settings.ordered)

    blobs, variants, warned = Blobs(), [], set[str]()
    for n, backend in enumerate(backends):
        assembler = Assembler(blobs, has_branches=backend.has_branches)
        backend.shares_weights = sum(len(x.variants) for x in methods.values()) > 1
        for name, method in methods.items():
            own = [Variant(x.guard, x.graph.clone()) for x in method.variants]
            graphs = [x.graph for x in own]
            tuned = tune(graphs, chooser, settings.tune_on[n]) if settings.tune_on else {}
            for graph in graphs:
                chooser.implement(graph, backend, tuned)
            _review_fallbacks(graphs, warned, allowed=settings.fallback == "torch")
            assembler.add(_lowered(name, replace(method, variants=own), backend))
        variants.append(assembler.finish(backend.target, backend.arch, backend.bundle))
    records = {name: build for method in methods.values() for name, build in method.records.items()}
    return FlatProgram({"variants": variants}, blobs.all, records)


def _lowered(name: str, method: Captured, backend: Backend) -> Method:
    """The steps of all the variants, each under its guard, with the ports of the general one."""
    steps, requires = [], []
    for variant in method.variants:
        graph, guard = variant.graph, variant.guard
        steps += [step if guard == 1 else {**step, "guard": guard} for step in backend.lower(graph)]
        requires += [(ix.maximum(x, 1 - guard), why) for x, why in graph.requires]
    outputs = [replace(x, shape=_shape(method.variants, n)) for n, x in enumerate(graph.outputs)]
    return Method(name, replace(graph, requires=requires, outputs=outputs), steps, method.call)


def _shape(variants: Sequence[Variant], output: int) -> Shape:
    """That of whichever variant runs."""
    *special, general = (variant.graph.outputs[output].shape for variant in variants)
    return tuple(
        size
        + ix.total(x.guard * (other[d] - size) for x, other in zip(variants, special, strict=False))
        for d, size in enumerate(general)
    )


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
        warnings.warn(message, FuselineWarning, stacklevel=6)
