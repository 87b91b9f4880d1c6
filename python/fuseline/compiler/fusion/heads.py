"""The epilogue of a product with few rows whose readers need a whole head at once.

Norms on Q and K are such readers, and so is a rotary embedding of a part of each head. Each
becomes a stage, which runs on the heads that it covers. What one stage leaves for the next stays
in a local array, and the first of these has the sums.

A stage is a group whose outer axis, if it has one, is its heads. Its hook is the first of them.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fuseline.compiler.fusion.group import RESULT, Group, Store, position
from fuseline.compiler.fusion.schedule import Schedule
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Local, Value
from fuseline.compiler.ir.index import Index, Var
from fuseline.compiler.ir.scalar import Scalar

_SIZES = range(16, 385, 16)  # of a head, which may have Q, K and V side by side


class _Held(NamedTuple):
    """A value `[row, head, length]`, of which the local array has one row of one head."""

    array: Value
    first: int  # of the product's heads
    heads: int
    length: int


def head_size(group: Group) -> int:
    return ix.upper(next(x.attr.size for x in group.loads() if isinstance(x.attr.op, Local)))


def local_arrays(group: Group) -> list[str]:
    stored = (x.target.op for x in group.stores)
    return ["sums", *(x.name for x in stored if isinstance(x, Local))]


def _uses(group: Group, grid: dict[Var, Any]) -> dict[Scalar, Any]:
    """For each expression, the points of `grid` at which no `where` is sure to discard it."""

    def may_be(condition: Scalar, wanted: bool) -> Any:
        if condition.op == "and":
            each = [may_be(x, wanted) for x in condition.args]
            return each[0] & each[1] if wanted else each[0] | each[1]
        if condition.op != "nonnegative" or not _is_over(condition.indices[0], grid):
            return True
        return (ix.evaluate(condition.indices[0], grid) >= 0) == wanted

    used: dict[Scalar, Any] = dict.fromkeys(group.expressions(), True)
    for node in reversed(sc.walk(group.expressions())):
        for n, child in enumerate(node.children):
            chosen = may_be(node.args[0], n == 1) if node.op == "where" and n else True
            used[child] = used.get(child, False) | (used[node] & chosen)
    return used


def _is_over(index: Index, grid: dict[Var, Any]) -> bool:
    return all(x in grid or isinstance(x, ix.Sum | ix.Binary) for x in ix.walk(index))


class _Stages:
    def __init__(self, group: Group, row: Index, size: int, schedule: Schedule) -> None:
        self.group, self.row, self.size, self.schedule = group, row, size, schedule
        self.product, heads = group.stores[0].target, ix.upper(group.root.shape[2]) // size
        self.held = {self.product: _Held(self._array("sums"), 0, heads, size)}
        self.stages: dict[Group, Group] = {}

    def _array(self, name: str) -> Value:
        return Value(Local(name), (), (self.size,), DType.FLOAT32)

    def gather(self) -> bool:
        """Takes every reader of a value that is held, in order."""
        while waiting := {x for y in self.held for x in self.schedule.readers[y]} - set(
            self.stages
        ):
            reader = min(waiting, key=self.schedule.time.__getitem__)
            if (stage := self._stage(reader)) is None:
                return False
            self.stages[reader] = stage
        made = {value for stage in self.stages.values() for value in stage.writes()}
        return all(
            (made | {*self.held}).isdisjoint(stage.reads()) for stage in self.stages.values()
        )

    def _in_row(self, load: Scalar, held: _Held) -> Index:
        return position(load) - self.row * held.heads * held.length

    def _by_head(self, reader: Group) -> Group | None:
        """With its heads as its only outer axis."""
        load = next((x for x in reader.loads() if x.attr in self.held), None)
        if load is None or not reader.is_loop or reader.has_folds:
            return None
        held = self.held[load.attr]
        if (form := reader.along(position(load), self.row, held.heads * held.length)) is None:
            return None

        def stepping(form: Group, step: int) -> list[Var]:
            own = next(x for x in form.loads() if x.attr is load.attr)
            return [x for x in form.outer if ix.stride(position(own), x) == step]

        for axis in stepping(form, 1):
            if axis.extent % held.length == 0 and ix.lower(axis.extent) > held.length > 1:
                form = form.split(axis, held.length)
        heads = tuple(stepping(form, held.length)[:1])
        rest = tuple(x for x in form.outer if x not in heads)
        static = all(isinstance(x.extent, int) for x in form.axes)
        usable = static and not (rest and form.inner)
        return replace(form, outer=heads, inner=form.inner or rest) if usable else None

    def _stage(self, reader: Group) -> Group | None:
        if (form := self._by_head(reader)) is None:
            return None
        head: Index = form.outer[0] if form.outer else 0
        count = ix.upper(head) + 1
        extents = [ix.upper(x.extent) for x in form.inner]
        grid = dict(zip(form.inner, np.indices(extents), strict=True))
        uses, known, firsts = _uses(form, grid), {}, set()
        for load in (x for x in form.loads() if x.attr in self.held):
            held = self.held[load.attr]
            offset = self._in_row(load, held) - head * held.length
            if not _is_over(offset, grid):
                return None
            heads = np.broadcast_to(ix.evaluate(offset, grid) // held.length, extents)
            found = {*heads[np.broadcast_to(uses[load], extents)].tolist()}
            if any(not 0 <= x <= held.heads - count for x in found):
                return None  # as in a concatenation, it has heads that no block would take
            firsts |= {held.first + x for x in found}
            known[load] = self._read(load, held, offset - min(found, default=0) * held.length)
        if len(firsts) != 1:
            return None
        stage = form.rewritten(partial(sc.rewrite, known=known))
        stage.hooks = [sc.const(first := firsts.pop(), DType.INT32)]
        stage.stores = [self._kept(x, head, first, count, grid) for x in stage.stores]
        return stage

    def _read(self, load: Scalar, held: _Held, element: Index) -> Scalar:
        if load.attr is not self.product:
            return at(held.array, element)
        root = self.group.root
        known = {sc.hook(RESULT, DType.FLOAT32, root.axes): at(held.array, element)}
        point = ix.bind(root.axes[1:], [self.row, self._in_row(load, held)])
        return sc.rewrite([self.group.stores[0].value], point, known=known)[0]

    def _kept(
        self, store: Store, head: Index, first: int, count: int, grid: dict[Var, Any]
    ) -> Store:
        """In a local array, if only loops read it."""
        target, readers = store.target, self.schedule.readers[store.target]
        length = target.size // (self.group.root.shape[1] * count)
        private = not store.over and target not in self.schedule.results
        fits = isinstance(length, int) and 0 < length <= self.size
        if not (private and fits and target.dtype.compute is DType.FLOAT32):
            return store
        held = _Held(self._array(f"local{len(self.held)}"), first, count, ix.upper(length))
        element = self._in_row(store.place, held) - head * length
        if not (
            all(x.is_loop for x in readers)
            and _is_over(element, grid)
            and ix.within(element, length)
        ):
            return store
        self.held[target] = held
        return replace(store, place=at(held.array, element))


def with_heads(group: Group, row: Index, schedule: Schedule) -> tuple[Group, list[Group]] | None:
    """The product with all its readers as stages, and the groups that those replace."""
    columns = ix.upper(group.root.shape[2])
    readers, product = schedule.consumers(group), group.stores[0].target
    steps = {x.extent for reader in readers for x in reader.axes}
    places = (position(x) for reader in readers for x in reader.loads() if x.attr is product)
    steps |= {ix.stride(place, x) or 0 for place in places for x in ix.variables(place)}
    for size in (n for n in _SIZES if n in steps and columns % n == 0 and columns > n):
        found = _Stages(group, row, size, schedule)
        if found.gather() and found.stages:
            stages = tuple(found.stages.values())
            stores = [store for stage in stages for store in stage.stores]
            members = [x for each in (group, *stages) for x in each.members]
            return replace(group, stores=stores, stages=stages, members=members), [*found.stages]
    return None
