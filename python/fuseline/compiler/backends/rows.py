"""The work on one row of a nest. Targets differ only in who takes which strip of it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from fuseline.compiler.backends.nest import Phases
from fuseline.compiler.backends.render import Renderer
from fuseline.compiler.backends.syntax import COMBINERS, c_type
from fuseline.compiler.ir.scalar import Scalar


def reduce_row(
    out: Renderer,
    phases: Phases,
    lanes: int,
    *,
    lanes_inside: bool,
    run_pass: Callable[[Sequence[Scalar]], None],
    share: Callable[[str, str], str] = lambda total, _combiner: total,
    as_leader: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> None:
    """`run_pass` loops over the row, and `share` combines a total among the threads on it."""
    for statements in phases.passes:
        totals = [(x.attr[0], x.attr[1], x.dtype) for x in statements if x.op == "accumulate"]
        for name, combiner, dtype in totals:
            out.accumulator(name, combiner, dtype, lanes)
        run_pass(statements)
        for name, combiner, dtype in totals:
            functor = COMBINERS[combiner]
            if lanes_inside:
                whole = share(f"fl::across({name}, {functor})", functor)
                out.hooks[name] = out.let(f"row_{name}", dtype, whole).code
                continue
            part = out.in_lane(name)
            out.hooks[name] = typed = part if dtype.itemsize >= 4 else f"{c_type(dtype)}({part})"
            if share(typed, functor) != typed:
                with out.each_lane():
                    out.line(f"{part} = {share(typed, functor)};")
    if phases.row_writes:
        if lanes_inside:
            out.use_lanes(1)
        with as_leader():
            out.emit(phases.row_writes)
