"""The object that `fuseline.llm.compile` and `fuseline.llm.load` return."""

import os

from fuseline.runtime.loading import Loaded
from fuseline.runtime.token_model import TokenModel

DEFAULT_LENGTH = 4096


class LanguageModel(TokenModel):
    """A compiled language model on one device, with its KV cache."""


def load(path: str | os.PathLike[str], device: str = "auto") -> LanguageModel:
    """Loads a saved language model. The file holds executable code: load only what you trust."""
    return LanguageModel(Loaded.from_file(path, device))
