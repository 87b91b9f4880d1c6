"""A product with a few rows of activations takes in more than other templates do.

It is bound by reading its weights, so every block can afford to compute the whole rows for itself:
the norm before it becomes its prologue. And it can read any two weight rows together, so readers
that need two columns for a point (SwiGLU, a rotary embedding), or that each take a part of the
columns (Q, K and V, or a gate), become its epilogue. heads.py has those that need more.

After this pass such a group's outer axes are its `row_axis` and its units. Its `hooks` are the one
or two columns of a unit, whose sums reach the stores as the hooks `acc0` and `acc1`.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import ClassVar

from fuseline.compiler.fusion.group import RESULT, Group, Store, position
from fuseline.compiler.fusion.heads import with_heads
from fuseline.compiler.fusion.schedule import Schedule
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at
from fuseline.compiler.ir.graph import Local, Template, Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.operand import Operand
from fuseline.compiler.ir.scalar import Scalar

Part = tuple[Group, dict[Scalar, Index]]  # a reader, and the column of each of its loads


class FewRowProduct(Template):
    """Marks a product whose kernel takes the prologue and the units of this pass."""

    run: ClassVar[int] = 1  # units in a row whose columns must be neighbours, from a multiple of it
    takes_heads: ClassVar[bool] = False

    def holds(self, x: Value) -> bool:
        """Whether a block has room for a row. If not, `x` stays an operand, with no prologue."""
        del x
        return True

    def reads_in_place(self, x: Operand) -> bool:
        """Whether it needs no prologue just to copy `x`."""
        del x
        return False


def row_axis(group: Group) -> Index:
    return ix.axes(group.root.shape[1:2], "row")[0]


def unit_axis(group: Group) -> Index:
    return next((x for x in group.outer if x is not row_axis(group)), 0)


def _with_prologue(group: Group, schedule: Schedule) -> tuple[Group, list[Group]]:
    """The group with a prologue that fills a row of its own, and the group that this replaces."""
    assert isinstance(group.root.op, FewRowProduct)
    (x, *weights), row = group.operands, row_axis(group)
    own = Value(Local("x"), (), x.value.shape[2:], x.value.dtype)
    feeder = schedule.writer.get(x.base)
    only_as_rows = x.is_dense() and x.base.size == x.value.size
    only_as_rows = only_as_rows and all(load.attr is not x.base for load in group.loads())

    def led_by(prologue: Group) -> Group:
        members = prologue.members + group.members
        return replace(group, prologue=prologue, operands=tuple(weights), members=members)

    if feeder and only_as_rows and (form := _repeatable(feeder, x.base, row, own.size, schedule)):
        store = form.stores[0]
        stores = [Store(at(own, x.base.offset(store.place.indices) - row * own.size), store.value)]
        fused = led_by(replace(form, outer=(), inner=form.axes, stores=stores))
        if schedule.fits(fused):
            return fused, [feeder]
    if group.root.op.reads_in_place(x):
        return group, []
    stores = [Store(at(own, x.value.axes[2]), sc.where(x.valid, x.load, 0))]
    copy = Group(own, (), stores, ix.only_vars(x.value.axes[2:]))
    return led_by(copy.substituted(ix.bind(x.value.axes[1:2], [row]))), []


def _repeatable(
    feeder: Group, x: Value, row: Index, depth: Index, schedule: Schedule
) -> Group | None:
    """One row of a group that does nothing but make `x`, for one reader, in a pass or a few."""
    if not feeder.is_loop or feeder.writes() != [x] or feeder.stores[0].over or feeder.has_folds:
        return None
    private = x not in schedule.results and len(schedule.readers[x]) == 1
    form = feeder.along(x.offset(feeder.stores[0].place.indices), row, depth)
    whole = form and form.points == depth and not (form.outer and form.inner)
    return form if private and whole else None


def _unrollings(reader: Group) -> Iterator[Group]:
    """The reader, then the reader with each point doing both halves of some axis."""
    yield reader
    for axis in reversed(reader.outer):
        if axis.extent % 2 == 0:
            low = ix.axes([axis.extent // 2], "half")[0]
            halves = (reader.substituted({axis: low + half}) for half in (0, axis.extent // 2))
            outer = ix.only_vars(low if x is axis else x for x in reader.outer)
            yield replace(reader, outer=outer, stores=[s for half in halves for s in half.stores])


def _in_runs(form: Group, column: Index, run: int) -> bool:
    if run == 1 or form.points % run != 0:
        return run == 1
    first, step = ix.axes([form.points // run, run], "run")
    point = ix.unflatten(first * run + step, [x.extent for x in form.outer])
    start = ix.substitute(column, ix.bind(form.outer, point)) - step
    return step not in ix.variables(start) and start % run == 0


def _are_neighbours(form: Group, columns: list[Index]) -> bool:
    point = ix.flatten(form.outer, [x.extent for x in form.outer])
    return columns == [2 * point, 2 * point + 1]


def is_interleaved(group: Group) -> bool:
    """Whether unit `u` has the columns `2 u` and `2 u + 1`."""
    return group.hooks == [sc.of_index(2 * unit_axis(group) + n) for n in (0, 1)]


def _in_pairs(reader: Group, group: Group, *, is_alone: bool) -> Part | None:
    """A row of `reader` in a form in which each point loads two columns, and those loads."""
    assert isinstance(group.root.op, FewRowProduct)
    result, row, width = group.stores[0].target, row_axis(group), group.root.shape[2]
    if not reader.is_loop or reader.inner:
        return None
    first = next((x for x in reader.loads() if x.attr is result), None)
    own = None if first is None else reader.along(position(first), row, width)
    for form in _unrollings(own) if own else ():
        loads = [load for load in form.loads() if load.attr is result]
        columns = {x: position(x) - row * width for x in loads if not x.children}
        plain = all(ix.variables(x) <= set(form.outer) for x in columns.values())
        safe = plain and all(ix.within(x, width) for x in columns.values())
        if len(loads) == len(columns) == 2 and safe:
            columns = dict(sorted(columns.items(), key=lambda x: ix.lower(x[1])))
            in_runs = all(_in_runs(form, x, group.root.op.run) for x in columns.values())
            suits = in_runs or (is_alone and _are_neighbours(form, [*columns.values()]))
            return (form, columns) if suits else None
    return None


def _sum_of(group: Group, roots: list[Scalar], which: int, column: Index) -> list[Scalar]:
    """Parts of a group's epilogue, for the column that a unit has as its sum number `which`."""
    root, dtype = group.root, group.root.dtype.compute
    known = {sc.hook(RESULT, dtype, root.axes): sc.hook(f"{RESULT}{which}", dtype, ())}
    return sc.rewrite(roots, ix.bind(root.axes[1:], [row_axis(group), column]), known=known)


