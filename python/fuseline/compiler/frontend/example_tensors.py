"""The example arguments, in the form that export needs."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.export import Dim, ShapesCollection
from torch.export.dynamic_shapes import _tree_map_with_path
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fuseline.compiler.frontend.keywords import by_declared_name, declaring
from fuseline.compiler.frontend.size_domain import as_auto
from fuseline.compiler.frontend.size_one import Axis
from fuseline.runtime.dlpack import imported


@dataclass
class ExampleTensors:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any
    dims: list[dict[int, Any]]  # of each tensor among the arguments, by axis

    @classmethod
    def of(cls, module: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Self:
        if isinstance(dynamic_shapes, ShapesCollection):  # it knows the tensors by identity
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
        args, kwargs = _as_tensors((args, kwargs))
        with suppress(TypeError, ValueError):  # export explains what is wrong with the arguments
            signature = inspect.signature(module.forward)
            dynamic_shapes = by_declared_name(dynamic_shapes, signature, args, kwargs)
        dims = _dims(module, args, kwargs, dynamic_shapes)
        each = iter(dims)

        def beyond_one(x: torch.Tensor) -> torch.Tensor:
            """Export would fix a dynamic axis whose example has size 0 or 1."""
            for axis, dim in next(each).items():
                if x.shape[axis] == 0:
                    x = x.new_zeros([1 if n == axis else size for n, size in enumerate(x.shape)])
                if x.shape[axis] == 1 and getattr(dim, "max", None) != 1:
                    x = torch.cat([x, x], axis)
            return x

        args, kwargs = tree_map_only(torch.Tensor, beyond_one, (args, kwargs))
        return cls(args, kwargs, dynamic_shapes, dims)

    def dims_by_axis(self) -> dict[Axis, Any]:
        return {(n, axis): dim for n, dims in enumerate(self.dims) for axis, dim in dims.items()}

    def resized(self, sizes: Mapping[Axis, int], static: set[Axis]) -> "ExampleTensors":
        """With other sizes on the dynamic axes, of which some become static."""
        each, shapes, left = enumerate(self.dims), ShapesCollection(), []

        def one(x: torch.Tensor) -> torch.Tensor:
            n, dims = next(each)
            x = x.new_zeros([sizes.get((n, axis), size) for axis, size in enumerate(x.shape)])
            left.append({d: as_auto(dim) for d, dim in dims.items() if (n, d) not in static})
            shapes[x] = left[-1]
            return x

        args, kwargs = tree_map_only(torch.Tensor, one, (self.args, self.kwargs))
        return ExampleTensors(args, kwargs, shapes, left)


def tensor_of(x: Any) -> Any:
    """Any array as a torch tensor with its values. Other things stay as they are."""
    x = imported(x, "example")
    if not isinstance(x, np.ndarray):
        return x
    raw = torch.from_numpy(np.array(x.flat).view(np.uint8))
    return (
        raw.view(getattr(torch, x.dtype.name)).view(x.shape)
        if x.size
        else torch.zeros(x.shape, dtype=getattr(torch, x.dtype.name))
    )


def _as_tensors(tree: Any) -> Any:
    seen: set[int] = set()

    def one(x: Any) -> Any:
        x = imported(x, "example")
        if isinstance(x, np.ndarray):  # its shape and type are all that matter
            return torch.zeros(x.shape, dtype=getattr(torch, x.dtype.name))
        if isinstance(x, torch.Generator):  # a call may pass another than the model also has
            return x.clone_state()
        if not isinstance(x, torch.Tensor):
            return x
        # Export goes by identity: it would take an input for another, or for the model's weight.
        twice = id(x) in seen
        seen.add(id(x))
        return x.detach().clone() if twice else x.detach()

    return tree_map(one, tree)


def _dims(module: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> list[dict[int, Any]]:
    found: dict[int, dict[int, Any]] = {}

    def visit(_path: Any, x: Any, dims: Any) -> None:
        if isinstance(x, torch.Tensor):
            each = dims.items() if isinstance(dims, dict) else enumerate(dims or ())
            dynamic = ((n, dim) for n, dim in each if not isinstance(dim, int | None))
            found[id(x)] = {range(x.ndim)[n]: dim for n, dim in dynamic if dim != Dim.STATIC}

    with suppress(Exception):  # export explains what is wrong with dynamic_shapes
        named = declaring(inspect.signature(module.forward), kwargs).bind(*args, **kwargs).arguments
        given = named if isinstance(dynamic_shapes, dict) else type(dynamic_shapes)(named.values())
        _tree_map_with_path(visit, given, dynamic_shapes, tree_name="inputs")
    return [
        found.get(id(x), {}) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)
    ]
