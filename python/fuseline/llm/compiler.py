"""From a transformers model to a flat program that generates."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fuseline.compiler.backends.target import Target
from fuseline.compiler.frontend.torch_patches import compile_turn
from fuseline.compiler.pipeline import Settings, compile_model
from fuseline.errors import FuselineError
from fuseline.native.device import Device
from fuseline.plugins.extensions import Plugins
from fuseline.progress import stage
from fuseline.runtime.language_model import DEFAULT_LENGTH, LanguageModel

try:
    import transformers
    from packaging.version import Version
except ImportError as error:
    raise FuselineError(
        'compiling a language model needs transformers: pip install ".[llm]".'
    ) from error

from fuseline.llm.export import STEP_ROWS, export_models, vocabulary_of
from fuseline.llm.generation_config import describe_config
from fuseline.llm.limits import blaming, check_model
from fuseline.llm.methods import module_of
from fuseline.llm.options import Options
from fuseline.llm.trial import Trial

# In earlier versions some models count positions by themselves, which shows only in a long text.
OLDEST_TRANSFORMERS = "5.17"
_PADDING = 50  # Models of one tokenizer pad their vocabularies by less than one part in so many.


def _check_version() -> None:
    if Version(transformers.__version__).release < Version(OLDEST_TRANSFORMERS).release:
        raise FuselineError(
            f"compiling a language model needs transformers {OLDEST_TRANSFORMERS} or later, not "
            f'{transformers.__version__}: pip install "transformers>={OLDEST_TRANSFORMERS}".'
        )


def _pretrained(name: str | os.PathLike[str], dtype: torch.dtype | None) -> Any:
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype or "auto", trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise FuselineError(f"cannot load '{name}' as a causal language model: {error}") from error


def _within_positions(config: Any, max_length: int) -> int:
    """A table of positions has an end. The default length gives way to it."""
    table: int = getattr(config, "max_position_embeddings", max_length)
    if getattr(config, "rope_parameters", None) or max_length <= table:
        return max_length
    if max_length != DEFAULT_LENGTH:
        raise FuselineError(
            f"it has embeddings for {table} positions, so max_length is at most that."
        )
    return table


def _check_vocabularies(own: int, draft: int) -> None:
    if abs(own - draft) > own // _PADDING:
        raise FuselineError(
            f"the draft has {draft} tokens and the model {own}, so their tokenizers differ.\n"
            'Take a smaller model of the same family, or draft="lookup".'
        )


class Compilation:
    """A model's program, which has passed as much of its trial as needs no device."""

    def __init__(self, targets: Sequence[Target], model: Any, options: Options) -> None:
        _check_version()
        dtype, quantize, max_length = options.dtype, options.quantize, options.max_length
        settings = Settings(dtype, quantize, extensions=Plugins())
        given = {"model": model} | ({"draft": options.draft} if options.has_draft_model else {})
        models = {
            role: _pretrained(x, dtype) if isinstance(x, str | os.PathLike) else x
            for role, x in given.items()
        }
        self._model = model = models["model"]
        for target in targets:
            target.layouts.lossless = options.lossless
        with compile_turn():
            for each in models.values():
                with blaming(each):
                    check_model(each)
                    max_length = _within_positions(each.config.get_text_config(), max_length)
            sizes = (
                options.max_batch,
                max_length,
                min(max_length, *(x.prefill_chunk for x in targets)),
            )
            with stage("Exporting"):
                exported = export_models(models, *sizes, dtype)
            vocabularies = {role: vocabulary_of(exported, role) for role in models}
            vocabulary, matcher = vocabularies["model"], settings.extensions.matcher
            with blaming(model):
                _check_vocabularies(vocabulary, vocabularies.get("draft", vocabulary))
                module = partial(module_of, exported, matcher, *sizes)
                recipe = *sizes, options.lossless
                self.compiled = compile_model(exported, targets, settings, module, recipe)
                narrowed = None if dtype == model.dtype else dtype
                self._trial = Trial(model, max_length, vocabulary, narrowed, quantize)
                self._trial.check_reading()
        generation = dict(zip(("max_batch", "max_length", "chunk"), sizes, strict=True))
        drafts = {"vocabulary": vocabularies["draft"]} if options.has_draft_model else options.draft
        for variant in self.compiled.header["variants"]:
            variant["generation"] = {
                **generation,
                "vocabulary": vocabulary,
                "step_rows": STEP_ROWS,
                **({"draft": drafts} if drafts else {}),
                **describe_config(model, vocabulary),
            }

    def load(self, device: Device) -> LanguageModel:
        """Puts the program on a device, and tries it there."""
        lm = LanguageModel(self.compiled.load(device))
        with compile_turn(), blaming(self._model), stage("Trying the program"):
            self._trial.check_program(lm)
        return lm
