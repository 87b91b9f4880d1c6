"""Merge products of one input with several weights, such as Q, K and V, into one."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import takewhile

import torch

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.graph import Graph, Origin, Users, Value, originating
from fuseline.compiler.ops.constants import concatenated, derived, dtype_of, is_known, torch_dtype
from fuseline.compiler.ops.matmul import Matmul, at_odds
from fuseline.compiler.ops.quantized import QuantizedMatmul, format_of
from fuseline.compiler.ops.views import narrow, replaced

# Each part must start where a 16-byte access can.
_COLUMN_ALIGNMENT = 8


def _shared_origin(origins: list[Origin]) -> Origin:
    """The innermost module that has them all takes the credit."""
    levels = zip(*(x.module.split(".") for x in origins), strict=False)
    common = (names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
    return origins[0].joined(*origins[1:], module=".".join(common))


def _joined_biases(parts: list[torch.Tensor | int]) -> torch.Tensor:
    """A number stands for that many zeros."""
    like = next(x for x in parts if isinstance(x, torch.Tensor))
    return torch.cat([like.new_zeros(x) if isinstance(x, int) else x for x in parts])


def _joined(family: Sequence[Value]) -> Value:
    first, count = family[0], len(format_of(family[0]).parts)
    columns = ix.total(x.shape[2] for x in family)
    inputs = [first.inputs[0]]
    for n, like in enumerate(first.inputs[1 : 1 + count], 1):
        shape, parts = replaced(like.shape, 1, columns), [x.inputs[n] for x in family]
        inputs.append(derived(shape, like.dtype, concatenated, parts, 1))
    biases = [x.inputs[-1] if x.inputs[1 + count :] else x.shape[2] for x in family]
    if types := [torch_dtype(x.dtype) for x in biases if isinstance(x, Value)]:
        dtype = dtype_of(reduce(torch.promote_types, types))
        inputs.append(derived((columns,), dtype, _joined_biases, biases))
    op = first.op if isinstance(first.op, QuantizedMatmul) else Matmul()
    return Value(op, tuple(inputs), (*first.shape[:2], columns), first.dtype)


def _kin(x: Value) -> object:
    """What the products of a family have in common."""
    format = format_of(x)
    return x.inputs[0], format, *(y.dtype for y in x.inputs[2 : 1 + len(format.parts)])


def _families(users: Users) -> dict[Value, list[Value]]:
    """For each product by a weight, those with which it can be one."""
    left = [
        x
        for x in users
        if isinstance(x.op, Matmul | QuantizedMatmul)
        and x.shape[2] % _COLUMN_ALIGNMENT == 0
        and all(map(is_known, x.inputs[1:]))
    ]
    while True:
        families: dict[object, list[Value]] = defaultdict(list)
        for x in left:
            families[_kin(x)].append(x)
        odd = at_odds({x: [y.inputs[1:] for y in families[_kin(x)]] for x in left}, users)
        if not odd:
            return {x: families[_kin(x)] for x in left}
        left = [x for x in left if x not in odd]


def merge_sibling_projections(graph: Graph) -> None:
    family_of = _families(graph.users())
    parts: dict[Value, Value] = {}

    def merge(value: Value) -> Value | None:
        family = family_of.get(value, [])
        if len(family) > 1 and value not in parts:
            with originating(_shared_origin([member.origin for member in family])):
                whole = _joined(family)
            start: ix.Index = 0
            for member in family:
                parts[member] = narrow(whole, 2, start, member.shape[2])
                start += member.shape[2]
        return parts.get(value)

    graph.transform(merge)
    graph.merge_constants({})
