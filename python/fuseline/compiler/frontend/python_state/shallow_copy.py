"""One Python object, one level deep: its attributes, its items, and what it hides."""

import functools
import gc
import io
import operator
import os
import random
import threading
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from types import (
    CodeType,
    FunctionType,
    GenericAlias,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    UnionType,
)
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from fuseline.compiler.frontend.python_state.places import (
    ABSENT,
    LIBRARIES,
    Place,
    attributes,
    by_type,
    namespace,
    package_of,
    set_item,
    slots,
)
from fuseline.compiler.frontend.python_state.statements import only_logs
from fuseline.compiler.frontend.python_state.unknown import is_unknown, value_of

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, Enum, np.generic, np.dtype)
PLAIN += (torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format)  # type: ignore[assignment]
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DECLARATIONS = (CodeType, GenericAlias, UnionType, GetSetDescriptorType, MemberDescriptorType)
# Their objects keep books of their own, which change under any call.
_CLOSED = {"logging", "threading", "concurrent", "asyncio", "multiprocessing", "pathlib"}
_CLOSED |= {"typing", "inspect", "re", "abc", "_abc", "importlib", "_frozen_importlib", "ctypes"}
_CLOSED |= {"torch", "sympy", "dataclasses"}
# But these hold values for their user.
_OPEN: tuple[str, ...] = ("torch.nn.", "torch.distributions.", "torch._C.Generator", "torch.optim.")
_OPEN += ("torch.quasirandom.", "torch.utils.data.", "torch.amp.")
_OPEN += ("threading.Event", "threading.Semaphore", "threading.BoundedSemaphore", "ctypes.c_")
_OPEN += ("concurrent.futures._base.Future", "asyncio.locks.Event", "asyncio.queues.", "torch.ao.")
# What goes into these cannot be taken back, or another process may be using them.
_CHANNELS: tuple[str, ...] = ("_queue.", "_asyncio.Future", "multiprocessing.synchronize.Event")
_CHANNELS += (
    "multiprocessing.queues.",
    "multiprocessing.sharedctypes.",
    "multiprocessing.managers.",
)
_CONTAINERS = frozenset((dict, list, tuple, set, OrderedDict, deque))
_PARTLESS = (*_CONTAINERS, Tensor, io.IOBase, threading.local)
_IMMUTABLE_TYPE = 1 << 8  # a flag of CPython's
LRU_CACHE = type(functools.cache(id))


@by_type
def is_closed(kind: type) -> bool:
    name = f"{kind.__module__}.{kind.__name__}"
    opened = name.startswith(_OPEN + _CHANNELS) or issubclass(kind, nn.Module)
    closed = issubclass(kind, (*PLAIN, *weakref.ProxyTypes, *_DECLARATIONS))
    opened |= issubclass(kind, Tensor | torch._C.Future)
    return (closed or package_of(name) in _CLOSED) and not (opened or issubclass(kind, type))


def all_closed(values: Iterable[Any]) -> bool:
    return all(map(is_closed, set(map(type, values))))


@by_type
def is_built_in(kind: type) -> bool:
    """Whether its objects may have more in them than attributes."""
    in_c = (x.__flags__ & _IMMUTABLE_TYPE for x in kind.__mro__[:-1])
    return any(in_c) or id(kind.__new__) != id(object.__new__)


def is_irreversible(x: Any) -> bool:
    """Whether nothing can undo a use of it, as with an iterator or a file that is written."""
    if isinstance(x, io.IOBase):
        return _position(x) is None
    if isinstance(x, torch._C.Future):
        return not x.done()
    return _is_one_way(type(x))


@by_type
def _is_one_way(kind: type) -> bool:
    iterates = hasattr(kind, "__next__") and is_built_in(kind)
    is_channel = f"{kind.__module__}.{kind.__name__}".startswith(_CHANNELS)
    return iterates or is_channel or issubclass(kind, random.SystemRandom)


def _position(file: Any) -> int | None:
    with suppress(OSError, ValueError):
        if isinstance(file, io.StringIO | io.BytesIO) or not file.writable():
            return int(file.tell())
    return None


