"""What a model keeps from call to call, other than by writing into its buffers.

A tensor that keeps its place and its shape becomes state of the program. Any other change must not
matter to a later call, which dry runs show:

1. After any other call, each call computes what it would have computed first.
2. What has not settled by then, such as a counter, is replaced by an `Unknown`, until only unknowns
   change. If no call needed one, no later call will.
3. Several methods are tried in each of the states that they can reach among them.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fuseline.compiler.frontend.python_state.dry_run import SEED, DryRun, keeping_seeds, storage_of
from fuseline.compiler.frontend.python_state.places import ABSENT, Place
from fuseline.compiler.frontend.python_state.snapshot import Change, Sharing, Snapshot
from fuseline.compiler.frontend.python_state.stand_ins import taking_unknowns, volatile_at
from fuseline.compiler.frontend.python_state.unknown import (
    Unknown,
    ValueNeeded,
    arbitrary_unknowns,
    is_unknown,
    require_known,
    value_of,
    watching_identity,
)
from fuseline.errors import FuselineError

SEEDING = {"manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all", "set_state"}
_MOST_ROUNDS = 8
_MOST_STATES = 128
_MOST_NAMES = 4
_WAYS_OUT = (
    "For noise, use torch.rand or torch.randn. If it cannot affect the result, put the code that "
    "uses it under `if not torch.compiler.is_compiling():`."
)
_LARGE = 1 << 20  # bytes of an array

# The tensors that stand for state in the call that is being traced.
current_state: ContextVar[Sequence[Tensor]] = ContextVar("state", default=())


@dataclass
class Invocation:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class StateTensor:
    places: list[Place]
    initial: Tensor
    in_place: bool = False  # whether the model writes into its memory

    @property
    def name(self) -> str:
        return self.places[0].name


@contextmanager
def holding(state: Sequence[StateTensor], tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The model finds `tensors` as its state. The list gets what it leaves there."""
    for each, x in zip(state, tensors, strict=True):
        for place in each.places:
            place.set(x)
    left: list[Tensor] = []
    token = current_state.set(tensors)
    try:
        yield left
    finally:
        current_state.reset(token)
    for each, old in zip(state, tensors, strict=True):
        new = each.places[0].get()
        require_known([new])
        if not _can_follow(old, new) or any(x.get() is not new for x in each.places):
            _refuse([each.name], f"It goes from {_describe(old)} to {_describe(new)}. ")
        left.append(new)


