"""A generation on its way to the client: whole, or as server-sent events."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from fuseline.format.flat import Json
from fuseline.runtime.text.codec import Codec
from fuseline.serve.choices import Choice, Choices, Scored
from fuseline.serve.errors import failure, json_response
from fuseline.serve.protocol import GenerationRequest

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]
_LEAST_LOGPROB = -9999.0  # The protocol's stand-in for minus infinity, which JSON lacks.


class GenerationResponse(Response, ABC):
    id_prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, request: GenerationRequest, choices: Choices, codec: Codec) -> None:
        super().__init__()
        self._request, self._choices, self._codec = request, choices, codec
        self._head = {
            "id": self.id_prefix + secrets.token_hex(12),
            "object": self.chunk_kind if request.stream else self.kind,
            "created": int(time.time()),
            "model": request.model,
        }

    @abstractmethod
    def whole(self, choice: Choice) -> Json: ...

    @abstractmethod
    def deltas(self, choice: Choice) -> Iterable[Json]:
        """For what it has since the last call."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._choices.reading():
            if self._request.stream:
                await self._stream(send)
                return
            async for _ in self._choices.changes():
                pass
        body = {"choices": [*map(self.whole, self._choices.all)], "usage": self._choices.usage()}
        await json_response(self._head | body)(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        has_usage = self._request.stream_options.include_usage
        head = self._head | ({"usage": None} if has_usage else {})
        event = b"data: " + to_json(head)[:-1].replace(b"%", b"%%") + b',"choices":[%b]}\n\n'
        try:
            async for changed in self._choices.changes():
                if body := b"".join(event % to_json(y) for x in changed for y in self.deltas(x)):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            usage = self._head | {"choices": [], "usage": self._choices.usage()}
            last = [to_json(usage), b"[DONE]"] if has_usage else [b"[DONE]"]
        except Exception as error:
            last = [to_json(failure(error).body())]
        await send(
            {"type": "http.response.body", "body": b"".join(b"data: %b\n\n" % x for x in last)}
        )

    def tokens_of(self, choice: Choice, text: str) -> Scored:
        ends = self._codec.generation["end_tokens"]
        return [(offset, x) for offset, x in choice.scored(text) if x.id not in ends]

    def scored(self, token: int, logprob: float | None) -> Json:
        assert logprob is not None
        spelling = self._codec.tokenizer.spelling(token)
        return {
            "token": spelling.decode(errors="backslashreplace"),
            "logprob": max(_LEAST_LOGPROB, logprob),
            "bytes": [*spelling],
        }
