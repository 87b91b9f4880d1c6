"""Rounding a matrix to one of the formats."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from fuseline.compiler.ir.weight import (
    Derived,
    Transform,
    Weight,
    on_any_device,
    on_calibrated_weights,
)
from fuseline.compiler.ops.codes import CODES, E2M1
from fuseline.compiler.ops.weight_formats import DEPTH_MULTIPLE, MXFP4, SPAN, BlockFormat
from fuseline.errors import FuselineError

_CLIPS = 0, 0.04, 0.08  # of a group's span, that calibration may cut from each end
_PIECE = 1 << 22  # weights quantised at a time, which keeps their float32 copies small
_GLANCE = 16  # rows, which rule nearly any other matrix out


def _step(span: Tensor, steps: float, dtype: torch.dtype) -> Tensor:
    """Never zero. On CUDA, dividing by a number would round twice."""
    least = torch.finfo(dtype).tiny * (torch.finfo(dtype).eps if dtype is torch.float16 else 1)
    return (span / torch.full_like(span, steps)).clamp(min=least).to(dtype).float()


@dataclass(frozen=True)
class Quantizer:
    """Groups, numbers and scales are float32, with a group along their last axis."""

    format: BlockFormat

    def scale_type(self, dtype: torch.dtype) -> torch.dtype:
        """For weights of that type. The scales of a span take whole words."""
        if self.format.group == SPAN:
            return torch.float32
        return dtype if dtype.itemsize == 2 else torch.bfloat16

    def in_groups(self, x: Tensor) -> Tensor:
        """Along the last axis, padded with zeros."""
        group = self.format.group
        padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % max(DEPTH_MULTIPLE, group)))
        return torch.unflatten(padded.float(), -1, (-1, group))

    def grouped(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The groups, and the scales that reach their extremes."""
        groups = self.in_groups(weight)
        least, greatest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        if not (greatest - least).isfinite().all():
            raise FuselineError("a weight that holds an infinity or a NaN cannot be quantised.")
        return groups, self._scales(least, greatest, weight.dtype)

    def _scales(self, least: Tensor, greatest: Tensor, of: torch.dtype) -> Tensor:
        steps, dtype = self.format.codes.greatest, self.scale_type(of)
        if self.format.shift == "offset":
            offset = least.to(dtype).float()
            return torch.cat([_step(greatest - offset, steps, dtype), offset], -1)
        largest = torch.maximum(greatest, -least)
        if self.format == MXFP4:  # It becomes 4 or 6. If it was stored as less, all still fit.
            return _step(
                torch.ldexp(torch.ones_like(least), largest.frexp().exponent - 3), 1, dtype
            )
        return _step(largest, steps, dtype)

    def best_scales(self, groups: Tensor, dtype: torch.dtype, x: Tensor, worth: Tensor) -> Tensor:
        """Of a few that clip each group a little, those that lose the least of `x`."""
        least, greatest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        span, tried, losses = greatest - least, [], []
        for low, high in product(_CLIPS, repeat=2):
            scales = self._scales(least + low * span, greatest - high * span, dtype)
            gaps = self.format.weights(self.nearest(x, scales), scales).sub_(x)
            losses.append(gaps.square_().mul_(worth).sum(-1, keepdim=True))
            tried.append(scales)
        best = torch.stack(losses).min(0, keepdim=True).indices
        return torch.stack(tried).take_along_dim(best, 0)[0]

    def nearest(self, x: Tensor, scales: Tensor) -> Tensor:
        """The number of each."""
        x = x - scales[..., 1:] if self.format.shift == "offset" else x
        return self.format.codes.round(x / scales[..., :1])

    def parts(self, numbers: Tensor, scales: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """As the format stores them, for weights of that type and depth."""
        codes, width = self.format.codes, self.format.width("b", like.shape[-1])
        packed = codes.pack(codes.encode(numbers.flatten(-2)))[..., :width]
        return packed, scales.flatten(-2).to(self.scale_type(like.dtype))

    def quantize(self, weight: Tensor, fitted: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A row takes the codes of its `fitted` one, if that has any."""
        parts, step = [], max(_PIECE // weight.shape[1], 1)
        for start in range(0, max(len(weight), 1), step):
            groups, scales = self.grouped(weight.detach()[start : start + step])
            numbers = self.nearest(groups, scales)
            if fitted is not None:
                own = fitted[start : start + step]
                numbers, scales = self._preferring(own, groups, numbers, scales)
            parts.append(self.parts(numbers, scales, weight))
        codes, scales = map(torch.cat, zip(*parts, strict=True))
        return codes, scales

    def _preferring(self, fitted: Tensor, groups: Tensor, *plain: Tensor) -> list[Tensor]:
        """A row that was transposed or mixed with others since it was fitted lies between codes."""
        moved, counts = self.in_groups(fitted), self.in_groups(torch.ones_like(fitted[0]))
        scales = self.best_scales(groups, fitted.dtype, moved, counts)
        own = self.nearest(moved, scales), scales
        gaps = self.format.weights(*own) - moved, self.format.weights(*plain) - groups
        ours, theirs = ((x * counts).norm(dim=(1, 2), keepdim=True) for x in gaps)
        return [x.where(ours < theirs / 3, y) for x, y in zip(own, plain, strict=True)]

    def stored(self, weight: Weight) -> tuple[Weight, Weight]:
        """The parts of `weight[matrix, N, K]`."""
        both, (*outer, depth) = Transform(_quantize, weight, self), weight.shape
        codes, scales = ((*outer, self.format.width(x, depth)) for x in self.format.parts)
        return both.result(codes, torch.uint8, 0), both.result(
            scales, self.scale_type(weight.dtype), 1
        )


def round_trip(weight: Tensor, format: BlockFormat) -> Tensor:
    """The matrix that a quantised program computes with, in float32."""
    quantizer = Quantizer(format)
    pieces = map(quantizer.grouped, weight.detach().split(max(_PIECE // weight.shape[1], 1)))
    restored = [format.weights(quantizer.nearest(x, scales), scales) for x, scales in pieces]
    return torch.cat(restored).flatten(1)[:, : weight.shape[1]]


def rows_in_fp8(x: Tensor) -> Tensor:
    """Activations as a product in FP8 takes them."""
    codes = CODES["fp8"]
    scales = _step(x.abs().amax(-1, keepdim=True).float(), codes.greatest, torch.float32)
    return (codes.round(x / scales) * scales).to(x.dtype)


@on_any_device
@on_calibrated_weights
def _quantize(weight: Tensor, quantizer: Quantizer, *fitted: Tensor) -> list[Tensor]:
    parts = quantizer.quantize(*(x.flatten(0, 1) for x in (weight, *fitted)))
    return [part.unflatten(0, weight.shape[:2]) for part in parts]


def quantised_in(recipes: Iterable[Weight]) -> set[Weight]:
    """The matrices that these round, with a loss."""
    found, seen, left = set[Weight](), set[Weight](), [*recipes]
    while left:
        if isinstance(x := left.pop(), Derived) and x not in seen:
            seen.add(x)
            left += x.transform.operands
            if x.transform.function is _quantize and x.transform.args[1].format != MXFP4:
                found.add(x.transform.args[0])
    return found


@on_any_device
def is_mxfp4(weight: Tensor) -> bool:
    """Whether that format holds them exactly. A matrix as plain as all zeros does not count."""
    glance = weight[0, :_GLANCE]
    if glance.shape[1] % MXFP4.group or len(glance.abs().unique()) < len(E2M1):
        return False
    pieces = (x for matrix in weight for x in matrix.split(max(_PIECE // glance.shape[1], 1)))
    return all(
        x.isfinite().all() and round_trip(x, MXFP4).equal(x.float()) for x in (glance, *pieces)
    )


def may_be_mxfp4(weight: Tensor) -> bool:
    """At a glance, for which no weight has to move."""
    return is_mxfp4(weight[:1, :_GLANCE])
