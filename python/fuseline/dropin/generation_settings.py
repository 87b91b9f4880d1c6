"""From transformers' logits processors to the settings that the device's token loop has."""

import math
from itertools import cycle
from typing import Any, NamedTuple

import torch
import transformers as hf

# The order in which the loop applies them. Those of one rank only rule tokens out.
_RANKS: dict[type, int] = {
    hf.RepetitionPenaltyLogitsProcessor: 0,
    hf.NoRepeatNGramLogitsProcessor: 1,
    hf.MinLengthLogitsProcessor: 1,
    hf.MinNewTokensLengthLogitsProcessor: 1,
    hf.ForcedBOSTokenLogitsProcessor: 2,
    hf.ForcedEOSTokenLogitsProcessor: 3,
    hf.SuppressTokensLogitsProcessor: 4,
    hf.SuppressTokensAtBeginLogitsProcessor: 4,
}
_WARPERS = {
    "min_p": hf.MinPLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "top_k": hf.TopKLogitsWarper,
    "temperature": hf.TemperatureLogitsWarper,
}


class Frame(NamedTuple):
    """What the processors of a call count from."""

    width: int  # of the prompts' ids, which is 0 for embeddings
    max_length: int
    padding: list[int]  # how many of those are masked out in each row
    has_gaps: bool  # of padding between tokens
    end_tokens: list[int]
    vocabulary: int


def token_ids(tokens: Any, vocabulary: int) -> list[int]:
    """An id outside the vocabulary matches no token."""
    return [x for x in torch.as_tensor(tokens).flatten().tolist() if 0 <= x < vocabulary]


def _setting(x: Any, frame: Frame, earlier: dict[str, Any]) -> tuple[str, Any] | None:
    """The one that does exactly what this processor does, if there is one."""

    def ids(tokens: Any) -> list[int]:
        return token_ids(tokens, frame.vocabulary)

    kind, width = type(x), frame.width
    if kind is hf.RepetitionPenaltyLogitsProcessor:
        ignored = x.prompt_ignore_length  # None, a number, or one for each row or beam
        counts = torch.as_tensor(0 if ignored is None else ignored).flatten().tolist()
        rows = counts[:: max(len(counts) // len(frame.padding), 1)]
        if not frame.has_gaps and all(a == b for a, b in zip(cycle(rows), frame.padding)):
            return "repetition_penalty", x.penalty
    if kind is hf.NoRepeatNGramLogitsProcessor and not frame.has_gaps:
        return "no_repeat_ngram_size", x.ngram_size
    if kind is hf.MinLengthLogitsProcessor and ids(x.eos_token_id) == frame.end_tokens:
        return "min_new_tokens", max(x.min_length - width, 0)
    if kind is hf.MinNewTokensLengthLogitsProcessor and ids(x.eos_token_id) == frame.end_tokens:
        return "min_new_tokens", max(x.min_new_tokens + x.prompt_length_to_skip - width, 0)
    if kind is hf.ForcedBOSTokenLogitsProcessor and width:
        return "forced_bos_token_id", x.bos_token_id
    if kind is hf.ForcedEOSTokenLogitsProcessor and x.max_length == frame.max_length:
        return "forced_eos_token_id", x.eos_token_id.tolist()
    if kind is hf.SuppressTokensLogitsProcessor:
        return "suppress_tokens", ids(x.suppress_tokens)
    if kind is hf.SuppressTokensAtBeginLogitsProcessor:
        begin = 2 if width == 1 and "forced_bos_token_id" in earlier else width
        if x.begin_index == begin:
            return "begin_suppress_tokens", ids(x.begin_suppress_tokens)
    return None


def _take_sampling(processors: list[Any]) -> dict[str, Any]:
    """Takes the warpers that the loop has from the end of the list."""
    settings: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
    for name, kind in _WARPERS.items():
        if processors and type(x := processors[-1]) is kind:
            rules_out = getattr(x, "filter_value", -math.inf) == -math.inf
            if rules_out and getattr(x, "min_tokens_to_keep", 1) == 1:
                settings[name] = getattr(processors.pop(), name)
    return settings


def settings_for(processors: list[Any], config: Any, frame: Frame) -> dict[str, Any]:
    """The processors that no setting stands for run on the host, where each token waits."""
    rest = [*processors]
    settings: dict[str, Any] = {}
    if config.num_beams == 1 and rest and type(rest[-1]) is hf.LogitNormalization:
        rest.pop()  # It changes no choice of one token.
    rank = 0
    while rest and _RANKS.get(type(rest[0]), -1) >= rank:
        found = _setting(rest[0], frame, settings)
        if found is None or settings.setdefault(*found) != found[1]:
            break
        rank = _RANKS[type(rest.pop(0))]
    if config.do_sample:
        seed = torch.empty((), dtype=torch.int64, device="cpu").random_().item()
        settings |= _take_sampling(rest) | {"seed": seed}
    if config.num_beams > 1:
        names = "num_beams", "length_penalty", "early_stopping"
        settings |= {name: getattr(config, name) for name in names}
    # As one function, since a processor of a setting's own class would clash with it.
    return settings | {"logits_processor": [hf.LogitsProcessorList(rest)] if rest else None}
