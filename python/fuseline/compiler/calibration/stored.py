"""Fitted codes in the cache."""

import hashlib
import io
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fuseline.compiler import cache
from fuseline.compiler.calibration.fitting import Calibration
from fuseline.compiler.frontend.parameters import Binding, Parameters
from fuseline.compiler.ir.weight import digest
from fuseline.compiler.ops.weight_formats import BlockFormat
from fuseline.native import _native


def _contents(x: Tensor | np.ndarray) -> object:
    return x.shape, digest(torch.as_tensor(x))


def key_of(parameters: Parameters, format: BlockFormat, recipe: object) -> str:
    with ThreadPoolExecutor() as pool:
        weights = [*pool.map(digest, parameters.values.values())]
    names = [x.identity for x in parameters.bindings.values()]
    samples = tree_map_only((Tensor, np.ndarray), _contents, recipe)
    parts = cache.package_digest(), names, weights, format.name, samples
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


def _store(key: str, x: Any) -> None:
    torch.save(x, data := io.BytesIO())
    _native.store_in_cache(key, data.getvalue(), is_weights=True)


def _recall(key: str) -> Any:
    data = _native.find_in_cache(key, is_weights=True)
    return data and torch.load(io.BytesIO(data), weights_only=True)


def remember(key: str, found: Calibration) -> None:
    for n, codes in enumerate(found.codes.values()):
        _store(f"{key} {n}", codes)
    places = [(x.source.name, x.view) for x in found.codes]
    _store(key, (found.findings, places, [x.name for x in found.seen]))


def recalled(key: str, found: Calibration) -> bool:
    findings, places, seen = _recall(key) or ({}, [], [])
    codes = [_recall(f"{key} {n}") for n in range(len(places))]
    if not findings or any(x is None for x in codes):
        return False
    sources = {x.name: x for x in found.parameters.values}
    found.codes = {
        Binding(sources[name], view): x for (name, view), x in zip(places, codes, strict=True)
    }
    found.findings, found.seen = findings, {sources[name] for name in seen}
    return True
