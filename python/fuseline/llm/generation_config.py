"""What a program keeps of its checkpoint's `generation_config`."""

from typing import Any

import transformers

from fuseline.format.flat import Json
from fuseline.runtime.request import FILTERS, as_json

# Only a call that gives no `max_new_tokens`, or says `do_sample=True`, uses these.
_DEFAULTS = {"max_new_tokens", "max_length", "temperature", "top_k", "top_p", *FILTERS}
# These leave the tokens as they are. Any other goes to the runtime, which applies or refuses it.
_BYSTANDERS = {
    *("do_sample", "renormalize_logits", "bos_token_id", "decoder_start_token_id"),
    # What `generate` returns, and how it computes it.
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "use_cache", "cache_config", "max_cache_len", "compile_config"),
    *("disable_compile", "continuous_batching_config", "prefill_chunk_size", "low_memory"),
    # Options of a beam search, which `num_beams` turns on.
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty"),
    # Speculative decoding.
    *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
    *("transformers_version", "_commit_hash", "_from_model_config"),
}
# In these, an id outside the vocabulary matches no token.
_TOKEN_SETS = ("eos_token_id", "pad_token_id", "suppress_tokens", "begin_suppress_tokens")


def _settings(model: Any) -> Json:
    """Those that it sets, of the ones that transformers knows."""
    kind: Any = transformers.GenerationConfig
    config = getattr(model, "generation_config", None) or kind.from_model_config(model.config)
    given = {name: getattr(config, name, None) for name in vars(kind()) if name not in _BYSTANDERS}
    settings = {name: as_json(value) for name, value in given.items() if value is not None}
    if settings.get("cache_implementation") != "quantized":
        settings.pop("cache_implementation", None)
    if settings.get("top_k") in (0, 1):  # Contrastive search needs candidates.
        settings.pop("penalty_alpha", None)
    return settings


def describe_config(model: Any, vocabulary: int) -> Json:
    """The checkpoint's part of `generation` in the header."""
    settings = _settings(model)
    for name in _TOKEN_SETS:
        ids = settings.pop(name, [])
        if tokens := [x for x in (ids if isinstance(ids, list) else [ids]) if 0 <= x < vocabulary]:
            settings[name] = tokens
    ends = settings.pop("eos_token_id", [])
    return {
        "end_tokens": ends,
        "pad_token": [*settings.get("pad_token_id", []), *ends, 0][0],
        "config": {name: x for name, x in settings.items() if name not in _DEFAULTS},
        "defaults": {name: x for name, x in settings.items() if name in _DEFAULTS},
    }
