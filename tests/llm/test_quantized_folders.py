"""FP8, compressed-tensors, AWQ and GPTQ folders, against their own libraries' values."""

import json
import shutil
import sys
from operator import attrgetter

import pytest
import torch
from safetensors.torch import load_file, save_file

import fuseline
from tests.llm.families import assert_close, config_of, random_model
from tests.llm.published import (
    EXPERTS,
    FILES,
    digest,
    edit_config,
    edit_tensors,
    expected,
    load,
    logits,
    refused,
    tiny,
    write_compressed,
    write_folder,
    write_fp8,
)
from tests.tools.test_commands import fuseline as command

KEPT = sorted(x.parent.name for x in FILES.glob("*/config.json"))
UP = "model.layers.0.mlp.up_proj"
E4M3 = torch.float8_e4m3fn


def assert_same(model, reference):
    for name, values in reference.named_parameters(remove_duplicate=False):
        if name.endswith(("weight", "bias", "_proj")):
            assert attrgetter(name)(model).equal(values), name
    if not model.config.is_encoder_decoder:
        assert_close(logits(model), logits(reference), 1e-6)


def copy_of(name, folder):
    if name.startswith("compressed"):
        pytest.importorskip("compressed_tensors")
    return shutil.copytree(FILES / name, folder / name)


def assert_as_kept(model, name):
    known = expected(name)
    assert {x: digest(model, x) for x in known["digests"]} == known["digests"]
    assert_close(logits(model), torch.tensor(known["logits"]), 2e-5)


@pytest.mark.parametrize("name", KEPT)
def test_folders_that_the_makers_packed(name, tmp_path):
    assert_as_kept(load(copy_of(name, tmp_path)), name)


def test_layers_with_one_order_share_it():
    layer = load(FILES / "gptq-act-order").model.layers[0].self_attn
    assert layer.q_proj.order is layer.k_proj.order is layer.v_proj.order
    assert not layer.q_proj.order.equal(layer.o_proj.order)


def test_shards_that_part_a_layer(tmp_path):
    folder = copy_of("awq-experts", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    places = {key: f"model-{i % 2}.safetensors" for i, key in enumerate(sorted(tensors))}
    for shard in set(places.values()):
        save_file({k: x for k, x in tensors.items() if places[k] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_as_kept(load(folder), "awq-experts")
    (folder / "model-1.safetensors").unlink()
    refused(folder, "model-1.safetensors")


def test_a_folder_as_auto_gptq_saves_it(tmp_path):
    folder = copy_of("gptq", tmp_path)
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 5]}))
    model = load(folder, None)
    assert (model.dtype, model.name_or_path) == (torch.float16, str(folder))
    assert model.generation_config.eos_token_id == [2, 5]


@pytest.mark.parametrize("block", [(16, 32), (32, 16), None])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_fp8(family, block, tmp_path):
    """Past ten, experts are out of order as text."""
    model = tiny(family, **EXPERTS | {"num_experts": 11}, tie_word_embeddings=True)
    reference = write_fp8(tmp_path, model, block)
    assert_same(load(tmp_path), reference)


def by_rows(name, weight):
    """As fbgemm_fp8 stores them, whose own kernel needs a GPU."""
    if not name.endswith(("_proj", ".w1", ".w2", ".w3", ".q", ".wo")):
        return None
    scales = weight.abs().amax(1, keepdim=True) / 448
    codes = (weight / scales).to(E4M3)
    parts = {"weight": codes, "weight_scale": scales, "input_scale": torch.ones(())}
    return parts, codes.float() * scales


def seeing_model():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
    config = config_of("llava", text_config=tiny().config.to_dict(), vision_config=vision)
    return random_model("AutoModelForImageTextToText", config)


