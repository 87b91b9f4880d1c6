"""Fold `y * scale + shift` into the weights that made `y`: a batch norm, or a bias added late."""

from dataclasses import replace

import torch

from fuseline.compiler.ir.build import at, element, loop, through_views
from fuseline.compiler.ir.graph import Graph, Loop, Value
from fuseline.compiler.ir.operand import locate
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ir.weight import assume
from fuseline.compiler.ops.constants import derived, is_known, torch_dtype, weights_in
from fuseline.compiler.ops.convolution import Conv
from fuseline.compiler.ops.matmul import Matmul


def _per_column(term: Scalar, product: Scalar) -> Value | None:
    """The constant that `term` loads, if it has one element for each column of `product`."""
    term = term.args[0] if term.op == "cast" and term.args[0].dtype.is_float else term
    if term.op != "load":
        return None
    load = through_views(term)
    if load.indices != product.indices[-1:] or load.attr.shape != product.attr.shape[-1:]:
        return None
    column: Value = load.attr
    return column if is_known(column) else None


def _scaled(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """No weight underflows to zero, which would turn an infinity into a NaN."""
    scale = scale.to(torch.promote_types(weight.dtype, torch.float32))
    scale = scale.view(-1, *[1] * (3 if weight.ndim == 4 else 1))
    scaled, info = (weight * scale).to(weight.dtype), torch.finfo(weight.dtype)
    least = info.tiny * info.eps if weight.dtype is torch.float16 else info.tiny
    return torch.where(scaled == 0, weight.sign() * (scale.sign() * least).to(weight.dtype), scaled)


def _offset(dtype: torch.dtype, shift: torch.Tensor, *others: torch.Tensor | None) -> torch.Tensor:
    scale, bias = (1.0 if x is None else x.double() for x in others)
    return (shift.double() if others[1] is None else shift.double() + bias * scale).to(dtype)


def _fits(weight: torch.Tensor, offset: torch.Tensor) -> bool:
    """If not, folding would overflow, or turn an infinity into a NaN."""
    return bool(offset.to(weight.dtype).isfinite().all() and weight.isfinite().all())


def _fold(value: Value, users: dict[Value, list[Value | None]]) -> Value | None:
    if not isinstance(value.op, Loop) or value.op.body.op != "add" or not value.dtype.is_float:
        return None
    left, addend = element(value, value.axes).args
    source, *factors = left.args if left.op == "mul" else [left]
    if source.op != "load" or source.children or len(users.get(source.attr, [])) > 1:
        return None
    load = through_views(source)
    product: Value = load.attr
    if not isinstance(product.op, Conv | Matmul) or len(users.get(product, [])) > 1:
        return None
    x, weight, *bias = product.inputs
    shift, *scales = found = [_per_column(term, load) for term in (addend, *factors)]
    if None in found or not all(map(is_known, (weight, *bias))) or product.dtype is not value.dtype:
        return None
    if scales and None in users.get(locate(weight).base, ()):
        return None  # another graph needs it as it is
    # The bias stays wide: its rounding error is the same at every pixel, so pooling keeps it.
    wide, terms = weight.dtype.compute, (shift, next(iter(scales), None), next(iter(bias), None))
    offset = derived(product.shape[-1:], wide, _offset, torch_dtype(wide), *terms)
    weight = derived(weight.shape, weight.dtype, _scaled, weight, *scales) if scales else weight
    if not assume("to be finite, once folded together", _fits, *weights_in((weight, offset))):
        return None
    origin = product.origin.joined(value.origin)
    folded = replace(product, inputs=(x, weight, offset), origin=origin)
    users[folded] = users[value]
    result = loop(value.shape, value.dtype, lambda *_: at(folded, *load.indices))
    users[result] = users[value]
    return result


def fold_affine_into_weights(graph: Graph) -> None:
    users = graph.users()
    graph.transform(lambda value: _fold(value, users))
