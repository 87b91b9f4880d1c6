"""Text generation from an unmodified transformers causal language model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fuseline.format.file import Built
from fuseline.native.device import resolve_device
from fuseline.progress import showing_progress
from fuseline.runtime.language_model import DEFAULT_LENGTH, LanguageModel, load

if TYPE_CHECKING:
    import torch

__all__ = ["LanguageModel", "build", "compile", "load"]


def compile(
    model: Any,
    max_length: int = DEFAULT_LENGTH,
    max_batch: int = 1,
    device: str | torch.device = "auto",
    dtype: torch.dtype | None = None,
    quantize: str | None = None,
) -> LanguageModel:
    """Compile a language model, and load it onto a device with its cache.

    Args:
        model: A transformers causal language model, or its name or folder.
        max_length: The most tokens of a prompt and its reply together. The default gives way
            to a shorter table of positions, such as GPT-2's.
        max_batch: The most prompts at a time.
        device: "cuda", "cuda:1", "metal", "cpu", or "auto" for the first of these that is present.
        dtype: The type of weights and cache, if not the model's own.
        quantize: "int8" or "int4", for the weights of linear layers.

    Raises:
        FuselineError: The architecture, an option or the device is not usable, or the logits of a
            short trial are not transformers'.
    """
    from fuseline.compiler.backends.targets import target_for
    from fuseline.llm.compiler import Compilation

    found = resolve_device(str(device))
    with showing_progress("Compiling"):
        targets = [target_for(found)]
        return Compilation(targets, model, max_length, max_batch, dtype, quantize).load(found)


def build(
    model: Any,
    max_length: int = DEFAULT_LENGTH,
    max_batch: int = 1,
    *,
    targets: Sequence[str],
    dtype: torch.dtype | None = None,
    quantize: str | None = None,
) -> Built:
    """As `compile`, with no device at hand, for targets such as "cuda:sm_90" and "cpu".

    The model is tried in PyTorch as the program would run it, but the program itself is not.
    """
    from fuseline.compiler.backends.targets import targets_named
    from fuseline.llm.compiler import Compilation

    with showing_progress("Compiling"):
        found = Compilation(targets_named(targets), model, max_length, max_batch, dtype, quantize)
        return Built(found.compiled.flat())