def t5():
    config = config_of("t5", vocab_size=32, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    return random_model("AutoModelForSeq2SeqLM", config)


@pytest.mark.parametrize("make", [lambda: tiny("mixtral"), seeing_model, t5])
def test_fp8_by_rows_in_other_layouts_of_a_model(make, tmp_path):
    reference = write_folder(tmp_path, make(), {"quant_method": "fbgemm_fp8"}, by_rows)
    assert_same(load(tmp_path), reference)


@pytest.mark.parametrize("stored", [torch.float8_e8m0fnu, torch.uint8])
def test_fp8_with_exponents_as_scales_and_short_blocks(stored, tmp_path):
    def quantize(name, weight):
        if name != UP:
            return None
        scales = torch.tensor([[2.0, 0.5], [0.25, 1.0]])
        values = weight.to(E4M3).float() * scales.kron(torch.ones(48, 48))[:64, :64]
        exponents = scales.to(torch.float8_e8m0fnu).view(stored)
        return {"weight": weight.to(E4M3), "weight_scale_inv": exponents}, values

    config = {"quant_method": "fp8", "weight_block_size": [48, 48]}
    reference = write_folder(tmp_path, tiny(), config, quantize)
    assert_same(load(tmp_path), reference)


def group(targets="Linear", activations=None, **weights):
    return {"targets": [targets], "weights": weights, "input_activations": activations}


INT8, FP8 = {"num_bits": 8}, {"num_bits": 8, "type": "float"}
SKEWED = {"symmetric": False}
COMPRESSED = {
    "pack-group": [group(num_bits=4, group_size=32, actorder="weight")],
    "pack-group-zeros": [group(num_bits=4, group_size=16, **SKEWED)],
    "pack-channel-zeros": [group(**INT8, strategy="channel", **SKEWED)],
    "pack-tensor-zeros": [group(num_bits=4, strategy="tensor", **SKEWED)],
    "pack-3-bits": [group(num_bits=3, group_size=32, **SKEWED)],
    "int-channel": [group(activations=INT8, **INT8, strategy="channel")],
    "int-group-zeros": [group(activations=INT8, **INT8, group_size=32, **SKEWED)],
    "float-tensor": [group(activations=FP8, **FP8)],
    "float-channel": [group(activations=FP8, **FP8, strategy="channel")],
    "float-block": [group(activations=FP8, **FP8, strategy="block", block_structure=[24, 32])],
    "mixed": [
        group(num_bits=4, group_size=32),
        group("re:.*mlp", FP8, **FP8, strategy="channel"),
        group(UP, num_bits=6, group_size=16),
        group("Embedding", num_bits=8, group_size=16),
    ],
}


def compressed(folder, groups, model=None, **options):
    pytest.importorskip("compressed_tensors")
    groups = {f"group_{i}": x for i, x in enumerate(groups)}
    return write_compressed(folder, model or tiny(), groups, **options)


@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_tensors(name, tmp_path):
    reference = compressed(tmp_path, COMPRESSED[name], ignore=["lm_head", "re:.*o_proj"])
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert config["format"].startswith(name.split("-")[0])
    assert_same(load(tmp_path), reference)


def test_compressed_experts(tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import PackedQuantizationCompressor as Packed
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(**group(num_bits=4, group_size=16))

    def quantize(name, weight):
        if ".experts." not in name:
            return None
        scales = weight.unflatten(1, (-1, 16)).abs().amax(2) / 7
        parts = Packed.compress({"weight": weight, "weight_scale": scales}, scheme)
        return parts, Packed.decompress(parts, scheme)["weight"]

    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config["config_groups"] = {"group_0": scheme.model_dump(mode="json")}
    reference = write_folder(tmp_path, tiny("qwen3_moe", **EXPERTS), config, quantize)
    assert_same(load(tmp_path), reference)


def test_the_scales_of_a_kv_cache_are_left_out(tmp_path):
    reference = compressed(tmp_path, COMPRESSED["float-tensor"], kv_cache_scheme=FP8)
    assert "model.layers.0.self_attn.k_scale" in load_file(tmp_path / "model.safetensors")
    assert_same(load(tmp_path), reference)


def test_the_older_name_of_the_config(tmp_path):
    folder = copy_of("compressed-act-order", tmp_path)
    edit_config(folder, lambda x: x.update(compression_config=x.pop("quantization_config")))
    assert_as_kept(load(folder), "compressed-act-order")


CT = "compressed-act-order"


def weights(**given):
    return {"config_groups": {"group_0": group(**given)}}


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported"),
        ("awq", {"version": "GEMV"}, "'gemv' is not supported"),
        ("awq", {"bits": 3}, "3 bits"),
        ("awq", {"group_size": 8}, "groups of 8"),
        ("awq", {"group_size": 16}, r"scales': expected .* \[4, 64\], got float16 \[2, 64\]"),
        ("awq", {"quant_method": "gptq"}, "scales': expected"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        ("gptq", {"bits": 3}, "3 bits"),
        ("gptq", {"rotation": "hadamard"}, "'rotation' is not supported"),
        (CT, {"transform_config": {"config_groups": {"R1": {}}}}, "transforms"),
        (CT, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        (CT, {"format": "nvfp4-pack-quantized"}, "'nvfp4-pack-quantized' is not supported"),
        (CT, weights(num_bits=4, type="float"), "float4 weights"),
        (CT, weights(num_bits=8, group_size=32), "weight_packed': expected"),
        (CT, weights(num_bits=4, group_size=32, **SKEWED), "lacks .*weight_zero_point"),
        (CT, weights(targets="re:.*attn", num_bits=4, group_size=32), "no config group"),
    ],
)
def test_a_scheme_that_is_not_supported(name, config, message, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_config(folder, lambda x: x["quantization_config"].update(config))
    refused(folder, message)


def without(prefix):
    return lambda tensors: [tensors.pop(x) for x in list(tensors) if x.startswith(prefix)]


def changed(key, how):
    return lambda tensors: tensors.update({key: how(tensors.get(key))})


def first_is(value):
    return lambda x: x.flatten().index_fill(0, torch.tensor(0), value).view(x.shape)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", without(f"{UP}.qzeros"), f"lacks '{UP}.qzeros'"),
        ("awq", without(f"{UP}.qweight"), f"lacks '{UP}.weight'"),
        ("awq", without("model.norm"), "lacks 'model.norm.weight'"),
        ("awq", without("model.embed_tokens"), "lacks .*embed_tokens"),
        ("awq", changed("model.norm.weight", lambda x: x[1:]), r"\[64\], got \[63\]"),
        ("awq", changed(f"{UP}.qweight", torch.Tensor.long), "expected int32"),
        ("awq", changed(f"{UP}.scales", first_is(torch.nan)), "up_proj.*not finite"),
        ("awq", changed("model.layers.0.mlp.act.scales", lambda _: torch.ones(64)), "no place"),
        ("awq-experts", without("model.layers.0.mlp.experts.1."), r"\[3, .*got \[2, "),
        ("awq-experts", without("model.layers.0.mlp.experts.1.up"), "experts' matrices differ"),
        ("gptq", changed(f"{UP}.bias", first_is(1)), f"no place for '{UP}.bias'"),
        ("gptq", changed(f"{UP}.g_idx", first_is(1)), "g_idx does not put 32"),
        ("gptq-act-order", without(f"{UP}.g_idx"), f"lacks '{UP}.g_idx'"),
        (CT, without(f"{UP}.weight_g_idx"), f"lacks '{UP}.weight_g_idx'"),
        (CT, without(f"{UP}.weight_scale"), f"lacks '{UP}.weight_scale'"),
    ],
)
def test_damaged_tensors(name, change, message, tmp_path):
    edit_tensors(folder := copy_of(name, tmp_path), change)
    refused(folder, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(f"{UP}.weight_scale_inv"), f"lacks '{UP}.weight_scale_inv'"),
        (changed(f"{UP}.weight_scale_inv", lambda x: x.T), r"\[4, 2\], got float32 \[2, 4\]"),
        (changed(f"{UP}.weight_scale_inv", first_is(torch.inf)), "not finite"),
        (changed(f"{UP}.weight", lambda x: first_is(255)(x.view(torch.uint8)).view(E4M3)), "NaN"),
        (changed(f"{UP}.weight", lambda x: x.view(torch.float8_e5m2)), "got float8_e5m2"),
        (changed(f"{UP}.weight", torch.Tensor.float), "no place for .*weight_scale_inv"),
    ],
)
def test_damaged_fp8(change, message, tmp_path):
    write_fp8(tmp_path, tiny(), (16, 32))
    edit_tensors(tmp_path, change)
    refused(tmp_path, message)


