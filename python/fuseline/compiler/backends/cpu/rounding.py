"""What `fl::round_rows` does to activations, in PyTorch, for whatever checks a program."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from fuseline.compiler.ops.weight_formats import FORMATS, WeightFormat

INTEGER_FORMATS = FORMATS["int8"], FORMATS["int4"]  # whose products round their activations
_LIMIT = 127 * 256  # steps, which the largest of a group stays below
_LEAST_STEP = 2.0**-126


def round_activations(x: Tensor, format: WeightFormat) -> Tensor:
    """The rows that the CPU multiplies by a matrix in this format."""
    group = next((each.group for each in INTEGER_FORMATS if each == format), None)
    if group is None:
        return x
    padded = nn.functional.pad(x.double(), (0, -x.shape[-1] % group))
    groups = padded.unflatten(-1, (padded.shape[-1] // group, group))
    largest = groups.abs().amax(-1, keepdim=True)
    step = (largest / _LIMIT).frexp().exponent.double().exp2().clamp(min=_LEAST_STEP)
    rounded = torch.where(largest.isfinite(), (groups / step).round() * step, torch.nan)
    return rounded.flatten(-2)[..., : x.shape[-1]].to(x.dtype)


def rounding_inputs(model: nn.Module, format: WeightFormat) -> ExitStack:
    """Make the model's linear layers do that, until the result is closed."""
    hooks = ExitStack()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            hook = layer.register_forward_pre_hook(lambda _, x: round_activations(x[0], format))
            hooks.enter_context(hook)
    return hooks
