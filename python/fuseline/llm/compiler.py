"""From a transformers model to a flat program that generates."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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

from fuseline.llm.export import export_model, vocabulary_of
from fuseline.llm.generation_config import describe_config
from fuseline.llm.limits import check_model
from fuseline.llm.methods import Methods
from fuseline.llm.trial import Trial

# In earlier versions some models count positions by themselves, which shows only in a long text.
OLDEST_TRANSFORMERS = "5.17"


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


@contextmanager
def _blaming(model: Any) -> Iterator[None]:
    try:
        yield
    except FuselineError as error:
        raise FuselineError(f"cannot generate with {type(model).__name__}: {error}") from error


class Compilation:
    """A model's program, which has passed as much of its trial as needs no device."""

    def __init__(
        self,
        targets: Sequence[Target],
        model: Any,
        max_length: int,
        max_batch: int,
        dtype: torch.dtype | None,
        quantize: str | None,
    ) -> None:
        _check_version()
        settings = Settings(dtype, quantize, extensions=Plugins())
        for name, size, least in (("max_length", max_length, 2), ("max_batch", max_batch, 1)):
            if not isinstance(size, int) or size < least:
                raise FuselineError(f"{name} must be an int of at least {least}, not {size!r}.")
        if isinstance(model, str | os.PathLike):
            model = _pretrained(model, dtype)
        with compile_turn(), _blaming(model):
            check_model(model)
            max_length = _within_positions(model.config.get_text_config(), max_length)
            chunk = min(max_length, *(x.prefill_chunk for x in targets))
            dtype = None if dtype == model.dtype else dtype
            sizes = max_batch, max_length, chunk
            with stage("Exporting"):
                exported = export_model(model, *sizes, dtype)
            vocabulary, matcher = vocabulary_of(exported), settings.extensions.matcher
            self.compiled = compile_model(
                exported, targets, settings, lambda: Methods(exported, matcher, *sizes).all(), sizes
            )
            self._model, self._trial = model, Trial(model, max_length, vocabulary, dtype, quantize)
            self._trial.check_reading()
        for variant in self.compiled.header["variants"]:
            variant["generation"] = {
                "max_length": max_length,
                "max_batch": max_batch,
                "chunk": chunk,
                "vocabulary": vocabulary,
                **describe_config(model, vocabulary),
            }

    def load(self, device: Device) -> LanguageModel:
        """Puts the program on a device, and tries it there."""
        lm = LanguageModel(self.compiled.load(device))
        with compile_turn(), _blaming(self._model), stage("Trying the program"):
            self._trial.check_program(lm)
        return lm
