"""`fuseline.verify`: the first place where a program leaves what PyTorch computes.

The program is compiled again with more outputs: first the nodes that its dispatches store anyway,
which leaves fusion as it was, and then all those that lead to a bad one.
"""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from fuseline.compiler.frontend.arguments import origin_of
from fuseline.compiler.frontend.capture import arguments_of, export_model
from fuseline.compiler.frontend.example import Example
from fuseline.compiler.frontend.pytree_nodes import registering
from fuseline.compiler.frontend.torch_patches import compile_turn
from fuseline.compiler.frontend.type_promotion import PRODUCTS
from fuseline.compiler.ir.weight import Weights, compiling
from fuseline.compiler.pipeline import Settings
from fuseline.debug.comparison import Comparator, producer
from fuseline.errors import FuselineWarning
from fuseline.format.flat import FORWARD
from fuseline.native.device import Device


@dataclass(frozen=True)
class Finding:
    module: str
    operator: str
    source: str
    problem: str

    def __str__(self) -> str:
        places = (f" {word} {x}" for word, x in (("in", self.module), ("at", self.source)) if x)
        return f"{self.operator}{''.join(places)}: {self.problem}"


@dataclass(frozen=True)
class Verification:
    checked: int  # results of dispatches
    error: float  # the largest relative RMS error of the outputs or, if they fail, of what is right
    first_bad: Finding | None = None
    first_non_finite: Finding | None = None  # an infinity or a NaN, where the reference has none
    keep_float32: list[str] = field(default_factory=list)  # would keep float16 from overflowing
    method: str = FORWARD  # the one that goes wrong

    @property
    def ok(self) -> bool:
        return self.first_bad is None

    def __str__(self) -> str:
        if self.ok:
            return (
                f"All {self.checked} results match. The largest relative error is {self.error:.1e}."
            )
        within = "" if self.method == FORWARD else f" in the method '{self.method}'"
        lines = [f"The first to go wrong{within} is {self.first_bad}."]
        if self.first_non_finite not in (None, self.first_bad):
            lines.append(f"The first that is not finite is {self.first_non_finite}.")
        if self.keep_float32:
            lines.append(f"float16 lacks the range. Compile with keep_float32={self.keep_float32}.")
        return "\n".join(lines)


def _leading_to(node: Node, checked: set[Node]) -> set[Node]:
    """Its ancestors, back to those that are known to be right."""
    found, pending = {node}, [node]
    while pending:
        new = set(pending.pop().all_input_nodes) - found - checked
        found |= new
        pending += new
    return {x for x in found if x.op != "placeholder"}


def _makers(node: Node) -> Iterator[str]:
    """Its module or, for the root's own code, the nearest modules that feed it."""
    pending, seen = [node], {node}
    while pending:
        if module := origin_of(x := pending.pop()).module:
            yield module
        else:
            pending += set(x.all_input_nodes) - seen
            seen.update(pending)


def _modules_to_keep(comparator: Comparator, peaks: Mapping[Node, float]) -> list[str]:
    """Those whose weights or values float16 cannot hold, and the products that take such values."""

    def is_product(node: Node) -> bool:
        return getattr(node.target, "_opname", "") in PRODUCTS

    def is_lost(weight: torch.Tensor) -> bool:
        return bool((weight.half().to(weight.dtype) - weight).norm() > weight.norm() / 64)

    large = [x for x, peak in peaks.items() if peak > torch.finfo(torch.float16).max]
    narrow = (
        x
        for x in large
        if x.meta["val"].dtype is torch.float16 or (comparator.importer.narrows and is_product(x))
    )
    takers = (y for x in large for y in x.users if is_product(y))
    modules = {module for node in (*narrow, *takers) for module in _makers(node)}
    modules |= {
        name.rpartition(".")[0] for name, x in comparator.weights.items() if is_lost(x.detach())
    }
    return sorted(x for x in modules if x and not any(x.startswith(f"{y}.") for y in modules))


def _finding(node: Node, problem: str) -> Finding:
    origin = origin_of(producer(node))
    return Finding(origin.module, origin.operator, origin.source, problem)


def verify(
    model: Any, examples: Mapping[str, Example], device: Device, settings: Settings
) -> Verification:
    """Each method by itself, from the initial state. The first that goes wrong is reported."""
    with registering(arguments_of(examples)):
        return _verify_methods(model, examples, device, settings)


def _verify_methods(
    model: Any, examples: Mapping[str, Example], device: Device, settings: Settings
) -> Verification:
    exported = export_model(model, examples, settings.dtype, settings.keep_float32)
    ones = {
        name: replace(x, dynamic_shapes=None)
        for name, x in examples.items()
        if x.dynamic_shapes is not None
        and not exported.methods[name].general_serves(
            [y for y in tree_leaves((x.args, x.kwargs or {})) if hasattr(y, "shape")]
        )
    }
    if ones:  # the general export may not hold for their examples
        exported = export_model(model, {**examples, **ones}, settings.dtype, settings.keep_float32)
    owner = getattr(model, "__self__", model)
    weights = owner.named_parameters(remove_duplicate=False) if isinstance(owner, Module) else ()
    floats = {name: x for name, x in weights if x.is_floating_point()}
    checked, error = 0, 0.0
    with compile_turn(), compiling(Weights(exported.parameters.values)):
        for name, importer in exported.importers(settings.extensions.matcher).items():
            importer.graph()
            leaves = importer.ordered(examples[name].args, examples[name].kwargs or {})
            found = _verify(Comparator(importer, leaves, device, settings, floats))
            checked, error = checked + found.checked, max(error, found.error)
            if not found.ok:
                return replace(found, checked=checked, method=name)
    return Verification(checked, error)


def _verify(comparator: Comparator) -> Verification:
    importer, settings = comparator.importer, comparator.settings
    returned = set(importer.program.graph.output_node().all_input_nodes)
    final = comparator.round(returned)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FuselineWarning)  # the first round has given them
        each = comparator.round(returned | {x for x in comparator.nodes if x.name in final.stored})
        error = max(each.errors.values(), default=0.0)
        if not final.bad:  # a middle value that is a little off, or overflows unseen, is no fault
            return Verification(len(each.errors), max(final.errors.values(), default=0.0))
        coarse = each if each.bad else final
        suspects = [next(iter(coarse.bad)), *coarse.non_finite[:1]]
        fine = comparator.round({y for x in suspects for y in _leading_to(x, set(each.errors))})
    first = fine if fine.bad else coarse  # if it is right once it is not fused, fusion is to blame
    overflow = next((_finding(x, y.bad[x]) for y in (fine, coarse) for x in y.non_finite), None)
    advice = _modules_to_keep(comparator, final.peaks) if settings.dtype is torch.float16 else []
    first_bad = _finding(*next(iter(first.bad.items())))
    return Verification(len(each.errors) + len(each.bad), error, first_bad, overflow, advice)