def _describe(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"


def _same_shape(old: Any, new: Any) -> bool:
    """Comparing symbolic sizes would add guards."""
    both = isinstance(old, Tensor) and isinstance(new, Tensor)
    return both and str(old.shape) == str(new.shape)


def _can_follow(old: Tensor, new: Any) -> bool:
    """A narrower float will do, as `dtype` makes those."""
    if not _same_shape(old, new) or old.is_floating_point() != new.is_floating_point():
        return False
    return torch.promote_types(old.dtype, new.dtype) is old.dtype


def _refuse(names: Iterable[str], detail: str = "") -> NoReturn:
    each = list(dict.fromkeys(names))
    if each == [SEED]:
        raise FuselineError(
            f"the model sets {SEED}, which a program does not do again at each call.\n"
            "Set the seed outside the model, or draw the noise once and keep it in a buffer."
        )
    if len(each) == 1 and each[0].endswith("()"):
        raise FuselineError(
            f"the model's result depends on {each[0]}, a clock or a source of random numbers that "
            "a program does not ask again at each call.\n"
            f"Pass the value as a tensor argument. {_WAYS_OUT}"
        )
    listed = ", ".join(f"'{x}'" for x in each[:_MOST_NAMES]) or "Python's or NumPy's random numbers"
    listed += f" and {len(each) - _MOST_NAMES} more" if each[_MOST_NAMES:] else ""
    raise FuselineError(
        f"a call of the model changes {listed}, and a later call depends on that. {detail}"
        "A program keeps only tensors from call to call, each of one shape and type.\n"
        "Keep it in such a tensor from the start, and use torch.where in place of a branch on it; "
        f"or pass it as an argument. {_WAYS_OUT}"
    )


@contextmanager
def snapshot_for_tracing(roots: Sequence[Any], *, lock_arrays: bool) -> Iterator[Snapshot]:
    """Nothing can wind back an iterator, so the model gets an unknown in its place.

    With `lock_arrays`, large arrays are read-only for the time, which spares copies of them.
    """
    hooks = (
        torch.nn.modules.module._global_forward_hooks,
        torch.nn.modules.module._global_forward_pre_hooks,
    )
    entries = [getattr(getattr(x, "forward", x), "original", x) for x in roots]
    functions = [x for x in entries if not isinstance(x, nn.Module)]
    sharing, locked = Sharing(functions), list[np.ndarray[Any, Any]]()

    def lock(x: np.ndarray[Any, Any]) -> None:
        large = lock_arrays and x.flags.writeable and x.nbytes >= _LARGE
        unlocks = x.flags.owndata or (isinstance(x.base, np.ndarray) and x.base.flags.owndata)
        if large and unlocks and not sharing.reach(waiting_too=True).reaches(x):
            x.flags.writeable = False
            locked.append(x)

    hidden: list[Place] = []
    try:
        snapshot = Snapshot([*roots, *hooks], sharing, lock)
        for place in snapshot.irreversible:
            hidden += _hide(snapshot, place)
        with keeping_seeds() if SEEDING & snapshot.names else nullcontext():
            yield snapshot.again() if hidden else snapshot
    except ValueNeeded as needed:
        _refuse([needed.name])
    finally:
        arbitrary_unknowns.clear()
        for x in sorted(locked, key=lambda x: not x.flags.owndata):
            x.flags.writeable = True
        for place in reversed(hidden):
            if is_unknown(place.get()):
                place.set(value_of(place.get()))


def _hide(
    snapshot: Snapshot, place: Place, name: str = "", *, arbitrary: bool = False
) -> list[Place]:
    """Puts an unknown there or, if nothing can be put there, in place of whatever leads there."""
    if not place.is_writable:
        holders = snapshot.places_of(place.parent) if place.parent else []
        return [x for holder in holders for x in _hide(snapshot, holder, name, arbitrary=arbitrary)]
    with suppress(LookupError, TypeError):  # it is within what has been hidden already
        if not is_unknown(value := place.get()):
            place.set(Unknown(name or place.name, value, attribute="" if arbitrary else None))
            return [place]
    return []


def _extent(x: Tensor) -> range:
    last = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    first = int(x.storage_offset())
    return range(first * x.itemsize, (first + last + 1) * x.itemsize)


def _overlap(a: Tensor, b: Tensor) -> bool:
    if storage_of(a) != storage_of(b) or 0 in (a.numel(), b.numel()):
        return False
    x, y = _extent(a), _extent(b)
    return x.start < y.stop and y.start < x.stop


class StateFinder:
    """`snapshot` is of the model before any trace, and `calls` are all the ways to call it."""

    def __init__(self, snapshot: Snapshot, calls: Sequence[Invocation]) -> None:
        self._shared: dict[str, tuple[Snapshot, Change]] = {}  # which could not be undone
        self._note_shared(snapshot)
        self._start, self._calls = snapshot.again(), list(calls)
        self._methods = len(calls)
        self._has_unknowns = bool(snapshot.irreversible or snapshot.volatile)
        self._run = DryRun(x for _, x in snapshot.tensors if isinstance(x, nn.Parameter))
        self._watches_seed = bool(SEEDING & snapshot.names)

    def fingerprint(self, call: Invocation, state: Sequence[StateTensor]) -> Hashable:
        """Of all that a first call computes."""
        try:
            return self._call(call, state)[0]
        finally:
            self._rewind()

    def find(self, optional: Sequence[Invocation] = ()) -> list[StateTensor]:
        """`optional` are calls that the model may not take."""
        with self._run.own_seed() if self._watches_seed else nullcontext():
            for call in optional:
                with suppress(Exception):
                    self.fingerprint(call, [])
                    self._calls.append(call)
            state, constants = list[StateTensor](), list[StateTensor]()
            while any(more := self._candidates(state + constants)):  # as in a delay line
                state, constants = state + more[0], constants + more[1]
            if constants:  # `self.table = self.table.to(x)` makes no state
                with suppress(FuselineError, ValueNeeded):
                    return self._checked(state)
            return self._checked(state + constants)

    def _note_shared(self, snapshot: Snapshot) -> None:
        self._shared |= {x.place.name: (snapshot, x) for x in snapshot.shared_changes()}

    def _rewind(self) -> None:
        self._start.restore()
        self._note_shared(self._start)
        self._run.forget()

    @contextmanager
    def _stand_ins(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(volatile_at(self._start.volatile))
            for place in self._start.builtins:
                stack.callback(place.set, ABSENT)
                place.set(taking_unknowns(str(place.key)))
            if self._has_unknowns or self._shared:
                stack.enter_context(watching_identity())
            yield

    def _call(self, call: Invocation, state: Sequence[StateTensor]) -> tuple[Hashable, Any]:
        run, count = self._run, itertools.count()
        for name, (snapshot, change) in self._shared.items():
            for place in change.holders:
                _hide(snapshot, place, name, arbitrary=change.before is not change.after)
        with run.call(watches_seed=self._watches_seed):
            given = tree_map_only(
                Tensor, lambda x: run.variable(x, next(count)), (call.args, call.kwargs)
            )
            tensors = [x for x in tree_leaves(given) if isinstance(x, Tensor)]
            variables = [run.variable(x.initial, x.name) for x in state]
            with holding(state, variables) as left, self._stand_ins():
                result = call.function(*given[0], **given[1])
            for (a, x), (b, y) in itertools.permutations(zip(state, left, strict=True), 2):
                if a.in_place and _overlap(x, y):
                    _refuse(
                        [a.name], f"It is written in place, and shares memory with '{b.name}'. "
                    )
            for each, y in zip(state, left, strict=True):
                if each.in_place and (other := self._older(y, tensors)):
                    _refuse(
                        [each.name], f"It is written in place, and shares memory with {other}. "
                    )
        for each in state:
            for place in each.places:
                place.set(each.initial)
        return run.fingerprint((result, given, tensors, left)), (result, left)

    def _older(self, x: Tensor, arguments: list[Tensor]) -> str | None:
        """What had its memory before the call."""
        if storage_of(x) in map(storage_of, arguments):
            return "an argument"
        memory = self._run.real_storage(x)
        return next(
            (f"'{at.name}'" for at, y in self._start.tensors if storage_of(y) == memory), None
        )

    def _candidates(self, known: list[StateTensor]) -> tuple[list[StateTensor], list[StateTensor]]:
        """More that must be state, and more that are only given other constants."""
        replaced: list[Change] = []
        read, written, varying = set[int](), set[int](), set[str]()
        for call in self._calls:
            try:
                result = self._call(call, known)[1]
                changes = [x for x in self._start.changes() if isinstance(x.before, Tensor)]
                varying |= {x.place.name for x in changes if not self._run.is_constant(x.after)}
            finally:
                self._rewind()
            replaced += changes
            moved = [*tree_leaves(result), *(x.after for x in changes)]
            read |= self._run.read | {storage_of(x) for x in moved if isinstance(x, Tensor)}
            written |= self._run.written

        state = self._written_in_place(written)
        left = {x.place.name for x in replaced if not _same_shape(x.before, x.after)}
        left |= {place.name for x in state for place in x.places}
        constants: list[StateTensor] = []
        for x in {x.place.name: x for x in replaced if x.place.name not in left}.values():
            if x.place.is_registered or storage_of(x.before) in read:
                sure = x.place.is_registered or x.place.name in varying
                (state if sure else constants).append(StateTensor([x.place], x.before))
        return state, constants

    def _written_in_place(self, storages: set[int]) -> list[StateTensor]:
        found: dict[int, StateTensor] = {}
        for place, x in self._start.tensors:
            if storage_of(x) in storages:
                if not place.is_writable:
                    _refuse([place.name], "It is written in place, and is in no attribute. ")
                found.setdefault(id(x), StateTensor([], x, in_place=True)).places.append(place)
        for a, b in itertools.combinations(found.values(), 2):
            if _overlap(a.initial, b.initial):
                _refuse([a.name], f"It is written in place, and shares memory with '{b.name}'. ")
        return list(found.values())

    def _checked(self, state: list[StateTensor]) -> list[StateTensor]:
        expected = [self.fingerprint(call, state) for call in self._calls]
        numbers = range(len(self._calls))
        # Round and round, this has each call after each other.
        order = [n for a in numbers for b in numbers[a:] for n in ((a, b) if b > a else (a,))]
        hidden: list[tuple[Snapshot, Place, str]] = []
        try:
            for rounds in range(_MOST_ROUNDS):
                for each in hidden:
                    _hide(*each)
                before = self._start.walk_again()
                self._has_unknowns |= bool(hidden)
                for n in order * (2 if hidden else 1):  # so that each finds what another has stored
                    self._expect(self._calls[n], state, expected[n], [name for *_, name in hidden])
                moving = [x for x in before.changes(self._run.same_constant) if x.holders]
                if rounds and not moving:
                    if self._methods > 1:
                        self._explore(state, expected, {name for *_, name in hidden})
                    return state
                if rounds:
                    hidden += [(before, y, x.place.name) for x in moving for y in x.holders]
            _refuse(x.place.name for x in moving)
        finally:
            self._rewind()

    def _explore(self, state: list[StateTensor], expected: list[Hashable], idle: set[str]) -> None:
        """Every method in every state that they can leave. `idle` is known not to matter."""

        def changed(since: Snapshot) -> list[str]:
            names = (x.place.name for x in since.changes(self._run.same_constant) if x.holders)
            return [name for name in names if name not in idle]

        self._rewind()
        reached = [self._start]
        for snapshot in reached:
            for call, result in zip(self._calls[: self._methods], expected, strict=False):
                snapshot.restore()
                self._expect(call, state, result, [])
                if all(map(changed, reached)):
                    if len(reached) == _MOST_STATES:
                        _refuse(changed(self._start), "Its methods have too many orders to try. ")
                    reached.append(self._start.walk_again())

    def _expect(
        self, call: Invocation, state: list[StateTensor], expected: Hashable, hidden: list[str]
    ) -> None:
        detail, earlier = "", [] if hidden else self._start.changes(self._run.same_constant)
        try:
            if self._call(call, state)[0] == expected:
                return
        except FuselineError:
            raise
        except Exception as error:
            detail = "" if hidden else f"It fails with {type(error).__name__}: {error}. "
        _refuse(hidden or self._blame(call, state) or [x.place.name for x in earlier], detail)

    def _blame(self, call: Invocation, state: list[StateTensor]) -> list[str]:
        """Of all that has changed, what a call needs."""
        changes, now = self._start.changes(self._run.same_constant), self._start.walk_again()
        needed = []
        for change in changes[: 4 * _MOST_NAMES]:
            try:
                for place in change.holders:
                    _hide(now, place)
                self._call(call, state)
            except (ValueNeeded, Exception):
                needed.append(change.place.name)
            finally:
                now.restore()
        return needed or [x.place.name for x in changes]
