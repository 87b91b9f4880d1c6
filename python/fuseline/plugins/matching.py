"""Finding plugins' kernels in an ATen graph, by the operators and the patterns that they name."""

import inspect
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils._pytree import tree_map_only

from fuseline.compiler.frontend.arguments import origin_of
from fuseline.compiler.frontend.fallback import needs_pytorch
from fuseline.compiler.frontend.fx_importer import FxImporter
from fuseline.compiler.frontend.mutation import is_in_place, out_of_place
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ops.constants import is_known
from fuseline.compiler.ops.registry import Result, UnsupportedError
from fuseline.plugins.patterns import Literal, Pattern
from fuseline.plugins.validation import attribute_types, conformed, input_names, label
from fuseline.plugins.view import node_of

_COMMUTATIVE = ("aten::add", "aten::mul", "aten::maximum", "aten::minimum")
_SAME = ("aten::alias", "aten::detach", "aten::contiguous", "aten::to", "aten::_to_copy")


@dataclass(frozen=True)
class _Found:
    bound: dict[str, Any]
    inner: tuple[Node, ...] = ()


def _declined(kernel: type, node: Node, why: object) -> None:
    if os.environ.get("FUSELINE_DEBUG", "0") != "0":
        sys.stderr.write(f"{kernel.__name__} does not take {origin_of(node)}: {why}\n")


def _overload(node: Any) -> OpOverload | None:
    target = node.target if isinstance(node, Node) else None
    if not isinstance(target, OpOverload):
        return None
    return out_of_place(target) if is_in_place(target) else target


def _is_named(target: OpOverload, name: str) -> bool:
    """By "aten::add", "aten::add.Tensor" or, as torch prints them, "aten.add.Tensor"."""
    whole = str(target)
    return name.replace("::", ".") in (whole, whole.rpartition(".")[0])


def _arguments(node: Node, target: OpOverload) -> dict[str, tuple[Any, bool]]:
    """Each argument of the schema, and whether it has its default."""
    found = {}
    for n, x in enumerate(target._schema.arguments):
        value = node.args[n] if n < len(node.args) else node.kwargs.get(x.name, x.default_value)
        idle = x.name.startswith("cudnn_enable")
        found[x.name] = value, idle or (x.has_default_value() and value == x.default_value)
    return found


def _changes_nothing(node: Any) -> bool:
    target = _overload(node)
    if target is None or target._schema.name not in _SAME:
        return False
    return bool(node.meta["val"].dtype == node.args[0].meta["val"].dtype)


def _match(pattern: Any, x: Any, found: _Found) -> Iterator[_Found]:
    """Each way to extend `found` so that `x` fits."""
    if isinstance(pattern, Pattern | str) and _changes_nothing(x):
        inner = found.inner + (x,) * isinstance(pattern, Pattern)
        yield from _match(pattern, x.args[0], replace(found, inner=inner))
    elif isinstance(pattern, Pattern):
        yield from _match_call(pattern, x, found)
    elif isinstance(pattern, str):
        if found.bound.get(pattern, x) == x:
            yield replace(found, bound={**found.bound, pattern: x})
    elif isinstance(pattern, Literal):
        yield from [found] * (x == pattern.text)
    elif isinstance(pattern, list | tuple):
        if isinstance(x, list | tuple) and len(x) == len(pattern):
            yield from _match_all(list(zip(pattern, x, strict=True)), found)
    elif not isinstance(x, Node) and x == pattern:
        yield found


def _match_all(pairs: Sequence[tuple[Any, Any]], found: _Found) -> Iterator[_Found]:
    if not pairs:
        yield found
        return
    for more in _match(*pairs[0], found):
        yield from _match_all(pairs[1:], more)


