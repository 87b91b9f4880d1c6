"""The log-probabilities of chosen tokens and of the likeliest ones, which the host reads."""

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop, scatter
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import State, Value
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.packed_tokens import state
from fuseline.compiler.ops.reductions import reduce
from fuseline.compiler.ops.sorting import sort_order
from fuseline.compiler.ops.views import narrow
from fuseline.llm.export import STEP_ROWS

_TOP = 20


def normalize(logits: Value, rows: Index) -> dict[Value, Value]:
    """Keeps the model's own distribution, since `process` overwrites the logits."""
    logprobs, own = state("logprobs", logits.shape, logits.dtype), narrow(logits, 0, 0, rows)
    peak = reduce("maximum", own, 1)

    def gap(b: Index, v: Index) -> Scalar:
        return at(own, b, v) - at(peak, b, 0)

    mass = reduce("add", loop(own.shape, own.dtype, lambda b, v: apply("exp", gap(b, v))), 1)

    def put(b: Index, v: Index) -> tuple[Shape, Scalar, Scalar]:
        return (b, v), gap(b, v) - apply("log", at(mass, b, 0)), sc.TRUE

    return {logprobs: scatter(logprobs, own.shape, put)}


def report(
    logits: Value, token: Value, position: Value, slot: Value, rows: Index, slots: Index
) -> dict[Value, Value]:
    """After a choice: the token's log-probability, then each of the likeliest ids with its own."""
    logprobs = narrow(state("logprobs", logits.shape, logits.dtype), 0, 0, rows)
    vocabulary, size = logits.shape[1], 1 + 2 * _TOP
    reports = Value(State("reports", None, True), (), (slots, STEP_ROWS, size), DType.FLOAT32)
    count = min(_TOP, ix.upper(vocabulary))
    likeliest = sort_order(logprobs, count, descending=True)

    def put(b: Index, n: Index) -> tuple[Shape, Scalar, Scalar]:
        column = sc.of_index(n, DType.INT32)
        rival = at(likeliest, b, sc.clamped((column - 1) / 2, count))
        subject = where(column > 0, sc.cast(rival, DType.INT32), at(token, b))
        logprob = at(logprobs, b, sc.clamped(subject, vocabulary))
        turn = sc.clamped(at(position, b) - at(position, b) / STEP_ROWS * STEP_ROWS, STEP_ROWS)
        place = sc.clamped(at(slot, b), slots), turn, n
        return place, where((column & 1) > 0, sc.cast(subject, DType.FLOAT32), logprob), sc.TRUE

    return {reports: scatter(reports, (rows, size), put)}
