"""A short trial of a language model against transformers' own logits.

It has two parts. In PyTorch, the model is run as a program would run it, which shows a misreading
of its positions or its attention, with no device and however it is to be quantised. On a device,
the program itself is run.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fuseline.errors import FuselineError
from fuseline.llm.export import attending_with, registered
from fuseline.runtime.language_model import LanguageModel

_TOKENS = 8
_DECODE_STEPS = 3
# Relative errors of a product: what the order of a float32 sum can do, and what quantisation does.
_LEAST_NOISE = 1e-5
_QUANTIZATION_NOISE = {None: 0, "int8": 0.007, "int4": 0.09}
# How many times the effect of that noise is allowed. In PyTorch, both runs round nearly alike.
_READING_MARGIN, _PROGRAM_MARGIN = 2, 4
_MASKED = 1e4  # A logit this large is a mask, or has overflowed.


def _attention_across_rows(
    _module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Cached attention for one token a row, where the rows up to each are its cache."""
    q, k, v = (x[:, :, 0].transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    scores = q @ k.mT * (q.shape[2] ** -0.5 if scaling is None else scaling)
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    visible = torch.ones_like(scores, dtype=torch.bool).tril()
    if sliding_window is not None:
        visible = visible.triu(1 - sliding_window)
    weights = scores.float().masked_fill(~visible, -math.inf).softmax(-1)
    return (weights.to(v.dtype) @ v).transpose(0, 1)[:, None].contiguous(), None


def _rounding_noise(dtype: torch.dtype, device: torch.device) -> float:
    """The relative error of PyTorch's products, which also depends on settings such as TF32."""
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0), device="cpu").double()
    rounded = x.to(dtype).to(device)
    return float(((rounded @ rounded).cpu() - x @ x).norm() / (x @ x).norm())


@contextmanager
def _disturbed(model: nn.Module, noise: float) -> Iterator[None]:
    """Adds a relative error to the result of each module that has a matrix of weights."""
    generator = torch.Generator().manual_seed(0)

    def disturb(_module: nn.Module, _args: Any, result: Any) -> Any:
        if not isinstance(result, Tensor) or not result.is_floating_point():
            return result
        size = result.float().square().mean(-1, keepdim=True).sqrt()
        error = torch.randn(result.shape, generator=generator, device="cpu").to(size.device)
        return (result + noise * size * error).to(result.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            if any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_hook(disturb))
        yield


class Trial:
    """Each run in PyTorch is one pass over the weights, where they are. There are two to four."""

    def __init__(
        self,
        model: Any,
        max_length: int,
        vocabulary: int,
        dtype: torch.dtype | None,
        quantize: str | None,
    ) -> None:
        self._model, self._device = model, next(model.parameters()).device
        # Special tokens tend to be at the ends of a vocabulary.
        span = vocabulary // 8, vocabulary // 2 + 1
        generator, shape = torch.Generator().manual_seed(0), (1, min(_TOKENS, max_length))
        self._ids = torch.randint(*span, shape, generator=generator, device="cpu")
        self._expected = self._run_whole()

        self._own_noise = max(_LEAST_NOISE, _rounding_noise(model.dtype, self._device))
        rounding = torch.finfo(dtype).eps / 2 if dtype else 0
        self._program_noise = max(self._own_noise, rounding) + _QUANTIZATION_NOISE[quantize]

    def check_reading(self) -> None:
        """Each token runs alone, as in decoding, and meets the others only in attention."""
        positions = torch.arange(self._ids.shape[1], device=self._device)[None]
        decoding = registered("fuseline_trial", _attention_across_rows)
        logits = self._run(self._ids.T, decoding, position_ids=positions.T)
        if not (error := self._excess(logits, self._own_noise, _READING_MARGIN)):
            return
        if self._excess(self._run_whole(position_ids=positions), self._own_noise, _READING_MARGIN):
            cause = "it numbers its positions in a way of its own, not from 0"
        else:
            cause = (
                "a token depends on its place in more ways than by position_ids and causal "
                "attention, so a cache of keys and values does not hold all that it needs"
            )
        raise FuselineError(f"{cause}. Token by token, {error}.")

    def check_program(self, lm: LanguageModel) -> None:
        """A prefill and a few decode steps, which leave the cache empty."""
        length = self._ids.shape[1]
        ends = range(max(length - _DECODE_STEPS, 1), length + 1)
        logits = torch.cat([lm._logits(self._ids[:, :end]) for end in ends])
        lm.reset()
        if error := self._excess(logits, self._program_noise, _PROGRAM_MARGIN):
            raise FuselineError(
                f"compiled for {lm.report.device}, {error}.\nIts values may overflow or be lost in "
                "rounding: try a wider dtype, and no quantize."
            )

    def _run_whole(self, **inputs: Tensor) -> Tensor:
        """Only eager attention applies a soft cap. In some models it needs a mask to be causal."""
        mask = torch.ones_like(self._ids, device=self._device)
        return self._run(self._ids, "eager", attention_mask=mask, **inputs)

    def _run(self, ids: Tensor, attention: str, **inputs: Tensor) -> Tensor:
        """Logits [token, vocabulary]."""
        try:
            with torch.no_grad(), attending_with(self._model, attention):
                result = self._model(input_ids=ids.to(self._device), use_cache=False, **inputs)
        except Exception as error:
            raise FuselineError(
                f"it fails on {ids.numel()} tokens in PyTorch, so a program cannot be checked "
                f"against it. {type(error).__name__}: {error}"
            ) from error
        logits: Tensor = result.logits.flatten(0, 1).float().cpu()
        return logits

    def _errors(self, logits: Tensor) -> Tensor:
        """For each of the last tokens, the RMS error as a share of the spread of its logits."""
        expected = self._expected[-len(logits) :]
        usable = expected.abs() < _MASKED

        def spread(x: Tensor) -> Tensor:
            mean = x.where(usable, 0).sum(1, keepdim=True) / usable.sum(1, keepdim=True)
            norm: Tensor = (x - mean).where(usable, 0).norm(dim=1)
            return norm

        return spread(logits - expected) / spread(expected).clamp(min=_LEAST_NOISE)

    def _excess(self, logits: Tensor, noise: float, margin: float) -> str | None:
        """How far the logits are off, if that is more than such noise in each layer explains."""
        error, allowed = float(self._errors(logits).mean()), margin * noise
        if error <= allowed:
            return None
        if not math.isfinite(error):
            return "its logits are not finite, where transformers' are"
        with _disturbed(self._model, noise):
            effect = self._errors(self._run_whole()).nan_to_num(math.inf).max()
        allowed = max(allowed, margin * float(effect))
        if error <= allowed:
            return None
        return f"its logits are {error:.2%} off transformers', and rounding explains {allowed:.2%}"
