"""All the Python state that a model can reach, so that changes to it can be found and undone.

The walk follows attributes, items, closures, classes and globals, and whatever a built-in object
refers to. It reads the names in the model's code, and leaves what no such code names: an
application may be behind a closure, with other threads at work in it.
"""

import copy
import functools
import operator
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from fuseline.compiler.frontend.python_state.places import (
    ABSENT,
    Kind,
    Place,
    set_attribute,
)
from fuseline.compiler.frontend.python_state.shallow_copy import (
    LIBRARIES,
    LRU_CACHE,
    PLAIN,
    ShallowCopy,
    identical,
    is_built_in,
    is_closed,
    package_of,
    same_plain,
)
from fuseline.compiler.frontend.python_state.unknown import is_unknown

_BOOKS = ("_flat_weights", "_flat_weight_refs")  # an RNN's, on which of its weights are fakes
_RANDOM_MODULES = ("random", "numpy", "numpy.random")
_BY_ANY_NAME = {"getattr", "setattr", "vars", "__dict__"}


def _home(x: Any) -> str:
    """The Python module whose code may use any of its attributes, if that computes their names.

    An installed package has no such say over classes, or all of transformers would be walked.
    """
    if not isinstance(x, type):
        return type(x).__module__
    installed = "-packages" in str(getattr(sys.modules.get(x.__module__), "__file__", ""))
    return "" if installed else x.__module__


def _names(code: CodeType) -> set[str]:
    nested = (
        _names(x) if isinstance(x, CodeType) else {x}
        for x in code.co_consts
        if isinstance(x, CodeType | str)
    )
    return set(code.co_names).union(*nested)


@dataclass
class Change:
    place: Place
    before: Any
    after: Any  # the same as `before`, if that was changed in place
    holders: list[Place]  # through which the model gets at it


class Snapshot:
    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        self.names = {"forward"}  # that the model's code mentions
        self.tensors: list[tuple[Place, Tensor]] = []
        self.iterators: list[Place] = []  # built-in ones, which nothing can wind back
        self._copies: dict[int, ShallowCopy] = {}
        self._variables: dict[tuple[int, Any], tuple[Place, Any]] = {}
        self._reflective: set[str] = set()  # the Python modules whose code computes names
        self._waiting: dict[Any, list[Callable[[], None]]] = defaultdict(list)
        self._pending = deque((Place(None, Kind.PART, 0, x), x) for x in roots)
        while self._pending:
            self._visit(*self._pending.popleft())

    def walk_again(self) -> "Snapshot":
        return Snapshot(*self._roots)

    def places_of(self, place: Place) -> list[Place]:
        """All that hold the object which is at `place`."""
        return next((x.places for x in self._copies.values() if place in x.places), [place])

    def again(self) -> "Snapshot":
        """The same objects as they are now, which costs less than a new walk."""
        new = copy.copy(self)
        new._copies = {n: ShallowCopy.of(x.value, x.places) for n, x in self._copies.items()}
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
        for each in self._copies.values():
            objects(each, ShallowCopy.of(each.value, each.places))
        return found

    def restore(self) -> None:
        for place, value in self._variables.values():
            if place.get() is not value:
                place.set(value)
        for old in self._copies.values():
            x, new = old.value, ShallowCopy.of(old.value, old.places)
            for name in self._changed_attributes(old, new, books=True):
                set_attribute(x, name, old.attributes.get(name, ABSENT))
            old.restore_contents(new)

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
            return name not in ("__init__", "__init_subclass__")
        return _home(owner) in self._reflective or package_of(_home(owner)) in LIBRARIES

    def _visit(self, place: Place, x: Any) -> None:
        if isinstance(x, Tensor):
            self.tensors.append((place, x))
        elif id(x) in self._copies:
            self._copies[id(x)].places.append(place)
        elif isinstance(x, ModuleType):
            self._visit_module(x)
        elif isinstance(x, type):
            for kind in x.__mro__:
                if id(kind) not in self._copies and package_of(kind.__module__) not in LIBRARIES:
                    self._visit_object(Place(None, Kind.PART, 0, kind, kind.__name__), kind)
        elif hasattr(type(x), "__next__") and is_built_in(type(x)):
            self.iterators.append(place)
        elif not (type(x) is dict and "__spec__" in x):  # a namespace, which goes by names
            self._visit_object(place, x)

    def _add(self, place: Place, x: Any) -> None:
        if issubclass(type(x), Tensor) or not is_closed(type(x)):
            self._pending.append((place, x))

    def _visit_object(self, place: Place, x: Any) -> None:
        own = self._copies[id(x)] = ShallowCopy.of(x, [place])

        def follow(name: str) -> None:
            if (value := left.pop(name, ABSENT)) is not ABSENT:
                self._add(Place(place, Kind.ATTRIBUTE, name), value)

        left = dict(own.attributes)
        for name in own.attributes:
            if self._follows(x, name):
                follow(name)
            elif name not in _BOOKS:
                self._waiting[name].append(later := functools.partial(follow, name))
                self._waiting[_home(x),].append(later)
        if own.items and not isinstance(x, set):
            for key, value in own.by_key().items():
                if type(value) not in PLAIN:
                    self._add(Place(place, Kind.ITEM, key), value)
        if isinstance(x, FunctionType):
            self._visit_function(x)
        if not isinstance(x, type):
            for n, part in enumerate([type(x), *own.parts()]):
                self._add(Place(place, Kind.PART, n, part), part)

    def _variable(self, owner: Any, kind: Kind, key: str, name: str) -> None:
        if (id(owner), key) not in self._variables:
            place = Place(None, kind, key, owner, name)
            self._variables[id(owner), key] = place, place.get()
            if place.get() is not ABSENT:
                self._add(place, place.get())

    def _visit_function(self, function: FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._variable(cell, Kind.ATTRIBUTE, "cell_contents", name)
        home = namespace.get("__name__")
        if package_of(home) in LIBRARIES:
            return
        names = _names(code)
        for name in names:
            self._variable(namespace, Kind.ITEM, name, name)
            if name in sys.modules and name not in namespace:  # it may be imported in the function
                self._visit_module(sys.modules[name])
        arrived: list[Any] = [*names - self.names]
        self.names |= names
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
            package_of(home) in LIBRARIES and home not in _RANDOM_MODULES
        ):
            return
        self._variables[id(module), None] = Place(None, Kind.PART, 0, module), module
        for name in list(namespace):
            follow = functools.partial(self._variable, namespace, Kind.ITEM, name, f"{home}.{name}")
            follow() if name in self.names else self._waiting[name].append(follow)
