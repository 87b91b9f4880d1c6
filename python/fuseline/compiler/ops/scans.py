"""Running sums, products and extremes."""

from dataclasses import dataclass
from functools import partial

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop, streamed
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Streaming, Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply
from fuseline.compiler.ops.pointwise import as_stored, convert, is_nan, logaddexp
from fuseline.compiler.ops.reductions import finish
from fuseline.compiler.ops.registry import Result, lowers
from fuseline.compiler.ops.views import around, axis, ranked, reshape

_SHORT = 4  # elements, which each result can afford to combine by itself


def combined(combiner: str, a: Scalar, b: Scalar) -> Scalar:
    return logaddexp(a, b) if combiner == "logaddexp" else apply(combiner, a, b)


@dataclass(frozen=True)
class Scan(Streaming):
    """Each element of `[outer, length, inner]`, combined with all before it along the length."""

    combiner: str
    element: Scalar

    @property
    def hooks(self) -> tuple[Scalar, ...]:
        return (self.element,)

    def decompose(self, value: Value) -> Value:
        """Each pass doubles the span that an element covers."""

        def doubled(old: Value, span: int, o: Index, j: Index, c: Index) -> Scalar:
            both = combined(self.combiner, at(old, o, j - span, c), at(old, o, j, c))
            return sc.where(sc.below(j, span), at(old, o, j, c), both)

        (x,) = value.inputs
        for bit in range((ix.upper(x.shape[1]) - 1).bit_length()):
            x = loop(x.shape, value.dtype, partial(doubled, x, 1 << bit))
        return x


def scan_of(combiner: str, x: Value) -> Value:
    op = Scan(combiner, streamed(x))
    value = Value(op, (x,), x.shape, x.dtype.compute)
    return op.decompose(value) if 0 in x.shape or ix.upper(x.shape[1]) <= _SHORT else value


def running(combiner: str, x: Value, dim: int) -> Value:
    return reshape(scan_of(combiner, around(x, dim)), x.shape)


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


lowers("logcumsumexp.default")(partial(_cumulative, "logaddexp"))
