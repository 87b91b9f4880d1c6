"""One Python object, one level deep: its attributes, its items, and what it hides."""

import functools
import gc
import io
import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from types import CodeType, FunctionType, MethodType
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fuseline.compiler.frontend.python_state.places import (
    Place,
    attributes,
    slots,
)
from fuseline.compiler.frontend.python_state.unknown import Unknown

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, Enum, np.generic, np.dtype)
PLAIN += (torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format)  # type: ignore[assignment]
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "sympy", "fuseline", "cython_runtime"}
# Their objects keep books of their own, which change under any call.
_CLOSED = {"logging", "threading", "concurrent", "asyncio", "multiprocessing", "pathlib", "os"}
_CLOSED |= {"typing", "inspect", "re", "abc", "_abc", "importlib", "_frozen_importlib", "ctypes"}
_CLOSED |= {"torch", "sympy"}
_OPEN = ("torch.nn.", "torch.distributions.", "torch._C.Generator")
_T = TypeVar("_T")
_IMMUTABLE_TYPE = 1 << 8  # a flag of CPython's
LRU_CACHE = type(functools.cache(id))


_by_type: Callable[[Callable[[type], _T]], Callable[[type], _T]] = functools.lru_cache(4096)


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


@_by_type
def is_closed(kind: type) -> bool:
    name = f"{kind.__module__}.{kind.__name__}"
    opened = name.startswith(_OPEN) or issubclass(kind, nn.Module)
    closed = issubclass(kind, (*PLAIN, *weakref.ProxyTypes, io.IOBase, CodeType, Unknown))
    return (closed or package_of(name) in _CLOSED) and not (opened or issubclass(kind, type))


_slots = _by_type(slots)


@_by_type
def is_built_in(kind: type) -> bool:
    """Whether its objects may have more in them than attributes."""
    in_c = (x.__flags__ & _IMMUTABLE_TYPE for x in kind.__mro__[:-1])
    return any(in_c) or id(kind.__new__) != id(object.__new__)


def _is_plain(x: Any) -> bool:
    if isinstance(x, tuple | frozenset):
        return all(map(_is_plain, x))
    return not isinstance(x, (Tensor, *_SYMBOLIC)) and (is_closed(type(x)) or callable(x))


def _hidden(x: Any) -> Any:
    """The state of a built-in object that is in no attribute or item, such as a generator's."""
    if isinstance(x, np.ndarray):
        return x.copy() if x.flags.writeable and not isinstance(x, np.memmap) else None
    if isinstance(x, ContextVar):
        with suppress(LookupError):
            return [x.get()]
        return []
    if hasattr(type(x), "__setstate__") and not isinstance(x, functools.partial):
        with suppress(Exception):  # it does not pickle after all
            return [x.__reduce_ex__(4)[2]]
    with suppress(TypeError, ValueError), memoryview(x) as view:
        return None if view.readonly else view.tobytes()
    return None


def _set_hidden(x: Any, state: Any) -> None:
    if isinstance(x, LRU_CACHE):
        x.cache_clear()
    elif isinstance(x, np.ndarray):
        np.copyto(x, state)
    elif isinstance(x, ContextVar):
        for value in state:  # nothing can unset it
            x.set(value)
    elif isinstance(state, list):
        x.__setstate__(*state)
    elif hasattr(x, "extend"):
        x[:] = type(x)(*([x.typecode] if hasattr(x, "typecode") else []), state)
    else:
        memoryview(x).cast("B")[:] = state


def _same_hidden(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        with torch.utils._python_dispatch._disable_current_modes():
            return a is b or torch.equal(a, b)
    if isinstance(a, dict) and isinstance(b, dict):
        a, b = list(a.items()), list(b.items())
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(_same_hidden, a, b))
    return a is b or same_plain(a, b) or not (isinstance(a, PLAIN) or isinstance(b, PLAIN))


