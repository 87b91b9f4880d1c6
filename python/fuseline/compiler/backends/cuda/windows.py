"""An image of few channels, in the form that the tiles read best.

It has to be copied anyway. Padding each pixel to a run of 8 would leave mostly zeros to multiply,
so the copy holds each row of each window instead, and the convolution is then one tap wide.
"""

from dataclasses import replace

from fuseline.compiler.backends.gpu_templates import CHUNK
from fuseline.compiler.backends.kernel_selection import bounds
from fuseline.compiler.backends.operands import is_channels_last
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.convolution import Conv
from fuseline.compiler.ops.joining import pad_axis
from fuseline.compiler.ops.views import reshape

_MOST_GROWTH = 4  # of the copy, against one with padded pixels


def gathered_width(conv: Value) -> int:
    """The elements that a row of a window would take, or 0 if gathering does not pay."""
    op, (x, weight, *_) = conv.op, conv.inputs
    assert isinstance(op, Conv)
    taps, channels = weight.shape[2:]
    if not isinstance(taps, int) or not isinstance(channels, int) or op.groups > 1:
        return 0
    width = ix.round_up(taps * channels, CHUNK)
    small = channels < CHUNK and width <= _MOST_GROWTH * CHUNK * op.stride[1]
    return width if small and width < taps * CHUNK and not is_channels_last(x) else 0


def with_gathered_rows(conv: Value) -> Value:
    op, (x, weight, *bias), width = conv.op, conv.inputs, gathered_width(conv)
    assert isinstance(op, Conv)
    taps, channels = bounds(*weight.shape[2:])
    shape = x.shape[0], x.shape[1] + 2 * op.padding[0], conv.shape[2]

    def body(n: Index, y: Index, q: Index, run: Index, lane: Index) -> Scalar:
        tap, channel = ix.unflatten(run * CHUNK + lane, [ix.ceil_div(width, channels), channels])
        point = y - op.padding[0], q * op.stride[1] - op.padding[1] + tap * op.dilation[1]
        valid = sc.inside(point, x.shape[1:3]) & sc.below(tap, taps)
        return sc.where(valid, at(x, n, *point, channel), 0)

    rows = reshape(copy(loop((*shape, width // CHUNK, CHUNK), x.dtype, body)), (*shape, width))
    weight = pad_axis(reshape(weight, (*weight.shape[:2], 1, taps * channels)), 3, CHUNK)
    narrow = Conv((op.stride[0], 1), (0, 0), (op.dilation[0], 1), 1)
    return replace(conv, op=narrow, inputs=(rows, weight, *bias))
