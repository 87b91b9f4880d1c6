"""The order in which the CPU's GEMMs read a matrix."""

from functools import partial

from fuseline.compiler.backends.operands import Layouts
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ops.joining import pad_axis
from fuseline.compiler.ops.views import narrow, permute, reshape


def _arranged(x: Value, width: int, run: int) -> Value:
    batches, columns, depth = x.shape
    outer = batches, ix.ceil_div(columns, width)
    runs = reshape(pad_axis(x, 1, width), [*outer, width, depth // run, run])
    return reshape(permute(runs, 0, 1, 3, 2, 4), [*outer, depth // run, width * run])


def _restored(x: Value, like: Value, width: int, run: int) -> Value:
    (batches, columns, depth), panels = like.shape, x.shape[1]
    runs = permute(reshape(x, [*x.shape[:3], width, run]), 0, 1, 3, 2, 4)
    return narrow(reshape(runs, [batches, panels * width, depth]), 1, 0, columns)


def in_panels(b: Value, width: int, layouts: Layouts, run: int = 1) -> Value:
    """`[batch, panel, depth, column]`, where a `run` along the depth counts as one element."""
    arrange = partial(_arranged, width=width, run=run)
    return layouts.packed(b, (width, run), arrange, lambda x: _restored(x, b, width, run))