def same_plain(a: Any, b: Any) -> bool:
    return type(a) is type(b) and isinstance(a, PLAIN) and (a is b or repr(a) == repr(b))


def _cached(function: Any) -> list[Any]:
    """What an `lru_cache` holds, without the table that it keeps it in."""
    if not function.cache_info().currsize:
        return []
    held = gc.get_referents(function)
    if function.cache_info().maxsize is None:
        return [x for table in held if type(table) is dict for x in table.values()]
    tables = (x for x in held if type(x) is dict)
    links = {id(x) for x in tables if any("_lru_list" in str(type(y)) for y in x.values())}
    return [x for x in held if id(x) not in links]


def _items(x: Any) -> dict[Any, Any] | list[Any] | None:
    if isinstance(x, dict):
        return dict(x.items() if type(x).__module__ == "collections" else dict.items(x))
    return list(x) if isinstance(x, list | tuple | deque | set) else None


def _set_items(x: Any, items: Any) -> None:
    base = next(kind for kind in type(x).__mro__ if package_of(kind.__module__) in LIBRARIES)
    base.clear(x)  # type: ignore[attr-defined]
    if isinstance(x, dict):
        for key, value in items.items():
            base.__setitem__(x, key, value)  # type: ignore[index]
    else:
        getattr(base, "update" if isinstance(x, set) else "extend")(x, items)


def identical(a: Any, b: Any) -> bool:
    if not a or not b:
        return not a and not b
    same = len(a) == len(b) and all(map(operator.is_, a, b))
    return same and (isinstance(a, list) or all(map(operator.is_, a.values(), b.values())))


@dataclass(slots=True)
class ShallowCopy:
    """One object, one level deep."""

    value: Any
    places: list[Place]
    attributes: dict[str, Any]
    items: dict[Any, Any] | list[Any] | None
    hidden: Any

    @classmethod
    def of(cls, x: Any, places: list[Place]) -> Self:
        if type(x) in (dict, list, tuple, set):
            return cls(x, places, {}, _items(x), None)
        items = _items(x)
        hidden: Any
        if isinstance(x, LRU_CACHE):
            hidden = [y for y in _cached(x) if not _is_plain(y)]
        else:
            hides = items is None and is_built_in(type(x)) and not isinstance(x, type)
            hidden = _hidden(x) if hides else None
        return cls(x, places, attributes(x, _slots), items, hidden)

    def by_key(self) -> dict[Any, Any]:
        if isinstance(self.value, set):
            return dict.fromkeys(sorted(map(id, self.items or ())))
        return self.items if isinstance(self.items, dict) else dict(enumerate(self.items or ()))

    def parts(self) -> Iterable[Any]:
        """What it holds that is neither an attribute nor an item."""
        x = self.value
        if isinstance(x, FunctionType):
            return x.__defaults__, x.__kwdefaults__
        if isinstance(x, MethodType):
            return x.__self__, x.__func__
        if isinstance(x, weakref.ref):
            return [x()]
        if isinstance(x, ContextVar | LRU_CACHE):
            return self.hidden  # type: ignore[no-any-return]
        if isinstance(x, set):
            return x
        if self.items is not None or not is_built_in(type(x)):
            return ()
        namespace = getattr(x, "__dict__", None) if self.attributes else None
        return [part for part in gc.get_referents(x) if part is not namespace]

    def hides_other_than(self, now: "ShallowCopy") -> bool:
        if isinstance(self.value, LRU_CACHE):
            return not set(map(id, now.hidden)) <= set(map(id, self.hidden))
        return self.hidden is not None and not _same_hidden(self.hidden, now.hidden)

    def restore_contents(self, now: "ShallowCopy") -> None:
        """An `lru_cache` that has gained a tensor, or anything else that can change, is cleared."""
        if not identical(self.items, now.items):
            _set_items(self.value, self.items)
        if self.hides_other_than(now):
            _set_hidden(self.value, self.hidden)
