"""Models that are loaded from a folder, in the form in which they are published."""

import json

import numpy as np
import pytest
import torch

from fuseline import FuselineError
from tests.llm.families import assert_close, compiled, decoder, text
from tests.llm.published import (
    EXPERTS,
    FILES,
    IDS,
    dequantized,
    edit_config,
    edit_tensors,
    expected,
    gguf_contents,
    load,
    logits,
    refused,
    tiny,
    write_compressed,
    write_fp8,
    write_gguf,
)

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}


def write_mxfp4(folder):
    """Returns the experts' matrices by name, as the format defines them."""
    from safetensors.torch import save_file

    model = decoder("gpt_oss", **SIZES, num_local_experts=16, num_experts_per_tok=2).bfloat16()
    tensors, matrices = model.state_dict(), {}
    for name in [x for x in tensors if ".experts." in x and x.endswith("_proj")]:
        experts, depth, columns = tensors.pop(name).shape
        codes = torch.randint(16, (experts, columns, depth // 32, 32))
        scales = torch.randint(119, 123, codes.shape[:-1])
        codes[0, 0], scales[0, 0] = 0, 0
        codes[:, 1] &= 0b1011  # Its largest is not the format's.
        tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
        tensors[f"{name}_scales"] = scales.byte()
        values = torch.cat([E2M1, -E2M1])[codes] * 2.0 ** (scales[..., None] - 127)
        matrices[name] = values.flatten(2).mT
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    config = model.config.to_diff_dict() | {"architectures": [type(model).__name__]}
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    config.pop("dtype", None)
    (folder / "config.json").write_text(json.dumps(config))
    return matrices


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (None, 0.03)])
@torch.no_grad()
def test_experts_in_mxfp4(dtype, tolerance, tmp_path):
    """A scale has 16 bits, whatever the type of the model."""
    import transformers

    matrices = write_mxfp4(tmp_path)
    lm = compiled(tmp_path, "cpu", max_length=64, dtype=dtype)
    unpacking = transformers.Mxfp4Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=unpacking
    ).float()
    assert all(model.get_parameter(name).equal(x) for name, x in matrices.items())
    assert_close(lm.logits(ids := text(40)), model(ids).logits, tolerance)
    experts = sum(x.numel() for x in matrices.values())
    others = (model.num_parameters() - experts) * (dtype or torch.bfloat16).itemsize
    assert lm.report.weight_formats["mxfp4"] == len(matrices)
    assert 8 * (lm.report.weight_bytes - others) / experts == pytest.approx(4.5, abs=0.1)


def slow(case):
    return pytest.param(case, marks=pytest.mark.exhaustive)


def assert_compiles_to(path, reference):
    """The CPU rounds activations to 16 bits for a product with integers."""
    lm = compiled(path, "cpu", max_length=32, dtype=torch.float32)
    assert_close(lm.logits(IDS)[0, -4:], reference, 3e-4)
    return lm


@pytest.mark.parametrize(
    "name", ["awq-experts", "gptq-act-order", slow("gptq-conv1d"), slow("gptq-dynamic")]
)
def test_logits_are_those_of_the_dequantized_model(name):
    assert_compiles_to(FILES / name, torch.tensor(expected(name)["logits"]))


@pytest.mark.exhaustive
def test_rope_scaling_that_is_stored_as_a_tensor():
    pytest.importorskip("gguf")
    assert_compiles_to(FILES / "llama3.gguf", torch.tensor(expected("llama3")["logits"]))


WIDE = {"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 256, "initializer_range": 0.03}


def k_quants(folder):
    """The types of a Q4_K_M file, in blocks that are drawn from the kept file's."""
    pytest.importorskip("gguf")
    (_, kept), random = gguf_contents("k-quants"), np.random.default_rng(0)

    def drawn(like, rows, columns):
        data, kind = kept[f"blk.0.{like}.weight"]
        blocks = data.reshape(2 * len(data), -1)
        return random.choice(blocks, (rows, columns // 256)).reshape(rows, -1), kind

    rows = {"attn_q": 1024, "attn_k": 512, "attn_output": 1024, "ffn_gate": 2048, "ffn_up": 2048}
    tensors = {f"blk.0.{k}.weight": drawn("attn_q", x, 1024) for k, x in rows.items()}
    tensors["blk.0.attn_v.weight"] = drawn("attn_k", 512, 1024)
    tensors["blk.0.ffn_down.weight"] = drawn("attn_k", 1024, 2048)
    tensors["token_embd.weight"] = drawn("attn_k", 2048, 1024)
    tensors |= {k: (np.resize(x, 1024), kind) for k, (x, kind) in kept.items() if x.ndim == 1}
    sizes = {"embedding_length": 1024, "feed_forward_length": 2048, "vocab_size": 2048}
    sizes |= {"attention.head_count": 64, "attention.head_count_kv": 32}
    metadata = {f"llama.{k}": x for k, x in sizes.items()}
    reference = load(write_gguf(folder / "values", "k-quants", metadata, dequantized(tensors)))
    return write_gguf(folder / "model.gguf", "k-quants", metadata, tensors), reference


def fp8_experts(folder):
    model = tiny("qwen3_moe", **WIDE, **EXPERTS | {"moe_intermediate_size": 512})
    return folder / "model.safetensors", write_fp8(folder, model)


def assert_size_of(file, lm):
    """Beside the weights, a saved program has its kernels, however large the model."""
    lm.save(saved := file.with_suffix(".fuse"))
    assert lm.report.weight_bytes == pytest.approx(file.stat().st_size, rel=0.05)
    assert 0 < saved.stat().st_size - lm.report.weight_bytes < 2**20


@pytest.mark.parametrize("write", [k_quants, fp8_experts])
def test_a_saved_program_has_about_the_size_of_its_checkpoint(write, tmp_path):
    file, reference = write(tmp_path)
    assert_size_of(file, assert_compiles_to(tmp_path, logits(reference)))


@pytest.mark.exhaustive
def test_the_size_of_a_program_with_zero_points(tmp_path):
    pytest.importorskip("compressed_tensors")
    weights = {"num_bits": 4, "group_size": 128, "symmetric": False}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    write_compressed(tmp_path, tiny(**WIDE).bfloat16(), groups, ignore=())
    assert_size_of(tmp_path / "model.safetensors", compiled(tmp_path, "cpu", max_length=32))


@pytest.mark.parametrize("method", ["awq", "gptq", "fp8"])
def test_a_scheme_that_the_tensors_do_not_have(method, tmp_path):
    tiny().save_pretrained(tmp_path)
    config = {"quant_method": method, "bits": 4}
    edit_config(tmp_path, lambda x: x.update(quantization_config=config))
    refused(tmp_path, f"says '{method}', but")


def test_a_damaged_file(tmp_path):
    tiny().save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(FuselineError, match="cannot load"):
        compiled(tmp_path, "cpu", max_length=64)


def test_a_missing_weight_is_not_made_up(tmp_path):
    tiny().save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda x: x.pop("lm_head.weight"))
    refused(tmp_path, "lacks 'lm_head.weight'")
