"""Causal attention that appends its keys and values to a cache, which is state of the program."""

import math

import torch

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, scatter
from fuseline.compiler.ir.graph import State, Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.attention import NO_WINDOW, attention
from fuseline.compiler.ops.pointwise import convert
from fuseline.compiler.ops.registry import Result, lowers

_library = torch.library.Library("fuseline", "FRAGMENT")
_library.define(
    "cached_attention(Tensor q, Tensor k, Tensor v, Tensor positions, Tensor count, Tensor slots,"
    " str cache, int[] capacity, float scale, int? window, float? cap) -> Tensor"
)


def _result(q: torch.Tensor, _k: torch.Tensor, v: torch.Tensor, *_: object) -> torch.Tensor:
    return q.new_empty((*q.shape[:3], v.shape[3]))


torch.library.register_fake("fuseline::cached_attention", _result, lib=_library)


@lowers("fuseline::cached_attention")
def cached_attention(
    out: Result,
    q: Value,
    k: Value,
    v: Value,
    positions: Value,
    count: Value,
    slots: Value,
    cache: str,
    capacity: list[int],
    scale: float,
    window: int | None,
    cap: float | None,
) -> Value:
    """q, k and v are `[batch, head, token, size]`, at `positions[batch, token]`.

    The first `count[batch]` tokens of a row are real, and the rest repeat the last position.
    `capacity` is the slots and the length of the cache, and rows may share a slot. A query sees the
    last `window` keys, and `cap` bounds a score softly.
    """

    def appended(new: Value, name: str) -> Value:
        shape = (capacity[0], new.shape[1], capacity[1], new.shape[3])
        new = convert(new, out.dtype)

        def body(b: Index, h: Index, i: Index, d: Index) -> tuple[list[Index], Scalar, Scalar]:
            position, in_range = sc.lookup(at(positions, b, i), capacity[1])
            real = sc.of_index(i, count.dtype) < at(count, b)
            return (
                [sc.clamped(at(slots, b), capacity[0]), h, position, d],
                at(new, b, h, i, d),
                in_range & real,
            )

        old = Value(State(f"{cache}.{name}", None), (), shape, out.dtype)
        return scatter(old, new.shape, body)

    def score(dot: Scalar, b: Index, _h: Index, i: Index, j: Index) -> Scalar:
        scaled = dot * scale if cap is None else sc.apply("tanh", dot * (scale / cap)) * cap
        if window is None or window >= capacity[1]:
            return scaled
        return sc.where(
            at(positions, b, i) - window < sc.of_index(j, positions.dtype), scaled, -math.inf
        )

    def visible(b: Index, i: Index) -> Scalar:
        return at(positions, b, i) + 1

    def first(b: Index, i: Index) -> Scalar:
        if window is None or window >= capacity[1]:
            return NO_WINDOW
        return sc.apply("maximum", visible(b, i) - window, 0)

    keys, values = appended(k, "keys"), appended(v, "values")
    return attention(q, keys, values, score, visible, first, slot=lambda b: at(slots, b))
