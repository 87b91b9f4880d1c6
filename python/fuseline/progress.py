"""What a long compile is doing, on a terminal. A short one shows nothing."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress

Item = TypeVar("Item")

_QUIET_SECONDS = 1.5
_display: ContextVar["Progress | None"] = ContextVar("display", default=None)


@contextmanager
def showing_progress(activity: str) -> Iterator[None]:
    """The stages within it are listed under `activity`, or under an outer one."""
    if _display.get() is not None or not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    from rich import progress
    from rich.console import Console

    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    display.add_task(activity, total=None)
    token, timer = _display.set(display), threading.Timer(_QUIET_SECONDS, display.start)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        display.live.stop()
        _display.reset(token)


@contextmanager
def stage(title: str) -> Iterator[None]:
    if (display := _display.get()) is None:
        yield
        return
    task = display.add_task(f"  {title}", total=None)
    try:
        yield
    finally:
        display.remove_task(task)


@contextmanager
def counting(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """A stage that is told how much further it has come."""
    if (display := _display.get()) is None:
        yield lambda _: None
        return
    task = display.add_task(f"  {title}", total=total)
    try:
        yield partial(display.advance, task)
    finally:
        display.remove_task(task)


def track(items: Sequence[Item], title: str) -> Iterator[Item]:
    """A stage that counts its items."""
    with counting(title, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
