"""The calls of a host step, as docs/format.md has them: what they may name, and their meaning."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from importlib import import_module
from typing import Any

import torch

from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.format.sizes import evaluate
from fuseline.runtime.fallback import PROVIDERS

_PYTHON: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc")},
    **{name: getattr(operator, name) for name in operator.__all__},
    **{name: getattr(torch, name) for name in dir(torch) if name.startswith(("sym_", "_sym_"))},
    "complex": complex,
    "round": round,
}


@cache
def find_function(name: str) -> Callable[..., Any]:
    """One of PyTorch's operators, or Python's arithmetic if the name has no dot."""
    if provider := PROVIDERS.get(name.partition(".")[0]):
        import_module(provider)
    try:
        found: Callable[..., Any] = (
            reduce(getattr, name.split("."), torch.ops) if "." in name else _PYTHON[name]  # type: ignore[assignment]
        )
    except (AttributeError, KeyError):
        raise FuselineError(
            f"The program calls the operator {name}, which PyTorch does not know.\n"
            "Import the library that defines it before loading the program."
        ) from None
    return found


def check_known(tree: Any) -> None:
    match tree:
        case {"operator": str(name), "args": args, "kwargs": kwargs}:
            find_function(name)
            check_known([*args, *kwargs.values()])
        case {"function": name}:
            find_function(name)
        case {"body": list(parts)} | [*parts]:
            for part in parts:
                check_known(part)


@dataclass
class Scope:
    """What the arguments of a call can refer to."""

    device: torch.device
    symbols: Mapping[str, int]
    tensors: Sequence[torch.Tensor]
    held: Mapping[int, Any]
    prepare: Callable[[torch.Tensor], torch.Tensor] = lambda x: x
    names: dict[str, Any] = field(default_factory=dict)  # within a branch or a loop's body

    def call(self, call: Json) -> Any:
        kwargs = {name: self._argument(x) for name, x in call["kwargs"].items()}
        return find_function(call["operator"])(*map(self._argument, call["args"]), **kwargs)

    def _argument(self, argument: Any) -> Any:
        match argument:
            case list():
                return [self._argument(item) for item in argument]
            case {"tuple": items}:
                return tuple(self._argument(items))
            case {"tensor": index}:
                return self.prepare(self.tensors[index])
            case {"held": slot}:
                found = self.held[slot]
                return self.prepare(found) if isinstance(found, torch.Tensor) else found
            case {"size": size}:
                return evaluate(size, self.symbols)
            case {"float": text}:
                return float(text)
            case {"torch": name}:
                return getattr(torch, name)
            case {"device": _}:
                return self.device
            case {"operator": _}:
                return self.call(argument)
            case {"function": name}:
                return find_function(name)
            case {"body": _}:
                return partial(self._graph, argument)
            case {"local": name}:
                return self.names[name]
        return argument

    def _graph(self, graph: Json, *args: Any) -> Any:
        inner = replace(self, names=dict(zip(graph["parameters"], args, strict=True)))
        for name, call in graph["body"]:
            inner.names[name] = inner.call(call)
        return inner._argument(graph["result"])
