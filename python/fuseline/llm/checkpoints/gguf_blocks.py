"""ggml's block types. Each function takes the bytes of the blocks, as `[..., N, blocks, bytes]`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fuseline.compiler.frontend.quantized_weights import QuantizedWeight


def _half(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16).squeeze(-1)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """A row's numbers. Each `run` bytes hold `run` of them in their lowest bits, then the next."""
    runs = data.flatten(-2).unflatten(-1, (-1, run))
    return torch.stack([runs >> x & 2**bits - 1 for x in range(0, 8, bits)], -2).flatten(-3)


def _q8_0(blocks: Tensor) -> QuantizedWeight:
    scales, codes = blocks.split([2, 32], -1)
    return QuantizedWeight(codes.flatten(-2).contiguous().view(torch.int8), 8, 32, _half(scales))


def _q4_or_q5(blocks: Tensor, bits: int, has_offsets: bool) -> QuantizedWeight:
    scales, offsets, high, low = blocks.split([2, 2 if has_offsets else 0, 4 * (bits - 4), 16], -1)
    codes = _fields(low, 4, 16)
    if bits == 5:
        codes |= _fields(high, 1, 1) << 4
    if has_offsets:
        return QuantizedWeight(codes, bits, 32, _half(scales), offsets=_half(offsets))
    return QuantizedWeight(codes, bits, 32, _half(scales), zeros=2 ** (bits - 1))


def _q2_k(blocks: Tensor) -> QuantizedWeight:
    both, codes, d, dmin = blocks.split([16, 64, 2, 2], -1)
    both, factors = both.flatten(-2), (_half(d), -_half(dmin))
    return QuantizedWeight(_fields(codes, 2, 32), 2, 16, both & 15, 0, both >> 4, factors)


def _q3_k(blocks: Tensor) -> QuantizedWeight:
    high, low, low_scales, high_scales, d = blocks.split([32, 64, 8, 4, 2], -1)
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    scales = (_fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4).view(torch.int8) - 32
    return QuantizedWeight(codes, 3, 16, scales, zeros=4, factors=(_half(d),))


def _six_bits(first: Tensor, low: Tensor) -> Tensor:
    """Four numbers have a byte each, whose top two bits go above `low` to make four more."""
    return torch.cat([first & 63, low | first >> 6 << 4], -1).flatten(-2)


def _q4_or_q5_k(blocks: Tensor, bits: int) -> QuantizedWeight:
    d, dmin, scales, mins, rest, high, low = blocks.split([2, 2, 4, 4, 4, 32 * (bits - 4), 128], -1)
    codes = _fields(low, 4, 32)
    if bits == 5:
        codes |= _fields(high, 1, 32) << 4
    scales, mins = _six_bits(scales, rest & 15), _six_bits(mins, rest >> 4)
    return QuantizedWeight(codes, bits, 32, scales, 0, mins, (_half(d), -_half(dmin)))


def _q6_k(blocks: Tensor) -> QuantizedWeight:
    low, high, scales, d = blocks.split([128, 64, 16, 2], -1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    scales = scales.flatten(-2).contiguous().view(torch.int8)
    return QuantizedWeight(codes, 6, 16, scales, zeros=32, factors=(_half(d),))


BLOCK_TYPES: dict[str, Callable[[Tensor], QuantizedWeight]] = {
    "Q4_0": partial(_q4_or_q5, bits=4, has_offsets=False),
    "Q4_1": partial(_q4_or_q5, bits=4, has_offsets=True),
    "Q5_0": partial(_q4_or_q5, bits=5, has_offsets=False),
    "Q5_1": partial(_q4_or_q5, bits=5, has_offsets=True),
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": partial(_q4_or_q5_k, bits=4),
    "Q5_K": partial(_q4_or_q5_k, bits=5),
    "Q6_K": _q6_k,
}
