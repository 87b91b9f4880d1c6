"""The hooks through which the CPU's templates hand their results on."""

from collections.abc import Callable

from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.syntax import lanes_type
from fuseline.compiler.fusion.group import RESULT
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.index import Index

SUMS = f"{lanes_type(DType.FLOAT32, 'N')} {RESULT}"


def by_width(hooks: Hooks, size: Index, lanes: int, body: Callable[[int], None]) -> None:
    """A hook is called with a whole vector or with one element."""
    if ix.upper(size) >= lanes:
        with hooks.out.block(f"if constexpr (N == {lanes})"):
            body(lanes)
    if size % lanes != 0 or all(x.op != "swap" for x in sc.walk(hooks.writes)):
        with hooks.out.block("if constexpr (N == 1)"):
            body(1)


def write_results(hooks: Hooks, lanes: int, *, gathered: bool) -> None:
    """A GEMM's `store`, and its `filled` if it is gathered."""
    batches, rows, columns = hooks.group.root.shape
    if gathered:
        with hooks.method("int64_t filled", {"batch": batches}) as (b,):
            hooks.give(hooks.chosen(b, 1))
    sizes = {"batch": batches, "m": rows, "n": columns}
    with hooks.method("void store", sizes, SUMS, "int N") as (b, m, n):

        def store(width: int) -> None:
            hooks.out.emit(hooks.epilogue((b, m, hooks.across(n, width, RESULT, RESULT))))

        by_width(hooks, columns, lanes, store)
