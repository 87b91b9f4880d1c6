"""Tensors that are known when compiling, and tensors made from nothing."""

from typing import Any

import torch

from fuseline.ir import index as ix
from fuseline.ir import scalar as sc
from fuseline.ir.build import at, loop, through_views
from fuseline.ir.dtype import DType
from fuseline.ir.graph import Constant, Value
from fuseline.ir.index import Index, Symbolic
from fuseline.ir.scalar import Scalar
from fuseline.plugins.registry import Result, UnsupportedError, reads


def dtype_of(dtype: torch.dtype) -> DType:
    try:
        return DType(str(dtype).removeprefix("torch."))
    except ValueError:
        raise UnsupportedError(f"{dtype} is not supported") from None


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.value)
    return found


def constant(data: torch.Tensor) -> Value:
    return Value(Constant(data), (), tuple(data.shape), dtype_of(data.dtype))


def data_of(value: Value) -> torch.Tensor | None:
    """The contents of a constant or of a strided view of one, without a copy."""
    load = through_views(at(value, *value.axes))
    sizes = [size for size in value.shape if isinstance(size, int)]
    if not isinstance(load.attr.op, Constant) or len(sizes) < value.rank:
        return None
    data: torch.Tensor = load.attr.op.data
    if load.attr is value:
        return data
    offset = ix.total(index * step for index, step in zip(load.indices, data.stride(), strict=True))
    strides = [ix.stride(offset, axis) if isinstance(axis, ix.Var) else 0 for axis in value.axes]
    start = ix.substitute(offset, ix.bind(value.axes, [0] * value.rank))
    steps = [step for step in strides if isinstance(step, int) and step >= 0]
    if len(steps) < value.rank or not isinstance(start, int):
        return None
    return data.as_strided(sizes, steps, int(data.storage_offset()) + start)


def number(x: Index | float, dtype: DType) -> Scalar:
    """A Python number or a size, in the compute type of `dtype`."""
    if isinstance(x, complex):
        raise UnsupportedError("complex numbers are not supported")
    return sc.of_index(x, dtype) if isinstance(x, Symbolic) else sc.const(x, dtype)


def filled(out: Result, fill: Index | float) -> Value:
    return loop(out.shape, out.dtype, lambda *_: sc.rounded(number(fill, out.dtype), out.dtype))


@reads("full", "full_like", "fill.Scalar")
def full(out: Result, _size: Any, fill: Index | float) -> Value:
    return filled(out, fill)


@reads("new_full")
def new_full(out: Result, _like: Value, _size: Any, fill: Index | float) -> Value:
    return filled(out, fill)


@reads("scalar_tensor")
def scalar_tensor(out: Result, fill: Index | float) -> Value:
    return filled(out, fill)


@reads("zeros", "zeros_like", "new_zeros", "zero")
@reads("empty", "empty_like", "new_empty", "empty_strided", "empty_permuted")
def zeros(out: Result, *_: Any) -> Value:
    return filled(out, 0)


@reads("ones", "ones_like", "new_ones")
def ones(out: Result, *_: Any) -> Value:
    return filled(out, 1)


@reads("arange")
def arange(out: Result, *limits: Index | float) -> Value:
    start = limits[0] if len(limits) > 1 else 0
    step = limits[2] if len(limits) > 2 else 1

    def body(i: Index) -> Scalar:
        if isinstance(start, float) or isinstance(step, float):
            position = sc.of_index(i, out.dtype) * number(step, out.dtype)
            return sc.rounded(position + number(start, out.dtype), out.dtype)
        return sc.rounded(sc.of_index(start + i * step, out.dtype), out.dtype)

    return loop(out.shape, out.dtype, body)
