"""The methods that generate, as docs/format.md describes them."""

from collections.abc import Callable
from functools import partial

from fuseline.compiler.frontend.program_importer import ProgramImporter
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop, scatter, update
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Graph, Input, Origin, Scatter, State, Value, originating
from fuseline.compiler.ir.index import FewRows, Index, Shape, Symbol
from fuseline.compiler.ir.module import Method
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.constants import filled
from fuseline.compiler.ops.registry import Result
from fuseline.compiler.ops.views import narrow, replaced, reshape
from fuseline.llm import sampling
from fuseline.llm.export import PREFIXES, STEP_ROWS, Sizes
from fuseline.llm.limits import check_graph, check_sizes
from fuseline.llm.logprobs import normalize, report
from fuseline.llm.processing import process
from fuseline.llm.step import Reading


def input_of(name: str, shape: Shape, dtype: DType = DType.INT32) -> Value:
    return Value(Input(name), (), shape, dtype)


class _Methods:
    """Those of one role. The model is read once for each, with the sizes that it fixes."""

    def __init__(
        self, importer: ProgramImporter, prefix: str, sizes: Sizes, reading: Reading
    ) -> None:
        self._importer, self._prefix, self._sizes, self._reading = importer, prefix, sizes, reading
        max_batch, max_length, most = sizes.max_batch, sizes.max_length, sizes.rows
        self._few = FewRows("s0", 1, STEP_ROWS)
        self._rows = Symbol("s0", 1, most) if most > STEP_ROWS else self._few
        self._prompts = Symbol("s0", 1, max_batch) if max_batch > 1 else 1
        self._width = Symbol("s1", 1, sizes.chunk)
        self._prefill = self._read(self._prompts, self._width)
        check_graph(self._read(1, self._width) if max_batch > 1 else self._prefill)
        vocabulary = ix.upper(self._prefill.outputs[0].shape[1])
        self._token, self._position, self._slot = (
            self._state(name, (most,), DType.INT32) for name in ("token", "position", "slot")
        )
        self._logits = self._state("logits", (most, vocabulary), DType.FLOAT32)
        self._log = self._state("log", (max_batch, max_length), DType.INT32, visible=True)

    def _read(self, rows: Index, width: Index) -> Graph:
        graph = self._importer.graph({(0, 1): rows * width, (2, 0): rows})
        check_sizes(graph)
        return graph

    def _state(self, name: str, shape: Shape, dtype: DType, *, visible: bool = False) -> Value:
        return Value(State(self._prefix + name, None, visible), (), shape, dtype)

    def all(self) -> dict[str, Method]:
        slots = self._sizes.max_batch
        settings = self._state("sampling", (slots, 4), DType.FLOAT32)
        seed = self._state("seed", (slots, 2), DType.INT64)
        methods = {
            "decode": Method.of(self._decode(self._few), scalars=[self._few]),
            "prefill": Method.of(self._run_prompt()),
        }
        if self._sizes.slots > 1:
            methods["fork"] = self._fork(methods["decode"].graphs[0])
        by_rows = {} if self._rows is self._few else {"decode_batch": self._decode(self._rows)}
        sample = partial(
            sampling.sample, settings=settings, seed=seed, position=self._position, slot=self._slot
        )
        for name, choose in (("greedy", sampling.greedy), ("sample", sample)):
            with originating(Origin(f"fuseline.{name}")):
                by_rows[name] = self._choose(choose)
        if not self._prefix:
            states = self._logits, self._token, self._position, self._slot
            with originating(Origin("fuseline.process")):
                by_rows["process"] = Graph([], [], process(*states, self._rows, slots))
            with originating(Origin("fuseline.logprobs")):
                by_rows["normalize"] = Graph([], [], normalize(self._logits, self._rows))
                by_rows["report"] = Graph([], [], report(*states, self._rows, slots))
        methods |= {name: Method.of(x, scalars=[self._rows]) for name, x in by_rows.items()}
        return {self._prefix + name: method for name, method in methods.items()}

    def _wire(self, graph: Graph, inputs: list[Value], *fed: Value) -> Graph:
        """Feed the model's graph, and make its caches and its logits state."""
        graph.transform(dict(zip(graph.inputs, fed, strict=True)).get)
        count, logits = fed[2], graph.outputs[0]
        appends = (value for value in graph.nodes() if isinstance(value.op, Scatter))
        updates = {x.inputs[0]: x for x in appends if isinstance(x.inputs[0].op, State)}

        def keep(b: Index, v: Index) -> tuple[Shape, Scalar, Scalar]:
            return (b, v), sc.cast(at(logits, b, v), DType.FLOAT32), at(count, b) > 0

        updates[self._logits] = scatter(self._logits, logits.shape, keep)
        return Graph(inputs, [], updates, graph.requires, graph.effects)

    def _run_prompt(self) -> Graph:
        shape = self._prompts, self._width
        start, count, slot = (input_of(name, shape[:1]) for name in ("start", "count", "slot"))
        ids, ahead = input_of("ids", shape), input_of("ahead", shape)
        inputs = [ids, start, count, slot, *([ahead] if self._reading.blocks else [])]

        def position(b: Index, i: Index) -> Scalar:
            nearest = sc.apply("minimum", sc.of_index(i, DType.INT32), at(count, b) - 1)
            return sc.where(at(count, b) > 0, at(start, b) + nearest, 0)

        def last(b: Index) -> tuple[Shape, Scalar, Scalar]:
            return (b,), at(start, b) + at(count, b) - 1, at(count, b) > 0

        def own(b: Index) -> tuple[Shape, Scalar, Scalar]:
            return (b,), at(slot, b), at(count, b) > 0

        positions = loop(shape, DType.INT32, position)
        ids, positions, ahead = (reshape(x, (1, x.size)) for x in (ids, positions, ahead))
        graph = self._wire(self._prefill, inputs, ids, positions, count, slot, ahead)
        graph.updates[self._position] = scatter(self._position, shape[:1], last)
        graph.updates[self._slot] = scatter(self._slot, shape[:1], own)
        return graph

    def _decode(self, rows: Index) -> Graph:
        ids, positions, slots = (
            narrow(x, 0, 0, rows) for x in (self._token, self._position, self._slot)
        )
        count, ahead = (
            filled(Result((rows,), DType.INT32), 1),
            filled(Result((1, rows), ids.dtype), 0),
        )
        ids, positions = (reshape(x, (1, rows)) for x in (ids, positions))
        return self._wire(self._read(rows, 1), [], ids, positions, count, slots, ahead)

    def _fork(self, decode: Graph) -> Method:
        """All that a decode step keeps for a slot is copied to another."""
        pairs, length = Symbol("s0", 1, self._sizes.slots), Symbol("s1", 1, self._sizes.max_length)
        source, target = input_of("source", (pairs,)), input_of("target", (pairs,))

        def copied(old: Value) -> Value:
            assert isinstance(old.op, State)
            is_cache = old.op.name.endswith((".keys", ".values"))
            shape = replaced(old.shape, 2, length) if is_cache else old.shape

            def put(n: Index, *i: Index) -> tuple[Shape, Scalar, Scalar]:
                slots = (sc.clamped(at(x, n), old.shape[0]) for x in (target, source))
                return (next(slots), *i), at(old, next(slots), *i), sc.TRUE

            return update(old, (pairs, *shape[1:]), put)

        with originating(Origin("fuseline.fork")):
            updates = {x: copied(x) for x in decode.updates if x is not self._logits}
        return Method.of(Graph([source, target], [], updates), scalars=[length])

    def _choose(self, choose: Callable[[Value], Value]) -> Graph:
        chosen = choose(narrow(self._logits, 0, 0, self._rows))

        def pick(b: Index) -> Scalar:
            return sc.where(sc.below(b, self._rows), sc.cast(at(chosen, b, 0), DType.INT32), 0)

        token = loop(self._token.shape, DType.INT32, pick)
        position = loop(token.shape, DType.INT32, lambda b: at(self._position, b) + 1)

        def record(b: Index) -> tuple[Shape, Scalar, Scalar]:
            place, in_range = sc.lookup(at(position, b), self._log.shape[1])
            slot = sc.clamped(at(self._slot, b), self._log.shape[0])
            return (slot, place), at(token, b), in_range

        log = scatter(self._log, (self._rows,), record)
        updates = {self._log: log, self._token: token, self._position: position}
        return Graph([], [], updates)


def step_methods(
    importer: ProgramImporter, role: str, sizes: Sizes, reading: Reading
) -> dict[str, Method]:
    return _Methods(importer, PREFIXES[role], sizes, reading).all()
