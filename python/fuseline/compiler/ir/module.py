"""A whole program before it has kernels: methods on one set of weights and one state."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fuseline.compiler.ir.graph import Constant, Graph, Value
from fuseline.compiler.ir.index import Index, Symbol
from fuseline.compiler.ir.weight import Weight


@dataclass
class Specialization:
    guard: Index  # 1 for the sizes that it serves, and 0 for the others
    graph: Graph


@dataclass
class Method:
    specializations: list[Specialization]  # nearly always one. The last is the general one.
    call: dict[str, Any] | None = None  # as docs/format.md has it
    scalars: Sequence[Symbol] = ()  # the symbols that the caller gives, and no input's shape
    # Of the symbols by name, over all specializations. Each graph may have narrower ones.
    bounds: dict[str, tuple[int, int]] = field(default_factory=dict)

    @staticmethod
    def of(
        graph: Graph, call: dict[str, Any] | None = None, scalars: Sequence[Symbol] = ()
    ) -> "Method":
        return Method([Specialization(1, graph)], call, scalars)

    @property
    def graphs(self) -> list[Graph]:
        return [x.graph for x in self.specializations]


def _matrices(graph: Graph) -> Iterator[Weight]:
    """The constants that are large enough to mind a second copy of."""
    return (x.op.weight for x in graph.nodes() if isinstance(x.op, Constant) and x.rank > 1)


@dataclass
class Module:
    """Methods share the states of one name, and the weights that are equal."""

    methods: dict[str, Method]

    def graphs(self) -> list[Graph]:
        """Those of all its methods, and the bodies within them."""
        outer = (graph for method in self.methods.values() for graph in method.graphs)
        return [x for graph in outer for x in graph.with_bodies()]

    def clone(self) -> "Module":
        def cloned(method: Method) -> Method:
            each = [Specialization(x.guard, x.graph.clone()) for x in method.specializations]
            return replace(method, specializations=each)

        return Module({name: cloned(method) for name, method in self.methods.items()})

    def forms(self) -> dict[Weight, list[frozenset[Weight]]]:
        """For each source or literal: what each graph that needs it has made of it."""
        found: dict[Weight, list[frozenset[Weight]]] = defaultdict(list)
        for graph in self.graphs():
            own: dict[Weight, set[Weight]] = defaultdict(set)
            for weight in _matrices(graph):
                for leaf in (x for x in weight.leaves if len(x.shape) > 1):
                    own[leaf].add(weight)
            for leaf, weights in own.items():
                found[leaf].append(frozenset(weights))
        return found

    def share(self, leaves: frozenset[Weight]) -> None:
        """Keeps every graph from making a changed copy of these."""
        for graph in self.graphs():
            graph.shared = leaves

    def merge_constants(self) -> None:
        """Makes equal matrices one value, so that a target lays each out once."""
        first: dict[Weight, Value] = {}
        for graph in self.graphs():
            graph.merge_constants(first)
