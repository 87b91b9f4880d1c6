"""The long way round, for inputs that the runtime cannot read as they are."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fuseline.errors import FuselineError
from fuseline.format.flat import Json


def call_with_copies(
    call: Callable[[tuple[Any, ...]], list[Any] | None],
    inputs: tuple[Any, ...],
    ports: list[Json],
    device: str,
) -> list[Any]:
    """Copies inputs to the program's device, and results back to the device of the inputs."""
    copies = tuple(_bring(value, port, device) for value, port in zip(inputs, ports, strict=True))
    values = call(copies)
    assert values is not None
    for value, copy, port in zip(inputs, copies, ports, strict=True):
        if port["mutated"] and copy is not value:
            value.detach().copy_(copy)
    return [as_result(value, inputs) for value in values]


def as_result(value: Any, inputs: tuple[Any, ...]) -> Any:
    """A tensor on the device of the inputs, or as an array if they all are."""
    if not isinstance(value, torch.Tensor) or not inputs:
        return value
    homes = [x.device for x in inputs if isinstance(x, torch.Tensor)]
    if homes:
        return value.to(next((place for place in homes if place.type != "cpu"), homes[0]))
    if value.dtype is torch.bfloat16:
        import ml_dtypes  # which takes half a second

        return value.cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return np.asarray(value.to_dense().numpy(force=True))


def _bring(value: Any, port: Json, device: str) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_meta:
        raise FuselineError(
            f"input '{port['name']}' is on the meta device, so it has no data.\n"
            f"Pass a tensor on {device}."
        )
    return (value if value.is_cpu else value.to(device)).resolve_neg()
