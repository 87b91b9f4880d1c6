"""Non-maximum suppression, as torchvision defines it.

The boxes are sorted by score. Each gets a bit for every earlier one that it overlaps, and a loop of
steps then settles a word of boxes in each turn.
"""

import numpy as np

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop, scatter
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops import control_flow
from fuseline.compiler.ops.activations import relu
from fuseline.compiler.ops.control_flow import Values
from fuseline.compiler.ops.registry import UnsupportedError

_WORD, _BITS = DType.INT64, 64
_MOST_BOXES = 1 << 15  # whose bits take 128 MB


def _bit(place: Index) -> Scalar:
    return apply("shift_left", sc.const(1, _WORD), sc.of_index(place, _WORD))


def _share(boxes: Value, a: Index, b: Index) -> Scalar:
    """Their intersection over their union."""

    def common(axis: int) -> Scalar:
        start = apply("maximum", at(boxes, a, axis), at(boxes, b, axis))
        return relu(apply("minimum", at(boxes, a, axis + 2), at(boxes, b, axis + 2)) - start)

    def area(n: Index) -> Scalar:
        return (at(boxes, n, 2) - at(boxes, n, 0)) * (at(boxes, n, 3) - at(boxes, n, 1))

    both = common(0) * common(1)
    return both / (area(b) + area(a) - both)


def _overlaps(boxes: Value, count: Index, threshold: float) -> Value:
    """The work goes by the count, and not by its bound."""
    if boxes.dtype is not DType.FLOAT64 and float(np.float32(threshold)) > threshold:
        threshold = float(np.nextafter(np.float32(threshold), np.float32(-np.inf)))

    def word(n: Index, w: Index) -> Scalar:
        earlier = sc.of_index(ix.minimum(ix.maximum(n - w * _BITS, 0), _BITS), DType.INT32)

        def term(k: Index) -> Scalar:
            return where(_share(boxes, n, w * _BITS + k) > threshold, _bit(k), 0)

        return sc.fold_first("add", where(sc.below(n, count), earlier, 0), _BITS, term)

    return copy(loop((boxes.shape[0], boxes.shape[0] // _BITS), _WORD, word))


def _settle(turn: Index, carried: Values, captured: Values) -> Values:
    (kept,), (overlaps,), first = carried, captured, turn * _BITS

    def clashes(j: Index) -> Scalar:
        def term(w: Index) -> Scalar:
            return sc.cast(apply("ne", at(overlaps, first + j, w) & at(kept, w), 0), DType.INT32)

        return sc.combine("reduce", "maximum", kept.shape, term)

    beaten = copy(loop((_BITS,), DType.INT32, clashes))

    def put() -> tuple[list[Index], Scalar, Scalar]:
        word = sc.const(0, _WORD)
        for j in range(_BITS):
            is_free = apply("eq", at(overlaps, first + j, turn) & word, 0) & (at(beaten, j) < 1)
            word = word | where(is_free, sc.const(1 << j, _WORD), 0)
        return [turn], word, sc.TRUE

    return [scatter(kept, (), put)]


def survivors(boxes: Value, order: Value, threshold: float) -> Value:
    """For each box in that order, whether it overlaps no earlier survivor by more than that."""
    (count,), words = order.shape, ix.ceil_div(ix.upper(order.shape[0]), _BITS)
    if not 0 < ix.upper(count) <= _MOST_BOXES:
        raise UnsupportedError(f"it has no boxes, or more than {_MOST_BOXES}")

    def corner(n: Index, c: Index) -> Scalar:
        return where(sc.below(n, count), at(boxes, sc.clamped(at(order, n), count), c), 0)

    ranked = copy(loop((words * _BITS, 4), boxes.dtype, corner))
    none = loop((words,), _WORD, lambda _: sc.const(0, _WORD))
    (kept,) = control_flow.scan(words, [none], [], [_overlaps(ranked, count, threshold)], _settle)
    return loop(
        (count,), DType.BOOL, lambda n: apply("ne", at(kept, n // _BITS) & _bit(n % _BITS), 0)
    )
