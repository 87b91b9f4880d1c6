"""All the Python state that a model can reach, so that changes to it can be found and undone.

The walk follows attributes, items, closures, classes and globals, and whatever a built-in object
refers to. It reads the names in the model's code, and leaves what no such code names: an
application may be behind a closure. The same walk from the code that other threads are running
finds what they share with the model. There, only what is surely a trace's is undone.
"""

import copy
import functools
import operator
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Generator, Tensor, nn

from fuseline.compiler.frontend.python_state.places import (
    ABSENT,
    LIBRARIES,
    REGISTRIES,
    Kind,
    Place,
    attributes,
    by_type,
    is_users,
    package_of,
    set_attribute,
)
from fuseline.compiler.frontend.python_state.shallow_copy import (
    LRU_CACHE,
    ShallowCopy,
    all_closed,
    identical,
    is_closed,
    is_irreversible,
    same_plain,
    untraced,
)
from fuseline.compiler.frontend.python_state.stand_ins import BUILTINS, VOLATILE, VOLATILE_MODULES
from fuseline.compiler.frontend.python_state.threads import Activation, OtherThreads
from fuseline.compiler.frontend.python_state.unknown import is_unknown, value_of

_BOOKS = ("_flat_weights", "_flat_weight_refs")  # an RNN's, on which of its weights are fakes
_DECLARING = {"__init__", "__init_subclass__", "__annotations__", "__dataclass_fields__"}
_BY_ANY_NAME = {"getattr", "setattr", "vars", "__dict__"}


def _home(x: Any) -> str:
    """The Python module whose code may use any of its attributes, if that computes their names.

    An installed package has no such say over classes, or all of transformers would be walked.
    """
    if not isinstance(x, type):
        return type(x).__module__
    installed = "-packages" in str(getattr(sys.modules.get(x.__module__), "__file__", ""))
    return "" if installed else x.__module__


@functools.lru_cache(8192)
def _names(code: CodeType) -> frozenset[str]:
    nested = (
        _names(x) if isinstance(x, CodeType) else {x}
        for x in code.co_consts
        if isinstance(x, CodeType | str)
    )
    return frozenset(code.co_names).union(*nested)


@by_type
def _own_classes(kind: type) -> list[type]:
    return [x for x in kind.__mro__ if package_of(x.__module__) not in LIBRARIES]


@dataclass
class Change:
    place: Place
    before: Any
    after: Any  # the same as `before`, if that was changed in place
    holders: list[Place]  # through which the model gets at it


