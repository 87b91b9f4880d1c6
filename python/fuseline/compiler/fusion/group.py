"""What one dispatch computes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at
from fuseline.compiler.ir.graph import Call, Local, Loop, Origin, Template, Value
from fuseline.compiler.ir.index import Binary, Index, Var
from fuseline.compiler.ir.operand import Operand
from fuseline.compiler.ir.scalar import Scalar

RESULT = "acc"  # the hook by which a template hands an element to its epilogue


def position(load: Scalar) -> Index:
    """The row-major number of the element that a load names."""
    return ix.flatten(load.indices, load.attr.shape)


@dataclass(frozen=True)
class Store:
    place: Scalar  # the element to write, as a load
    value: Scalar
    valid: Scalar = sc.TRUE
    over: Value | None = None  # a scatter writes some elements into the memory of this value
    result: str = ""  # its name, if the kernel finishes this store by itself

    @property
    def target(self) -> Value:
        target: Value = self.place.attr
        return target

    @staticmethod
    def whole(target: Value, value: Scalar) -> "Store":
        return Store(at(target, *target.axes), value)


@dataclass(eq=False)
class Group:
    """Stores, made at each point of the outer and inner axes. A `total` sums over the inner ones.

    If the root is a template, the outer axes are those of its result, and the stores are its
    epilogue.
    """

    root: Value
    outer: tuple[Var, ...]
    stores: list[Store]
    inner: tuple[Var, ...] = ()
    operands: tuple[Operand, ...] = ()
    hooks: list[Scalar] = field(default_factory=list)
    prologue: "Group | None" = None  # makes the template's first operand, within the dispatch
    stages: "tuple[Group, ...]" = ()  # of an epilogue that needs a whole head; `stores` has theirs
    members: list[Value] = field(default_factory=list)
    reason: str = ""  # why the root is not part of a later dispatch

    @property
    def is_loop(self) -> bool:
        return not isinstance(self.root.op, Template | Call)

    def operand(self, name: str) -> Operand:
        return next(x for x in self.operands if x.name == name)

    def has_operand(self, name: str) -> bool:
        return any(x.name == name for x in self.operands)

    @property
    def has_folds(self) -> bool:
        return any(node.op == "fold" for node in sc.walk(self.expressions()))

    @property
    def axes(self) -> tuple[Var, ...]:
        return self.outer + self.inner

    @property
    def points(self) -> Index:
        return ix.product(axis.extent for axis in self.axes)

    @property
    def origin(self) -> Origin:
        """The place in the model to credit: the root's, or that of the last member with one."""
        origins = (value.origin for value in (self.root, *reversed(self.members)))
        return next((origin for origin in origins if origin.module), self.root.origin)

    def expressions(self) -> list[Scalar]:
        return [x for s in self.stores for x in (s.place, s.value, s.valid)] + self.hooks

    def loads(self) -> list[Scalar]:
        """What its expressions load. A template's operands are not among them."""
        places = (child for store in self.stores for child in store.place.children)
        values = (x for store in self.stores for x in (store.value, store.valid))
        return sc.loads([*values, *places, *self.hooks])

    def reads(self) -> list[Value]:
        bases = (operand.base for operand in self.operands)
        over = (store.over for store in self.stores if store.over)
        before = self.prologue.reads() if self.prologue else []
        loaded = (x.attr for x in self.loads() if not isinstance(x.attr.op, Local))
        return list(dict.fromkeys([*before, *bases, *loaded, *over]))

    def overwritten(self) -> list[Value]:
        """What its scatters write over a copy of, and so may write over itself."""
        copies = (x.over for x in self.stores if x.over and isinstance(x.over.op, Loop))
        return [x.inputs[0] for x in copies]

    def clashes_with(self, other: "Group") -> bool:
        """Whether either reads what the other writes over."""
        pairs = (self, other), (other, self)
        return any(not set(x.reads()).isdisjoint(y.overwritten()) for x, y in pairs)

    def writes(self) -> list[Value]:
        return [x.target for x in self.stores if not isinstance(x.target.op, Local)]

    def rewritten(self, change: Callable[[list[Scalar]], list[Scalar]]) -> "Group":
        new = iter(change(self.expressions()))
        stores = [
            replace(x, place=next(new), value=next(new), valid=next(new)) for x in self.stores
        ]
        return replace(self, stores=stores, hooks=list(new))

    def substituted(self, mapping: Mapping[Var, Index]) -> "Group":
        return self.rewritten(lambda roots: sc.rewrite(roots, mapping))

    def along(self, index: Index, row: Index, pitch: Index) -> "Group | None":
        """With `row` in place of the outer axes by which `index` goes from one row to the next."""
        if not isinstance(row, Var):
            return self
        steps, axes = {ix.stride(index, x): x for x in self.outer}, list[Var]()
        while (count := ix.product(x.extent for x in axes)) != row.extent:
            if (axis := steps.pop(pitch * count, None)) is None:
                return None
            axes.insert(0, axis)
        mapping = ix.bind(axes, ix.unflatten(row, [x.extent for x in axes]))
        others = tuple(x for x in self.outer if x not in axes)
        return replace(self.substituted(mapping), outer=others)

    def split(self, axis: Var, size: Index) -> "Group":
        """The same, with `axis` as two, of which the second has `size`."""
        high, low = ix.fresh(axis.extent // size), ix.fresh(size)

        def halved(axes: tuple[Var, ...]) -> tuple[Var, ...]:
            return tuple(x for var in axes for x in ((high, low) if var is axis else (var,)))

        group = self.substituted({axis: high * size + low})
        return replace(group, outer=halved(self.outer), inner=halved(self.inner))

    def find_split(self, loads: Iterable[Scalar]) -> tuple[Var, Index] | None:
        """An axis that a reshape has joined from two: some load divides it evenly."""
        for part in (x for load in loads for index in load.indices for x in ix.walk(index)):
            if isinstance(part, Binary) and part.op in "/%":
                axis, size = part.parts
                if isinstance(axis, Var) and axis in self.axes and axis.extent % size == 0:
                    return axis, size
        return None
