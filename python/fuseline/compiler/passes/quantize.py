"""The `quantize` option: the weights of linear layers go to 8 or 4 bits."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from fuseline.compiler.ir.build import loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Graph, Loop, Value
from fuseline.compiler.ir.operand import locate
from fuseline.compiler.ops.constants import constant, is_known, weight_of
from fuseline.compiler.ops.joining import pad_axis
from fuseline.compiler.ops.matmul import Matmul
from fuseline.compiler.ops.quantized import QuantizedMatmul
from fuseline.compiler.ops.weight_formats import DEPTH_MULTIPLE, BlockFormat


def quantize_weights(graph: Graph, format: BlockFormat | None) -> None:
    if format is None:
        return
    tied: dict[Value, Callable[[], Value]] = {}

    @cache
    def stored(weight: Value) -> tuple[Value, Value]:
        operand = locate(weight)
        codes, scales = map(constant, format.stored(weight_of(weight)))
        base, point = operand.base, operand.point_of_base()
        if point is not None:
            tied[base] = lambda: loop(
                base.shape, base.dtype, lambda *_: format.element(codes, scales, *point[1:])
            )
        return codes, scales

    def change(value: Value) -> Value | None:
        if not isinstance(value.op, Matmul) or value.shape[0] != 1:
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
            value.inputs = tuple(tied[x]() if x in tied else x for x in value.inputs)
