"""Attention."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, attach, detach, loop
from fuseline.compiler.ir.deferred import number
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Template, Value
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ir.weight import assume
from fuseline.compiler.ops.constants import filled, is_known, weight_of
from fuseline.compiler.ops.matmul import matmul
from fuseline.compiler.ops.norms import dropout
from fuseline.compiler.ops.pointwise import convert
from fuseline.compiler.ops.reductions import softmax, widened
from fuseline.compiler.ops.registry import Result, UnsupportedError, lowers
from fuseline.compiler.ops.views import expand, narrow, permute, reshape, transpose

LARGEST_HEAD = 256  # that the kernels of every target take
NO_WINDOW = sc.const(0, DType.INT32)


def score_axes(q: Value, k: Value) -> Shape:
    """Batch, head, query and key."""
    return ix.axes((*q.shape[:3], k.shape[2]))


def _in_slots(x: Value, slot: Scalar, batches: Index) -> Value:
    index = sc.clamped(slot, x.shape[0])
    return loop((batches, *x.shape[1:]), x.dtype, lambda _, *rest: at(x, index, *rest))


def _with_sinks(scores: Value, sink: Scalar) -> Value:
    *rows, keys = scores.shape
    return loop(
        (*rows, keys + 1),
        scores.dtype,
        lambda *i: sc.where(sc.below(i[3], keys), at(scores, *i), sink),
    )


@dataclass(frozen=True)
class Attention(Template):
    """q, k and v of `[batch, head, position, size]` give `[batch, query, head, size]`.

    Further inputs serve the expressions, which are over `score_axes`.
    """

    score: Scalar  # scales and masks the hook "dot"
    visible: Scalar  # how many keys a query sees, from the first
    group: int  # heads in a row that share their keys and values
    safe: bool  # whether a query that sees nothing gives zeros, and not NaN
    # Where the keys of a query start. It does not decrease, and `score` hides those before it too.
    first: Scalar = NO_WINDOW
    shrink: int = 1  # a power of two that divides the queries, so that their products stay finite
    joined: tuple[str, ...] = ()
    band: tuple[int, int] | None = None  # how far back and ahead `score` lets a query see
    slot: Scalar | None = None  # where a batch's keys and values are, among more or fewer
    sink: Scalar | None = None  # with a cache: a head's score for a further key, of no value

    @property
    def operand_names(self) -> tuple[str, ...]:
        return "q", "k", "v"

    @property
    def hooks(self) -> tuple[Scalar, ...]:
        optional = (x for x in (self.slot, self.sink) if x is not None)
        return self.score, self.visible, self.first, *optional

    @property
    def cached(self) -> bool:
        """Whether the keys are a cache, to which the queries' own were just appended."""
        return self.slot is not None

    @property
    def causal(self) -> bool:
        """Whether keys are hidden that are real, unlike those past the end of a cache."""
        return not self.cached and not self.band and bool(self.visible.vars)

    def decompose(self, value: Value) -> Value:
        q, k, v = (convert(x, x.dtype.compute) for x in value.inputs[:3])
        shape = (*q.shape[:3], keys := k.shape[2])
        for slot in attach(self.hooks[3:4], value.inputs):
            k, v = (_in_slots(x, slot, q.shape[0]) for x in (k, v))
        q = widened(q, lambda x: x * (1 / self.shrink)) if self.shrink > 1 else q
        dots = matmul(Result(shape, q.dtype), q, transpose(k))

        def body(*i: Index) -> Scalar:
            score, visible = attach(self.hooks[:2], value.inputs)
            (score,) = sc.rewrite([score], change=lambda x: at(dots, *i) if x.op == "hook" else x)
            return sc.where(sc.of_index(i[3], visible.dtype) < visible, score, -math.inf)

        scores = loop(shape, q.dtype, body)
        for sink in attach(self.hooks[4:], value.inputs):
            scores = _with_sinks(scores, sink)
        weights = narrow(softmax(scores, -1, safe=self.safe), 3, 0, keys)
        mixed = matmul(Result((*q.shape[:3], v.shape[3]), q.dtype), weights, v)
        return convert(permute(mixed, 0, 2, 1, 3), value.dtype)


