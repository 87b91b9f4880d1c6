"""The replies to one request, read on the event loop as the scheduler delivers their tokens."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager

from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.runtime.scheduler import Reply, Token
from fuseline.runtime.text.detokenizer import Detokenizer
from fuseline.serve.metrics import Metrics

Scored = list[tuple[int, Token]]  # each with its offset in the text


class Choice:
    def __init__(self, index: int, reply: Reply, detokenizer: Detokenizer) -> None:
        self.index, self.reply, self._detokenizer = index, reply, detokenizer
        self._text, self._shown = "", 0
        self._scored: Scored = []
        self.tokens = 0
        self.finish_reason: str | None = None

    def read(self) -> None:
        for token in self.reply.read():
            self.tokens += 1
            if token.logprob is not None:
                self._scored.append((self._detokenizer.offset(token.id), token))
            self._text += self._detokenizer.add(token.id)
            if self._detokenizer.stopped:
                self.reply.cancel()
                self.finish_reason = "stop"
                return
        if reason := self.reply.finish_reason:
            if reason == "cancelled":
                raise FuselineError("The reply was cancelled.")
            self._text += self._detokenizer.finish()
            self.finish_reason = reason

    def take(self) -> str:
        """The text since the last call."""
        taken, self._text = self._text, ""
        return taken

    def scored(self, shown: str) -> Scored:
        """The tokens that begin in the next text that the client gets."""
        self._shown += len(shown)
        count = bisect_left(self._scored, self._shown, key=lambda x: x[0])
        if self.finish_reason and self._shown == self._detokenizer.length:  # Nothing was cut.
            count = len(self._scored)
        taken, self._scored = self._scored[:count], self._scored[count:]
        return taken


class Choices:
    """They are read whether or not the client keeps up, so a stop string frees a slot at once."""

    def __init__(
        self, choices: Sequence[Choice], per_prompt: int, prompt_tokens: int, metrics: Metrics
    ) -> None:
        self._prompt_tokens = prompt_tokens
        self.all, self._per_prompt, self._metrics = choices, per_prompt, metrics
        self._start = time.perf_counter()
        self._open: dict[Choice, int] = {}  # with their file descriptors
        self._changed: dict[Choice, None] = {}
        self._news, self._error = asyncio.Event(), list[Exception]()

    @contextmanager
    def reading(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        try:
            for choice in self.all:
                self._open[choice] = choice.reply.fileno()
                loop.add_reader(self._open[choice], self._read, choice)
            yield
        finally:
            for choice in [*self._open]:
                self._close(choice)
            for choice in self.all:
                choice.reply.cancel()
            usage = self.usage()
            self._metrics.prompt_tokens.inc(usage["prompt_tokens"])
            self._metrics.cached_tokens.inc(usage["prompt_tokens_details"]["cached_tokens"])
            self._metrics.generated_tokens.inc(usage["completion_tokens"])

    async def changes(self) -> AsyncIterator[list[Choice]]:
        """Those that have something new, until all have finished."""
        while self._open or self._news.is_set():
            await self._news.wait()
            self._news.clear()
            if self._error:
                raise self._error.pop()
            changed, self._changed = [*self._changed], {}
            yield changed

    def usage(self) -> Json:
        replies = [x.reply for x in self.all[:: self._per_prompt]]
        prompt, new = self._prompt_tokens, sum(x.tokens for x in self.all)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(x.cached_tokens for x in replies)},
        }

    def _read(self, choice: Choice) -> None:
        is_first = not choice.tokens
        try:
            choice.read()
        except Exception as error:
            self._error.append(error)
        if is_first and choice.tokens:
            self._metrics.first_token.observe(time.perf_counter() - self._start)
        if choice.finish_reason or self._error:
            self._close(choice)
        self._changed[choice] = None
        self._news.set()

    def _close(self, choice: Choice) -> None:
        asyncio.get_running_loop().remove_reader(self._open.pop(choice))
