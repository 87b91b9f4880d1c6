"""One kernel as a program of its own, to hold a backend against PyTorch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fuseline.compiler.accuracy import UNWRITTEN, relative_error
from fuseline.compiler.assemble import assemble, lower
from fuseline.compiler.backends.target import Target
from fuseline.compiler.blobs import Blobs
from fuseline.compiler.compiled import Compiled
from fuseline.compiler.extensions import Candidate
from fuseline.compiler.ir.graph import Graph, Value
from fuseline.compiler.ir.module import Method, Module
from fuseline.compiler.ir.weight import Weights
from fuseline.format.flat import FORWARD, FlatProgram
from fuseline.plugins.view import Node, blaming
from fuseline.runtime.program import Program


class Trial:
    def __init__(self, value: Value, data: Sequence[torch.Tensor]) -> None:
        """`value` has static sizes, and its inputs are arguments, with this `data`."""
        self._value, self._data = value, list(data)

    def build(self, candidate: Candidate, target: Target) -> FlatProgram:
        inputs = list(self._value.inputs)
        graph = Graph(inputs, [candidate.implement(replace(self._value), target)])
        arguments = [{"tensor": n} for n in range(len(inputs))]
        call = {"args": arguments, "names": [], "kwargs": {}, "result": {"tensor": 0}}
        module, blobs = Module({FORWARD: Method.of(graph, call)}), Blobs()
        variant = assemble(module, lower(module, target), target, blobs)
        return Compiled({"variants": [variant]}, blobs.all, Weights({})).build_kernels().flat()

    def check(self, program: Program[Any]) -> float:
        """Its relative error. Raises `Mismatch` if that breaks the contract."""
        shape, dtype = Node(self._value).bounds, Node(self._value).dtype
        result = torch.full(shape, UNWRITTEN, dtype=dtype)
        program.run(self._data, [result])
        kernel = Node(self._value).kernel
        wide = [x.double() if x.is_floating_point() else x for x in self._data]
        with blaming(type(kernel).__name__), torch.no_grad():
            eager, exact = kernel.reference(*self._data), kernel.reference(*wide)
        return relative_error(result, eager, exact)
