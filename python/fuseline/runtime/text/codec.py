"""All that a model has for text. Each part is made when it is first needed."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.runtime.text.detokenizer import Detokenizer
from fuseline.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from fuseline.runtime.text.grammar import Grammars
    from fuseline.runtime.text.template import ChatTemplate


class Codec:
    def __init__(self, text: Json, generation: Json) -> None:
        self.header, self.generation = text, generation
        self.tokenizer = Tokenizer(text, generation["max_length"])
        self.has_template = "default" in text.get("chat_templates", ())

    @cached_property
    def template(self) -> "ChatTemplate":
        from fuseline.runtime.text.template import ChatTemplate

        return ChatTemplate(self.header, self.tokenizer)

    @cached_property
    def grammars(self) -> "Grammars":
        from fuseline.runtime.text.grammar import Grammars

        return Grammars(self.tokenizer, self.generation["end_tokens"])

    def prepare_grammars(self) -> None:
        """Takes about a second, which the first schema is then spared."""
        with suppress(FuselineError):
            self.grammars  # noqa: B018

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """A text from its start, in whole characters."""
        tokenizer = self.tokenizer
        return Detokenizer(tokenizer.bytes, strips_space=tokenizer.strips_space).stream(tokens)

    def room_after(self, prompt: int) -> int:
        """The most tokens of a reply. An encoder-decoder's begins after a start of its own."""
        source = self.generation.get("source")
        room: int = self.generation["max_length"] - (len(source["prompt"]) if source else prompt)
        return room

    def strips_space(self, *, is_chat: bool) -> bool:
        """A reply that continues its prompt keeps the space between them."""
        return self.tokenizer.strips_space and (is_chat or "source" in self.generation)
