"""Loading a model that generates, by its name or folder."""

import os
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.utils.quantization_config import Mxfp4Config

from fuseline.errors import FuselineError

# The first that has a class for the model's config loads it.
_KINDS = {
    False: ("IMAGE_TEXT_TO_TEXT", "CAUSAL_LM"),
    True: ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT"),
}


def _load_unpacked(kind: Any, name: str | os.PathLike[str], options: dict[str, Any]) -> Any:
    """transformers unpacks MXFP4 to bfloat16 whatever type is asked, and would compute in that."""
    model = kind.from_pretrained(name, quantization_config=Mxfp4Config(dequantize=True), **options)
    dtype = model.dtype
    for weight in (x for x in model.parameters() if x.dtype is torch.bfloat16):
        weight.data = weight.data.to(dtype)
    return model


def load_pretrained(name: str | os.PathLike[str], dtype: torch.dtype | None) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tables = (
            getattr(transformers, f"MODEL_FOR_{x}_MAPPING")
            for x in _KINDS[bool(config.is_encoder_decoder)]
        )
        kinds = (x[type(config)] for x in tables if type(config) in x)
        kind: Any = next(kinds, transformers.AutoModelForCausalLM)
        options: dict[str, Any] = {"dtype": dtype or "auto", "trust_remote_code": False}
        if getattr(config, "quantization_config", {}).get("quant_method") == "mxfp4":
            return _load_unpacked(kind, name, options)
        return kind.from_pretrained(name, **options)
    except ImportError as error:
        raise FuselineError(f"loading '{name}' needs another library: {error}") from error
    except (OSError, ValueError, SafetensorError) as error:
        raise FuselineError(f"cannot load '{name}' as a language model: {error}") from error
