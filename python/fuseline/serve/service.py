"""What the endpoints of any kind of model share."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request, Response

from fuseline.errors import FuselineError
from fuseline.runtime.scheduler import QueueFull
from fuseline.runtime.text.tokenizer import PromptTooLong
from fuseline.serve.errors import ApiError, overloaded
from fuseline.serve.metrics import Metrics

Endpoint = Callable[[Request], Awaitable[Response]]
T = TypeVar("T")


class Service:
    """A model under a name. Its slow work runs on threads, behind a queue of limited length."""

    def __init__(self, name: str, threads: int, capacity: int) -> None:
        self.name, self.metrics = name, Metrics()
        self.endpoints: dict[str, Endpoint] = {}  # by their paths
        self._pool = ThreadPoolExecutor(threads, "fuseline-serve")
        self._capacity, self._jobs = capacity, 0
        self.metrics.gauge("jobs", "Requests on a thread, or waiting for one.", lambda: self._jobs)

    def check_name(self, name: str) -> None:
        if name != self.name:
            message = f"The model '{name[:200]}' is not here. This server has '{self.name}'."
            raise ApiError(message, "model", status=404, code="model_not_found")

    async def run(self, job: Callable[[threading.Event], T], pool: Executor | None = None) -> T:
        """The job's event is set once nobody waits for its result."""
        if self._jobs >= self._capacity:
            raise overloaded()
        self._jobs += 1
        abandoned = threading.Event()
        try:
            return await asyncio.wrap_future((pool or self._pool).submit(job, abandoned))
        except ApiError:
            raise
        except QueueFull:
            raise overloaded() from None
        except PromptTooLong as error:
            raise ApiError(str(error), code="context_length_exceeded") from None
        except FuselineError as error:
            raise ApiError(str(error)) from None
        finally:
            self._jobs -= 1
            abandoned.set()
