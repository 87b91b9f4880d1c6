"""Rounding with error feedback (GPTQ): later columns make up for what earlier ones lost.

Frantar et al., "GPTQ", 2022. Columns go in order of their activations' size, on scales that are
fixed beforehand. Everything has a first axis of matrices, for the experts of a layer.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fuseline.compiler.ops.weight_formats import BlockFormat

_BLOCK = 128  # columns whose errors reach the later ones in one product
_PIECE = 1 << 27  # weights at a time
_HELD_OUT = 8  # One row of so many judges the result, and has no part in it.
_MOST_HELD = 512
_DAMPING = 0.01  # of the mean variance
_PRIOR = 0.125  # Columns count as unrelated in so many imaginary rows for each.


def extremes(groups: Tensor) -> Tensor:
    """Where the weights are that decide a group's scales."""
    ends = torch.cat([groups.argmin(-1, keepdim=True), groups.argmax(-1, keepdim=True)], -1)
    return torch.zeros_like(groups, dtype=torch.bool).scatter_(-1, ends, True)


@dataclass
class Activations:
    """What the matrices have been multiplied by."""

    moments: Tensor  # [matrix, K, K]
    rows: Tensor  # how many went into them
    held: Tensor  # [matrix, row, K], with zeros where one has fewer

    @staticmethod
    def of(batches: list[Tensor]) -> "Activations":
        """From each matrix's rows. The last are held out, as they are the least like the rest."""
        finite = [x[x.isfinite().all(1)].float() for x in batches]
        ends = [len(x) - min(-(-len(x) // _HELD_OUT), _MOST_HELD) for x in finite]
        used, held = zip(*((x[:n], x[n:]) for x, n in zip(finite, ends, strict=True)), strict=True)
        moments = torch.stack([x.mT @ x for x in used])
        padded = torch.nn.utils.rnn.pad_sequence([*held], batch_first=True)
        return Activations(moments, moments.new_tensor(ends), padded)

    def joined(self, other: "Activations") -> "Activations":
        held = torch.cat([self.held, other.held], 1)
        held = held[:, :: max(held.shape[1] // _MOST_HELD, 1)]
        return Activations(self.moments + other.moments, self.rows + other.rows, held)

    @cached_property
    def order(self) -> Tensor:
        return self.moments.diagonal(0, 1, 2).argsort(descending=True, stable=True)

    @cached_property
    def spread(self) -> Tensor:
        """`[matrix, i, j]`: how much of an error in the column at place `i` comes off that at `j`.

        With few rows, or none, it comes to plain rounding.
        """
        depth, backward = self.moments.shape[1], self.order.flip(1)
        moments = torch.stack([x[n][:, n] for x, n in zip(self.moments, backward, strict=True)])
        variances = moments.diagonal(0, 1, 2)
        prior = _PRIOR * depth / self.rows.clamp(min=1)[:, None]
        variances += prior * variances + (_DAMPING + prior) * variances.mean(1, keepdim=True)
        factor, failed = torch.linalg.cholesky_ex(moments)
        unit = torch.eye(depth, device=moments.device)
        factor = factor.flip(1, 2).where((failed == 0)[:, None, None], unit)
        inverse = torch.linalg.solve_triangular(factor, unit.expand_as(factor), upper=True)
        spread: Tensor = (inverse / inverse.diagonal(0, 1, 2)[..., None]).nan_to_num(0, 0, 0)
        return spread


def _fed_back(weight: Tensor, seen: Activations, format: BlockFormat) -> Tensor:
    """The codes of `weight[matrix, N, K]`, in groups."""
    groups, scales = format.grouped(weight)
    plain, depth = format.nearest(groups, scales), weight.shape[2]
    each, order = torch.arange(len(weight), device=weight.device)[:, None], seen.order

    def by_place(x: Tensor) -> Tensor:
        """`[place, matrix, N, 1]`"""
        return x.flatten(2).mT[each, order].transpose(0, 1)[..., None].contiguous()

    left, codes, is_fixed = by_place(groups), by_place(plain), by_place(extremes(groups))
    spread = seen.spread.permute(1, 2, 0)[..., None, None]
    for start in range(0, depth, _BLOCK):
        end = min(start + _BLOCK, depth)
        own = scales.transpose(1, 2)[each, order[:, start:end] // format.group].transpose(0, 1)
        for n, scale in enumerate(own, start):
            torch.where(is_fixed[n], codes[n], format.nearest(left[n], scale), out=codes[n])
            left[n] -= format.number(codes[n], scale)
            left[n + 1 : end].addcmul_(spread[n, n + 1 : end], left[n], value=-1)
        errors, later = (x[..., 0].transpose(0, 1) for x in (left[start:end], left[end:]))
        later.baddbmm_(seen.spread[:, start:end, end:].mT, errors, alpha=-1)

    fed = plain.flatten(2).mT.clone()
    fed[each, order] = codes[..., 0].transpose(0, 1)
    both = fed.mT.reshape(plain.shape), plain
    ours, theirs = (
        ((format.number(x, scales) - groups).flatten(2)[..., :depth] @ seen.held.mT).norm(
            dim=(1, 2)
        )
        for x in both
    )
    return torch.where((ours < theirs)[:, None, None, None], *both)


def calibrated_codes(weight: Tensor, seen: Activations, format: BlockFormat) -> Tensor:
    """Packed. A matrix gets plain rounding's unless the others are better on the held rows."""
    pieces = weight.split(max(_PIECE // (len(weight) * weight.shape[2]), 1), 1)
    device = seen.moments.device
    return torch.cat([format.packed(_fed_back(x.to(device), seen, format)) for x in pieces], 1)


def nudged(weight: Tensor, codes: Tensor, format: BlockFormat) -> Tensor:
    """The weight that plain rounding takes to these codes. The extremes stay, and so the scales."""

    def piece(rows: Tensor, own: Tensor) -> Tensor:
        groups, scales = format.grouped(rows)
        moved = format.number(format.unpacked(own.to(rows.device)), scales)
        moved = moved.clamp(groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True))
        whole = groups.where(extremes(groups), moved).flatten(2)
        return whole[..., : rows.shape[2]].to(rows.dtype)

    step = max(_PIECE // 8 // (len(weight) * weight.shape[2]), 1)
    return torch.cat([*map(piece, weight.split(step, 1), codes.split(step, 1))], 1)
