"""Activations in e4m3, with a scale for each row. As loops, they fuse with what makes the rows."""

from dataclasses import replace

from fuseline.compiler.backends.cuda.tiling import generation
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop, through_views
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Loop, Value
from fuseline.compiler.ir.index import Index, upper
from fuseline.compiler.ir.scalar import Scalar, apply
from fuseline.compiler.ops.codes import CODES
from fuseline.compiler.ops.quantized import QuantizedMatmul
from fuseline.compiler.ops.reductions import reduce

_GREATEST = CODES["fp8"].greatest
_LEAST_PEAK = 2.0**-100  # which keeps the inverse of a scale finite
_LEAST_INVERSE = 2.0**-140  # which keeps an infinity, and nothing else of its row
_LEAST_ROWS = 128  # Fewer are bound by reading the weights.
# Measured on an H100: multiplications in which FP8 saves a microsecond, and activations that are
# rounded in one.
_SAVED, _ROUNDED = 1e9, 2e6
_DISPATCH = 1.5  # microseconds


def has_fp8(arch: str) -> bool:
    return generation(arch) >= 89


def gains(rows: int, columns: int, depth: int) -> bool:
    return rows >= _LEAST_ROWS and rows * depth * (columns / _SAVED - 1 / _ROUNDED) > _DISPATCH


def multiplies_in_fp8(product: Value, arch: str) -> bool:
    """It goes by the most rows, so that no result depends on how many a call has."""
    may = isinstance(product.op, QuantizedMatmul) and product.op.may_round
    sizes = map(upper, (*product.shape[1:], product.inputs[0].shape[2]))
    return may and has_fp8(arch) and product.dtype.is_narrow_float and gains(*sizes)


def _unstored(a: Value, *indices: Index) -> Scalar:
    """From an activation function of its own, which then runs here and in no epilogue.

    Rounding waits for memory, and has the time.
    """
    load = through_views(at(a, *indices))
    made: Value = load.attr
    if not isinstance(made.op, Loop) or len(made.inputs) != 1 or made.inputs[0].size != made.size:
        return load
    is_pointwise = all(x.op not in ("fold", "reduce") for x in sc.walk([made.op.body]))
    return at(replace(made), *load.indices) if is_pointwise and not made.op.stored else load


def rounded_rows(a: Value) -> tuple[Value, Value]:
    """The codes and the scales. Of a row that holds infinities, only their signs are left."""
    sizes = loop(a.shape, DType.FLOAT32, lambda *i: apply("abs", _unstored(a, *i)))
    peaks = reduce("maximum", sizes, 2)

    def peak(m: Index) -> Scalar:
        return apply("maximum", at(peaks, 0, m, 0), _LEAST_PEAK)

    def code(i: Index, m: Index, k: Index) -> Scalar:
        return sc.make("e4m3_of", DType.UINT8, (_unstored(a, i, m, k) * at(inverses, m),))

    inverses = loop(
        a.shape[1:2], DType.FLOAT32, lambda m: apply("maximum", _GREATEST / peak(m), _LEAST_INVERSE)
    )
    scales = loop(a.shape[1:2], DType.FLOAT32, lambda m: peak(m) / _GREATEST)
    return copy(loop(a.shape, DType.UINT8, code)), scales
