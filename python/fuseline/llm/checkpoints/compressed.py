"""compressed-tensors, as llm-compressor writes them."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from compressed_tensors.compressors import unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.utils.match import match_name
from torch import Tensor, nn

from fuseline.compiler.frontend.quantized_weights import QuantizedWeight
from fuseline.errors import FuselineError
from fuseline.llm.checkpoints.act_order import sort_columns
from fuseline.llm.checkpoints.layer import FLOATS, INTEGERS, Layer, Scheme, group_size
from fuseline.llm.checkpoints.matrices import Matrix

_FORMATS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
_BITS = {"int": (2, 3, 4, 5, 6, 8), "float": (8,)}
_ZEROS = "weight_zero_point"
_PARTS = "weight", "weight_packed", "weight_shape", "weight_scale", _ZEROS, "weight_g_idx"


def _arguments(name: str, group: Any, format: str | None) -> tuple[list[str], Any]:
    """The targets of a config group, and how their weights are quantised, if they are."""
    if isinstance(group, list):
        group = preset_name_to_scheme(name, group).model_dump()
    if not (weights := group.get("weights")):
        return group["targets"], None
    # The library no longer takes every `actorder` that it has written.
    args = QuantizationArgs.model_validate(weights | {"actorder": None})
    args = args.model_copy(update={"actorder": weights.get("actorder")})
    format = group.get("format") or format
    if format not in (*_FORMATS, "mixed-precision"):
        listed = ", ".join(_FORMATS)
        raise FuselineError(
            f"compressed-tensors' format '{format}' is not supported, only {listed}."
        )
    is_known = args.strategy in ("tensor", "channel", "group", "block")
    if not is_known or args.num_bits not in _BITS.get(args.type, ()):
        what = f"{args.type}{args.num_bits} weights with the strategy '{args.strategy}'"
        raise FuselineError(f"compressed-tensors' {what} are not supported.")
    return group["targets"], args


def _match(targets: dict[str, Any], layer: Layer) -> Any:
    """As in the library, a name goes before a pattern, and that before a class."""
    names = layer.name, layer.name_in_model
    in_order = sorted(targets, key=lambda x: (x.startswith("re:"), x))
    matches = [x for x in in_order if any(match_name(name, x) for name in names)]
    classes = [x.__name__ for x in type(layer.module).__mro__]
    if not isinstance(layer.module, nn.Embedding):
        classes.append("Linear")  # as an expert or a router was, when it was quantised
    matches += [x for x in in_order if x in classes]
    if not matches or targets[matches[0]] is None:
        raise FuselineError(f"no config group says how '{layer.name}' is quantised.")
    return targets[matches[0]]


def _unpack(layer: Layer, part: str, bits: int, shape: list[int], axis: int) -> Tensor:
    packed = [-(-x * bits // 32) if i == axis else x for i, x in enumerate(shape)]
    words = layer.get(part, [torch.int32], *packed)
    found: Tensor = unpack_from_int32(words, bits, torch.Size(shape), axis)
    return found.contiguous()


def _unsigned(x: Tensor, bits: int) -> Tensor:
    shifted: Tensor = x.view(torch.uint8) + 2 ** (bits - 1)
    if int(shifted.max()) >= 2**bits:
        raise FuselineError(f"its codes or zero points do not fit in {bits} bits.")
    return shifted


def _read(targets: dict[str, Any], layer: Layer) -> Matrix:
    args = _match(targets, layer)
    bits, stored = args.num_bits, torch.int8 if args.type == "int" else torch.float8_e4m3fn
    if args.type == "int" and "weight" not in layer.tensors:
        shape = layer.get("weight_shape", INTEGERS, 2).tolist()
        codes = _unpack(layer, "weight_packed", bits, shape, 1)
    else:
        codes = layer.get("weight", [stored], None, None)
    rows, columns = codes.shape
    blocks = {"tensor": (rows, columns), "channel": (1, columns), "group": (1, args.group_size)}
    block = blocks.get(args.strategy, args.block_structure)
    scales = layer.per_row("weight_scale", FLOATS, codes.shape, block)
    weight = QuantizedWeight(codes, bits, group_size(block[1], columns), scales)

    if _ZEROS in layer.tensors and layer.tensors[_ZEROS].dtype is torch.int32:
        zeros = _unpack(layer, _ZEROS, bits, list(scales.shape), 0)
    elif _ZEROS in layer.tensors or not args.symmetric:
        zeros = layer.per_row(_ZEROS, [stored], codes.shape, block)
    else:
        zeros = torch.zeros(scales.shape, dtype=stored)
    if args.type == "int":
        weight = replace(weight, codes=_unsigned(codes, bits), zeros=_unsigned(zeros, bits))
    elif zeros.float().any():
        raise FuselineError("FP8 with zero points is not supported.")

    is_scattered = args.strategy == "group" and args.actorder in ("group", "dynamic", True)
    if is_scattered or "weight_g_idx" in layer.tensors:
        g_idx = layer.get("weight_g_idx", INTEGERS, columns)
        if (g_idx != -1).any():  # as it is until calibration sets it
            return sort_columns(weight, g_idx)
    return Matrix(weight)


def scheme(config: dict[str, Any]) -> Scheme:
    if (config.get("transform_config") or {}).get("config_groups"):
        raise FuselineError("compressed-tensors' transforms, such as rotations, are not supported.")
    is_dense = (config.get("sparsity_config") or {}).get("format", "dense") == "dense"
    if not is_dense or config.get("moe_sparsity_config"):
        raise FuselineError("compressed-tensors' sparsity is not supported.")
    groups = (config.get("config_groups") or {}).items()
    found = (_arguments(name, group, config.get("format")) for name, group in groups)
    targets = {target: args for names, args in found for target in names}
    return Scheme(_PARTS, partial(_read, targets))
