"""Act-order, where the columns of a group are scattered and `g_idx` gives each one's group."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fuseline.compiler.frontend.quantized_weights import QuantizedWeight
from fuseline.errors import FuselineError
from fuseline.llm.checkpoints.matrices import Matrix


def sort_columns(weight: QuantizedWeight, g_idx: Tensor) -> Matrix:
    groups, order = g_idx.long().sort(stable=True)
    if not groups.equal(torch.arange(len(groups)) // weight.group):
        raise FuselineError(f"its g_idx does not put {weight.group} columns in each group.")
    if groups.equal(g_idx.long()):
        return Matrix(weight)
    return Matrix(replace(weight, codes=weight.codes[:, order]), order)


class SortedLinear(nn.Module):
    """Stands in for a linear layer whose columns were sorted, and gathers its input to match."""

    linear: nn.Module
    order: Tensor

    def __init__(self, linear: nn.Module, order: Tensor, transposed: bool) -> None:
        super().__init__()
        self.linear, self.transposed = linear, transposed
        self.register_buffer("order", order)

    def forward(self, x: Tensor) -> Any:
        return self.linear(x.index_select(-1, self.order))

    def __getattr__(self, name: str) -> Any:
        """A model that reads the weight for itself gets the columns in their first order."""
        if name in ("linear", "order") or name.startswith("_"):
            return super().__getattr__(name)
        found = getattr(self.linear, name)
        if name == "weight":
            return found.index_select(0 if self.transposed else 1, self.order.argsort())
        return found
