"""Attention that passes over the keys which a constant band hides.

Eager adds the mask, so a hidden value or score that is not finite still reaches its query. The
keys are therefore skipped only after a look at all the operands, which takes linear time.
"""

from dataclasses import replace

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, attach, copy, detach, loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.attention import Attention, score_axes
from fuseline.compiler.ops.reductions import reduce
from fuseline.compiler.ops.views import reshape

_PIECE = 64  # positions
_LARGEST = 1e30  # which leaves room for a scale


def hidden_work(value: Value) -> int:
    """The multiplications that skipping would spare, if it has a band and does not skip yet."""
    op = value.op
    if not isinstance(op, Attention) or not op.band or op.visible.vars:
        return 0
    (q, k, v), (back, ahead) = value.inputs[:3], op.band
    queries, keys = ix.upper(q.shape[2]), ix.upper(k.shape[2])
    hidden = sum(min(max(i - back, 0), keys) + max(keys - 1 - i - ahead, 0) for i in range(queries))
    return hidden * ix.upper(ix.product(q.shape[:2]) * (q.shape[3] + v.shape[3]))


def _are_finite(q: Value, k: Value, v: Value) -> Value:
    """For each batch. The squares of a query and a key add up to more than their product."""
    batches, heads, keys, _ = k.shape

    def of_piece(b: Index, h: Index, piece: Index) -> Scalar:
        def term(j: Index, d: Index) -> Scalar:
            point = b, h, piece * _PIECE + j, d
            x, y, z = (sc.where(sc.inside(point, x.shape), at(x, *point), 0) for x in (q, k, v))
            return x * x + y * y + z * 0

        return sc.combine("reduce", "add", [_PIECE, ix.maximum(k.shape[3], v.shape[3])], term)

    shape = batches, heads, ix.ceil_div(ix.maximum(keys, q.shape[2]), _PIECE)
    totals = reshape(reduce("add", copy(loop(shape, k.dtype.compute, of_piece)), (1, 2)), [batches])
    return copy(loop([batches], DType.BOOL, lambda b: at(totals, b) < _LARGEST))


def skipping_hidden_keys(value: Value) -> Value:
    op, (q, k, v) = value.op, value.inputs[:3]
    assert isinstance(op, Attention) and op.band
    (back, ahead), keys, (b, _, i, _) = op.band, k.shape[2], score_axes(q, k)
    skips = at(_are_finite(q, k, v), b)
    visible = sc.where(skips, sc.of_index(ix.minimum(i + 1 + ahead, keys)), sc.of_index(keys))
    first = sc.where(skips, sc.of_index(ix.minimum(ix.maximum(i - back, 0), keys - 1)), 0)
    (score, visible, first), inputs = detach(
        [*attach([op.score], value.inputs), visible, first], q, k, v
    )
    return replace(value, op=replace(op, score=score, visible=visible, first=first), inputs=inputs)
