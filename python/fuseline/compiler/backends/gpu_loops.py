"""Loops on a GPU. A team of threads takes each row, and each thread moves 16 bytes at a time."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from fuseline.compiler.backends.arguments import write
from fuseline.compiler.backends.nest import Nest, Phases, extent, numbered
from fuseline.compiler.backends.render import Renderer
from fuseline.compiler.backends.rows import reduce_row
from fuseline.compiler.backends.syntax import c_type
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.index import Index, Var
from fuseline.compiler.ir.scalar import Scalar

WARP = 32
_ACCESS_BYTES = 16
_MOST_LANES = 8
_MOST_TRIPS = 8  # a thread with more strips than this loops over them, and keeps none
_KEPT_FLOATS = 96  # registers that a thread may spend on its part of a row
_BUSY_THREADS = 1 << 17  # enough to fill the device


@dataclass(frozen=True)
class Launch:
    blocks: Index
    threads: int
    shares_block: bool  # whether it needs `scratch`, for a team of several warps


def _lanes(nest: Nest) -> int:
    axis = nest.lane_axis
    folds = (x for x in sc.walk(nest.writes) if x.op == "fold")
    if axis is None or any(axis in count.vars for x in folds for count in x.args[1:]):
        return 1  # lanes whose loops differ in length would take turns
    if not nest.inner and any(x.op in ("sin", "cos") for x in sc.walk(nest.writes)):
        return 1  # and so would these, which branch
    sizes = [x.attr.dtype.itemsize for x in nest.accesses() if ix.stride(x.indices[0], axis) == 1]
    lanes = min(_ACCESS_BYTES // min(sizes, default=_ACCESS_BYTES), _MOST_LANES)
    while axis.extent % lanes != 0:
        lanes //= 2
    return lanes


def _team(rows: int, strips: int, *, lanes_inside: bool) -> int:
    """As many threads as a row has strips, but fewer when the rows alone fill the device."""
    widest = 1024 if lanes_inside else WARP if rows * WARP >= _BUSY_THREADS // 16 else 256
    team = min(1 << max(strips - 1, 0).bit_length(), widest)
    fewest = min(team, max(WARP, strips // _MOST_TRIPS * 2)) if lanes_inside else 1
    while team // 2 >= fewest and rows * team > _BUSY_THREADS:
        team //= 2
    warps = -(-strips // WARP)
    return -(-warps // -(-strips // team)) * WARP if team > WARP else team


def _plain_reads(statements: Sequence[Scalar]) -> list[Scalar]:
    """The reads that depend on no other, and are in no fold."""
    nodes = sc.walk(statements)
    bound = {var for x in nodes if x.op == "fold" for var in x.attr[1]}
    return [
        x for x in nodes if x.op == "read" and x.children == (sc.TRUE,) and x.vars.isdisjoint(bound)
    ]


def _early_reads(statements: Sequence[Scalar]) -> list[Scalar]:
    """Weights can be read while the kernel before is still running."""
    return [x for x in _plain_reads(statements) if x.attr.is_weight]


def write_loops(out: Renderer, nest: Nest, wait: str) -> Launch:
    """The body of a kernel, given `block` and `worker`. `wait` must come before mutable memory."""
    lanes, inside = _lanes(nest), nest.lanes_inside
    rows = extent(nest.outer) // (1 if inside else lanes)
    strips = extent(nest.inner) // (lanes if inside else 1)
    team = _team(ix.usual(rows), ix.upper(strips), lanes_inside=inside)
    threads = team if team > WARP else 128 if ix.usual(rows) * team > _BUSY_THREADS // 8 else 64
    per_block, last = threads // team, out.index(rows - 1).code
    first = f"{c_type(out.index_type)}(block)" if out.index_type.itemsize == 8 else "block"
    position = (
        first if per_block == 1 else f"{first} * {per_block} + worker" + f" / {team}" * (team > 1)
    )
    if rows % per_block != 0:
        # Spare threads repeat the last row if shuffles need them, and leave if not.
        wanted = out.declare("wanted", rows + per_block, position)
        position = "wanted" if team == 1 else f"wanted < {last} ? wanted : {last}"
        if team == 1:
            out.line(f"if (wanted > {last}) return;")
        elif any(x.attr.access == "rw" for x in nest.writes):  # or it could be updated twice
            nest.writes = [
                write(x.attr, x.indices[0], x.args[0], x.args[1] & sc.below(wanted, rows))
                for x in nest.writes
            ]
    row = out.declare("row", rows, position)
    lane = out.use_lanes(lanes)
    point = numbered(nest.outer, row if inside else row * lanes + lane)

    phases = Phases.of(nest)
    phases.row_writes = sc.rewrite(phases.row_writes, point)
    phases.passes = [sc.rewrite(statements, point) for statements in phases.passes]
    if nest.inner:
        _write_rows(out, nest, phases, wait, lanes, team)
    else:
        out.hoist(_early_reads(phases.row_writes))
        if wait:
            out.line(wait)
        out.emit(phases.row_writes)
    return Launch(ix.ceil_div(rows, per_block), threads, team > WARP)


def write_block_row(out: Renderer, nest: Nest, wait: str, threads: int) -> None:
    """One row by a whole block, given `worker`: the prologue of a template."""
    lanes = _lanes(nest)
    out.use_lanes(lanes)
    _write_rows(out, nest, Phases.of(nest), wait, lanes, threads)


def _write_rows(
    out: Renderer, nest: Nest, phases: Phases, wait: str, lanes: int, team: int
) -> None:
    inside = nest.lanes_inside
    width = lanes if inside else 1
    strips = extent(nest.inner) // width
    trips = -(-ix.upper(strips) // team)
    out.declare("member", team, f"worker % {team}")
    slot, trip, strip = Var("slot", trips * lanes), Var("trip", trips), Var("strip", strips)
    lane = (out.lane or 0) if inside else 0
    point = {**numbered(nest.inner, strip * width + lane), slot: trip * lanes + lane}

    def run_pass(statements: Sequence[Scalar]) -> None:
        statements = sc.rewrite(statements, point)
        out.hoist(statements)
        if trips > _MOST_TRIPS:
            if out.dialect.unroll:
                out.line(f"{out.dialect.unroll} 4")
            with out.loop(strip, "member", step=team):
                out.emit(statements)
            return
        with out.loop(trip, unroll=True):
            out.declare("strip", strips, f"trip * {team} + member")
            with (
                nullcontext()
                if strips == trips * team
                else out.block(f"if (strip < {out.index(strips).code})")
            ):
                out.emit(statements)

    early: list[Scalar] = []
    if inside and trips <= _MOST_TRIPS:
        most = _KEPT_FLOATS // (trips * lanes)
        reads = _early_reads([x for statements in phases.passes for x in statements])
        early = [x for x in reads if not x.vars.isdisjoint(nest.inner)][: max(most - 2, 0)]
        if trips > 1 and all(x.op == "write" for x in phases.passes[0]):
            # All reads first, as none can pass an earlier trip's write.
            phases.passes.insert(0, _plain_reads(phases.passes[0]))
        phases.passes.insert(0, early)
        phases.keep(nest.inner, slot, most, reads=True)
        early = phases.passes.pop(0)
        for array in phases.kept:
            out.line(f"{c_type(array.dtype)} {array.name}[{trips * lanes}];")
    if early:
        run_pass(early)
    if wait:
        out.line(wait)

    def share(total: str, combiner: str) -> str:
        scratch = ", scratch" * (team > WARP)
        return total if team == 1 else f"fl::team_reduce<{team}>({total}, {combiner}{scratch})"

    def as_leader() -> AbstractContextManager[None]:
        return nullcontext() if team == 1 else out.block("if (member == 0)")

    reduce_row(
        out, phases, lanes, lanes_inside=inside, run_pass=run_pass, share=share, as_leader=as_leader
    )
