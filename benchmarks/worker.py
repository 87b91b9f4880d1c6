"""An object in a process of its own, whose crash is then only an exception."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

_served: Any = None  # in a worker's process, its object


def _make(make: Callable[[], Any], kernel_cache: Path) -> None:
    global _served  # noqa: PLW0603
    os.environ["FUSELINE_CACHE_DIR"] = str(kernel_cache)
    _served = make()


def _call(method: str, *args: Any) -> Any:
    if _served is None:
        raise RuntimeError("its set-up failed")
    return getattr(_served, method)(*args)


@torch.no_grad()
def _run(task: Callable[..., Any], *args: Any) -> Any:
    try:
        return task(*args)
    except Exception as error:
        # Some of torch's exceptions do not pickle. The traceback travels as text either way.
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


class Worker:
    """Calls the methods of what `make` returns, one at a time and in order."""

    def __init__(self, make: Callable[[], Any], kernel_cache: Path) -> None:
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.ready = self.process.submit(_run, _make, make, kernel_cache)

    def ask(self, method: str, *args: Any) -> Future[Any]:
        if self.ready.done() and self.ready.exception():
            return self.ready  # which has the cause
        try:
            return self.process.submit(_run, _call, method, *args)
        except BrokenExecutor as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed

    def stop(self) -> None:
        self.process.shutdown(cancel_futures=True)
