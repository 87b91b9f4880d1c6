"""Move a number that scales queries or keys into the score, which spares a dispatch."""

import math
from dataclasses import replace

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, element, loop, through_views
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Graph, Loop, Value
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.attention import Attention

_MOST_BITS = 8  # of a factor's exponent: with more, an operand itself may leave its range


def _number(term: Scalar) -> float | None:
    """A uniform constant is a loop of one number."""
    if term.op == "load" and isinstance((load := through_views(term)).attr.op, Loop):
        term = load.attr.op.body
    return term.attr if term.op == "const" else None


def _unscaled(x: Value) -> tuple[Value, float]:
    """What `x` is a multiple of, and the factor."""
    load = through_views(at(x, *x.axes))
    body = element(load.attr, load.indices) if isinstance(load.attr.op, Loop) else load
    if body.op not in ("mul", "div"):
        return x, 1
    source, term = body.args
    if body.op == "mul" and _number(source):
        source, term = term, source
    number = _number(term)
    usable = number and abs(math.log2(abs(number))) <= _MOST_BITS
    if not number or not usable or source.op != "load" or source.attr.dtype is not x.dtype:
        return x, 1
    inner = loop(x.shape, x.dtype, lambda *i: sc.rewrite([source], ix.bind(x.axes, i))[0])
    return inner, number if body.op == "mul" else 1 / number


def _fold(value: Value) -> None:
    if not isinstance(value.op, Attention):
        return
    (q, of_q), (k, of_k) = map(_unscaled, value.inputs[:2])
    dots = (x for x in sc.walk([value.op.score]) if x.op == "hook")
    # A model may scale early to keep its products finite. Those of float16 always are.
    bits = 0 if q.dtype is DType.FLOAT16 else max(math.ceil(-math.log2(abs(of_q * of_k))), 0)
    (score,) = sc.rewrite([value.op.score], known={x: x * (of_q * of_k * 2**bits) for x in dots})
    value.op = replace(value.op, score=score, shrink=value.op.shrink << bits)
    value.inputs = (q, k, *value.inputs[2:])


def fold_scales_into_attention(graph: Graph) -> None:
    graph.transform(_fold)
