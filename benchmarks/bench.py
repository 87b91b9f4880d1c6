"""One workload and its contenders."""

import copy
import time
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .contenders import CONTENDERS, Call, Figures
from .timing import measure
from .turns import gpu_turn
from .variety import IN_FLOAT32
from .workloads import WORKLOADS

DTYPES = {"cuda": torch.float16, "cpu": torch.float32}


def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype) if x.is_floating_point() else x


class Bench:
    def __init__(self, workload: str, device: str) -> None:
        torch.manual_seed(0)
        torch.backends.cudnn.allow_tf32 = False  # float32 is float32, for every contender
        model, *inputs = WORKLOADS[workload]()
        self.device, self.dtype = device, DTYPES["cpu" if workload in IN_FLOAT32 else device]
        self.model = model.eval().to(device, self.dtype)
        self.inputs = tuple(cast(x, self.dtype).to(device) for x in inputs)
        self.calls: dict[str, Call] = {}

    def add(self, contender: str) -> Figures:
        """Compile a contender and check its outputs. Only then does it join the timing."""
        start = time.perf_counter()
        call, figures = CONTENDERS[contender](self.model, self.inputs)
        tree_leaves(call())[0].cpu()
        figures["compile_s"] = time.perf_counter() - start
        call()  # torch.compile records its CUDA graph on the second call
        with gpu_turn():
            figures["relative_error"] = self.check(call())
        self.calls[contender] = call
        return figures

    def use(self, *inputs: torch.Tensor) -> None:
        """Check against other inputs from now on."""
        self.inputs = inputs
        for name in ("exact", "allowed_error"):
            vars(self).pop(name, None)

    def check(self, result: Any) -> float:
        error = self.error(result)
        if not error <= self.allowed_error:
            raise ValueError(f"wrong output: RMS error {error:.3g}, over {self.allowed_error:.3g}")
        return error

    def floor(self) -> Figures:
        """The time that Fuseline's dispatches would take, each at the device's best."""
        call = self.calls["fuseline"]
        assert isinstance(call, partial)
        profile = call.func.profile(*self.inputs)
        floor = sum(dispatch.floor for dispatch in profile.dispatches)
        return {"floor_ms": 1e3 * floor, "roofline": str(profile.roofline)}

    def time(self) -> dict[str, Figures]:
        return measure(self.calls, self.device)

    @cached_property
    def exact(self) -> list[torch.Tensor]:
        wide = (cast(x, torch.float64) for x in self.inputs)
        return tree_leaves(copy.deepcopy(self.model).double()(*wide))

    @cached_property
    def allowed_error(self) -> float:
        return max(2 * self.error(self.model(*self.inputs)) + torch.finfo(self.dtype).eps, 1e-5)

    def error(self, result: Any) -> float:
        """The largest relative RMS error of any output, or NaN if one has a NaN."""
        pairs = zip(tree_leaves(result), self.exact, strict=True)
        return torch.stack([(y - exact).norm() / exact.norm() for y, exact in pairs]).max().item()
