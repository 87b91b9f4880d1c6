"""The parts of `fuseline generate`: text to tokens, tokens to text, and their timing."""

import json
import time
from collections.abc import Iterable, Iterator
from typing import Any

import fuseline.llm
from fuseline.errors import FuselineError
from fuseline.runtime.language_model import LanguageModel

# Prompts of a similar length then share their compiled kernels.
_LENGTH_STEP = 256


def length_for(tokens: int) -> int:
    return -(-tokens // _LENGTH_STEP) * _LENGTH_STEP


def compile_model(
    name: str, max_length: int, device: str, dtype: str | None, **options: Any
) -> LanguageModel:
    import torch

    precision = getattr(torch, dtype) if dtype else None
    return fuseline.llm.compile(
        name, max_length=max_length, device=device, dtype=precision, pictures=False, **options
    )


def read_config(text: str) -> dict[str, Any]:
    """The settings of --config, which leaves alone those that have an option of their own."""
    try:
        settings = json.loads(text)
    except ValueError as error:
        raise FuselineError(f"--config is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise FuselineError('--config must be a JSON object, as {"repetition_penalty": 1.2}.')
    for name in ("max_new_tokens", "temperature", "top_k", "top_p", "seed"):
        if name in settings:
            raise FuselineError(f"--config cannot set {name}. Use --{name.replace('_', '-')}.")
    if settings.get("eos_token_id", []) is None:
        settings["eos_token_id"] = []
    return settings


def load_tokenizer(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise FuselineError('Tokenizers need transformers: pip install ".[llm]".') from None
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise FuselineError(f"Cannot load the tokenizer of '{name}': {error}") from error


def encode(tokenizer: Any, prompt: str) -> list[int]:
    if not prompt:
        raise FuselineError("The prompt is empty.")
    if tokenizer.chat_template is None:
        return list(tokenizer.encode(prompt))
    chat = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))


def decode(tokenizer: Any, tokens: Iterable[int]) -> Iterator[str]:
    """Yields text as soon as it is whole: one character may take several tokens."""

    def text_of(ids: list[int]) -> str:
        return str(
            tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    # Tokenizers drop a space at the start of a text, so each piece is decoded after the last.
    shown: list[int] = []
    pending: list[int] = []
    piece = ""
    for token in tokens:
        pending.append(token)
        piece = text_of(shown + pending)[len(text_of(shown)) :]
        if piece and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
            yield piece
            shown, pending, piece = pending, [], ""
    if whole := piece.rstrip("\N{REPLACEMENT CHARACTER}"):
        yield whole


class Stopwatch:
    """Notes when each token comes, counting from its own creation."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._times: list[float] = []

    def timing(self, tokens: Iterable[int]) -> Iterator[int]:
        for token in tokens:
            self._times.append(time.perf_counter() - self._start)
            yield token

    def figures(self, weight_bytes: int) -> dict[str, float]:
        first, *later = self._times
        found = {"tokens": len(self._times), "first_token_ms": first * 1e3}
        if later:
            rate = len(later) / (later[-1] - first)
            found |= {"tokens_per_s": rate, "gb_per_s": weight_bytes * rate / 1e9}
        return found

    def summary(self, weight_bytes: int) -> str:
        x = self.figures(weight_bytes)
        text = f"first token in {x['first_token_ms']:.1f} ms"
        if x["tokens"] == 1:
            return text
        rates = f"{x['tokens_per_s']:.1f} tokens/s, {x['gb_per_s']:.1f} GB/s"
        return f"{text}, then {x['tokens'] - 1} more at {rates}"
