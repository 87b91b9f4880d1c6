"""The endpoints of a model that generates text."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request, Response

from fuseline.runtime.language_model import LanguageModel
from fuseline.serve.chat import Chat
from fuseline.serve.completions import complete
from fuseline.serve.protocol import ChatRequest, CompletionRequest, GenerationRequest
from fuseline.serve.service import Endpoint, Service

_THREADS = 4  # that prepare requests, so that one with many pictures does not hold up the next
R = TypeVar("R", bound=GenerationRequest)


class GenerationService(Service):
    def __init__(self, name: str, lm: LanguageModel, max_waiting: int) -> None:
        super().__init__(name, _THREADS, lm.load.slots + max_waiting)
        # A grammar may take a second to compile, which no request without one waits for.
        self._grammars = ThreadPoolExecutor(_THREADS, "fuseline-grammars")
        self.lm, lm.max_waiting = lm, max_waiting
        self.metrics.gauge("slots", "The most replies at a time.", lambda: lm.load.slots)
        self.metrics.gauge("running", "Replies that have a slot.", lambda: lm.load.running)
        self.metrics.gauge("waiting", "Replies that wait for one.", lambda: lm.load.waiting)
        self.endpoints["/v1/completions"] = self._endpoint(
            CompletionRequest, lambda x: complete(lm, x, self.metrics)
        )
        if lm._codec.has_template:
            chat = Chat(lm, self.metrics)
            self.endpoints["/v1/chat/completions"] = self._endpoint(ChatRequest, chat.answer)
        lm._codec.prepare_grammars()
        # A checkpoint that no request could use fails here.
        lm.generate("Hello", 1, num_beams=None)

    def _endpoint(self, kind: type[R], answer: Callable[[R], Response]) -> Endpoint:
        def prepare(body: bytes) -> Response | R:
            self.check_name((request := kind.parse(body)).model)
            has_tools = isinstance(request, ChatRequest) and bool(request.tools)
            return request if request.has_pattern or has_tools else answer(request)

        async def endpoint(request: Request) -> Response:
            body = await request.body()
            found = await self.run(lambda _: prepare(body))
            if isinstance(found, Response):
                return found
            return await self.run(lambda _: answer(found), self._grammars)

        return endpoint
