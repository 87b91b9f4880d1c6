"""Weights that come as codes, and stay so: in the model, and in its program."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fuseline.compiler.ops.registry import lowerings
from fuseline.compiler.ops.weight_formats import (
    DEPTH_MULTIPLE,
    GROUPS,
    SPAN,
    BlockFormat,
    Shift,
)
from fuseline.errors import FuselineError

_FACTOR_COLUMNS = 256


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


def _fits(x: Tensor, dtype: torch.dtype) -> bool:
    return x.dtype is dtype or x.to(dtype).float().equal(x.float())


def _codes(weight: QuantizedWeight) -> tuple[str, Tensor, Tensor | int]:
    """The narrowest kind that holds them, the codes as bytes, and their zeros in that kind."""
    codes, zeros = weight.codes, weight.zeros
    if isinstance(zeros, Tensor) and zeros.min() == zeros.max():
        zeros = int(zeros.max())
    if codes.dtype is torch.float8_e4m3fn:
        if (codes.view(torch.uint8) & 127).max() == 127:
            raise FuselineError("an FP8 weight is NaN.")
        return "fp8", codes.view(torch.uint8), zeros
    if codes.dtype is torch.int8:
        return "int8", codes.view(torch.uint8), zeros
    if weight.bits > 6:
        return "int8", codes ^ 128, (zeros.int() if isinstance(zeros, Tensor) else zeros) - 128
    return "int4" if weight.bits <= 4 else "int6", codes, zeros


def _with_factors(scales: Tensor, factors: tuple[Tensor, ...], group: int) -> Tensor:
    """`scales` is `[..., groups, 1 or 2]`."""
    small = scales.to(torch.int8).unflatten(-2, (-1, SPAN // group)).flatten(-2)
    halves = F.pad(torch.stack(factors, -1).half(), (0, 2 - len(factors)))
    halves = halves.repeat_interleave(_FACTOR_COLUMNS // SPAN, -2)
    words = halves, F.pad(small, (0, -small.shape[-1] % 4))
    return torch.cat([x.contiguous().view(torch.int32) for x in words], -1).flatten(-2)


def _stored(weight: QuantizedWeight) -> tuple[BlockFormat, Tensor, Tensor]:
    """In the smallest format that has every value."""
    (name, codes, zeros), depth = _codes(weight), weight.codes.shape[-1]
    group = next((x for x in GROUPS if weight.group % x == 0 or weight.group >= depth), None)
    if group is None:
        raise FuselineError(f"a group of {weight.group} weights is no multiple of {GROUPS[-1]}.")
    own = isinstance(zeros, Tensor)
    assert weight.offsets is None or not (own or zeros)
    shift: Shift = "zero" if own else "none" if weight.offsets is None else "offset"
    format = BlockFormat(name, group, shift, 0 if own else int(zeros), bool(weight.factors))
    codes = format.codes.pack(F.pad(codes, (0, -depth % DEPTH_MULTIPLE)))

    given = [x.float() for x in (weight.scales, zeros, weight.offsets) if isinstance(x, Tensor)]
    starts = torch.arange(0, depth + -depth % DEPTH_MULTIPLE, group).clamp(max=depth - 1)
    scales = torch.stack(given, -1)[..., starts // weight.group, :]
    if weight.factors:
        assert _fits(scales, torch.int8) and all(_fits(x, torch.float16) for x in weight.factors)
        return format, codes, _with_factors(scales, weight.factors, group)
    narrow = (weight.scales.dtype, torch.float16, torch.bfloat16)
    fills_words = format.width("scales", SPAN) > 1
    exact = (x for x in narrow if x.itemsize == 2 and fills_words and _fits(scales, x))
    return format, codes, scales.flatten(-2).to(next(exact, torch.float32))


class Dequantized(nn.Module):
    """The parametrisation. It holds no tensor but while it is registered."""

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype, transposed: bool) -> None:
        super().__init__()
        self.format, codes, scales = _stored(weight)
        self.parts = [x.reshape(-1, *x.shape[-2:]).view(torch.uint8) for x in (codes, scales)]
        self._shape, self._transposed = tuple(weight.codes.shape), transposed
        self._scale_type, self.dtype = scales.dtype, dtype

    def right_inverse(self, _weight: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.parts)

    def forward(self, codes: Tensor, scales: Tensor) -> Tensor:
        own, sizes = self.format, (self._scale_type, self._shape[-1], self.dtype)
        given = codes, scales, *sizes, own.name, own.group, own.shift, own.zero
        weight: Tensor = torch.ops.fuseline.dequantize(*given).view(self._shape)
        return weight.mT if self._transposed else weight


def kinds_of_codes(model: nn.Module) -> set[str]:
    return {x.format.name for x in model.modules() if isinstance(x, Dequantized)}


def attach(
    owners: list[tuple[nn.Module, str]],
    weight: QuantizedWeight,
    dtype: torch.dtype,
    transposed: bool = False,
) -> None:
    """Makes it the parameter of that name in each module, where it reads as a tensor of `dtype`."""
    lowerings()  # defines the operator
    parametrization = Dequantized(weight, dtype, transposed)
    first = None
    for module, name in owners:
        setattr(module, name, nn.Parameter(torch.empty(0), requires_grad=False))
        parametrize.register_parametrization(module, name, parametrization, unsafe=True)
        own = module.get_submodule("parametrizations")
        first = first or own.get_submodule(name)
        own.add_module(name, first)  # so that a copy of the model keeps the tie
    parametrization.parts = []
