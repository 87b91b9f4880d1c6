"""Operators whose decomposition in PyTorch leaves out a check that eager makes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LEAST_OVERLAP = 1e-11


def _istft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Any:
    """It divides each sample by the sum of the squared windows that cover it."""
    hop, frames = hop_length or n_fft // 4, x.shape[-1]
    own = torch.ones(win_length or n_fft, device=x.device) if window is None else window
    left = (n_fft - own.shape[0]) // 2
    squares = F.pad(own * own, (left, n_fft - own.shape[0] - left)).expand(frames, n_fft)
    total, start = n_fft + hop * (frames - 1), n_fft // 2 if center else 0
    sums = torch.ops.aten.unfold_backward(squares, [total], 0, n_fft, hop)
    sums = sums[start : total - start if length is None else start + length]
    torch._assert_async(
        ~(sums.abs() < _LEAST_OVERLAP).any(), "istft's windows to overlap at every sample"
    )
    options = center, normalized, onesided, length, return_complex
    return torch.ops.aten.istft(x, n_fft, hop_length, win_length, window, *options)


CHECKED: dict[Any, Callable[..., Any]] = {torch.ops.aten.istft.default: _istft}
