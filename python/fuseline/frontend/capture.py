"""A model as a graph, with the description of its Python call."""

import itertools
from collections.abc import Mapping, Sequence
from contextvars import copy_context
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from fuseline.errors import FuselineError
from fuseline.frontend import structure
from fuseline.frontend.examples import Examples
from fuseline.frontend.export import Exported, Exporter, Method, already_exported, as_module
from fuseline.frontend.narrowing import Narrowed, check_paths
from fuseline.frontend.reading import Reading
from fuseline.frontend.size_one import Axis, turning_points
from fuseline.frontend.torch_patches import compile_lock
from fuseline.frontend.variants import Export, Variant, find_variants
from fuseline.ir.graph import HostResult, Origin, Value
from fuseline.kernels.constants import dtype_of
from fuseline.program.flat import Json


@dataclass
class Captured:
    variants: list[Variant]  # nearly always one. The last is the general one.
    call: Json | None
    records: structure.Records
    reading: Reading | None = None  # of the general variant


def capture(
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any = None,
    dtype: torch.dtype | None = None,
    keep_float32: Sequence[str] = (),
    refused: list[tuple[Origin, str]] | None = None,
) -> Captured:
    """With `refused`, what cannot be compiled is noted there and not raised."""
    with compile_lock:
        given = already_exported(model)
        if given is None:
            options = dynamic_shapes, dtype, keep_float32, refused
            return copy_context().run(_from_python, model, args, kwargs, *options)
        if dynamic_shapes is not None:
            raise FuselineError(
                "an exported program has its shapes: pass dynamic_shapes to export."
            )
        return _from_exported(given, dtype, keep_float32, refused)


def _from_exported(
    given: ExportedProgram,
    dtype: torch.dtype | None,
    keep_float32: Sequence[str],
    refused: list[tuple[Origin, str]] | None,
) -> Captured:
    tensors = [x for x in tree_leaves(given.example_inputs) if isinstance(x, torch.Tensor)]
    if len(set(map(id, tensors))) < len(tensors):
        raise FuselineError(
            "one tensor was two of the examples, so export took both for the same input. "
            "Export again with a clone of it."
        )
    check_paths(keep_float32, [entry.fqn for entry in given.module_call_graph])
    exported, narrow_to = Exported.of(given), None if dtype is None else dtype_of(dtype)
    reading = Reading(exported, narrow_to, keep_float32, two_is_meant=True, refused=refused)
    return _captured(reading, turning_points(exported.program), _refuse)


def _from_python(
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
    dtype: torch.dtype | None,
    keep_float32: Sequence[str],
    refused: list[tuple[Origin, str]] | None,
) -> Captured:
    owner, name = getattr(model, "__self__", None), getattr(model, "__name__", "")
    is_bound = isinstance(owner, nn.Module) and getattr(owner, name, None) == model
    module = owner if isinstance(owner, nn.Module) and is_bound else as_module(model)
    narrowed = None if dtype is None else Narrowed(module, dtype, keep_float32)
    module = narrowed.module if narrowed else module
    function = getattr(module, name) if is_bound else module
    function = narrowed.wrap(function) if narrowed else function
    examples = Examples.of(as_module(function), args, kwargs, dynamic_shapes)

    def method(x: Examples) -> Method:
        return Method(function, x.args, x.kwargs, x.dynamic_shapes)

    def at(sizes: Mapping[Axis, int]) -> tuple[Exported, list[set[Axis]]]:
        other = exporter.again(method(examples.fixed(sizes)))
        return other, turning_points(other.program, other.conditions)

    exporter = Exporter(module, [method(examples)])
    (exported,) = exporter.exported
    two = any(getattr(dim, "min", None) == 2 for dim in tree_leaves(examples.dims))
    reading = Reading(exported, two_is_meant=two, refused=refused)
    return _captured(reading, turning_points(exported.program, exported.conditions), at)


def _refuse(_sizes: Any) -> NoReturn:
    raise FuselineError("it came exported; compile the module itself")


def _captured(reading: Reading, turns: list[set[Axis]], export_at: Export) -> Captured:
    graph = reading.graph()
    return Captured(find_variants(graph, reading, turns, export_at), *_call(reading), reading)


def _leaves(values: list[Any]) -> list[Json]:
    count = itertools.count()

    def leaf(x: Any) -> Json:
        match x:
            case Value(op=HostResult(slot=int(slot))):
                return {"held": slot}
            case Value():
                return {"tensor": next(count)}
        return structure.fixed(x)

    return [*map(leaf, values)]


def _call(reading: Reading) -> tuple[Json, structure.Records]:
    exported, specs = reading.exported, reading.program.call_spec
    records: structure.Records = {}
    given = structure.tree(specs.in_spec, iter(_leaves(reading.arguments)), None)
    positional, keywords = given["tuple"]
    top, count = reading.program.module_call_graph[0].signature, len(positional["tuple"])
    names = ((top and top.forward_arg_names) or [f"arg{n}" for n in range(count)])[:count]
    results = _leaves(reading.returned)
    spec = specs.out_spec.child(0) if exported.write_backs else specs.out_spec
    call = {
        "args": positional["tuple"],
        "names": names,
        "kwargs": dict(keywords["dict"]),
        "result": structure.tree(spec, iter(results), records),
    }
    for path, keys in exported.orders.fixed.items():
        call.setdefault("ordered", []).append({"path": path, "keys": keys})
    for result, path in exported.orders.followed.items():
        call.setdefault("followed", []).append({"path": path, "result": result})
    if exported.kept:
        call["kept"] = [*map(asdict, exported.kept)]
    for each in exported.write_backs:
        leaves = (results[x] if isinstance(x, int) else {"argument": x} for x in each.leaves)
        contents = structure.tree(each.spec, leaves, records)
        written = {"path": each.path, "moved": each.moved, "maxlen": each.maxlen}
        call.setdefault("written", []).append(written | {"contents": contents})
    return call, records
