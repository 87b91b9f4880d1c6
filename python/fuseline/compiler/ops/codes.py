"""The small numbers that stand for weights, and how a row of them lies in bytes.

Two codes of 4 bits share a byte, with the first in its low nibble. Sixteen of 6 bits are 8 such
bytes, and then 4 with their high bits: byte `i` has those of the nibbles in bytes `i` and `4 + i`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_RUN, _RUN_BYTES = 16, 12  # of 6-bit codes

Reader = Callable[[Index], Scalar]  # of a row's bytes or its codes, as int32


def bits_of(word: Scalar, first: Index | Scalar, count: int) -> Scalar:
    shift = first if isinstance(first, Scalar) else sc.of_index(first, DType.INT32)
    return apply("shift_right", word, shift) & (1 << count) - 1


def float_of(bits: Scalar, dtype: DType) -> Scalar:
    bits = apply("shift_left", bits, 16) if dtype is DType.BFLOAT16 else bits
    name = "half_of_bits" if dtype is DType.FLOAT16 else "float_of_bits"
    return sc.make(name, DType.FLOAT32, (bits,))


def signed(byte: Scalar) -> Scalar:
    return sc.cast(apply("xor", byte, 128) - 128, DType.FLOAT32)


def _nibbles(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def _apart(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


@dataclass(frozen=True)
class Codes:
    """This class has unsigned integers. A code is a uint8, and its number a float32."""

    bits: int
    least: float
    greatest: float
    is_float = False

    def round(self, x: Tensor) -> Tensor:
        """In place, to the nearest number."""
        return x.round_().clamp_(self.least, self.greatest)

    def encode(self, numbers: Tensor) -> Tensor:
        return numbers.to(torch.uint8)

    def decode(self, codes: Tensor) -> Tensor:
        return codes.float()

    def number(self, code: Scalar) -> Scalar:
        return sc.cast(code, DType.FLOAT32)

    def pack(self, codes: Tensor) -> Tensor:
        if self.bits != 6:
            return codes if self.bits == 8 else _nibbles(codes)
        runs = codes.unflatten(-1, (-1, _RUN))
        high = runs[..., ::2] >> 4 | runs[..., 1::2] >> 4 << 2
        return torch.cat([_nibbles(runs & 15), high[..., :4] | high[..., 4:] << 4], -1).flatten(-2)

    def unpack(self, packed: Tensor) -> Tensor:
        if self.bits != 6:
            return packed if self.bits == 8 else _apart(packed)
        low, high = packed.unflatten(-1, (-1, _RUN_BYTES)).split(8, -1)
        high = torch.cat([high, high >> 4], -1)
        return (_apart(low) | torch.stack([high << 4, high << 2], -1).flatten(-2) & 48).flatten(-2)

    def first_byte(self, k: Index) -> Index:
        """Of those that have code `k`, or its whole run."""
        return k // _RUN * _RUN_BYTES if self.bits == 6 else k // (8 // self.bits)

    def code(self, byte: Reader, k: Index) -> Scalar:
        first = self.first_byte(k)
        if self.bits != 6:
            return byte(first) if self.bits == 8 else bits_of(byte(first), k % 2 * 4, 4)
        low = bits_of(byte(first + k % _RUN // 2), k % 2 * 4, 4)
        return low + bits_of(byte(first + 8 + k % 8 // 2), k % _RUN // 8 * 4 + k % 2 * 2, 2) * 16

    def byte(self, code: Reader, i: Index) -> Scalar:
        if self.bits != 6:
            return code(i) if self.bits == 8 else code(2 * i) + code(2 * i + 1) * 16
        k = i // _RUN_BYTES * _RUN + i % _RUN_BYTES % 8 * 2
        low = (code(k) & 15) + (code(k + 1) & 15) * 16
        first = i // _RUN_BYTES * _RUN + i % 4 * 2
        a, b, c, d = (bits_of(code(first + n), 4, 2) for n in (0, 1, 8, 9))
        return sc.where(sc.below(i % _RUN_BYTES, 8), low, a + b * 4 + c * 16 + d * 64)


class _Signed(Codes):
    def encode(self, numbers: Tensor) -> Tensor:
        return numbers.to(torch.int8).view(torch.uint8)

    def decode(self, codes: Tensor) -> Tensor:
        return codes.view(torch.int8).float()

    def number(self, code: Scalar) -> Scalar:
        return signed(code)


class _E4M3(Codes):
    """Its two NaNs are never stored."""

    is_float = True

    def round(self, x: Tensor) -> Tensor:
        return x.copy_(self.decode(self.encode(x.clamp_(self.least, self.greatest))))

    def encode(self, numbers: Tensor) -> Tensor:
        return numbers.to(torch.float8_e4m3fn).view(torch.uint8)

    def decode(self, codes: Tensor) -> Tensor:
        return codes.view(torch.float8_e4m3fn).float()

    def number(self, code: Scalar) -> Scalar:
        normal = float_of(((code & 127) + (120 << 3)) * (1 << 20), DType.FLOAT32)
        size = apply("minimum", normal, normal * 2 - 2**-6)  # which is less for a subnormal
        return sc.where(code > 127, -size, size)


class _E2M1(Codes):
    """It rounds away from zero, which serves values that fit exactly."""

    is_float = True

    def round(self, x: Tensor) -> Tensor:
        return x.copy_(self.decode(self.encode(x)))

    def encode(self, numbers: Tensor) -> Tensor:
        sizes = torch.bucketize(numbers.abs().contiguous(), numbers.new_tensor(E2M1[:-1]))
        return (sizes + 8 * (numbers < 0)).to(torch.uint8)

    def decode(self, codes: Tensor) -> Tensor:
        return torch.tensor([*E2M1, *(-x for x in E2M1)], device=codes.device)[codes.int()]

    def number(self, code: Scalar) -> Scalar:
        size = code & 7
        halves = size + apply("maximum", size - 4, 0) + apply("maximum", size - 6, 0) * 2
        return sc.cast(sc.where(code > 7, -halves, halves), DType.FLOAT32) * 0.5


CODES = {
    "int4": Codes(4, 0, 15),
    "int6": Codes(6, 0, 63),
    "int8": _Signed(8, -127, 127),
    "fp8": _E4M3(8, -448, 448),
    "mxfp4": _E2M1(4, -6, 6),
}
