"""Running sums, products and extremes."""

from collections.abc import Sequence
from functools import partial

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply
from fuseline.compiler.ops.pointwise import as_stored, convert, is_nan, logaddexp
from fuseline.compiler.ops.reductions import finish
from fuseline.compiler.ops.registry import Result, lowers
from fuseline.compiler.ops.views import axis, ranked, replaced

_BLOCK = 32


def running(combiner: str, x: Value, dim: int) -> Value:
    """Each element combines its own block up to itself with the result of the blocks before."""
    size, dtype = x.shape[dim], x.dtype.compute
    width, nothing = min(ix.upper(size), _BLOCK), sc.identity(combiner, dtype)

    def of_block(i: Sequence[Index], first: Index, end: Index) -> Scalar:
        def element(k: Index) -> Scalar:
            return sc.where(sc.below(first + k, end), at(x, *replaced(i, dim, first + k)), nothing)

        return sc.combine("fold", combiner, [width], element)

    if ix.upper(size) <= _BLOCK:
        return loop(x.shape, dtype, lambda *i: of_block(i, 0, i[dim] + 1))
    shape = replaced(x.shape, dim, ix.ceil_div(size, width))
    blocks = loop(shape, dtype, lambda *i: of_block(i, i[dim] * width, size))
    earlier = running(combiner, blocks, dim)

    def body(*i: Index) -> Scalar:
        block = i[dim] // width
        before = sc.where(sc.below(0, block), at(earlier, *replaced(i, dim, block - 1)), nothing)
        return apply(combiner, before, of_block(i, block * width, i[dim] + 1))

    return loop(x.shape, dtype, body)


def _cumulative(combiner: str, out: Result, x: Value, dim: int) -> Value:
    return finish(out, running(combiner, ranked(convert(x, out.dtype)), axis(dim, x.rank)))


lowers("cumsum.default")(partial(_cumulative, "add"))
lowers("cumprod.default")(partial(_cumulative, "mul"))


def _extremes(combiner: str, out: Result, x: Value, dim: int) -> list[Value]:
    """Each comes with the last position so far that has it, or a NaN."""
    x, dim = as_stored(ranked(x)), axis(dim, x.rank)
    extremes = running(combiner, x, dim)

    def record(*i: Index) -> Scalar:
        found = apply("eq", at(x, *i), at(extremes, *i)) | is_nan(at(x, *i))
        return sc.where(found, sc.of_index(i[dim]), 0)

    positions = running("maximum", loop(x.shape, DType.INT64, record), dim)
    return [finish(out, extremes), finish(Result(out.shape, DType.INT64), positions)]


lowers("cummax.default")(partial(_extremes, "maximum"))
lowers("cummin.default")(partial(_extremes, "minimum"))


@lowers("logcumsumexp.default")
def _log_cumsum_exp(out: Result, x: Value, dim: int) -> Value:
    """No shift suits a whole row, so each pass doubles the span that an element covers."""
    x, dim = ranked(x), axis(dim, x.rank)

    def doubled(old: Value, span: int, *i: Index) -> Scalar:
        both = logaddexp(at(old, *replaced(i, dim, i[dim] - span)), at(old, *i))
        return sc.where(sc.below(i[dim], span), at(old, *i), both)

    for bit in range(max(ix.upper(x.shape[dim]) - 1, 0).bit_length()):
        x = loop(x.shape, x.dtype.compute, partial(doubled, x, 1 << bit))
    return finish(out, x)
