"""Tiny checkpoints as their makers' libraries write them, and what those say that they hold."""

import hashlib
import json
from functools import cache
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fuseline import FuselineError
from tests.llm.families import decoder

FILES = Path(__file__).parents[1] / "files" / "checkpoints"
TEXTS = [f"t{x}" for x in range(30)] + ["<|im_end|>", "<|im_start|>"]
IDS = (torch.arange(24) * 7 % 29 + 3)[None]
TINY = {"vocab_size": len(TEXTS), "num_hidden_layers": 1, "intermediate_size": 64}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def tiny(family="llama", **options):
    return decoder(family, **TINY | options)


def load(name, dtype=torch.float32):
    from fuseline.llm.pretrained import load_pretrained

    return load_pretrained(name, dtype)


def refused(name, message):
    with pytest.raises(FuselineError, match=message):
        load(name)


def expected(name):
    return json.loads((FILES / "expected.json").read_text())[name]


@torch.no_grad()
def logits(model):
    return model(IDS).logits[0, -4:].clone()


def digest(model, name):
    """Of its values in float16, where −0 is 0."""
    values = attrgetter(name)(model).detach().half() + 0
    return hashlib.sha256(values.contiguous().numpy().tobytes()).hexdigest()[:12]


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    tensors = {k: x.clone() for k, x in load_file(folder / "model.safetensors").items()}
    change(tensors)
    tensors = {k: x.contiguous() for k, x in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_folder(folder, model, quantization, quantize):
    """Returns the model of the dequantised weights, in float32.

    `quantize(name, weight)` gives a layer's tensors and the values that they stand for, or None.
    """
    model.save_pretrained(folder)
    stored, dequantized = {}, {}
    for key, x in load_file(folder / "model.safetensors").items():
        name = key.removesuffix(".weight")
        found = quantize(name, x.clone()) if x.ndim == 2 else None
        parts, dequantized[key] = found or ({}, x.clone())
        stored |= {f"{name}.{part}": y for part, y in parts.items()} or {key: x.clone()}
    options = {"config": model.config, "state_dict": dequantized, "dtype": torch.float32}
    reference = type(model).from_pretrained(None, **options)
    edit_tensors(folder, lambda tensors: (tensors.clear(), tensors.update(stored)))
    edit_config(folder, lambda config: config.update(quantization_config=quantization))
    return reference


def write_fp8(folder, model, block=(128, 128)):
    """By transformers' own quantiser, which takes a whole matrix as a block if there is none."""
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=config)

    def quantize(name, weight):
        if not name.endswith("_proj"):
            return None
        found = Fp8Quantize(quantizer).convert({"x.weight": [weight]})
        parts = {key.removeprefix("x."): x for key, x in found.items()}
        return parts, Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)

    return write_folder(folder, model, config.to_dict(), quantize)


def write_compressed(folder, model, groups, ignore=("lm_head",), **options):
    """By compressed-tensors, from the model's layers. Returns the model as it decompresses them."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    config = QuantizationConfig(config_groups=groups, ignore=list(ignore), **options)
    apply_quantization_config(model, config, show_progress=False)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    for module in model.modules():
        module.quantization_enabled = False  # of activations
    return model


def calibrate(module):
    """Scales and zero points that differ everywhere, so that a misplaced one shows."""
    args = module.quantization_scheme.weights
    largest = 448 if args.type == "float" else 2 ** (args.num_bits - 1)
    module.weight_scale.data.uniform_(0.4 / largest, 0.8 / largest)
    if not args.symmetric:
        module.weight_zero_point.data.random_(-largest // 2, largest // 2)
    if hasattr(module, "input_scale"):
        module.input_scale.data.fill_(0.1)


@cache
def gguf_contents(name):
    """A kept file's metadata, as `(value, types)`, and its tensors, as `(data, type)`."""
    import gguf

    reader = gguf.GGUFReader(FILES / f"{name}.gguf")
    fields = {k: (x.contents(), x.types) for k, x in reader.fields.items() if k[:5] != "GGUF."}
    return fields, {x.name: (np.array(x.data), x.tensor_type) for x in reader.tensors}


def dequantized(tensors):
    import gguf

    return {k: (gguf.dequantize(*x), gguf.GGMLQuantizationType.F32) for k, x in tensors.items()}


def write_gguf(path, like, metadata=None, tensors=None, **options):
    """A kept file with some changes, where None removes."""
    import gguf

    fields, kept = gguf_contents(like)
    given = {
        k: x if x is None else (x, [gguf.GGUFValueType.get_type(x)])
        for k, x in (metadata or {}).items()
    }
    fields = {k: x for k, x in (fields | given).items() if x is not None}
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture")[0], **options)
    for key, (value, types) in fields.items():
        writer.add_key_value(key, value, *types)
    for name, found in (kept | (tensors or {})).items():
        if found is not None:
            writer.add_tensor(name, found[0], raw_dtype=found[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
