"""A saved language model for a command that deals in text."""

from fuseline.errors import FuselineError
from fuseline.runtime.language_model import LanguageModel
from fuseline.runtime.loading import Loaded


class NoTokenizer(FuselineError):
    """The file has none, and none was named."""


def load_with_tokenizer(path: str, device: str, tokenizer: str | None) -> LanguageModel:
    """A `tokenizer` takes the place of the file's, and needs transformers."""
    lm = LanguageModel(loaded := Loaded.from_file(path, device))
    if tokenizer is not None:
        from fuseline.llm.tokenizer import given_text

        loaded.text = given_text(tokenizer, loaded.variant["generation"], loaded.text)
    if loaded.text is None:
        raise NoTokenizer(f"'{path}' holds no tokenizer. Name one with --tokenizer.")
    return lm
