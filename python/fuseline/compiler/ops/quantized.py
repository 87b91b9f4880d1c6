"""Matrices that are stored as codes, and products with them."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuseline.compiler.ir.build import loop
from fuseline.compiler.ir.graph import Template, Value
from fuseline.compiler.ir.index import upper
from fuseline.compiler.ops.constants import constant, derived, dtype_of, weight_of
from fuseline.compiler.ops.experts import GatheredMatmul
from fuseline.compiler.ops.matmul import Matmul
from fuseline.compiler.ops.registry import Result, lowers
from fuseline.compiler.ops.weight_formats import PLAIN, BlockFormat, Shift, WeightFormat

_PIECE = 1 << 20  # weights at a time, whose float32 copies stay in a cache

_library = torch.library.Library("fuseline", "FRAGMENT")
# The scales come as bytes, so that no cast of a model's floats can touch them.
_library.define(
    "dequantize(Tensor codes, Tensor scales, ScalarType scale_type, int depth, ScalarType dtype,"
    " str name, int group, str shift, int zero) -> Tensor"
)


def _format(scale_type: torch.dtype, name: str, group: int, shift: Shift, zero: int) -> BlockFormat:
    return BlockFormat(name, group, shift, zero, factors=scale_type is torch.int32)


def _result(
    codes: Tensor,
    _scales: Tensor,
    _scale_type: torch.dtype,
    depth: int,
    dtype: torch.dtype,
    *_: object,
) -> Tensor:
    return codes.new_empty((*codes.shape[:2], depth), dtype=dtype)


def dequantized(
    format: BlockFormat, codes: Tensor, scales: Tensor, depth: int, dtype: torch.dtype
) -> Tensor:
    """`[matrix, N, depth]`"""
    result = codes.new_empty((*codes.shape[:2], depth), dtype=dtype)
    pieces = (x.flatten(0, 1).split(max(_PIECE // depth, 1)) for x in (result, codes, scales))
    for rows, own_codes, own_scales in zip(*pieces, strict=True):
        rows.copy_(format.dequantize(own_codes, own_scales, depth))
    return result


def _in_pytorch(
    codes: Tensor,
    scales: Tensor,
    scale_type: torch.dtype,
    depth: int,
    dtype: torch.dtype,
    *format: Any,
) -> Tensor:
    return dequantized(_format(scale_type, *format), codes, scales.view(scale_type), depth, dtype)


_library.impl("dequantize", _in_pytorch, "CompositeExplicitAutograd")
torch.library.register_fake("fuseline::dequantize", _result, lib=_library)


@dataclass(frozen=True)
class Dequantize(Template):
    """Matrices that a model has as codes. The first pass gives those to whatever reads them."""

    format: BlockFormat

    @property
    def operand_names(self) -> tuple[str, ...]:
        return self.format.parts

    def decompose(self, value: Value) -> Value:
        codes, scales = value.inputs
        return loop(value.shape, value.dtype, partial(self.format.element, codes, scales))


def _viewed(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.contiguous().view(dtype)


@lowers("fuseline::dequantize")
def _dequantize(
    out: Result,
    codes: Value,
    scales: Value,
    scale_type: torch.dtype,
    _depth: int,
    _dtype: torch.dtype,
    *format: Any,
) -> Value:
    shape = *scales.shape[:2], upper(scales.shape[2]) // scale_type.itemsize
    scales = derived(shape, dtype_of(scale_type), _viewed, scales, scale_type)
    parts = constant(weight_of(codes)), scales
    return Value(Dequantize(_format(scale_type, *format)), parts, out.shape, out.dtype)


@dataclass(frozen=True)
class QuantizedMatmul(Template):
    """A `Matmul` with one batch."""

    format: BlockFormat
    may_round: bool = False  # whether a target may round its rows to the same codes

    @property
    def operand_names(self) -> tuple[str, ...]:
        return "a", *self.format.parts, "bias"

    def decompose(self, value: Value) -> Value:
        a, codes, scales, *bias = value.inputs
        shape = (1, value.shape[2], a.shape[2])
        b = loop(shape, value.dtype, partial(self.format.element, codes, scales))
        return replace(value, op=Matmul(), inputs=(a, b, *bias))


def format_of(product: Value) -> WeightFormat:
    return product.op.format if isinstance(product.op, QuantizedMatmul | GatheredMatmul) else PLAIN
