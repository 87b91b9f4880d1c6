"""Which axes of a call's tensors may be a batch or a length. Export fixes those that are not."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from torch import Tensor
from torch.export import Dim, ShapesCollection

from fuseline.errors import FuselineError


@dataclass(frozen=True)
class Bounds:
    max_batch: int
    max_length: int

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if type(value) is not int or value < 1:
                raise FuselineError(f"{name} must be a positive int, not {value!r}.")


class DynamicAxis(NamedTuple):
    tensor: int
    axis: int
    size: int
    option: str  # the field of `Bounds` that limits it
    bound: int
    is_certain: bool  # if not, it may be features or channels, which have no bound


def _is_tokens(x: Tensor) -> bool:
    return x.ndim == 2 and not (x.is_floating_point() or x.is_complex())


def dynamic_axes(tensors: Sequence[Tensor], bounds: Bounds) -> Iterator[DynamicAxis]:
    """A size of 1 that may be for broadcasting, or a single channel, stays as it is."""
    first = next((x for x in tensors if x.ndim > 1), next((x for x in tensors if x.ndim), None))
    if first is None:
        return
    batch = first.shape[0]
    lengths = {x.shape[1] for x in tensors if _is_tokens(x)}
    lengths |= set(first.shape[1:2]) if first.ndim == 3 else set()
    for n, x in enumerate(tensors):
        for axis, size in enumerate(x.shape):
            if axis == 0 and (size == batch or size not in lengths):
                option, is_certain = "max_batch", x is first and x.ndim > 1
                varies = size > 1 or size == batch == 1
            else:
                option, is_certain = "max_length", axis == 1 and _is_tokens(x)
                varies = size > 1 and (x.ndim <= 3 or (axis > 1 and size in lengths))
                varies |= size == 1 and is_certain
            if varies:
                yield DynamicAxis(n, axis, size, option, getattr(bounds, option), is_certain)


def dynamic_shapes(tensors: Sequence[Tensor], axes: Sequence[DynamicAxis]) -> ShapesCollection:
    shapes = ShapesCollection()
    for n, x in enumerate(tensors):
        most = {each.axis: max(each.bound, each.size) for each in axes if each.tensor == n}
        shapes[x] = {axis: Dim.AUTO(max=size) for axis, size in most.items() if size > 1}
    return shapes
