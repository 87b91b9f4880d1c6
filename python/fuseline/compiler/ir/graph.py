"""The graph: tensors without aliasing or mutation, each defined by one operation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.index import Counter, Index, Shape
from fuseline.compiler.ir.scalar import Scalar
from fuseline.errors import FuselineError

if TYPE_CHECKING:
    from fuseline.compiler.ir.weight import Weight


@dataclass(frozen=True)
class Origin:
    """Where in the user's model a value comes from."""

    operator: str = ""
    module: str = ""
    source: str = ""
    node: str = field(default="", compare=False)  # its name in the exported graph
    parts: tuple[Origin, ...] = field(default=(), compare=False)  # if several became one

    def joined(self, *others: Origin, module: str | None = None) -> Origin:
        parts = tuple(part for x in (self, *others) for part in x.parts or (x,))
        return replace(self, module=self.module if module is None else module, parts=parts)

    def __str__(self) -> str:
        places = [f"in {self.module}" * bool(self.module), f"at {self.source}" * bool(self.source)]
        return " ".join(filter(None, [self.operator, *places]))


_origin = ContextVar("origin", default=Origin())  # noqa: B039 (it is frozen)


@contextmanager
def originating(origin: Origin) -> Iterator[None]:
    """Credit the values made inside to `origin`."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


def current_origin() -> Origin:
    return _origin.get()


PAIRED_COLUMNS = 16  # divides the columns of a result with a `swap`, so that all are in lanes


class Op:
    """What defines a value. Two values with equal operations, inputs and types are equal."""

    is_foreign: ClassVar[bool] = False  # whether a library, PyTorch or nested steps run it
    swaps: ClassVar[bool] = False  # whether its epilogue can take a `swap`
    halves: ClassVar[bool] = False  # and whether it is quick to store one result for each pair


@dataclass(eq=False)
class Input(Op):
    name: str
    strides: Shape | None = None  # that the caller's must have, if the result turns on them


@dataclass(eq=False)
class State(Op):
    """Memory that outlives a call. Methods share the states of one name."""

    name: str
    initial: Weight | None  # None is zeros
    visible: bool = False  # to the host, while the device runs
    random: bool = False  # whether it is the key of random numbers, which the runtime seeds


@dataclass(eq=False)
class Constant(Op):
    weight: Weight


@dataclass(frozen=True)
class Loop(Op):
    """Each element is `body` at the value's `axes`. A body that only loads is a view."""

    body: Scalar
    stored: bool = False  # it must be in memory, in its own order


@dataclass(frozen=True)
class Scatter(Op):
    """The first input, with `element` put at `position` for each `valid` point of `domain`."""

    domain: Shape
    position: tuple[Scalar, ...]  # `index` expressions
    element: Scalar
    valid: Scalar
    # Whether no point reads what another writes, so that it may read the memory that it changes.
    disjoint: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class Patch(Scatter):
    """A scatter that is also the loop of `body`. The passes start by making it one or the other."""

    body: Scalar


class Template(Op):
    """An operation with hand-written kernels, which read its operands in place."""

    @property
    def operand_names(self) -> tuple[str, ...]:
        """Of its first inputs. The last names may lack theirs, and further inputs serve hooks."""
        raise NotImplementedError

    def operands(self, value: Value) -> dict[str, Value]:
        return dict(zip(self.operand_names, value.inputs, strict=False))

    def is_joined(self, name: str) -> bool:
        """Whether that operand is a concatenation, whose two parts are read where they lie."""
        return False

    @property
    def hooks(self) -> tuple[Scalar, ...]:
        """Expressions over the inputs that the kernel calls."""
        return ()

    def extra_store(self, value: Value, extra: Value) -> tuple[Scalar, Scalar, Scalar]:
        """At a point of `value`, an element of an `ExtraResult`: place, content and validity."""
        raise NotImplementedError

    def decompose(self, value: Value) -> Value:
        """The same result from simpler operations."""
        raise NotImplementedError


class Streaming(Template):
    """One that asks its hooks for each element of its inputs once, so their producers fuse in."""

    @property
    def operand_names(self) -> tuple[str, ...]:
        return ()


@dataclass(frozen=True)
class ExtraResult(Op):
    """A further result of the template that is its input."""

    name: str


@dataclass(frozen=True)
class Either(Op):
    """Its first input, made from a template, if the target has a kernel for that; or its second."""


@dataclass(eq=False)
class Scratch(Op):
    """Memory that holds nothing until the step that takes it writes there."""


@dataclass(frozen=True)
class Local(Op):
    """An array within one kernel, by its name there."""

    name: str


@dataclass(frozen=True)
class Workspace(Op):
    """Scratch that is zero when a kernel starts, and that it leaves so. One name is one memory."""

    name: str


class Call(Op):
    """A step of its own, which takes whole tensors. Each of its results is a `CallResult`."""

    is_foreign = True


@dataclass(eq=False)
class HostCall(Call):
    """An operator that PyTorch runs. Its inputs are its tensors, and then what is held for it."""

    call: dict[str, Any]  # as docs/format.md has it
    results: list[tuple[Shape, DType] | int]  # a tensor for kernels, or the slot that holds it


@dataclass(eq=False)
class Parameter(Op):
    """An input of a body, which is in the memory of the step around it."""


