"""The template for a 3 x 3 convolution that does less than half the products."""

from dataclasses import dataclass, replace

import torch

from fuseline.compiler.backends.cpu.launch import Launch
from fuseline.compiler.backends.cpu.tiling import (
    WinogradTiling,
    float_lanes,
    typical,
    winograd_tiling,
)
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.operands import Layouts
from fuseline.compiler.backends.syntax import lanes_type
from fuseline.compiler.backends.target import SelectedConv
from fuseline.compiler.fusion.group import RESULT
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.weight import assume
from fuseline.compiler.ops.constants import derived, is_known, weight_of
from fuseline.compiler.ops.convolution import Conv
from fuseline.compiler.ops.joining import pad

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
class Winograd(SelectedConv):
    """Its image has the padding, and its weight is `[panel, 16, channel, column]`."""

    tiles: WinogradTiling

    def flops(self, value: Value) -> Index:
        return 2 * 16 * _patches(value) * value.shape[3] * value.inputs[0].shape[3]

    def write(self, hooks: Hooks, lanes: int) -> Launch:
        root = hooks.group.root
        batches, rows, columns, filters = root.shape
        channels = ix.upper(root.inputs[0].shape[3])
        hooks.constants(channels=channels, filters=ix.upper(filters))
        hooks.sizes(batches=batches, rows=rows, columns=columns)
        hooks.address("x", "x", "batch row column channel", channels)
        hooks.presence("has", "x", "batch row column channel", channels)
        hooks.address("u", "w", "panel")
        sizes = {"batch": batches, "row": rows, "column": columns, "n": filters}
        sums = f"{lanes_type(DType.FLOAT32, lanes)} {RESULT}"
        with hooks.method("void store", sizes, sums) as (*pixel, n):
            hooks.out.emit(hooks.epilogue((*pixel, hooks.across(n, lanes, RESULT, RESULT))))
        tasks = self.tiles.tasks(1, _patches(root), filters)
        return Launch("winograd", self.tiles.arguments, tasks, self.tiles.scratch)


def has_winograd(value: Value, arch: str) -> bool:
    op, weight = value.op, value.inputs[1]
    assert isinstance(op, Conv)
    plain = (op.stride, op.dilation, op.groups, weight.shape[1:3]) == ((1, 1), (1, 1), 1, (3, 3))
    whole = all(size % float_lanes(arch) == 0 for size in weight.shape[::3])
    if not (plain and whole and value.dtype is DType.FLOAT32 and is_known(weight)):
        return False
    return bool(assume("to be finite, with few zeros", _suits, weight_of(weight)))


def _suits(weight: torch.Tensor) -> bool:
    # A mask's zeros must hide their pixels exactly. A filter that is all zeros still does.
    zeros = weight == 0
    few_zeros = (zeros & ~zeros.all((1, 2), keepdim=True)).float().mean() <= _MOST_ZEROS
    return bool(few_zeros and (4 * weight).isfinite().all())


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


def _in_panels(weight: torch.Tensor, width: int) -> torch.Tensor:
    taps = _TAPS.to(weight.device)
    u = (torch.kron(taps, taps) @ _recoverable(weight.double().flatten(1, 2))).float()
    u = torch.cat([u, u.new_zeros(-len(u) % width, *u.shape[1:])])
    return torch.unflatten(u, 0, (-1, width)).permute(0, 2, 3, 1)


def select_winograd(value: Value, arch: str, layouts: Layouts) -> Value:
    op, (x, weight, *bias) = value.op, value.inputs
    assert isinstance(op, Conv)
    filters, channels = map(ix.upper, weight.shape[::3])
    tiles = winograd_tiling(arch, typical(_patches(value))[0], filters, channels)
    shape = ix.ceil_div(filters, tiles.panel), 16, channels, tiles.panel
    panels = derived(shape, DType.FLOAT32, _in_panels, weight, tiles.panel)
    x = layouts.ensure(x, lambda operand: operand.has_runs(channels))
    sides = (2 * ix.ceil_div(size, 2) + 2 for size in value.shape[1:3])
    image = pad(x, [x.shape[0], *sides, channels], [0, *op.padding, 0])
    return replace(value, op=Winograd(tiles), inputs=(image, panels, *bias))
