"""Where a Python value is kept: an attribute, an item or a variable, and the way to it."""

import functools
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from types import CellType, MemberDescriptorType
from typing import Any, TypeVar

ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "nothing"})()
LIBRARIES = sys.stdlib_module_names | {
    "torch",
    "numpy",
    "sympy",
    "fuseline",
    "cython_runtime",
    "_pytest",
}
REGISTRIES = ("_modules", "_buffers", "_parameters")  # whose items read as a module's attributes
_T = TypeVar("_T")

by_type: Callable[[Callable[[type], _T]], Callable[[type], _T]] = functools.lru_cache(4096)


class Kind(Enum):
    ATTRIBUTE = auto()
    ITEM = auto()
    PART = auto()  # what an object holds and gives no way to replace, such as a method's `self`


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


def is_users(namespace: dict[str, Any]) -> bool:
    """Whether a Python module may be part of a model. An installed one must use torch for that."""
    is_installed = "-packages" in str(namespace.get("__file__"))
    is_library = package_of(namespace.get("__name__")) in LIBRARIES
    return not is_library and ("torch" in namespace or not is_installed)


@by_type
def slots(kind: type) -> dict[str, Any]:
    classes = (vars(x) for x in kind.__mro__ if "__slots__" in vars(x))
    return {
        name: x for own in classes for name, x in own.items() if type(x) is MemberDescriptorType
    }


def namespace(owner: Any) -> Any:
    """An object's `__dict__` itself, or an empty one."""
    if issubclass(type(owner), threading.local):
        return vars(owner)
    return object.__getattribute__(owner, "__dict__") if type(owner).__dictoffset__ else {}


def attributes(owner: Any) -> dict[str, Any]:
    """A copy of an object's own attributes. None of its code runs."""
    found: dict[str, Any] = {}
    if type(owner) is CellType:
        with suppress(ValueError):
            found["cell_contents"] = owner.cell_contents
        return found
    found.update(namespace(owner))
    for name, slot in slots(type(owner)).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(owner)
    return found


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Goes past the class's own `__setattr__`. ABSENT deletes."""
    if isinstance(owner, type | CellType) or name in slots(type(owner)):
        base: Any = type if isinstance(owner, type) else object
        if value is ABSENT:
            base.__delattr__(owner, name)
        else:
            base.__setattr__(owner, name, value)
    else:
        set_item(vars(owner), name, value)


def set_item(owner: Any, key: Any, value: Any) -> None:
    if value is ABSENT:
        owner.pop(key, None)
    else:
        owner[key] = value


@dataclass(eq=False, slots=True)
class Place:
    """`key` of whatever is at `parent` now. A root has no parent, but an `owner` and a name."""

    parent: "Place | None"
    kind: Kind
    key: Hashable
    owner: Any = None
    root_name: str = ""

    @property
    def name(self) -> str:
        """As the model's code would spell it, and as `state_dict` does."""
        if self.parent is None:
            return self.root_name
        if self.kind is Kind.PART or self.key in REGISTRIES:
            return self.parent.name
        if self.kind is Kind.ITEM and self.parent.key not in REGISTRIES:
            return f"{self.parent.name}[{self.key!r}]"
        return f"{self.parent.name}.{self.key}".removeprefix(".")

    @property
    def is_registered(self) -> bool:
        """Whether it is a module's buffer or parameter."""
        return self.parent is not None and self.parent.key in REGISTRIES[1:]

    @property
    def is_writable(self) -> bool:
        if self.kind is Kind.ITEM and self.parent and isinstance(self._holder(), tuple):
            return self.parent.is_writable
        return self.kind is not Kind.PART

    def _holder(self) -> Any:
        return self.parent.get() if self.parent else self.owner

    def get(self) -> Any:
        """ABSENT if the way to it has gone."""
        if self.kind is Kind.PART:
            return self.owner
        holder = self._holder()
        if self.kind is Kind.ATTRIBUTE:
            return attributes(holder).get(str(self.key), ABSENT)
        if type(holder) is dict:
            return holder.get(self.key, ABSENT)
        with suppress(LookupError, TypeError):
            return holder.get(self.key, ABSENT) if isinstance(holder, dict) else holder[self.key]
        return ABSENT

    def set(self, value: Any) -> None:
        """A tuple on the way is replaced."""
        holder = self._holder()
        if self.kind is Kind.ATTRIBUTE:
            set_attribute(holder, str(self.key), value)
        elif isinstance(holder, tuple) and self.parent:
            items = [value if n == self.key else x for n, x in enumerate(holder)]
            self.parent.set(tuple.__new__(type(holder), items))
        else:
            set_item(holder, self.key, value)
