"""A GGUF file as a transformers model, with llama.cpp's changes to its tensors undone."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from torch import Tensor

from fuseline.errors import FuselineError
from fuseline.llm.checkpoints.gguf_blocks import BLOCK_TYPES
from fuseline.llm.checkpoints.gguf_config import ARCHITECTURES, read_config
from fuseline.llm.checkpoints.gguf_location import Location
from fuseline.llm.checkpoints.gguf_tokenizer import read_tokenizer
from fuseline.llm.checkpoints.loader import Loader, Read, some_of
from fuseline.llm.checkpoints.matrices import Matrix, combine

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _Reader(gguf.GGUFReader):  # type: ignore[misc, unused-ignore]
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        """The library's own reads on past the end, and takes seconds over a vocabulary."""
        ordered = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        return np.frombuffer(self.data, ordered, int(count), int(offset))


def _open(paths: list[Path]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The metadata, and the tensors of all parts by name."""
    metadata, tensors = dict[str, Any](), dict[str, Any]()
    for path in paths:
        try:
            reader = _Reader(path, "c")
            metadata = {x.name: x.contents() for x in reader.fields.values()} | metadata
        except (ValueError, LookupError, OverflowError) as error:
            what = "is cut short or damaged, or of a kind that the gguf library cannot read"
            raise FuselineError(f"{path.name} {what} ({error}).") from error
        if reader.byte_order != "I":
            raise FuselineError(f"{path.name} is big-endian, which is not supported.")
        tensors |= {x.name: x for x in reader.tensors}
    if (name := metadata.get("general.architecture")) not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise FuselineError(f"its architecture {name!r} is not supported in GGUF, only {known}.")
    for tensor in tensors.values():
        if (kind := tensor.tensor_type.name) not in (known_types := [*BLOCK_TYPES, *_FLOATS]):
            what = f"'{tensor.name}' is in {kind}"
            raise FuselineError(f"{what}, which is not supported, only {', '.join(known_types)}.")
    return metadata, tensors


def _unpaired(rows: Tensor, head: int) -> Tensor:
    return torch.unflatten(rows, 0, (-1, head // 2, 2)).transpose(1, 2).flatten(0, 2)


def _data(tensor: Any, paired_head: int | None = None) -> Tensor:
    """Its values, or the bytes of each row's blocks."""
    data = torch.from_numpy(tensor.data)
    if paired_head and len(data) % paired_head == 0:  # The loader refuses any other shape.
        data = _unpaired(data, paired_head)
    return data.view(_FLOATS.get(tensor.tensor_type.name, torch.uint8))


def _matrix(parts: list[Any], paired_head: int | None) -> Matrix:
    weights = []
    for part in parts:
        _, size = gguf.GGML_QUANT_SIZES[part.tensor_type]
        blocks = _data(part, paired_head).unflatten(-1, (-1, size))
        weights.append(BLOCK_TYPES[part.tensor_type.name](blocks))
    return Matrix(combine(weights, partial(torch.cat, dim=-2)) if weights[1:] else weights[0])


def _sources(architecture: str, layers: int, names: Iterable[str]) -> dict[str, list[str]]:
    """The tensors in the file that make each of the model's."""
    known = next(x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(known, layers)
    found = {}
    for name in names:
        experts, _, projection = name.rpartition(".")
        keys = [name]
        if experts.endswith(".experts"):
            keys = [f"{experts}.{x}_proj.weight" for x in projection.split("_")[:-1]]
        found[name] = [table.get_name(x, try_suffixes=(".weight", ".bias")) or x for x in keys]
    return found


def _own_type(tensors: Iterable[Any]) -> torch.dtype:
    """A file of blocks does not say, and activations may need more range than float16's."""
    kinds = {x.tensor_type.name for x in tensors} - {"F32"}
    return torch.float32 if not kinds else torch.float16 if kinds == {"F16"} else torch.bfloat16


def _rope_factors(tensor: Any) -> Tensor:
    factors = _data(tensor).float()
    if not (factors.isfinite() & (factors > 0)).all():
        raise FuselineError(f"'{tensor.name}' is not all finite and positive. The file is damaged.")
    return factors


def _slow_rotations(rotary: Any, factors: Tensor) -> None:
    """Llama 3's rope scaling is stored as a divisor for each frequency."""
    if getattr(rotary, "rope_type", None) != "default" or factors.shape != rotary.inv_freq.shape:
        raise FuselineError("'rope_freqs.weight' does not fit its rotary embedding.")
    rotary.inv_freq = rotary.original_inv_freq = rotary.inv_freq / factors


def load_gguf(location: Location, dtype: torch.dtype | None) -> Any:
    metadata, tensors = _open(location.paths())
    frequencies = tensors.pop("rope_freqs.weight", None)
    longrope = {x: tensors.pop(f"rope_factors_{x}.weight", None) for x in ("long", "short")}
    config = read_config(metadata, tensors, {k: _rope_factors(x) for k, x in longrope.items() if x})
    kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    loader = Loader(kind, config, dtype or _own_type(tensors.values()))

    stored_as = metadata["general.architecture"]
    architecture = ARCHITECTURES[stored_as]
    sources = _sources(stored_as, config.num_hidden_layers, loader.expected)
    if config.tie_word_embeddings:
        del sources["lm_head.weight"]
    needed = {x for keys in sources.values() for x in keys}
    if missing := needed - tensors.keys():
        raise FuselineError(f"it lacks {some_of(missing)}.")
    if unused := tensors.keys() - needed:
        raise FuselineError(f"{kind.__name__} has no place for {some_of(unused)}.")

    plain, matrices = dict[str, Tensor](), dict[str, Read]()
    for name, keys in sources.items():
        parts = [tensors[x] for x in keys]
        is_paired = architecture.pairs_rotations and name.split(".")[-2] in ("q_proj", "k_proj")
        head = config.head_dim if is_paired else None
        if len({x.tensor_type for x in parts}) > 1:
            raise FuselineError(f"{some_of(keys)} differ in type, which is not supported.")
        if parts[0].tensor_type.name in BLOCK_TYPES:
            matrices[name] = partial(_matrix, parts, head)
            continue
        values = torch.cat([_data(x) for x in parts], -2) if parts[1:] else _data(parts[0], head)
        if architecture.norm_offset and name.endswith("norm.weight"):
            values = values.float() - architecture.norm_offset
        # ggml drops a leading axis of 1.
        plain[name] = values[None] if loader.expected[name].shape == (1, *values.shape) else values

    model = loader.load(plain, matrices)
    if frequencies:
        _slow_rotations(model.model.rotary_emb, _rope_factors(frequencies))
    model.name_or_path = model.config.name_or_path = location.home
    model.gguf_file = location.file
    model.gguf_tokenizer = partial(read_tokenizer, metadata)
    return model
