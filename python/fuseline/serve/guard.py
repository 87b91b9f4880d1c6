"""What every request passes before it reaches an endpoint."""

import asyncio
import hmac
import ipaddress
import time
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fuseline.serve import limits
from fuseline.serve.errors import ApiError, failure, overloaded
from fuseline.serve.metrics import Metrics

_CLIENT_LEFT = 499  # as nginx counts it


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _named_host(headers: Headers) -> str | None:
    try:
        return urlsplit("//" + headers.get("host", "")).hostname
    except ValueError:
        return None


class Guard:
    """Checks who calls, reads the body within its limit, and cancels if the client leaves."""

    def __init__(self, app: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._app, self._api_key, self._metrics = app, api_key, metrics
        self._arriving = 0  # bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start, status, is_sent = time.perf_counter(), 0, False

        async def sending(message: Message) -> None:
            nonlocal status, is_sent
            if "status" in message:
                status = message["status"]
            else:
                is_sent = not message.get("more_body")
            await send(message)

        async def watch(work: asyncio.Future[None]) -> None:
            await receive()  # After the body, nothing comes but the end of the connection.
            if not is_sent:
                work.cancel()

        try:
            headers = Headers(scope=scope)
            self._admit(scope, headers)
            if (body := await self._read_body(headers, receive)) is not None:
                work = asyncio.ensure_future(self._app(scope, _replay(body), sending))
                watcher = asyncio.ensure_future(watch(work))
                try:
                    await work
                except asyncio.CancelledError:
                    if not watcher.done():
                        raise
                finally:
                    watcher.cancel()
        except Exception as error:
            refusal = error if isinstance(error, ApiError) else failure(error)
            if not status:
                await refusal.response()(scope, receive, sending)
        finally:
            seconds = time.perf_counter() - start
            self._metrics.count(scope["path"], status if is_sent else _CLIENT_LEFT, seconds)

    def _admit(self, scope: Scope, headers: Headers) -> None:
        # The server has no pages, so any page that calls it is of another origin.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise ApiError("A web page may not call this server.", status=403)
        if self._api_key is None:
            # A page's own name can be made to resolve to loopback, and then shows in Host.
            peer, _ = scope.get("client") or (None, None)
            if not (is_loopback(peer) and is_loopback(_named_host(headers))):
                raise ApiError("Without an API key, this server is for localhost only.", status=403)
        elif scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.encode("latin-1"), self._api_key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                raise ApiError(
                    "The API key is missing or wrong.", status=401, code="invalid_api_key"
                )

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client has left."""
        declared, body, start = int(headers.get("content-length", 0)), bytearray(), time.monotonic()
        try:
            while max(declared, len(body)) <= limits.BODY_BYTES:
                late = max(time.monotonic() - start - len(body) / limits.LEAST_RATE, 0)
                async with asyncio.timeout(limits.STALL_SECONDS - late):
                    message = await receive()
                if message["type"] == "http.disconnect":
                    return None
                body += message.get("body", b"")
                self._arriving += len(message.get("body", b""))
                if not message.get("more_body") and len(body) <= limits.BODY_BYTES:
                    return bytes(body)
                if self._arriving > limits.ARRIVING_BYTES:
                    raise overloaded()
        except TimeoutError:
            raise ApiError("The request's body has stopped arriving.", status=408) from None
        finally:
            self._arriving -= len(body)
        raise ApiError(f"The request's body is over {limits.BODY_BYTES >> 20} MiB.", status=413)


def _replay(body: bytes) -> Receive:
    messages = asyncio.Queue[Message]()
    messages.put_nowait({"type": "http.request", "body": body})
    return messages.get
