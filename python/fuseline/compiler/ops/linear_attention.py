"""The layers of a language model that keep a state of fixed size, in place of a cache.

A slot has its state twice. Decode steps advance the live one. A prefill starts from the kept one,
and leaves that at the end of its last whole chunk. So a next turn needs no rewinding, and has the
chunks, and the bits, of a fresh prompt.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop, scatter, update
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.constants import filled
from fuseline.compiler.ops.control_flow import Values, scan
from fuseline.compiler.ops.matmul import batched_matmul
from fuseline.compiler.ops.packed_tokens import Rows, defines, state
from fuseline.compiler.ops.registry import Result
from fuseline.compiler.ops.scans import running
from fuseline.compiler.ops.views import narrow, reshape, transpose

_LIVE, _KEPT = 0, 1
_CHUNK = 64  # tokens that meet in products, between two updates of the state
_STEP = "Tensor positions, Tensor count, Tensor slots, str name, int capacity"
_EPSILON = 1e-6  # added to the square of a length
_F32 = DType.FLOAT32

Put = tuple[Shape, Scalar, Scalar]
Element = Callable[..., Scalar]


def kept_every(width: int) -> int:
    """The tokens of a whole chunk, if a prefill takes at most so many."""
    return min(_CHUNK, width)


def _kept_tokens(rows: Rows, b: Index) -> Scalar:
    every = kept_every(ix.upper(rows.shape[1]))
    return at(rows.count, b) / every * every


def _prefilled(old: Value, rows: Rows, live: Element, kept: Element) -> Value:
    def put(b: Index, which: Index, *i: Index) -> Put:
        new = where(sc.below(which, _KEPT), live(b, *i), kept(b, *i))
        return (rows.slot(b, old.shape[0]), which, *i), new, rows.is_real(b, 0)

    return scatter(old, (rows.shape[0], *old.shape[1:]), put)


def _convolved(x: Tensor, weight: Tensor, *step: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((step[-1], 2, *weight.shape[::-1]))  # type: ignore[arg-type]


@defines(f"short_convolution(Tensor x, Tensor weight, {_STEP}) -> (Tensor, Tensor)", _convolved)
def short_convolution(
    out: Result,
    x: Value,
    weight: Value,
    positions: Value,
    count: Value,
    slots: Value,
    name: str,
    capacity: int,
) -> list[Value]:
    """Of `x[1, token, channel]` with `weight[channel, tap]`, causally. Also gives the new state.

    That is a ring of the last inputs, each at its position modulo the taps.
    """
    rows, channels, taps = Rows(positions, count, slots), x.shape[2], ix.upper(weight.shape[1])
    old, x = state(name, (capacity, 2, taps, channels), x.dtype), rows.apart(x, 1)

    def in_ring(position: Scalar) -> Index:
        return sc.clamped(position - position / taps * taps, taps)

    def earlier(ring: Value, which: int, b: Index, back: Index, c: Index) -> Scalar:
        position = rows.position(b, 0) - sc.of_index(back, positions.dtype)
        found = at(ring, rows.slot(b, capacity), which, in_ring(position), c)
        return where(position < 0, 0, found)

    def put(b: Index, c: Index) -> Put:
        place = rows.slot(b, capacity), _LIVE, in_ring(rows.position(b, 0)), c
        return place, at(x, b, 0, c), sc.TRUE

    before = copy(loop((rows.shape[0], taps + 1, channels), x.dtype, partial(earlier, old, _KEPT)))

    def given(b: Index, i: Index, c: Index) -> Scalar:
        """`i` may be negative, for a token of an earlier step."""
        if rows.decodes:
            return earlier(new, _LIVE, b, -i, c)
        return where(sc.below(i, 0), at(before, b, -i, c), at(x, b, i, c))

    def latest(tokens: Callable[[Index], Scalar], b: Index, place: Index, c: Index) -> Scalar:
        last = tokens(b) - 1
        ahead = rows.position(b, 0) + last + taps - sc.of_index(place, last.dtype)
        i = sc.clamped(last - (ahead - ahead / taps * taps) + taps, rows.shape[1] + taps)
        return given(b, i - taps, c)

    def body(b: Index, i: Index, c: Index) -> Scalar:
        first, *rest = (
            given(b, i + n + 1 - taps, c) * sc.cast(at(weight, c, n), x.dtype) for n in range(taps)
        )
        return sum(rest, first)

    rings = (partial(latest, n) for n in (partial(at, count), partial(_kept_tokens, rows)))
    new = scatter(old, x.shape[::2], put) if rows.decodes else _prefilled(old, rows, *rings)
    return [reshape(loop(x.shape, out.dtype, body), out.shape), new]


def _inverse_length(x: Value, shape: Shape) -> Value:
    """Of each head of each token, repeated along a last axis."""

    def squares(t: Index, h: Index, _: Index) -> Scalar:
        return sc.combine(
            "reduce", "add", x.shape[3:], lambda d: at(x, 0, t, h, d) * at(x, 0, t, h, d)
        )

    total = loop(shape, _F32, squares)
    return loop(shape, _F32, lambda *i: apply("rsqrt", at(total, *i) + _EPSILON))


def _of_unit_length(x: Value) -> Value:
    factor = _inverse_length(x, (*x.shape[1:3], 1))
    return loop(x.shape, _F32, lambda _, t, h, d: at(x, 0, t, h, d) * at(factor, t, h, 0))


def _step(
    old: Value,
    rows: Rows,
    q: Value,
    k: Value,
    v: Value,
    decay: Value,
    beta: Value | None,
    unit: bool,
) -> tuple[Value, Value]:
    """Every sum goes by the rows of the state, even a length, so that all fuse into one pass."""
    (count, _), (slots, _, heads, values, keys) = rows.shape, old.shape
    shape = count, heads, values

    def place(b: Index, *i: Index) -> Shape:
        return rows.slot(b, slots), _LIVE, *i

    def decayed(b: Index, h: Index, n: Index, d: Index) -> Scalar:
        return where(rows.position(b, 0) > 0, at(old, *place(b, h, n, d)), 0) * at(factor, b, h)

    def times(matrix: Callable[..., Scalar], x: Value) -> Value:
        def body(b: Index, h: Index, n: Index) -> Scalar:
            return sc.combine(
                "reduce", "add", [keys], lambda d: matrix(b, h, n, d) * at(x, 0, b, h, d)
            )

        return loop(shape, _F32, body)

    factor = loop((count, heads), _F32, lambda b, h: apply("exp", at(decay, 0, b, h)))
    ones = filled(Result(shape, _F32), 1)
    of_query, of_key = (_inverse_length(x, shape) if unit else ones for x in (q, k))
    recalled = times(decayed, k)

    def gain(b: Index, h: Index, n: Index) -> Scalar:
        written, scale = at(v, 0, b, h, n), at(of_key, b, h, n)
        if beta is not None:
            written = (written - at(recalled, b, h, n) * scale) * at(beta, 0, b, h)
        return written * scale

    def put(b: Index, h: Index, n: Index, d: Index) -> Put:
        element = decayed(b, h, n, d) + at(gains, b, h, n) * at(k, 0, b, h, d)
        return place(b, h, n, d), element, sc.TRUE

    gains = loop(shape, _F32, gain)
    gains = copy(gains) if beta or unit else gains
    new = update(old, (*shape, keys), put)
    sums = times(lambda *i: at(new, *place(*i)), q)
    return copy(loop(shape, _F32, lambda *i: at(sums, *i) * at(of_query, *i))), new


def _times(a: Value, b: Value) -> Value:
    return batched_matmul(a, transpose(b))


def _inverse(lower: Value) -> Value:
    """Of the identity plus what lies below the diagonal, for blocks of twice the size each round.

    A series in its powers would be shorter, and would cancel badly where keys are alike.
    """

    def joining(size: int, g: Index, i: Index, j: Index) -> Scalar:
        is_corner = sc.inside([i // size - j // size - 1, j // size % 2], [1, 1])
        return where(is_corner, at(lower, g, i, j), 0)

    def in_pairs(g: Index, i: Index, j: Index) -> Scalar:
        return where(sc.inside([i - j], [1]), 1, -joining(1, g, i, j))

    def doubled(x: Value, size: int) -> Value:
        change = _times(x, _times(loop(x.shape, _F32, partial(joining, size)), x))
        return loop(x.shape, _F32, lambda *i: at(x, *i) - at(change, *i))

    x = loop(lower.shape, _F32, in_pairs)
    for bit in range(1, _CHUNK.bit_length() - 1):
        x = doubled(x, 1 << bit)
    return x


def _in_chunks(
    old: Value, rows: Rows, q: Value, k: Value, v: Value, decay: Value, beta: Value | None
) -> tuple[Value, Value]:
    """All that the tokens of a chunk do to each other is done at once. A loop carries the state."""
    (count, width), (slots, _, heads, values, keys) = rows.shape, old.shape
    chunks, lines = ix.ceil_div(width, _CHUNK), count * heads

    def chunked(x: Value) -> Value:
        """`[chunk * row * head, token, size]`. Padding is zero, which changes no state."""
        x = reshape(x, (*x.shape, 1)[:4])

        def body(c: Index, b: Index, h: Index, i: Index, d: Index) -> Scalar:
            token = c * _CHUNK + i
            return where(rows.is_real(b, token), at(x, 0, rows.token(b, token), h, d), 0)

        apart = loop((chunks, count, heads, _CHUNK, x.shape[3]), _F32, body)
        return reshape(apart, (chunks * lines, _CHUNK, x.shape[3]))

    def scaled(x: Value, factor: Callable[[Index, Index], Scalar]) -> Value:
        return loop(x.shape, _F32, lambda g, i, d: at(x, g, i, d) * factor(g, i))

    def causal(x: Value) -> Value:
        def body(g: Index, i: Index, j: Index) -> Scalar:
            between = apply("exp", at(total, g, i, 0) - at(total, g, j, 0))
            return where(sc.below(i, j), 0, at(x, g, i, j) * between)

        return loop(x.shape, _F32, body)

    def so_far(g: Index, i: Index) -> Scalar:
        return apply("exp", at(total, g, i, 0))

    def to_come(g: Index, i: Index) -> Scalar:
        return apply("exp", at(total, g, _CHUNK - 1, 0) - at(total, g, i, 0))

    q, k, v, total = chunked(q), chunked(k), chunked(v), running("add", chunked(decay), 1)
    erased = []
    if beta:  # Each token first takes from its value what the state already gives for its key.
        share = partial(at, chunked(beta))
        taken = scaled(k, lambda g, i: share(g, i, 0))
        inverse = _inverse(causal(batched_matmul(taken, k)))
        v = _times(inverse, scaled(v, lambda g, i: share(g, i, 0)))
        erased = [_times(inverse, scaled(taken, so_far))]

    def turn(c: Index, carried: Values, captured: Values) -> list[Value]:
        own = (narrow(x, 0, c * lines, lines) for x in captured[1:])
        (matrix, saved), (queries, weights, new, leaving, total, *erased) = carried, own
        for x in erased:
            new = _sum(new, batched_matmul(x, matrix), -1)
        added = _times(transpose(new), leaving)

        def advanced(g: Index, n: Index, d: Index) -> Scalar:
            factor = apply("exp", at(total, g, _CHUNK - 1, 0))
            return at(matrix, g, n, d) * factor + at(added, g, n, d)

        def if_whole(g: Index, *i: Index) -> Scalar:
            is_whole = sc.of_index(c * _CHUNK, DType.INT32) < at(captured[0], g // heads)
            return where(is_whole, advanced(g, *i), at(saved, g, *i))

        mixed = _sum(batched_matmul(queries, matrix), _times(weights, new), 1)
        return [*(loop(matrix.shape, _F32, x) for x in (advanced, if_whole)), mixed]

    def kept(b: Index, *i: Index) -> Scalar:
        return where(rows.position(b, 0) > 0, at(old, rows.slot(b, slots), _KEPT, *i), 0)

    def result(b: Index, i: Index, h: Index, n: Index) -> Scalar:
        return at(mixed, i // _CHUNK, b * heads + h, i % _CHUNK, n)

    first = reshape(loop((count, heads, values, keys), _F32, kept), (lines, values, keys))
    captured = [scaled(q, so_far), causal(batched_matmul(q, k)), v, scaled(k, to_come), total]
    stack = Result((chunks, lines, _CHUNK, values), _F32)
    whole = loop((count,), DType.INT32, partial(_kept_tokens, rows))
    *ends, mixed = scan(chunks, [first, first], [stack], [whole, *captured, *erased], turn)
    new = _prefilled(old, rows, *(partial(at, reshape(x, (count, *old.shape[2:]))) for x in ends))
    return loop((count, width, heads, values), _F32, result), new


def _sum(a: Value, b: Value, sign: int) -> Value:
    return loop(a.shape, _F32, lambda *i: at(a, *i) + at(b, *i) * sign)


def _recurred(q: Tensor, _k: Tensor, v: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), v.new_empty((others[-1], 2, *v.shape[2:], q.shape[3]))  # type: ignore[arg-type]


@defines(
    f"linear_attention(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor? beta, bool unit, "
    f"{_STEP}) -> (Tensor, Tensor)",
    _recurred,
)
def linear_attention(
    out: Result,
    q: Value,
    k: Value,
    v: Value,
    decay: Value,
    beta: Value | None,
    unit: bool,
    positions: Value,
    count: Value,
    slots: Value,
    name: str,
    capacity: int,
) -> list[Value]:
    """`S q` for float32 `[1, token, head, size]`, where `S` becomes `S exp(decay) + v k'`.

    That is Mamba 2. With `beta` it is the gated delta rule, which writes `beta (v - S k)` for `v`.
    With `unit`, queries and keys are first scaled to a length of 1. Also gives the new state.
    """
    rows = Rows(positions, count, slots)
    old = state(name, (capacity, 2, *v.shape[2:], q.shape[3]), _F32)
    if rows.decodes:
        result, new = _step(old, rows, q, k, v, decay, beta, unit)
    else:
        q, k = (_of_unit_length(x) if unit else x for x in (q, k))
        result, new = _in_chunks(old, rows, q, k, v, decay, beta)
    return [reshape(result, out.shape), new]
