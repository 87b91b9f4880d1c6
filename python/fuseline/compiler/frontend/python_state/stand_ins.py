"""The functions that a dry run replaces, so that they give or take unknowns."""

import builtins
import datetime as dt
import os
import random
import secrets
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from fuseline.compiler.frontend.python_state.places import Place, is_users
from fuseline.compiler.frontend.python_state.unknown import Unknown, is_unknown, require_known

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time")
_ALWAYS: list[Any] = [getattr(time, x + unit) for x in _CLOCKS for unit in ("", "_ns")]
_ALWAYS += [os.urandom, uuid.uuid1, uuid.uuid4, random.SystemRandom]
_ALWAYS += [getattr(secrets, x) for x in secrets.__all__ if x != "compare_digest"]
_UNLESS_GIVEN: list[Any] = [time.localtime, time.gmtime, time.ctime, time.strftime, random.Random]
_UNLESS_GIVEN += [np.random.default_rng, np.random.RandomState, np.random.SeedSequence]
_UNLESS_GIVEN += np.random.BitGenerator.__subclasses__()
_CALENDARS, _NOW = (dt.datetime, dt.date), ("now", "utcnow", "today")

# What gives another result at each call and leaves no change behind, and the modules that have it.
VOLATILE = frozenset(map(id, (*_ALWAYS, *_UNLESS_GIVEN, *_CALENDARS)))
VOLATILE_MODULES = {"time", "timeit", "datetime", "os", "uuid", "secrets", "random"}
VOLATILE_MODULES |= {"numpy", "numpy.random"}
BUILTINS = ("len", "min", "max", "sum", "sorted", "hasattr")


class Volatile:
    """A clock or a source of noise, whose result is unknown to the model's own code.

    With a list of `uses`, it only notes there that it was asked.
    """

    def __init__(
        self, name: str, real: Any, uses: list[str] | None, *, always: bool = False
    ) -> None:
        self._name, self._real, self._thread = name, real, threading.get_ident()
        self._uses = uses
        self._always = always or any(real is x for x in _ALWAYS)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = is_users(sys._getframe(1).f_globals)  # and not a progress bar, for one
        given = [*args[1 if self._real is time.strftime else 0 :], *kwargs.values()]
        varies = self._always or all(x is None or is_unknown(x) for x in given)
        if own and varies and self._thread == threading.get_ident():
            if self._uses is None:
                return Unknown(f"{self._name}()")
            self._uses.append(self._name)
        return self._real(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        x = getattr(self._real, name)
        return Volatile(f"{self._name}.{name}", x, self._uses, always=True) if name in _NOW else x

    def __instancecheck__(self, x: Any) -> bool:
        return isinstance(x, self._real)


@contextmanager
def volatile_at(places: Iterable[Place], uses: list[str] | None = None) -> Iterator[None]:
    with ExitStack() as stack:
        for place in places:
            if place.is_writable and callable(real := place.get()) and not is_unknown(real):
                stack.callback(place.set, real)
                place.set(Volatile(place.name, real, uses))
        yield


def taking_unknowns(name: str) -> Callable[..., Any]:
    """One of `BUILTINS`, whose result may be unknown."""

    def function(*args: Any, **kwargs: Any) -> Any:
        if name == "hasattr":
            require_known(args)
        unknown = next(filter(is_unknown, args), None)
        return getattr(builtins, name)(*args, **kwargs) if unknown is None else abs(unknown)

    return function
