"""The call of one ATen operator."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch._ops import OpOverload
from torch.fx import Node

from fuseline.compiler.frontend.torch_patches import NOT_THE_MODEL
from fuseline.compiler.ir.graph import Origin

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


@dataclass
class Call:
    target: OpOverload
    args: list[Any]  # every positional argument of the schema
    kwargs: dict[str, Any]  # the keyword-only arguments that were given
    example: Any  # the result, as fake tensors


def complete(target: OpOverload, args: Any, kwargs: dict[str, Any], example: Any) -> Call:
    """Fill in the defaults of positional arguments, so that a reader always sees them all."""
    args, kwargs = list(args), dict(kwargs)
    positional = [argument for argument in target._schema.arguments if not argument.kwarg_only]
    args += [
        kwargs.pop(argument.name, argument.default_value) for argument in positional[len(args) :]
    ]
    return Call(target, args, kwargs, example)


def origin_of(node: Node) -> Origin:
    """A node's operator, its module, and the innermost line of the user's own code."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [f"{Path(file).name}:{n}" for file, n in frames if not file.startswith(NOT_THE_MODEL)]
    return Origin(str(node.target), paths[-1] if paths else "", own[-1] if own else "", node.name)
