"""GPTQ and AWQ: unsigned codes and zero points, packed into int32 words. Both store `[K, N]`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuseline.compiler.frontend.quantized_weights import QuantizedWeight
from fuseline.errors import FuselineError
from fuseline.llm.checkpoints.act_order import sort_columns
from fuseline.llm.checkpoints.layer import FLOATS, INTEGERS, Layer, Scheme, group_size
from fuseline.llm.checkpoints.matrices import Matrix

_WORDS = [torch.int32]
_PARTS = "qweight", "qzeros", "scales"


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Along the last axis, from each word's lowest bits to its highest."""
    data = words.flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([data >> x & 2**bits - 1 for x in range(0, 8, bits)], -1).flatten(1)


def _unpack_awq(words: Tensor) -> Tensor:
    """A word has the even ones of its eight columns, and then the odd ones."""
    return _unpack(words, 4).view(len(words), -1, 2, 4).mT.flatten(1).T.contiguous()


def _read_awq(config: dict[str, Any], layer: Layer) -> Matrix:
    words = layer.get("qweight", _WORDS, None, None)
    columns, width = words.shape
    group = group_size(config.get("group_size", 128), columns)
    groups = -(-columns // group)
    scales = layer.get("scales", FLOATS, groups, width * 8).T.contiguous()
    zeros = _unpack_awq(layer.get("qzeros", _WORDS, groups, width))
    return Matrix(QuantizedWeight(_unpack_awq(words), 4, group, scales, zeros))


def _read_gptq(config: dict[str, Any], is_v1: bool, layer: Layer) -> Matrix:
    words = layer.get("qweight", _WORDS, None, None)
    bits, size = config["bits"], config.get("group_size", -1)
    if config.get("dynamic"):  # Some layers have their own bits and groups.
        g_idx = layer.get("g_idx", INTEGERS, None)
        bits, size = 32 * len(words) // len(g_idx), int((g_idx == 0).sum())
    if bits not in (2, 4, 8):
        raise FuselineError(f"GPTQ in {bits} bits is not supported, only in 2, 4 and 8.")
    rows, columns = words.shape[1], len(words) * 32 // bits
    group = group_size(size, columns)
    groups = -(-columns // group)
    scales = layer.get("scales", FLOATS, groups, rows).T.contiguous()
    zeros = layer.get("qzeros", _WORDS, groups, rows * bits // 32)
    if is_v1:  # It took one from each zero point in a word at once, so a 0 borrowed from the next.
        zeros = zeros + sum(1 << x for x in range(0, 32, bits))
    codes = _unpack(words.T, bits)
    weight = QuantizedWeight(codes, bits, group, scales, _unpack(zeros, bits).T.contiguous())
    if "g_idx" in layer.tensors or config.get("desc_act"):
        return sort_columns(weight, layer.get("g_idx", INTEGERS, columns))
    return Matrix(weight)


def _layout(config: dict[str, Any], known: tuple[str, ...], *keys: str) -> str:
    """Each of the tools that write these has its own key for it."""
    method = config["quant_method"].upper()
    for key in ("rotation", "adapter", "is_marlin_format"):
        if config.get(key):
            raise FuselineError(f"{method} with '{key}' is not supported.")
    given = [str(config[x]).lower() for x in keys if config.get(x)]
    if others := [x for x in given if x not in known]:
        listed = " and ".join(f"'{x}'" for x in known)
        raise FuselineError(f"{method}'s format '{others[0]}' is not supported, only {listed}.")
    return given[0] if given else known[0]


def awq_scheme(config: dict[str, Any]) -> Scheme:
    _layout(config, ("gemm",), "version", "checkpoint_format", "format")
    if config.get("backend") == "llm-awq":
        raise FuselineError("AWQ's backend 'llm-awq' is not supported, only AutoAWQ's 'gemm'.")
    if config.get("bits", 4) != 4:
        raise FuselineError(f"AWQ in {config['bits']} bits is not supported, only in 4.")
    return Scheme(_PARTS, partial(_read_awq, config))


def gptq_scheme(config: dict[str, Any]) -> Scheme:
    layout = _layout(config, ("gptq", "gptq_v2"), "checkpoint_format", "format")
    if "bits" not in config:
        raise FuselineError("its quantization_config for GPTQ lacks 'bits'.")
    return Scheme((*_PARTS, "g_idx"), partial(_read_gptq, config, layout == "gptq"))