def is_traced(x: Any, depth: int = 3) -> bool:
    """Whether it is or holds a stand-in, which only a trace can have made."""
    if is_unknown(x) or isinstance(x, (FakeTensor, *_SYMBOLIC)):
        return True
    if not depth or is_closed(type(x)) or callable(x):
        return False
    items = _items(x) or ()
    parts = [*attributes(x).values(), *(items.values() if isinstance(items, dict) else items)]
    return any(is_traced(part, depth - 1) for part in parts)


def untraced(old: Any, new: Any) -> Any:
    """What belongs in a place that other threads write too."""
    if not is_traced(new):
        return new
    return old if value_of(new) is ABSENT else value_of(new)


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
    if isinstance(x, io.StringIO | io.BytesIO):
        return None if x.closed else [(*cast(Any, x).__getstate__()[:-1], None)]
    if isinstance(x, io.IOBase):
        return _position(x)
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
    elif x is os.environ:
        for name in x.keys() | state.keys():
            set_item(x, name, state.get(name, ABSENT))
    elif isinstance(state, int):
        x.seek(state)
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
    held = [x for x in gc.get_referents(function) if x is not vars(function)]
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
    """`a` is a copy, and `b` may be any container of its kind."""
    if not a or not b:
        return not a and not b
    same = len(a) == len(b) and all(map(operator.is_, a, b))
    return same and (type(a) is list or all(map(operator.is_, a.values(), b.values())))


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
        if type(x) in _CONTAINERS:
            return cls(x, places, {}, _items(x) if x else None, None)
        if isinstance(x, FunctionType | type | Tensor):
            return cls(x, places, dict(namespace(x)), None, None)
        if x is os.environ:
            return cls(x, places, {}, None, dict(x))
        items = _items(x)
        hidden: Any
        if isinstance(x, LRU_CACHE):
            acts = not only_logs(x.__wrapped__)  # if it gives None, it was called for its effect
            hidden = [y for y in _cached(x) if not _is_plain(y) or (y is None and acts)]
        else:
            hidden = _hidden(x) if items is None and is_built_in(type(x)) else None
        return cls(x, places, attributes(x), items, hidden)

    def now(self) -> "ShallowCopy":
        """Itself, as a rule, if the object has not changed."""
        x = self.value
        if type(x) in _CONTAINERS:
            same = type(x) is tuple or identical(self.items, x)
        else:
            same = self.items is None and self.hidden is None and not slots(type(x))
            same = same and identical(self.attributes, namespace(x))
        return self if same else ShallowCopy.of(x, self.places)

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
        if isinstance(x, _PARTLESS) or not is_built_in(type(x)):
            return ()
        return [part for part in gc.get_referents(x) if part is not namespace(x)]

    def hides_other_than(self, now: "ShallowCopy") -> bool:
        if isinstance(self.value, LRU_CACHE):
            return bool(Counter(map(id, now.hidden)) - Counter(map(id, self.hidden)))
        return self.hidden is not None and not _same_hidden(self.hidden, now.hidden)

    def restore_contents(self, now: "ShallowCopy") -> None:
        """An `lru_cache` that has gained a tensor, or anything else that can change, is cleared."""
        if not identical(self.items, now.items):
            _set_items(self.value, self.items or {})
        if self.hides_other_than(now):
            _set_hidden(self.value, self.hidden)

    def remove_traced(self, now: "ShallowCopy") -> None:
        """Takes out what is surely a trace's, and leaves what another thread may have written."""
        x, old = self.value, self.by_key()
        if isinstance(x, set) or identical(self.items, now.items):
            return
        for key, item in reversed(now.by_key().items()):
            if not is_traced(item):
                continue
            if isinstance(x, dict) or (len(old) == len(x) > key and x[key] is item):
                was = untraced(old.get(key, ABSENT), item)
                if not isinstance(x, dict) or x.get(key) is item:  # as it still should be
                    set_item(x, key, was)
            else:
                with suppress(ValueError):  # another thread has taken it
                    del x[list(map(id, x)).index(id(item))]
