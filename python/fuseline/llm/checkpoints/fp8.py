"""`fp8` and `fbgemm_fp8`: e4m3 codes, with a scale for each block, each row or the whole matrix."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fuseline.compiler.frontend.quantized_weights import QuantizedWeight
from fuseline.llm.checkpoints.layer import FLOATS, Layer, Scheme, group_size
from fuseline.llm.checkpoints.matrices import Matrix

# Despite its name, the codes are multiplied by the first too.
_SCALES = "weight_scale_inv", "weight_scale"


def _read(config: dict[str, Any], layer: Layer) -> Matrix:
    codes = layer.get("weight", [torch.float8_e4m3fn], None, None)
    rows, columns = codes.shape
    block = config.get("weight_block_size")
    name = next((x for x in _SCALES if x in layer.tensors), _SCALES[0 if block else 1])
    given = layer.tensors.get(name, torch.empty(0))
    if given.dtype in (torch.uint8, torch.float8_e8m0fnu):  # powers of two, as exponents
        layer = replace(layer, tensors={name: given.view(torch.float8_e8m0fnu).bfloat16()})
    if not block and given.numel() in (1, rows):
        block = rows if given.numel() == 1 else 1, columns
    block = block or (128, 128)  # transformers' default
    scales = layer.per_row(name, FLOATS, codes.shape, block)
    return Matrix(QuantizedWeight(codes, 8, group_size(block[1], columns), scales))


def scheme(config: dict[str, Any]) -> Scheme:
    return Scheme(("weight", *_SCALES), partial(_read, config))
