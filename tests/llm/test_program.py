"""What a compiled language model is made of, and its saved file."""

import dataclasses

import numpy as np
import pytest
import torch

import fuseline
from fuseline.compiler.frontend.python_state.finder import StateFinder
from tests.harness import CUDA_TARGET, assert_same_bits, built_variant, run_python
from tests.llm.models import BFLOAT16, MAIN, SETUPS, Setup, causal_model, tokens
from tests.llm.served import compile_once, on, teacher_forced

RUN_SAVED = """
import sys, numpy, fuseline
lm = fuseline.llm.load("model.fuse", device=sys.argv[1])
ids = numpy.load("ids.npy")
numpy.savez("replies.npz", lm.generate(ids, 60), lm.generate(ids, 60, temperature=0.8, seed=3))
assert "torch" not in sys.modules and "transformers" not in sys.modules
"""
# A weight and its share of its group's scale in at most float32, and for int4 of its offset.
QUANTIZED_BYTES = {"int8": 1 + 4 / 64, "int4": 0.5 + 8 / 32}


@on(SETUPS)
def test_weights_are_stored_once(served, setup):
    """Once for prefill and decode, and once for a head and the embedding that it is tied to."""
    count = sum(weight.numel() for weight in served.oracle.eager.parameters())
    each = QUANTIZED_BYTES.get(setup.quantize, setup.dtype.itemsize)
    assert 0.5 * count * each < served.lm.report.weight_bytes <= 1.15 * count * each


@on([BFLOAT16, Setup("qwen3", torch.bfloat16, max_batch=8)], ["cuda"])
def test_five_dispatches_a_layer(lm, setup, device):
    deeper = compile_once(dataclasses.replace(setup, layers=setup.layers + 1), device).lm
    assert 0 < deeper.report.dispatches - lm.report.dispatches <= 5


@pytest.mark.cuda
@pytest.mark.parametrize(("family", "kernels"), [("phi3", 5), ("gpt_neox", 6)])
def test_a_partial_rotary_embedding_is_an_epilogue(family, kernels):
    """GPT-NeoX has Q, K and V side by side in each head, and a norm that serves two products."""
    served = compile_once(Setup(family, torch.bfloat16, max_batch=3, layers=3), "cuda")
    assert served.lm.report.dispatches <= 3 * kernels + 4
    served.check_steps(tokens(3, 12), 9)


@on(SETUPS, ["cuda"])
def test_dependent_launch_changes_no_bit(lm, setup, tmp_path, monkeypatch):
    lm.save(tmp_path / "model.fuse")
    ids = tokens(setup.max_batch, 560)

    def run(switch):
        monkeypatch.setenv("FUSELINE_DEPENDENT_LAUNCH", switch)
        loaded = fuseline.llm.load(tmp_path / "model.fuse", device="cuda")
        logits = teacher_forced(loaded, ids, 528)
        # In `generate` one step overlaps the next too, and what they cached shows in the logits.
        text = loaded.generate(ids, 200, temperature=1.0, seed=0, eos_token_id=[])
        return logits, text, loaded._logits(text)

    assert_same_bits(run("1"), run("0"))


@on([MAIN, Setup("qwen2", quantize="int4")])
def test_saved_model_generates_without_torch(lm, device, tmp_path):
    ids = tokens(1, 9)
    expected = [lm.generate(ids, 60), lm.generate(ids, 60, temperature=0.8, seed=3)]
    lm.save(tmp_path / "model.fuse")
    np.save(tmp_path / "ids.npy", ids.numpy())
    run_python("-c", RUN_SAVED, device, cwd=tmp_path, FUSELINE_CACHE_DIR=tmp_path / "empty")
    with np.load(tmp_path / "replies.npz") as replies:
        assert_same_bits(list(replies.values()), expected)


@pytest.mark.parametrize(
    "setup",
    [
        Setup("qwen3", torch.bfloat16, max_batch=8),
        pytest.param(Setup("gemma2", torch.float16), marks=pytest.mark.exhaustive),
        pytest.param(Setup("gpt2"), marks=pytest.mark.exhaustive),
        pytest.param(Setup("qwen2", torch.bfloat16, quantize="int8"), marks=pytest.mark.exhaustive),
        Setup("gemma3_text", torch.bfloat16, max_batch=2, quantize="int4"),
    ],
    ids=str,
)
def test_builds_without_device(setup):
    variant = built_variant(CUDA_TARGET, setup.model(), build=fuseline.llm.build, **setup.options())
    assert variant["modules"]
    assert all(module["binary"] is not None for module in variant["modules"])
    assert all(step["kind"] != "host" for method in variant["methods"] for step in method["steps"])


def test_an_ordinary_model_is_traced_once(monkeypatch):
    monkeypatch.delattr(StateFinder, "find")
    model = causal_model("llama", num_hidden_layers=1)
    assert built_variant("metal", model, 16, build=fuseline.llm.build)["generation"]
