"""The single operators that `nn.Transformer`'s layers call on their fast path, written out."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_BY_KEY = 1  # the mask_type of a mask that is [batch, keys]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    parts = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*x).unflatten(2, (heads, width // heads)).transpose(1, 2) for x in parts)
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:  # which hides whatever is not 0, even if it is a float
        hidden = mask[:, None, None] if mask_type == _BY_KEY and mask.ndim == 2 else mask
        scores = scores.masked_fill(hidden != 0, -torch.inf)
    weights = scores.softmax(-1)
    y = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return y, y.new_empty(0)
    return y, weights.mean(1) if average_weights else weights


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm1_weight: Tensor,
    norm1_bias: Tensor,
    norm2_weight: Tensor,
    norm2_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, out_weight, out_bias
        return _attention(x, x, x, width, heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, up_weight, up_bias)
        # On CUDA, eager has cuBLASLt's GELU as the product's epilogue.
        gelu = "tanh" if x.is_cuda else "none"
        hidden = F.gelu(hidden, approximate=gelu) if use_gelu else hidden.relu()
        return F.linear(hidden, down_weight, down_bias)

    blocks = (attend, norm1_weight, norm1_bias), (feed_forward, norm2_weight, norm2_bias)
    for block, weight, bias in blocks:
        if norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, eps)
    return x


DECOMPOSITIONS: dict[Any, Any] = {
    torch.ops.aten._native_multi_head_attention.default: _attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
