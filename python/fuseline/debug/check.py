"""`fuseline.check`: everything that stands between a model and a target, with nothing built."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fuseline.compiler.assemble import lower
from fuseline.compiler.backends.target import Target
from fuseline.compiler.frontend.capture import check_methods, export_model, module_of
from fuseline.compiler.frontend.example import Example
from fuseline.compiler.frontend.export import already_exported
from fuseline.compiler.frontend.mixed_precision import check_paths
from fuseline.compiler.frontend.torch_patches import compile_turn
from fuseline.compiler.ir.graph import Graph, HostCall, Input, Origin
from fuseline.compiler.ir.weight import Weights, compiling
from fuseline.compiler.pipeline import Settings, implement, optimise
from fuseline.debug.verify import Finding
from fuseline.errors import FuselineError


@dataclass(frozen=True)
class Check:
    target: str
    problems: list[Finding]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        if self.ok:
            return f"All of the model runs natively on {self.target}."
        return "\n".join(
            [
                f"These stand between the model and {self.target}:",
                *(f"  {x}" for x in self.problems),
            ]
        )


def _lacking(graph: Graph, target: Target) -> Iterator[tuple[Origin, str]]:
    for value in dict.fromkeys([*graph.inputs, *graph.nodes()]):
        if isinstance(value.op, HostCall):
            yield value.origin, "it has no kernel, so PyTorch would have to run it"
        elif value.dtype in target.lacks and not value.is_view and value.inputs:
            yield value.origin, f"{target.name} has no {value.dtype}"
        elif value.dtype in target.lacks and isinstance(value.op, Input):
            yield Origin(f"input '{value.op.name}'"), f"{target.name} has no {value.dtype}"


def check(model: Any, examples: Mapping[str, Example], target: Target, settings: Settings) -> Check:
    given = already_exported(model)  # a mistake in the call itself is raised, and not listed
    if given is None:
        paths = [x for x, _ in module_of(model).named_modules(remove_duplicate=False)]
        check_methods(model, examples)
    else:
        model, paths = given, [x.fqn for x in given.module_call_graph]
    check_paths(settings.keep_float32, paths)
    refused: list[tuple[Origin, str]] = []
    found: list[tuple[Origin, str]] = []
    try:
        exported = export_model(model, examples, settings.dtype, settings.keep_float32)
        with compile_turn(), compiling(Weights(exported.parameters.values)):
            module = optimise(exported.module(settings.extensions.matcher, refused), settings)
            for graph in module.graphs():
                implement(graph, target, settings.extensions, {})
                found += (x for x in _lacking(graph, target) if x[0] not in dict(refused))
            values = (x for graph in module.graphs() for x in graph.nodes())
            if not refused and not any(x.dtype in target.lacks for x in values):
                with warnings.catch_warnings(action="ignore"):
                    lower(module, target)  # which meets the target's other limits
    except FuselineError as error:
        found.append((Origin("the model"), str(error).rstrip(".")))
    each = (
        Finding(x.module, x.operator, x.source, problem.rstrip("."))
        for x, problem in (*refused, *found)
    )
    return Check(target.name, list(dict.fromkeys(each)))
