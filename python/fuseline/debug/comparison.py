"""One program with extra outputs, held against PyTorch in its own types and in float64."""

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from fuseline.compiler.accuracy import Mismatch, relative_error
from fuseline.compiler.backends.targets import target_for
from fuseline.compiler.frontend.higher_order import draws
from fuseline.compiler.frontend.program_importer import ProgramImporter
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.module import Method, Module
from fuseline.compiler.ops.weight_formats import FORMATS
from fuseline.compiler.pipeline import Settings, compile_module
from fuseline.debug.noise import Disturbance, Noise
from fuseline.debug.reference import Reference
from fuseline.format.flat import FORWARD
from fuseline.native.device import Device
from fuseline.runtime.program import Program

_ANY_OF_EQUALS = ("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode")
_QUANTISED = {"int8": 2.0**-5, "fp8": 2.0**-2, "int4": 2.0**-1}  # a further relative error
_ENOUGH = 32  # elements, for their error not to be luck
_SEVERAL = 8  # elements, for them not all to be near zero by luck
_USELESS = 0.25  # a relative error that is too much even if eager has it too


def producer(node: Node) -> Node:
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def _is_float(node: Node) -> bool | None:
    x = node.meta.get("val")
    return x.is_floating_point() if isinstance(x, torch.Tensor) else None


@dataclass
class Round:
    stored: set[str]  # the nodes that its dispatches write
    peaks: dict[Node, float]
    errors: dict[Node, float] = field(default_factory=dict)
    bad: dict[Node, str] = field(default_factory=dict)
    non_finite: list[Node] = field(default_factory=list)


