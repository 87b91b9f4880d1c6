"""Complex tensors, which a program takes and gives with their two parts on a last axis."""

import sys
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.runtime.dlpack import imported


def _as_pairs(x: Any, name: str) -> Any:
    x, torch = imported(x, name), sys.modules.get("torch")
    if isinstance(x, np.ndarray) and np.iscomplexobj(x):
        return x[..., None].view(x.real.dtype)
    if torch and isinstance(x, torch.Tensor) and x.is_complex():
        return torch.view_as_real(x.resolve_conj())
    found = getattr(x, "dtype", type(x).__name__)
    raise FuselineError(f"input '{name}': expected complex numbers, got {found}.")


def with_pairs(
    inputs: Sequence[Any], positions: Collection[int], ports: Sequence[Json]
) -> tuple[Any, ...]:
    each = enumerate(zip(inputs, ports, strict=True))
    return tuple(_as_pairs(x, port["name"]) if n in positions else x for n, (x, port) in each)


def as_complex(pairs: Any) -> Any:
    if isinstance(pairs, np.ndarray):
        return pairs.view(f"c{2 * pairs.itemsize}")[..., 0]
    return sys.modules["torch"].view_as_complex(pairs)
