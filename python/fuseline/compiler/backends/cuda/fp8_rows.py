"""Activations in e4m3, with a scale for each row. As loops, they fuse with what makes the rows."""

import math

from fuseline.compiler.backends.cuda.tiling import generation
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index, upper
from fuseline.compiler.ir.scalar import Scalar, apply
from fuseline.compiler.ops.codes import CODES
from fuseline.compiler.ops.quantized import QuantizedMatmul
from fuseline.compiler.ops.reductions import reduce

_GREATEST = CODES["fp8"].greatest
_LEAST_PEAK = 2.0**-100  # which keeps the inverse of a scale finite
_LEAST_ROWS = 128  # Fewer are bound by reading the weights.
# From an H100's peak rates: multiplications in which FP8 saves a microsecond, and activations that
# are rounded in one.
_SAVED, _ROUNDED = 6e8, 1.2e6
_DISPATCH = 1  # microseconds


def has_fp8(arch: str) -> bool:
    return generation(arch) >= 89


def gains(rows: int, columns: int, depth: int) -> bool:
    return rows >= _LEAST_ROWS and rows * depth * (columns / _SAVED - 1 / _ROUNDED) > _DISPATCH


def multiplies_in_fp8(product: Value, arch: str) -> bool:
    """It goes by the most rows, so that no result depends on how many a call has."""
    may = isinstance(product.op, QuantizedMatmul) and product.op.may_round
    sizes = map(upper, (*product.shape[1:], product.inputs[0].shape[2]))
    return may and has_fp8(arch) and product.dtype.is_narrow_float and gains(*sizes)


def rounded_rows(a: Value) -> tuple[Value, Value]:
    """The codes and the scales. Of a row that holds infinities, only their signs are left."""
    peaks = reduce("maximum", loop(a.shape, DType.FLOAT32, lambda *i: apply("abs", at(a, *i))), 2)

    def peak(m: Index) -> Scalar:
        return apply("maximum", at(peaks, 0, m, 0), _LEAST_PEAK)

    def code(i: Index, m: Index, k: Index) -> Scalar:
        x = at(a, i, m, k)
        scaled = sc.where(apply("abs", x) < math.inf, x * at(inverses, m), x)
        return sc.make("e4m3_of", DType.UINT8, (scaled,))

    inverses = loop(a.shape[1:2], DType.FLOAT32, lambda m: _GREATEST / peak(m))
    scales = loop(a.shape[1:2], DType.FLOAT32, lambda m: peak(m) / _GREATEST)
    return copy(loop(a.shape, DType.UINT8, code)), scales
