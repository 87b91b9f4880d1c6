"""The `torch.Generator` that a method draws from. It leaves the graph, and seeds each call."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Generator
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves, tree_map_only

from fuseline.compiler.frontend.arguments import origin_of
from fuseline.compiler.frontend.containers import map_in_place
from fuseline.compiler.frontend.higher_order import draws
from fuseline.compiler.frontend.python_state.dry_run import UNLIKELY_SEED, default_generators
from fuseline.compiler.frontend.torch_patches import NamedGenerator, without_generator
from fuseline.errors import FuselineError

MARK = "<torch.Generator>"  # what export gets in place of an argument


@dataclass(frozen=True)
class Source:
    """Of random numbers. With neither field, it is PyTorch's default generator."""

    argument: int | None = None  # its position among the generators that a call passes
    owned: Generator | None = None  # one that the model reaches by itself


DEFAULT = Source()


def _identity(x: Generator) -> int:
    """Export has another Python object for the same generator."""
    address: int = x._cdata  # type: ignore[attr-defined]
    return address


def _is_default(x: Generator) -> bool:
    return _identity(x) in map(_identity, default_generators())


def only_source(sources: Iterable[Source | None]) -> Source | None:
    """A program has one stream of numbers for a call."""
    found = set(sources) - {None}
    if len(found) > 1:
        other = "PyTorch's default generator" if DEFAULT in found else "another"
        raise FuselineError(
            f"the model draws from a torch.Generator and from {other}, and a call of a program "
            "has one seed.\nPass the same generator to every draw."
        )
    return found.pop() if found else None


def refuse_among(result: Any) -> None:
    if any(isinstance(x, Generator) for x in tree_leaves(result)):
        raise FuselineError("the model returns a torch.Generator, which a program cannot do.")


class Generators:
    """Those that one traced call can reach."""

    def __init__(self, arguments: Any, owned: Sequence[Generator], *, may_seed: bool) -> None:
        self._given: list[Generator] = []
        self.marked = tree_map_only(Generator, self._mark, arguments)
        self._known = [*self._given, *(x for x in owned if not _is_default(x))]
        self._sources = {_identity(x): Source(owned=x) for x in self._known}
        self._sources |= {_identity(x): Source(n) for n, x in enumerate(self._given)}
        self._may_seed, self._seeded = may_seed, set[int]()

    def _mark(self, x: Generator) -> str:
        self._given.append(x)
        return f"{MARK}{len(self._given) - 1}"

    def unmarked(self, arguments: Any) -> Any:
        given = {f"{MARK}{n}": x for n, x in enumerate(self._given)}

        def restored(x: Any) -> Any:
            return given.get(x, x) if isinstance(x, str) else x

        return map_in_place(restored, arguments) if given else arguments

    @contextmanager
    def watched(self) -> Iterator[None]:
        """A trace draws nothing. So whatever changes a generator has set its seed."""
        states = [(x, x.get_state()) for x in self._known if self._may_seed]
        for x, _ in states:
            x.manual_seed(UNLIKELY_SEED)
        try:
            yield
            self._seeded |= {_identity(x) for x, _ in states if x.initial_seed() != UNLIKELY_SEED}
        finally:
            for x, state in states:
                x.set_state(state)

    def take_from(self, program: ExportedProgram) -> Source | None:
        """What the program draws from, if anything. Its operators then name no generator."""
        operators = _operators(program.graph_module)
        given = tree_leaves([(x.args, {**x.kwargs}) for x in operators])
        sources = {self._source(x.original) for x in given if isinstance(x, NamedGenerator)}
        cleared = {x for x in operators if _clear(x)}
        sources |= {DEFAULT for x in operators if x not in cleared and draws(x)}
        signature = program.graph_signature
        nodes = program.graph.find_nodes(op="placeholder")
        for spec, node in [*zip(signature.input_specs, nodes, strict=True)]:
            if isinstance(x := program.constants.get(spec.target or ""), Generator):
                sources.add(self._source(x))
                for user in [*node.users]:
                    user.replace_input_with(node, None)
                program.graph.erase_node(node)
                signature.input_specs.remove(spec)
                del program.constants[spec.target]
        for part in _graphs(program.graph_module) if cleared else ():
            part.recompile()
        return only_source(sources)

    def _source(self, x: Generator) -> Source:
        if _is_default(x):
            return DEFAULT
        if _identity(x) in self._seeded or _identity(x) not in self._sources:
            raise FuselineError(
                "the model draws from a torch.Generator that it makes or "
                "seeds in the call, which a program does not do again.\n"
                "Make and seed it outside, or draw the noise once and keep it in a buffer."
            )
        return self._sources[_identity(x)]


def _graphs(module: GraphModule) -> list[GraphModule]:
    return [x for x in module.modules() if isinstance(x, GraphModule)]


def _operators(module: GraphModule) -> list[Node]:
    nodes = (x for part in _graphs(module) for x in part.graph.nodes)
    return [x for x in nodes if isinstance(x.target, OpOverload)]


@cache
def _generator_parameters(op: OpOverload) -> list[str]:
    return [x.name for x in op._schema.arguments if "Generator" in str(x.type)]


def _clear(node: Node) -> bool:
    """Takes the operator's generator away, and tells whether it had one."""
    op: Any = node.target
    if not (own := _generator_parameters(op)):
        return False
    names = [x.name for x in op._schema.arguments]
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    if all(given.get(name) is None for name in own):
        return False
    if op.namespace != "aten":
        raise FuselineError(
            f"cannot compile {origin_of(node)}: only PyTorch's own operators can be given a "
            "torch.Generator. Draw without one."
        )
    node.target = without_generator(op)
    node.kwargs = {name: x for name, x in node.kwargs.items() if name not in own}
    node.args = tuple(None if name in own else given[name] for name in names[: len(node.args)])
    return True
