"""How the matrix of a product is stored: as it is, or as codes in groups that share a scale."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index, ceil_div, upper
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.codes import CODES, Codes, bits_of, float_of, signed

DEPTH_MULTIPLE = 64  # to which the codes of a row are padded
SPAN = 128  # the largest group, and the columns that share factors
GROUPS = SPAN, 64, 32, 16

Shift = Literal["none", "offset", "zero"]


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
        """Of a code, or 0."""
        return 0

    @property
    def in_kernels(self) -> str:
        """Its type, which is spelt alike on every target."""
        return "void"


@dataclass(frozen=True)
class BlockFormat(WeightFormat):
    """A matrix `[N, K]` as the `CODES` of its name, and a scale for each `group` along K.

    A weight is `(number - zero) * scale + offset`. With a `shift`, each scale is followed by its
    group's offset or its own zero. They are floats of any type, unless it has `factors`: the scales
    of a `SPAN` are then int32 words. The first has a float16 for the scales and one for what
    follows them, and the others have the int8s that those multiply.
    """

    group: int
    shift: Shift = "none"
    zero: int = 0
    factors: bool = False

    @property
    def parts(self) -> tuple[str, ...]:
        return "b", "scales"

    @property
    def codes(self) -> Codes:
        return CODES[self.name]

    @property
    def bits(self) -> int:
        return self.codes.bits

    @property
    def per_group(self) -> int:
        return 1 if self.shift == "none" else 2

    @property
    def in_kernels(self) -> str:
        codes = self.bits, str(self.codes.is_float).lower()
        given = *codes, self.group, f"fl::Shift::{self.shift}", self.zero, str(self.factors).lower()
        return f"fl::Format<{', '.join(map(str, given))}>"

    @property
    def _block(self) -> tuple[int, int]:
        """The columns whose scales lie together, and the elements that those take."""
        if self.factors:
            return SPAN, 1 + ceil_div(SPAN // self.group * self.per_group, 4)
        return self.group, self.per_group

    def column(self, part: str, k: Index) -> Index:
        """Where in its row a part begins to have what weight `k` needs."""
        columns, size = self._block
        return k // columns * size if part == "scales" else self.codes.first_byte(k)

    def width(self, part: str, depth: int) -> int:
        """Of a row of that part."""
        padded = depth + -depth % max(DEPTH_MULTIPLE, self._block[0] if part == "scales" else 1)
        return upper(self.column(part, padded))

    def element(self, codes: Value, scales: Value, i: Index, n: Index, k: Index) -> Scalar:
        """One weight of matrix `i`."""

        def scale(which: int) -> Scalar:
            first = self.column("scales", k)
            if not self.factors:
                return at(scales, i, n, first + which)
            factor = float_of(bits_of(at(scales, i, n, first), 16 * which, 16), DType.FLOAT16)
            place = k % SPAN // self.group * self.per_group + which
            return factor * signed(
                bits_of(at(scales, i, n, first + 1 + place // 4), place % 4 * 8, 8)
            )

        code = self.codes.code(lambda j: sc.cast(at(codes, i, n, j), DType.INT32), k)
        number = self.codes.number(code)
        if self.shift == "offset":
            return number * scale(0) + scale(1)
        return (number - (scale(1) if self.shift == "zero" else self.zero)) * scale(0)

    def weights(self, numbers: Tensor, scales: Tensor) -> Tensor:
        """A group is along the last axis of both, in float32."""
        if self.shift == "offset":
            return numbers * scales[..., :1] + scales[..., 1:]
        zero = scales[..., 1:] if self.shift == "zero" else self.zero
        return (numbers - zero) * scales[..., :1]

    def dequantize(self, codes: Tensor, scales: Tensor, depth: int) -> Tensor:
        """From its parts, in float32."""
        numbers = self.codes.decode(self.codes.unpack(codes))
        numbers = torch.nn.functional.pad(numbers, (0, -numbers.shape[-1] % self.group))
        numbers = numbers.unflatten(-1, (-1, self.group))
        if self.factors:
            words = scales.unflatten(-1, (-1, self._block[1]))
            factors = words[..., :1].contiguous().view(torch.float16)[..., None, : self.per_group]
            small = words[..., 1:].contiguous().view(torch.int8).unflatten(-1, (-1, self.per_group))
            scales = (small[..., : SPAN // self.group, :] * factors.float()).flatten(-3)
        scales = scales.float().unflatten(-1, (-1, self.per_group))[..., : numbers.shape[-2], :]
        return self.weights(numbers, scales).flatten(-2)[..., :depth]


PLAIN = WeightFormat("plain")
MXFP4 = BlockFormat("mxfp4", 32)
FORMATS = {  # by the option `quantize`
    "int8": BlockFormat("int8", 64),
    "int4": BlockFormat("int4", 32, "offset"),
    "fp8": BlockFormat("fp8", SPAN),
}
