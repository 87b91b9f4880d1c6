"""transformers' experts, through the interface that hands over the choices of their router."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fuseline.compiler.ops.registry import lowerings

_NAME = "fuseline"


def _forward(experts: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    def projected(y: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        out: Tensor = torch.ops.fuseline.gathered_linear(
            y, weight.mT if experts.is_transposed else weight, chosen
        )
        if experts.has_bias:
            out = out + getattr(experts, f"{name}_bias")[chosen]
        return out

    y = x[:, None].expand(-1, chosen.shape[1], -1)
    if experts.has_gate:
        y = experts._apply_gate(projected(y, "gate_up_proj"))
    else:
        y = experts.act_fn(projected(y, "up_proj"))
    mixed: Tensor = (projected(y, "down_proj") * shares[..., None]).sum(1)
    return mixed.to(x.dtype)


@contextmanager
def gathering(model: nn.Module) -> Iterator[None]:
    """Meanwhile, its experts read only the matrices that are chosen."""
    with ExitStack() as stack:
        if interface := sys.modules.get("transformers.integrations.moe"):
            lowerings()  # defines the operator
            interface.ExpertsInterface.register(_NAME, _forward)
            experts: list[Any] = [x for x in model.modules() if hasattr(x, "is_concatenated")]
            for config in (x.config for x in experts):
                name = "_experts_implementation_internal"
                stack.callback(setattr, config, name, getattr(config, name))
                setattr(config, name, _NAME)
        yield
