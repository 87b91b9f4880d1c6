"""Reduce very long rows in two stages, so that many threads share one and a sum stays accurate."""

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, element, loop
from fuseline.compiler.ir.graph import Graph, Loop, Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar

_LONGEST_ROW = 1 << 16
_PIECE = 4096


def _split(value: Value) -> Value | None:
    if not isinstance(value.op, Loop) or value.op.body.op != "reduce":
        return None
    combiner, over = value.op.body.attr
    extents = [var.extent for var in over]
    length = ix.product(extents)
    if ix.upper(length) <= _LONGEST_ROW:
        return None
    body = element(value, value.axes).args[0]

    def piece(*i: Index) -> Scalar:
        def term(k: Index) -> Scalar:
            position = i[-1] * _PIECE + k
            (x,) = sc.rewrite([body], ix.bind(over, ix.unflatten(position, extents)))
            return sc.where(sc.below(position, length), x, sc.identity(combiner, x.dtype))

        return sc.combine("reduce", combiner, [_PIECE], term)

    count = ix.ceil_div(length, _PIECE)
    pieces = loop((*value.shape, count), value.dtype, piece)

    def whole(*i: Index) -> Scalar:
        return sc.combine("reduce", combiner, [count], lambda k: at(pieces, *i, k))

    return loop(value.shape, value.dtype, whole)


def split_long_reductions(graph: Graph) -> None:
    graph.transform(_split)
