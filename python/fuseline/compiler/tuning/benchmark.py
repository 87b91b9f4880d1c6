"""The program in which a kernel's candidates race.

| method | what it does |
|---|---|
| `fill` | Gives the subgraph's sources random values, and spoils the result |
| `expect` | Computes the result by the reference: loops, or a plugin's own |
| `read` | Returns the result |
| a candidate's name | Computes the result, `repeats` times |
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch

from fuseline.compiler.accuracy import UNWRITTEN
from fuseline.compiler.assemble import assemble
from fuseline.compiler.backends.target import Target
from fuseline.compiler.backends.targets import target_for
from fuseline.compiler.blobs import Blobs
from fuseline.compiler.compiled import Compiled
from fuseline.compiler.extensions import Candidate
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.build import at, loop
from fuseline.compiler.ir.graph import Constant, Graph, State, Template, Value
from fuseline.compiler.ir.module import Method, Module
from fuseline.compiler.ir.weight import current_weights
from fuseline.compiler.ops.constants import constant, filled, torch_dtype
from fuseline.compiler.ops.registry import Result
from fuseline.compiler.tuning.subgraph import Subgraph
from fuseline.format.flat import Json
from fuseline.format.steps import Step, json_refs
from fuseline.native.device import Device

_PERIOD = 65521  # of the random values: a prime, so that no two rows are alike
_BYTES = 1 << 27  # that the repeats go through, which is more than a GPU's cache holds
_FEWEST, _MOST = 4, 32  # repeats on a GPU, where a call's launch would outweigh one kernel


class Benchmark:
    def __init__(self, subgraph: Subgraph, candidates: Sequence[Candidate], device: Device) -> None:
        self._subgraph, self._target = subgraph, target_for(device)
        self._target.has_branches = False
        self._module, self._steps = Module({}), dict[str, list[Step]]()
        result = subgraph.result
        self._kept = Value(State("result", None), (), result.shape, result.dtype)
        nodes = Graph([], [result]).nodes()
        self._weight_bytes = _bytes(x for x in nodes if isinstance(x.op, Constant))
        moved = max(self._weight_bytes + _bytes([*subgraph.sources, result]), 1)
        self.repeats = 1 if device.target == "cpu" else min(max(_BYTES // moved, _FEWEST), _MOST)

        random = {x: _random(x, seed) for seed, x in enumerate(subgraph.sources)}
        spoilt = filled(Result(result.shape, result.dtype), UNWRITTEN)
        self._add("fill", subgraph.method([], {**random, self._kept: spoilt}))
        self._add("read", subgraph.method([self._kept], {}))
        reference = partial(_by_reference, candidates=candidates, target=self._target)
        self._add("expect", self._computing(reference))
        self._seen: set[object] = set()
        self.candidates = [x for x in candidates if self._enter(x)]
        blobs = Blobs()
        variant = assemble(self._module, self._steps, self._target, blobs)
        self.compiled = Compiled({"variants": [variant]}, blobs.all, current_weights())
        self._make_weights_cold(variant)

    def _computing(self, implement: Callable[[Value], Value]) -> Method:
        return self._subgraph.method([], {self._kept: self._subgraph.computed(implement)})

    def _add(self, name: str, method: Method, steps: list[Step] | None = None) -> None:
        self._module.methods[name] = method
        self._steps[name] = steps or self._target.lower(method.graphs)[0]

    def _enter(self, candidate: Candidate) -> bool:
        """False for a config of ours that comes to the same kernels as an earlier one."""
        method = self._computing(partial(candidate.implement, target=self._target))
        (steps,) = self._target.lower(method.graphs)
        work = tuple(getattr(step, "kernel", step.kind) for step in steps)
        if candidate.config is not None and work in self._seen:
            return False
        self._seen.add(work)
        self._add(candidate.name, method, steps * self.repeats)
        return True

    def _make_weights_cold(self, variant: Json) -> None:
        """Runs take copies of the weights in turn, since a model finds few of them in the cache."""
        blobs, weights = self.compiled.blobs, list(variant["weights"])
        racing = [method["steps"] for method in variant["methods"][-len(self.candidates) :]]
        size = max(self._weight_bytes, 1)
        copies = min(ix.ceil_div(_BYTES, size), max(self.repeats, len(racing)))
        for weight in weights * (copies - 1):
            variant["weights"].append({**weight, "blob": len(blobs)})
            blobs.append(blobs[weight["blob"]])
        for turn, steps in enumerate(racing):
            for n, step in enumerate(steps):
                run = turn * self.repeats + n * self.repeats // len(steps)
                for ref in (x for x in json_refs(step) if x["space"] == "weight"):
                    ref["index"] += run % copies * len(weights)


def _bytes(values: Iterable[Value]) -> int:
    return sum(ix.upper(x.size) * x.dtype.itemsize for x in values)


def _by_reference(value: Value, candidates: Sequence[Candidate], target: Target) -> Value:
    """Loops for one of our templates, and what its author wrote for a plugin's."""
    assert isinstance(value.op, Template)
    if Candidate() in candidates:
        return value.op.decompose(value)
    return next(x for x in candidates if x.is_trusted).implement(value, target)


def _random(like: Value, seed: int) -> Value:
    """Integers are zeros, which index safely, and masks hide nothing."""
    if not like.dtype.is_float:
        return filled(Result(like.shape, like.dtype), torch_dtype(like.dtype) is torch.bool)
    drawn = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(seed))
    pool = constant(drawn.to(torch_dtype(like.dtype)))
    return loop(like.shape, like.dtype, lambda *i: at(pool, ix.flatten(i, like.shape) % _PERIOD))
