"""Choosing a token, as loops: so it runs on the device, on every target, with the same bits."""

import math
from collections.abc import Callable
from functools import partial

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index, ceil_div
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.random_bits import mix
from fuseline.compiler.ops.reductions import position_of, reduce

_NEGLIGIBLE = 64  # a token this many temperatures below the best is never drawn
_PIECE = 2048  # of the logits, whose best a block finds while it has them in registers
_CANDIDATES = 16
_ROUNDS = 6  # which finds a threshold to 24 bits


def greedy(logits: Value) -> Value:
    """`[rows, 1]`, from logits of `[rows, vocabulary]`."""
    rows, vocabulary = logits.shape

    def padded(b: Index, piece: Index, i: Index) -> Scalar:
        token = piece * _PIECE + i
        return where(sc.below(token, vocabulary), at(logits, b, token), -math.inf)

    pieces = loop((rows, ceil_div(vocabulary, _PIECE), _PIECE), DType.FLOAT32, padded)
    places = position_of("maximum", pieces, 2)

    def finalist(b: Index, piece: Index) -> Scalar:
        return at(pieces, b, piece, sc.clamped(at(places, b, piece, 0), _PIECE))

    best = position_of("maximum", loop(pieces.shape[:2], DType.FLOAT32, finalist), 1)

    def token(b: Index, _: Index) -> Scalar:
        piece = at(best, b, 0)
        return piece * _PIECE + at(places, b, sc.clamped(piece, pieces.shape[1]), 0)

    return loop((rows, 1), DType.INT64, token)


def _per_row(like: Value, body: Callable[[Index], Scalar]) -> Value:
    return loop(like.shape[:1], DType.FLOAT32, body)


def _threshold(
    gaps: Value,
    least: Value,
    weight: Callable[[Index, Index], Scalar],
    goal: Callable[[Index], Scalar],
) -> Value:
    """For each row, the highest gap from `least` up such that those above it weigh `goal`.

    Each round weighs several candidates at once and zooms in on one, so nothing is sorted.
    """
    rows, vocabulary = gaps.shape

    def refine(low: Value, fraction: float) -> Value:
        def candidate(b: Index, j: Index) -> Scalar:
            return at(low, b) - at(least, b) * fraction * sc.of_index(j, DType.FLOAT32)

        def above(b: Index, j: Index) -> Scalar:
            def term(v: Index) -> Scalar:
                return where(at(gaps, b, v) >= candidate(b, j), weight(b, v), 0)

            return sc.combine("reduce", "add", [vocabulary], term)

        weights = loop((rows, _CANDIDATES), DType.FLOAT32, above)

        def best(b: Index) -> Scalar:
            def reached(j: Index) -> Scalar:
                return where(at(weights, b, j) >= goal(b), candidate(b, j), at(low, b))

            return sc.combine("fold", "maximum", [_CANDIDATES], reached)

        return _per_row(gaps, best)

    low = least
    for n in range(_ROUNDS):
        low = refine(low, _CANDIDATES ** -(n + 1))
    return low


def sample(logits: Value, settings: Value, seed: Value, position: Value, slot: Value) -> Value:
    """`[rows, 1]`. A row whose temperature is 0 gets what `greedy` gives.

    A slot's `settings` are the temperature, top-p and top-k, as transformers means them, and the
    least gap below the best logit that min-p allows. Its `seed` comes with its row in its batch.
    """

    def of_slot(table: Value, column: int, b: Index) -> Scalar:
        return at(table, sc.clamped(at(slot, b), table.shape[0]), column)

    temperature, top_p, top_k, least_gap = (partial(of_slot, settings, n) for n in range(4))
    peak = reduce("maximum", logits, 1)
    gaps = loop(logits.shape, DType.FLOAT32, lambda b, v: at(logits, b, v) - at(peak, b, 0))
    lowest = reduce("minimum", gaps, 1)
    least = _per_row(
        gaps, lambda b: apply("maximum", at(lowest, b, 0), temperature(b) * -_NEGLIGIBLE)
    )

    one = sc.const(1, DType.FLOAT32)
    floor = _threshold(
        gaps, least, lambda *_: one, lambda b: where(top_k(b) > 0, top_k(b), math.inf)
    )

    def odds(b: Index, v: Index) -> Scalar:
        gap = at(gaps, b, v)
        return where(gap >= at(floor, b), apply("exp", gap / temperature(b)), 0)

    weights = loop(logits.shape, DType.FLOAT32, odds)
    mass = reduce("add", weights, 1)

    def wanted(b: Index) -> Scalar:
        return where(top_p(b) < 1, top_p(b) * at(mass, b, 0), math.inf)

    nucleus = _threshold(gaps, least, lambda b, v: at(weights, b, v), wanted)

    def stream(b: Index) -> Scalar:
        key, row = (of_slot(seed, n, b) for n in range(2))
        return mix(mix(mix(key) + row) + sc.cast(at(position, b), DType.INT64))

    streams = loop(logits.shape[:1], DType.INT64, stream)

    def noisy(b: Index, v: Index) -> Scalar:
        """The largest logit plus Gumbel noise is a draw from the softmax."""
        bits = sc.cast(mix(at(streams, b) + sc.of_index(v)) & (1 << 23) - 1, DType.FLOAT32)
        noise = -apply("log", -apply("log", (bits + 0.5) * 2**-23))
        gap = at(gaps, b, v)
        kept = gap >= apply("maximum", apply("maximum", at(floor, b), at(nucleus, b)), least_gap(b))
        drawn = where(kept, gap / temperature(b) + noise, -math.inf)
        return where(temperature(b) > 0, drawn, at(logits, b, v))

    return greedy(loop(logits.shape, DType.FLOAT32, noisy))
