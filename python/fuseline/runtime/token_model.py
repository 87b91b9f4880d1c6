"""The part of a language model that deals in token ids."""

import os
import sys
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from fuseline.errors import FuselineError
from fuseline.format.flat import FlatProgram
from fuseline.native import _native
from fuseline.runtime.batch import in_kind
from fuseline.runtime.loading import Loaded
from fuseline.runtime.model_inputs import ModelInputs
from fuseline.runtime.report import Report
from fuseline.runtime.request import as_integer, read_request
from fuseline.runtime.scheduler import Constraint, Load, NativeConstraint, Reply, new_scheduler


class Speculation(NamedTuple):
    """What a draft did in a generation. A step gives one token more than it accepts."""

    steps: int  # that checked a proposal
    proposed: int
    accepted: int


def _steps(reply: _native.Reply, tokens: list[int]) -> Generator[Any, None, None]:
    try:
        while tokens:
            yield tokens if len(tokens) > 1 else tokens[0]
            tokens = reply.ids(1)
    finally:
        reply.cancel()


class TokenModel:
    """A compiled language model on one device, with its KV cache.

    Any number of threads may use it. Up to `max_batch` prompts share its steps, and others wait for
    a slot. A prompt that starts with the tokens already in a slot prefills only the rest.
    """

    def __init__(self, loaded: Loaded) -> None:
        self._scheduler = new_scheduler(loaded.new_session())
        self._loaded = loaded
        self._generation = loaded.variant["generation"]
        self.report = Report.of(
            loaded, [x for x in loaded.variant["methods"] if x["name"] == "decode"]
        )

    @classmethod
    def from_flat(cls, flat: FlatProgram, device: str = "auto") -> Self:
        return cls(Loaded.from_flat(flat, device))

    def generate(
        self,
        input_ids: Any = None,
        max_new_tokens: int | None = None,
        *,
        attention_mask: Any = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        eos_token_id: int | list[int] | None = None,
        logits_processor: Any = None,
        **settings: Any,
    ) -> Any:
        """Continues each prompt until all have ended, following the model's generation_config.

        Args:
            input_ids: Token ids, [length] or [batch, length]: a tensor, an array or a list. Or all
                that a tokenizer or a processor returns. For an encoder-decoder, the source.
            max_new_tokens: With the prompt, it must fit in the model's `max_length`. The default
                is the generation_config's, as far as it fits, or else 64.
            attention_mask: 1 for a token and 0 for padding, which may be on either side. By
                default a decoder's pad tokens are padding, unless they are end tokens too.
            do_sample: True samples, by default with the generation_config's temperature, top_k and
                top_p. False takes the likeliest token. None leaves it to `temperature`.
            temperature: 0, the default, takes the likeliest token. Above that, tokens are sampled.
            top_k: Samples among this many of the likeliest tokens; 0 is all.
            top_p: Samples among the fewest tokens whose probabilities add up to this.
            seed: The same seed gives the same samples. None draws one.
            eos_token_id: The end tokens, in place of the model's. With [], no row ends early.
            logits_processor: transformers' own, or any functions from (ids, scores) to scores.
                Each token then waits for the host.
            **settings: In place of the generation_config's, such as `num_beams`. None turns one
                off. Also further inputs, such as `pixel_values` or `input_features`, and OpenAI's
                `presence_penalty`, `frequency_penalty` and `logit_bias`.

        Returns:
            int64[batch, length + new], as from transformers: the prompt, then the new tokens,
            padded after a row's end token. A tensor on the input's device, if that is a tensor.

        Raises:
            FuselineError: An argument is not usable, or a setting is on that is not implemented.
                The cache is as it was.
        """
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        given = settings | {"attention_mask": attention_mask}
        inputs = ModelInputs(self._loaded.variant, input_ids, given, eos_token_id)
        request = max_new_tokens, do_sample, seed, sampling | {"eos_token_id": eos_token_id}
        reply = self._submit(inputs, logits_processor, *request)
        try:
            tokens = reply.ids(sys.maxsize)
        finally:
            reply.cancel()
        return inputs.sequences(np.array(tokens, np.int64).reshape(-1, len(inputs.batch.ids)).T)

    def stream(
        self,
        input_ids: Any = None,
        max_new_tokens: int | None = None,
        *,
        attention_mask: Any = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        eos_token_id: int | list[int] | None = None,
        logits_processor: Any = None,
        **settings: Any,
    ) -> Generator[Any, None, None]:
        """Like `generate`, but yields new tokens as they come: ints, or lists for several prompts.

        It returns once the first has come. While it is the only request, it advances only as it is
        read. Beside others it runs on, and keeps its tokens. Closing or dropping it ends it.
        """
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        given = settings | {"attention_mask": attention_mask}
        inputs = ModelInputs(self._loaded.variant, input_ids, given, eos_token_id)
        request = max_new_tokens, do_sample, seed, sampling | {"eos_token_id": eos_token_id}
        reply = self._submit(inputs, logits_processor, *request)
        try:
            return _steps(reply, reply.ids(1))
        except BaseException:
            reply.cancel()
            raise

    def submit(
        self,
        input_ids: Any = None,
        max_new_tokens: int | None = None,
        *,
        attention_mask: Any = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        eos_token_id: int | list[int] | None = None,
        logits_processor: Any = None,
        min_p: float | None = None,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: int | None = None,
        constraint: Constraint | None = None,
        **settings: Any,
    ) -> Reply:
        """Starts to continue one prompt, and returns at once. It takes what `generate` does.

        The request runs whether or not anyone reads it, and gets the tokens that it would alone.

        Args:
            min_p: Samples among the tokens that have this share of the likeliest one's probability.
                None leaves it to `do_sample` and the generation_config.
            presence_penalty: From -2 to 2. It is taken from the logit of each token in the reply.
            frequency_penalty: The same, for each time that the reply has the token.
            logit_bias: What is added to the logits of these ids, from -100 to 100.
            logprobs: Gives each token its log-probability, and those of so many of the likeliest.
            constraint: Says which tokens may come next.

        Raises:
            QueueFull: `max_waiting` requests are waiting for a slot.
            FuselineError: As from `generate`.
        """
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        penalties = {"presence_penalty": presence_penalty, "frequency_penalty": frequency_penalty}
        given = settings | {"attention_mask": attention_mask}
        inputs = ModelInputs(self._loaded.variant, input_ids, given, eos_token_id)
        own = sampling | penalties | {"eos_token_id": eos_token_id, "logit_bias": logit_bias}
        reply = self._submit(
            inputs,
            logits_processor,
            max_new_tokens,
            do_sample,
            seed,
            own,
            logprobs=None if logprobs is None else as_integer(logprobs, "logprobs"),
            constraint=None if constraint is None else NativeConstraint(constraint),
            is_eager=True,
        )
        return Reply(reply)

    def logits(self, input_ids: Any = None, **inputs: Any) -> Any:
        """float32[batch, length, vocabulary]: what follows each token, and zeros at padding.

        It takes the inputs of `generate`. An encoder-decoder's are those of `decoder_input_ids`.
        """
        given = self._only_inputs(input_ids, inputs)
        given.begin(self._scheduler.decoder_prompts)
        rows = self._scheduler.logits(given.batch.prompts, given.arrays, True)
        kept, vocabulary = given.batch.kept, self._generation["vocabulary"]
        result = np.zeros((*kept.shape, vocabulary), np.float32)
        for own, keep, row in zip(result, kept, rows, strict=True):
            own[keep] = np.frombuffer(row, np.float32).reshape(-1, vocabulary)
        return given.in_kind(result)

    @property
    def max_length(self) -> int:
        """The most tokens of a prompt and its reply."""
        length: int = self._generation["max_length"]
        return length

    def session(self) -> Self:
        """Another model on the same weights, with a cache of its own."""
        return type(self)(self._loaded)

    @property
    def speculation(self) -> Speculation:
        """Of the latest generation, counted for one row of a batch."""
        return Speculation(*self._scheduler.speculation)

    @property
    def load(self) -> Load:
        """Its slots, the requests that have one, and those that wait for one."""
        return Load(*self._scheduler.load)

    @property
    def max_waiting(self) -> int:
        """How many requests may wait for a slot before `submit` refuses. It starts at 256."""
        return self._scheduler.max_waiting

    @max_waiting.setter
    def max_waiting(self, count: int) -> None:
        self._scheduler.max_waiting = as_integer(count, "max_waiting")

    def reset(self) -> None:
        """Forgets the cache, so that the next prompt is prefilled from its start.

        Requests that are running go on, and leave nothing in it.
        """
        self._scheduler.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, with an empty cache, as one file that `fuseline.llm.load` reads."""
        self._loaded.save(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._loaded.reduce(type(self))

    def __repr__(self) -> str:
        return f"<fuseline.llm.LanguageModel on {self.report.device}>"

    def _submit(
        self,
        inputs: ModelInputs,
        logits_processor: Any,
        max_new_tokens: Any,
        do_sample: Any,
        seed: Any,
        given: dict[str, Any],
        *,
        logprobs: int | None = None,
        constraint: NativeConstraint | None = None,
        is_eager: bool = False,
    ) -> _native.Reply:
        processor = inputs.processor(logits_processor)
        inputs.add_start_token()
        inputs.begin(self._scheduler.decoder_prompts)
        request = read_request(
            self._generation,
            inputs.batch,
            max_new_tokens,
            do_sample,
            seed,
            inputs.settings,
            **given,
        )
        control = processor, logprobs, constraint
        return self._scheduler.submit(*request, inputs.arrays, *control, is_eager)

    def _only_inputs(self, first: Any, given: dict[str, Any]) -> ModelInputs:
        """As in a model's `forward`, no token is padding unless the mask says so."""
        inputs = ModelInputs(self._loaded.variant, first, given | {"pad_token_id": None})
        if unknown := inputs.settings.keys() - {"pad_token_id"}:
            raise FuselineError(f"The model does not take the input '{min(unknown)}'.")
        return inputs

    def _logits(self, input_ids: Any, attention_mask: Any = None, inputs: Any = ()) -> Any:
        """float32[batch, vocabulary], for the token after each prompt.

        If each prompt adds one token to its row's cache, they come from the decode method.
        """
        prefix = "decoder_" if "source" in self._generation else ""
        named = {f"{prefix}input_ids": input_ids, f"{prefix}attention_mask": attention_mask}
        given = self._only_inputs(None, named | dict(inputs))
        (values,) = self._scheduler.logits(given.batch.prompts, given.arrays, False)
        logits = np.frombuffer(values, np.float32).reshape(len(given.batch.ids), -1)
        return in_kind(logits, input_ids)
