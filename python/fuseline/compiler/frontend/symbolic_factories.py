"""Functions of PyTorch's that would fix a dynamic size, written with operators that do not."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _types(dtype: torch.dtype | None) -> tuple[torch.dtype, torch.dtype]:
    """That of the result, and the one to compute in."""
    dtype = dtype or torch.get_default_dtype()
    return dtype, torch.promote_types(dtype, torch.float32)


def linspace(start: Any, end: Any, steps: Any, dtype: Any = None, **options: Any) -> Tensor:
    """As in eager, each half counts from its own end, so that both ends are exact."""
    dtype, real = _types(dtype)
    index = torch.arange(steps, **options)
    first, last = (torch.zeros((), dtype=real, **options) + x for x in (start, end))
    step = (last - first) / torch.sym_max(steps - 1, 1)
    is_early = index < torch.sym_max(steps // 2, 1)
    return torch.where(is_early, first + step * index, last - step * (steps - 1 - index)).to(dtype)


def _window(
    shape: Callable[[Tensor], Tensor],
    length: Any,
    periodic: bool,
    dtype: Any = None,
    **options: Any,
) -> Tensor:
    """`shape` takes the way through the window, from 0 to 1. A window of one sample is 1."""
    dtype, real = _types(dtype)
    way = torch.arange(length, dtype=real, **options) / torch.sym_max(length - (not periodic), 1)
    is_single = torch.full((), length, **options) == 1
    return shape(way).masked_fill(is_single, 1).to(dtype)


def hamming_window(
    window_length: Any, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **more: Any
) -> Tensor:
    return _window(lambda x: alpha - beta * (x * math.tau).cos(), window_length, periodic, **more)


def hann_window(window_length: Any, periodic: bool = True, **options: Any) -> Tensor:
    return hamming_window(window_length, periodic, 0.5, 0.5, **options)


def blackman_window(window_length: Any, periodic: bool = True, **options: Any) -> Tensor:
    def shape(x: Tensor) -> Tensor:
        return 0.08 * (x * (2 * math.tau)).cos() - 0.5 * (x * math.tau).cos() + 0.42

    return _window(shape, window_length, periodic, **options)


def bartlett_window(window_length: Any, periodic: bool = True, **options: Any) -> Tensor:
    return _window(lambda x: 2 * x.minimum(1 - x), window_length, periodic, **options)


def diverted(
    ours: Callable[..., Tensor], plain: Callable[..., Tensor], position: int, name: str
) -> Callable[..., Tensor]:
    """Ours serves only if the argument in that position, or of that name, is a dynamic size."""

    def function(*args: Any, **kwargs: Any) -> Tensor:
        size = args[position] if len(args) > position else kwargs.get(name)
        dtype, given = kwargs.get("dtype"), (*args, *kwargs.values())
        if any(isinstance(x, complex) or (torch.is_tensor(x) and x.is_complex()) for x in given):
            return plain(*args, **kwargs)
        is_plain = kwargs.get("out") is None and (dtype is None or dtype.is_floating_point)
        return (ours if isinstance(size, torch.SymInt) and is_plain else plain)(*args, **kwargs)

    return function


def one_hot(input: Tensor, num_classes: Any) -> Tensor:
    torch._assert_async(((input >= 0) & (input < num_classes)).all(), "a class is out of range")
    return (input[..., None] == torch.arange(num_classes, device=input.device)).long()


# Each with the owner of the function of its name, and the position and the name of its size.
FACTORIES: dict[Callable[..., Tensor], tuple[Any, int, str]] = {
    linspace: (torch, 2, "steps"),
    one_hot: (torch.nn.functional, 1, "num_classes"),
    **dict.fromkeys(
        (hann_window, hamming_window, blackman_window, bartlett_window), (torch, 0, "window_length")
    ),
}
