"""From a module's steps to one target's variant of the header."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

from fuseline.compiler.backends.target import Target
from fuseline.compiler.blobs import Blobs
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.graph import Constant, Input, State, Value, Workspace
from fuseline.compiler.ir.index import Shape, Symbol, Symbolic
from fuseline.compiler.ir.module import Method, Module, Specialization
from fuseline.compiler.ir.text import dump
from fuseline.compiler.memory.arena import ALIGNMENT
from fuseline.compiler.memory.plan import plan_method
from fuseline.compiler.memory.storage import Buffer, Ref
from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.format.output_names import output_names
from fuseline.format.steps import Kernel, Step

_DEFAULTS = {"guard": 1, "branch": 0, "portable": None, "tensor_maps": ()}  # left out of a header


def lower(module: Module, target: Target) -> dict[str, list[Step]]:
    """For each method, the steps of all its specializations, each under its guard."""
    parts = [(name, x) for name, method in module.methods.items() for x in method.specializations]
    found: dict[str, list[Step]] = {name: [] for name in module.methods}
    for (name, part), steps in zip(parts, target.lower([x.graph for _, x in parts]), strict=True):
        for step in steps:
            step.guard = part.guard if step.guard == 1 else ix.minimum(part.guard, step.guard)
        found[name] += steps
    return found


def assemble(module: Module, steps: Mapping[str, list[Step]], target: Target, blobs: Blobs) -> Json:
    """Its modules have their sources, and no binaries yet."""
    assembler = _Assembler(blobs, branches=target.has_branches)
    methods = [assembler.method(name, x, steps[name]) for name, x in module.methods.items()]
    kernels = list(assembler.kernels)
    for kernel in kernels:
        dump(f"{kernel.entry} for {target.name}", kernel.source)
    modules = target.bundle(kernels)
    module_of = {kernel: n for n, kernels in enumerate(modules.values()) for kernel in kernels}
    return {
        "target": target.name,
        "arch": target.arch,
        "modules": [{"source": blobs.add(source.encode()), "binary": None} for source in modules],
        "kernels": [{"module": module_of[x], "entry": x.entry} for x in kernels],
        "weights": assembler.weights,
        "states": list(assembler.states.values()),
        "workspace_bytes": assembler.workspace_bytes,
        "methods": methods,
    }


def _symbols(inputs: Sequence[Value], method: Method) -> list[Json]:
    """Each symbol and, unless the caller gives it, an axis of an input that gives it away."""
    found: dict[Symbol, Json] = {symbol: {} for symbol in method.scalars}
    sizes = [(n, axis, size) for n, x in enumerate(inputs) for axis, size in enumerate(x.shape)]
    for n, axis, size in sizes:
        terms = dict(ix.terms(size))
        offset = terms.pop((), 0)
        match list(terms.items()):
            case [((Symbol() as symbol,), scale)] if scale > 0:
                found.setdefault(
                    symbol, {"input": n, "axis": axis, "scale": scale, "offset": offset}
                )
    for n, axis, size in sizes:
        if any(isinstance(part, Symbol) and part not in found for part in ix.walk(size)):
            raise FuselineError(
                f"axis {axis} of input {n} has the size {size}, which cannot be solved."
            )
    bounds = {x: method.bounds.get(x.name, (x.lo, x.hi)) for x in found}
    return [{"name": x.name, "min": lo, "max": hi, **found[x]} for x, (lo, hi) in bounds.items()]


def _output_shape(specializations: Sequence[Specialization], output: int) -> Shape:
    """That of whichever runs."""
    *special, general = ((x.guard, x.graph.outputs[output].shape) for x in specializations)
    return tuple(
        size + ix.total(guard * (other[d] - size) for guard, other in special)
        for d, size in enumerate(general[1])
    )


class _Assembler:
    """Collects the weights, states, workspace and kernels that methods share."""

    def __init__(self, blobs: Blobs, *, branches: bool) -> None:
        self._blobs, self._branches = blobs, branches
        self.kernels: dict[Kernel, int] = {}
        self.weights: list[Json] = []
        self.states: dict[str, Json] = {}
        self.workspace_bytes = 0
        self._weight_of_blob: dict[int, int] = {}
        self._workspaces: dict[Workspace, int] = {}
        self._offsets: dict[Buffer, int] = {}  # in the arena of the current method

    def method(self, name: str, method: Method, steps: list[Step]) -> Json:
        graph, parts = method.graphs[-1], method.specializations
        self._offsets, arena_bytes = plan_method(steps, branches=self._branches)

        def given(x: Value) -> Json:
            assert isinstance(x.op, Input)
            strides = {} if x.op.strides is None else {"strides": x.op.strides}
            port = {"name": x.op.name, "dtype": x.dtype.value, "shape": x.shape}
            return {**port, "mutated": x in graph.updates, **strides}

        requires = ((ix.maximum(x, 1 - y.guard), why) for y in parts for x, why in y.graph.requires)
        call = method.call and dict(method.call)
        counted = call.pop("counted", ()) if call else ()  # which the runtime reads too
        names = dict(enumerate(output_names(call, len(graph.outputs))))
        names |= {x["size"]: f"{names[x['output']]}.size{x['axis']}" for x in counted}
        described = {
            "name": name,
            "symbols": _symbols(graph.inputs, method),
            "requires": [{"holds": x, "text": why} for x, why in requires if ix.lower(x) <= 0],
            "inputs": [*map(given, graph.inputs)],
            "outputs": [
                {"name": names[n], "dtype": x.dtype.value, "shape": _output_shape(parts, n)}
                for n, x in enumerate(graph.outputs)
            ],
            "arena_bytes": arena_bytes,
            "steps": steps,
            "call": call,
            **({"counted": counted} if counted else {}),
        }
        if any(isinstance(x.op, State) and x.op.random for y in method.graphs for x in y.updates):
            described["draws"] = True
        plain: Json = self._json(described)
        return plain

    def _json(self, tree: Any) -> Any:
        match tree:
            case str() | int() | None:
                return tree
            case dict():
                return {key: self._json(child) for key, child in tree.items()}
            case list() | tuple():
                return [*map(self._json, tree)]
            case Symbolic():
                return ix.postfix(tree)
            case Kernel():
                return self.kernels.setdefault(tree, len(self.kernels))
            case Ref():
                return self._json(self._ref(tree))
            case Step():
                fields = {key: x for key, x in vars(tree).items() if _DEFAULTS.get(key, ...) != x}
                return {"kind": tree.kind, **self._json(fields)}
        return self._json(vars(tree)) if is_dataclass(tree) else tree

    def _ref(self, ref: Ref) -> Json:
        buffer = ref.buffer
        if buffer is None:
            return {"space": "flag", "index": 0, "offset": 0, "bytes": 4, "access": ref.access}
        start = ref.start * buffer.value.dtype.itemsize
        index, offset = self._place(buffer)
        return {
            "space": buffer.space,
            "index": index,
            "offset": offset + start,
            "bytes": buffer.nbytes - ix.upper(start),
            "access": ref.access,
        }

    def _place(self, buffer: Buffer) -> tuple[int, int]:
        """Its index and its offset within its space."""
        match op := buffer.value.op:
            case Constant():
                blob = self._blobs.add(op.weight)
                index = self._weight_of_blob.setdefault(blob, len(self.weights))
                if index == len(self.weights):
                    self.weights.append({"name": buffer.value.origin.module, "blob": blob})
                return index, 0
            case State():
                return self._state(op, buffer), 0
            case Workspace():
                if op not in self._workspaces:
                    self._workspaces[op] = self.workspace_bytes
                    self.workspace_bytes += ix.round_up(buffer.nbytes, ALIGNMENT)
                return 0, self._workspaces[op]
        return buffer.index, self._offsets.get(buffer, 0)

    def _state(self, op: State, buffer: Buffer) -> int:
        value = buffer.value
        initial = None if op.initial is None else self._blobs.add(op.initial, is_state=True)
        state: Json = {"name": op.name, "bytes": buffer.nbytes, "blob": initial}
        if all(isinstance(size, int) for size in value.shape):
            state |= {"dtype": value.dtype.value, "shape": [*value.shape]}
        state |= {flag: True for flag in ("visible", "random") if getattr(op, flag)}
        if (known := self.states.setdefault(op.name, state)) != state:
            raise FuselineError(
                f"the methods do not agree on the state '{op.name}': it is a {value} in one, and "
                f"a {known.get('dtype')}{known.get('shape')} in another."
            )
        return list(self.states).index(op.name)
