"""The text that a language model is calibrated on, and the text that measures its divergence."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import tokenizers
import torch
import transformers
from torch import Tensor

from fuseline.compiler.calibration import Calibration, Samples, calibrated
from fuseline.compiler.frontend import experts
from fuseline.compiler.frontend.parameters import Parameters
from fuseline.compiler.ops.weight_formats import BlockFormat
from fuseline.errors import FuselineError, FuselineWarning
from fuseline.format.flat import Json
from fuseline.llm import encoders
from fuseline.llm.limits import text_config
from fuseline.llm.tokenizer import own_tokenizer
from fuseline.progress import stage

_TEXTS, _LENGTH = 32, 128  # that the model samples
_TRIALS, _SHORT = 4, 48  # further texts, and their length if they are the only ones
_MOST_TOKENS, _LONGEST = 16_384, 512  # of a user's texts, and of the pieces that they are cut into
_KEPT = "bos_token_id", "eos_token_id", "decoder_start_token_id"  # of the checkpoint's settings


def _sampled(model: Any, count: int, length: int, **inputs: Any) -> Tensor:
    """From the model's own distribution, with no end."""
    settings = {name: getattr(model.generation_config, name) for name in _KEPT}
    settings |= {"min_new_tokens": length - 1, "max_new_tokens": length - 1, "pad_token_id": 0}
    model, config = copy.copy(model), cast(Any, transformers.GenerationConfig)
    model.generation_config = config(do_sample=True, top_k=0, **settings)
    if not inputs:
        starts = encoders.some_tokens(model, text_config(model).vocab_size, count).mT
        inputs = {"input_ids": starts, "attention_mask": torch.ones_like(starts)}
    generate: Any = transformers.GenerationMixin.generate  # not Whisper's own
    with stage("Sampling text"):
        text: Tensor = generate(model, **inputs)
    return text


def _encoded(model: Any, stored: Json | None, text: str) -> Any:
    """By the tokenizer that the program carries, or else the model's own."""
    if stored:
        return tokenizers.Tokenizer.from_str(stored["tokenizer"]).encode(text).ids
    try:
        return own_tokenizer(model)(text).input_ids
    except FuselineError as error:
        raise FuselineError("its tokenizer is not found: give calibrate token ids.") from error


def _tokens(model: Any, text: Any) -> Tensor:
    try:
        ids = torch.as_tensor(text).flatten()
    except (TypeError, ValueError, RuntimeError) as error:
        raise FuselineError(
            "calibrate takes texts, token ids, or a processor's results."
        ) from error
    if ids.numel() and (
        ids.is_floating_point() or not 0 <= ids.min() <= ids.max() < text_config(model).vocab_size
    ):
        raise FuselineError("calibrate has a number that is not a token of the model.")
    return ids.long().cpu()


def _batch(model: Any, texts: Sequence[Any], max_length: int, stored: Json | None) -> Tensor:
    """The texts end to end, in pieces of one length. If there are too many, an even choice."""
    joined = ["\n\n".join(texts)] if all(isinstance(x, str) for x in texts) else texts
    encoded = (_encoded(model, stored, x) if isinstance(x, str) else x for x in joined)
    ids = torch.cat([_tokens(model, x) for x in encoded])
    if not len(ids):
        raise FuselineError("calibrate has no tokens.")
    count = -(-len(ids) // min(_LONGEST, max_length))
    pieces = ids[: len(ids) // count * count].view(count, -1)
    return pieces[:: -(-pieces.numel() // _MOST_TOKENS)].to(encoders.device_of(model))


def _completed(model: Any, given: Mapping[str, Any], length: int) -> dict[str, Any]:
    """A processor's results, as the inputs of one pass."""
    device = encoders.device_of(model)
    inputs = encoders.typed({x: torch.as_tensor(y).to(device) for x, y in given.items()}, model)
    if model.config.is_encoder_decoder and "decoder_input_ids" not in inputs:
        inputs["decoder_input_ids"] = _sampled(model, 1, length, **inputs)
    return inputs


def _logits(model: Any, inputs: Mapping[str, Any]) -> Tensor:
    with experts.gathering(model):
        logits: Tensor = model(**inputs, use_cache=False).logits
    return logits


def _divergence(original: Tensor, rounded: Tensor) -> Json:
    exact, own = (x.float().log_softmax(-1) for x in (original, rounded))
    terms = exact.exp() * (exact - own)
    return {"kl_divergence": max(float(terms.where(terms.isfinite(), 0).sum(-1).mean()), 0)}


def _samples(model: Any, given: Any, max_length: int, stored: Json | None) -> Samples:
    length = min(_LENGTH if given is True else _SHORT, max_length)
    if isinstance(given, bool):
        texts = _sampled(model, _TRIALS + _TEXTS * given, length)
        trial, calls = {"input_ids": texts[:_TRIALS]}, [{"input_ids": texts[_TRIALS:]}] * given
    else:
        own = [given] if isinstance(given, Mapping) else given
        calls = [_completed(model, x, length) for x in own if isinstance(x, Mapping)]
        if plain := [x for x in own if not isinstance(x, Mapping)]:
            if model.config.is_encoder_decoder:
                raise FuselineError(
                    "calibrate takes its sources, as a tokenizer or a processor gives them."
                )
            calls.append({"input_ids": _batch(model, plain, max_length, stored)})
        has_source = model.config.is_encoder_decoder
        trial = calls[-1] if has_source else {"input_ids": _sampled(model, _TRIALS, length)}
        calls = [x for x in calls if x is not trial] or calls
    runs = [partial(_logits, model, x) for x in calls]
    is_held_out = all(x is not trial for x in calls)
    return Samples(runs, partial(_logits, model, trial), _divergence, is_held_out, len(runs) < 2)


def calibrate(
    model: Any,
    parameters: Parameters,
    format: BlockFormat,
    given: Any,
    max_length: int,
    gpu: str | None,
    stored: Json | None,
) -> Calibration | None:
    """An encoder-decoder cannot make up its sources, so it needs the user's."""
    if model.config.is_encoder_decoder and isinstance(given, bool):
        return None
    items = [given] if isinstance(given, Mapping | bool) else given
    described = [{**x} if isinstance(x, Mapping) else x for x in items]
    splitting = stored["tokenizer"] if stored and any(isinstance(x, str) for x in items) else None
    recipe = (
        described,
        min(max_length, _LONGEST),
        model.config.to_json_string(),
        model.dtype,
        splitting,
    )
    sample = partial(_samples, model, given, max_length, stored)
    try:
        found = calibrated(parameters, format, gpu, sample, recipe if given else None)
    except FuselineError:
        raise
    except Exception as error:  # of transformers, or of any operator
        cause = f"PyTorch cannot run it to calibrate it. {type(error).__name__}: {error}"
        if not isinstance(given, bool):
            raise FuselineError(cause) from error
        if given:
            warnings.warn(f"{cause}\nIts weights are rounded plainly.", FuselineWarning, 4)
        return None
    places = map(parameters.place_of, model.get_decoder().parameters())
    found.matter = {x.source for x in places if x}  # A text passes no vision tower and no draft.
    return found
