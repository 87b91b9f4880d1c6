"""A model as a graph, with the description of its Python call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind

from fuseline.errors import FuselineError
from fuseline.frontend import structure
from fuseline.frontend.export import already_exported, as_module, export, functional
from fuseline.frontend.narrowing import narrowed
from fuseline.frontend.reader import GraphReader
from fuseline.frontend.sizes import Sizes
from fuseline.ir.graph import Graph, Input, State, Value
from fuseline.kernels.constants import dtype_of
from fuseline.kernels.pointwise import convert
from fuseline.plugins.registry import UnsupportedError
from fuseline.program.flat import Json


@dataclass
class Captured:
    graph: Graph
    call: Json
    records: structure.Records


def capture(
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any = None,
    dtype: torch.dtype | None = None,
    keep_float32: Sequence[str] = (),
) -> Captured:
    given = already_exported(model)
    if given is None:
        module = as_module(model)
        module = module if dtype is None else narrowed(module, dtype, keep_float32)
        program = functional(export(module, args, kwargs, dynamic_shapes))
    elif dynamic_shapes is None:
        program = functional(given)
    else:
        raise FuselineError("an exported program has its shapes: pass dynamic_shapes to export.")
    reader = GraphReader(Sizes(program))
    if given is not None and dtype is not None:
        reader.narrow_to, reader.keep_float32 = dtype_of(dtype), tuple(keep_float32)
    return _read(program, reader)


def _placeholder(program: ExportedProgram, spec: InputSpec, example: Any, sizes: Sizes) -> Any:
    """What stands for an input of the ATen graph: a value, a known tensor or a Python value."""
    name = spec.target or spec.arg.name
    if spec.kind is InputKind.USER_INPUT:
        if isinstance(example, torch.SymInt):
            raise FuselineError(f"input '{name}' is a dynamic int. Pass it as a tensor instead.")
        if not isinstance(example, torch.Tensor):
            return getattr(spec.arg, "value", None)
        sizes.declare(name, example.shape)
        return Value(Input(name), (), sizes.shape(example), dtype_of(example.dtype))
    data = program.state_dict.get(name, program.constants.get(name))
    if not isinstance(data, torch.Tensor):
        raise FuselineError(f"'{name}' is not a tensor, and cannot be part of a program.")
    if data.is_meta:
        raise FuselineError(f"'{name}' is on the meta device, and has no values. Load the weights.")
    data = data.detach().cpu()
    outputs = program.graph_signature.output_specs
    if any(
        output.target == name and output.kind is not OutputKind.USER_OUTPUT for output in outputs
    ):
        return Value(State(name, data), (), tuple(data.shape), dtype_of(data.dtype))
    return data


def _read(program: ExportedProgram, reader: GraphReader) -> Captured:
    signature = program.graph_signature
    nodes = program.graph.find_nodes(op="placeholder")
    named: dict[str, Any] = {}
    for spec, node in zip(signature.input_specs, nodes, strict=True):
        name = spec.target or spec.arg.name or node.name
        try:
            named[node.name] = _placeholder(program, spec, node.meta.get("val"), reader.sizes)
        except UnsupportedError as error:
            raise FuselineError(f"cannot compile '{name}': {error}.") from None
    results = reader.values(list(reader.run(program.graph_module, list(named.values()))))

    given = list(zip(signature.input_specs, named.values(), strict=True))
    arguments = [x for spec, x in given if spec.kind is InputKind.USER_INPUT]
    targets = {spec.target or spec.arg.name: x for spec, x in given}
    graph = Graph([x for x in arguments if isinstance(x, Value)], [], requires=reader.requires)
    returned = []
    for output, result in zip(signature.output_specs, results, strict=True):
        if output.kind is OutputKind.USER_OUTPUT:
            returned.append(result)
        else:
            target = targets[output.target]
            graph.updates[target] = convert(result, target.dtype)
    graph.outputs = [x for x in returned if isinstance(x, Value)]

    def describe(spec: Any, leaves: list[Any], records: structure.Records) -> Json:
        count = iter(range(len(leaves)))
        found = (
            {"tensor": next(count)} if isinstance(x, Value) else structure.fixed(x) for x in leaves
        )
        return structure.tree(spec, found, records)

    records: structure.Records = {}
    positional, keywords = describe(program.call_spec.in_spec, arguments, {})["tuple"]
    top = program.module_call_graph[0].signature
    names = (top and top.forward_arg_names) or [f"arg{n}" for n in range(len(positional["tuple"]))]
    call = {
        "args": positional["tuple"],
        "names": names[: len(positional["tuple"])],
        "kwargs": dict(keywords["dict"]),
        "result": describe(program.call_spec.out_spec, returned, records),
    }
    return Captured(graph, call, records)
