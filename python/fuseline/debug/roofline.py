"""The best that a device does, as Fuseline's own kernels measure it."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from fuseline.compiler.backends.targets import target_for
from fuseline.compiler.frontend.capture import export_model
from fuseline.compiler.frontend.example import Example
from fuseline.compiler.pipeline import Settings, compile_model
from fuseline.debug.step_timer import StepTimer
from fuseline.format.flat import FORWARD
from fuseline.native.device import metal_build, resolve_device


@dataclass(frozen=True)
class Roofline:
    bytes_per_second: float
    flops_per_second: float

    def floor(self, moved: int, flops: int) -> float:
        return max(moved / self.bytes_per_second, flops / self.flops_per_second)

    def __str__(self) -> str:
        return (
            f"{self.bytes_per_second / 1e9:.0f} GB/s and {self.flops_per_second / 1e9:.0f} GFLOP/s"
        )


@cache
def roofline_of(device: str, narrow: bool) -> Roofline:
    """From a pass over more memory than the caches hold, and from a large matrix product."""
    emulated = device == "metal" and metal_build() == "emulated"
    count, side = (
        (1 << 14, 32) if emulated else (1 << 25, 768) if device == "cpu" else (1 << 26, 4096)
    )
    dtype = torch.float16 if narrow else torch.float32
    model: Any = torch.nn.Module()
    model.product, model.long = torch.nn.Linear(side, side, dtype=dtype), torch.rand(count)
    model.rows = torch.rand(side, side).to(dtype)

    # The gain keeps each from being folded, and is all that a call has to upload.
    def forward(gain: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (model.long * gain).view(-1, 1024).sum(1), model.product(model.rows * gain.to(dtype))

    model.forward, gain = forward, torch.ones(())
    exported, found = export_model(model, {FORWARD: Example((gain,))}), resolve_device(device)
    loaded = compile_model(exported, [target_for(found)], Settings()).load(found)
    (method,) = loaded.variant["methods"]
    steps = method["steps"]
    _, seconds = StepTimer(loaded, method, [gain]).measure(range(len(steps)))

    def best(name: str) -> float:
        amount, time = max((x["notes"][name], t) for x, t in zip(steps, seconds, strict=True))
        return float(amount / max(time, 1e-9))

    return Roofline(best("bytes"), best("flops"))
