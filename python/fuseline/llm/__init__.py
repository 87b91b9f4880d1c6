"""Text generation from an unmodified transformers model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from fuseline.format.file import Built
from fuseline.llm.options import Options
from fuseline.native.device import resolve_device
from fuseline.progress import showing_progress
from fuseline.runtime.language_model import DEFAULT_LENGTH, LanguageModel, load
from fuseline.runtime.scheduler import QueueFull, Reply, Token

if TYPE_CHECKING:
    import torch

    from fuseline.compiler.frontend.example import Example

__all__ = ["LanguageModel", "QueueFull", "Reply", "Token", "build", "compile", "load"]


def compile(
    model: Any,
    max_length: int = DEFAULT_LENGTH,
    max_batch: int = 1,
    device: str | torch.device = "auto",
    dtype: torch.dtype | None = None,
    quantize: str | None = None,
    *,
    calibrate: Any = True,
    draft: Any = None,
    lossless: bool = True,
    max_beams: int | None = None,
    pictures: bool = True,
    example: Example | None = None,
    preprocess: Callable[..., Any] | None = None,
    tokenizer: Any = None,
) -> LanguageModel:
    """Compile a language model, and load it onto a device with its cache.

    Args:
        model: A transformers model that generates, or its name or folder.
        max_length: The most tokens of a prompt and its reply together. The default gives way
            to a shorter table of positions, such as GPT-2's.
        max_batch: The most prompts at a time.
        device: "cuda", "cuda:1", "metal", "cpu", or "auto" for the first of these that is present.
        dtype: The type of weights and cache, if not the model's own.
        quantize: "int8", "int4" or "fp8", for the weights of linear layers.
        calibrate: What the codes are fitted to: True for text that the model samples, or a list
            of texts, of token ids or of a processor's results. False rounds plainly.
        draft: What guesses the next few tokens, for one step to check: "lookup" takes them from
            the text so far, and a smaller model with the same tokenizer generates them. The tokens
            are those without a draft.
        lossless: Whether bfloat16 weights are stored in 12 bits where that is faster. The logits
            have the same bits either way.
        max_beams: The most beams of a search. The default is the checkpoint's `num_beams`, and at
            least 5 for an encoder-decoder.
        pictures: False leaves out the part of a model that sees pictures.
        example: An encoder's inputs for one prompt, where its config does not give their shapes.
        preprocess: Makes the encoder's input from the example's, within the program.
        tokenizer: A transformers tokenizer or processor, or a name or a folder with one, for calls
            that take text. A model that is given by its name or folder brings its own.

    Raises:
        FuselineError: The architecture, an option or the device is not usable, or the logits of a
            short trial are not transformers'.
    """
    from fuseline.compiler.backends.targets import target_for
    from fuseline.llm.compiler import Compilation

    options = Options(
        max_length,
        max_batch,
        dtype,
        quantize,
        draft,
        lossless,
        max_beams,
        pictures,
        example,
        preprocess,
        calibrate,
        tokenizer,
    )
    found = resolve_device(str(device))
    with showing_progress("Compiling"):
        return Compilation([target_for(found)], model, options).load(found)


def build(
    model: Any,
    max_length: int = DEFAULT_LENGTH,
    max_batch: int = 1,
    *,
    targets: Sequence[str],
    dtype: torch.dtype | None = None,
    quantize: str | None = None,
    calibrate: Any = True,
    draft: Any = None,
    lossless: bool = True,
    max_beams: int | None = None,
    pictures: bool = True,
    example: Example | None = None,
    preprocess: Callable[..., Any] | None = None,
    tokenizer: Any = None,
) -> Built:
    """As `compile`, with no device at hand, for targets such as "cuda:sm_90" and "cpu".

    The model is tried in PyTorch as the program would run it, but the program itself is not.
    """
    from fuseline.compiler.backends.targets import targets_named
    from fuseline.llm.compiler import Compilation

    options = Options(
        max_length,
        max_batch,
        dtype,
        quantize,
        draft,
        lossless,
        max_beams,
        pictures,
        example,
        preprocess,
        calibrate,
        tokenizer,
    )
    with showing_progress("Compiling"):
        return Built(Compilation(targets_named(targets), model, options).compiled.flat())
