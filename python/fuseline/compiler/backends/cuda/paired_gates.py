"""A gated activation, such as SwiGLU, becomes the epilogue of the product before it.

Its two operands are half a row apart, in different tiles. So the weight's rows are interleaved.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from fuseline.compiler.backends.cuda.folded_norms import Chosen
from fuseline.compiler.backends.cuda.products import Product, Products
from fuseline.compiler.backends.kernel_selection import is_tiled
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, element, loop, through_views
from fuseline.compiler.ir.graph import PAIRED_COLUMNS, Graph, Loop, Users, Value, readers_of
from fuseline.compiler.ops.constants import derived, is_known
from fuseline.compiler.ops.matmul import Matmul, at_odds

_LONGEST = 6  # operators between the product and where its halves meet


def _path(reader: Value | None, size: ix.Index, users: Users) -> list[Value]:
    """The pointwise loops of that size, from this one on, of which each alone reads the last."""
    path: list[Value] = []
    while reader and isinstance(reader.op, Loop) and reader.size == size and len(path) < _LONGEST:
        if any(x.op in ("reduce", "fold") for x in sc.walk([reader.op.body])):
            break
        path.append(reader)
        reader, *others = {*readers_of(reader, users)}
        reader = None if others else reader
    return path


def _is_gated(product: Value, users: Users) -> bool:
    """Whether all that reads it is one column of each half, on their way to one element."""
    readers, half = {*readers_of(product, users)}, product.shape[2] // 2
    paths = [_path(x, product.size // 2, users) for x in readers]
    if not paths or not set.intersection(*map(set, paths)):
        return False
    loads = (through_views(x) for path in paths for x in sc.loads([element(path[0], path[0].axes)]))
    columns = (x.indices[2] for x in loads if x.attr is product)
    return {(ix.lower(x), ix.upper(x) + 1) for x in columns} == {(0, half), (half, 2 * half)}


def _interleaved(x: Tensor, axis: int) -> Tensor:
    return torch.stack(x.chunk(2, axis), axis + 1).flatten(axis, axis + 1)


def pair_gates(graphs: Sequence[Graph], products: Products, chosen: Chosen) -> None:
    """In all the graphs of a module at once, as they must agree on a weight that they share."""

    def suits(x: Value) -> bool:
        if not isinstance(x.op, Matmul) or not all(map(is_known, x.inputs[1:])):
            return False
        fits = x.shape[0] == 1 and x.shape[2] % PAIRED_COLUMNS == 0 and is_tiled(x)
        return fits and _is_gated(x, users) and products.halving(Product.of(x), chosen.get(x))

    @cache
    def interleaved(x: Value) -> Value:
        return derived(x.shape, x.dtype, _interleaved, x, x.rank // 2)

    def paired(x: Value) -> Value | None:
        if x not in gated:
            return None
        assert isinstance(x.op, Matmul)
        x.op, half = replace(x.op, pairs=True), x.shape[2] // 2
        x.inputs = x.inputs[0], *map(interleaved, x.inputs[1:])
        return loop(x.shape, x.dtype, lambda i, m, n: at(x, i, m, n % half * 2 + n // half))

    users: dict[Value, list[Value | None]] = {}
    for graph in graphs:
        for x, own in replace(graph, shared=frozenset()).users().items():
            users.setdefault(x, []).extend(own)
    gated = {*filter(suits, users)}
    gated -= at_odds(dict.fromkeys(gated), users)
    for graph in graphs:
        graph.transform(paired)
