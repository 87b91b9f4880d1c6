"""Which of Metal's templates an operation takes."""

import math
from dataclasses import replace

from fuseline.compiler.backends import gpu_templates as gpu
from fuseline.compiler.backends.kernel_selection import (
    bounds,
    conv_as_loops,
    conv_as_matmul,
    is_tiled,
    matmul_as_loops,
    product_sizes,
)
from fuseline.compiler.backends.metal import tiling
from fuseline.compiler.backends.metal.templates import DecodeAttention, FlashAttention, Gemm, Gemv
from fuseline.compiler.backends.operands import Layouts, is_channels_last
from fuseline.compiler.backends.target import KernelConfig
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.operand import Operand
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.attention import Attention
from fuseline.compiler.ops.convolution import Conv
from fuseline.compiler.ops.quantized import format_of
from fuseline.compiler.ops.weight_formats import PLAIN

_IMAGE_RUN = 4  # channels, to which those of an image are padded


def product_configs(value: Value) -> list[KernelConfig]:
    """For a product, or a convolution that will be one."""
    return [*tiling.gemm_tilings(*bounds(*product_sizes(value)[:2]))] if is_tiled(value) else []


def select_matmul(value: Value, layouts: Layouts, config: KernelConfig | None) -> Value:
    a, b, *others = value.inputs
    format = format_of(value)
    if gpu.has_few_rows(value):
        op = Gemv(format)
        x = a if op.holds(a) else layouts.ensure(a, Operand.is_dense)
        return gpu.as_gemv(replace(value, inputs=(x, b, *others)), op, layouts)
    thin = format is PLAIN and 1 in (*value.shape[1:], a.shape[2])
    if loops := matmul_as_loops(value, thin=thin):
        return loops
    b = layouts.ensure(b, lambda operand: not operand.is_padded)
    if not isinstance(config, tiling.GemmTiling):
        config = tiling.gemm_tiling(*bounds(*value.shape, a.shape[2]))
    return replace(value, op=Gemm(format, config), inputs=(a, b, *others))


def select_gathered(value: Value) -> Value:
    tiles = tiling.gemm_tiling(*bounds(*value.shape, value.inputs[0].shape[2]))
    return replace(value, op=Gemm(format_of(value), tiles, gathered=True))


def select_conv(value: Value, layouts: Layouts) -> Value:
    assert isinstance(value.op, Conv)
    if loops := conv_as_loops(value):
        return loops
    x = value.inputs[0]
    if value.op.groups == 1 and ix.lower(x.shape[3]) > 2 and not is_channels_last(x):
        value = layouts.with_aligned_channels(value, _IMAGE_RUN)  # it has to be copied anyway
        x = value.inputs[0]
    return conv_as_matmul(value, layouts.ensure(x, lambda operand: operand.has_runs(x.shape[3])))


def select_attention(value: Value) -> Value:
    """Its operands are in place already."""
    assert isinstance(value.op, Attention)
    batches, queries, heads, size = value.shape
    if queries != 1:
        return replace(value, op=FlashAttention(value.op))
    keys = value.inputs[1].shape[2]
    splits = tiling.decode_splits(*bounds(ix.lower(batches * heads), keys))
    whole = replace(value, op=DecodeAttention(value.op))
    if splits == 1:
        return whole
    parts = replace(whole, shape=(batches, splits, heads, size + 2), dtype=DType.FLOAT32)
    return _merged(parts, value)


def _merged(parts: Value, like: Value) -> Value:
    """One softmax from those of the splits, as `fl::Softmax` has them."""
    splits, size = parts.shape[1], like.shape[3]

    def body(b: Index, _query: Index, h: Index, d: Index) -> Scalar:
        peak = sc.combine("fold", "maximum", [splits], lambda s: at(parts, b, s, h, size))
        peak = sc.where(sc.apply("eq", peak, -math.inf), 0, peak)

        def weight(s: Index) -> Scalar:
            return sc.apply("exp", at(parts, b, s, h, size) - peak) * at(parts, b, s, h, size + 1)

        # Dividing first keeps the sum from overflowing.
        share = 1 / sc.apply("maximum", sc.combine("fold", "add", [splits], weight), 1)
        return sc.combine(
            "fold", "add", [splits], lambda s: weight(s) * share * at(parts, b, s, h, d)
        )

    return loop(like.shape, like.dtype, body)
