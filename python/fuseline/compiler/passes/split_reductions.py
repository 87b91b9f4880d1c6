"""Reduce very long rows in two stages, so that many threads share one and a sum stays accurate."""

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, element, loop, through_views
from fuseline.compiler.ir.graph import Graph, Loop, Value
from fuseline.compiler.ir.index import Index, Var
from fuseline.compiler.ir.scalar import Scalar

_LONGEST_ROW = 1 << 16
_PIECE = 4096
# Across rows, such as a pool over an image that is channels-last, threads share the results too.
_LONGEST_COLUMN, _COLUMN_PIECE, _FEW_COLUMNS = 2048, 256, 4096


def _is_across(term: Scalar, over: tuple[Var, ...]) -> bool:
    """Whether what it reads lies side by side along the results, and not along the reduction."""
    offsets = [x.attr.offset(x.indices) for x in map(through_views, sc.loads([term]))]
    along = {var for x in offsets for var in ix.variables(x) if ix.stride(x, var) == 1}
    return bool(along) and along.isdisjoint(over)


def _split(value: Value) -> Value | None:
    if not isinstance(value.op, Loop) or value.op.body.op != "reduce":
        return None
    combiner, over = value.op.body.attr
    extents = [var.extent for var in over]
    length = ix.product(extents)
    if ix.upper(length) <= _LONGEST_COLUMN:
        return None
    whole = element(value, value.axes)
    body, over = whole.args[0], whole.attr[1]
    is_across = ix.usual(value.size) <= _FEW_COLUMNS and _is_across(body, over)
    if ix.upper(length) <= _LONGEST_ROW and not is_across:
        return None
    width = _COLUMN_PIECE if is_across else _PIECE

    def piece(*i: Index) -> Scalar:
        def term(k: Index) -> Scalar:
            position = i[-1] * width + k
            (x,) = sc.rewrite([body], ix.bind(over, ix.unflatten(position, extents)))
            return sc.where(sc.below(position, length), x, sc.identity(combiner, x.dtype))

        return sc.combine("reduce", combiner, [width], term)

    count = ix.ceil_div(length, width)
    pieces = loop((*value.shape, count), value.dtype, piece)

    def total(*i: Index) -> Scalar:
        return sc.combine("reduce", combiner, [count], lambda k: at(pieces, *i, k))

    return loop(value.shape, value.dtype, total)


def split_long_reductions(graph: Graph) -> None:
    graph.transform(_split)
