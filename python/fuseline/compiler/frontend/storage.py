"""`as_strided` addresses the memory that eager happened to give a tensor, and values have none."""

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense

from fuseline.compiler.frontend.arguments import Call
from fuseline.compiler.frontend.sizes import Sizes
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.deferred import Deferred
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ops.registry import UnsupportedError
from fuseline.compiler.ops.views import permute


def in_storage_order(call: Call, source: torch.Tensor, sizes: Sizes) -> None:
    """Restate a call on `source` for a row-major tensor that starts its storage."""
    x, *_, shape, strides, offset = call.args
    if any(isinstance(n, Deferred) for n in (*shape, *strides, offset)):
        raise UnsupportedError("its place in memory depends on the data")
    start, elements = sizes.index(source.storage_offset()), sizes.index(source.numel())
    first = call.args[-1] = 0 if offset is None else offset - start
    last = first + ix.total((n - 1) * step for n, step in zip(shape, strides, strict=True))
    inside = 0 in shape or (ix.at_most(0, first) and ix.at_most(last + 1, elements))
    scatters = len(call.args) > 4
    if not inside or not (source.is_contiguous() or (is_dense(source) and not scatters)):
        raise UnsupportedError("it depends on eager's strides. Apply it to a .clone().")
    if not source.is_contiguous():
        order = source.dim_order()
        call.args[0] = permute(x, *order) if isinstance(x, Value) else x.permute(order)
