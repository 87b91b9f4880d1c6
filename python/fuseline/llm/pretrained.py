"""Loading a model that generates, by its name, folder or file."""

import os
from typing import Any

import torch
import transformers
from transformers.utils.quantization_config import Mxfp4Config

from fuseline.errors import FuselineError
from fuseline.llm.checkpoints.extras import needing
from fuseline.llm.checkpoints.folder import load_folder
from fuseline.llm.checkpoints.gguf_location import Location, named_gguf, only_gguf
from fuseline.llm.checkpoints.loader import load_complete, some_of

# The first that has a class for the model's config loads it.
_KINDS = {
    False: ("IMAGE_TEXT_TO_TEXT", "CAUSAL_LM"),
    True: ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT"),
}


def _kind(config: Any) -> Any:
    for name in _KINDS[bool(config.is_encoder_decoder)]:
        if type(config) in (table := getattr(transformers, f"MODEL_FOR_{name}_MAPPING")):
            return table[type(config)]
    raise FuselineError(f"transformers has no model of type '{config.model_type}' that generates.")


def _take_quantization(config: Any) -> dict[str, Any] | None:
    """Left in the config, it would have transformers load the makers' kernels."""
    found = [
        vars(part).pop(key, None)
        for part in (config, config.get_text_config(decoder=True))
        for key in ("quantization_config", "compression_config")
    ]
    return next(filter(None, found), None)


def _load_unpacked(kind: Any, name: str, options: dict[str, Any]) -> Any:
    """transformers unpacks MXFP4 to bfloat16 whatever type is asked, and would compute in that."""
    unpacking = Mxfp4Config(dequantize=True)
    model, _ = load_complete(kind, name, quantization_config=unpacking, **options)
    dtype = model.dtype
    for weight in (x for x in model.parameters() if x.dtype is torch.bfloat16):
        weight.data = weight.data.to(dtype)
    return model


def load_as(kind: Any, name: str, config: Any, dtype: torch.dtype | None) -> Any:
    """A model of any class, with its codes if it is quantised."""
    quantization = _take_quantization(config)
    options: dict[str, Any] = {"dtype": dtype or "auto", "trust_remote_code": False}
    if quantization and quantization.get("quant_method") == "mxfp4":
        return _load_unpacked(kind, name, options)
    if quantization:
        return load_folder(name, kind, config, quantization, dtype)
    model, unused = load_complete(kind, name, **options)
    if scales := [x for x in unused if "weight_scale" in x]:
        raise FuselineError(
            f"it has {some_of(scales)}, but no quantization_config to explain them."
        )
    return model


def _load_gguf(location: Location, dtype: torch.dtype | None) -> Any:
    with needing("gguf"):
        from fuseline.llm.checkpoints.gguf_file import load_gguf
    return load_gguf(location, dtype)


def _load(name: str, dtype: torch.dtype | None) -> Any:
    if (location := named_gguf(name)) is None:
        try:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            return load_as(_kind(config), name, config, dtype)
        except (OSError, ValueError, FuselineError):  # A repo of GGUF may have a config.json too.
            if (location := only_gguf(name)) is None:
                raise
    return _load_gguf(location, dtype)


def load_pretrained(name: str | os.PathLike[str], dtype: torch.dtype | None) -> Any:
    try:
        return _load(os.fspath(name), dtype)
    except ImportError as error:
        raise FuselineError(f"loading '{name}' needs another library: {error}") from error
    except Exception as error:  # A damaged file can fail in any way, in any of the libraries.
        reason = f"{error} is missing." if isinstance(error, KeyError) else error
        raise FuselineError(f"cannot load '{name}' as a language model: {reason}") from error
