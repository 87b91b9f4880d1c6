"""Writes the checkpoints that only heavy tools can, and `expected.json`, by their own arithmetic.

From the repository's root, with `python -m tests.files.checkpoints.make` and one of:

    gguf LLAMA_CPP LLAMA_QUANTIZE   llama.cpp's source folder, and its built program
    packed                          with autoawq 0.2.9, auto-gptq 0.7.1 and gptqmodel 7.7.0
    actorder                        with compressed-tensors 0.11.0, as later ones cannot write it
"""

import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

from tests.llm.models import LLAMA3_ROPE
from tests.llm.published import EXPERTS, FILES, TEXTS, digest, logits, tiny, write_folder

SMALL = {"hidden_size": 16, "intermediate_size": 24, "head_dim": 8, "max_position_embeddings": 64}
SMALL |= {"rms_norm_eps": 1e-3, "initializer_range": 0.4}
THETA = {"rope_theta": 300.0}
LINEAR = THETA | {"rope_type": "linear", "factor": 4.0}
YARN = THETA | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LONGROPE = THETA | {"rope_type": "longrope", "partial_rotary_factor": 0.5}
LONGROPE |= {"short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0]}
TIED = {"tie_word_embeddings": True}
GEMMA = TIED | {"sliding_window": 5, "query_pre_attn_scalar": 8, "final_logit_softcapping": 4.0}
FEW = EXPERTS | {"moe_intermediate_size": 8}
ARCHITECTURES = {
    "llama": ("llama", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", TIED | {"rope_parameters": LLAMA3_ROPE | THETA}),
    "mixtral": ("mixtral", {"num_local_experts": 3, "intermediate_size": 8}),
    "qwen2": ("qwen2", {"head_dim": 4, "rope_parameters": YARN | {"beta_slow": 0.1}}),
    "qwen2moe": ("qwen2_moe", FEW | {"head_dim": 4, "shared_expert_intermediate_size": 12}),
    "qwen3": ("qwen3", TIED),
    "qwen3moe": ("qwen3_moe", FEW | {"norm_topk_prob": True}),
    "gemma": ("gemma", TIED),
    "gemma2": ("gemma2", GEMMA | {"num_hidden_layers": 2, "attn_logit_softcapping": 1.5}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"num_hidden_layers": 6, "intermediate_size": 8, "num_attention_heads": 2}
        | {
            "rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 50.0}}
        },
    ),
    "phi3": (
        "phi3",
        {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 9}
        | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16},
    ),
}
K_QUANTS = {
    "attn_q": "q4_k",
    "attn_k": "q6_k",
    "attn_v": "q5_k",
    "ffn_gate": "q2_k",
    "ffn_up": "q3_k",
}


def expect(name, model, digests):
    path = FILES / "expected.json"
    known = json.loads(path.read_text()) if path.exists() else {}
    known[name] = {"logits": [[float(f"{x:.6g}") for x in row] for row in logits(model).tolist()]}
    if digests:
        known[name]["digests"] = {x: digest(model, x) for x, _ in model.named_parameters()}
    lines = (f"{json.dumps(k)}: {json.dumps(x)}" for k, x in sorted(known.items()))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def convert(model, path):
    """As convert_hf_to_gguf.py does, but for a tokenizer."""
    import gguf
    from conversion import get_model_class

    def set_vocab():
        converter.gguf_writer.add_tokenizer_model("none")
        converter.gguf_writer.add_token_list(TEXTS)
        converter.gguf_writer.add_eos_token_id(2)

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer = {"model": {"vocab": TEXTS}, "added_tokens": []}
        Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer))
        kind, bf16 = get_model_class(type(model).__name__), gguf.LlamaFileType.MOSTLY_BF16
        converter = kind(Path(folder), bf16, path, model_name="tiny")
        converter.set_vocab = set_vocab
        converter.write()


def make_gguf(source, quantize):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    for name, (family, options) in ARCHITECTURES.items():
        model = tiny(family, **SMALL | options)
        model.set_attn_implementation("eager")  # No other applies a soft cap.
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16().float()
        convert(model, FILES / f"{name}.gguf")
        expect(name, model, digests=False)

    sizes = {"hidden_size": 512, "intermediate_size": 32, "initializer_range": 0.05}
    model = tiny(**TIED, **sizes, num_attention_heads=2, num_key_value_heads=1)
    with tempfile.TemporaryDirectory() as folder:
        convert(model, whole := Path(folder, "whole.gguf"))
        types = [y for name, x in K_QUANTS.items() for y in ("--tensor-type", f"{name}={x}")]
        subprocess.run([quantize, *types, whole, FILES / "k-quants.gguf", "Q4_K_M"], check=True)


def grid(weight, bits, g_idx, symmetric):
    """A scale and a zero point for each row and group, from its range."""
    groups = [weight[:, g_idx == x].float() for x in range(int(g_idx.max()) + 1)]
    low, high = (torch.stack([f(x, 1) for x in groups], 1) for f in (torch.amin, torch.amax))
    low, high = low.clamp(max=0), high.clamp(min=0)
    if symmetric:
        low, high = -(largest := torch.maximum(-low, high)), largest
    scales = ((high - low) / (2**bits - 1) * 1.01).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    codes = ((weight / scales[:, g_idx]).round() + zeros[:, g_idx]).clamp(0, 2**bits - 1)
    linear = nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = (codes - zeros[:, g_idx]) * scales[:, g_idx]
    return linear, scales, zeros


