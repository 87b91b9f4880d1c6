"""How a model sees one picture."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fuseline.errors import FuselineError
from fuseline.llm.encoders import Inputs, device_of, noise, picture_shape, typed
from fuseline.llm.grids import SymbolicGrid

GRID = "image_grid_thw"
_SIDES = 2, 3  # of the example, in tokens, where they vary
_ASPECT = 2.25  # up to which a picture may have as many tokens as `max_length`


class OnePicture(TorchFunctionMode):
    """A model may pick out the pictures that are not padding. The runtime does that for it."""

    picks = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        mask = args[1] if func is Tensor.__getitem__ else None
        if isinstance(mask, Tensor) and mask.dtype is torch.bool and mask.shape == (1,):
            self.picks = True
            return args[0]
        return func(*args, **(kwargs or {}))


def _see(model: Any, inputs: Mapping[str, Tensor]) -> Any:
    return model.get_image_features(**typed(inputs, model), return_dict=True)


def _features(seen: Any) -> Tensor:
    """`[token, part, size]`. The first part is an embedding, and the others add to first layers."""
    parts = seen.pooler_output, *(getattr(seen, "deepstack_features", None) or ())
    return torch.stack([torch.cat([x.flatten(0, -2) for x in tree_leaves(y)]) for y in parts], 1)


@dataclass
class Pictures:
    inputs: Inputs  # as `generate` takes them
    token: int  # that stands for a picture's features in a prompt
    seen: Any  # the model's own result for the example
    skips_blank: bool = False  # whether a picture of zeros is padding
    merge: int = 0  # the patches along a token's side, if pictures are grids of any size

    @property
    def features(self) -> Tensor:
        return _features(self.seen)

    def offsets(self, inside: Tensor) -> Tensor:
        """`[3, token]`: from each position to its time, row and column, around the example."""
        rows, columns = _SIDES
        number, ended = inside.cumsum(0) - 1, inside.cumsum(0) == rows * columns
        own = torch.stack([0 * number, number // columns, number % columns]) - number
        return own.where(inside, ended * (max(_SIDES) - rows * columns))

    def of_method(self, max_length: int) -> Inputs:
        """A grid's patches go by the rows and the columns of its tokens."""
        if not self.merge:
            return self.inputs
        most = max(math.isqrt(int(max_length * _ASPECT)), *_SIDES)
        patches = self.inputs.tensors["pixel_values"].unflatten(0, (*_SIDES, -1))
        dims = {0: Dim("rows", min=1, max=most), 1: Dim("columns", min=1, max=most)}
        return Inputs({"pixel_values": patches}, {"pixel_values": dims})

    def traced(self, model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        """The features, from the inputs of the method."""
        if not self.merge:
            with OnePicture():
                return _features(_see(model, inputs))
        patches = inputs["pixel_values"]
        with SymbolicGrid(patches.shape[0], patches.shape[1], self.merge, patches.device) as mode:
            return _features(_see(model, {"pixel_values": patches.flatten(0, 2), GRID: mode.grid}))


def takes_pictures(model: Any) -> bool:
    return hasattr(model, "get_image_features") and not model.config.is_encoder_decoder


def _examples(model: Any, config: Any) -> list[dict[str, Tensor]]:
    """Those to try, since a model may want an axis for the pictures of a prompt."""
    parameters, device = inspect.signature(model.get_image_features).parameters, device_of(model)
    if GRID in parameters:
        sides = [x * config.spatial_merge_size for x in _SIDES]
        size = config.in_channels * config.temporal_patch_size * config.patch_size**2
        grid = torch.tensor([[1, *sides]], device=device)
        return [{"pixel_values": noise(model, math.prod(sides), size), GRID: grid}]
    if sizes := [x for x in parameters if x.endswith(("_thw", "_sizes", "_shapes", "_ids"))]:
        raise FuselineError(f"the size of its pictures varies, with {sizes[0]}.")
    if not (shape := picture_shape(config)):
        raise FuselineError("its config does not give the size of a picture.")
    found = [{"pixel_values": noise(model, *batch, *shape)} for batch in ((1,), (1, 1))]
    for each in found if "pixel_attention_mask" in parameters else ():
        each["pixel_attention_mask"] = torch.ones_like(
            each["pixel_values"].sum(-3), dtype=torch.bool
        )
    return found


def pictures_of(model: Any) -> Pictures:
    """Raises unless each picture is seen by itself, in a way that we know."""
    try:
        token, config = model.config.image_token_id, model.config.vision_config
        examples = _examples(model, config)
    except AttributeError as error:
        raise FuselineError(f"its config does not describe them: {error}.") from None
    for tensors in examples:
        try:
            with torch.no_grad(), OnePicture() as mode:
                seen = _see(model, tensors)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            continue
        merge = config.spatial_merge_size if GRID in tensors else 0
        return Pictures(Inputs(tensors), token, seen, mode.picks, merge)
    raise FuselineError(f"it fails in PyTorch on one picture. {cause}")
