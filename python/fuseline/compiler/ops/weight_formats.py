"""How the matrix of a product is stored: as it is, or as codes in groups that share a scale."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index, upper
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ir.weight import (
    Derived,
    Transform,
    Weight,
    on_any_device,
    on_calibrated_weights,
)
from fuseline.errors import FuselineError

DEPTH_MULTIPLE = 64  # to which a quantised matrix is padded with zeros
_CLIPS = 0, 0.04, 0.08  # of a group's span, that calibration may cut from each end
_PIECE = 1 << 22  # weights quantised at a time, which keeps their float32 copies small
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_GLANCE = 16  # rows, which rule nearly any other matrix out


@dataclass(frozen=True)
class WeightFormat:
    """This class is the plain one, in the product's own type."""

    name: str

    @property
    def parts(self) -> tuple[str, ...]:
        """The operands that hold a matrix."""
        return ("b",)

    @property
    def bits(self) -> int:
        """Of a code, which is how the kernels know a format. They take 0 for the plain one."""
        return 0

    def column(self, part: str, k: Index) -> Index:
        """Where in its row a part has what weight `k` needs."""
        return k


@dataclass(frozen=True)
class BlockFormat(WeightFormat):
    """A matrix `[N, K]` as codes, and scales in its own type for each `group` along K."""

    group: int
    code_type: torch.dtype
    codes_per_byte: int
    scales_per_group: int

    @property
    def parts(self) -> tuple[str, ...]:
        return "b", "scales"

    @property
    def bits(self) -> int:
        return 8 // self.codes_per_byte

    @property
    def code_range(self) -> tuple[int, int]:
        return (-127, 127) if self.code_type.is_signed else (0, 2**self.bits - 1)

    def column(self, part: str, k: Index) -> Index:
        if part == "scales":
            return k // self.group * self.scales_per_group
        return k // self.codes_per_byte

    def quantize(self, weight: Tensor, fitted: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The codes and the scales. A row takes the codes of its `fitted` one, if that has any."""
        parts, step = [], max(_PIECE // weight.shape[1], 1)
        for start in range(0, max(len(weight), 1), step):
            groups, scales = self.grouped(weight.detach()[start : start + step])
            codes = self.nearest(groups, scales)
            if fitted is not None:
                codes, scales = self._preferring(
                    fitted[start : start + step], groups, codes, scales
                )
            parts.append((self.packed(codes), scales.to(weight.dtype)))
        codes, scales = (torch.cat(each).flatten(1) for each in zip(*parts, strict=True))
        return codes, scales

    def _preferring(self, fitted: Tensor, groups: Tensor, *plain: Tensor) -> list[Tensor]:
        """A row that was transposed or mixed with others since it was fitted lies between codes."""
        moved, counts = self.in_groups(fitted), self.in_groups(torch.ones_like(fitted[0]))
        scales = self.best_scales(groups, fitted.dtype, moved, counts)
        own = self.nearest(moved, scales), scales
        gaps = self.number(*own) - moved, self.number(*plain) - groups
        ours, theirs = ((x * counts).norm(dim=(1, 2), keepdim=True) for x in gaps)
        return [x.where(ours < theirs / 3, y) for x, y in zip(own, plain, strict=True)]

    def best_scales(self, groups: Tensor, dtype: torch.dtype, x: Tensor, worth: Tensor) -> Tensor:
        """Of a few that clip each group a little, those that lose the least of `x`."""
        least, greatest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        span, tried, losses = greatest - least, [], []
        for low, high in product(_CLIPS, repeat=2):
            scales = self._scales(least + low * span, greatest - high * span, in_16_bits(dtype))
            gaps = self.number(self.nearest(x, scales), scales).sub_(x)
            losses.append(gaps.square_().mul_(worth).sum(-1, keepdim=True))
            tried.append(scales)
        best = torch.stack(losses).min(0, keepdim=True).indices
        return torch.stack(tried).take_along_dim(best, 0)[0]

    def in_groups(self, x: Tensor) -> Tensor:
        """Along the last axis, padded with zeros, in float32."""
        padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % DEPTH_MULTIPLE))
        return torch.unflatten(padded.float(), -1, (-1, self.group))

    def grouped(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The groups, and the scales that reach their extremes."""
        groups = self.in_groups(weight)
        least, greatest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        if not (greatest - least).isfinite().all():
            raise FuselineError("a weight that holds an infinity or a NaN cannot be quantised.")
        return groups, self._scales(least, greatest, in_16_bits(weight.dtype))

    def packed(self, codes: Tensor) -> Tensor:
        """As they are stored, with the low nibble first."""
        codes = codes.to(self.code_type)
        return codes if self.codes_per_byte == 1 else codes[..., ::2] | codes[..., 1::2] << 4

    def unpacked(self, codes: Tensor) -> Tensor:
        if self.codes_per_byte == 1:
            return codes
        return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)

    def stored(self, weight: Weight) -> tuple[Weight, Weight]:
        """The codes and the scales of `weight[matrix, N, K]`."""
        both, (count, rows, depth) = Transform(_quantize, weight, self.name), weight.shape
        depth += -depth % DEPTH_MULTIPLE
        codes, scales = ((count, rows, upper(self.column(part, depth))) for part in self.parts)
        return both.result(codes, self.code_type, 0), both.result(scales, weight.dtype, 1)

    def round_trip(self, weight: Tensor) -> Tensor:
        """The weight that a quantised program computes with, in float32."""
        pieces = map(self.grouped, weight.detach().split(max(_PIECE // weight.shape[1], 1)))
        restored = torch.cat([self.number(self.nearest(x, scales), scales) for x, scales in pieces])
        return restored.flatten(1)[:, : weight.shape[1]]

    def element(self, codes: Value, scales: Value, n: Index, k: Index) -> Scalar:
        """One dequantised weight. `codes` and `scales` have a leading batch of 1."""
        raise NotImplementedError

    def nearest(self, x: Tensor, scales: Tensor) -> Tensor:
        """The code of each. A group's scales are along the last axis, here and in `number`."""
        raise NotImplementedError

    def number(self, codes: Tensor, scales: Tensor) -> Tensor:
        raise NotImplementedError

    def _scales(self, least: Tensor, greatest: Tensor, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError


@on_any_device
@on_calibrated_weights
def _quantize(weight: Tensor, name: str, *fitted: Tensor) -> list[Tensor]:
    parts = (FORMATS.get(name) or MXFP4).quantize(*(x.flatten(0, 1) for x in (weight, *fitted)))
    return [part.unflatten(0, weight.shape[:2]) for part in parts]


def quantised_in(recipes: Iterable[Weight]) -> set[Weight]:
    """The matrices that these round to one of `FORMATS`."""
    found, seen, left = set[Weight](), set[Weight](), [*recipes]
    while left:
        if isinstance(x := left.pop(), Derived) and x not in seen:
            seen.add(x)
            left += x.transform.operands
            if x.transform.function is _quantize and x.transform.args[1] in FORMATS:
                found.add(x.transform.args[0])
    return found


def in_16_bits(dtype: torch.dtype) -> torch.dtype:
    """The type that holds the scales of such weights exactly."""
    return dtype if dtype.itemsize == 2 else torch.bfloat16


def _step(span: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    """Never zero. On CUDA, dividing by a number would round twice."""
    least = torch.finfo(dtype).tiny * (torch.finfo(dtype).eps if dtype is torch.float16 else 1)
    return (span / torch.full_like(span, steps)).clamp(min=least).to(dtype).float()


class _Symmetric(BlockFormat):
    """`code * scale`"""

    def element(self, codes: Value, scales: Value, n: Index, k: Index) -> Scalar:
        code = sc.cast(at(codes, 0, n, k), scales.dtype)
        return code * at(scales, 0, n, self.column("scales", k))

    def nearest(self, x: Tensor, scales: Tensor) -> Tensor:
        return (x / scales).round_().clamp_(*self.code_range)

    def number(self, codes: Tensor, scales: Tensor) -> Tensor:
        return codes * scales

    def _scales(self, least: Tensor, greatest: Tensor, dtype: torch.dtype) -> Tensor:
        return _step(torch.maximum(greatest, -least), 127, dtype)


class _Nibbles(BlockFormat):
    """`code * scale + offset`, with the low nibble first."""

    def element(self, codes: Value, scales: Value, n: Index, k: Index) -> Scalar:
        pair, group = at(codes, 0, n, self.column("b", k)), self.column("scales", k)
        code = sc.cast(sc.where(sc.below(k % 2, 1), pair & 15, pair / 16), scales.dtype)
        return code * at(scales, 0, n, group) + at(scales, 0, n, group + 1)

    def nearest(self, x: Tensor, scales: Tensor) -> Tensor:
        return (x - scales[..., 1:]).div_(scales[..., :1]).round_().clamp_(*self.code_range)

    def number(self, codes: Tensor, scales: Tensor) -> Tensor:
        return codes * scales[..., :1] + scales[..., 1:]

    def _scales(self, least: Tensor, greatest: Tensor, dtype: torch.dtype) -> Tensor:
        offset = least.to(dtype).float()
        return torch.cat([_step(greatest - offset, 15, dtype), offset], -1)


class _FloatNibbles(BlockFormat):
    """`e2m1(code) * scale`, with a power of two as the scale, for values that fit exactly."""

    def element(self, codes: Value, scales: Value, n: Index, k: Index) -> Scalar:
        pair = sc.cast(at(codes, 0, n, self.column("b", k)), DType.INT32)
        code = sc.where(sc.below(k % 2, 1), pair, pair / 16)
        size = code & 7
        halves = size + sc.apply("maximum", size - 4, 0) + sc.apply("maximum", size - 6, 0) * 2
        number = sc.cast(sc.where((code & 8) > 0, -halves, halves), scales.dtype) * 0.5
        return number * at(scales, 0, n, self.column("scales", k))

    def nearest(self, x: Tensor, scales: Tensor) -> Tensor:
        sizes = torch.bucketize((x / scales).abs().contiguous(), x.new_tensor(_E2M1[:-1]))
        return sizes + 8 * (x < 0)

    def number(self, codes: Tensor, scales: Tensor) -> Tensor:
        return scales.new_tensor([*_E2M1, *(-x for x in _E2M1)])[codes.long()] * scales

    def _scales(self, least: Tensor, greatest: Tensor, dtype: torch.dtype) -> Tensor:
        """The largest of a group becomes 4 or 6. If it was stored as less, all still fit."""
        exponent = torch.maximum(greatest, -least).frexp().exponent
        return _step(torch.ldexp(torch.ones_like(least), exponent - 3), 1, dtype)


@on_any_device
def is_mxfp4(weight: Tensor) -> bool:
    """Whether that format holds them exactly. A matrix as plain as all zeros does not count."""
    glance = weight[0, :_GLANCE]
    if glance.shape[1] % MXFP4.group or len(glance.abs().unique()) < len(_E2M1):
        return False
    pieces = (x for matrix in weight for x in matrix.split(max(_PIECE // glance.shape[1], 1)))
    return all(
        x.isfinite().all() and MXFP4.round_trip(x).equal(x.float()) for x in (glance, *pieces)
    )


def may_be_mxfp4(weight: Tensor) -> bool:
    """At a glance, for which no weight has to move."""
    return is_mxfp4(weight[:1, :_GLANCE])


PLAIN = WeightFormat("plain")
MXFP4 = _FloatNibbles(
    "mxfp4", group=32, code_type=torch.uint8, codes_per_byte=2, scales_per_group=1
)
FORMATS: dict[str, BlockFormat] = {
    "int8": _Symmetric(
        "int8", group=64, code_type=torch.int8, codes_per_byte=1, scales_per_group=1
    ),
    "int4": _Nibbles("int4", group=32, code_type=torch.uint8, codes_per_byte=2, scales_per_group=2),
}
