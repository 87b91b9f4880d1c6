"""The examples of docs/llm.md, on small models of each kind."""

import re
from pathlib import Path

import torch

from tests.llm import test_encoder_decoders as sequences
from tests.llm import test_pictures as pictures
from tests.llm.families import SPECIAL, config_of, random_model, text

PAGE = Path(__file__).parents[2] / "docs/llm.md"


def test_each_example_runs(monkeypatch):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 1, "n_positions": 2048}
    decoder = random_model("AutoModelForCausalLM", config_of("gpt2", **SPECIAL, **sizes))
    models = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": decoder,
        "openai/whisper-tiny": sequences.whisper(),
        "google-t5/t5-small": sequences.t5(),
        "HuggingFaceTB/SmolVLM-256M-Instruct": pictures.smolvlm(),
    }
    monkeypatch.setattr("fuseline.llm.compiler.load_pretrained", lambda name, *_: models.pop(name))
    ids = text(8)
    scope = {"model": decoder, "input_ids": ids, "features": torch.randn(1, 8, 40)}
    scope["tokenizer"] = lambda *_, **__: {"input_ids": ids}
    scope["processor"] = lambda **_: pictures.with_pictures("smolvlm", ids, [[1]])
    scope.update(prompt="", picture=None)
    for code in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(code, scope)
    assert not models and "token" in scope and scope["lm"].speculation.steps > 0