def attention(
    q: Value,
    k: Value,
    v: Value,
    score: Callable[..., Scalar],
    visible: Callable[..., Scalar],
    first: Callable[..., Scalar] = lambda *_: NO_WINDOW,
    *,
    slot: Callable[[Index], Scalar] | None = None,
    sinks: Value | None = None,
    safe: bool = True,
    band: tuple[int, int] | None = None,
) -> Value:
    """`score(dot, b, h, i, j)`, `visible(b, i)` and `first(b, i)` shape it. Keys may be shared.

    With `slot(b)`, the keys and values are a cache.
    """

    def per_head(x: Value) -> Value:
        group = q.shape[1] // x.shape[1]
        shape = ((x if slot else q).shape[0], q.shape[1], *x.shape[2:])
        return loop(shape, x.dtype, lambda b, h, j, d: at(x, b, h // group, j, d))

    b, h, i, j = axes = score_axes(q, k)
    dot = sc.hook("dot", q.dtype.compute, axes)
    hooks = [score(dot, b, h, i, j), visible(b, i), first(b, i), *([slot(b)] if slot else [])]
    hooks += [sc.cast(at(sinks, h), q.dtype)] if sinks else []
    (scored, seen, start, *own), inputs = detach(hooks, q, per_head(k), per_head(v))
    shape, group = (q.shape[0], q.shape[2], q.shape[1], v.shape[3]), q.shape[1] // k.shape[1]
    optional: dict[str, Any] = dict(zip(("slot", "sink"), own, strict=False))
    op = Attention(scored, seen, ix.upper(group), safe, start, band=band, **optional)
    return permute(Value(op, inputs, shape, q.dtype), 0, 2, 1, 3)


def _band(data: torch.Tensor) -> tuple[int, int] | None:
    """How far back and ahead a constant mask lets each query see, if it does no more than that."""
    shown = data if data.dtype is torch.bool else data == 0
    if data.dtype is not torch.bool and not (shown | (data == -math.inf)).all():
        return None
    queries, keys = (torch.arange(n, device=data.device) for n in data.shape[-2:])
    distance = keys - queries[:, None]
    seen = distance.where(shown.flatten(0, -3)[0], 0)
    least, most = int(seen.min()), int(seen.max())
    return (-least, most) if (shown == ((least <= distance) & (distance <= most))).all() else None


@lowers("scaled_dot_product_attention")
def scaled_dot_product_attention(
    out: Result,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    probability: float,
    causal: bool,
    *,
    scale: float | None = None,
) -> Value:
    dropout(out, q, probability, True)
    if 0 in (*out.shape, k.shape[-2]):
        return filled(out, 0)
    if scale is None and not isinstance(q.shape[-1], int):
        raise UnsupportedError("the head size must be static")
    factor = number(max(ix.upper(q.shape[-1]), 1) ** -0.5 if scale is None else scale, out.dtype)
    *batch, heads = (1, *out.shape[:-2])

    def four_axes(x: Value, sizes: Shape) -> Value:
        return reshape(expand(x, (*batch, *sizes)), [ix.product(batch), *sizes])

    q = four_axes(convert(q, out.dtype), (heads, *q.shape[-2:]))
    k, v = (four_axes(convert(x, out.dtype), (1, *x.shape)[-3:]) for x in (k, v))
    if mask is not None:
        mask = four_axes(mask, (heads, q.shape[2], k.shape[2]))
    queries, keys = q.shape[2], k.shape[2]
    band = mask and is_known(mask) and assume("to be the same mask", _band, weight_of(mask))
    back, ahead = band or (queries, keys)
    if band and ix.at_most(queries - 1, back) and ix.at_most(keys - 1, ahead):
        band = mask = None

    def score(dot: Scalar, *i: Index) -> Scalar:
        if band:
            shown = sc.inside([i[3] - i[2] + back], [back + ahead + 1])
            return dot * factor + sc.where(shown, sc.const(0, dot.dtype), -math.inf)
        if mask is None:
            return dot * factor
        if mask.dtype is DType.BOOL:  # added, as in PyTorch, so that a masked NaN still shows
            return dot * factor + sc.where(at(mask, *i), sc.const(0, dot.dtype), -math.inf)
        return dot * factor + sc.cast(at(mask, *i), dot.dtype)

    def visible(_batch: Index, query: Index) -> Scalar:
        return sc.of_index(ix.minimum(query + 1, keys) if causal else keys)

    mixed = attention(q, k, v, score, visible, band=None if causal else band or None)
    return reshape(mixed, out.shape)


# What eager chooses among, as a decomposed graph has them. Only the first result has a kernel.
@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _flash_on_cpu(out: Result, *args: Any, attn_mask: Any = None, scale: Any = None) -> Value:
    q, k, v, probability, causal = args
    return scaled_dot_product_attention(out, q, k, v, attn_mask, probability, causal, scale=scale)


@lowers("_scaled_dot_product_flash_attention.default")
def _flash(out: Result, q: Value, k: Value, *args: Any, scale: Any = None) -> Value:
    if args[2] and q.shape[-2] != k.shape[-2]:
        raise UnsupportedError("its causal mask is aligned to the last key")
    return _flash_on_cpu(out, q, k, *args[:3], scale=scale)


@lowers("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _with_bias(out: Result, *args: Any, scale: Any = None) -> Value:
    return scaled_dot_product_attention(out, *args[:4], *args[5:7], scale=scale)
