"""The methods of a language model's program, as docs/format.md describes them."""

from collections.abc import Callable
from functools import partial

from fuseline.compiler.frontend.capture import ExportedModel
from fuseline.compiler.frontend.fx_importer import Matcher
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop, scatter
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Graph, Input, Origin, Scatter, State, Value, originating
from fuseline.compiler.ir.index import Index, Shape, Symbol
from fuseline.compiler.ir.module import Method, Module
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.constants import filled
from fuseline.compiler.ops.registry import Result
from fuseline.compiler.ops.views import narrow, reshape
from fuseline.format.flat import FORWARD
from fuseline.llm import sampling
from fuseline.llm.limits import check_graph
from fuseline.llm.processing import process


def _input(name: str, shape: Shape, dtype: DType = DType.INT32) -> Value:
    return Value(Input(name), (), shape, dtype)


def _state(name: str, shape: Shape, dtype: DType, *, visible: bool = False) -> Value:
    return Value(State(name, None, visible), (), shape, dtype)


class Methods:
    """The model is read once for each method, with the sizes that the method fixes."""

    def __init__(
        self,
        model: ExportedModel,
        matcher: Matcher | None,
        max_batch: int,
        max_length: int,
        chunk: int,
    ) -> None:
        self._importer = model.importers(matcher)[FORWARD]
        self._rows: Index = Symbol("s0", 1, max_batch) if max_batch > 1 else 1
        self._prefill = self._importer.graph({(0, 0): self._rows, (0, 1): Symbol("s1", 1, chunk)})
        check_graph(self._prefill)
        vocabulary = ix.upper(self._prefill.outputs[0].shape[1])
        self._token = _state("token", (max_batch,), DType.INT32)
        self._position = _state("position", (max_batch,), DType.INT32)
        self._logits = _state("logits", (max_batch, vocabulary), DType.FLOAT32)
        self._log = _state("log", (max_batch, max_length), DType.INT32, visible=True)
        self._settings = _state("settings", (3,), DType.FLOAT32)
        self._seed = _state("seed", (1,), DType.INT64)

    def all(self) -> Module:
        graphs = {"decode": self._decode(1), "prefill": self._run_prompt()}
        if self._rows != 1:
            graphs["decode_batch"] = self._decode(self._rows)
        sample = partial(
            sampling.sample, settings=self._settings, seed=self._seed, position=self._position
        )
        for name, choose in (("greedy", sampling.greedy), ("sample", sample)):
            with originating(Origin(f"fuseline.{name}")):
                graphs[name] = self._choose(choose)
        with originating(Origin("fuseline.process")):
            graphs["process"] = Graph([], [], process(self._logits, self._token, self._position))
        given = [_input("settings", (3,), DType.FLOAT32), _input("seed", (1,), DType.INT64)]
        graphs["configure"] = Graph(given, [], {self._settings: given[0], self._seed: given[1]})
        rows = [self._rows] if isinstance(self._rows, Symbol) else []
        scalars = dict.fromkeys(("decode_batch", "greedy", "sample"), rows)
        return Module(
            {name: Method.of(x, scalars=scalars.get(name, ())) for name, x in graphs.items()}
        )

    def _wire(
        self, graph: Graph, inputs: list[Value], ids: Value, positions: Value, count: Value
    ) -> Graph:
        """Feed the model's graph, and make its caches and its logits state."""
        graph.transform(dict(zip(graph.inputs, (ids, positions, count), strict=True)).get)
        (logits,) = graph.outputs
        appends = (value for value in graph.nodes() if isinstance(value.op, Scatter))
        updates = {x.inputs[0]: x for x in appends if isinstance(x.inputs[0].op, State)}

        def keep(b: Index, v: Index) -> tuple[Shape, Scalar, Scalar]:
            return (b, v), sc.cast(at(logits, b, v), DType.FLOAT32), at(count, b) > 0

        updates[self._logits] = scatter(self._logits, logits.shape, keep)
        return Graph(inputs, [], updates, graph.requires)

    def _run_prompt(self) -> Graph:
        shape = self._prefill.inputs[0].shape
        ids, start, count = (
            _input("ids", shape),
            _input("start", shape[:1]),
            _input("count", shape[:1]),
        )

        def position(b: Index, i: Index) -> Scalar:
            nearest = sc.apply("minimum", sc.of_index(i, DType.INT32), at(count, b) - 1)
            return sc.where(at(count, b) > 0, at(start, b) + nearest, 0)

        def last(b: Index) -> tuple[Shape, Scalar, Scalar]:
            return (b,), at(start, b) + at(count, b) - 1, at(count, b) > 0

        positions = loop(shape, DType.INT32, position)
        graph = self._wire(self._prefill, [ids, start, count], ids, positions, count)
        graph.updates[self._position] = scatter(self._position, shape[:1], last)
        return graph

    def _decode(self, rows: Index) -> Graph:
        graph = self._importer.graph({(0, 0): rows, (0, 1): 1})
        ids, positions = (
            reshape(narrow(x, 0, 0, rows), [rows, 1]) for x in (self._token, self._position)
        )
        return self._wire(graph, [], ids, positions, filled(Result((rows,), DType.INT32), 1))

    def _choose(self, choose: Callable[[Value], Value]) -> Graph:
        chosen = choose(narrow(self._logits, 0, 0, self._rows))

        def pick(b: Index) -> Scalar:
            return sc.where(sc.below(b, self._rows), sc.cast(at(chosen, b, 0), DType.INT32), 0)

        token = loop(self._token.shape, DType.INT32, pick)
        position = loop(token.shape, DType.INT32, lambda b: at(self._position, b) + 1)

        def record(b: Index) -> tuple[Shape, Scalar, Scalar]:
            slot, in_range = sc.lookup(at(position, b), self._log.shape[1])
            return (b, slot), at(token, b), in_range

        log = scatter(self._log, (self._rows,), record)
        updates = {self._log: log, self._token: token, self._position: position}
        return Graph([], [], updates)
