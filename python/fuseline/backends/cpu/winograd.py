"""The template for a 3 x 3 convolution that does less than half the products."""

from dataclasses import dataclass, replace

import torch

from fuseline.backends.backend import Placed
from fuseline.backends.cpu.tiling import WinogradTiling, float_lanes, typical, winograd_tiling
from fuseline.backends.hooks import Hooks
from fuseline.backends.operands import Layouts
from fuseline.backends.syntax import lanes_type
from fuseline.fusion.group import RESULT
from fuseline.ir import index as ix
from fuseline.ir.dtype import DType
from fuseline.ir.graph import Value
from fuseline.ir.index import Index
from fuseline.kernels.constants import constant, data_of
from fuseline.kernels.convolution import Conv
from fuseline.kernels.joining import pad

WINOGRAD = "winograd"
_TAPS = torch.tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], dtype=torch.float64)
_LEAST_CHANNELS = 16  # with fewer, the transforms cost what the products save
_MOST_ZEROS = 1e-3  # of the weights: a few are only an underflow
_GRID_BITS = 20  # below a filter's largest tap; a sum of nine takes the other four of float32
_LEAST_SIDE = 4  # of the result: a smaller one wastes too much of its patches
_LEAST_PATCHES = 12  # with fewer, the time goes to reading the weights, which are 16/9 as large


def _patches(value: Value) -> Index:
    batches, rows, columns, _ = value.shape
    return batches * ix.ceil_div(rows, 2) * ix.ceil_div(columns, 2)


@dataclass(frozen=True)
class Winograd(Placed):
    """Its image has the padding, and its weight is `[panel, 16, channel, column]`."""

    tiles: WinogradTiling

    def flops(self, value: Value) -> Index:
        return 2 * 16 * _patches(value) * value.shape[3] * value.inputs[0].shape[3]

    def write(self, hooks: Hooks, lanes: int) -> tuple[str, Index]:
        root = hooks.group.root
        batches, rows, columns, filters = root.shape
        channels = ix.upper(root.inputs[0].shape[3])
        hooks.constants(channels=channels, filters=ix.upper(filters))
        hooks.sizes(batches=batches, rows=rows, columns=columns)
        hooks.address("x", 0, "batch row column channel", channels)
        hooks.presence("has", 0, "batch row column channel", channels)
        hooks.address("u", 1, "panel")
        sizes = {"batch": batches, "row": rows, "column": columns, "n": filters}
        sums = f"{lanes_type(DType.FLOAT32, lanes)} {RESULT}"
        with hooks.method("void store", sizes, sums) as (*pixel, n):
            hooks.out.emit(hooks.epilogue((*pixel, hooks.across(n, lanes, RESULT, RESULT))))
        return "winograd", self.tiles.tasks(1, _patches(root), filters)


def has_winograd(value: Value, arch: str) -> bool:
    op, weight = value.op, value.inputs[1]
    assert isinstance(op, Conv)
    plain = (op.stride, op.dilation, op.groups, weight.shape[1:3]) == ((1, 1), (1, 1), 1, (3, 3))
    whole = all(size % float_lanes(arch) == 0 for size in weight.shape[::3])
    data = data_of(weight) if plain and whole and value.dtype is DType.FLOAT32 else None
    if data is None or not (4 * data).isfinite().all():
        return False
    # A mask's zeros must hide their pixels exactly. A filter that is all zeros still does.
    zeros = data == 0
    return bool((zeros & ~zeros.all((1, 2), keepdim=True)).float().mean() <= _MOST_ZEROS)


def winograd_pays(value: Value) -> bool:
    *sides, patches = typical(*value.shape[1:3], _patches(value))
    channels = min(typical(*value.inputs[1].shape[::3]))
    return channels >= _LEAST_CHANNELS and min(sides) >= _LEAST_SIDE and patches >= _LEAST_PATCHES


def _recoverable(taps: torch.Tensor) -> torch.Tensor:
    """The kernel recovers taps from their transform, and an infinity needs each one's true sign.

    So a filter with a tap that rounding could swamp moves to a grid where nothing is rounded.
    """
    sizes = taps.abs()
    step = (sizes.amax(1, keepdim=True).log2().ceil() - _GRID_BITS).clamp(min=-147).exp2()
    on_grid = (sizes / step).round().clamp(min=1) * step * taps.sign()
    return torch.where(sizes.amin(1, keepdim=True) < step, on_grid, taps)


def place_winograd(value: Value, arch: str, layouts: Layouts) -> Value:
    op, (x, _, *bias), data = value.op, value.inputs, data_of(value.inputs[1])
    assert isinstance(op, Conv)
    assert data is not None
    filters, _, _, channels = data.shape
    tiles = winograd_tiling(arch, typical(_patches(value))[0], filters, channels)
    u = (torch.kron(_TAPS, _TAPS) @ _recoverable(data.double().flatten(1, 2))).float()
    u = torch.cat([u, u.new_zeros(-filters % tiles.panel, 16, channels)])
    panels = constant(u.unflatten(0, (-1, tiles.panel)).permute(0, 2, 3, 1).contiguous())
    x = layouts.ensure(x, lambda operand: operand.has_runs(channels))
    sides = (2 * ix.ceil_div(size, 2) + 2 for size in value.shape[1:3])
    image = pad(x, [x.shape[0], *sides, channels], [0, *op.padding, 0])
    return replace(value, op=Winograd(tiles), inputs=(image, panels, *bias))
