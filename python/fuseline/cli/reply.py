"""The parts of `fuseline generate`: its model, its prompt, and the timing of its tokens."""

import json
import time
from collections.abc import Iterable, Iterator
from typing import Any

import fuseline.llm
from fuseline.errors import FuselineError
from fuseline.runtime.language_model import LanguageModel
from fuseline.runtime.text.codec import Codec

# Prompts of a similar length then share their compiled kernels.
_LENGTH_STEP = 256


def compile_model(model: Any, max_length: int, dtype: str | None, **options: Any) -> LanguageModel:
    return fuseline.llm.compile(model, max_length, dtype=_type(dtype), pictures=False, **options)


def compile_for(
    prompt: str,
    new_tokens: int,
    name: str,
    dtype: str | None,
    tokenizer: str | None,
    **options: Any,
) -> LanguageModel:
    """With a cache that is just long enough."""
    # It comes first, as it may refuse.
    from fuseline.llm.tokenizer import chat_templates, load_tokenizer, own_tokenizer  # isort: skip
    from fuseline.llm.pretrained import load_pretrained

    model = load_pretrained(name, _type(dtype))
    found = load_tokenizer(tokenizer) if tokenizer else own_tokenizer(model)
    tokens = new_tokens + len(found.encode(prompt, split_special_tokens=True))
    if "default" in chat_templates(found):
        chat = [{"role": "user", "content": "."}]
        tokens += len(
            found.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        )
    length = -(-tokens // _LENGTH_STEP) * _LENGTH_STEP
    return compile_model(model, length, dtype, tokenizer=found, **options)


def _type(name: str | None) -> Any:
    import torch

    return getattr(torch, name) if name else None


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


def encode(codec: Codec, prompt: str) -> list[int]:
    if not codec.has_template:
        return codec.tokenizer.encode(prompt)
    return codec.tokenizer.encode_chat(codec.template.render([{"role": "user", "content": prompt}]))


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
