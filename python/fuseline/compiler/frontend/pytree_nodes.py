"""Classes that export must look into: dataclasses, and pytrees that were registered without keys.

PyTorch's registry has them only for the time of a compile.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.utils import _pytree as pytree

from fuseline.compiler.frontend.torch_patches import compile_lock
from fuseline.runtime.arguments import attributes

_open: list[ExitStack] = []  # under `compile_lock`


def _flatten(x: Any) -> tuple[list[Any], list[list[str]]]:
    """As `torch.export.register_dataclass` has it, so that `dynamic_shapes` takes the same form."""
    found = attributes(x)
    names = [name for name in found if found[name] is not None]
    return [found[name] for name in names], [names, [name for name in found if name not in names]]


def _flatten_with_keys(x: Any) -> tuple[list[Any], list[list[str]]]:
    values, context = _flatten(x)
    return [*zip(map(pytree.GetAttrKey, context[0]), values, strict=True)], context


def build_dataclass(kind: type, values: Any, context: list[list[str]]) -> Any:
    """Its constructor is not called: `__post_init__` has already had its effect on the values."""
    x: Any = object.__new__(kind)
    for name, value in (*zip(context[0], values, strict=True), *dict.fromkeys(context[1]).items()):
        object.__setattr__(x, name, value)
    return x


def _by_position(node: Any, x: Any) -> tuple[list[Any], Any]:
    values, context = node.flatten_fn(x)
    return [(pytree.SequenceKey(n), value) for n, value in enumerate(values)], context


def register_among(tree: Any) -> None:
    """Within `registering`, and else it does nothing."""
    nodes, kind = pytree.SUPPORTED_NODES, type(tree)
    if not _open:
        return
    if kind not in nodes and dataclasses.is_dataclass(kind):
        build = partial(build_dataclass, kind)
        nodes[kind] = pytree.NodeDef(kind, _flatten, build, _flatten_with_keys)
        _open[-1].callback(nodes.pop, kind)
    elif (node := nodes.get(kind)) and node.flatten_with_keys_fn is None:
        nodes[kind] = node._replace(flatten_with_keys_fn=partial(_by_position, node))
        _open[-1].callback(nodes.__setitem__, kind, node)
    if not pytree.tree_is_leaf(tree):
        for child in pytree.tree_leaves(tree, lambda x: x is not tree):
            register_among(child)


@contextmanager
def registering(tree: Any) -> Iterator[None]:
    with compile_lock, ExitStack() as stack:
        _open.append(stack)
        stack.callback(_open.pop)
        register_among(tree)
        yield
