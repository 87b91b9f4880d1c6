"""A kernel as the model has it, cut out of its graph.

It keeps its weights, the views that it reads through and the pointwise work after it, since a
library that cannot fuse those pays for them. What the model computes elsewhere becomes state.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fuseline.compiler.frontend.size_domain import symbols_in
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.graph import Constant, Graph, Loop, State, Users, Value
from fuseline.compiler.ir.index import Index, Symbol
from fuseline.compiler.ir.module import Method
from fuseline.compiler.ir.operand import is_zero_padding
from fuseline.compiler.ops.views import permute
from fuseline.format.sizes import evaluate

_LONGEST_EPILOGUE = 16  # operators
_LONGEST_SEARCH = 256  # steps down from a size, to one that the model allows


def _is_epilogue(reader: Value, kernel: Value) -> bool:
    if not isinstance(reader.op, Loop) or reader.op.stored:
        return False
    plain = all(x.op not in ("reduce", "fold", "check") for x in sc.walk([reader.op.body]))
    return plain and (reader.size, reader.dtype) == (kernel.size, kernel.dtype)


def _with_epilogue(kernel: Value, users: Users) -> list[Value]:
    chain = [kernel]
    while len(chain) <= _LONGEST_EPILOGUE:
        reader, *others = set(users[chain[-1]])
        if others or reader is None or not _is_epilogue(reader, kernel):
            break
        chain.append(reader)
    while chain[-1].is_view:
        chain.pop()
    return chain


@dataclass(frozen=True)
class Subgraph:
    kernel: Value
    result: Value  # row-major where the model's result lies in its own order
    sources: list[Value]  # the states that it reads
    symbols: list[Symbol]
    requires: list[tuple[Index, str]]

    @staticmethod
    def of(kernel: Value, graph: Graph, users: Users) -> "Subgraph":
        chain, sources = _with_epilogue(kernel, users), list[Value]()
        copies: dict[Value, Value] = {}

        def copied(value: Value) -> Value:
            if value in copies or isinstance(value.op, Constant):
                return copies.get(value, value)
            if value in chain or value.is_view or is_zero_padding(value):
                copies[value] = replace(value, inputs=tuple(map(copied, value.inputs)))
            else:
                copies[value] = replace(value, op=State(f"x{len(sources)}", None), inputs=())
                sources.append(copies[value])
            return copies[value]

        last = copied(chain[-1])
        parts = (part for x in graph.inputs for size in x.shape for part in ix.walk(size))
        symbols = list(dict.fromkeys(x for x in parts if isinstance(x, Symbol)))
        names = {x.name for x in symbols}
        requires = [x for x in graph.requires if all(y.name in names for y in symbols_in(x[0]))]
        return Subgraph(copies[kernel], permute(last, *last.order), sources, symbols, requires)

    def text(self) -> str:
        """Equal for subgraphs that differ in their weights' values alone."""
        numbers = {value: n for n, value in enumerate(Graph([], [self.result]).nodes())}
        lines = [
            (isinstance(x.op, Constant) or x.op, x, x.order, [numbers[y] for y in x.inputs])
            for x in numbers
        ]
        return repr([*lines, *((x, x.lo, x.hi) for x in self.symbols)])

    def computed(self, implement: Callable[[Value], Value]) -> Value:
        """A copy of the result, with `implement(kernel)` in the kernel's place."""
        graph = Graph([], [self.result, self.kernel]).clone()
        kernel = graph.outputs.pop()
        graph.transform(lambda value: implement(value) if value is kernel else None)
        return graph.outputs[0]

    def method(self, outputs: Sequence[Value], updates: Mapping[Value, Value]) -> Method:
        """It has no input, and takes the symbols as scalars."""
        graph = Graph([], list(outputs), dict(updates), list(self.requires))
        return Method.of(graph, scalars=self.symbols)

    def sizes(self) -> list[tuple[int, ...]]:
        """The symbols near their largest, and a fair way down, where the model allows that."""
        largest = tuple(x.hi for x in self.symbols)
        middle = tuple(max(math.isqrt(max(x.lo, 1) * x.hi), x.lo) for x in self.symbols)

        def allowed(sizes: tuple[int, ...]) -> bool:
            # A requirement may have a symbol with other bounds than the graph's.
            values = {x.name: size for x, size in zip(self.symbols, sizes, strict=True)}
            return all(evaluate(ix.postfix(holds), values) > 0 for holds, _ in self.requires)

        def below(sizes: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
            for n in range(_LONGEST_SEARCH):
                yield tuple(
                    max(size - n, x.lo) for size, x in zip(sizes, self.symbols, strict=True)
                )

        found = (next(filter(allowed, below(sizes)), None) for sizes in (largest, middle))
        return [sizes for sizes in dict.fromkeys(found) if sizes is not None]
