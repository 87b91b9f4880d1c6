"""A product with one row of activations takes in more than other templates do.

It is bound by reading its weights, so every block can afford to compute the whole row for itself:
the norm before it becomes its prologue. And it can read any two weight rows together, so readers
that need two columns for a point (SwiGLU, a rotary embedding), or that each take a part of the
columns (Q, K and V), become its epilogue.

After this pass such a group has one outer axis, of units. Its `hooks` are the one or two columns
of a unit, whose sums reach the stores as the hooks `acc0` and `acc1`.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fuseline.compiler.fusion.group import RESULT, Group, Store, position
from fuseline.compiler.fusion.schedule import Schedule
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at
from fuseline.compiler.ir.graph import Op, Template, Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar


class OneRow(Template):
    """Marks a product whose kernel takes the prologue and the units of this pass."""

    def holds(self, row: Value) -> bool:
        """Whether a block has room for `row`. If not, it stays an operand, with no prologue."""
        del row
        return True


def _with_prologue(group: Group, schedule: Schedule) -> tuple[Group, list[Group]]:
    """The group with a prologue that fills a row of its own, and the group that this replaces."""
    x, *weights = group.operands
    row = Value(Op(), (), x.value.shape[2:], x.value.dtype)
    feeder = schedule.writer.get(x.base)
    only_as_row = x.is_dense() and x.base.size == row.size
    only_as_row = only_as_row and all(load.attr is not x.base for load in group.loads())

    def led_by(prologue: Group) -> Group:
        members = prologue.members + group.members
        return replace(group, prologue=prologue, operands=tuple(weights), members=members)

    if feeder and only_as_row and _can_repeat(feeder, x.base, schedule):
        store = feeder.stores[0]
        stores = [Store(at(row, x.base.offset(store.place.indices)), store.value)]
        fused = led_by(replace(feeder, outer=(), inner=feeder.axes, stores=stores))
        if schedule.fits(fused):
            return fused, [feeder]
    stores = [Store(at(row, x.value.axes[2]), sc.where(x.valid, x.load, 0))]
    return led_by(Group(row, (), stores, ix.only_vars(x.value.axes))), []


def _can_repeat(feeder: Group, row: Value, schedule: Schedule) -> bool:
    """Whether a group does nothing but make `row`, for one reader, in a pass or a few."""
    if not feeder.is_loop or feeder.writes() != [row] or feeder.stores[0].over:
        return False
    private = row not in schedule.results and len(schedule.readers[row]) == 1
    one_row = feeder.points == row.size
    return private and one_row and not feeder.has_folds and not (feeder.outer and feeder.inner)


def _unrollings(reader: Group) -> Iterator[Group]:
    """The reader, then the reader with each point doing both halves of some axis."""
    yield reader
    for axis in reversed(reader.outer):
        if axis.extent % 2 == 0:
            low = ix.axes([axis.extent // 2], "half")[0]
            halves = (reader.substituted({axis: low + half}) for half in (0, axis.extent // 2))
            outer = ix.only_vars(low if x is axis else x for x in reader.outer)
            yield replace(reader, outer=outer, stores=[s for half in halves for s in half.stores])


def _in_pairs(reader: Group, result: Value) -> tuple[Group, list[Scalar]] | None:
    """A form of `reader` in which each point loads two elements of `result`, and those loads."""
    if reader.is_loop and not reader.inner:
        for form in _unrollings(reader):
            loads = [load for load in form.loads() if load.attr is result]
            plain = all(not x.children and x.vars <= set(form.outer) for x in loads)
            safe = all(ix.within(position(x), result.size) for x in loads)
            if len(loads) == 2 and plain and safe:
                return form, loads
    return None


def _sum_of(group: Group, roots: list[Scalar], which: int, column: Index) -> list[Scalar]:
    """Parts of a group's epilogue, for the column that a unit has as its sum number `which`."""
    root, dtype = group.root, group.root.dtype.compute
    known = {sc.hook(RESULT, dtype, root.axes): sc.hook(f"{RESULT}{which}", dtype, ())}
    return sc.rewrite(roots, ix.bind(root.axes[2:], [column]), known=known)


def _parts(group: Group, schedule: Schedule) -> list[tuple[Group, list[Scalar]]]:
    """All the readers of a product in pairs, if together they need each column at most once."""
    store, readers = group.stores[0], schedule.consumers(group)
    plain = len(group.stores) == 1 and position(store.place) == group.root.axes[2]
    if not plain or store.over or store.target in schedule.results:
        return []
    made = {value for reader in readers for value in reader.writes()}
    independent = all(made.isdisjoint(reader.reads()) for reader in readers)
    parts = [part for reader in readers if (part := _in_pairs(reader, store.target))]
    columns = 2 * ix.total(form.points for form, _ in parts)
    fits = isinstance(columns, int) and ix.at_most(columns, store.target.size)
    complete = fits and len(parts) == len(readers)
    return parts if independent and complete else []


def _with_parts(group: Group, parts: list[tuple[Group, list[Scalar]]]) -> Group:
    """Every unit computes every part, at some point that exists, and stores its own."""
    counts = [form.points for form, _ in parts]
    (unit,) = ix.axes([ix.total(counts)], "unit")
    fused = replace(group, outer=ix.only_vars([unit]), stores=[], members=list(group.members))
    for n, (form, loads) in enumerate(parts):
        local = unit - ix.total(counts[:n])
        own = sc.inside([local], [counts[n]])
        point = ix.bind(form.outer, ix.unflatten(local % counts[n], [x.extent for x in form.outer]))
        columns = [ix.substitute(position(load), point) for load in loads]
        sums = {
            load: _sum_of(group, [group.stores[0].value], which, columns[which])[0]
            for which, load in enumerate(loads)
        }
        moved = form.rewritten(partial(sc.rewrite, mapping=point, known=sums))
        fused.stores += [replace(store, valid=store.valid & own) for store in moved.stores]
        ours = [sc.of_index(column) for column in columns]
        fused.hooks = [sc.where(own, a, b) for a, b in zip(ours, fused.hooks or ours, strict=True)]
        fused.members += form.members
    return fused


def fuse_one_row(group: Group, schedule: Schedule) -> None:
    assert isinstance(group.root.op, OneRow)
    parts, gone = _parts(group, schedule), schedule.consumers(group)
    time = schedule.slot([group, *gone]) if parts else None
    if time is None or not schedule.fits(fused := _with_parts(group, parts)):
        column = group.root.axes[2]
        fused = group.rewritten(lambda roots: _sum_of(group, roots, 0, column))
        fused.hooks, gone, time = [sc.of_index(column)], [], schedule.time[group]
    held = group.root.op.holds(group.operands[0].value)
    fused, feeders = _with_prologue(fused, schedule) if held else (fused, [])
    schedule.replace([group, *gone, *feeders], fused, time)
