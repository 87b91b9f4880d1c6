"""Rounding with error feedback (GPTQ): later columns make up for what earlier ones lost.

Columns go in order of their activations' size, on scales that are searched beforehand. Everything
has a first axis of matrices, for the experts of a layer.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fuseline.compiler.ops.quantizer import Quantizer
from fuseline.compiler.ops.weight_formats import BlockFormat

Fitted = tuple[Tensor, Tensor]  # the parts of a format, on the host

_BLOCK = 128  # columns whose errors reach the later ones in one product
_PIECE = 1 << 27  # weights at a time
_HELD_OUT = 8  # One row of so many judges the result, and has no part in it.
_MOST_HELD = 512
_DAMPING = 0.01  # of the mean variance
_PRIOR = 0.125  # Columns count as unrelated in so many imaginary rows for each.


def _distinct(rows: Tensor) -> Tensor:
    """The first of each, told apart by a hash. A repeated row is no further evidence."""
    own = torch.Generator().manual_seed(0)
    factors = (
        torch.randint(1 << 62, rows.shape[1:], generator=own, device="cpu").to(rows.device) | 1
    )
    pieces = rows.contiguous().view(torch.int32).split(_BLOCK)
    hashes, order = torch.cat([(x * factors).sum(1) for x in pieces]).sort(stable=True)
    is_first = hashes.diff(prepend=hashes[:1] - 1) != 0
    return rows[order[is_first].sort().values]


@dataclass
class Activations:
    """What the matrices have been multiplied by."""

    moments: Tensor  # [matrix, K, K]
    rows: Tensor  # how many went into them
    held: Tensor  # [matrix, row, K], with zeros where one has fewer

    @staticmethod
    def of(batches: list[Tensor]) -> "Activations":
        """From each matrix's rows. The last are held out, as they are the least like the rest.

        Rows count alike, whatever their length: an attention sink's would drown all others.
        """
        units = (x.float() / x.float().norm(dim=1, keepdim=True) for x in batches)
        finite = [_distinct(x[x.isfinite().all(1)]) for x in units]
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
    def variances(self) -> Tensor:
        """With few rows they come to be equal, and to outweigh what columns have in common."""
        found = self.moments.diagonal(0, 1, 2)
        prior = _PRIOR * found.shape[1] / self.rows.clamp(min=1)[:, None]
        return found + prior * found + (_DAMPING + prior) * found.mean(1, keepdim=True)

    @cached_property
    def spread(self) -> Tensor:
        """`[matrix, i, j]`: how much of an error in the `i`th column comes off the `j`th."""
        depth, backward = self.moments.shape[1], self.order.flip(1)
        moments = torch.stack([x[n][:, n] for x, n in zip(self.moments, backward, strict=True)])
        moments.diagonal(0, 1, 2).copy_(self.variances.gather(1, backward))
        factor, failed = torch.linalg.cholesky_ex(moments)
        unit = torch.eye(depth, device=moments.device)
        factor = factor.flip(1, 2).where((failed == 0)[:, None, None], unit)
        inverse = torch.linalg.solve_triangular(factor, unit.expand_as(factor), upper=True)
        spread: Tensor = (inverse / inverse.diagonal(0, 1, 2)[..., None]).nan_to_num(0, 0, 0)
        return spread


def _fed_back(weight: Tensor, seen: Activations, format: BlockFormat) -> Fitted:
    quantizer = Quantizer(format)
    groups, reaching = quantizer.grouped(weight)
    plain, depth = quantizer.nearest(groups, reaching), weight.shape[2]
    worth = quantizer.in_groups(seen.variances)[:, None]
    scales = quantizer.best_scales(groups, weight.dtype, groups, worth)
    each, order = torch.arange(len(weight), device=weight.device)[:, None], seen.order

    def by_place(x: Tensor) -> Tensor:
        """`[place, matrix, N, 1]`"""
        return x.flatten(2).mT[each, order].transpose(0, 1)[..., None].contiguous()

    left = by_place(groups - format.weights(torch.zeros_like(plain), scales))
    codes, spread = torch.empty_like(left), seen.spread.permute(1, 2, 0)[..., None, None]
    for start in range(0, depth, _BLOCK):
        end = min(start + _BLOCK, depth)
        steps = scales[..., :1].transpose(1, 2)[each, order[:, start:end] // format.group]
        columns = zip(left[start:end], codes[start:end], steps.transpose(0, 1), strict=True)
        for n, (x, code, step) in enumerate(columns, start):
            format.codes.round(torch.div(x, step, out=code))
            x.addcmul_(code, step, value=-1)
            left[n + 1 : end].addcmul_(spread[n, n + 1 : end], x, value=-1)
        errors, later = (x[..., 0].transpose(0, 1) for x in (left[start:end], left[end:]))
        later.baddbmm_(seen.spread[:, start:end, end:].mT, errors, alpha=-1)

    fed = plain.flatten(2).mT.clone()
    fed[each, order] = codes[..., 0].transpose(0, 1)
    both = (fed.mT.reshape(plain.shape), scales), (plain, reaching)
    losses = ((format.weights(*x) - groups).flatten(2)[..., :depth] for x in both)
    ours, theirs = ((x @ seen.held.mT).norm(dim=(1, 2))[:, None, None, None] for x in losses)
    codes, scales = (torch.where(ours < theirs, *x) for x in zip(*both, strict=True))
    codes, scales = quantizer.parts(codes, scales, weight)
    return codes.cpu(), scales.cpu()


def fit(weight: Tensor, seen: Activations, format: BlockFormat) -> Fitted:
    """Each of `weight[matrix, N, K]` is rounded plainly unless that is worse on the held rows."""
    pieces = weight.split(max(_PIECE // (len(weight) * weight.shape[2]), 1), 1)
    found = (_fed_back(x.to(seen.moments.device), seen, format) for x in pieces)
    codes, scales = (torch.cat(x, 1) for x in zip(*found, strict=True))
    return codes, scales


def dequantised(fitted: Fitted, format: BlockFormat, like: Tensor) -> Tensor:
    result, step = torch.empty_like(like), max(_PIECE // 8 // (len(like) * like.shape[2]), 1)
    for rows, codes, scales in zip(*(x.split(step, 1) for x in (result, *fitted)), strict=True):
        rows.copy_(format.dequantize(codes.to(like.device), scales.to(like.device), like.shape[2]))
    return result