def _has_own_result(group: Group, schedule: Schedule) -> bool:
    """Whether it only stores its columns as they come, and only for other groups."""
    store, root = group.stores[0], group.root
    plain = len(group.stores) == 1 and position(store.place) == ix.flatten(root.axes, root.shape)
    return plain and not store.over and store.target not in schedule.results


def _parts(group: Group, schedule: Schedule) -> list[Part]:
    """All the readers of a product in pairs, if together they need each column at most once."""
    readers = schedule.consumers(group)
    made = {value for reader in readers for value in reader.writes()}
    independent = all(made.isdisjoint(reader.reads()) for reader in readers)
    found = (_in_pairs(reader, group, is_alone=len(readers) == 1) for reader in readers)
    parts = [part for part in found if part]
    columns = 2 * ix.total(form.points for form, _ in parts)
    fits = isinstance(columns, int) and ix.at_most(columns, group.root.shape[2])
    complete = fits and len(parts) == len(readers)
    return parts if independent and complete else []


def _with_parts(group: Group, parts: list[Part]) -> Group:
    """Every unit computes every part, at some point that exists, and stores its own."""
    counts = [form.points for form, _ in parts]
    (unit,) = ix.axes([ix.total(counts)], "unit")
    outer = ix.only_vars([row_axis(group), unit])
    fused = replace(group, outer=outer, stores=[], members=list(group.members))
    for n, (form, loads) in enumerate(parts):
        local = unit - ix.total(counts[:n])
        own = sc.inside([local], [counts[n]])
        point = ix.bind(form.outer, ix.unflatten(local % counts[n], [x.extent for x in form.outer]))
        columns = [ix.substitute(column, point) for column in loads.values()]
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


