"""What CUDA's templates have in common."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from fuseline.compiler.backends.arguments import Pointer, write
from fuseline.compiler.backends.gpu_templates import Launch
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.syntax import Text, c_type, lanes_type
from fuseline.compiler.fusion.group import RESULT
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.index import Index, ceil_div
from fuseline.compiler.ir.scalar import Scalar

WAIT = "fl::wait_for_producer();"
IF_PORTABLE = "#ifdef FL_PORTABLE"  # which the loader defines to get a kernel's portable form
_FETCHED_REGISTERS = 32  # that an epilogue's reads may hold during the product


class Forms(NamedTuple):
    """A kernel for its own card, and for any card. They may be equal."""

    native: Launch
    portable: Launch


def write_fetch(
    hooks: Hooks,
    sizes: dict[str, Index],
    sums: int,
    epilogue: Callable[..., list[Scalar]],
    sums_type: str = "",
    *,
    returns_last: bool = False,
) -> list[tuple[Scalar, int]]:
    """An epilogue as two hooks, so that its reads overlap the product: `fetch`, then `store`.

    With `returns_last`, `store` gives the values of its last write, and does not make it.
    Returns the reads that `fetch` makes, each with the registers that it takes.
    """
    out, declare = hooks.out, hooks.out.later()

    def registers(read: Scalar) -> int:
        size: int = read.attr.dtype.itemsize
        return ceil_div(size * (sums if out.lane in read.vars else 1), 4)

    def in_lane(read: Scalar, name: str) -> str:
        return out.in_lane(name) if out.lane in read.vars else name

    with hooks.method("Fetched fetch", sizes) as point:
        nodes = sc.walk(epilogue(*point))
        reads = [x for x in nodes if x.op == "read" and x.children == (sc.TRUE,)]
        totals = zip(reads, accumulate(map(registers, reads)), strict=True)
        fetched = out.fetch([x for x, total in totals if total <= _FETCHED_REGISTERS])
        out.line(f"return {{{', '.join(fetched.values())}}};")
    taken = [(x, registers(x)) for x in fetched]
    kinds = (
        f"fl::Stored<{c_type(x.attr.dtype)}, {sums}>" if out.lane in x.vars else c_type(x.dtype)
        for x in fetched
    )
    fields = "".join(f" {kind} {name};" for kind, name in zip(kinds, fetched.values(), strict=True))
    declare(f"struct Fetched {{{fields} }};")

    more = f"{sums_type or lanes_type(DType.FLOAT32, sums)} {RESULT}, const Fetched& fetched"
    with hooks.method(f"{'auto' if returns_last else 'void'} store", sizes, more) as point:
        writes = epilogue(*point)
        out.names.update({x: Text(f"fetched.{in_lane(x, name)}") for x, name in fetched.items()})
        if returns_last:
            run = Pointer("run", DType.FLOAT32)
            out.line(f"{lanes_type(run.dtype, sums)} {run.name};")
            out.emit([*writes[:-1], write(run, out.lane or 0, writes[-1].args[0])])
            out.line(f"return {run.name};")
        else:
            out.emit(writes)
    return taken
