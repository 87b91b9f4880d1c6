"""The long way round, for torch tensors that the runtime cannot read where they are."""

from typing import Any

import torch

from fuseline import _native
from fuseline.errors import FuselineError
from fuseline.program.flat import Json


def call_with_copies(
    runner: _native.Runner, inputs: tuple[Any, ...], ports: list[Json], device: str
) -> list[Any]:
    """Copies inputs to the program's device, and results back to the device of the inputs."""
    homes = [value.device for value in inputs if isinstance(value, torch.Tensor)]
    home = next((place for place in homes if place.type != "cpu"), homes[0])
    copies = tuple(_bring(value, port, device) for value, port in zip(inputs, ports, strict=True))
    values = runner.call(copies)
    assert values is not None
    for value, copy, port in zip(inputs, copies, ports, strict=True):
        if port["mutated"] and copy is not value:
            value.detach().copy_(copy)
    return [value.to(home) if isinstance(value, torch.Tensor) else value for value in values]


def _bring(value: Any, port: Json, device: str) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_meta:
        raise FuselineError(
            f"input '{port['name']}' is on the meta device, so it has no data.\n"
            f"Pass a tensor on {device}."
        )
    return (value if value.is_cpu else value.to(device)).resolve_neg()
