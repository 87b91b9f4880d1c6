"""A folder or repo of safetensors with a `quantization_config`."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils.hub import cached_file

from fuseline.errors import FuselineError
from fuseline.llm.checkpoints import fp8, gptq
from fuseline.llm.checkpoints.extras import needing
from fuseline.llm.checkpoints.layer import FLOATS, Layer, Scheme
from fuseline.llm.checkpoints.loader import Loader, Read, listing, some_of

# These serve to quantise activations and the KV cache, which we do not do.
_UNUSED = {
    *(
        f"{tensor}_{number}"
        for tensor in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
        for number in ("scale", "zero_point", "global_scale")
    ),
    "input_scale_ub",
}


def _compressed_scheme(config: dict[str, Any]) -> Scheme:
    with needing("compressed-tensors"):
        from fuseline.llm.checkpoints.compressed import scheme
    return scheme(config)


_SCHEMES = {
    "awq": gptq.awq_scheme,
    "compressed-tensors": _compressed_scheme,
    "fbgemm_fp8": fp8.scheme,
    "fp8": fp8.scheme,
    "gptq": gptq.gptq_scheme,
}


def _files(name: str) -> list[Any]:
    find = partial(cached_file, name, _raise_exceptions_for_missing_entries=False)
    if whole := find("model.safetensors"):
        return [whole]
    if index := find("model.safetensors.index.json"):
        shards = set(json.loads(Path(index).read_bytes())["weight_map"].values())
        return [cached_file(name, x) for x in sorted(shards)]
    if len(others := [x for x in listing(name) if x.endswith(".safetensors")]) == 1:
        return [cached_file(name, *others)]  # AutoGPTQ names it for its bits.
    raise FuselineError("it has neither model.safetensors nor model.safetensors.index.json.")


def _tensors(file: Path) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except SafetensorError as error:
        raise FuselineError(f"{file.name} is cut short or damaged ({error}).") from error


def _are_codes(part: str, x: Tensor) -> bool:
    return part in ("qweight", "weight_packed") or (part == "weight" and x.dtype not in FLOATS)


def _split(
    tensors: dict[str, Tensor], scheme: Scheme, loader: Loader
) -> tuple[dict[str, Tensor], dict[str, Read]]:
    """The plain tensors, and the quantised matrices."""
    plain, matrices = dict(tensors), dict[str, Read]()
    for key, tensor in tensors.items():
        name, _, part = key.rpartition(".")
        if part in _UNUSED and loader.name_of(key) not in loader.expected:
            del plain[key]
        elif part in scheme.parts and _are_codes(part, tensor):
            own = {x: plain.pop(f"{name}.{x}") for x in scheme.parts if f"{name}.{x}" in plain}
            weight, bias = f"{name}.weight", f"{name}.bias"
            in_model = loader.name_of(weight).rpartition(".")[0]
            layer = Layer(name, own, in_model, loader.module_of(weight))
            matrices[weight] = partial(scheme.read, layer)
            # AutoGPTQ gives zeros to a layer that has no bias.
            if bias in plain and loader.module_of(bias) is None and not plain[bias].any():
                del plain[bias]
    floats = {name for name, x in loader.expected.items() if x.is_floating_point()}
    if raw := [
        k for k, x in plain.items() if x.dtype not in FLOATS and loader.name_of(k) in floats
    ]:
        raise FuselineError(f"{some_of(raw)}: quantised in a layout that is not supported.")
    return plain, matrices


def _generation_config(name: str) -> Any:
    load: Any = transformers.GenerationConfig.from_pretrained
    try:
        return load(name)
    except OSError:
        return load(name, config_file_name="config.json", _from_model_config=True)


def load_folder(
    name: str, kind: Any, config: Any, quantization: dict[str, Any], dtype: torch.dtype | None
) -> Any:
    method = quantization.get("quant_method")
    if (scheme_for := _SCHEMES.get(str(method).lower())) is None:
        known = ", ".join([*_SCHEMES, "mxfp4"])
        raise FuselineError(f"its quant_method {method!r} is not supported, only {known}.")
    scheme = scheme_for(quantization)
    tensors = {key: x for file in _files(name) for key, x in _tensors(Path(file)).items()}
    stored = (x.dtype for key, x in tensors.items() if key.endswith("weight") and x.dtype in FLOATS)
    loader = Loader(kind, config, dtype or config.dtype or next(stored, torch.float32))
    plain, matrices = _split(tensors, scheme, loader)
    if not matrices and method != "compressed-tensors":  # which may quantise the KV cache alone
        raise FuselineError(f"its config says {method!r}, but none of its tensors is stored so.")
    model = loader.load(plain, matrices)
    model.name_or_path = model.config.name_or_path = name
    model.generation_config = _generation_config(name)
    return model
