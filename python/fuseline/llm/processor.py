"""transformers' processor of pictures or of sound. A file carries its settings, for a server."""

import os
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import transformers

from fuseline.errors import FuselineError
from fuseline.format.flat import Json

_SETTINGS = "processor_config.json", "preprocessor_config.json", "tokenizer_config.json"


def load_processor(name: str | os.PathLike[str]) -> Any:
    kind: Any = transformers.AutoProcessor
    with suppress(OSError, ImportError):  # It may have no pictures.
        _reveal_pillow_backend(name)
    try:
        return kind.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise FuselineError(f"Cannot load the model's processor: {error}") from error


def _reveal_pillow_backend(name: str | os.PathLike[str]) -> None:
    """Without torchvision, transformers hides those of Pillow whose comments mention it."""
    settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
    wanted = settings.get("image_processor_type", "").removesuffix("Fast") + "Pil"
    if getattr(hidden := getattr(transformers, wanted, None), "is_dummy", False):
        module = import_module(hidden.__module__)
        setattr(sys.modules[str(module.__package__)], wanted, getattr(module, wanted))


def describe_processor(processor: Any) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        files = (Path(folder, x) for x in _SETTINGS)
        return {x.name: x.read_text("utf-8") for x in files if x.exists()}


def stored_processor(text: Json) -> Any:
    """From `text` in a header."""
    if "processor" not in text:
        raise FuselineError(
            text.get("no_processor", "The model was compiled without its processor as tokenizer=.")
        )
    files = {x: text["processor"][x] for x in _SETTINGS if x in text["processor"]}
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (files | {"tokenizer.json": text["tokenizer"]}).items():
            Path(folder, name).write_text(content, "utf-8")
        return load_processor(folder)
