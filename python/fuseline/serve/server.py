"""The application on a socket, under uvicorn."""

import asyncio
import gc
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fuseline.errors import FuselineError
from fuseline.serve import limits
from fuseline.serve.app import check_key, make_app
from fuseline.serve.guard import is_loopback
from fuseline.serve.models import open_service
from fuseline.serve.options import Options

_IDLE_SECONDS = 75  # Longer than clients keep a connection, so that none is closed as it is reused.


class _Connection(HttpToolsProtocol):
    """uvicorn alone takes headers of any size, and waits forever for a client that has stalled."""

    _timer: asyncio.TimerHandle | None = None
    _head_bytes: int | None = 0  # while headers are due

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)
        self._await_headers()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is None or self.transport.is_closing():
            return
        self._head_bytes += len(data)
        if self._head_bytes > limits.HEADER_BYTES:
            self.send_400_response(f"The headers are over {limits.HEADER_BYTES >> 10} KiB.")
        else:
            self._await_headers()

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def _await_headers(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch(self.transport.get_write_buffer_size() + 1)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_watching()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_watching()

    def _watch(self, unsent_before: int) -> None:
        if (unsent := self.transport.get_write_buffer_size()) < unsent_before:
            self._timer = self.loop.call_later(limits.STALL_SECONDS, self._watch, unsent)
        else:
            self.transport.abort()

    def _stop_watching(self) -> None:
        if self._timer:
            self._timer.cancel()


def bind(host: str, port: int, api_key: str | None) -> socket.socket:
    check_key(api_key)
    if api_key is None and not is_loopback(host):
        raise FuselineError(
            f"Other machines could reach '{host}', so it needs an API key.\n"
            "Set FUSELINE_API_KEY, or pass --api-key."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise FuselineError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    return listener


def make_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    return uvicorn.Server(config)


def serve(
    options: Options, host: str, port: int, api_key: str | None, announce: Callable[[str], None]
) -> None:
    """Until SIGTERM or Ctrl-C, after which the requests that have arrived are still answered."""
    with bind(host, port, api_key) as listener:  # first, since a compile takes a while
        server = make_server(make_app(open_service(options), api_key))
        avoid_stalls()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again at the end.
        listener.listen()
        address = f"[{host}]" if ":" in host else host
        announce(f"http://{address}:{listener.getsockname()[1]}/v1")
        server.run([listener])


def avoid_stalls() -> None:
    """No stream should wait for a collection of torch's objects, nor a grammar for the GIL."""
    gc.collect()
    gc.freeze()
    sys.setswitchinterval(1e-4)
