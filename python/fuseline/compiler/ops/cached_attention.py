"""Attention over keys and values that are state of the program: a cache, or an encoder's memory."""

import math
from collections.abc import Callable

from torch import Tensor

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, element, loop, scatter
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Loop, Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.attention import NO_WINDOW, attention
from fuseline.compiler.ops.packed_tokens import Rows, defines, state
from fuseline.compiler.ops.pointwise import convert
from fuseline.compiler.ops.registry import Result
from fuseline.compiler.ops.views import expand, reshape, transpose
from fuseline.errors import FuselineError

MEMORY_LENGTHS = "memory.lengths"
_GIVEN = (
    "Tensor q, Tensor k, Tensor v, Tensor positions, Tensor count, Tensor slots, str name,"
    " int[] capacity, float scale, float? cap, Tensor? bias"
)

Score = Callable[..., Scalar]


def _result(q: Tensor, _k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty((1, q.shape[2], q.shape[1], v.shape[3]))


def _written_out(x: Scalar) -> Scalar:
    def change(y: Scalar) -> Scalar:
        is_open = y.op == "load" and isinstance(y.attr.op, Loop)
        return _written_out(element(y.attr, y.indices)) if is_open else y

    return sc.rewrite([x], change=change)[0]


def _for_all_keys(bias: Value, rows: Rows, heads: Index, keys: int) -> Value:
    """The model makes a bias for a step's own keys. It is a function of their positions."""
    bias = expand(bias, (1, heads, rows.positions.shape[1], bias.shape[3]))
    own = ix.fresh(bias.shape[3])

    def body(b: Index, h: Index, i: Index, j: Index) -> Scalar:
        general = {at(rows.positions, 0, own): sc.of_index(j, rows.positions.dtype)}
        (x,) = sc.rewrite([_written_out(at(bias, 0, h, rows.token(b, i), own))], known=general)
        if own in x.vars:
            raise FuselineError("its bias of the scores depends on more than the keys' positions.")
        return x

    return loop((rows.shape[0], heads, rows.shape[1], keys), bias.dtype, body)


def _scoring(scale: float, cap: float | None, bias: Value | None) -> Score:
    """`cap` bounds a score softly."""

    def score(dot: Scalar, *i: Index) -> Scalar:
        scaled = dot * scale if cap is None else sc.apply("tanh", dot * (scale / cap)) * cap
        if bias is None:
            return scaled
        term = at(bias, *i) if bias.inputs else element(bias, i)
        return scaled + sc.cast(term, dot.dtype)

    return score


def _packed(out: Result, mixed: Value) -> Value:
    return reshape(transpose(mixed, 1, 2), out.shape)


def kept_like(new: Value, name: str, capacity: list[int], dtype: DType) -> Value:
    """The state for such keys or values. `capacity` is its slots and its length."""
    return state(name, (capacity[0], new.shape[1], capacity[1], new.shape[3]), dtype)


@defines(
    f"cached_attention({_GIVEN}, int? window, int? chunk, Tensor? sinks, Tensor? ahead) -> Tensor",
    _result,
)
def cached_attention(
    out: Result,
    q: Value,
    k: Value,
    v: Value,
    positions: Value,
    count: Value,
    slots: Value,
    name: str,
    capacity: list[int],
    scale: float,
    cap: float | None,
    bias: Value | None,
    window: int | None,
    chunk: int | None,
    sinks: Value | None,
    ahead: Value | None,
) -> Value:
    """Causal attention of `[1, head, token, size]`, which appends its keys and values to a cache.

    Rows may share a slot. A query sees the last `window` keys, or those of its own `chunk`, and
    also the next `ahead[0, token]`.
    """
    rows, length = Rows(positions, count, slots), capacity[1]
    window, chunk = (x if x and x < length else None for x in (window, chunk))
    scored = _scoring(scale, cap, bias and _for_all_keys(bias, rows, q.shape[1], length))

    def appended(new: Value, part: str) -> Value:
        new = rows.apart(convert(new, out.dtype), 2)

        def body(b: Index, h: Index, i: Index, d: Index) -> tuple[list[Index], Scalar, Scalar]:
            position, in_range = sc.lookup(rows.position(b, i), length)
            place = [rows.slot(b, capacity[0]), h, position, d]
            return place, at(new, b, h, i, d), in_range & rows.is_real(b, i)

        return scatter(kept_like(new, f"{name}.{part}", capacity, out.dtype), new.shape, body)

    def first(b: Index, i: Index) -> Scalar:
        if chunk:
            return rows.position(b, i) / chunk * chunk
        return sc.apply("maximum", rows.position(b, i) + 1 - window, 0) if window else NO_WINDOW

    def visible(b: Index, i: Index) -> Scalar:
        end = rows.position(b, i) + 1
        return end + at(ahead, 0, rows.token(b, i)) if ahead and not rows.decodes else end

    def score(dot: Scalar, b: Index, h: Index, i: Index, j: Index) -> Scalar:
        if not window and not chunk:
            return scored(dot, b, h, i, j)
        shown = first(b, i) <= sc.of_index(j, positions.dtype)
        return sc.where(shown, scored(dot, b, h, i, j), -math.inf)

    operands = rows.apart(q, 2), appended(k, "keys"), appended(v, "values")
    mixed = attention(*operands, score, visible, first, slot=lambda b: at(slots, b), sinks=sinks)
    return _packed(out, mixed)


@defines(f"memory_attention({_GIVEN}, bool varies) -> Tensor", _result)
def memory_attention(
    out: Result,
    q: Value,
    k: Value,
    v: Value,
    positions: Value,
    count: Value,
    slots: Value,
    name: str,
    capacity: list[int],
    scale: float,
    cap: float | None,
    bias: Value | None,
    varies: bool,
) -> Value:
    """Cross-attention to what the encoder has left for each prompt. `k` and `v` give only sizes."""
    rows, (prompts, length) = Rows(positions, count, slots), capacity
    keys = kept_like(k, f"{name}.keys", capacity, out.dtype)
    values = kept_like(v, f"{name}.values", capacity, out.dtype)
    score = _scoring(scale, cap, bias and _for_all_keys(bias, rows, q.shape[1], length))
    lengths = state(MEMORY_LENGTHS, (prompts,), DType.INT32)

    def visible(b: Index, _: Index) -> Scalar:
        own = at(lengths, sc.clamped(rows.prompt(b, prompts), prompts))
        return own if varies else sc.const(length, DType.INT32)

    operands = rows.apart(q, 2), keys, values
    return _packed(
        out, attention(*operands, score, visible, slot=lambda b: rows.prompt(b, prompts))
    )