class Snapshot:
    """An array that `meet_array` makes read-only needs no copy."""

    def __init__(
        self,
        roots: Sequence[Any],
        sharing: "Sharing | None" = None,
        meet_array: Callable[[np.ndarray[Any, Any]], None] = lambda _: None,
    ) -> None:
        self._roots, self._sharing, self._meet_array = roots, sharing, meet_array
        self.names: set[str] = set()  # that the model's code mentions
        self.tensors: list[tuple[Place, Tensor]] = []
        self.arrays: list[tuple[Place, np.ndarray[Any, Any]]] = []
        self.generators: list[Generator] = []
        self.irreversible: list[Place] = []
        self.volatile: list[Place] = []  # clocks and sources of noise
        self.builtins: list[Place] = []  # where a global would hide one
        self._copies: dict[int, ShallowCopy] = {}
        self._variables: dict[tuple[int, Any], tuple[Place, Any]] = {}
        self._reflective: set[str] = set()  # the Python modules whose code computes names
        # By name, or by a Python module in a tuple: what to follow once the code mentions it.
        self._waiting: dict[Any, list[Callable[[], None]]] = defaultdict(list)
        self._modules: list[dict[str, Any]] = []  # the namespaces, which go by names too
        self._pending: deque[tuple[Place, Any]] = deque()
        self._registered: deque[tuple[Place, Any]] = deque()  # go first, and so give the names
        self._begin()
        while queue := self._registered or self._pending:
            self._visit(*queue.popleft())

    def _begin(self) -> None:
        self.names.add("forward")
        self._pending += ((Place(None, Kind.PART, 0, x), x) for x in self._roots)

    def walk_again(self) -> "Snapshot":
        return Snapshot(self._roots, self._sharing)

    def places_of(self, place: Place) -> list[Place]:
        """All that hold the object which is at `place`."""
        return next((x.places for x in self._copies.values() if place in x.places), [place])

    def again(self) -> "Snapshot":
        """The same objects as they are now, which costs less than a new walk."""
        new = copy.copy(self)
        new._copies = dict(self._copies)
        for _, now in self._changed():
            new._copies[id(now.value)] = now
            for key, x in now.by_key().items():
                if isinstance(x, Tensor) and id(x) not in new._copies:  # such as a weight's fake
                    new._copies[id(x)] = ShallowCopy.of(x, [Place(now.places[0], Kind.ITEM, key)])
        new._variables = {n: (place, place.get()) for n, (place, _) in self._variables.items()}
        return new

    def changes(self, same: Callable[[Tensor, Tensor], bool] = operator.is_) -> list[Change]:
        """An object that is replaced by an equal one has not changed. `same` compares tensors."""
        found: list[Change] = []
        compared: set[tuple[int, int]] = set()

        def replaced(place: Place, old: Any, new: Any, holders: list[Place]) -> None:
            if old is new or is_unknown(old) or same_plain(old, new):
                return
            if isinstance(old, Tensor) and isinstance(new, Tensor) and same(old, new):
                return
            if old is ABSENT and isinstance(new, ModuleType | type | FunctionType):
                return  # a lazy import
            alike = type(old) is type(new) and id(old) in self._copies and not callable(old)
            alike &= not isinstance(old, Tensor)
            if not alike or id(new) in self._copies:
                found.append(Change(place, old, new, holders))
            elif (id(old), id(new)) not in compared:
                compared.add((id(old), id(new)))
                objects(self._copies[id(old)], ShallowCopy.of(new, [place]))

        def objects(old: ShallowCopy, new: ShallowCopy) -> None:
            here = new.places[0]
            for name in self._changed_attributes(old, new):
                place = Place(here, Kind.ATTRIBUTE, name)
                was, now = (x.attributes.get(name, ABSENT) for x in (old, new))
                replaced(place, was, now, [place])
            whole = old.hides_other_than(new)
            if not identical(old.items, new.items):
                before, after = old.by_key(), new.by_key()
                whole |= list(before) != list(after)
                for key in before.keys() & after.keys():
                    place = Place(here, Kind.ITEM, key)
                    # Items move along a list, so it changes as a whole.
                    holders = new.places if isinstance(new.value, list | deque) else [place]
                    replaced(place, before[key], after[key], holders)
            if whole:
                lazy = isinstance(old.value, LRU_CACHE)  # what it returns never changes
                found.append(Change(here, old.value, new.value, [] if lazy else new.places))

        for place, old in self._variables.values():
            replaced(place, old, place.get(), [place])
        for pair in self._changed():
            objects(*pair)
        return found

    def shared_changes(self) -> list[Change]:
        """Those that remain after `restore`, because another thread may have made them."""
        return self.changes() if self._sharing and self._sharing.reach().names else []

    def restore(self) -> None:
        def original(owner: Any, name: Any, old: Any, new: Any) -> Any:
            return untraced(old, new) if shared().reaches(owner, name) else old

        shared = functools.cache(self._sharing.reach if self._sharing else lambda: Reach(()))
        for place, value in self._variables.values():
            now = place.get()
            if now is not value and (x := original(place.owner, place.key, value, now)) is not now:
                place.set(x)
        for old, new in self._changed():
            for name in self._changed_attributes(old, new, books=True):
                was, now = (x.attributes.get(name, ABSENT) for x in (old, new))
                x = original(old.value, name, was, now)
                if x is not now and attributes(old.value).get(name, ABSENT) is now:  # still
                    set_attribute(old.value, name, x)
            if not identical(old.items, new.items) or old.hides_other_than(new):
                is_shared = shared().reaches(old.value) and not isinstance(old.value, LRU_CACHE)
                (old.remove_traced if is_shared else old.restore_contents)(new)

    def _changed(self) -> list[tuple[ShallowCopy, ShallowCopy]]:
        """The objects that may have changed, as they were and as they are."""
        return [(x, now) for x in self._copies.values() if (now := x.now()) is not x]

    def _changed_attributes(
        self, old: ShallowCopy, new: ShallowCopy, *, books: bool = False
    ) -> list[str]:
        a, b = old.attributes, new.attributes
        if identical(a, b):
            return []
        changed = (x for x in a | b if a.get(x, ABSENT) is not b.get(x, ABSENT))
        return [x for x in changed if self._follows(old.value, x) or (books and x in _BOOKS)]

    def _follows(self, owner: Any, name: str) -> bool:
        if isinstance(owner, nn.Module):
            return name not in _BOOKS
        if name in self.names:
            return True
        if isinstance(owner, type) and name.startswith("__"):
            return name not in _DECLARING
        if isinstance(owner, Tensor):
            return False
        return (home := _home(owner)) in self._reflective or package_of(home) in LIBRARIES

    def _visit(self, place: Place, x: Any) -> None:
        if is_unknown(x):
            return
        if isinstance(x, Tensor):
            self.tensors.append((place, x))
        if id(x) in VOLATILE and not (place.kind is Kind.PART and isinstance(x, type)):
            self.volatile.append(place)
        elif id(x) in self._copies:
            self._copies[id(x)].places.append(place)
        elif isinstance(x, ModuleType):
            self._visit_module(x)
        elif isinstance(x, type):
            self._visit_class(x)
        elif is_irreversible(x):
            self.irreversible.append(place)
        elif not (type(x) is dict and "__spec__" in x):  # a namespace, which goes by names
            if isinstance(x, np.ndarray):
                self.arrays.append((place, x))
                self._meet_array(x)
            elif isinstance(x, Generator):
                self.generators.append(x)
            self._visit_object(place, x)

    def _visit_class(self, x: type) -> None:
        for kind in _own_classes(x):
            if id(kind) not in self._copies:
                self._visit_object(Place(None, Kind.PART, 0, kind, kind.__name__), kind)

    def _add(self, parent: Place, kind: Kind, parts: Iterable[tuple[Any, Any]]) -> None:
        for key, x in parts:
            if not is_closed(type(x)) and not (type(x) is tuple and all_closed(x)):
                place = Place(parent, kind, key, x if kind is Kind.PART else None)
                is_tree = key in REGISTRIES or parent.key in REGISTRIES
                (self._registered if is_tree else self._pending).append((place, x))

    def _visit_object(self, place: Place, x: Any) -> None:
        own = self._copies[id(x)] = ShallowCopy.of(x, [place])
        if own.attributes:
            self._visit_attributes(place, x, own.attributes)
        if own.items and not isinstance(x, set):
            items = own.by_key()
            if not all_closed(items.values()):
                self._add(place, Kind.ITEM, items.items())
        if isinstance(x, FunctionType):
            for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
                self._variable(cell, Kind.ATTRIBUTE, "cell_contents", name)
            self._visit_code(x.__code__, x.__globals__)
        if not isinstance(x, type) and type(x) not in (dict, OrderedDict, list, tuple):
            self._visit_class(type(x))
            self._add(place, Kind.PART, enumerate(own.parts()))

    def _visit_attributes(self, place: Place, x: Any, own: dict[str, Any]) -> None:
        left = {name: y for name, y in own.items() if not is_closed(type(y))}

        def follow(*names: str) -> None:
            self._add(place, Kind.ATTRIBUTE, [(y, left.pop(y)) for y in names if y in left])

        follow(*(name for name in left if self._follows(x, name)))
        if waiting := [name for name in left if name not in _BOOKS]:
            self._waiting[_home(x),].append(functools.partial(follow, *waiting))
        for name in waiting:
            self._waiting[name].append(functools.partial(follow, name))

    def _variable(self, owner: Any, kind: Kind, key: str, name: str) -> None:
        if (id(owner), key) not in self._variables:
            place = Place(None, kind, key, owner, name)
            self._variables[id(owner), key] = place, (x := place.get())
            if x is ABSENT and key in BUILTINS:
                self.builtins.append(place)
            elif x is not ABSENT and not is_closed(type(x)):
                self._pending.append((place, x))

    def _visit_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        home = namespace.get("__name__")
        if package_of(home) in LIBRARIES:
            return
        names, is_own = _names(code), is_users(namespace)
        for name in names:
            self._variable(namespace, Kind.ITEM, name, name)
            # It may be imported in the function. What a mere library borrows, such as a test
            # runner, is no part of the model.
            is_near = is_own or name in LIBRARIES or package_of(name) == package_of(home)
            if is_near and name in sys.modules and name not in namespace:
                self._visit_module(sys.modules[name])
        arrived: list[Any] = [*names - self.names]
        self.names |= names
        self._visit_globals(self._modules, arrived)
        if names & _BY_ANY_NAME:
            self._reflective.add(str(home))
            arrived.append((home,))
        for key in arrived:
            for follow in self._waiting.pop(key, ()):
                follow()

    def _visit_module(self, module: ModuleType) -> None:
        namespace = vars(module)
        home = namespace.get("__name__")
        if (id(module), None) in self._variables or (
            package_of(home) in LIBRARIES and home not in VOLATILE_MODULES
        ):
            return
        self._variables[id(module), None] = Place(None, Kind.PART, 0, module), module
        self._modules.append(namespace)
        self._visit_globals([namespace], namespace.keys() & self.names)

    def _visit_globals(self, namespaces: list[dict[str, Any]], names: Iterable[str]) -> None:
        for name in sorted(names):
            for each in namespaces:
                if name in each:
                    self._variable(each, Kind.ITEM, name, f"{each.get('__name__')}.{name}")


