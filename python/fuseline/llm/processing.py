"""transformers' logits processors, as loops. csrc/core/processing.h fills the states they read."""

import math

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop, scatter
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import State, Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply, where

# The bits of a token's mark.
_SEEN, _SUPPRESSED, _SUPPRESSED_AT_BEGIN, _END, _FORCED_FIRST, _FORCED_LAST = 1, 2, 4, 8, 16, 32
# The columns of a row's schedule.
_COLUMNS = _PROMPT_LENGTH, _BEGIN, _EARLIEST_END, _FIRST, _LAST = range(5)


def process(
    logits: Value, token: Value, position: Value, slot: Value, rows: Index, slots: Index
) -> dict[Value, Value]:
    """The updates of the states. Rows that share a slot have seen each other's tokens, in order."""
    vocabulary = logits.shape[1]
    penalty = Value(State("penalty", None), (), (slots,), DType.FLOAT32)
    marks = Value(State("marks", None), (), (slots, vocabulary), DType.UINT8)
    schedule = Value(State("schedule", None), (), (slots, len(_COLUMNS)), DType.INT32)

    def own(b: Index) -> Index:
        return sc.clamped(at(slot, b), slots)

    def step(b: Index) -> Scalar:
        return at(position, b) + 1 - at(schedule, own(b), _PROMPT_LENGTH)

    def is_token(b: Index, v: Index) -> Scalar:
        return apply("eq", at(token, b), sc.of_index(v, DType.INT32))

    def mark(b: Index, v: Index) -> Scalar:
        is_first = apply("eq", at(slot, b), sc.of_index(b, DType.INT32))  # and so no guess
        return where(
            is_first & (step(b) > 0) & is_token(b, v), at(marks, b, v) | _SEEN, at(marks, b, v)
        )

    marked = loop(marks.shape, marks.dtype, mark)

    def processed(b: Index, v: Index) -> Scalar:
        def chose(other: Index) -> Scalar:
            shares = apply("eq", at(slot, other), at(slot, b))
            return sc.cast(shares & is_token(other, v), DType.INT32)

        def has(bit: int) -> Scalar:
            return (at(marked, own(b), v) & bit) > 0

        def due(column: int) -> Scalar:
            return apply("eq", step(b), at(schedule, own(b), column))

        chosen = sc.fold_first("maximum", sc.of_index(b + 1, DType.INT32), rows, chose)
        x, factor = at(logits, b, v), at(penalty, own(b))
        x = where(
            has(_SEEN) | ((chosen > 0) & (step(b) > 0)), where(x < 0, x * factor, x / factor), x
        )
        x = where(has(_END) & (step(b) < at(schedule, own(b), _EARLIEST_END)), -math.inf, x)
        for column, bit in ((_FIRST, _FORCED_FIRST), (_LAST, _FORCED_LAST)):
            x = where(due(column), where(has(bit), sc.const(0, x.dtype), -math.inf), x)
        return where(has(_SUPPRESSED) | (has(_SUPPRESSED_AT_BEGIN) & due(_BEGIN)), -math.inf, x)

    new = loop((rows, vocabulary), logits.dtype, processed)
    return {
        marks: marked,
        logits: scatter(logits, new.shape, lambda b, v: ((b, v), at(new, b, v), sc.TRUE)),
    }