def _match_call(pattern: Pattern, node: Any, found: _Found) -> Iterator[_Found]:
    target = _overload(node)
    if target is None or not _is_named(target, pattern.operator):
        return
    arguments = _arguments(node, target)
    wanted = dict(zip(arguments, pattern.args, strict=False)) | pattern.kwargs
    others = (default for name, (_, default) in arguments.items() if name not in wanted)
    if len(pattern.args) > len(arguments) or wanted.keys() - arguments.keys() or not all(others):
        return
    parts, given = list(wanted.values()), [arguments[name][0] for name in wanted]
    commutes = target._schema.name in _COMMUTATIVE and len(given) == 2
    for order in (given, given[::-1]) if commutes else (given,):
        pairs = list(zip(parts, order, strict=True))
        yield from _match_all(pairs, replace(found, inner=(*found.inner, node)))


def _is_private(found: _Found, root: Node) -> bool:
    """If another node needs an intermediate, the kernel would only compute it a second time."""
    users = (user for node in found.inner if node is not root for user in node.users)
    ignored = ("_assert_tensor_metadata", "sym_size")
    return all(
        x in found.inner or getattr(x.target, "__name__", "").startswith(ignored) for x in users
    )


def _taken_over(kernel: Any, node: Node, target: OpOverload) -> Iterator[dict[str, Any]]:
    """Tensors are its inputs in order, and other arguments its attributes by name."""
    if not any(_is_named(target, name) for name in label(kernel).operators):
        return
    names, bound = iter(input_names(kernel)), dict[str, Any]()
    kinds = {x.name: str(x.type) for x in target._schema.arguments}
    for name, (value, is_default) in _arguments(node, target).items():
        if name in attribute_types(kernel):
            bound[name] = value
        elif kinds[name] in ("Tensor", "Optional[Tensor]") and (own := next(names, None)):
            bound |= {} if value is None else {own: value}
        elif not is_default:
            _declined(kernel, node, f"it has no attribute for the argument '{name}'")
            return
    yield bound


def _instance(kernel: Any, bound: dict[str, Any]) -> tuple[Any, list[Node]]:
    """Raises TypeError unless the inputs are tensors, and the attributes fit their types."""
    names = [name for name in input_names(kernel) if name in bound]
    inputs, types = [bound[name] for name in names], attribute_types(kernel)
    if not all(isinstance(x, Node) and hasattr(x.meta.get("val"), "shape") for x in inputs):
        raise TypeError("an input is not a tensor")
    if names != input_names(kernel)[: len(names)]:
        raise TypeError("an input is missing before another")
    inspect.signature(kernel.reference).bind(None, *inputs)
    return kernel(**{x: conformed(bound[x], types[x]) for x in types if x in bound}), inputs


def _bindings(kernel: Any, node: Node, target: OpOverload) -> Iterator[dict[str, Any]]:
    for pattern in label(kernel).patterns:
        for found in _match_call(pattern, node, _Found({})):
            if _is_private(found, node):
                yield found.bound
            else:
                _declined(kernel, node, "something else needs an intermediate value")
    yield from _taken_over(kernel, node, target)


def _matches(kernels: Sequence[Any], node: Node) -> Iterator[tuple[Any, list[Node]]]:
    """The kernels that could compute `node`, each with its attributes, and their inputs."""
    target = _overload(node)
    for kernel in kernels if target else ():
        assert target is not None
        for bound in _bindings(kernel, node, target):
            try:
                yield _instance(kernel, bound)
            except TypeError as error:
                _declined(kernel, node, error)


def match_kernel(
    kernels: Sequence[Any], importer: FxImporter, node: Node, results: Mapping[Node, Any]
) -> Value | None:
    """A plugin's kernel in place of a node. What only that node needed is then dead."""
    for kernel, nodes in _matches(kernels, node):
        given = [results[x] for x in nodes]
        planned = importer.fallback.planned(node.meta.get("val"))
        try:
            if planned is None or any(map(needs_pytorch, given)):
                raise UnsupportedError("a kernel has one result, and tensors of known sizes")
            if any(isinstance(x, Value) and not is_known(x) for x in given):  # or it is folded
                inputs = tree_map_only(torch.Tensor, importer.constants, given)
                return node_of(kernel, inputs, Result(*planned))
        except UnsupportedError as error:
            _declined(type(kernel), node, error)
    return None
