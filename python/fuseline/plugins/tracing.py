"""A function of tensors, applied to values that are in a graph already."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import Dim

from fuseline.compiler.frontend.export import Exported, as_module, export
from fuseline.compiler.frontend.fx_importer import ImportOptions
from fuseline.compiler.frontend.program_importer import ProgramImporter
from fuseline.compiler.frontend.size_one import Axis, turning_points
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value, current_origin
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.ops.constants import torch_dtype
from fuseline.compiler.ops.registry import UnsupportedError
from fuseline.errors import FuselineError


def _exported(function: Callable[..., Any], types: tuple[tuple[Shape, DType], ...]) -> Exported:
    def dim(size: Index) -> Any:
        return Dim.STATIC if isinstance(size, int) else Dim.AUTO(max=max(size.hi, 2))

    examples = [torch.empty([*map(ix.upper, shape)], dtype=torch_dtype(x)) for shape, x in types]
    dims = [[*map(dim, shape)] for shape, _ in types]
    exported = export(as_module(lambda xs: function(*xs)), (examples,), {}, (dims,))
    sizes = {(n, d): size for n, (shape, _) in enumerate(types) for d, size in enumerate(shape)}
    if any(all(ix.lower(sizes[x]) <= 1 for x in axes) for axes in turning_points(exported.program)):
        raise UnsupportedError("it is not the same for a size of 1")
    return exported


def traced(
    function: Callable[..., Any], inputs: Sequence[Value], exports: dict[Any, Any] | None = None
) -> Value:
    """It must return one tensor, change nothing, and hold for all the sizes of its inputs.

    `exports` keeps those of this function, if it is sure to give the same each time.
    """

    fixed: dict[Axis, Index] = {
        (n, d): size for n, x in enumerate(inputs) for d, size in enumerate(x.shape)
    }
    types, exports = tuple((x.shape, x.dtype) for x in inputs), {} if exports is None else exports
    try:
        exports[types] = exports.get(types) or _exported(function, types)
        importer = ProgramImporter(exports[types], ImportOptions(), two_is_meant=False)
        graph = importer.graph(fixed)
    except FuselineError as error:
        raise UnsupportedError(str(error).partition("\n")[0].rstrip(".")) from error
    if (
        len(importer.returned) != 1
        or len(graph.outputs) != 1
        or graph.updates
        or importer.conversions
    ):
        raise UnsupportedError("it must return one tensor, and change none")
    narrower = [x.shape for x in graph.inputs] != [x.shape for x in inputs]
    if narrower or any(ix.lower(x) <= 0 for x, _ in graph.requires):
        raise UnsupportedError("it does not hold for all the dynamic sizes")
    if graph.effects or any(x.is_held for x in graph.nodes()):
        raise UnsupportedError("it has an assertion, or a tensor that only PyTorch can hold")
    ours, origin = dict(zip(graph.inputs, inputs, strict=True)), current_origin()

    def adopt(value: Value) -> Value | None:
        value.origin = origin
        return ours.get(value)

    graph.transform(adopt)
    return graph.outputs[0]
