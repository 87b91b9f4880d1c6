"""Models from transformers, with random weights."""

from typing import Any

import torch
from torch import nn

Workload = tuple[nn.Module, *tuple[torch.Tensor, ...]]  # a model and its inputs


def architecture(name: str, **config: Any) -> nn.Module:
    import transformers

    model_class = getattr(transformers, name)
    return perturbed(model_class(model_class.config_class(**config)))


def perturbed(model: nn.Module) -> nn.Module:
    """Biases and norms start as zeros and ones, which a compiler could drop or share."""
    for tensor in model.state_dict().values():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=0.05)
    return model
