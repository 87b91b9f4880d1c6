"""Telling the in-place operators that are plain functions in disguise from those that are not."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

# Their schemas promise a new tensor, but they may return their input.
_MAY_ALIAS = (
    "dropout",
    "type_as",
    "einsum",
    "atleast_",
    "_unsafe_view",
    "unsafe_",
    "meshgrid",
    "cartesian_prod",
)


def is_in_place(target: Any) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def out_of_place(target: OpOverload) -> OpOverload | None:
    """`add` for `add_`, if there is one that takes the same arguments."""
    name = target.overloadpacket.__name__
    name = name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, target.namespace), name, None)
    found: OpOverload | None = getattr(packet, target._overloadname, None)
    if found is None or found._schema.is_mutable:
        return None
    names = [[argument.name for argument in op._schema.arguments] for op in (found, target)]
    return found if names[0] == names[1] else None


def may_alias(target: Any) -> bool:
    """Whether it is an operator whose result may be in an operand's memory."""
    if not isinstance(target, OpOverload):
        return False
    declared = any(result.alias_info is not None for result in target._schema.returns)
    return declared or any(part in str(target) for part in _MAY_ALIAS)


def _is_fresh(node: Node) -> bool:
    """Whether a node's result shares memory with nothing before it."""
    return isinstance(node.target, OpOverload) and not may_alias(node.target)


def _is_private(mutation: Node) -> bool:
    """Whether nothing but the mutation's own result can see what it writes."""
    tensor = mutation.args[0]
    if not isinstance(tensor, Node) or out_of_place(mutation.target) is None:  # type: ignore[arg-type]
        return False
    # An earlier mutation is judged on its own, so it counts as fresh here.
    return (_is_fresh(tensor) or is_in_place(tensor.target)) and all(
        user is mutation or (_is_fresh(user) and user < mutation) for user in tensor.users
    )


def mutates_shared_memory(module: GraphModule) -> bool:
    """Whether the graph writes to an input, a buffer, a view or a tensor that has views."""
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    return any(
        is_in_place(node.target) and not _is_private(node)
        for graph in graphs
        for node in graph.nodes
    )


def updates_statistics(node: Node) -> bool:
    """Whether it is an instance norm that writes running statistics, which its schema hides."""
    is_norm = node.target is torch.ops.aten.instance_norm.default
    return is_norm and bool(node.args[5]) and any(x is not None for x in node.args[3:5])


def explicit_instance_norm(x: Tensor, weight: Any, bias: Any, *args: Any) -> Any:
    """A decomposition that shows those writes."""
    *statistics, uses_input, momentum, eps = args[:5]
    if not uses_input or all(running is None for running in statistics):
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32)).flatten(2)
    for running, moment in zip(statistics, (wide.mean(2), wide.var(2)), strict=True):
        if running is not None:
            running.copy_(running * (1 - momentum) + moment.mean(0) * momentum)
    weight, bias = (y if y is None else y.to(x.dtype) for y in (weight, bias))
    return torch.group_norm(x, x.shape[1], weight, bias, eps)
