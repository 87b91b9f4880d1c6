"""Finished compiles, on disk beside the built kernels.

The key is all that the compiler reads, but for the values of the model's weights. An entry lists
what was assumed of those, and serves only where each assumption comes out the same.
"""

import hashlib
import os
import pickle
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OperatorBase, OpOverload
from torch.fx import GraphModule, Node

from fuseline.compiler.backends.sources import home_of
from fuseline.compiler.backends.targets import TARGET_TYPES
from fuseline.compiler.compiled import Compiled
from fuseline.compiler.frontend.arguments import origin_of
from fuseline.compiler.frontend.capture import ExportedModel
from fuseline.compiler.frontend.export import Exported
from fuseline.compiler.frontend.parameters import Parameters
from fuseline.compiler.ir.text import is_debugging
from fuseline.compiler.ir.weight import Literal, Weight, current_weights, digest
from fuseline.errors import FuselineWarning
from fuseline.native import _native

_MOST_BYTES = 64 << 20  # of tensors that are no weights of the model, to be hashed or stored
_KNOWN_OPERATORS = "aten", "prims", "fuseline"  # others have code that the key cannot see
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class _UncacheableError(Exception):
    pass


def is_on() -> bool:
    return not is_debugging() and os.environ.get("FUSELINE_COMPILE_CACHE") != "0"


def key_of(model: ExportedModel, options: object) -> str | None:
    """None if the compile should not be cached."""
    if not is_on():
        return None
    describer = _Describer(model.parameters)
    parts = [package_digest(), torch.__version__, sys.version, torch.get_default_dtype(), options]
    parts += [os.environ.get("FUSELINE_FUSION"), model.narrow_to, model.keep_float32]
    parts += [(name, x.identity) for name, x in model.parameters.bindings.items()]
    try:
        for name, method in model.methods.items():
            parts += [name, method.two_is_meant, *describer.exported(method.general)]
            promised = sorted(map(str, method.domain.promised)) if method.domain else []
            parts += [promised, [x.text for x in method.region]]
            for case in method.others:
                other = case.exported
                described = [*describer.exported(other)] if isinstance(other, Exported) else other
                parts += [[x.text for x in case.region], described]
    except _UncacheableError:
        return None
    return f"compile {hashlib.sha256(repr(parts).encode(errors='backslashreplace')).hexdigest()}"


@cache
def package_digest() -> list[tuple[str, int, int]]:
    """It changes with any edit of the compiler or of a hand-written kernel."""
    files = [*Path(__file__).parents[1].rglob("*.py")]
    files += (x for target in TARGET_TYPES for x in home_of(target.folder).iterdir())
    return sorted((str(x), (found := x.stat()).st_size, found.st_mtime_ns) for x in files)


class _Describer:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters, self._hashed = parameters, 0
        self._environments: dict[Any, None] = {}

    def exported(self, exported: Exported) -> Iterator[object]:
        program, self._environments = exported.program, {}
        yield exported.conditions, sorted(exported.strided), exported.orders, exported.write_backs
        yield (
            exported.kept,
            exported.source and (exported.source.argument, not exported.source.owned),
        )
        yield program.graph_signature, program.range_constraints
        top = program.module_call_graph[0].signature
        yield top and top.forward_arg_names
        yield _structure(program.call_spec.in_spec), _structure(program.call_spec.out_spec)
        for name, x in (*program.state_dict.items(), *program.constants.items()):
            yield name, self._parameters.identity_of(x) or self._contents(x)
        yield from self._graph(program.graph_module)
        yield [x.replace(guard.expr) for x in self._environments for guard in x.guards]

    def _graph(self, module: GraphModule) -> Iterator[object]:
        for node in module.graph.nodes:
            yield node.op, node.name, self._target(module, node), node.args, node.kwargs
            yield origin_of(node), self._example(node.meta.get("val"))

    def _target(self, module: GraphModule, node: Node) -> object:
        target = node.target
        if node.op == "get_attr":
            found = getattr(module, str(target), None)
            return (
                [*self._graph(found)] if isinstance(found, GraphModule) else self._contents(found)
            )
        if isinstance(target, OpOverload) and target.namespace not in _KNOWN_OPERATORS:
            raise _UncacheableError
        if isinstance(target, str | OperatorBase):
            return str(target)
        return getattr(target, "__module__", ""), getattr(target, "__qualname__", target)

    def _contents(self, x: Any) -> object:
        if (
            not isinstance(x, Tensor)
            or x.is_meta
            or x.layout is not torch.strided
            or x.is_quantized
        ):
            raise _UncacheableError
        self._hashed += x.nbytes
        if self._hashed > _MOST_BYTES:
            raise _UncacheableError
        return x.shape, x.stride(), x.dtype, digest(x)

    def _example(self, x: Any) -> object:
        if isinstance(x, _SYMBOLIC):
            self._environments[x.node.shape_env] = None
            return str(x.node.expr)
        if isinstance(x, tuple | list):
            return [*map(self._example, x)]
        if isinstance(x, Tensor):
            strides = x.stride() if x.layout is torch.strided else x.layout
            return x.dtype, x.device, self._example((x.shape, strides))
        return x


def _structure(spec: Any) -> object:
    return spec.type, spec.context, [*map(_structure, spec.children())]


def recall_or(key: str | None, compile: Callable[[], Compiled]) -> Compiled:
    """Either way, the compile's warnings are given."""
    if key is None:
        return compile()
    if (found := _recall(key)) is None:
        with warnings.catch_warnings(record=True, action="always") as caught:
            compiled = compile()
        for other in (x for x in caught if x.category is not FuselineWarning):
            warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
        found = compiled, [str(x.message) for x in caught if x.category is FuselineWarning]
        _remember(key, *found)
    for message in found[1]:
        warnings.warn(message, FuselineWarning, stacklevel=1)
    return found[0]


def _recall(key: str) -> tuple[Compiled, list[str]] | None:
    """The runtime reads only entries that are whole, and that no other user could have written."""
    if (entry := _native.find_in_cache(key)) is None:
        return None
    header, blobs, assumptions, messages = pickle.loads(zlib.decompress(entry))
    weights = current_weights()
    if any(weights.apply(test) != x.outcome for test, x in assumptions):
        return None
    weights.assumptions = dict(assumptions)
    return Compiled(header, blobs, weights), messages


def _remember(key: str, compiled: Compiled, messages: list[str]) -> None:
    assumptions = [*compiled.weights.assumptions.items()]
    recipes = (*compiled.recipes.values(), *compiled.weights.assumptions)
    leaves = frozenset[Weight]().union(*(x.leaves for x in recipes))
    if sum(x.nbytes for x in leaves if isinstance(x, Literal)) <= _MOST_BYTES:
        entry = pickle.dumps((compiled.header, compiled.blobs, assumptions, messages))
        _native.store_in_cache(key, zlib.compress(entry, 1))
