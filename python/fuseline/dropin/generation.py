"""transformers' `generate`, with a program in place of its encoder and its token loop.

All that comes before the loop is still transformers': a model's own `generate`, the merging of
settings, the default lengths and the checks.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.modeling_outputs import Seq2SeqLMOutput

from fuseline.dropin.calls import UnsupportedCallError
from fuseline.dropin.decoders import NoCache
from fuseline.dropin.generation_call import GenerationCall, model_inputs
from fuseline.dropin.language_models import Capacity
from fuseline.errors import FuselineError

_SIGNATURE = inspect.signature(GenerationMixin.generate)
_LOOPS = "_sample", "_beam_search"
_NOT_TAKEN = "assistant_model", "custom_generate", "synced_gpus", "encoder_outputs"


class _Preparing:
    """transformers' `generate` on this runs no part of the model, and returns a GenerationCall."""

    config: Any

    def _prepare_encoder_decoder_kwargs_for_generation(
        self, source: Any, inputs: dict[str, Any], name: str, *_: Any
    ) -> dict[str, Any]:
        return inputs | {name: source}

    def _maybe_prepare_encoder_kwargs_for_generation(
        self,
        inputs_tensor: Any,
        model_kwargs: dict[str, Any],
        model_input_name: str,
        *_: Any,
        **__: Any,
    ) -> dict[str, Any]:
        """The same in later versions, which would run a vision model here too."""
        source = {model_input_name: inputs_tensor} if self.config.is_encoder_decoder else {}
        return model_kwargs | source

    def _prepare_decoder_input_ids_for_generation(self, **given: Any) -> Any:
        inputs, name = given["model_kwargs"], given["model_input_name"]
        source = {name: inputs.pop(name)}
        ids, inputs = super()._prepare_decoder_input_ids_for_generation(**given)  # type: ignore[misc]
        return ids, inputs | {"source": source}

    def _prepare_position_ids_for_generation(self, *_: Any) -> None:
        pass

    def _prepare_cache_for_generation(self, *_: Any) -> None:
        pass

    def _expand_inputs_for_generation(self, input_ids: Any, expand_size: int, **inputs: Any) -> Any:
        """A program makes its own beams, and the encoder has no outputs yet."""
        count = 1 if self._searches else expand_size
        if source := inputs.pop("source", None):
            source = {name: x.repeat_interleave(count, 0) for name, x in source.items()}
        inputs["is_encoder_decoder"] = False
        expand = super()._expand_inputs_for_generation  # type: ignore[misc]
        ids, inputs = expand(input_ids=input_ids, expand_size=count, **inputs)
        return ids, inputs | {"source": source}

    def _get_deprecated_gen_repo(self, mode: Any, *_: Any) -> None:
        """The first to be told the kind of loop."""
        if mode.value not in ("greedy_search", "sample", "beam_search", "beam_sample"):
            raise UnsupportedCallError(f"a program has no {mode.value.replace('_', ' ')}")
        self._searches: bool = mode.value.startswith("beam")

    def _sample(
        self,
        ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> GenerationCall:
        for name in ("synced_gpus", "streamer", "tokenizer"):
            inputs.pop(name, None)
        source = inputs.pop("source") or {}
        loop = logits_processor, stopping_criteria, generation_config
        return GenerationCall(ids, *loop, model_inputs(source | inputs), bool(source))

    _beam_search = _sample


class _Scoring:
    """Its `forward` takes an encoder-decoder's logits from the program that generates."""

    _accelerator: Any

    def forward(self, **given: Any) -> Any:
        inputs = model_inputs(given)
        batch, length = inputs["decoder_input_ids"].shape
        with self._accelerator.language_model(Capacity(batch, length, 1)) as lm:
            return Seq2SeqLMOutput(logits=_or_unsupported(lm.logits, inputs))


@functools.cache
def _with_mixin(mixin: type, kind: type) -> type:
    return type(kind.__name__, (mixin, kind), {"__module__": kind.__module__})


def _stand_in(mixin: type, module: Any) -> Any:
    """It has the module's attributes. Other threads still see the module's own methods."""
    twin: Any = object.__new__(_with_mixin(mixin, module.__class__))
    vars(twin).update({name: x for name, x in vars(module).items() if name != "forward"})
    return twin


def _or_unsupported(start: Callable[..., Any], *args: Any) -> Any:
    """A language model refuses an input that it cannot take before it computes anything."""
    try:
        return start(*args)
    except FuselineError as error:
        raise UnsupportedCallError(str(error).partition("\n")[0].rstrip(".")) from None


def _prepared(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[GenerationCall, Any]:
    """With the call's streamer."""
    from fuseline.llm.compiler import _check_version

    _or_unsupported(_check_version)
    given = _SIGNATURE.bind(module, *args, **kwargs).arguments
    given |= given.pop("kwargs", {})
    del given["self"]
    for cache in (x for x in given.values() if isinstance(x, NoCache)):
        cache.refuse()
    for name in _NOT_TAKEN:
        if given.get(name) is not None and given[name] is not False:
            raise UnsupportedCallError(f"a program that generates cannot take {name}")
    if given.get("cache_implementation") == "paged":
        raise UnsupportedCallError("a program has no continuous batching")
    if any(getattr(type(module), x) is not getattr(GenerationMixin, x) for x in _LOOPS):
        raise UnsupportedCallError("the model has a token loop of its own")
    streamer = given.get("streamer")
    given["streamer"] = None if streamer is None else _Deaf()
    call: Any = GenerationMixin.generate(_stand_in(_Preparing, module), **given)
    return call, streamer


class _Deaf:
    """A streamer hears nothing until it is certain that a program runs the call."""

    def put(self, _tokens: Any) -> None:
        pass


class Generating(GenerationMixin):
    """Comes last among the bases, and so between a model's own `generate` and transformers'."""

    @functools.wraps(GenerationMixin.generate)
    @torch.no_grad()
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        accelerator = self._accelerator
        if accelerator.is_in_pytorch:
            return GenerationMixin.generate(self, *args, **kwargs)
        try:
            call, streamer = _prepared(self, args, kwargs)
            with (
                accelerator.language_model(call.need) as lm,
                closing(_or_unsupported(call.start, lm)) as steps,
            ):
                return call.finish(steps, streamer)
        except UnsupportedCallError as error:
            cause = str(error)
        with accelerator.in_pytorch(cause):
            return GenerationMixin.generate(self, *args, **kwargs)


def members_for(kind: Any) -> dict[str, Any]:
    """The model's own methods that call `forward` on the way to generating."""
    if not hasattr(kind, "detect_language"):
        return {}

    @functools.wraps(kind.detect_language)
    @torch.no_grad()
    def detect_language(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return kind.detect_language(_stand_in(_Scoring, self), *args, **kwargs)
        except UnsupportedCallError as error:
            cause = str(error)
        with self._accelerator.in_pytorch(cause):
            return kind.detect_language(self, *args, **kwargs)

    return {"detect_language": detect_language}