@dataclass
class Comparator:
    importer: ProgramImporter
    leaves: list[Any]
    device: Device
    settings: Settings
    weights: Mapping[str, torch.Tensor]  # as they were before `dtype` narrowed them

    def __post_init__(self) -> None:
        self.nodes = [x for x in self.importer.program.graph.nodes if x.op == "call_function"]
        self._drawn = {x for x in self.nodes if _is_float(x) is not None and draws(producer(x))}
        # An argmax may rightly turn on a rounding. So it is judged on the program's own input.
        self._decisions = {
            x: floats
            for x in self.nodes
            if _is_float(x) is False
            and x not in self._drawn
            and (floats := [*filter(_is_float, producer(x).all_input_nodes)])
        }

    def _run(self, wanted: set[Node]) -> tuple[dict[Node, torch.Tensor], set[str]]:
        graph, found = self.importer.graph(), self.importer.results
        values = ((x, found[x]) for x in self.importer.program.graph.nodes if x in wanted)
        taps = {x: y for x, y in values if isinstance(y, Value) and not y.is_held}
        graph.outputs = list(taps.values())
        tensors = [x.clone() for x in self.leaves if isinstance(x, torch.Tensor)]
        tensors = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors]
        args, results = ([{"tensor": n} for n in range(len(x))] for x in (tensors, taps))
        call = {"args": args, "names": [], "kwargs": {}, "result": {"list": results}}
        module = Module({FORWARD: Method.of(graph, call)})
        compiled = compile_module(module, [target_for(self.device)], self.settings)
        program = Program[Any](loaded := compiled.build_kernels().load(self.device))
        given = {x: y.cpu() for x, y in zip(taps, program(*tensors), strict=True)}
        program.synchronize()
        steps = loaded.variant["methods"][0]["steps"]
        return given, {name for step in steps for name in step["notes"]["stores"]}

    def round(self, nodes: Iterable[Node]) -> Round:
        wanted = set(nodes)
        needed = self._drawn.union(self._decisions, *self._decisions.values())
        given, stored = self._run(wanted | needed)
        chosen = {x: given[x] for x in self._decisions if x in given}
        inputs = {
            producer(x): {y: given[y] for y in self._decisions[x] if y in given} for x in chosen
        }
        imposed = chosen | {x: given[x] for x in self._drawn if x in given}
        program = self.importer.program
        eager = Reference(program, given, imposed, inputs, wide=False).follow(self.leaves, {})
        exact = Reference(program, given, imposed, {}, wide=True).follow(self.leaves, self.weights)

        def disturbed(disturb: Disturbance) -> dict[Node, torch.Tensor]:
            small = {x for x, y in given.items() if y.numel() < _ENOUGH}
            reference = Reference(program, small, imposed, {}, wide=True, disturb=disturb)
            return reference.follow(self.leaves, self.weights).values

        placeholders = {x.name for x in program.graph.find_nodes(op="placeholder")}
        weights = placeholders.difference(program.graph_signature.user_inputs)
        floats = (x.dtype for x in given.values() if x.is_floating_point())
        stored_as = FORMATS.get(self.settings.quantize or "")
        noise = Noise(disturbed, weights, self._rounding(*floats), stored_as)
        # A decision that is not float64's needs an input that is right. One that overflows in
        # eager too is left out, since that may be what the model asks.
        turned = (x for x in chosen if not torch.equal(chosen[x], exact.values[x]))
        causes = {
            y for x in turned for y in inputs[producer(x)] if eager.values[y].isfinite().all()
        }
        outcome = Round(stored, exact.peaks)
        for node, actual in ((x, y) for x, y in given.items() if x not in self._drawn):
            if node in chosen and getattr(producer(node).target, "_opname", "") in _ANY_OF_EQUALS:
                continue
            if node in wanted or node in chosen or node in causes:
                self._hold(node, actual, eager.values[node], exact.values[node], noise, outcome)
        return outcome

    def _hold(
        self,
        node: Node,
        actual: torch.Tensor,
        eager: torch.Tensor,
        exact: torch.Tensor,
        noise: Noise,
        outcome: Round,
    ) -> None:
        if not actual.is_floating_point():
            exact = eager
        if count := int((~actual.isfinite() & exact.isfinite()).sum()):
            kind = "NaN" if actual.isnan().any() else "infinite"
            also = "" if eager.isfinite().all() else " as in eager,"
            outcome.non_finite.append(node)
            outcome.bad[node] = f"{count} of its values are {kind},{also} and not in float64"
            return
        if actual.is_floating_point():  # a fused kernel may be right where eager overflows
            eager = eager.where(eager.isfinite() | ~exact.isfinite(), exact.to(eager.dtype))
        tolerance, count = self._tolerance(actual), actual.numel()
        try:
            try:
                error = relative_error(actual, eager, exact, tolerance)
            except Mismatch:
                if not (0 < count < _ENOUGH and actual.is_floating_point()):
                    raise
                tolerance = _with_luck(tolerance, noise.relative(node, exact), count)
                error = relative_error(actual, eager, exact, tolerance)
            if error > _USELESS + tolerance and count >= _ENOUGH:
                raise Mismatch(f"has relative error {error:.1e}. So has eager's, in these types")
            outcome.errors[node] = error
        except Mismatch as mismatch:
            outcome.bad[node] = f"its result {mismatch}"

    def _rounding(self, *dtypes: torch.dtype) -> float:
        types = (self.settings.dtype, *dtypes)
        return max((torch.finfo(x).eps for x in types if x and x.is_floating_point), default=0)

    def _tolerance(self, x: torch.Tensor) -> float:
        """For roundings that eager does not make, or that the type of a result does not show."""
        more = self._rounding(x.dtype) * (8 if self.importer.narrows else 1)
        return more + _QUANTISED.get(self.settings.quantize or "", 0)


def _with_luck(tolerance: float, noise: float, count: int) -> float:
    """A few elements may happen to be small, or their errors large: by so many deviations."""
    deviations = 2 + 3 / math.sqrt(count)
    most = min(tolerance * _ENOUGH / count, tolerance + _USELESS if count >= _SEVERAL else math.inf)
    return min(max(tolerance, deviations * noise), most)
