"""Matrices that a model has as codes go to its products as they are."""

import warnings
from dataclasses import replace

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import element, through_views
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Graph, Loop, Value, readers_of
from fuseline.compiler.ir.index import upper
from fuseline.compiler.ir.operand import locate
from fuseline.compiler.ops.constants import derived, torch_dtype
from fuseline.compiler.ops.experts import GatheredMatmul
from fuseline.compiler.ops.joining import pad_axis
from fuseline.compiler.ops.matmul import Matmul
from fuseline.compiler.ops.quantized import Dequantize, QuantizedMatmul, dequantized
from fuseline.compiler.ops.weight_formats import DEPTH_MULTIPLE
from fuseline.errors import FuselineWarning


def _with_codes(value: Value) -> Value | None:
    is_gathered = isinstance(value.op, GatheredMatmul)
    if not is_gathered and not (isinstance(value.op, Matmul) and value.shape[0] == 1):
        return None
    a, weight, *others = value.inputs
    operand = locate(weight)
    source = operand.base
    if not isinstance(source.op, Dequantize) or value.dtype.compute is not DType.FLOAT32:
        return None
    if weight.shape != source.shape or not operand.is_dense():
        return None
    op = (GatheredMatmul if is_gathered else QuantizedMatmul)(source.op.format)
    return replace(value, op=op, inputs=(pad_axis(a, 2, DEPTH_MULTIPLE), *source.inputs, *others))


def _looks_up(reader: Value | None, table: Value) -> bool:
    """Whether it reads only the rows that its data chooses, as an embedding does."""
    if reader is None or not isinstance(reader.op, Loop):
        return False
    loads = map(through_views, sc.loads([element(reader, reader.axes)]))
    return all(x.children for x in loads if x.attr is table)


def keep_given_codes(graph: Graph) -> None:
    """An embedding reads the codes too. Any other reader gets plain weights."""
    if not any(isinstance(x.op, Dequantize) for x in graph.nodes()):
        return
    graph.transform(_with_codes)
    users = graph.users()

    def unpacked(value: Value) -> Value | None:
        if not isinstance(value.op, Dequantize):
            return None
        if all(_looks_up(x, value) for x in readers_of(value, users)):
            return value.op.decompose(value)
        where = value.origin.module.partition(".parametrizations")[0]
        warnings.warn(
            f"The weight of '{where}' is stored unpacked, as it is not only multiplied by.",
            FuselineWarning,
            stacklevel=1,
        )
        given = value.op.format, *value.inputs, upper(value.shape[2]), torch_dtype(value.dtype)
        return derived(value.shape, value.dtype, dequantized, *given)

    graph.transform(unpacked)
