"""What a model takes beside its text: the source of an encoder-decoder, or pictures."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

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


def _device(model: Any) -> torch.device:
    device: torch.device = next(model.parameters()).device
    return device


def _noise(model: Any, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, device="cpu").to(_device(model))


def some_tokens(model: Any, vocabulary: int, count: int) -> Tensor:
    """Special tokens tend to be at the ends of a vocabulary, and these are not."""
    span, generator = (vocabulary // 8, vocabulary // 2 + 1), torch.Generator().manual_seed(0)
    return torch.randint(*span, (1, count), generator=generator, device="cpu").to(_device(model))


def _picture_shape(config: Any) -> tuple[int, ...] | None:
    size = getattr(config, "image_size", None)
    sides = (size, size) if isinstance(size, int) else size
    return (getattr(config, "num_channels", 3), *sides) if sides else None


def _typed(inputs: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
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
        return Inputs({name: _noise(model, 1, config.num_mel_bins, frames)})
    if name == "pixel_values" and (shape := _picture_shape(config)):
        return Inputs({name: _noise(model, 1, *shape)})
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
    return Inputs({name: x.to(_device(model)) for name, x in given.items()}, dims)


def prepared(preprocess: Callable[..., Any] | None, model: Any, inputs: dict[str, Tensor]) -> Any:
    """The encoder's inputs by name."""
    result = preprocess(**inputs) if preprocess else inputs
    return dict(result) if isinstance(result, Mapping) else {model.main_input_name: result}


def encode(model: Any, inputs: Mapping[str, Tensor]) -> Any:
    return model.get_encoder()(**_typed(inputs, model), return_dict=True)


class OnePicture(TorchFunctionMode):
    """A model may pick out the pictures that are not padding. The runtime does that for it."""

    picks = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__getitem__ and isinstance(mask := args[1], Tensor):  # noqa: SIM102
            if mask.dtype is torch.bool and mask.shape == (1,):
                self.picks = True
                return args[0]
        return func(*args, **(kwargs or {}))


def see(model: Any, inputs: Mapping[str, Tensor]) -> Any:
    return model.get_image_features(**_typed(inputs, model), return_dict=True)


def features_in(seen: Any) -> Tensor:
    """`[token, size]`"""
    parts = tree_leaves(seen.pooler_output)
    return torch.cat([x.flatten(0, -2) for x in parts])


@dataclass
class Pictures:
    inputs: Inputs
    token: int  # that stands for a picture's features in a prompt
    seen: Any  # the model's own result for the example
    skips_blank: bool  # whether a picture of zeros is padding

    @property
    def features(self) -> Tensor:
        return features_in(self.seen)


def takes_pictures(model: Any) -> bool:
    return hasattr(model, "get_image_features") and not model.config.is_encoder_decoder


def pictures_of(model: Any) -> Pictures:
    """Raises unless each picture has one size, and is seen by itself."""
    token = getattr(model.config, "image_token_id", None)
    shape = _picture_shape(getattr(model.config, "vision_config", None))
    parameters = inspect.signature(model.get_image_features).parameters
    if sizes := [x for x in parameters if x.endswith(("_thw", "_sizes", "_shapes", "_ids"))]:
        raise FuselineError(f"the size of its pictures varies, with {sizes[0]}.")
    if token is None or shape is None:
        raise FuselineError("its config gives no image_token_id, or no size of a picture.")
    for batch in ((1,), (1, 1)):
        tensors = {"pixel_values": _noise(model, *batch, *shape)}
        if "pixel_attention_mask" in parameters:
            mask = torch.ones((*batch, *shape[1:]), dtype=torch.bool, device=_device(model))
            tensors["pixel_attention_mask"] = mask
        try:
            with torch.no_grad(), OnePicture() as mode:
                return Pictures(Inputs(tensors), token, see(model, tensors), mode.picks)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
    raise FuselineError(f"it fails in PyTorch on one picture of {list(shape)}. {cause}")