class Reach(Snapshot):
    """What other threads name. Its roots are activations."""

    def __init__(self, roots: Sequence[Activation], entries: Sequence[Any] = ()) -> None:
        """`entries` are the functions that are being compiled, which a thread may only hold."""
        self._entries = set(map(id, entries))
        super().__init__(roots)

    def reaches(self, owner: Any, name: Any = None) -> bool:
        """An object's contents, or else its attribute or variable of this name."""
        if id(owner) not in self._copies:
            return (id(owner), name) in self._variables
        return name is None or self._follows(owner, name)

    def _begin(self) -> None:
        for each in self._roots:
            self._visit_code(each.code, each.namespace)
            self._add(Place(None, Kind.PART, 0), Kind.PART, enumerate(each.variables))

    def _visit(self, place: Place, x: Any) -> None:
        if id(x) not in self._entries:
            super()._visit(place, value_of(x) if is_unknown(x) else x)

    def _follows(self, owner: Any, name: str) -> bool:
        if isinstance(owner, nn.Module):
            return name in self.names or name == "_modules"
        return super()._follows(owner, name)


class Sharing:
    """What other threads can write, from now on."""

    def __init__(self, entries: Sequence[Any]) -> None:
        self._threads = OtherThreads()
        self._walk = functools.cache(lambda activations: Reach(activations, entries))

    def reach(self, *, waiting_too: bool = False) -> Reach:
        return self._walk(self._threads.activations(waiting_too=waiting_too))
