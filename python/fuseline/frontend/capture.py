"""A model as a graph, with the description of its Python call."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import TreeSpec, tree_leaves

from fuseline.errors import FuselineError
from fuseline.frontend import structure
from fuseline.frontend.export import already_exported, as_module, export, functional
from fuseline.frontend.narrowing import check_paths, narrowed
from fuseline.frontend.reading import Reading
from fuseline.ir.graph import Graph, Value
from fuseline.kernels.constants import dtype_of
from fuseline.program.flat import Json


@dataclass
class Captured:
    graph: Graph
    call: Json | None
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
        two = any(getattr(dim, "min", None) == 2 for dim in tree_leaves(dynamic_shapes))
        return _described(program, Reading(program, two_is_meant=two))
    if dynamic_shapes is not None:
        raise FuselineError("an exported program has its shapes: pass dynamic_shapes to export.")
    check_paths(keep_float32, [entry.fqn for entry in given.module_call_graph])
    program = functional(given)
    return _described(
        program, Reading(program, None if dtype is None else dtype_of(dtype), keep_float32)
    )


def _tree(spec: TreeSpec, leaves: list[Any], records: structure.Records) -> Json:
    count = itertools.count()
    found = (
        {"tensor": next(count)} if isinstance(x, Value) else structure.fixed(x) for x in leaves
    )
    return structure.tree(spec, found, records)


def _described(program: ExportedProgram, reading: Reading) -> Captured:
    graph, specs = reading.graph(), program.call_spec
    records: structure.Records = {}
    positional, keywords = _tree(specs.in_spec, reading.arguments, {})["tuple"]
    top, count = program.module_call_graph[0].signature, len(positional["tuple"])
    names = (top and top.forward_arg_names) or [f"arg{n}" for n in range(count)]
    call = {
        "args": positional["tuple"],
        "names": names[:count],
        "kwargs": dict(keywords["dict"]),
        "result": _tree(specs.out_spec, reading.returned, records),
    }
    return Captured(graph, call, records)
