"""The object that `fuseline.llm.compile` and `fuseline.llm.load` return."""

import os
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, overload

from fuseline.errors import FuselineError
from fuseline.runtime.batch import Batch
from fuseline.runtime.loading import Loaded
from fuseline.runtime.scheduler import Reply
from fuseline.runtime.text.detokenizer import Detokenizer
from fuseline.runtime.token_model import TokenModel

if TYPE_CHECKING:
    from fuseline.runtime.text.codec import Codec
    from fuseline.runtime.text.grammar import Matcher

DEFAULT_LENGTH = 4096
Messages = Sequence[Mapping[str, Any]]
Pieces = Generator[str, None, None]
_FOR_TEXT = "stop", "json_schema", "regex"


class LanguageModel(TokenModel):
    """A compiled language model on one device, with its KV cache. It takes text or token ids."""

    def generate(
        self, input_ids: Any = None, max_new_tokens: int | None = None, **settings: Any
    ) -> Any:
        """Continues a text, and returns what is new. A list of texts gives a list.

        Token ids give token ids, as `TokenModel.generate` describes with the settings. A text also
        takes `stop`, `json_schema` and `regex`, as in `chat`.
        """
        if isinstance(input_ids, str):
            return "".join(self.stream(input_ids, max_new_tokens, **settings))
        if _are_texts(input_ids):
            texts, streams = [], deque[Iterator[str]]()
            for prompt in input_ids:
                if len(streams) == self.load.slots:
                    texts.append("".join(streams.popleft()))
                streams.append(self.stream(prompt, max_new_tokens, **settings))
            return [*texts, *map("".join, streams)]
        _refuse_text_settings(settings)
        return super().generate(input_ids, max_new_tokens, **settings)

    def stream(
        self, input_ids: Any = None, max_new_tokens: int | None = None, **settings: Any
    ) -> Generator[Any, None, None]:
        """Like `generate`, as the reply comes: whole characters for a text, or else tokens."""
        if isinstance(input_ids, str):
            ids = self._codec.tokenizer.encode(input_ids)
            return self._pieces(ids, max_new_tokens, is_chat=False, **settings)
        if _are_texts(input_ids):
            raise FuselineError("stream takes one text. Open a stream for each.")
        _refuse_text_settings(settings)
        return super().stream(input_ids, max_new_tokens, **settings)

    @overload
    def chat(self, messages: Messages, stream: Literal[False] = False, **settings: Any) -> str: ...

    @overload
    def chat(self, messages: Messages, stream: Literal[True], **settings: Any) -> Pieces: ...

    def chat(
        self,
        messages: Messages,
        stream: bool = False,
        *,
        max_new_tokens: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> str | Pieces:
        """The assistant's next message.

        Args:
            messages: Such as `[{"role": "user", "content": "Hi"}]`. A special token that a content
                spells stays text.
            stream: True gives an iterator over the text as it comes, in whole characters.
            max_new_tokens: By default the checkpoint's, or else as many as `max_length` leaves.
            chat_template_kwargs: Further variables of the template, such as `enable_thinking`.
            **settings: Those of `generate`, and these. `stop` is a string or a list of them, before
                which the reply ends. `json_schema` is a dict and `regex` a string, which the whole
                reply must match.

        Raises:
            FuselineError: The model has no chat template, an argument is not usable, or the reply
                reached its length before it matched.
        """
        codec = self._codec
        rendered = codec.template.render(messages, chat_template_kwargs)
        if any(_has_other_parts(x["content"]) for x in messages if x.get("content")):
            raise FuselineError("chat takes only text. Pass a processor's result to generate.")
        ids = codec.tokenizer.encode_chat(rendered)
        pieces = self._pieces(ids, max_new_tokens, is_chat=True, **settings)
        return pieces if stream else "".join(pieces)

    def decode(self, ids: Any) -> str:
        """The text of one row of token ids, without special tokens."""
        tokenizer, rows = self._codec.tokenizer, Batch(ids, None).prompts
        if len(rows) != 1 or not all(0 <= x < len(tokenizer.bytes) for x in rows[0]):
            raise FuselineError(f"decode takes one row of ids below {len(tokenizer.bytes)}.")
        return "".join(self._codec.decode(rows[0]))

    @cached_property
    def _codec(self) -> "Codec":
        if self._loaded.text is None:
            raise FuselineError(
                "The model has no tokenizer, so it takes only input_ids, and got a str.\n"
                "Compile it with tokenizer=."
            )
        from fuseline.runtime.text.codec import Codec

        return Codec(self._loaded.text, self._generation)

    def _pieces(
        self,
        ids: list[int],
        max_new_tokens: int | None,
        *,
        is_chat: bool,
        stop: str | Sequence[str] | None = None,
        json_schema: Mapping[str, Any] | None = None,
        regex: str | None = None,
        **settings: Any,
    ) -> Pieces:
        codec = self._codec
        matcher = self._matcher(json_schema, regex)
        if matcher and (stop or settings.keys() & {"eos_token_id", "constraint"}):
            raise FuselineError("A schema or a regex takes no stop, eos_token_id or constraint.")
        strips_space = not matcher and codec.strips_space(is_chat=is_chat)
        detokenizer = Detokenizer(codec.tokenizer.bytes, stop, strips_space=strips_space)
        if max_new_tokens is None and (is_chat or matcher) and "max_length" not in settings:
            room = max(codec.room_after(len(ids)), 1)
            max_new_tokens = min(
                room, self._generation.get("defaults", {}).get("max_new_tokens", room)
            )
        settings["attention_mask"] = [1] * len(ids)  # A text has no padding, whatever it spells.
        if matcher:
            settings["constraint"] = matcher.copy()
        return _read(self.submit(ids, max_new_tokens, **settings), detokenizer, matcher)

    def _matcher(self, schema: Mapping[str, Any] | None, regex: str | None) -> "Matcher | None":
        if schema is None and regex is None:
            return None
        from fuseline.runtime.text.grammar import json_rule, regex_rule

        if schema is not None and regex is not None:
            raise FuselineError("Pass json_schema or regex, not both.")
        rule = regex_rule(regex or "") if schema is None else json_rule(schema)
        return self._codec.grammars.matcher(f"start: {rule}")


def _read(reply: Reply, detokenizer: Detokenizer, matcher: "Matcher | None") -> Pieces:
    seen: list[int] = []

    def tokens() -> Iterator[int]:
        for token in reply:
            seen.append(token.id)
            yield token.id

    try:
        yield from detokenizer.stream(tokens())
        if matcher and reply.finish_reason == "length" and not matcher.is_complete_after(seen):
            raise FuselineError(
                f"The reply reached its limit of {len(seen)} tokens before it matched.\n"
                "Allow more, or bound the lengths in the schema or the regex."
            )
    finally:
        reply.cancel()


def _are_texts(value: Any) -> bool:
    return (
        isinstance(value, list | tuple) and bool(value) and all(isinstance(x, str) for x in value)
    )


def _has_other_parts(content: Any) -> bool:
    return isinstance(content, list) and any(x.get("type") != "text" for x in content)


def _refuse_text_settings(settings: Mapping[str, Any]) -> None:
    for name in _FOR_TEXT:
        if name in settings:
            raise FuselineError(f"{name} is for a prompt that is text, and this is token ids.")


def load(path: str | os.PathLike[str], device: str = "auto") -> LanguageModel:
    """Loads a saved language model. The file holds executable code: load only what you trust."""
    return LanguageModel(Loaded.from_file(path, device))
