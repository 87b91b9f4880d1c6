"""What a case is, and the helpers that cases are written with.

A case is a function that returns an `Example` in float32; the harness casts it to each type.
Compiling costs far more than running, so one case returns many outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES)
AS_WRITTEN = (None,)  # for a case that is about its types, which the harness then leaves alone
INF, NAN = float("inf"), float("nan")


@dataclass
class Example:
    model: Any  # a module or a function
    args: tuple
    kwargs: dict = field(default_factory=dict)
    dynamic_shapes: Any = None
    other_args: tuple = ()  # further `args`, of other sizes
    eager_on_cpu: bool = False  # where eager's own CUDA kernel departs from its definition


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable[[], Example]
    dtype: torch.dtype | None  # the model and its inputs are cast to this before compiling
    narrow: torch.dtype | None  # the `dtype` option of `compile`
    dispatches: int | None
    quantize: str | None

    def example(self, seed=0):
        torch.manual_seed(seed)
        return self.make()


CASES: list[Case] = []


def case(dtypes=FLOATS, *, narrow=(), dispatches=None, quantize=None):
    """Add a case for each of `dtypes`, and for each of `narrow` as the `dtype` option."""

    def register(make):
        def add(suffix, dtype, narrowed):
            family = make.__module__.rpartition(".")[2]
            suffix += f"-{quantize}" if quantize else ""
            name = f"{family}.{make.__name__}{suffix}".replace("torch.", "")
            CASES.append(Case(name, make, dtype, narrowed, dispatches, quantize))

        for dtype in dtypes:
            add(f"-{dtype}" if dtype else "", dtype, None)
        for dtype in narrow:
            add(f"-narrowed-{dtype}", None, dtype)
        return make

    return register


def net(forward, **parts):
    """A module in eval mode with this `forward`. A part that is a plain tensor is a buffer."""
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        if isinstance(part, nn.Module | nn.Parameter):
            setattr(module, name, part)
        else:
            module.register_buffer(name, part)
    return module.eval()


@torch.no_grad()
def trained(model):
    """Move norms and biases off their initial ones and zeros, which would hide mistakes."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("bias", "running_mean")):
            tensor.uniform_(-0.3, 0.3)
        elif tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
            if name.endswith("weight"):
                tensor[0] *= -1
    return model.eval()


def randn(*shapes):
    return tuple(torch.randn(shape) for shape in shapes)


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / shape[-1] ** 0.5)
