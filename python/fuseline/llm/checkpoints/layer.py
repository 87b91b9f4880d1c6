"""The tensors that a folder has for one quantised layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fuseline.errors import FuselineError
from fuseline.llm.checkpoints.matrices import Matrix

FLOATS = torch.float32, torch.float16, torch.bfloat16
INTEGERS = torch.int32, torch.int64


@dataclass(frozen=True)
class Layer:
    name: str
    tensors: dict[str, Tensor]  # by the last part of their names
    name_in_model: str
    module: nn.Module | None

    def get(self, part: str, types: Sequence[torch.dtype], *shape: int | None) -> Tensor:
        """None stands for any size."""
        if (x := self.tensors.get(part)) is None:
            raise FuselineError(f"the checkpoint lacks '{self.name}.{part}'.")
        fits = x.ndim == len(shape) and all(
            a in (None, b) for a, b in zip(shape, x.shape, strict=True)
        )
        if x.dtype not in types or not fits:
            sizes = ", ".join("any" if x is None else str(x) for x in shape)
            wanted = f"{' or '.join(map(str, types))} [{sizes}]"
            message = f"expected {wanted}, got {x.dtype} {list(x.shape)}".replace("torch.", "")
            raise FuselineError(f"'{self.name}.{part}': {message}.")
        return x

    def per_row(
        self, part: str, types: Sequence[torch.dtype], shape: Sequence[int], block: Sequence[int]
    ) -> Tensor:
        """`[N, groups]`, from a number for each block of a matrix of that shape."""
        grid = [-(-size // step) for size, step in zip(shape, block, strict=True)]
        x = self.tensors.get(part)
        is_flat = x is not None and x.ndim < 2 and grid[1] == 1 and x.numel() == grid[0]
        found = self.get(part, types, *(x.shape if x is not None and is_flat else grid))
        return found.reshape(grid)[torch.arange(shape[0]) // block[0]]


@dataclass(frozen=True)
class Scheme:
    parts: tuple[str, ...]  # of a layer, which `read` accounts for
    read: Callable[[Layer], Matrix]


def group_size(size: int, columns: int) -> int:
    if size == -1 or size >= columns:
        return columns
    if size <= 0 or size % 16:
        raise FuselineError(f"groups of {size} are not supported, only multiples of 16.")
    return size
