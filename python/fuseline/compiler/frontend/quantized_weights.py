"""Weights that come as codes, and stay so: in the model, and in its program."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix `[N, K]`, or a stack of them, in groups along K. The last group may be short.

    A weight is `(code - zero) * scale + offset`, in float32. With `factors`, the scales and the
    offsets are small integers, which the factors of each 256 columns multiply first.
    """

    codes: Tensor  # one for each weight: uint8 below `2 ** bits`, int8 or float8_e4m3fn
    bits: int
    group: int
    scales: Tensor  # [..., N, groups], in the checkpoint's type
    zeros: Tensor | int = 0  # integers, like the scales
    offsets: Tensor | None = None  # like the scales
    factors: tuple[Tensor, ...] = ()  # [..., N, K / 256]: the scales', then any offsets'

    def dequantize(self) -> Tensor:
        def spread(x: Tensor, width: int) -> Tensor:
            return x.float().repeat_interleave(width, -1)[..., : self.codes.shape[-1]]

        zeros = spread(self.zeros, self.group) if isinstance(self.zeros, Tensor) else self.zeros
        given = [spread(x, self.group) for x in (self.scales, self.offsets) if x is not None]
        if self.factors:
            given = [x * spread(y, 256) for x, y in zip(given, self.factors, strict=True)]
        return sum(given[1:], (self.codes.float() - zeros) * given[0])


def attach(
    owners: list[tuple[nn.Module, str]],
    weight: QuantizedWeight,
    dtype: torch.dtype,
    transposed: bool = False,
) -> None:
    """Makes it the parameter of that name in each module, where it reads as a tensor of `dtype`."""
    values = weight.dequantize().to(dtype)
    shared = nn.Parameter(values.mT if transposed else values, requires_grad=False)
    for module, name in owners:
        setattr(module, name, shared)
