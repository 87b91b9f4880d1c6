"""The operator by which a program calls a simulation, or a reference that does not export."""

import json
from typing import Any

import torch

from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ops.constants import constant
from fuseline.errors import FuselineError
from fuseline.plugins.registry import registry
from fuseline.plugins.view import Node, node_of

_unlisted: dict[str, Any] = {}  # kernels that a step or a test has made, and no source lists


def name_of_kernel(kernel: type) -> str:
    listed = dict(registry().plugged("kernels"))
    name = next((name for name, x in listed.items() if x is kernel), None)
    if name is None:
        name = f"{kernel.__module__}.{kernel.__qualname__}"
        _unlisted[name] = kernel
    return name


def _run(inputs: list[torch.Tensor], name: str, attributes: str, backend: str) -> torch.Tensor:
    given = {k: tuple(x) if isinstance(x, list) else x for k, x in json.loads(attributes).items()}
    kernel = (_unlisted.get(name) or registry().get("kernels", name))(**given)
    if backend:
        values: list[Value] = [constant(x.cpu()) for x in inputs]
        node = Node(node_of(kernel, values))
        result = registry().get("backends", backend)().simulate(node, *(x.cpu() for x in inputs))
    else:
        result = kernel.reference(*inputs)
    if not isinstance(result, torch.Tensor):
        raise FuselineError(f"'{backend or name}' returned a {type(result).__name__}, not a tensor")
    return result


_library = torch.library.Library("fuseline", "FRAGMENT")
_library.define("plugin(Tensor[] inputs, str kernel, str attributes, str backend) -> Tensor")
_library.impl("plugin", _run, "CompositeExplicitAutograd")
