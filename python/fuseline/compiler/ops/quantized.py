"""A product with a quantised matrix."""

from dataclasses import dataclass, replace

from fuseline.compiler.ir.build import loop
from fuseline.compiler.ir.graph import Template, Value
from fuseline.compiler.ops.experts import GatheredMatmul
from fuseline.compiler.ops.matmul import Matmul
from fuseline.compiler.ops.weight_formats import PLAIN, BlockFormat, WeightFormat


@dataclass(frozen=True)
class QuantizedMatmul(Template):
    """A `Matmul` with one batch."""

    format: BlockFormat

    @property
    def operand_names(self) -> tuple[str, ...]:
        return "a", *self.format.parts, "bias"

    def decompose(self, value: Value) -> Value:
        a, codes, scales, *bias = value.inputs
        shape = (1, value.shape[2], a.shape[2])
        b = loop(shape, value.dtype, lambda _, n, k: self.format.element(codes, scales, n, k))
        return replace(value, op=Matmul(), inputs=(a, b, *bias))


def format_of(product: Value) -> WeightFormat:
    return product.op.format if isinstance(product.op, QuantizedMatmul | GatheredMatmul) else PLAIN
