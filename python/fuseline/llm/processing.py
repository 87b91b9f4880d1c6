"""transformers' logits processors, as loops. csrc/core/processing.h fills the states they read."""

import math

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import State, Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply, where

# The bits of a token's mark.
_SEEN, _SUPPRESSED, _SUPPRESSED_AT_BEGIN, _END, _FORCED_FIRST, _FORCED_LAST = 1, 2, 4, 8, 16, 32
# The columns of a row's schedule.
_COLUMNS = _PROMPT_LENGTH, _BEGIN, _EARLIEST_END, _FIRST, _LAST = range(5)


def process(logits: Value, token: Value, position: Value) -> dict[Value, Value]:
    """The updates of the states. They cover rows that are not in use too, to be one dispatch."""
    max_batch = logits.shape[0]
    penalty = Value(State("penalty", None), (), (max_batch,), DType.FLOAT32)
    marks = Value(State("marks", None), (), logits.shape, DType.UINT8)
    schedule = Value(State("schedule", None), (), (max_batch, len(_COLUMNS)), DType.INT32)

    def step(b: Index) -> Scalar:
        return at(position, b) + 1 - at(schedule, b, _PROMPT_LENGTH)

    def mark(b: Index, v: Index) -> Scalar:
        just_chosen = (step(b) > 0) & apply("eq", at(token, b), sc.of_index(v, DType.INT32))
        return where(just_chosen, at(marks, b, v) | _SEEN, at(marks, b, v))

    marked = loop(marks.shape, marks.dtype, mark)

    def processed(b: Index, v: Index) -> Scalar:
        def has(bit: int) -> Scalar:
            return (at(marked, b, v) & bit) > 0

        def due(column: int) -> Scalar:
            return apply("eq", step(b), at(schedule, b, column))

        x, factor = at(logits, b, v), at(penalty, b)
        x = where(has(_SEEN), where(x < 0, x * factor, x / factor), x)
        x = where(has(_END) & (step(b) < at(schedule, b, _EARLIEST_END)), -math.inf, x)
        for column, bit in ((_FIRST, _FORCED_FIRST), (_LAST, _FORCED_LAST)):
            x = where(due(column), where(has(bit), sc.const(0, x.dtype), -math.inf), x)
        return where(has(_SUPPRESSED) | (has(_SUPPRESSED_AT_BEGIN) & due(_BEGIN)), -math.inf, x)

    return {marks: marked, logits: loop(logits.shape, logits.dtype, processed)}
