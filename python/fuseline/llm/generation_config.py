"""What a program keeps of its checkpoint's `generation_config`."""

from typing import Any

import torch
import transformers

from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.runtime.request import FILTERS, as_json

# Only a call that gives no `max_new_tokens`, or says `do_sample=True`, uses these.
_DEFAULTS = {"max_new_tokens", "max_length", "temperature", "top_k", "top_p", *FILTERS}
# These leave the tokens as they are. Any other goes to the runtime, which applies or refuses it.
_BYSTANDERS = {
    *("do_sample", "bos_token_id", "decoder_start_token_id"),
    # What `generate` returns, and how it computes it.
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "use_cache", "cache_config", "max_cache_len", "compile_config"),
    *("disable_compile", "continuous_batching_config", "prefill_chunk_size", "low_memory"),
    "diversity_penalty",  # which `num_beam_groups` turns on
    # Speculative decoding.
    *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
    *("transformers_version", "_commit_hash", "_from_model_config"),
}
_PIPELINES_BEAMS = 5  # the most that transformers' pipelines ask for by default
# In these, an id outside the vocabulary matches no token.
_TOKEN_SETS = ("eos_token_id", "pad_token_id", "suppress_tokens", "begin_suppress_tokens")


def _config(model: Any) -> Any:
    kind: Any = transformers.GenerationConfig
    return getattr(model, "generation_config", None) or kind.from_model_config(model.config)


def default_beams(model: Any) -> int:
    own: int = _config(model).num_beams or 1
    return max(own, _PIPELINES_BEAMS) if model.config.is_encoder_decoder else own


def _prepends(model: Any, start: int) -> bool:
    """Whether transformers puts the start token before `decoder_input_ids` that lack it."""
    ids, _ = model._prepare_decoder_input_ids_for_generation(
        batch_size=1,
        model_input_name=model.main_input_name,
        model_kwargs={"decoder_input_ids": torch.tensor([[start + 1]], device="cpu")},
        decoder_start_token_id=torch.tensor(start, device="cpu"),
        device="cpu",
    )
    return bool(ids.shape[1] > 1)


def describe_source(model: Any) -> Json:
    """How an encoder-decoder's reply begins. In `prompt`, null is a language to be detected."""
    config = _config(model)
    start = config.decoder_start_token_id
    if not isinstance(start := config.bos_token_id if start is None else start, int):
        raise FuselineError("its generation_config has no decoder_start_token_id.")
    if (last := getattr(config, "no_timestamps_token_id", None)) is None:
        return {"prompt": [start], "needs_start": _prepends(model, start), "ignores_mask": False}
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    tokens: dict[str, int] = getattr(config, "lang_to_id", None) or {}
    codes = {name.strip("<|>"): x for name, x in tokens.items()}
    names = {name: codes[code] for name, code in TO_LANGUAGE_CODE.items() if code in codes}
    forced = getattr(config, "forced_decoder_ids", None)
    forced = [x for _, x in forced or getattr(model.config, "forced_decoder_ids", None) or ()]
    prompt = [start, *(forced or [None])]
    prompt = [x for n, x in enumerate(prompt) if x is not None or (n == 1 and tokens)]
    return {
        "prompt": prompt if prompt[-1] == last else [*prompt, last],
        "ignores_mask": True,  # It hears its padding as silence.
        "keeps_end": isinstance(config.eos_token_id, list | tuple),
        "languages": tokens | codes | names,
        "tasks": getattr(config, "task_to_id", None) or {},
        **{name: getattr(config, name, None) for name in ("language", "task")},
    }


def _settings(model: Any) -> Json:
    """Those that it sets, of the ones that transformers knows."""
    kind: Any = transformers.GenerationConfig
    config, names = _config(model), [*vars(kind()), "return_timestamps"]
    given = {name: getattr(config, name, None) for name in names if name not in _BYSTANDERS}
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
