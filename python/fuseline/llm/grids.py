"""Tracing a model that takes the size of a picture as a tensor, and reads numbers out of that.

Each tensor that comes from the grid alone is also computed for a few sizes. A number that is read
from one is then known as a function of the picture's sides, and stays a symbolic size.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from fuseline.errors import FuselineError

_SAMPLES = (2, 3), (5, 2), (3, 7), (11, 13), (17, 4), (1, 1)  # rows and columns, in tokens


def _varies(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)


class SymbolicGrid(TorchFunctionMode):
    def __init__(self, rows: Any, columns: Any, merge: int, device: torch.device) -> None:
        """`grid` is one frame of so many tokens, each of `merge` by `merge` patches."""
        super().__init__()
        self._sides, self._samples = (rows, columns), WeakIdKeyDictionary()
        sizes = (torch.full((1,), x, device=device) for x in (1, rows * merge, columns * merge))
        self.grid = torch.stack([*sizes], 1)
        with _disable_current_modes():
            grids = ([[1, a * merge, b * merge]] for a, b in _SAMPLES)
            self._samples[self.grid] = [torch.tensor(x, device="cpu") for x in grids]

    def _number(self, values: tuple[int, ...]) -> Any:
        """In terms of 1, the rows, the columns and their product."""
        basis = np.array([[1, a, b, a * b] for a, b in _SAMPLES])
        factors = np.linalg.lstsq(basis, np.array(values), rcond=None)[0].round().astype(int)
        if (basis @ factors != values).any():
            raise FuselineError("it reads a number from a picture's size that we cannot follow.")
        terms = zip(
            factors.tolist(), (1, *self._sides, self._sides[0] * self._sides[1]), strict=True
        )
        return sum(factor * x for factor, x in terms if factor)

    def _item(self, x: Tensor) -> Any:
        with _disable_current_modes():
            values = tuple(y.item() for y in self._samples[x])
        return self._number(values)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "unbind" and args[1:] in ((), (0,)) and not kwargs and _varies(args[0].shape[0]):
            raise FuselineError(
                "it loops in Python over parts of a picture, such as windows of attention, whose "
                "number changes with the picture's size."
            )
        leaves = tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        is_sampled = all(x in self._samples for x in tensors)
        is_sampled &= bool(tensors) or func is torch.tensor
        if not is_sampled or any(isinstance(x, torch.SymInt) for x in leaves):
            return func(*args, **kwargs)
        if func is Tensor.item:  # which `tolist` calls too
            return self._item(args[0])
        if name == "arange":
            return func(*tree_map_only(Tensor, self._item, args), **kwargs)
        if name == "repeat_interleave" and len(tensors) == 2 and tensors[0].shape == (1,):
            count = self._item(tensors[1])
            if isinstance(count, torch.SymInt):
                return tensors[0].expand(count)
            func, args, kwargs = Tensor.repeat, (tensors[0], count), {}
        return self._sampled(func, args, kwargs)

    def _sampled(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        def at_sample(n: int) -> Any:
            given, named = tree_map_only(Tensor, lambda x: self._samples[x][n], (args, kwargs))
            return func(*given, **named | ({"device": "cpu"} if "device" in named else {}))

        result = func(*args, **kwargs)
        if (parts := tree_leaves(result)) and all(isinstance(x, Tensor) for x in parts):
            with _disable_current_modes():
                samples = [tree_leaves(at_sample(n)) for n in range(len(_SAMPLES))]
            self._samples.update(zip(parts, zip(*samples, strict=True), strict=True))
        return result
