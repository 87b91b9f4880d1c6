"""GGUF files, against the gguf library's values and the models that llama.cpp converted."""

import json
import shutil
import sys
from operator import attrgetter

import huggingface_hub
import numpy as np
import pytest
import torch

from tests.llm.families import assert_close
from tests.llm.published import (
    FILES,
    dequantized,
    expected,
    gguf_contents,
    load,
    logits,
    refused,
    write_gguf,
)

gguf = pytest.importorskip("gguf")

Type = gguf.GGMLQuantizationType
UP = "blk.0.ffn_up.weight"
ARCHITECTURES = sorted(x.stem for x in FILES.glob("*.gguf") if x.stem != "k-quants")


def quantized(kind, *shape):
    values = np.random.default_rng(shape).normal(0, 0.1, shape).astype(np.float32)
    return gguf.quantize(values, kind), kind


def assert_same_as_dequantized(folder, like, metadata, tensors):
    model = load(write_gguf(folder / "codes.gguf", like, metadata, tensors))
    plain = load(write_gguf(folder / "values.gguf", like, metadata, dequantized(tensors)))
    for name, values in plain.named_parameters(remove_duplicate=False):
        assert attrgetter(name)(model).equal(values), name
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_are_those_of_the_model_that_was_converted(name):
    model = load(FILES / f"{name}.gguf")
    model.set_attn_implementation("eager")  # No other applies a soft cap.
    assert_close(logits(model), torch.tensor(expected(name)["logits"]), 2e-5)


def test_k_quants(tmp_path):
    _, tensors = gguf_contents("k-quants")
    assert {f"Q{x}_K" for x in range(2, 7)} <= {kind.name for _, kind in tensors.values()}
    model = assert_same_as_dequantized(tmp_path, "k-quants", {}, tensors)
    values = gguf.dequantize(*tensors["token_embd.weight"])
    assert model.lm_head.weight.equal(torch.from_numpy(values))


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "F16", "BF16"])
def test_types_that_the_library_writes(kind, tmp_path):
    kept = dequantized(gguf_contents("k-quants")[1])
    tensors = {k: quantized(Type[kind], *x.shape) for k, (x, _) in kept.items() if x.ndim == 2}
    assert_same_as_dequantized(tmp_path, "k-quants", {}, tensors)


def experts(up=Type.Q4_0):
    metadata = {"llama.expert_count": 3, "llama.expert_used_count": 2}
    return metadata, {
        "blk.0.ffn_gate_inp.weight": quantized(Type.F32, 3, 512),
        "blk.0.ffn_gate_exps.weight": (quantized(Type.Q4_0, 4, 32, 512)[0][1:], Type.Q4_0),
        "blk.0.ffn_up_exps.weight": quantized(up, 3, 32, 512),
        "blk.0.ffn_down_exps.weight": quantized(Type.Q5_1, 3, 512, 32),
    }


NO_MLP = dict.fromkeys(f"blk.0.ffn_{x}.weight" for x in ("gate", "up", "down"))


def test_experts(tmp_path):
    metadata, tensors = experts()
    model = load(write_gguf(tmp_path / "a.gguf", "k-quants", metadata, NO_MLP | tensors))
    stacks = model.model.layers[0].mlp.experts
    _, gate, up, down = (torch.from_numpy(x) for x, _ in dequantized(tensors).values())
    assert stacks.gate_up_proj.equal(torch.cat([gate, up], 1))
    assert stacks.down_proj.equal(down)

    metadata, tensors = experts(up=Type.Q8_0)
    refused(
        write_gguf(tmp_path / "b.gguf", "k-quants", metadata, NO_MLP | tensors), "differ in type"
    )


def test_the_type_of_the_model(tmp_path):
    kept = dequantized(gguf_contents("llama")[1])
    halves = {k: (x.astype(np.float16), Type.F16) for k, (x, _) in kept.items() if x.ndim == 2}
    assert load(write_gguf(tmp_path / "a.gguf", "llama", {}, kept), None).dtype is torch.float32
    assert load(write_gguf(tmp_path / "b.gguf", "llama", {}, halves), None).dtype is torch.float16
    assert load(FILES / "k-quants.gguf", None).dtype is torch.bfloat16


def test_end_tokens(tmp_path):
    metadata = {"tokenizer.ggml.eot_token_id": 9, "tokenizer.ggml.padding_token_id": 99}
    config = load(write_gguf(tmp_path / "a.gguf", "llama", metadata)).generation_config
    assert (config.eos_token_id, config.pad_token_id) == ([2, 9, 30], None)


