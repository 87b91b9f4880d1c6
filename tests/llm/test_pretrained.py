"""Real weights give transformers' text."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fuseline

pytestmark = pytest.mark.pretrained

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("name", [SMOLLM2, "openai-community/gpt2"])
def test_64_greedy_tokens(name):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("Once upon a time, in a village by the sea,", return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = model.generate(**inputs, max_new_tokens=64, do_sample=False)
    assert expected.shape[1] == inputs.input_ids.shape[1] + 64

    lm = fuseline.llm.compile(name, max_length=128, device="cpu", dtype=torch.float32)
    assert lm.generate(inputs.input_ids, max_new_tokens=64).tolist() == expected.tolist()


@pytest.mark.exhaustive
def test_generate_command():
    program = Path(sys.executable).with_name("fuseline")
    command = program, "generate", SMOLLM2, "--prompt", "What is the capital of France?"
    command += "--draft", "lookup"
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    printed = done.stdout + done.stderr
    assert done.returncode == 0, printed
    assert "Paris" in done.stdout
    assert "<|im_" not in done.stdout
    for figure in ("first token", r"\d tokens(/s| a second)", r"\d GB/s"):
        assert re.search(figure, printed), printed