@dataclass(eq=False)
class ControlFlow(Call):
    """Each body has a parameter for each of its inputs, and updates the first `carried` in place.

    Those are its results.
    """

    bodies: tuple[Graph, ...]
    carried: int


@dataclass(eq=False)
class If(ControlFlow):
    """The first body runs if the last input is true, and the second if not."""


@dataclass(eq=False)
class While(ControlFlow):
    """The first body sets the last carried value, and the second runs for as long as it is true."""


@dataclass(eq=False)
class Repeat(ControlFlow):
    count: Index
    counter: Counter


@dataclass(frozen=True)
class CallResult(Op):
    position: int
    slot: int | None = None  # if only PyTorch can hold it, as its size or type is not ours


@dataclass(eq=False, repr=False)
class Value:
    """A tensor, and the node that computes it."""

    op: Op
    inputs: tuple[Value, ...]
    shape: Shape
    dtype: DType
    order: tuple[int, ...] = ()  # its axes in memory, outermost first, should it be stored
    origin: Origin = field(default_factory=_origin.get)

    def __post_init__(self) -> None:
        self.order = self.order or tuple(range(self.rank))

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Index:
        return ix.product(self.shape)

    @property
    def axes(self) -> Shape:
        return ix.axes(self.shape)

    @property
    def is_view(self) -> bool:
        op = self.op
        if not isinstance(op, Loop) or op.stored or op.body.op != "load" or op.body.children:
            return False
        return self.inputs[0].dtype is self.dtype

    @property
    def is_held(self) -> bool:
        """Whether it only stands for something that stays in PyTorch."""
        return isinstance(self.op, CallResult) and self.op.slot is not None

    def offset(self, indices: Shape) -> Index:
        """Where an element is in memory, in elements."""
        return ix.flatten([indices[d] for d in self.order], [self.shape[d] for d in self.order])


Users = Mapping[Value, Sequence[Value | None]]


def readers_of(value: Value, users: Users) -> list[Value | None]:
    """Those that do more than view it."""
    return [y for x in users[value] for y in (readers_of(x, users) if x and x.is_view else [x])]


@dataclass
class Graph:
    """A method, or a body in one. Its nodes are what its results depend on, so none is dead."""

    inputs: list[Value]
    outputs: list[Value]
    updates: dict[Value, Value] = field(default_factory=dict)  # a state or an input: its new value
    requires: list[tuple[Index, str]] = field(default_factory=list)  # must be positive, and why
    effects: list[Value] = field(default_factory=list)  # needed, but not as outputs
    shared: frozenset[Weight] = frozenset()  # the leaves of weights that other graphs need too

    @property
    def roots(self) -> list[Value]:
        return [*self.outputs, *self.updates.values(), *self.effects]

    def nodes(self) -> list[Value]:
        """Every value, after its inputs."""
        order: dict[Value, None] = {}
        begun: set[Value] = set()
        stack = [(value, False) for value in reversed(self.roots)]
        while stack:
            value, expanded = stack.pop()
            if expanded:
                order[value] = None
            elif value not in order:
                if value in begun:
                    raise FuselineError(f"the value from {value.origin} depends on itself.")
                begun.add(value)
                stack.append((value, True))
                stack.extend((operand, False) for operand in reversed(value.inputs))
        return list(order)

    def users(self) -> dict[Value, list[Value | None]]:
        """What reads each value. None stands for the caller, or for another graph."""
        users: dict[Value, list[Value | None]] = {value: [] for value in self.nodes()}
        for value in users:
            for operand in value.inputs:
                users[operand].append(value)
        constants = (
            x for x in users if isinstance(x.op, Constant) and x.op.weight.leaves & self.shared
        )
        for value in (*self.roots, *(constants if self.shared else ())):
            users[value].append(None)
        return users

    def with_bodies(self) -> list[Graph]:
        """Itself, and all the graphs that are nested in it."""
        bodies = (y for x in self.nodes() if isinstance(x.op, ControlFlow) for y in x.op.bodies)
        return [self, *(inner for body in bodies for inner in body.with_bodies())]

    def transform(self, change: Callable[[Value], Value | None]) -> None:
        """Visit each value after its inputs. What `change` returns takes its place."""
        new: dict[Value, Value] = {}
        for value in self.nodes():
            value.inputs = tuple(new[operand] for operand in value.inputs)
            with originating(value.origin):
                new[value] = change(value) or value
        self._replace_roots(new)

    def merge_constants(self, first: dict[Weight, Value]) -> None:
        """Makes equal matrices one value: the one in `first`, which gains the new ones."""

        def merged(x: Value) -> Value | None:
            if isinstance(x.op, Constant) and x.rank > 1:
                return first.setdefault(x.op.weight, x)
            return None

        self.transform(merged)

    def clone(self) -> Graph:
        """A graph that can be changed without changing this one."""
        new: dict[Value, Value] = {}
        for value in self.nodes():
            inputs = tuple(new[operand] for operand in value.inputs)
            new[value] = replace(value, inputs=inputs) if inputs else value
            if isinstance(op := value.op, ControlFlow):
                new[value].op = replace(op, bodies=tuple(body.clone() for body in op.bodies))
        clone = replace(self)
        clone._replace_roots(new)
        return clone

    def _replace_roots(self, new: dict[Value, Value]) -> None:
        self.outputs = [new[value] for value in self.outputs]
        self.updates = {target: new[value] for target, value in self.updates.items()}
        self.effects = [new[value] for value in self.effects]
