"""Logits processors, as loops. csrc/core/language_model.cpp fills the states that they read."""

import math

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop, scatter, update
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index, Shape, ceil_div
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.packed_tokens import state

# The bits of a slot's controls: which of its states apply.
_MARKED, _COUNTED, _BIASED, _MASKED = 1, 2, 4, 8
# The bits of a token's mark.
_SEEN, _SUPPRESSED, _SUPPRESSED_AT_BEGIN, _END, _FORCED_FIRST, _FORCED_LAST = 1, 2, 4, 8, 16, 32
# The columns of a row's schedule.
_COLUMNS = _PROMPT_LENGTH, _BEGIN, _EARLIEST_END, _FIRST, _LAST = range(5)
_INT, _FLOAT = DType.INT32, DType.FLOAT32

Put = tuple[Shape, Scalar, Scalar]


def process(
    logits: Value, token: Value, position: Value, slot: Value, rows: Index, slots: Index
) -> dict[Value, Value]:
    """The updates of the states. Rows that share a slot have seen each other's tokens, in order.

    All but the first of those are guesses, which leave no mark.
    """
    vocabulary = logits.shape[1]
    controls, penalty = state("controls", (slots,), _INT), state("penalty", (slots,), _FLOAT)
    marks = state("marks", (slots, vocabulary), DType.UINT8)
    schedule = state("schedule", (slots, len(_COLUMNS)), _INT)
    count_penalties = state("count_penalties", (slots, 2), _FLOAT)
    counts, bias = state("counts", marks.shape, _INT), state("bias", marks.shape, _FLOAT)
    mask = state("mask", (slots, ceil_div(vocabulary, 32)), _INT)

    def own(b: Index) -> Index:
        return sc.clamped(at(slot, b), slots)

    def is_on(b: Index, control: int) -> Scalar:
        return (at(controls, own(b)) & control) > 0

    def step(b: Index) -> Scalar:
        return at(position, b) + 1 - at(schedule, own(b), _PROMPT_LENGTH)

    def shares(b: Index, other: Index) -> Scalar:
        return apply("eq", at(slot, other), at(slot, b))

    def rows_before(b: Index) -> Scalar:
        return sc.fold_first(
            "add", sc.of_index(b, _INT), rows, lambda x: sc.cast(shares(b, x), _INT)
        )

    depth = copy(loop((rows,), _INT, rows_before))

    def last(b: Index) -> Shape:
        return own(b), sc.clamped(at(token, b), vocabulary)

    def records(b: Index, control: int) -> Scalar:
        return is_on(b, control) & (at(depth, b) < 1) & (step(b) > 0)

    def mark(b: Index) -> Put:
        return last(b), at(marks, *last(b)) | _SEEN, records(b, _MARKED)

    def count(b: Index) -> Put:
        return last(b), at(counts, *last(b)) + 1, records(b, _COUNTED)

    marked, counted = update(marks, (rows,), mark), update(counts, (rows,), count)

    def processed(b: Index, v: Index) -> Scalar:
        def guessed(other: Index) -> Scalar:
            is_token = apply("eq", at(token, other), sc.of_index(v, _INT))
            return sc.cast(shares(b, other) & (at(depth, other) > 0) & is_token, _INT)

        def has(bit: int) -> Scalar:
            return (at(marked, own(b), v) & bit) > 0

        def due(column: int) -> Scalar:
            return apply("eq", step(b), at(schedule, own(b), column))

        earlier = where(at(depth, b) > 0, sc.of_index(b + 1, _INT), 0)
        guesses = sc.fold_first("add", earlier, rows, guessed)
        x, factor = at(logits, b, v), at(penalty, own(b))
        x = where(is_on(b, _BIASED), x + at(bias, own(b), v), x)
        x = where(has(_SEEN) | (guesses > 0), where(x < 0, x * factor, x / factor), x)
        times = at(counted, own(b), v) + guesses
        presence, frequency = (at(count_penalties, own(b), n) for n in range(2))
        lowered = x - (presence + frequency * sc.cast(times, _FLOAT))
        x = where(is_on(b, _COUNTED) & (times > 0), lowered, x)
        x = where(has(_END) & (step(b) < at(schedule, own(b), _EARLIEST_END)), -math.inf, x)
        for column, bit in ((_FIRST, _FORCED_FIRST), (_LAST, _FORCED_LAST)):
            x = where(due(column), where(has(bit), sc.const(0, x.dtype), -math.inf), x)
        x = where(has(_SUPPRESSED) | (has(_SUPPRESSED_AT_BEGIN) & due(_BEGIN)), -math.inf, x)
        x = where(is_on(b, _MARKED), x, at(logits, b, v))
        allowed = apply("shift_right", at(mask, own(b), v // 32), sc.of_index(v % 32, _INT)) & 1
        return where(is_on(b, _MASKED) & (allowed < 1), -math.inf, x)

    new = loop((rows, vocabulary), logits.dtype, processed)
    return {
        marks: marked,
        counts: counted,
        logits: scatter(logits, new.shape, lambda b, v: ((b, v), at(new, b, v), sc.TRUE)),
    }
