"""For the tests of a plugin."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fuseline.compiler.accuracy import Mismatch
from fuseline.compiler.backends.targets import target_for, targets_named
from fuseline.compiler.frontend.example_tensors import tensor_of
from fuseline.compiler.ir.graph import Input, Origin, Value, originating
from fuseline.compiler.ops.constants import dtype_of
from fuseline.compiler.ops.registry import UnsupportedError
from fuseline.errors import FuselineError, suggestion
from fuseline.native.device import devices, metal_build, resolve_device
from fuseline.plugins.backends import REFERENCE, Backends, PluginCandidate
from fuseline.plugins.decorators import TARGETS
from fuseline.plugins.registry import registry
from fuseline.plugins.trial import Trial
from fuseline.plugins.validation import attribute_types, conformed, target_of, validate
from fuseline.plugins.view import Custom, blaming, node_of
from fuseline.program import Program

__all__ = ["check_kernel"]


def check_kernel(
    kernel: str | type, inputs: Sequence[Any], attributes: Mapping[str, Any] | None = None
) -> dict[str, str]:
    """Hold each backend of a kernel, and its compiled reference, against the reference in PyTorch.

    Returns:
        What became of each: "passed"; "built", where its device is absent; "not applicable"; or
        "not run", where it has no simulation or nothing here can build it.

    Raises:
        FuselineError: One breaks the contract in docs/usage.md, or is not valid.
    """
    cls = registry().get("kernels", kernel) if isinstance(kernel, str) else kernel
    if not isinstance(inputs, list | tuple):
        raise FuselineError("inputs must be a tuple of tensors. For one: (x,).")
    inputs = [*map(tensor_of, inputs)]
    value = _node(cls, inputs, dict(attributes or {}))
    trial = Trial(value, [x.detach().cpu() for x in inputs])
    applicable = {x.name: x for x in Backends().applicable(value)}
    outcomes = {}
    if isinstance(value.op, Custom):
        outcomes["reference"] = _outcome(trial, REFERENCE)
    for name in _backends_of(cls):
        outcomes[name] = (
            _outcome(trial, applicable[name]) if name in applicable else "not applicable"
        )
    return outcomes


def _backends_of(kernel: type) -> list[str]:
    """A backend that does not load might be this kernel's, so that fails the test."""
    names = [name for name in registry().names("backends") if not name.startswith("fuseline:")]
    loaded = {name: registry().get("backends", name) for name in names}
    for name, backend in loaded.items():
        validate(name, backend)
    return [name for name, backend in loaded.items() if target_of(name, backend) is kernel]


def _node(kernel: Any, inputs: Sequence[torch.Tensor], attributes: dict[str, Any]) -> Value:
    if not kernel.__module__.startswith("fuseline."):
        validate(kernel.__name__, kernel)
    types = attribute_types(kernel)
    for name in attributes.keys() - types.keys():
        hint = suggestion(name, types)
        raise FuselineError(f"{kernel.__name__} has no attribute '{name}'.{hint}")
    try:
        instance = kernel(**{name: conformed(x, types[name]) for name, x in attributes.items()})
    except TypeError as error:
        raise FuselineError(f"the attributes of {kernel.__name__} are wrong: {error}.") from None
    try:
        values = [
            Value(Input(f"x{n}"), (), tuple(x.shape), dtype_of(x.dtype))
            for n, x in enumerate(inputs)
        ]
        with originating(Origin(f"plugin.{kernel.__name__}")):
            return node_of(instance, values)
    except UnsupportedError as error:
        raise FuselineError(f"{kernel.__name__} does not take these inputs: {error}") from None


def _outcome(trial: Trial, candidate: PluginCandidate) -> str:
    if (
        candidate.backend
        and candidate.language not in TARGETS
        and not hasattr(candidate.backend, "simulate")
    ):
        return "not run"
    target = TARGETS.get(candidate.language, "cpu")
    present = {name.partition(":")[0] for name in devices()}
    if target not in present and (target, metal_build()) != ("metal", "emulated"):
        return _built(trial, candidate) if target == "cuda" else "not run"
    device = resolve_device(target)
    with blaming(candidate.name):
        program = Program.from_flat(trial.build(candidate, target_for(device)), device.name)
    try:
        trial.check(program)
    except Mismatch as mismatch:
        raise FuselineError(f"the result of '{candidate.name}' {mismatch}.") from None
    return "passed"


def _built(trial: Trial, candidate: PluginCandidate) -> str:
    try:
        trial.build(candidate, targets_named(["cuda:sm_90"])[0])
    except FuselineError as error:
        if "libnvrtc" in str(error):
            return "not run"
        raise
    return "built"
