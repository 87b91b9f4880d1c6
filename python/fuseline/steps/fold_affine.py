"""Fold `y * scale + shift` into the weights that made `y`: a batch norm, or a bias added late."""

from dataclasses import replace

import torch

from fuseline.ir.build import at, element, loop, through_views
from fuseline.ir.graph import Graph, Loop, Value
from fuseline.ir.scalar import Scalar
from fuseline.kernels.constants import constant, data_of
from fuseline.kernels.convolution import Conv
from fuseline.kernels.matmul import Matmul
from fuseline.plugins.view import own_step


def _per_column(term: Scalar, product: Scalar) -> torch.Tensor | None:
    """The constant that `term` loads, if it has one element for each column of `product`."""
    term = term.args[0] if term.op == "cast" and term.args[0].dtype.is_float else term
    if term.op != "load":
        return None
    load = through_views(term)
    if load.indices != product.indices[-1:] or load.attr.shape != product.attr.shape[-1:]:
        return None
    return data_of(load.attr)


def _scaled(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """No weight underflows to zero, which would turn an infinity into a NaN."""
    scaled, info = (weight * scale).to(weight.dtype), torch.finfo(weight.dtype)
    least = info.tiny * info.eps if weight.dtype is torch.float16 else info.tiny
    return torch.where(scaled == 0, weight.sign() * (scale.sign() * least).to(weight.dtype), scaled)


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
    found = [*(_per_column(term, load) for term in (addend, *factors)), *map(data_of, bias)]
    known = [data.double() for data in found if data is not None]
    data = data_of(weight)
    if data is None or len(known) < len(found) or product.dtype is not value.dtype:
        return None
    shift = known[0]
    scale = known[1] if factors else torch.ones_like(shift)
    # The bias stays wide: its rounding error is the same at every pixel, so pooling keeps it.
    wide = torch.promote_types(data.dtype, torch.float32)
    offset = (shift + known[-1] * scale if bias else shift).to(wide)
    if factors:
        trailing = [1] * (3 if isinstance(product.op, Conv) else 1)
        data = _scaled(data, scale.to(wide).view(-1, *trailing))
        weight = constant(data)
    if not (offset.to(data.dtype).isfinite().all() and data.isfinite().all()):
        return None  # it would overflow, or turn an infinity into a NaN
    folded = replace(
        product, inputs=(x, weight, constant(offset)), origin=product.origin.joined(value.origin)
    )
    users[folded] = users[value]
    result = loop(value.shape, value.dtype, lambda *_: at(folded, *load.indices))
    users[result] = users[value]
    return result


@own_step
def fold_affine_into_weights(graph: Graph) -> None:
    users = graph.users()
    graph.transform(lambda value: _fold(value, users))
