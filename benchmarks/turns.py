"""Processes compile side by side, but a tuner must have the GPU to itself."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LOCK = "FUSELINE_BENCHMARK_LOCK"  # the variable that names the file on which they take turns

_holder = threading.local()


@contextmanager
def gpu_turn() -> Iterator[None]:
    if LOCK not in os.environ or getattr(_holder, "holds", False):
        yield
        return
    with Path(os.environ[LOCK]).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        _holder.holds = True
        try:
            yield
        finally:
            _holder.holds = False
