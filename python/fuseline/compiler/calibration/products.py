"""A model's products with its own matrices, seen as PyTorch runs them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from fuseline.compiler.frontend.parameters import Binding, Parameters

# By an operator's name: where its activations are, and whether the next argument is `[K, N]`.
_OPERANDS = {
    "linear": (0, False),
    "gathered_linear": (0, False),
    "matmul": (0, True),
    "mm": (0, True),
    "addmm": (1, True),
}


class Product(NamedTuple):
    place: Binding  # of `weight`, in a source
    weight: Tensor  # [matrix, N, K]
    x: Tensor
    chosen: Tensor | None  # the matrix of each row, if there are several

    def rows(self, device: torch.device) -> list[Tensor]:
        """Those of each matrix."""
        x = self.x.to(device)
        if self.chosen is None:
            return [x.reshape(-1, x.shape[-1])]
        return [x[self.chosen.to(device) == n] for n in range(len(self.weight))]


def _check_rows(*operands: Tensor) -> None:
    """An example may be a placeholder, and a bad index would leave a GPU unusable."""
    ids, table = sorted(operands, key=torch.is_floating_point)
    if ids.numel() and not 0 <= ids.min() <= ids.max() < len(table):
        raise IndexError("an input is not a row of its embedding.")


class Replacing(TorchFunctionMode):
    """Each product runs on `device`, with the weight that `replace` gives it, if it gives one.

    An embedding that is tied to a product reads what `tables` has for it. `rows` may change the
    activations of a product that is no expert's.
    """

    def __init__(
        self,
        parameters: Parameters,
        device: torch.device,
        replace: Callable[[Product], Tensor | None],
        tables: Mapping[Binding, Callable[[], Tensor]],
        rows: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self._parameters, self._device, self._replace = parameters, device, replace
        self._casts: Any = WeakTensorKeyDictionary()
        self._tables, self._rows = tables, rows

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if name in _OPERANDS and (product := self._product(name, args)):
            weight = self._replace(product)
            if weight is not None:
                return self._multiplied(func, name, [*args], kwargs, weight)
        if name == "embedding" and len(args) > 1:
            _check_rows(*args[:2])
            args = [self._table(x) for x in args]
        result = func(*args, **kwargs)
        if name in ("to", "_to_copy") and self._parameters.place_of(args[0]):
            self._casts[result] = args[0]
        return result

    def _table(self, x: Any) -> Any:
        is_table = isinstance(x, Tensor) and x.ndim == 2 and x.is_floating_point()
        found = self._tables.get(self._parameters.place_of(x[None])) if is_table else None  # type: ignore[arg-type]
        return found()[0].to(x) if found else x

    def _product(self, name: str, args: Sequence[Any]) -> Product | None:
        first, is_transposed = _OPERANDS[name]
        x, weight, chosen, *_ = *args[first:], None, None, None
        is_gathered = name == "gathered_linear"
        if not isinstance(weight, Tensor) or weight.ndim != 2 + is_gathered or 0 in weight.shape:
            return None
        if name in ("matmul", "mm") and len(weight) == 1 and x.ndim > 1:
            return None  # An outer product is a loop.
        both = (y.mT if is_transposed else y for y in (self._casts.get(weight, weight), weight))
        own, weight = (y if is_gathered else y[None] for y in both)
        place = self._parameters.place_of(own)
        if place is None or not weight.is_floating_point() or weight.itemsize > 4:
            return None
        return Product(place, weight, x, chosen if is_gathered else None)

    def _multiplied(self, func: Any, name: str, args: list[Any], kwargs: Any, new: Tensor) -> Any:
        first, is_transposed = _OPERANDS[name]
        old, home = args[first + 1], args[first].device
        new = new if old.ndim == 3 else new[0]
        if self._rows and old.ndim == 2:
            args[first] = self._rows(args[first])
        args[first + 1] = (new.mT if is_transposed else new).to(old.dtype)
        args, kwargs = torch.utils._pytree.tree_map_only(
            Tensor, lambda x: x.to(self._device), (args, kwargs)
        )
        return func(*args, **kwargs).to(home)
