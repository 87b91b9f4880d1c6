"""Which tensors of a graph may share memory, and where that turns on the strides of an input.

`reshape` and `contiguous` give a view of one tensor and a copy of another. That shows only if the
model then writes on one side and reads on the other.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from fuseline.compiler.frontend.mutation import is_in_place, may_alias, mutates_shared_memory

_VIEW_OR_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")
_OWN_STRIDES = ("linear", "matmul", "mm", "bmm", "addmm", "embedding")  # whatever their operands'


def _name(node: Node) -> str:
    return node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else ""


def _source(node: Node) -> Node | None:
    """The operand whose memory a result may be in."""
    if node.op != "call_function" or not node.all_input_nodes:
        return None
    first = node.kwargs.get("out", node.all_input_nodes[0])
    if not isinstance(first, Node):
        return None
    types = {getattr(x.meta.get("val"), "dtype", None) for x in (node, first)}
    copies = _name(node) in ("to", "type_as") and len(types) > 1
    is_part = getattr(node.target, "__name__", "") == "getitem"
    return first if is_part or (may_alias(node.target) and not copies) else None


def _chain(node: Node | None) -> list[Node]:
    """From a tensor to the one that owns its memory."""
    chain = []
    while node is not None:
        chain.append(node)
        node = _source(node)
    return chain


def _writes(module: GraphModule) -> Iterator[tuple[Node, Node]]:
    """Each node that writes, and a tensor that it writes to."""
    for node in module.graph.nodes:
        if is_in_place(node.target):
            parameters = node.target._schema.arguments
            given = dict(zip((x.name for x in parameters), node.args, strict=False)) | node.kwargs
            names = (x.name for x in parameters if x.alias_info and x.alias_info.is_write)
            targets = tree_leaves([given.get(name) for name in names])
            yield from ((node, x) for x in targets if isinstance(x, Node))
        regions = (getattr(module, x.target) for x in node.all_input_nodes if x.op == "get_attr")
        if any(isinstance(x, GraphModule) and mutates_shared_memory(x) for x in regions):
            yield from ((node, x) for x in node.all_input_nodes)


def written_inputs(program: ExportedProgram) -> set[str]:
    """The names of the placeholders that the graph may write to."""
    owners = (_chain(target)[-1] for _, target in _writes(program.graph_module))
    return {x.name for x in owners if x.op == "placeholder"}


def _turning_views(module: GraphModule) -> Iterator[Node]:
    nodes, writes = list(module.graph.nodes), list(_writes(module))
    yield from (x for x in nodes if _name(x).startswith("as_strided"))
    chains = {x: _chain(x) for x in nodes} if writes else {}
    for view in chains:
        if _name(view) not in _VIEW_OR_COPY and not (
            _name(view) == "to" and "memory_format" in view.kwargs
        ):
            continue
        owner = chains[view][-1]
        sharing = [x for x in nodes if chains[x][-1] is owner]
        for write, target in writes:
            if write > view and chains[target][-1] is owner:
                through = view in chains[target]
                others = (x for x in sharing if (view in chains[x]) != through)
                read = any(user > write for x in others for user in x.users)
                if read or (through and owner.op == "placeholder"):
                    yield view


def inputs_whose_strides_matter(program: ExportedProgram) -> set[str]:
    """The names of those placeholders. A result is laid out like its operands, as a rule."""
    found = {view.all_input_nodes[0] for view in _turning_views(program.graph_module)}
    pending = list(found)
    while pending:
        node = pending.pop()
        rank = getattr(node.meta.get("val"), "ndim", None)
        alike = (x for x in node.all_input_nodes if getattr(x.meta.get("val"), "ndim", 0) == rank)
        sources: Any = [source] if (source := _source(node)) else alike
        new = set() if _name(node) in _OWN_STRIDES else set(sources) - found
        found |= new
        pending += new
    return {x.name for x in found if x.op == "placeholder"}


def drop_idle_contiguous(program: ExportedProgram) -> None:
    """Takes out what `torch_patches.idle_contiguous` has put in, so that patterns still match."""
    aten, graph = torch.ops.aten, program.graph
    for node in graph.find_nodes(op="call_function", target=aten.contiguous.default):
        (alias,) = node.all_input_nodes
        idle = (
            alias.target is aten.alias.default
            and node.meta["val"].stride() == alias.meta["val"].stride()
        )
        if idle and len(alias.users) == 1 and all(x.op != "output" for x in node.users):
            node.replace_all_uses_with(alias.all_input_nodes[0])
            graph.erase_node(node)
            graph.erase_node(alias)
