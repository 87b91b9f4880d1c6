"""Models that are loaded from a folder, in the form in which they are published."""

import json

import pytest
import torch

from fuseline import FuselineError
from tests.llm.families import assert_close, compiled, decoder, text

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


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_a_scheme_that_cannot_be_read_is_named(method, tmp_path):
    decoder("llama", **SIZES).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, "bits": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(FuselineError, match=f"(?i){method}"):
        compiled(tmp_path, "cpu", max_length=64)


def test_a_damaged_file(tmp_path):
    decoder("llama", **SIZES).save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(FuselineError, match="cannot load"):
        compiled(tmp_path, "cpu", max_length=64)
