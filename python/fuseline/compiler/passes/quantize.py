"""The `quantize` option: the weights of linear layers become codes."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from fuseline.compiler.ir.build import loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Constant, Graph, Loop, Value
from fuseline.compiler.ir.index import Shape
from fuseline.compiler.ir.operand import locate
from fuseline.compiler.ir.weight import Weight, assume
from fuseline.compiler.ops.constants import constant, is_known, weight_of
from fuseline.compiler.ops.experts import GatheredMatmul
from fuseline.compiler.ops.joining import pad_axis
from fuseline.compiler.ops.matmul import Matmul
from fuseline.compiler.ops.quantized import QuantizedMatmul
from fuseline.compiler.ops.quantizer import Quantizer, is_mxfp4, may_be_mxfp4
from fuseline.compiler.ops.weight_formats import DEPTH_MULTIPLE, FORMATS, MXFP4, PLAIN, BlockFormat

Table = Callable[[], Value]


def _quantized_experts(value: Value, asked: BlockFormat | None) -> Value | None:
    """Matrices that came from MXFP4 go back to it, whatever is asked, since that loses nothing."""
    if not isinstance(value.op, GatheredMatmul) or value.dtype.compute is not DType.FLOAT32:
        return None
    a, weight, *_, chosen = value.inputs
    if value.op.format is not PLAIN or not is_known(weight):
        return None
    subject = "to be exactly what MXFP4 can hold"
    is_exact = all(assume(subject, x, weight_of(weight)) for x in (may_be_mxfp4, is_mxfp4))
    if not (format := MXFP4 if is_exact else asked):
        return None
    parts = map(constant, Quantizer(format).stored(weight_of(weight)))
    inputs = (pad_axis(a, 2, DEPTH_MULTIPLE), *parts, chosen)
    return replace(value, op=GatheredMatmul(format), inputs=inputs)


def _quantize_matrices(graph: Graph, format: BlockFormat, tied: dict[Weight, Table]) -> None:
    """`tied` lasts from graph to graph, and has how to read each weight back from its codes."""

    @cache
    def stored(weight: Value) -> tuple[Value, ...]:
        operand, parts = locate(weight), Quantizer(format).stored(weight_of(weight))
        base, point = operand.base, operand.point_of_base()

        def table(point: Shape) -> Value:
            codes, scales = map(constant, parts)
            return loop(base.shape, base.dtype, lambda *_: format.element(codes, scales, *point))

        if point is not None:
            tied[weight_of(base)] = partial(table, point)
        return tuple(map(constant, parts))

    def change(value: Value) -> Value | None:
        if not isinstance(value.op, Matmul) or value.op.exact or value.shape[0] != 1:
            return None
        a, weight, *bias = value.inputs
        if not is_known(weight) or value.dtype.compute is not DType.FLOAT32:
            return None
        inputs = (pad_axis(a, 2, DEPTH_MULTIPLE), *stored(weight), *bias)
        return replace(value, op=QuantizedMatmul(format), inputs=inputs)

    graph.transform(change)
    # An embedding that shares its table with a quantised layer reads the codes too.
    for value in graph.nodes():
        if isinstance(value.op, Loop) and not value.is_view:
            tables = (isinstance(x.op, Constant) and tied.get(x.op.weight) for x in value.inputs)
            value.inputs = tuple(y() if y else x for x, y in zip(value.inputs, tables, strict=True))
    graph.merge_constants({})


def quantize_weights(
    graph: Graph, format: BlockFormat | None, fp8_products: bool, tied: dict[Weight, Table]
) -> None:
    graph.transform(partial(_quantized_experts, asked=format))
    if format is not None:
        _quantize_matrices(graph, format, tied)
    for value in graph.nodes() if fp8_products else ():
        if value.op == QuantizedMatmul(FORMATS["fp8"]):
            value.op = QuantizedMatmul(FORMATS["fp8"], may_round=True)
