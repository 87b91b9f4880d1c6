"""A sum of two products is one product, over both depths. A residual block's shortcut is one."""

from collections.abc import Callable
from dataclasses import replace

import torch

from fuseline.compiler.backends.cuda.templates import SummedGemm, TiledGemm
from fuseline.compiler.backends.cuda.warpgroup_tiling import SLAB
from fuseline.compiler.backends.gpu_templates import CHUNK
from fuseline.compiler.backends.kernel_selection import FLOATS
from fuseline.compiler.ir.build import at, element, loop, through_views
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Graph, Loop, Users, Value, originating
from fuseline.compiler.ir.operand import locate
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.constants import concatenated, derived, is_known
from fuseline.compiler.ops.convolution import Conv
from fuseline.compiler.ops.matmul import Matmul, weight_readers
from fuseline.compiler.ops.views import reshape

# Places a product whose first operand is only the first part of its depth, if our tiles suit it.
Place = Callable[[Value], Value | None]


def _as_product(term: Scalar, users: Users) -> tuple[Scalar, Value] | None:
    """The element that a term loads, and the matrix product that makes it for no other reader."""
    if term.op != "load" or term.children:
        return None
    load = through_views(term)
    product = made = load.attr
    if not isinstance(made.op, Conv | Matmul) or not all(map(is_known, made.inputs[1:])):
        return None
    if len(users.get(term.attr, ())) != 1 or len(users.get(made, ())) != 1:
        return None
    if weight_readers(made, users)[1:] or made.dtype is not term.attr.dtype:
        return None
    if isinstance(made.op, Conv):
        if made.op.groups > 1:
            return None
        product = locate(made.op.as_matmul(made)).base
    usable = product.shape[0] == 1 and product.inputs[0].shape[2] % SLAB == 0
    return (load, product) if usable and locate(product.inputs[0]).has_runs(CHUNK, CHUNK) else None


def _summed(biases: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([x.float() for x in biases]).sum(0)


def _joined(value: Value, users: Users, place: Place) -> Value | None:
    if not isinstance(value.op, Loop) or value.op.body.op != "add":
        return None
    found = [x for term in element(value, value.axes).args if (x := _as_product(term, users))]
    if len(found) < 2 or value.dtype not in FLOATS:
        return None
    (load, first), (other, second) = found
    alike = (load.indices, load.attr.shape) == (other.indices, other.attr.shape)
    if not alike or load.attr is other.attr or {first.dtype, second.dtype} != {value.dtype}:
        return None
    weights, biases = ([x.inputs[n] for x in (first, second) if x.inputs[n:]] for n in (1, 2))
    bias = [derived(first.shape[2:], DType.FLOAT32, _summed, biases)] if biases else []
    shape = *weights[0].shape[:2], weights[0].shape[2] + weights[1].shape[2]
    inputs = (first.inputs[0], derived(shape, value.dtype, concatenated, weights, 2), *bias)
    with originating(origin := load.attr.origin.joined(other.attr.origin, value.origin)):
        selected = place(replace(first, inputs=inputs, origin=origin))
    if not selected or not isinstance(selected.op, TiledGemm):
        return None
    selected.op = SummedGemm(selected.op.format, selected.op.tiles)
    selected.inputs = (*selected.inputs[:2], second.inputs[0], *bias)
    whole = reshape(selected, load.attr.shape)
    return loop(value.shape, value.dtype, lambda *_: at(whole, *load.indices))


def join_summed_products(graph: Graph, place: Place) -> None:
    users = graph.users()
    graph.transform(lambda value: _joined(value, users, place))
