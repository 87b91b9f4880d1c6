"""Operators that have no kernel become calls back into PyTorch.

A result whose size depends on the data, or whose type is not ours, is held in PyTorch, and so what
takes it runs there too. Kernels resume where a size and a type are known again.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch._ops import OperatorBase, OpOverload
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves, tree_map

from fuseline.compiler.frontend.constant_folding import Constants
from fuseline.compiler.frontend.sizes import Sizes
from fuseline.compiler.ir.build import copy
from fuseline.compiler.ir.deferred import Deferred
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import CallResult, HostCall, Input, Value
from fuseline.compiler.ir.index import Shape, Symbolic
from fuseline.compiler.ops.complex import Complex
from fuseline.compiler.ops.constants import dtype_of
from fuseline.compiler.ops.registry import UnsupportedError
from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.runtime.fallback.functions import find_function


def name_of(function: Any) -> str:
    """As docs/format.md has it."""
    if isinstance(function, OpOverload):
        return str(function)
    if isinstance(function, OperatorBase):
        return f"higher_order.{function.name()}"
    name: str = getattr(function, "__name__", str(function))
    with suppress(FuselineError):
        find_function(name)
        return name
    raise UnsupportedError(f"{name} is not an operator")


def needs_pytorch(argument: Any) -> bool:
    """Whether no kernel can take it."""
    if isinstance(argument, Deferred):
        return not argument.is_native
    return isinstance(argument, complex | Complex) or (
        isinstance(argument, Value) and argument.is_held
    )


class _Encoder:
    """Turns arguments into JSON, and collects the values among them."""

    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self.tensors: list[Value] = []
        self.held: list[Value] = []

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Json:
        keywords = {key: self(x) for key, x in kwargs.items()}
        return {"operator": name, "args": self(list(args)), "kwargs": keywords}

    def __call__(self, x: Any) -> Any:
        match x:
            case Value(op=CallResult(slot=int(slot))):
                self.held.append(x)
                return {"held": slot}
            case Value():
                self.tensors.append(x if isinstance(x.op, Input | CallResult) else copy(x))
                return {"tensor": len(self.tensors) - 1}
            case Complex():
                return self.call("aten.complex.default", (x.real, x.imag), {})
            case torch.Tensor():
                return self._known(x)
            case Deferred():
                return self.call(x.function, x.args, {})
            case GraphModule():
                return self._graph(x)
            case Node(op="get_attr"):
                return self(operator.attrgetter(str(x.target))(x.graph.owning_module))
            case Node():
                return {"local": x.name}
            case list():
                return [self(item) for item in x]
            case tuple():
                return {"tuple": self(list(x))}
            case Symbolic():
                return {"size": x}
            case float():
                return {"float": repr(x)}
            case complex():
                return self.call("complex", (x.real, x.imag), {})
            case torch.device():
                return {"device": None}
            case torch.dtype() | torch.memory_format() | torch.layout():
                return {"torch": str(x).removeprefix("torch.")}
            case OperatorBase():
                return {"function": name_of(x)}
            case int() | str() | None:
                return x
        raise UnsupportedError(f"an argument of type {type(x).__name__} cannot be saved")

    def _known(self, data: torch.Tensor) -> Any:
        data = data.detach().cpu()
        if data.layout is not torch.strided:
            raise UnsupportedError("a sparse constant cannot be saved")
        with suppress(UnsupportedError):
            return self(self._constants(data))
        raw = data.resolve_conj().flatten().contiguous().view(torch.uint8)
        typed = Deferred("aten.view.dtype", (raw, data.dtype), torch.Tensor)
        return self.call("aten.view.default", (typed, list(data.shape)), {})

    def _graph(self, module: GraphModule) -> Json:
        graph = module.graph
        calls = (node for node in graph.nodes if node.op == "call_function")
        return {
            "parameters": [node.name for node in graph.find_nodes(op="placeholder")],
            "body": [[x.name, self.call(name_of(x.target), x.args, x.kwargs)] for x in calls],
            "result": self(graph.output_node().args[0]),
        }


class Fallback:
    """Makes the host calls of one graph."""

    def __init__(self, sizes: Sizes, constants: Constants) -> None:
        self._sizes, self._constants, self._slots = sizes, constants, itertools.count()

    def call(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], example: Any
    ) -> tuple[Value, Any]:
        """The call itself, and its results in the structure of `example`."""
        encode = _Encoder(self._constants)
        op = HostCall(encode.call(name, args, kwargs), [])
        node = Value(op, (*encode.tensors, *encode.held), (0,), DType.UINT8)

        # Where one size depends on the data, export may be wrong about the others.
        tensors = (x for x in tree_leaves(example) if isinstance(x, torch.Tensor))
        trusted = "higher_order" in name or not any(map(free_unbacked_symbols, tensors))

        def result(leaf: Any) -> Value | None:
            if leaf is None:
                return None
            position, planned = len(op.results), self.planned(leaf) if trusted else None
            if planned is not None:
                op.results.append(planned)
                return Value(CallResult(position), (node,), *planned)
            op.results.append(slot := next(self._slots))
            return Value(CallResult(position, slot), (node,), (0,), DType.UINT8)

        return node, tree_map(result, example)

    def planned(self, example: Any) -> tuple[Shape, DType] | None:
        """The shape and type of a result, if a kernel could read it."""
        if isinstance(example, torch.Tensor) and example.layout is torch.strided:
            with suppress(UnsupportedError):
                return self._sizes.shape(example), dtype_of(example.dtype)
        return None

    def suits_kernels(self, arguments: Any, example: Any) -> bool:
        leaves = tree_leaves(arguments)
        known = (x for x in leaves if isinstance(x, torch.Tensor))
        first = tree_leaves(example)[:1] or [None]
        return not any(map(needs_pytorch, leaves)) and all(map(self.planned, (*known, *first)))


def host_value(name: str, args: Sequence[Any], shape: Shape, dtype: DType) -> Value:
    """The one result of an operator that PyTorch runs."""
    encode = _Encoder(Constants())
    op = HostCall(encode.call(name, args, {}), [(shape, dtype)])
    return Value(
        CallResult(0), (Value(op, tuple(encode.tensors), (0,), DType.UINT8),), shape, dtype
    )
