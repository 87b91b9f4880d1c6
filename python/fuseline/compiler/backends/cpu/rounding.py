"""What `fl::round_rows` does to activations, in PyTorch, for whatever checks a program."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from fuseline.compiler.ops.weight_formats import BlockFormat, WeightFormat

_LIMIT = 127 * 256  # steps, which the largest of a run stays below
_LEAST_STEP = 2.0**-126


def run_of(format: WeightFormat) -> int:
    """How many activations share a step, or 0 if its products do not round them."""
    if not isinstance(format, BlockFormat) or format.codes.is_float:
        return 0
    return min(format.group, 64 if format.bits == 8 else 32)


def round_activations(x: Tensor, format: WeightFormat) -> Tensor:
    """The rows that the CPU multiplies by a matrix in this format."""
    if not (size := run_of(format)):
        return x
    padded = nn.functional.pad(x.double(), (0, -x.shape[-1] % size))
    runs = padded.unflatten(-1, (padded.shape[-1] // size, size))
    largest = runs.abs().amax(-1, keepdim=True)
    step = (largest / _LIMIT).frexp().exponent.double().exp2().clamp(min=_LEAST_STEP)
    rounded = torch.where(largest.isfinite(), (runs / step).round() * step, runs)
    return rounded.flatten(-2)[..., : x.shape[-1]].to(x.dtype)


def rounding_inputs(model: nn.Module, format: WeightFormat) -> ExitStack:
    """Make the model's linear layers do that, until the result is closed."""
    hooks = ExitStack()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            hook = layer.register_forward_pre_hook(lambda _, x: round_activations(x[0], format))
            hooks.enter_context(hook)
    return hooks
