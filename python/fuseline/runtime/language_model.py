"""The object that `fuseline.llm.compile` and `fuseline.llm.load` return."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from fuseline.errors import FuselineError
from fuseline.format.flat import FlatProgram
from fuseline.native import _native
from fuseline.runtime.loading import Loaded
from fuseline.runtime.report import Report
from fuseline.runtime.request import Batch, distinct_pad_token, read_request

DEFAULT_LENGTH = 4096


class Speculation(NamedTuple):
    """What a draft did in a generation. A step gives one token more than it accepts."""

    steps: int  # that checked a proposal
    proposed: int
    accepted: int


class LanguageModel:
    """A compiled language model on one device, with its KV cache.

    It runs one generation at a time, and threads take turns. A prompt that starts with the tokens
    already in the cache prefills only the rest.
    """

    def __init__(self, loaded: Loaded) -> None:
        self._generator = _native.Generator(loaded.new_session())
        self._loaded = loaded
        self._lock = _native.Turns()
        self._generation = loaded.variant["generation"]
        self.report = Report.of(
            loaded, [x for x in loaded.variant["methods"] if x["name"] == "decode"]
        )

    @classmethod
    def from_flat(cls, flat: FlatProgram, device: str = "auto") -> Self:
        return cls(Loaded.from_flat(flat, device))

    def generate(
        self,
        input_ids: Any,
        max_new_tokens: int | None = None,
        *,
        attention_mask: Any = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        eos_token_id: int | list[int] | None = None,
        **settings: Any,
    ) -> Any:
        """Continues each prompt until all have ended, following the model's generation_config.

        Args:
            input_ids: Token ids, [length] or [batch, length]: a tensor, an array or a list.
            max_new_tokens: With the prompt, it must fit in the model's `max_length`. The default
                is the generation_config's, as far as it fits, or else 64.
            attention_mask: 1 for a token and 0 for padding, which may be on either side. By
                default pad tokens are padding, unless they are end tokens too.
            do_sample: True samples, by default with the generation_config's temperature, top_k and
                top_p. False takes the likeliest token. None leaves it to `temperature`.
            temperature: 0, the default, takes the likeliest token. Above that, tokens are sampled.
            top_k: Samples among this many of the likeliest tokens; 0 is all.
            top_p: Samples among the fewest tokens whose probabilities add up to this.
            seed: The same seed gives the same samples. None draws one.
            eos_token_id: The end tokens, in place of the model's. With [], no row ends early.
            **settings: In place of the generation_config's, such as `repetition_penalty`. None
                turns one off.

        Returns:
            int64[batch, length + new]: `input_ids`, then the new tokens, padded after a row's end
            token. A tensor on the device of `input_ids` if that is a tensor, or else an array.

        Raises:
            FuselineError: An argument is not usable, or a setting is on that is not implemented.
                The cache is as it was.
        """
        pad_token = distinct_pad_token(self._generation, eos_token_id, settings)
        batch = Batch(input_ids, attention_mask, pad_token)
        request = read_request(
            self._generation,
            batch,
            max_new_tokens,
            do_sample,
            seed,
            settings,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            eos_token_id=eos_token_id,
        )
        with self._lock:
            self._generator.start(*request)
            try:
                tokens = self._generator.rest()
            finally:
                self._generator.stop()
        new = np.array(tokens, np.int64).reshape(-1, len(batch.prompts)).T
        return batch.in_kind(np.ascontiguousarray(np.hstack([batch.ids, new])))

    def stream(
        self,
        input_ids: Any,
        max_new_tokens: int | None = None,
        *,
        attention_mask: Any = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        eos_token_id: int | list[int] | None = None,
        **settings: Any,
    ) -> Iterator[Any]:
        """Like `generate`, but yields new tokens as they come: ints, or lists for several prompts.

        The generation advances only as it is read, so it may be left at any point. Another
        generation, or `reset`, ends it, and reading it after that raises.
        """
        pad_token = distinct_pad_token(self._generation, eos_token_id, settings)
        batch = Batch(input_ids, attention_mask, pad_token)
        request = read_request(
            self._generation,
            batch,
            max_new_tokens,
            do_sample,
            seed,
            settings,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            eos_token_id=eos_token_id,
        )
        with self._lock:
            self._generator.start(*request)
            return self._tokens(self._generator.epoch)

    @property
    def speculation(self) -> Speculation:
        """Of the latest generation, counted for one row of a batch."""
        with self._lock:
            return Speculation(*self._generator.speculation)

    def reset(self) -> None:
        """Forgets the cache, so that the next prompt is prefilled from its start."""
        with self._lock:
            self._generator.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, with an empty cache, as one file that `fuseline.llm.load` reads."""
        self._loaded.save(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._loaded.reduce(type(self))

    def __repr__(self) -> str:
        return f"<fuseline.llm.LanguageModel on {self.report.device}>"

    def _tokens(self, epoch: int) -> Iterator[Any]:
        while tokens := self._next(epoch):
            yield tokens if len(tokens) > 1 else tokens[0]

    def _next(self, epoch: int) -> list[int]:
        with self._lock:
            if self._generator.epoch != epoch:
                raise FuselineError(
                    "The stream has ended, because the model has since been reset or given "
                    "another prompt.\nFinish one generation before the next, or pass both "
                    "prompts as a batch."
                )
            tokens = self._generator.next()
            if not tokens:
                self._generator.stop()
            return tokens

    def _logits(self, input_ids: Any, attention_mask: Any = None) -> Any:
        """float32[batch, vocabulary], for the token after each prompt.

        If each prompt adds one token to its row's cache, they come from the decode method.
        """
        batch = Batch(input_ids, attention_mask)
        with self._lock:
            values = self._generator.logits(batch.prompts)
        return batch.in_kind(np.frombuffer(values, np.float32).reshape(len(batch.prompts), -1))


def load(path: str | os.PathLike[str], device: str = "auto") -> LanguageModel:
    """Loads a saved language model. The file holds executable code: load only what you trust."""
    return LanguageModel(Loaded.from_file(path, device))
