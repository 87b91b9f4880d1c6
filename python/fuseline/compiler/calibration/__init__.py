"""Calibration: codes that suit what a matrix is multiplied by, and what quantising has cost.

PyTorch runs the model on samples. Each matrix is rounded at its last product, and what follows sees
the rounded one. The compiler takes the numbers that the codes stand for through the same recipe as
the weights, and finds the codes again at its end, so no pass knows of calibration.
"""

from collections.abc import Callable

import torch

from fuseline.compiler import cache
from fuseline.compiler.calibration import stored
from fuseline.compiler.calibration.fitting import Calibration, Samples
from fuseline.compiler.frontend.parameters import Parameters
from fuseline.compiler.ops.weight_formats import BlockFormat

__all__ = ["Calibration", "Samples", "calibrated"]


def calibrated(
    parameters: Parameters,
    format: BlockFormat,
    gpu: str | None,
    sample: Callable[[], Samples],
    recipe: object,
) -> Calibration:
    """`recipe` is all that the samples turn on beside the weights, or None to cache nothing."""
    homes = (x.device for x in parameters.values.values() if x.is_cuda)
    found = Calibration(parameters, format, next(homes, torch.device(gpu or "cpu")), {}, {})
    key = (
        stored.key_of(parameters, format, recipe) if recipe is not None and cache.is_on() else None
    )
    if key and stored.recalled(key, found):
        return found
    gpus = [found.device] if found.device.type == "cuda" else []
    with torch.no_grad(), torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(0)
        for x in gpus:
            with torch.cuda.device(x):
                torch.cuda.manual_seed(0)
        with found.on_device():
            samples = sample()
        found.fit(samples)
    if key:
        stored.remember(key, found)
    return found
