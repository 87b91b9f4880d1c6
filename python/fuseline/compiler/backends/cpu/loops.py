"""Loops on a CPU. A task is a few rows, or a piece of a long one, in vectors with a scalar tail."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from fuseline.compiler.backends.nest import Nest, Phases, extent, numbered
from fuseline.compiler.backends.render import Renderer
from fuseline.compiler.backends.rows import reduce_row
from fuseline.compiler.backends.syntax import c_type
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.index import Index, Var
from fuseline.compiler.ir.scalar import Scalar

_TASK_WORK = 1 << 15  # operations on elements: less is not worth handing to another thread
_LONGEST_SUM = 256  # terms that one float takes in a row before its rounding errors show
_KEPT_FLOATS = 1 << 14  # on the stack, for the parts of a row that a later pass needs
_ABREAST = (4, 5, 3, 2)  # counts of vectors, the best first


def _strips(
    out: Renderer, size: Index, lanes: int, abreast: int, body: Callable[..., None], piece: int = 0
) -> None:
    """Call `body` on the vectors of an axis and each element left over, or on one `piece`."""
    while lanes > max(ix.upper(size), 1):
        lanes //= 2
    width = abreast * lanes
    whole = size // width
    start, end = "0", out.index(whole).code
    if piece:
        start, end = (
            f"piece * {piece // width}",
            f"fl::minimum<int64_t>((piece + 1) * {piece // width}, {end})",
        )
    lane = out.use_lanes(lanes)
    with out.loop(strip := Var("strip", whole), start, end):
        body(*(strip * width + n * lanes + lane for n in range(abreast)))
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


def _conditions(node: Scalar) -> set[Scalar]:
    return {x for arg in node.args for x in _conditions(arg)} if node.op == "and" else {node}


def _guarded_once(node: Scalar) -> Scalar:
    """A guarded read gives zero already where padding would."""
    if node.op != "where" or node.args[1].op != "read":
        return node
    condition, read, other = node.args
    same = _conditions(condition) == _conditions(read.args[0])
    return read if same and other is sc.const(0, other.dtype) else node


def _abreast(statements: Sequence[Scalar], size: Index, lanes: int) -> int:
    """The vectors to take at a time: several for a fold, whose every step waits for the last."""
    if not any(node.op == "fold" for node in sc.walk(statements)):
        return 1
    return next((n for n in _ABREAST if size % (n * lanes) == 0), 1)


def write_loops(out: Renderer, nest: Nest, lanes: int) -> Index:
    """The body of a kernel, given `begin` and `end`. Returns the number of tasks."""
    nest.writes = sc.rewrite(nest.writes, change=_guarded_once)
    if ix.upper(extent(nest.inner)) > _LONGEST_SUM * (lanes if nest.lanes_inside else 1):
        nest.writes = sc.rewrite(nest.writes, change=_summed_in_double)
    axis = None if nest.lanes_inside else nest.lane_axis
    leading = [var for var in nest.outer if var is not axis]
    points = max(_TASK_WORK // (_work(nest) * max(ix.upper(extent(nest.inner)), 1)), 1)
    length = max(ix.upper(axis.extent), 1) if axis else 1
    abreast = _abreast(nest.writes, axis.extent, lanes) if axis and not nest.inner else 1
    piece = ix.round_up(points, abreast * lanes) if length > points else 0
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
            _write_row(out, nest, [point], lanes)
        else:
            if not nest.inner:
                out.hoist(sc.rewrite(nest.writes, point))

            def rows(*indices: Index) -> None:
                _write_row(out, nest, [{**point, axis: i} for i in indices], lanes)

            _strips(out, axis.extent, lanes, abreast, rows, piece)
    return ix.ceil_div(units, per_task)


def _write_row(out: Renderer, nest: Nest, points: list[dict[Var, Index]], lanes: int) -> None:
    """There are several `points` only where there is no reduction."""
    phases = Phases.of(nest)
    phases.row_writes = [x for point in points for x in sc.rewrite(phases.row_writes, point)]
    phases.passes = [sc.rewrite(statements, points[0]) for statements in phases.passes]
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
        def at(last: Index) -> list[Scalar]:
            position = ix.flatten([*nest.inner[:-1], last], [var.extent for var in nest.inner])
            return sc.rewrite(statements, {nest.inner[-1]: last, slot: position})

        def emit(*indices: Index) -> None:
            out.emit([x for index in indices for x in at(index)])

        with ExitStack() as loops:
            out.hoist(statements)
            for var in nest.inner[: -1 if nest.lanes_inside else None]:
                loops.enter_context(out.loop(var))
            if nest.lanes_inside:
                size = nest.inner[-1].extent
                _strips(out, size, lanes, _abreast(statements, size, lanes), emit)
            else:
                out.emit(statements)

    reduce_row(out, phases, lanes, lanes_inside=nest.lanes_inside, run_pass=run_pass)
