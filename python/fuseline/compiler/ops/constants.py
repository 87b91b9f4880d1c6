"""Tensors that are known when compiling, and tensors made from nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop, through_views
from fuseline.compiler.ir.deferred import number
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Constant, Value
from fuseline.compiler.ir.index import Index, Symbol
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ir.weight import Literal, Transform, Weight
from fuseline.compiler.ops.registry import Result, UnsupportedError, lowers


def dtype_of(dtype: torch.dtype) -> DType:
    try:
        return DType(str(dtype).removeprefix("torch."))
    except ValueError:
        raise UnsupportedError(f"{dtype} is not supported") from None


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.value)
    return found


def constant(weight: Weight | torch.Tensor) -> Value:
    weight = weight if isinstance(weight, Weight) else Literal(weight)
    return Value(Constant(weight), (), weight.shape, dtype_of(weight.dtype))


def is_known(value: Value) -> bool:
    """Whether `value` is a constant, or a view of one that is the same at every call."""
    load = through_views(at(value, *value.axes))
    parts = (part for index in (*value.shape, *load.indices) for part in ix.walk(index))
    return isinstance(load.attr.op, Constant) and not any(isinstance(x, Symbol) for x in parts)


def _strided(data: torch.Tensor, sizes: list[int], steps: list[int], start: int) -> torch.Tensor:
    dense = data.contiguous()
    return dense.as_strided(sizes, steps, dense.storage_offset() + start)


def strided_view(base: Weight, sizes: Sequence[int], steps: Sequence[int], start: int) -> Weight:
    """As `as_strided`, on `base` in row-major order."""
    return Transform(_strided, base, [*sizes], [*steps], start).result(sizes, base.dtype)


def _gathered(data: torch.Tensor, indices: list[torch.Tensor], sizes: list[int]) -> torch.Tensor:
    return data[tuple(indices)].expand(sizes)


def weight_of(value: Value) -> Weight:
    """The contents of a known value."""
    assert is_known(value)
    load = through_views(at(value, *value.axes))
    base: Weight = load.attr.op.weight
    sizes, axes = [ix.upper(size) for size in value.shape], value.axes
    offset = ix.flatten(load.indices, base.shape)
    if base.shape == value.shape and offset == ix.flatten(axes, sizes):
        return base
    strides = [ix.stride(offset, axis) if isinstance(axis, ix.Var) else 0 for axis in axes]
    steps = [step for step in strides if isinstance(step, int) and step >= 0]
    if len(steps) == value.rank:
        return strided_view(base, sizes, steps, ix.evaluate(offset, dict.fromkeys(axes, 0)))
    grid = {
        axis: torch.arange(sizes[d], device="cpu").view(-1, *[1] * (value.rank - d - 1))
        for d, axis in enumerate(axes)
    }
    indices = [Literal(torch.as_tensor(ix.evaluate(index, grid))) for index in load.indices]
    return Transform(_gathered, base, indices, sizes).result(sizes, base.dtype)


def derived(
    shape: Sequence[Index], dtype: DType, function: Callable[..., Any], *args: Any
) -> Value:
    """A constant that `function` makes of `args`, with a tensor for each known value among them."""
    transform = Transform(function, *weights_in(args))
    return constant(transform.result([*map(ix.upper, shape)], torch_dtype(dtype)))


def weights_in(tree: Any) -> Any:
    return tree_map_only(Value, weight_of, tree)


def concatenated(parts: list[torch.Tensor], axis: int) -> torch.Tensor:
    return torch.cat(parts, axis)


def converted(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return data.to(dtype)


def all_finite(data: torch.Tensor) -> bool:
    return bool(data.isfinite().all())


def filled(out: Result, fill: Index | float) -> Value:
    return loop(out.shape, out.dtype, lambda *_: sc.rounded(number(fill, out.dtype), out.dtype))


@lowers("full", "full_like", "fill.Scalar")
def full(out: Result, _size: Any, fill: Index | float) -> Value:
    return filled(out, fill)


@lowers("new_full")
def new_full(out: Result, _like: Value, _size: Any, fill: Index | float) -> Value:
    return filled(out, fill)


@lowers("scalar_tensor")
def scalar_tensor(out: Result, fill: Index | float) -> Value:
    return filled(out, fill)


@lowers("zeros", "zeros_like", "new_zeros", "zero")
@lowers("empty", "empty_like", "new_empty", "empty_strided", "empty_permuted")
def zeros(out: Result, *_: Any) -> Value:
    return filled(out, 0)


@lowers("ones", "ones_like", "new_ones")
def ones(out: Result, *_: Any) -> Value:
    return filled(out, 1)


@lowers("arange")
def arange(out: Result, *limits: Any) -> Value:
    start = limits[0] if len(limits) > 1 else 0
    step = limits[2] if len(limits) > 2 else 1

    def body(i: Index) -> Scalar:
        if not all(isinstance(x, int | ix.Symbolic) for x in (start, step)):
            position = sc.of_index(i, out.dtype) * number(step, out.dtype)
            return sc.rounded(position + number(start, out.dtype), out.dtype)
        return sc.rounded(sc.of_index(start + i * step, out.dtype), out.dtype)

    return loop(out.shape, out.dtype, body)
