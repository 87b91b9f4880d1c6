"""The first pass: each loop either moves into the dispatches that read it, or starts its own.

Values are visited last to first, so that every access to one is known when its turn comes. Each is
instantiated a bounded number of times, and the pass takes linear time.
"""

import itertools
from collections import defaultdict
from dataclasses import replace

from fuseline.compiler.fusion.group import RESULT, Group, Store
from fuseline.compiler.fusion.limits import Limits
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, attach, element, put_of
from fuseline.compiler.ir.graph import (
    Call,
    ExtraResult,
    Graph,
    Loop,
    Scatter,
    Streaming,
    Template,
    Value,
)
from fuseline.compiler.ir.operand import Operand, is_zero_padding, joined_parts, locate
from fuseline.compiler.ir.scalar import Scalar

_MOST_ACCESSES = 4  # each is computed anew; a rotary embedding makes three
_GENERATED_COST = 32  # operations that are cheaper to repeat than to store and load


class _Draft:
    """A group that still loads values which may move into it."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.definitions: dict[Scalar, Scalar] = {}
        self.pending: dict[Value, dict[Scalar, None]] = defaultdict(dict)

    def settle(self) -> Group:
        """Put the definitions in place of their loads."""
        new: dict[Scalar, Scalar] = {}
        stack = self.group.expressions()
        places = {store.place for store in self.group.stores}
        while stack:
            node = stack[-1]
            needs = [self.definitions[node]] if node in self.definitions else node.children
            if missing := [x for x in needs if x not in new]:
                stack += missing
            elif stack.pop() not in new:
                new[node] = new[needs[0]] if node in self.definitions else sc.rebuild(node, new, {})
        assert places.isdisjoint(self.definitions)
        self.group = self.group.rewritten(lambda roots: [new[root] for root in roots])
        self.definitions.clear()
        return self.group

    def buffers_with(self, value: Value) -> int:
        """How many it would bind if `value` moved in, and nothing else did after it."""
        operands = (operand.base for operand in self.group.operands)
        return len({*self.pending, *value.inputs, *operands} - {value}) + len(self.group.stores)

    def split_for(self, value: Value | None) -> None:
        """Split axes until the loads of `value`, or all loads, do not divide them."""
        while found := self.group.find_split(self.pending[value] if value else self.group.loads()):
            self.group = self.settle().split(*found)
            self.pending.clear()
            for load in self.group.loads():
                self.pending[load.attr][load] = None


class _Inliner:
    def __init__(self, graph: Graph, nodes: list[Value], limits: Limits) -> None:
        self._lasting = {*graph.updates, *(x for x in nodes if isinstance(x.op, Scatter))}
        self.limits = limits
        self.drafts: list[_Draft] = []
        self.readers: dict[Value, dict[_Draft, None]] = defaultdict(dict)
        self.pinned: set[Value] = set()  # read in place by a template
        self.reused: set[Value] = set()  # each element is read many times over
        self.extras: dict[Value, list[Value]] = defaultdict(list)
        self.cost: dict[Value, int] = {}  # of the loops that are computed from no memory
        for value in nodes:
            if isinstance(value.op, Loop) and not _has(value, "fold", "reduce"):
                parts = sc.walk([value.op.body])
                costs = (self.cost.get(x, _GENERATED_COST + 1) for x in value.inputs)
                self.cost[value] = sum(costs) + sum(bool(part.args) for part in parts)

    def visit(self, value: Value) -> None:
        op = value.op
        if isinstance(op, Loop) and (op.stored or value in self.pinned or value in self.readers):
            reason = self._refusal(value)
            if reason is not None:
                self._start(value, [], reason=reason)
            else:
                if value in self.reused:
                    self.reused.update(value.inputs)
                for draft in self.readers[value]:
                    draft.group.members.append(value)
                    for load in draft.pending.pop(value, ()):
                        draft.definitions[load] = self._instantiate(value, load, draft)
        elif isinstance(op, Scatter):
            indices, new, valid = put_of(value)(*ix.axes(op.domain))
            store = Store(at(value, *indices), new, valid, over=value.inputs[0])
            self._add(Group(value, ix.only_vars(ix.axes(op.domain)), [store]))
        elif isinstance(op, ExtraResult):
            self.extras[value.inputs[0]].append(value)
        elif isinstance(op, Template):
            store = Store.whole(value, sc.hook(RESULT, value.dtype.compute, value.axes))
            stores = [store, *(Store(*op.extra_store(value, x)) for x in self.extras[value])]
            named = op.operands(value)
            found = (
                (op.is_joined(x) and joined_parts(y, x)) or [locate(y, x)] for x, y in named.items()
            )
            operands = tuple(itertools.chain(*found))
            self._start(value, stores, operands, attach(op.hooks, value.inputs))
            if not isinstance(op, Streaming):
                self.reused.update(value.inputs[len(named) :])
        elif isinstance(op, Call):
            self._start(value, [], tuple(map(locate, value.inputs)))

    def _start(
        self,
        value: Value,
        stores: list[Store],
        operands: tuple[Operand, ...] = (),
        hooks: list[Scalar] | None = None,
        reason: str = "",
    ) -> None:
        self.pinned.update(operand.base for operand in operands)
        outer = ix.only_vars(value.axes)
        draft = self._add(Group(value, outer, stores, (), operands, hooks or [], reason=reason))
        if isinstance(value.op, Loop):
            place = at(value, *value.axes)
            stores.append(Store(place, self._instantiate(value, place, draft)))

    def _add(self, group: Group) -> _Draft:
        group.members.append(group.root)
        draft = _Draft(group)
        self.drafts.append(draft)
        self._note(draft, group.loads())
        return draft

    def _note(self, draft: _Draft, loads: list[Scalar]) -> None:
        for load in loads:
            draft.pending[load.attr][load] = None
            self.readers[load.attr][draft] = None

    def _is_free(self, value: Value) -> bool:
        """Whether computing an element costs no more than loading it."""
        assert isinstance(value.op, Loop)
        body = value.op.body
        widens = body.op == "load" and not body.children
        widens = widens and value.dtype.itemsize >= value.inputs[0].dtype.itemsize
        return (
            widens
            or _pads_whole_runs(value)
            or self.cost.get(value, _GENERATED_COST + 1) <= _GENERATED_COST
        )

    def _reads_what_is_overwritten(self, value: Value, draft: _Draft) -> bool:
        """A scatter can work in place only if those reads are over. They must not cost more."""
        old = draft.group.overwritten()
        is_small = old and ix.upper(value.size) <= 2 * ix.upper(draft.group.points)
        return bool(is_small) and any(x in self._lasting and x in old for x in value.inputs)

    def _refusal(self, value: Value) -> str | None:
        """Why `value` must be stored, if it must. Where this has no words, merging has."""
        assert isinstance(value.op, Loop)
        if value.op.stored or value in self.pinned:
            return ""
        if any(draft.buffers_with(value) > self.limits.buffers for draft in self.readers[value]):
            return "its reader would have too many buffers"
        sizes = (len(draft.group.members) for draft in self.readers[value])
        if not value.is_view and max(sizes) > self.limits.members:
            return "its reader has taken in as much as it may"
        if any(self._reads_what_is_overwritten(value, draft) for draft in self.readers[value]):
            return "its reader writes over what it reads"
        if self._is_free(value):
            return None
        draft, *others = self.readers[value]
        if others:
            return "several dispatches read it"
        if value in self.reused:
            return "its reader uses each element many times"
        if value.op.body.op == "reduce":
            return self._row_refusal(value, draft)
        points = draft.group.points if draft.group.is_loop else draft.group.root.inputs[0].size
        most = _MOST_ACCESSES if not _has(value, "fold") else int(ix.at_most(points, value.size))
        return "it would be computed several times" if len(draft.pending[value]) > most else None

    def _row_refusal(self, value: Value, draft: _Draft) -> str | None:
        """A reduction joins a dispatch whose points form rows, with one of its results a row."""
        assert isinstance(value.op, Loop)
        if not draft.group.is_loop:
            return "its reader is a template, which takes an element at a time"
        draft.split_for(value)
        group, loads = draft.group, list(draft.pending[value])
        if len(loads) != 1 or loads[0].children or not loads[0].vars <= set(group.outer):
            return "its reader needs the results of several rows at once"
        outer = group.outer if group.inner else tuple(x for x in group.outer if x in loads[0].vars)
        inner = group.inner or tuple(x for x in group.outer if x not in outer)
        length = ix.product(var.extent for var in value.op.body.attr[1])
        if inner and ix.product(axis.extent for axis in inner) != length:
            return "its reader works on rows of another length"
        if not ix.at_most(ix.product(axis.extent for axis in outer), value.size):
            return "it would be computed several times"
        if any(store.over for store in group.stores):
            return "its reader is a scatter"
        draft.group = replace(group, outer=outer, inner=inner)
        return None

    def _instantiate(self, value: Value, load: Scalar, draft: _Draft) -> Scalar:
        assert isinstance(value.op, Loop)
        body, mapping = value.op.body, ix.bind(value.axes, load.indices)
        if body.op == "reduce":
            combiner, over = body.attr
            extents = [var.extent for var in over]
            inner = draft.group.inner = draft.group.inner or tuple(map(ix.fresh, extents))
            position = ix.flatten(inner, [axis.extent for axis in inner])
            mapping |= ix.bind(over, ix.unflatten(position, extents))
            terms = tuple(attach(body.args, value.inputs, mapping))
            result = sc.make("total", body.dtype, terms, attr=combiner)
        else:
            result = element(value, load.indices)
        if _has(value, "check"):
            result = _checking_only(result, sc.inside(load.indices, value.shape), load)
        windows = (x.attr[1] for x in sc.walk([body]) if x.op in ("fold", "reduce"))
        reads = ix.upper(value.size * ix.product(var.extent for over in windows for var in over))
        if _has(value, "fold", "reduce"):
            self.reused.update(x for x in value.inputs if reads > 2 * ix.upper(x.size))
        self._note(draft, [x for x in sc.loads([result]) if x.attr in value.inputs])
        return result


def _has(value: Value, *ops: str) -> bool:
    assert isinstance(value.op, Loop)
    return any(node.op in ops for node in sc.walk([value.op.body]))


def _pads_whole_runs(value: Value) -> bool:
    """Whether it is zero padding that leaves the innermost axis alone, and so keeps wide loads."""
    if not value.rank or not is_zero_padding(value):
        return False
    assert isinstance(value.op, Loop)
    return value.axes[value.order[-1]] not in value.op.body.args[0].vars


def _checking_only(body: Scalar, condition: Scalar, load: Scalar) -> Scalar:
    """An element outside its tensor is discarded, so its indices must not raise the flag."""

    def restrict(node: Scalar) -> Scalar:
        if node.op != "check":
            return node
        return sc.make("check", node.dtype, (node.args[0], node.args[1] & condition))

    return sc.rewrite([body], change=restrict, known={x: x for x in load.children})[0]


def form_groups(graph: Graph, limits: Limits) -> list[Group]:
    nodes = graph.nodes()
    inliner = _Inliner(graph, nodes, limits)
    for value in reversed(nodes):
        inliner.visit(value)
    for draft in inliner.drafts:
        draft.group.members.reverse()
        if draft.settle().is_loop:
            draft.split_for(None)
    return [draft.group for draft in reversed(inliner.drafts)]