def _over_range(reader: Group, plain: Group) -> list[Store] | None:
    """The stores of a reader whose points take the columns of some range, each its own."""
    own, row, unit = plain.stores[0], row_axis(plain), unit_axis(plain)
    loads = [x for x in reader.loads() if x.attr is own.target]
    checks = any(x.op == "check" for x in sc.walk(reader.expressions()))
    if not reader.is_loop or reader.inner or checks or len(loads) != 1 or loads[0].children:
        return None
    width = plain.root.shape[2]
    if (form := reader.along(position(loads[0]), row, width)) is None or form.has_folds:
        return None
    (load,) = (x for x in form.loads() if x.attr is own.target)
    column, count = position(load) - row * width, form.points
    start = ix.substitute(column, dict.fromkeys(form.outer, 0))
    if not (isinstance(start, int) and isinstance(count, int) and ix.within(column, width)):
        return None
    if (point := ix.invert(column - start, form.outer, (unit - start) % count)) is None:
        return None
    moved = form.rewritten(partial(sc.rewrite, mapping=point, known={load: own.value}))
    return [replace(x, valid=x.valid & sc.inside([unit - start], [count])) for x in moved.stores]


def _with_ranges(plain: Group, group: Group, schedule: Schedule) -> tuple[Group, list[Group]]:
    """With the readers that each take some columns as they come. Others find them stored."""
    fused, gone = plain, list[Group]()
    for reader in schedule.consumers(group):
        made = {value for x in gone for value in x.writes()}
        if not made.isdisjoint(reader.reads()) or fused.clashes_with(reader):
            continue
        if schedule.slot([group, *gone, reader]) is not None and (
            stores := _over_range(reader, plain)
        ):
            members = fused.members + reader.members
            fused = replace(fused, stores=fused.stores + stores, members=members)
            gone.append(reader)
    if gone and gone == schedule.consumers(group):
        fused = replace(fused, stores=fused.stores[1:])
    return fused, gone


def _with_readers(group: Group, schedule: Schedule) -> Iterator[tuple[Group, list[Group]]]:
    """Ways to take its readers in, each with the groups that it replaces."""
    assert isinstance(group.root.op, FewRowProduct)
    row, (column,) = row_axis(group), ix.axes(group.root.shape[2:], "unit")

    def by_column(form: Group) -> Group:
        return replace(form, outer=ix.only_vars([row, column]), hooks=[sc.of_index(column)])

    if _has_own_result(group, schedule):
        if parts := _parts(group, schedule):
            yield _with_parts(group, parts), schedule.consumers(group)
        if group.root.op.takes_heads and (found := with_heads(group, row, schedule)):
            yield by_column(found[0]), found[1]
    plain = by_column(group.rewritten(lambda roots: _sum_of(group, roots, 0, column)))
    if _has_own_result(group, schedule):
        yield _with_ranges(plain, group, schedule)
    yield plain, []


def fuse_few_rows(group: Group, schedule: Schedule) -> None:
    assert isinstance(group.root.op, FewRowProduct)
    for fused, gone in _with_readers(group, schedule):
        time = schedule.slot([group, *gone]) if gone else schedule.time[group]
        if time is not None and (not gone or schedule.fits(fused)):
            held = group.root.op.holds(group.operands[0].value)
            whole, feeders = _with_prologue(fused, schedule) if held else (fused, [])
            schedule.replace([group, *gone, *feeders], whole, time)
            return
