"""A step in plain PyTorch, for trying how a model is read."""

import math

import torch
from torch import Tensor

from fuseline.llm.pictures import Pictures
from fuseline.llm.step import Reading, Scoring, Step

LATER = 2  # tokens that a trial adds to the text, on which the others must not depend


class ReferenceStep(Step):
    """One text with its last token first. That shows any use of a token's place in the step."""

    def __init__(self, reading: Reading, ids: Tensor, pictures: Pictures | None = None) -> None:
        """Negative ids are those of the example among `pictures`."""
        positions = torch.arange(ids.shape[1], device=ids.device)[None]
        super().__init__(reading, ids.flip(1), positions.flip(1))
        self._pictures = pictures

    def _mixed(
        self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, visible: Tensor | None
    ) -> Tensor:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q @ k.mT * scoring.scale
        if scoring.cap is not None:
            scores = (scores / scoring.cap).tanh() * scoring.cap
        scores = (scores if scoring.bias is None else scores + scoring.bias).float()
        scores = scores if visible is None else scores.masked_fill(~visible, -math.inf)
        if scoring.sinks is not None:
            sinks = scoring.sinks.float()[:, None, None].expand(*scores.shape[:3], 1)
            scores = torch.cat([scores, sinks], 3)
        weights = scores.softmax(-1)[..., : k.shape[2]]
        return (weights.to(v.dtype) @ v).transpose(1, 2).contiguous()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        query, key = self.positions.T, self.positions
        visible = key <= query
        if self.reading.blocks:
            visible |= (self.ids < 0) & (self.ids.T < 0)
        if scoring.window:
            visible &= key > query - scoring.window
        if scoring.chunk:
            visible &= key // scoring.chunk >= query // scoring.chunk
        return self._mixed(q, k, v, scoring, visible)

    def recall(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        return self._mixed(q, k, v, scoring, None)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        taps = weight.shape[1]
        windows = torch.nn.functional.pad(x, (0, 0, 0, taps - 1)).unfold(1, taps, 1)
        return (windows.float() * weight.flip(1)).sum(-1).to(x.dtype)

    def recur(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        decay: Tensor,
        beta: Tensor | None,
        *,
        unit: bool = False,
    ) -> Tensor:
        q, k = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() if unit else x for x in (q, k))
        state, mixed = v.new_zeros((*v.shape[2:], k.shape[3])), torch.empty_like(v)
        for t in reversed(range(q.shape[1])):
            state, new = state * decay[0, t, :, None, None].exp(), v[0, t, ..., None]
            if beta is not None:
                new = (new - state @ k[0, t, ..., None]) * beta[0, t, :, None, None]
            state = state + new * k[0, t, :, None]
            mixed[0, t] = (state @ q[0, t, ..., None])[..., 0]
        return mixed

    def embedded(self, own: Tensor, part: int) -> Tensor:
        if self._pictures is None:
            return own
        given = self._pictures.features[(-1 - self.ids).clamp(min=0), part].to(own.dtype)
        return given.where(self.ids[..., None] < 0, own)

    def offsets(self) -> Tensor:
        assert self._pictures is not None
        return self._pictures.offsets(self.ids[0].flip(0) < 0).flip(1)[:, None]

    def is_long(self, switch: int) -> Tensor:
        return torch.full_like(self.ids, self.ids.shape[1] - LATER > switch, dtype=torch.bool)