def groups_of(name, columns, size, act_order):
    """Layers with one input have one order."""
    g_idx = torch.arange(columns) // (columns if size == -1 else size)
    shared = name.replace("k_proj", "q_proj").replace("v_proj", "q_proj").replace("up_", "gate_")
    generator = torch.Generator().manual_seed(sum(shared.encode()))
    return (g_idx[torch.randperm(columns, generator=generator)] if act_order else g_idx).int()


def awq(config, name, weight):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    size = config["group_size"]
    linear, scales, zeros = grid(weight, 4, groups_of(name, weight.shape[1], size, False), False)
    layer = WQLinear_GEMM.from_linear(linear, 4, size, False, scales.T, zeros.T)
    values = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size)
    return layer.state_dict(), values.T


def auto_gptq(config, name, weight):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    is_conv1d = ".c_" in name
    weight = weight.T if is_conv1d else weight
    bits, size, (rows, columns) = config["bits"], config["group_size"], weight.shape
    g_idx = groups_of(name, columns, size, config["desc_act"])
    linear, scales, zeros = grid(weight, bits, g_idx, config["sym"])
    layer = QuantLinear(bits, size, columns, rows, bias=not is_conv1d)  # as its early versions did
    layer.pack(linear, scales.float(), zeros, g_idx)
    values = layer(torch.eye(columns))
    return layer.half().state_dict(), values if is_conv1d else values.T


def gptqmodel(config, name, weight):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config = config | (config.get("dynamic", {}).get("+:.*mlp.*", {}) if "mlp" in name else {})
    bits, size, (rows, columns) = config["bits"], config["group_size"], weight.shape
    weight[::5] = weight[::5].abs()  # for zero points of 0, which v1 cannot store plainly
    g_idx = groups_of(name, columns, size, config["desc_act"])
    linear, scales, zeros = grid(weight, bits, g_idx, False)
    layer = TorchLinear(bits, size, False, config["desc_act"], columns, rows)
    layer.pack_original(linear, scales.float(), zeros, g_idx)
    values = layer.float().dequantize_weight().T
    if config["checkpoint_format"] == "gptq":
        convert_gptq_v2_to_v1_format_module(
            layer, SimpleNamespace(bits=bits, pack_dtype=torch.int32)
        )
    return layer.half().state_dict(), values


def keep(name, model, config, quantize, head=False):
    def chosen(layer, weight):
        is_chosen = "_proj" in layer or ".c_" in layer or (head and layer == "lm_head")
        return quantize(config, layer, weight) if is_chosen else None

    expect(name, write_folder(FILES / name, model.half(), config, chosen), digests=True)
    (FILES / name / "generation_config.json").unlink()


def make_packed():
    for name in ("awq", "awq.modules.linear", "auto_gptq"):  # whose own code needs an older stack
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    gemm = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 32,
        "version": "gemm",
        "zero_point": True,
    }
    keep("awq", tiny("qwen2", **TIED), gemm, awq)
    keep("awq-experts", tiny("qwen3_moe", **EXPERTS, **TIED), gemm, awq)
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": False}
    ordered = gptq | {"desc_act": True}
    keep("gptq", tiny(**TIED), gptq | {"sym": True}, auto_gptq)
    keep("gptq-act-order", tiny(), ordered | {"group_size": 48, "lm_head": True}, auto_gptq, True)
    keep("gptq-8-bits", tiny(**TIED), gptq | {"bits": 8, "group_size": -1, "sym": True}, auto_gptq)
    sizes = {"hidden_size": 32, "max_position_embeddings": 32, "n_inner": 32}
    keep("gptq-conv1d", tiny("gpt2", **TIED, **sizes), ordered | {"group_size": 16}, auto_gptq)
    keep("gptq-v2", tiny(**TIED), gptq | {"checkpoint_format": "gptq_v2", "bits": 2}, gptqmodel)
    dynamic = {"checkpoint_format": "gptq", "dynamic": {"+:.*mlp.*": {"bits": 8, "group_size": 16}}}
    keep("gptq-dynamic", tiny(**TIED), gptq | dynamic, gptqmodel)


def compressed(config, name, weight):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    args = QuantizationArgs(**config["config_groups"]["group_0"]["weights"])
    g_idx = groups_of(name, weight.shape[1], args.group_size, True)
    _, scales, _ = grid(weight, 4, g_idx, True)
    compressor, given = (
        PackedQuantizationCompressor(),
        {"weight_scale": scales, "weight_g_idx": g_idx},
    )
    parts = compressor.compress_weight(weight, scales, args, g_idx=g_idx) | given
    return parts, compressor.decompress_weight(parts | {"weight_scale": scales.float()}, args)


def make_actorder():
    from compressed_tensors.quantization import QuantizationConfig

    weights = {"num_bits": 4, "group_size": 32, "actorder": "group"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    status = {"format": "pack-quantized", "quantization_status": "compressed"}
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head"], **status)
    keep("compressed-act-order", tiny(**TIED), config.model_dump(mode="json"), compressed)


if __name__ == "__main__":
    makers = {"gguf": make_gguf, "packed": make_packed, "actorder": make_actorder}
    makers[sys.argv[1]](*sys.argv[2:])
