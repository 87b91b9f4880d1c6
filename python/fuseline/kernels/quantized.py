"""Weights in 8 or 4 bits, in groups along the depth that share a scale.

| bits | codes | scales, in the weight's type | weight |
|---|---|---|---|
| 8 | `int8[N, K]` | `[N, K / 64]` | `code * scale` |
| 4 | `uint8[N, K / 2]`, low nibble first | `[N, K / 32 * 2]` | `code * scale + offset` |
"""

from dataclasses import dataclass, replace

import torch

from fuseline.errors import FuselineError
from fuseline.ir import scalar as sc
from fuseline.ir.build import at, loop
from fuseline.ir.graph import Template, Value
from fuseline.ir.index import Index
from fuseline.ir.scalar import Scalar
from fuseline.kernels.matmul import Matmul

DEPTH_MULTIPLE = 64
_GROUP = {8: 64, 4: 32}
_PIECE = 1 << 22  # weights quantised at a time, which keeps their float32 copies small


def _quantize_rows(rows: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    groups = rows.float().unflatten(1, (-1, _GROUP[bits]))
    least, greatest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    if not (greatest - least).isfinite().all():
        raise FuselineError("a weight that holds an infinity or a NaN cannot be quantised.")
    scale = torch.maximum(greatest, -least) / 127 if bits == 8 else (greatest - least) / 15
    scale = scale.to(rows.dtype)  # the codes are chosen for the scale as it is stored
    divisor = torch.where(scale == 0, 1, scale).float()
    if bits == 8:
        return (groups / divisor).round_().clamp_(-127, 127).to(torch.int8).flatten(1), scale[
            ..., 0
        ]
    codes = (groups - least).div_(divisor).round_().clamp_(0, 15).to(torch.uint8).flatten(1)
    return codes[:, ::2] | codes[:, 1::2] << 4, torch.cat(
        [scale, least.to(rows.dtype)], -1
    ).flatten(1)


def quantize(weight: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and scales of `weight[N, K]`, whose depth is padded with zeros."""
    padding = (0, -weight.shape[1] % DEPTH_MULTIPLE)
    pieces = weight.detach().split(max(_PIECE // weight.shape[1], 1))
    parts = [_quantize_rows(torch.nn.functional.pad(rows, padding), bits) for rows in pieces]
    return torch.cat([codes for codes, _ in parts]), torch.cat([scales for _, scales in parts])


def round_trip(weight: torch.Tensor, bits: int) -> torch.Tensor:
    """The weight that a quantised program computes with, in float32."""
    codes, scales = quantize(weight, bits)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    groups = codes.float().unflatten(1, (-1, _GROUP[bits]))
    scales = scales.float().unflatten(1, (groups.shape[1], -1))
    restored: torch.Tensor = groups * scales[..., :1] + (scales[..., 1:] if bits == 4 else 0)
    return restored.flatten(1)[:, : weight.shape[1]]


def storage_column(k: Index, bits: int, *, scales: bool) -> Index:
    """Where in its row the code of weight `k` is, or its scale."""
    return k // _GROUP[bits] * (8 // bits) if scales else k // (8 // bits)


def weight_at(codes: Value, scales: Value, bits: int, n: Index, k: Index) -> Scalar:
    """One dequantised weight. `codes` and `scales` have a leading batch of 1."""
    code = at(codes, 0, n, storage_column(k, bits, scales=False))
    group = storage_column(k, bits, scales=True)
    if bits == 8:
        return sc.cast(code, scales.dtype) * at(scales, 0, n, group)
    nibble = sc.cast(sc.where(sc.below(k % 2, 1), code & 15, code / 16), scales.dtype)
    return nibble * at(scales, 0, n, group) + at(scales, 0, n, group + 1)


@dataclass(frozen=True)
class QuantizedMatmul(Template):
    """A `Matmul` with one batch, whose inputs are `a`, codes, scales and an optional bias."""

    bits: int

    def decompose(self, value: Value) -> Value:
        a, codes, scales, *bias = value.inputs
        shape = (1, value.shape[2], a.shape[2])
        b = loop(shape, value.dtype, lambda _, n, k: weight_at(codes, scales, self.bits, n, k))
        return replace(value, op=Matmul(), inputs=(a, b, *bias))
