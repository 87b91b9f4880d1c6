"""`accelerate`: a module that stands in for a model, and compiles when it is called."""

import copy
from typing import Any, TypeVar, cast

from torch import nn

from fuseline.dropin.axes import Bounds
from fuseline.dropin.module import accelerated
from fuseline.dropin.programs import check_options
from fuseline.dropin.wrappers import wrapped_models
from fuseline.errors import FuselineError

M = TypeVar("M", bound=nn.Module)


def accelerate(model: M, *, max_batch: int = 32, max_length: int = 512, **options: Any) -> M:
    """A copy of the model, of its class and with its config, whose `forward` runs a program.

    The first call compiles, with batch and length dynamic. Only another set of arguments, or a
    change to the copy, compiles again. The model itself is left as it is, and may be dropped.

    Args:
        model: An `nn.Module`.
        max_batch: The largest batch.
        max_length: The longest sequence, in tokens, frames or samples.
        **options: Those of `compile`, but for `dynamic_shapes` and `methods`. The `device` is by
            default the one that the model is on.

    Raises:
        FuselineError: The model or an option is not usable. The message says why.
    """
    if not isinstance(model, nn.Module):
        raise FuselineError(
            f"accelerate takes an nn.Module, not a {type(model).__name__}.\n"
            "Give it a pipeline's .model, or use fuseline.compile for a function or a .pt2 file."
        )
    check_options(options)
    bounds = Bounds(max_batch, max_length)
    if inner := wrapped_models(model):
        return copy.deepcopy(model, {id(x): accelerated(x, bounds, options) for x in inner})
    return cast(M, accelerated(model, bounds, options))