def test_codes_with_no_config(tmp_path):
    write_fp8(tmp_path, tiny(), (16, 32))
    edit_config(tmp_path, lambda x: x.update(quantization_config=None))
    refused(tmp_path, "no quantization_config")


def test_a_file_that_is_cut_short(tmp_path):
    file = copy_of("awq", tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    refused(file.parent, "model.safetensors is cut short")


def test_experts_that_cannot_be_one_stack(tmp_path):
    def all_but_one(name, weight):
        return None if ".experts.1." in name else by_rows(name, weight)

    def scattered(name, weight):
        parts = {x: tensors[f"{UP}.{x}"].clone() for x in ("qweight", "qzeros", "scales", "g_idx")}
        return (parts, weight) if ".experts." in name else None

    write_folder(tmp_path / "a", tiny("mixtral"), {"quant_method": "fp8"}, all_but_one)
    refused(tmp_path / "a", "only a part of .*experts")
    tensors = load_file(FILES / "gptq-act-order" / "model.safetensors")
    config = {"quant_method": "gptq", "bits": 4, "group_size": 48, "desc_act": True}
    write_folder(tmp_path / "b", tiny("mixtral"), config, scattered)
    refused(tmp_path / "b", "experts in act-order")


def test_experts_that_are_stored_as_one_tensor(tmp_path):
    name = "model.layers.0.mlp.experts.down_proj"
    write_fp8(tmp_path, tiny("qwen3_moe", **EXPERTS), (16, 32))
    edit_tensors(tmp_path, changed(name, lambda _: torch.ones(3, 64, 32).to(E4M3)))
    refused(tmp_path, f"'{name}': quantised in a layout that is not supported")


def test_without_the_library(monkeypatch):
    import transformers.models.llama.modeling_llama  # noqa: F401

    for name in ("compressed_tensors", "compressed_tensors.compressors"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "fuseline.llm.checkpoints.compressed", raising=False)
    refused(FILES / CT, r"fuseline\[compressed-tensors\]")


def test_a_forward_pass_from_the_command_line(tmp_path):
    command(f"compile {FILES / 'awq'} --dtype float16 --target cpu --out {tmp_path / 'a.fuse'}")
    assert fuseline.load(tmp_path / "a.fuse", "cpu").report.weight_formats.keys() == {"int4"}
