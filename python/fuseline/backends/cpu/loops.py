"""Loops on a CPU. A task is a few rows, or a piece of a long one, in vectors with a scalar tail."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from fuseline.backends.nest import Nest, Phases, extent, numbered
from fuseline.backends.render import Renderer
from fuseline.backends.rows import reduce_row
from fuseline.backends.syntax import c_type
from fuseline.ir import index as ix
from fuseline.ir import scalar as sc
from fuseline.ir.dtype import DType
from fuseline.ir.index import Index, Var
from fuseline.ir.scalar import Scalar

_TASK_WORK = 1 << 15  # operations on elements: less is not worth handing to another thread
_LONGEST_SUM = 256  # terms that one float takes in a row before its rounding errors show
_KEPT_FLOATS = 1 << 14  # on the stack, for the parts of a row that a later pass needs


def _strips(
    out: Renderer, size: Index, lanes: int, body: Callable[[Index], None], piece: int = 0
) -> None:
    """Call `body` for each vector of an axis and each element left over, or for one `piece`."""
    while lanes > max(ix.upper(size), 1):
        lanes //= 2
    whole = size // lanes
    start, end = "0", out.index(whole).code
    if piece:
        start, end = (
            f"piece * {piece // lanes}",
            f"fl::minimum<int64_t>((piece + 1) * {piece // lanes}, {end})",
        )
    lane = out.use_lanes(lanes)
    with out.loop(strip := Var("strip", whole), start, end):
        body(strip * lanes + lane)
    if size % lanes != 0:
        out.use_lanes(1)
        start, end = out.index(whole * lanes).code, out.index(size).code
        end = f"fl::minimum<int64_t>((piece + 1) * {piece}, {end})" if piece else end
        with out.loop(rest := Var("rest", size), start, end):
            body(rest)


def _work(nest: Nest) -> int:
    """Roughly the operations that one point takes."""
    nodes = sc.walk(nest.writes)
    windows = sum(ix.upper(extent(node.attr[1])) for node in nodes if node.op == "fold")
    return max(len(nodes) // 4, 1) * max(windows, 1)


def _summed_in_double(node: Scalar) -> Scalar:
    if (node.op, node.attr, node.dtype) != ("total", "add", DType.FLOAT32):
        return node
    terms = (sc.cast(node.args[0], DType.FLOAT64),)
    return sc.cast(sc.make("total", DType.FLOAT64, terms, attr="add"), DType.FLOAT32)


def write_loops(out: Renderer, nest: Nest, lanes: int) -> Index:
    """The body of a kernel, given `begin` and `end`. Returns the number of tasks."""
    if ix.upper(extent(nest.inner)) > _LONGEST_SUM * (lanes if nest.lanes_inside else 1):
        nest.writes = sc.rewrite(nest.writes, change=_summed_in_double)
    axis = None if nest.lanes_inside else nest.lane_axis
    leading = [var for var in nest.outer if var is not axis]
    points = max(_TASK_WORK // (_work(nest) * max(ix.upper(extent(nest.inner)), 1)), 1)
    length = max(ix.upper(axis.extent), 1) if axis else 1
    piece = -(-points // lanes) * lanes if length > points else 0
    pieces = ix.ceil_div(axis.extent, piece) if axis and piece else 1
    units, per_task = extent(leading) * pieces, max(points // length, 1)

    start, end = "begin", "end"
    if per_task > 1:
        start, end = (
            f"begin * {per_task}",
            f"fl::minimum<int64_t>(end * {per_task}, {out.index(units).code})",
        )
    with out.loop(unit := Var("unit", units), start, end):
        if piece:
            out.declare("piece", pieces, out.index(unit % pieces).code)
        point = numbered(leading, unit // pieces)
        if axis is None:
            _write_row(out, nest, point, lanes)
        else:
            if not nest.inner:
                out.hoist(sc.rewrite(nest.writes, point))
            _strips(
                out,
                axis.extent,
                lanes,
                lambda i: _write_row(out, nest, {**point, axis: i}, lanes),
                piece,
            )
    return ix.ceil_div(units, per_task)


def _write_row(out: Renderer, nest: Nest, point: dict[Var, Index], lanes: int) -> None:
    phases = Phases.of(nest)
    phases.row_writes = sc.rewrite(phases.row_writes, point)
    phases.passes = [sc.rewrite(statements, point) for statements in phases.passes]
    length = max(ix.upper(extent(nest.inner)), 1)
    slot = Var("slot", length)
    if nest.lanes_inside:
        while lanes > max(ix.upper(nest.inner[-1].extent), 1):
            lanes //= 2
        phases.keep(nest.inner, slot, _KEPT_FLOATS // length, reads=False)
        for array in phases.kept:
            out.line(f"alignas(64) {c_type(array.dtype)} {array.name}[{length}];")
    else:
        lanes = ix.upper(out.lane.extent) if out.lane else 1

    def run_pass(statements: Sequence[Scalar]) -> None:
        def at(last: Index) -> None:
            position = ix.flatten([*nest.inner[:-1], last], [var.extent for var in nest.inner])
            out.emit(sc.rewrite(statements, {nest.inner[-1]: last, slot: position}))

        with ExitStack() as loops:
            out.hoist(statements)
            for var in nest.inner[: -1 if nest.lanes_inside else None]:
                loops.enter_context(out.loop(var))
            if nest.lanes_inside:
                _strips(out, nest.inner[-1].extent, lanes, at)
            else:
                out.emit(statements)

    reduce_row(out, phases, lanes, lanes_inside=nest.lanes_inside, run_pass=run_pass)
