"""From steps to one target's part of a flat program."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from fuseline.errors import FuselineError
from fuseline.ir import index as ix
from fuseline.ir.graph import Constant, Graph, Input, State, Value
from fuseline.ir.index import Symbol, Symbolic
from fuseline.program.arena import plan_branches
from fuseline.program.blobs import Blobs
from fuseline.program.branches import in_one_chain, on_branches
from fuseline.program.flat import Json
from fuseline.program.steps import Kernel, postfix, refs
from fuseline.program.storage import Buffer, Ref
from fuseline.runtime import build_module


@dataclass
class Method:
    name: str
    graph: Graph
    steps: list[Json]
    call: Json | None


def _symbols(inputs: Sequence[Value]) -> list[Json]:
    """Each symbol, and an axis of an input that gives it away."""
    found: dict[Symbol, Json] = {}
    sizes = [(n, axis, size) for n, x in enumerate(inputs) for axis, size in enumerate(x.shape)]
    for n, axis, size in sizes:
        terms = dict(ix.terms(size))
        offset = terms.pop((), 0)
        match list(terms.items()):
            case [((Symbol() as symbol,), scale)] if scale > 0:
                source = {"input": n, "axis": axis, "scale": scale, "offset": offset}
                found.setdefault(
                    symbol, {"name": symbol.name, "min": symbol.lo, "max": symbol.hi, **source}
                )
    for n, axis, size in sizes:
        if any(isinstance(part, Symbol) and part not in found for part in ix.walk(size)):
            raise FuselineError(
                f"axis {axis} of input {n} has the size {size}, which cannot be solved."
            )
    return list(found.values())


class Assembler:
    """Collects the weights, states and kernels that methods share."""

    def __init__(self, blobs: Blobs, *, has_branches: bool = False) -> None:
        self._has_branches = has_branches
        self._blobs = blobs
        self._weights: dict[int, Json] = {}  # by blob
        self._weight_of: dict[Value, int] = {}
        self._states: dict[str, Json] = {}
        self._kernels: dict[Kernel, int] = {}
        self._methods: list[Json] = []

    def add(self, method: Method) -> None:
        graph = method.graph
        used = ([ref.buffer for ref in refs(step) if ref.buffer] for step in method.steps)
        in_arena = [[x for x in buffers if x.space == "arena"] for buffers in used]
        places = (on_branches if self._has_branches else in_one_chain)(method.steps)
        offsets, size = plan_branches(in_arena, places)
        steps = [
            {**step, "branch": place.branch} if place.branch else step
            for step, place in zip(method.steps, places, strict=True)
        ]

        def tensor(name: str, value: Value) -> Json:
            return {"name": name, "dtype": value.dtype.value, "shape": list(value.shape)}

        def given(x: Value) -> Json:
            assert isinstance(x.op, Input)
            strides = {} if x.op.strides is None else {"strides": x.op.strides}
            return {**tensor(x.op.name, x), "mutated": x in graph.updates, **strides}

        described = {
            "name": method.name,
            "symbols": _symbols(graph.inputs),
            "requires": [
                {"holds": x, "text": why} for x, why in graph.requires if ix.lower(x) <= 0
            ],
            "inputs": [*map(given, graph.inputs)],
            "outputs": [tensor(f"output{n}", x) for n, x in enumerate(graph.outputs)],
            "arena_bytes": size,
            "steps": steps,
            "call": method.call,
        }
        self._methods.append(self._plain(described, offsets))

    def _plain(self, tree: Any, offsets: dict[Buffer, int]) -> Any:
        if isinstance(tree, dict):
            return {key: self._plain(child, offsets) for key, child in tree.items()}
        if isinstance(tree, list | tuple):
            return [self._plain(child, offsets) for child in tree]
        if isinstance(tree, Kernel):
            return self._kernels.setdefault(tree, len(self._kernels))
        if isinstance(tree, Ref):
            return self._plain(self._ref(tree, offsets), offsets)
        return postfix(tree) if isinstance(tree, Symbolic) else tree

    def _ref(self, ref: Ref, offsets: dict[Buffer, int]) -> Json:
        buffer = ref.buffer
        if buffer is None:
            return {"space": "flag", "index": 0, "offset": 0, "bytes": 4, "access": ref.access}
        start = ref.start * buffer.value.dtype.itemsize
        return {
            "space": buffer.space,
            "index": self._index(buffer),
            "offset": offsets.get(buffer, 0) + start,
            "bytes": buffer.nbytes - ix.upper(start),
            "access": ref.access,
        }

    def _index(self, buffer: Buffer) -> int:
        value, op = buffer.value, buffer.value.op
        if isinstance(op, Constant):
            if value not in self._weight_of:
                blob = self._blobs.add_tensor(op.data)
                entry = {"name": value.origin.module, "blob": blob, "index": len(self._weights)}
                self._weight_of[value] = self._weights.setdefault(blob, entry)["index"]
            return self._weight_of[value]
        if isinstance(op, State):
            if op.name not in self._states:
                initial = None if op.initial is None else self._blobs.add_tensor(op.initial)
                self._states[op.name] = {"name": op.name, "bytes": buffer.nbytes, "blob": initial}
                if all(isinstance(size, int) for size in value.shape):
                    self._states[op.name] |= {"dtype": value.dtype.value, "shape": [*value.shape]}
                self._states[op.name] |= {"visible": True} if op.visible else {}
            return list(self._states).index(op.name)
        return buffer.index

    def finish(
        self, target: str, arch: str, bundle: Callable[[list[Kernel]], dict[str, list[Kernel]]]
    ) -> Json:
        """Build the kernels. `bundle` sorts them into modules, and gives each module's source."""
        modules = bundle(list(self._kernels))
        if os.environ.get("FUSELINE_DEBUG", "0") != "0":
            sys.stderr.writelines(f"== {x.entry} for {target}\n{x.source}\n" for x in self._kernels)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            binaries = list(pool.map(lambda source: build_module(target, arch, source), modules))
        module_of = {kernel: n for n, kernels in enumerate(modules.values()) for kernel in kernels}
        add = self._blobs.add_bytes
        return {
            "target": target,
            "arch": arch,
            "modules": [
                {"source": add(source.encode()), "binary": add(binary)}
                for source, binary in zip(modules, binaries, strict=True)
            ],
            "kernels": [{"module": module_of[k], "entry": k.entry} for k in self._kernels],
            "weights": [{"name": x["name"], "blob": blob} for blob, x in self._weights.items()],
            "states": list(self._states.values()),
            "methods": self._methods,
        }
