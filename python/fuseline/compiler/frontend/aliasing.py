"""Which tensors of a graph may share memory, and where that turns on the strides of an input.

`reshape` and `contiguous` give a view of one tensor and a copy of another. That shows only if the
model then writes on one side and reads on the other. A model may also ask for strides itself.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from fuseline.compiler.frontend.mutation import (
    is_in_place,
    may_alias,
    mutates_shared_memory,
    updates_statistics,
)
from fuseline.compiler.frontend.python_state.dry_run import storage_of
from fuseline.compiler.frontend.python_state.statements import Statement
from fuseline.compiler.frontend.torch_patches import layout_question
from fuseline.errors import FuselineError

_VIEW_OR_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")
_LIFT = torch.ops.aten.lift_fresh_copy.default  # how export takes in `torch.from_numpy(a)`
_OWN_STRIDES = ("linear", "matmul", "mm", "bmm", "addmm", "embedding")  # whatever their operands'


def _name(node: Node) -> str:
    return node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else ""


def _arguments(node: Any) -> dict[str, Any]:
    names = (x.name for x in node.target._schema.arguments)
    return dict(zip(names, node.args, strict=False), **node.kwargs)


def _source(node: Node) -> Node | None:
    """The operand whose memory a result may be in."""
    if node.op != "call_function" or not node.all_input_nodes:
        return None
    first = node.kwargs.get("out", node.all_input_nodes[0])
    if not isinstance(first, Node):
        return None
    types = {getattr(x.meta.get("val"), "dtype", None) for x in (node, first)}
    copies = _name(node) in ("to", "type_as") and len(types) > 1
    copies |= _name(node) == "to" and bool(_arguments(node).get("copy"))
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
            parameters, given = node.target._schema.arguments, _arguments(node)
            names = (x.name for x in parameters if x.alias_info and x.alias_info.is_write)
            targets = tree_leaves([given.get(name) for name in names])
            yield from ((node, x) for x in targets if isinstance(x, Node))
        if updates_statistics(node):
            yield from ((node, x) for x in node.args[3:5] if isinstance(x, Node))
        regions = (getattr(module, x.target) for x in node.all_input_nodes if x.op == "get_attr")
        if any(isinstance(x, GraphModule) and mutates_shared_memory(x) for x in regions):
            yield from ((node, x) for x in node.all_input_nodes)


def written_inputs(program: ExportedProgram) -> set[str]:
    """The names of the placeholders that the graph may write to."""
    return {x.name for x in _written_owners(program) if x.op == "placeholder"}


def refuse_writes_in_bodies(module: GraphModule) -> None:
    """PyTorch cannot make a branch or a loop functional if it writes to what it is given."""
    for node in module.graph.nodes:
        is_flow = getattr(node.target, "__name__", "") in ("cond", "while_loop", "scan", "map_impl")
        for body in (getattr(module, x.target) for x in node.all_input_nodes if x.op == "get_attr"):
            if not isinstance(body, GraphModule):
                continue
            refuse_writes_in_bodies(body)
            outer = (write for write, x in _writes(body) if _chain(x)[-1].op == "placeholder")
            if is_flow and (write := next(outer, None)):
                raise FuselineError(
                    f"a branch or a loop writes, by {write.target}, to a tensor from outside it.\n"
                    "Return the new value from its body, and write that after it."
                )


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
    """The names of those placeholders."""
    return _laid_out_by(view.all_input_nodes[0] for view in _turning_views(program.graph_module))


def _laid_out_by(nodes: Iterable[Node]) -> set[str]:
    """The names of placeholders. A result is laid out like its operands, as a rule."""
    found = set(nodes)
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


class LayoutQuestions:
    """The tensors whose layout a model has asked about in a trace, by what came of it."""

    def __init__(self) -> None:
        self._decisive: list[Tensor] = []
        self._tested: list[Tensor] = []  # only to make them contiguous
        self._idle: list[Tensor] = []  # that `contiguous` gave back

    @contextmanager
    def watching(self, names: set[str]) -> Iterator[None]:
        """`names` are those in the model's code."""
        with ExitStack() as stack:
            for method in names & {"stride", "is_contiguous", "contiguous"}:
                stack.enter_context(layout_question(method, partial(self._note, method)))
            yield

    def _note(self, method: str, x: Tensor, answer: Any, caller: FrameType) -> Any:
        if method != "contiguous":
            harmless = Statement(caller).only_makes_contiguous()
            (self._tested if harmless else self._decisive).append(x)
        elif answer is x:
            self._idle.append(x)
        if method == "contiguous" and Statement(caller).tests_identity():
            self._decisive.append(x)
        return answer

    def strided_inputs(self, program: ExportedProgram) -> set[str]:
        tested = _nodes_of(self._tested, program) & _written_owners(program)
        asked = _laid_out_by(_nodes_of(self._decisive, program) | tested)
        return asked | inputs_whose_strides_matter(program)

    def hide_a_copy(self, program: ExportedProgram) -> bool:
        """Whether it writes to what `contiguous` would copy, were an input laid out otherwise."""
        return bool(_laid_out_by(_nodes_of(self._idle, program) & _written_owners(program)))


def showing_idle_contiguous() -> AbstractContextManager[None]:
    """It then has a node. But `x.contiguous() is x` is wrong, so the graph is only to look at."""

    def shown(x: Tensor, y: Tensor, _: FrameType) -> Any:
        return torch.ops.aten.contiguous.default(torch.ops.aten.alias.default(x)) if y is x else y

    return layout_question("contiguous", shown)


def _nodes_of(tensors: list[Tensor], program: ExportedProgram) -> set[Node]:
    """Those in the same memory. If one is not found, as within a region, it may be any input."""
    values = ((x, x.meta.get("val")) for x in program.graph.nodes if tensors)
    storages = {x: storage_of(value) for x, value in values if isinstance(value, Tensor)}
    wanted = set(map(storage_of, tensors))
    is_lost = not wanted <= set(storages.values())
    return {
        x for x, key in storages.items() if key in wanted or (is_lost and x.op == "placeholder")
    }


def _written_owners(program: ExportedProgram) -> set[Node]:
    return {_chain(target)[-1] for _, target in _writes(program.graph_module)}


def updates_array(program: ExportedProgram, array: np.ndarray[Any, Any]) -> bool:
    """Whether it writes to a tensor in the array's memory, other than to use that as scratch."""
    constants = program.graph_signature.inputs_to_lifted_tensor_constants

    def is_in_array(lift: Node) -> bool:
        x = program.constants.get(constants.get(lift.all_input_nodes[0].name, ""))
        if not isinstance(x, Tensor) or not x.is_cpu:
            return False
        memory = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage())
        return np.may_share_memory(memory.numpy(), array)

    views = [*filter(is_in_array, program.graph.find_nodes(op="call_function", target=_LIFT))]
    written = _written_owners(program) if views else set()
    if not written & set(views):
        return False
    user = next(iter(views[0].users))
    overwrites = _name(user) in ("copy_", "zero_", "fill_") and user.args[0] is views[0]
    return len(views) > 1 or not overwrites
