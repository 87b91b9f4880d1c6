"""`/v1/completions`, and the sampling settings that it shares with a chat."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fastapi import Response

from fuseline.format.flat import Json
from fuseline.runtime.language_model import LanguageModel
from fuseline.runtime.text.codec import Codec
from fuseline.runtime.text.detokenizer import Detokenizer
from fuseline.runtime.text.grammar import regex_rule
from fuseline.runtime.text.tokenizer import PromptTooLong
from fuseline.serve import limits
from fuseline.serve.choices import Choice, Choices
from fuseline.serve.errors import ApiError
from fuseline.serve.metrics import Metrics
from fuseline.serve.protocol import CompletionRequest, GenerationRequest
from fuseline.serve.responses import GenerationResponse
from fuseline.serve.tools import CallFormat
from fuseline.serve.trial import Trial

_APART = 0x9E3779B97F4A7C15  # sets the seeds of a request's choices apart from those of others
_DEFAULT_TOKENS = 16  # the protocol's
_DEFAULT_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
_trial = Trial()


class Plan(NamedTuple):
    """What an endpoint makes of its own parameters."""

    prompts: Sequence[list[int]]
    max_tokens: int | None  # that were asked for
    default_tokens: int
    logprobs: int | None
    grammar: str | None
    token_bytes: Sequence[bytes]
    is_chat: bool = False
    inputs: Json | None = None  # such as pictures
    calls: CallFormat | None = None  # which no stop string cuts


def submit(lm: LanguageModel, request: GenerationRequest, plan: Plan, metrics: Metrics) -> Choices:
    codec, settings = lm._codec, _sampling(request, lm._generation) | (plan.inputs or {})
    if request.stop and request.has_pattern:
        raise ApiError("A stop string could cut a reply short of its schema or regex.", "stop")
    if (count := len(plan.prompts) * request.n) > lm.load.slots + lm.max_waiting:
        raise ApiError(
            f"The request has {count} choices, and this server holds {lm.load.slots} replies at a "
            f"time and {lm.max_waiting} in its queue. Ask for fewer in each request.",
            "prompt" if len(plan.prompts) > 1 else "n",
        )
    lengths = [_reply_length(codec, len(x), plan) for x in plan.prompts]
    if plan.grammar:
        _trial.check(plan.grammar)
    matcher = codec.grammars.matcher(plan.grammar) if plan.grammar else None
    strips_space = codec.strips_space(is_chat=plan.is_chat)
    choices = list[Choice]()
    try:
        for ids, length in zip(plan.prompts, lengths, strict=True):
            for n in range(request.n):
                reply = lm.submit(
                    ids,
                    length,
                    attention_mask=[1] * len(ids),
                    seed=None if request.seed is None else request.seed ^ n * _APART % 2**63,
                    logprobs=plan.logprobs,
                    constraint=matcher and matcher.copy(),
                    **settings,
                )
                text = Detokenizer(
                    plan.token_bytes,
                    request.stop,
                    strips_space=strips_space and not request.regex,
                    exempt=plan.calls.scanner() if plan.calls else None,
                )
                choices.append(Choice(len(choices), reply, text))
    except BaseException:
        for choice in choices:
            choice.reply.cancel()
        raise
    return Choices(choices, request.n, sum(map(len, plan.prompts)), metrics)


def _sampling(request: GenerationRequest, generation: Json) -> dict[str, Any]:
    """What the request leaves out is the checkpoint's, or else the protocol's."""
    names = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
    own = {name: x for name, x in generation.get("defaults", {}).items() if name in names}
    settings = _DEFAULT_SAMPLING | own | request.model_dump(include=names, exclude_none=True)
    if settings["top_p"] == 0:  # which leaves the likeliest token alone
        settings |= {"temperature": 0.0, "top_p": 1.0}
    return settings | {
        "num_beams": None,  # A search neither samples nor streams.
        "presence_penalty": request.presence_penalty,
        "frequency_penalty": request.frequency_penalty,
        "logit_bias": {int(token): x for token, x in request.logit_bias.items()} or None,
    }


def _reply_length(codec: Codec, prompt: int, plan: Plan) -> int:
    room, most = codec.room_after(prompt), codec.generation["max_length"]
    if prompt > most or (plan.max_tokens or 1) > room:
        raise PromptTooLong(
            f"The model takes at most {most} tokens. The prompt has {prompt}, and the reply may "
            f"have {plan.max_tokens or 'no fewer than 1'}."
        )
    return plan.max_tokens or min(room, plan.default_tokens)


def complete(lm: LanguageModel, request: CompletionRequest, metrics: Metrics) -> Response:
    given: Any = request.prompt
    prompts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    if len(prompts) * request.n > limits.CHOICES:
        raise ApiError(f"A request may have {limits.CHOICES} choices in all.", "prompt")
    tokenizer = lm._codec.tokenizer
    plan = Plan(
        [tokenizer.encode(x) if isinstance(x, str) else x for x in prompts],
        request.max_tokens,
        _DEFAULT_TOKENS,
        request.logprobs,
        request.regex and f"start: {regex_rule(request.regex)}",
        tokenizer.bytes,
    )
    return _Completion(request, submit(lm, request, plan, metrics), lm._codec)


class _Completion(GenerationResponse):
    id_prefix, kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, choices: Choices, codec: Codec) -> None:
        super().__init__(request, choices, codec)
        self._has_logprobs = request.logprobs is not None

    def whole(self, choice: Choice) -> Json:
        text = choice.take()
        return {
            "index": choice.index,
            "text": text,
            "logprobs": self._logprobs(choice, text) if self._has_logprobs else None,
            "finish_reason": choice.finish_reason,
        }

    def deltas(self, choice: Choice) -> Iterator[Json]:
        delta = self.whole(choice)
        if delta["text"] or delta["finish_reason"]:
            yield delta

    def _logprobs(self, choice: Choice, text: str) -> Json:
        found: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for offset, token in self.tokens_of(choice, text):
            own = self.scored(token.id, token.logprob)
            likeliest = [*(self.scored(*x) for x in token.top), own]
            found["tokens"].append(own["token"])
            found["token_logprobs"].append(own["logprob"])
            found["top_logprobs"].append({x["token"]: x["logprob"] for x in likeliest})
            found["text_offset"].append(offset)
        return found
