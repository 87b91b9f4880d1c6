"""The source of an encoder-decoder: its example, and running the encoder on it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from fuseline.compiler.frontend.example import Example
from fuseline.errors import FuselineError

_SOURCE_TOKENS = 7  # in the example


@dataclass
class Inputs:
    """An example of one source or one picture, by the names that `generate` takes."""

    tensors: dict[str, Tensor]
    dims: Mapping[str, Mapping[int, Any]] = field(default_factory=dict)

    def named(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.tensors, tensors, strict=True))


def device_of(model: Any) -> torch.device:
    device: torch.device = next(model.parameters()).device
    return device


def noise(model: Any, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, device="cpu").to(device_of(model))


def some_tokens(model: Any, vocabulary: int, count: int) -> Tensor:
    """Special tokens tend to be at the ends of a vocabulary, and these are not."""
    span, generator = (vocabulary // 8, vocabulary // 2 + 1), torch.Generator().manual_seed(0)
    return torch.randint(*span, (1, count), generator=generator, device="cpu").to(device_of(model))


def picture_shape(config: Any) -> tuple[int, ...] | None:
    size = getattr(config, "image_size", None)
    sides = (size, size) if isinstance(size, int) else size
    return (getattr(config, "num_channels", 3), *sides) if sides else None


def typed(inputs: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
    return {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def source_of(model: Any, example: Example | None, max_length: int) -> Inputs:
    """From the user's example, or else from the model's config."""
    if example:
        return _from_example(model, example)
    encoder, name = model.get_encoder(), model.main_input_name
    config = encoder.config
    if name == "input_ids":
        vocabulary = encoder.get_input_embeddings().weight.shape[0]
        ids = some_tokens(model, vocabulary, min(_SOURCE_TOKENS, max_length))
        return Inputs({name: ids}, {name: {1: Dim("length", min=1, max=max_length)}})
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        stride = math.prod(x.stride[0] for x in encoder.children() if isinstance(x, nn.Conv1d))
        frames = config.max_source_positions * stride
        return Inputs({name: noise(model, 1, config.num_mel_bins, frames)})
    if name == "pixel_values" and (shape := picture_shape(config)):
        return Inputs({name: noise(model, 1, *shape)})
    raise FuselineError(
        f"its config does not give the shape of '{name}'. Pass "
        f'example=fuseline.Example(kwargs={{"{name}": x}}), with dynamic_shapes if it varies.'
    )


def _from_example(model: Any, example: Example) -> Inputs:
    given = {name: torch.as_tensor(x) for name, x in (example.kwargs or {}).items()}
    dims = {name: x for name, x in dict(example.dynamic_shapes or {}).items() if x}
    if example.args or not given or any(x.shape[:1] != (1,) for x in given.values()):
        raise FuselineError("example must have the inputs by name, in kwargs, with a batch of 1.")
    if dims.keys() - given.keys() or any(0 in x for x in dims.values()):
        raise FuselineError("example's dynamic_shapes must go by name, and leave the batch at 1.")
    return Inputs({name: x.to(device_of(model)) for name, x in given.items()}, dims)


def prepared(preprocess: Callable[..., Any] | None, model: Any, inputs: dict[str, Tensor]) -> Any:
    """The encoder's inputs by name."""
    result = preprocess(**inputs) if preprocess else inputs
    return dict(result) if isinstance(result, Mapping) else {model.main_input_name: result}


def encode(model: Any, inputs: Mapping[str, Tensor]) -> Any:
    return model.get_encoder()(**typed(inputs, model), return_dict=True)
