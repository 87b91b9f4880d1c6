"""Requests that share a language model's steps. csrc/core/scheduler.h runs them."""

import atexit
import sys
from collections.abc import Iterator
from typing import NamedTuple, Protocol
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from fuseline.errors import FuselineError
from fuseline.native import _native


class Token(NamedTuple):
    """Log-probabilities are the model's own, before any setting or mask has changed them."""

    id: int
    logprob: float | None  # None unless asked for
    top: list[tuple[int, float]]  # the likeliest ids with their log-probabilities


class Constraint(Protocol):
    """Says which tokens may come next. It is called from the scheduler's thread."""

    def fill(self, mask: NDArray[np.uint32]) -> None:
        """The mask comes as zeros. Bit `i % 32` of word `i // 32` allows token `i`."""

    def accept(self, token: int) -> None:
        """Gets each new token, before the next `fill`."""


class QueueFull(FuselineError):
    """All slots are taken, and `max_waiting` requests wait for one."""


class Load(NamedTuple):
    slots: int
    running: int
    waiting: int


class Reply:
    """The tokens of a request, as they come. Dropping it cancels the request."""

    def __init__(self, native: _native.Reply) -> None:
        self._native = native

    def __iter__(self) -> Iterator[Token]:
        """Waits for each."""
        while self._native.wait():
            yield from map(Token._make, self._native.read(1))

    def read(self) -> list[Token]:
        """What has arrived since. It never waits. After the last token of a failure, it raises."""
        return [*map(Token._make, self._native.read(sys.maxsize))]

    def fileno(self) -> int:
        """Readable while `read` has something, and from the end on. It closes with the reply."""
        return self._native.fileno()

    def cancel(self) -> None:
        """Frees its slot, and drops what is unread."""
        self._native.cancel()

    @property
    def finish_reason(self) -> str | None:
        """Once all has been read: "stop" after an end token, "length" or "cancelled"."""
        return self._native.finish_reason

    @property
    def prompt_tokens(self) -> int:
        return self._native.prompt_tokens

    @property
    def cached_tokens(self) -> int:
        """Those of the prompt that its slot held. It is known by the first token."""
        return self._native.cached_tokens


class NativeConstraint:
    """A constraint as the runtime calls it."""

    def __init__(self, constraint: Constraint) -> None:
        if not all(callable(getattr(constraint, name, None)) for name in ("fill", "accept")):
            raise FuselineError("constraint must have the methods fill(mask) and accept(token).")
        self._fill, self.accept = constraint.fill, constraint.accept

    def fill(self, mask: bytearray) -> None:
        self._fill(np.frombuffer(mask, np.uint32))


_schedulers = WeakSet[_native.Scheduler]()


def new_scheduler(session: _native.Session) -> _native.Scheduler:
    _schedulers.add(scheduler := _native.Scheduler(session))
    return scheduler


@atexit.register
def _stop_threads() -> None:
    """None may be in a callback when the interpreter ends."""
    for scheduler in [*_schedulers]:
        scheduler.stop_thread()
