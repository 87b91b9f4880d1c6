"""Getting an ExportedProgram from whatever the user passed."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.utils._pytree import tree_map_only

from fuseline.errors import FuselineError
from fuseline.frontend.mutation import mutates_shared_memory


def as_module(model: Any) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if not callable(model):
        raise FuselineError(
            "the model must be an nn.Module, a function, an ExportedProgram or the path of a "
            f".pt2 file, not {type(model).__name__}."
        )
    module = nn.Module()
    module.forward = with_signature_of(model, model)
    return module


def with_signature_of(original: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """Export names inputs, and finds their dynamic shapes, by the signature."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    with suppress(ValueError):  # a built-in has none
        forward.__dict__["__signature__"] = inspect.signature(original)
    return forward


def already_exported(model: Any) -> ExportedProgram | None:
    if not isinstance(model, str | os.PathLike):
        return model if isinstance(model, ExportedProgram) else None
    if not os.path.isfile(model):  # noqa: PTH113
        raise FuselineError(f"there is no file '{model}'. A path must name a .pt2 file.")
    try:
        return torch.export.load(model)
    except Exception as error:
        raise FuselineError(f"'{model}' is not a .pt2 file that torch can load: {error}") from error


@contextmanager
def _without_caches(module: nn.Module) -> Iterator[None]:
    """A transformers decoder returns its cache object by default, and that does not export."""
    configs = (getattr(part, "config", None) for part in module.modules())
    caching: list[Any] = [config for config in configs if getattr(config, "use_cache", 0) is True]
    for config in caching:
        config.use_cache = False
    try:
        yield
    finally:
        for config in caching:
            config.use_cache = True


@contextmanager
def _exporting() -> Iterator[None]:
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own internals
            yield
    except FuselineError:
        raise
    except Exception as error:
        raise FuselineError(
            f"torch.export could not export the model. {type(error).__name__}: {error}"
        ) from error


def _as_tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """An example's shape and type are all that matter."""
    return torch.zeros(array.shape, dtype=getattr(torch, array.dtype.name))


def _beyond_size_one(module: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Any:
    """Export would fix a dynamic axis whose example has size 1, so double it there."""
    doubled: dict[int, torch.Tensor] = {}

    def visit(_path: Any, x: Any, dims: Any) -> None:
        for axis, dim in dims.items() if isinstance(dims, dict) else enumerate(dims or ()):
            dynamic = not isinstance(dim, int | None) and dim != torch.export.Dim.STATIC
            if dynamic and x.shape[axis] == 1 and getattr(dim, "max", None) != 1:
                doubled[id(x)] = torch.cat([doubled.get(id(x), x)] * 2, axis)

    named = _combine_args(module, args, kwargs)
    given = named if isinstance(dynamic_shapes, dict) else type(dynamic_shapes)(named.values())
    with suppress(Exception):  # export explains what is wrong with dynamic_shapes
        _tree_map_with_path(visit, given, dynamic_shapes, tree_name="inputs")
    return tree_map_only(torch.Tensor, lambda x: doubled.get(id(x), x), (args, kwargs))


def export(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    seen: set[int] = set()

    def distinct(x: torch.Tensor) -> torch.Tensor:
        """Export takes one tensor passed twice for one input, and would ignore the other."""
        x = x.detach().clone() if id(x) in seen else x
        seen.add(id(x))
        return x

    args, kwargs = tree_map_only(np.ndarray, _as_tensor, (args, kwargs))
    args, kwargs = tree_map_only(torch.Tensor, distinct, (args, kwargs))
    with _exporting(), _without_caches(module):
        if isinstance(dynamic_shapes, dict | tuple | list):
            args, kwargs = _beyond_size_one(module, args, kwargs, dynamic_shapes)
        return torch.export.export(
            module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
        )


def functional(program: ExportedProgram) -> ExportedProgram:
    """Make mutation explicit. That costs more than the export, so only where it must be."""
    if not mutates_shared_memory(program.graph_module):
        return program
    with _exporting():
        explicit: ExportedProgram = program.run_decompositions({})
    return explicit
