"""The template for a convolution in which each channel has a filter of its own."""

from dataclasses import dataclass, replace

from fuseline.compiler.backends.cuda.launch import Forms, write_fetch
from fuseline.compiler.backends.gpu_templates import Launch
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.kernel_selection import FLOATS, bounds
from fuseline.compiler.backends.operands import Layouts
from fuseline.compiler.backends.target import SelectedConv
from fuseline.compiler.fusion.group import RESULT
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.constants import is_known
from fuseline.compiler.ops.convolution import Conv
from fuseline.compiler.ops.joining import pad
from fuseline.compiler.ops.views import permute, reshape

_THREADS = 128
_BUSY_THREADS = 512  # on a multiprocessor
_FILTER_FLOATS = 100  # registers that a thread may spend on its filters
_ROW_FLOATS = 64  # and on a row of pixels


@dataclass(frozen=True)
class DepthwiseTiling:
    lanes: int  # channels that a thread takes
    width: int  # and pixels


@dataclass(frozen=True)
class Depthwise(SelectedConv):
    """Its image has the padding, and its weight is `[row, column, channel]`."""

    conv: Conv
    tiles: DepthwiseTiling

    def flops(self, value: Value) -> Index:
        return 2 * value.size * ix.product(value.inputs[1].shape[:2])

    def write(self, hooks: Hooks) -> Forms:
        batches, rows, columns, channels = hooks.group.root.shape
        lanes, width = self.tiles.lanes, self.tiles.width
        taps = bounds(*hooks.group.operand("w").value.shape[:2])
        hooks.constants(channels=ix.upper(channels), lanes=lanes)
        pairs = {"taps": taps, "stride": self.conv.stride, "dilation": self.conv.dilation}
        for name, (y, x) in pairs.items():
            hooks.constants(**{f"{name}_y": y, f"{name}_x": x})
        hooks.sizes(batches=batches, rows=rows, columns=columns)
        hooks.address("x", "x", "batch row column channel", lanes)
        hooks.presence("has", "x", "batch row column channel", lanes)
        hooks.address("w", "w", "row column channel", lanes)

        def epilogue(n: Index, y: Index, x: Index, c: Index) -> list[Scalar]:
            return hooks.epilogue((n, y, x, hooks.across(c, lanes, RESULT, RESULT)))

        sizes = {"batch": batches, "row": rows, "column": columns, "channel": channels}
        write_fetch(hooks, sizes, lanes, epilogue)
        threads = batches * rows * ix.ceil_div(columns, width) * (channels // lanes)
        grid = (ix.ceil_div(threads, _THREADS),)
        launch = Launch("depthwise", (_THREADS, width), grid, _THREADS, 0)
        return Forms(launch, launch)


def depthwise_tilings(value: Value) -> list[DepthwiseTiling]:
    """None, unless the template can take this convolution."""
    op, weight = value.op, value.inputs[1]
    assert isinstance(op, Conv)
    channels, taps_y, taps_x, inputs = bounds(*weight.shape)
    usable = value.dtype in FLOATS and is_known(weight) and ix.upper(value.size) < 1 << 31
    if not usable or (channels, inputs) != (op.groups, 1):
        return []
    window = (taps_x - 1) * op.dilation[1] + 1
    widest = min(16 // value.dtype.itemsize, _FILTER_FLOATS // (taps_y * taps_x))
    counts = [n for n in (8, 4, 2, 1) if n <= widest and channels % n == 0][:2]
    return [
        DepthwiseTiling(lanes, width)
        for lanes in counts
        for width in (1, 2, 4, 7)
        if width <= ix.upper(value.shape[2])
        and lanes * ((width - 1) * op.stride[1] + window) <= _ROW_FLOATS
    ]


def depthwise_tiling(value: Value, units: int) -> DepthwiseTiling | None:
    """Threads share more of their pixels as there come to be enough to fill the device."""
    wanted = ix.upper(value.size) / (units * _BUSY_THREADS)
    return min(
        depthwise_tilings(value),
        key=lambda x: (
            x.lanes > 4,
            x.lanes * x.width < wanted,
            abs(x.lanes * x.width - max(wanted, 8)),
        ),
        default=None,
    )


def select_depthwise(value: Value, tiles: DepthwiseTiling, layouts: Layouts) -> Value:
    op, (x, weight, *bias), lanes = value.op, value.inputs, tiles.lanes
    assert isinstance(op, Conv)
    (n, height, width, channels), (top, left) = x.shape, op.padding
    x = layouts.ensure(x, lambda operand: operand.has_runs(lanes, lanes))
    image = pad(x, [n, height + 2 * top, width + 2 * left, channels], [0, top, left, 0])
    taps = permute(reshape(weight, weight.shape[:3]), 1, 2, 0)
    taps = layouts.ensure(taps, lambda operand: operand.is_dense(lanes))
    return replace(value, op=Depthwise(op, tiles), inputs=(image, taps, *bias))