@pytest.mark.parametrize("config", [None, {"model_type": "llama"}])
def test_a_folder_with_one_file(config, tmp_path):
    shutil.copy(FILES / "llama.gguf", tmp_path / "Tiny Model.GGUF")
    for other in ("mmproj-F16.gguf", "._Tiny Model.GGUF", "README.md"):
        (tmp_path / other).touch()
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    for name in (tmp_path, tmp_path / "Tiny Model.GGUF"):
        model = load(name)
        assert (model.name_or_path, model.gguf_file) == (str(tmp_path), "Tiny Model.GGUF")
    (tmp_path / "other.gguf").touch()
    refused(tmp_path, r"(?s)several.*/Tiny Model.GGUF\n.*/other.gguf")


def test_a_file_in_parts(tmp_path):
    write_gguf(tmp_path / "a.gguf", "llama", split_max_tensors=8)
    first, second, _ = sorted(tmp_path.iterdir())
    for name in (tmp_path, second):
        model = load(name)
        assert model.gguf_file == first.name
        assert logits(model).equal(logits(load(FILES / "llama.gguf")))
    second.unlink()
    refused(first, second.name)


def test_names_on_the_hub(monkeypatch):
    import transformers

    def no_config(name, **options):
        raise OSError(f"{name} has no config.json")

    files = {("owner/repo", "BF16/tiny.gguf"): FILES / "llama.gguf"}
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", no_config)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *key: files[key])
    monkeypatch.setattr(
        huggingface_hub, "list_repo_files", lambda x: [b for a, b in files if a == x]
    )
    for name in ("owner/repo/BF16/tiny.gguf", "owner/repo"):
        model = load(name)
        assert (model.name_or_path, model.gguf_file) == ("owner/repo", "BF16/tiny.gguf")
    refused("owner/other", "has no config.json")


def with_scale(name, place, value):
    data, kind = gguf_contents("k-quants")[1][name]
    data = data.copy()
    data[3, place : place + 2] = np.array([value], np.float16).view(np.uint8)
    return {name: (data, kind)}


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "rwkv7"}, dict, "architecture 'rwkv7' is not supported"),
        ({"llama.block_count": None}, dict, "lacks 'llama.block_count'"),
        ({"prism.hadamard.version": 1}, dict, "weights are rotated"),
        ({"llama.block_count": 2**30}, dict, "11 tensors for"),
        ({"llama.logit_scale": 0.5}, dict, "llama.logit_scale = 0.5"),
        ({"llama.rope.dimension_count": 8}, dict, "llama.rope.dimension_count = 8"),
        ({"llama.attention.causal": False}, dict, "llama.attention.causal = False"),
        ({"llama.rope.scaling.type": "longrope"}, dict, "rope scaling 'longrope'"),
        ({}, lambda: {UP: None}, f"lacks '{UP}'"),
        ({}, lambda: {"blk.0.attn_sinks.weight": quantized(Type.F32, 2)}, "no place for .*sinks"),
        ({}, lambda: {UP: quantized(Type.TQ2_0, 32, 512)}, f"'{UP}' is in TQ2_0"),
        ({}, lambda: {UP: quantized(Type.Q4_0, 32, 256)}, r"up_proj.*\[32, 512\], got \[32, 256\]"),
        ({}, lambda: {UP: quantized(Type.F16, 31, 512)}, r"up_proj.*\[32, 512\], got \[31, 512\]"),
        ({}, lambda: {"rope_freqs.weight": (np.ones(3, np.float32), Type.F32)}, "does not fit"),
        ({}, lambda: {"rope_freqs.weight": (np.zeros(8, np.float32), Type.F32)}, "positive"),
        ({}, lambda: with_scale("blk.0.attn_q.weight", 2, np.inf), "q_proj.*not finite"),
        ({}, lambda: with_scale("blk.0.ffn_down.weight", 0, np.nan), "down_proj.*not finite"),
    ],
)
def test_what_cannot_be_right_is_refused(metadata, tensors, message, tmp_path):
    refused(write_gguf(tmp_path / "a.gguf", "k-quants", metadata, tensors()), message)


@pytest.mark.parametrize("length", [0, 3, 20, 300, 1200, 5000, -40])
def test_a_file_that_is_cut_short(length, tmp_path):
    (tmp_path / "a.gguf").write_bytes((FILES / "k-quants.gguf").read_bytes()[:length])
    refused(tmp_path / "a.gguf", "a.gguf is cut short")


def test_a_big_endian_file(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", "k-quants", endianess=gguf.GGUFEndian.BIG)
    refused(path, "big-endian")


def test_a_missing_file(tmp_path):
    refused(tmp_path / "a.gguf", "no such file")


def test_without_the_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    monkeypatch.delitem(sys.modules, "fuseline.llm.checkpoints.gguf_file", raising=False)
    refused(FILES / "llama.gguf", r"fuseline\[gguf\]")
