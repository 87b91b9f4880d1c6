"""Errors in OpenAI's form."""

import logging
import traceback

from fastapi import Response
from pydantic_core import to_json

from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.runtime.text.tokenizer import Unenforceable

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class ApiError(FuselineError):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> Json:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        return Response(
            to_json(self.body()), self.status, _HEADERS.get(self.status), "application/json"
        )


def overloaded() -> ApiError:
    return ApiError("The server's queue is full. Try again soon.", status=429, code="queue_full")


def failure(error: Exception) -> ApiError:
    """Logs where it happened, but not its message, which may quote a prompt."""
    if isinstance(error, Unenforceable):
        return ApiError(str(error))
    place = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("fuseline.serve").error("%s in\n%s", type(error).__name__, place)
    known = isinstance(error, FuselineError)
    return ApiError(str(error) if known else "The server failed. Its log says where.", status=500)


def json_response(body: Json) -> Response:
    return Response(to_json(body), media_type="application/json")
