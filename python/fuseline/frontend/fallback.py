"""Operators that have no kernel become calls back into PyTorch."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fuseline.frontend.arguments import Call
from fuseline.frontend.sizes import Sizes
from fuseline.ir.build import copy
from fuseline.ir.dtype import DType
from fuseline.ir.graph import HostCall, HostResult, Value
from fuseline.ir.index import Symbolic
from fuseline.kernels.constants import dtype_of
from fuseline.plugins.registry import UnsupportedError


def host_call(call: Call, sizes: Sizes) -> Any:
    """The results of running `call` in PyTorch, in the structure that the operator returns."""
    if any(not isinstance(x, torch.Tensor | None) for x in tree_leaves(call.example)):
        raise UnsupportedError("it returns a Python value that depends on the data")
    if not any(isinstance(x, torch.Tensor) for x in tree_leaves(call.example)):
        raise UnsupportedError("it returns nothing")
    inputs: list[Value] = []

    def encode(x: Any) -> Any:
        if isinstance(x, Value):
            inputs.append(copy(x))
            return {"tensor": len(inputs) - 1}
        if isinstance(x, list | tuple):
            return [encode(item) for item in x]
        if isinstance(x, Symbolic):
            return {"size": x}
        if isinstance(x, float):
            return {"float": repr(x)}
        if isinstance(x, torch.device):
            return {"device": None}
        if isinstance(x, torch.dtype | torch.memory_format | torch.layout):
            return {"torch": str(x).removeprefix("torch.")}
        if isinstance(x, int | str | None):
            return x
        raise UnsupportedError(f"an argument of type {type(x).__name__} cannot be saved")

    keywords = {name: encode(x) for name, x in call.kwargs.items()}
    op = HostCall(str(call.target), encode(call.args), keywords, [])
    node = Value(op, tuple(inputs), (0,), DType.UINT8)

    def result(example: torch.Tensor) -> Value:
        op.results.append((sizes.shape(example), dtype_of(example.dtype)))
        return Value(HostResult(len(op.results) - 1), (node,), *op.results[-1])

    return tree_map_only(torch.Tensor, result, call.example)
