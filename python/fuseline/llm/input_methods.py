"""The methods that take a source, a picture or embeddings, and leave state for the steps."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from fuseline.compiler.frontend.program_importer import ProgramImporter
from fuseline.compiler.frontend.size_cases import ExportedMethod
from fuseline.compiler.frontend.specializations import find_specializations
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, scatter
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Graph, Input, State, Value
from fuseline.compiler.ir.index import Index, Shape, Symbol
from fuseline.compiler.ir.module import Method
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.cached_attention import MEMORY_LENGTHS
from fuseline.compiler.ops.constants import filled
from fuseline.compiler.ops.joining import pad
from fuseline.compiler.ops.packed_tokens import GIVEN
from fuseline.compiler.ops.pointwise import convert
from fuseline.compiler.ops.registry import Result
from fuseline.compiler.ops.views import reshape
from fuseline.errors import FuselineError
from fuseline.llm.limits import check_native
from fuseline.llm.methods import input_of

States = Mapping[str, Value]


def states_of(graph: Graph) -> States:
    return {x.op.name: x for x in graph.nodes() if isinstance(x.op, State)}


def _written(old: Value, new: Value, place: Value) -> Value:
    """From `place` on, along the first axis."""
    new = convert(new, old.dtype)

    def put(n: Index, *i: Index) -> tuple[Shape, Scalar, Scalar]:
        row, in_range = sc.lookup(at(place, 0) + sc.of_index(n, place.dtype), old.shape[0])
        return (row, *i), at(new, n, *i), in_range

    return scatter(old, new.shape, put)


def _keeping(graph: Graph, names: Iterable[str], news: Mapping[Value, Value]) -> Graph:
    check_native(graph)
    if graph.updates:
        raise FuselineError("its encoder has state, or draws random numbers.")
    for x, name in zip(graph.inputs, names, strict=True):
        assert isinstance(x.op, Input)
        x.op = replace(x.op, name=name)
    place = input_of("place", (1,))
    updates = {old: _written(old, new, place) for old, new in news.items()}
    return Graph([*graph.inputs, place], [], updates, graph.requires, graph.effects)


def encode_method(
    importer: ProgramImporter, exported: ExportedMethod, names: list[str], states: States
) -> Method:
    found = find_specializations(importer, exported)
    for part in found:
        outputs = part.graph.outputs
        kept = (f"memory{n // 2}.{('keys', 'values')[n % 2]}" for n in range(len(outputs)))
        news = {states[name]: x for name, x in zip(kept, outputs, strict=True)}
        if MEMORY_LENGTHS in states:
            news[states[MEMORY_LENGTHS]] = filled(Result((1,), DType.INT32), outputs[0].shape[2])
        part.graph = _keeping(part.graph, names, news)
    return Method(found, bounds=exported.bounds())


def picture_method(
    importer: ProgramImporter, exported: ExportedMethod, names: list[str], states: States
) -> Method:
    found = find_specializations(importer, exported)
    for part in found:
        part.graph = _keeping(part.graph, names, {states[GIVEN]: part.graph.outputs[0]})
    return Method(found, bounds=exported.bounds())


def embed_method(states: States, chunk: int) -> Method:
    rows, (_, parts, size) = Symbol("s0", 1, chunk), states[GIVEN].shape
    given = input_of(name := "inputs_embeds", (rows, size), DType.FLOAT32)
    new = pad(reshape(given, (rows, 1, size)), (rows, parts, size))
    return Method.of(_keeping(Graph([given], []), [name], {states[GIVEN]: new}))
