"""The exports of a transformers model: its step, and what encodes its other inputs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from fuseline.compiler.frontend.example_tensors import ExampleTensors
from fuseline.compiler.frontend.export import Exported, Exporter, Failed, Method, as_module
from fuseline.compiler.frontend.finite_checks import AssumingFinite
from fuseline.compiler.frontend.mixed_precision import MixedPrecision
from fuseline.compiler.frontend.parameters import Parameters
from fuseline.compiler.frontend.size_cases import ExportedMethod, export_cases
from fuseline.compiler.frontend.size_one import Axis, symbol_of, tensor_arguments
from fuseline.compiler.ops.packed_tokens import LONG, REPLYING
from fuseline.compiler.ops.registry import lowerings
from fuseline.errors import FuselineError
from fuseline.llm import encoders
from fuseline.llm.adapters import adapted
from fuseline.llm.encoders import Inputs
from fuseline.llm.pictures import Pictures
from fuseline.llm.step import Reading, Scoring, Step

STEP_ROWS = 16  # of `decode`. Every program has as many, so that all fuse and round alike.
PREFIXES = {"model": "", "draft": "draft."}  # of the methods and the states of each role
_TOKENS = 6  # of the example. A source has fewer, so that cross-attention shows.


@dataclass(frozen=True)
class Sizes:
    max_batch: int
    max_length: int
    chunk: int
    max_beams: int = 1

    @property
    def slots(self) -> int:
        return self.max_batch * self.max_beams

    @property
    def rows(self) -> int:
        """The most of a decode step."""
        return max(self.slots, STEP_ROWS)


@dataclass(frozen=True)
class _Memory:
    """Of an encoder's result."""

    length: int
    varies: bool


class _TracedStep(Step):
    def __init__(
        self,
        reading: Reading,
        inputs: Sequence[Tensor],
        prefix: str,
        sizes: Sizes,
        memory: _Memory | None,
    ) -> None:
        ids, positions, self._count, slots, self._ahead = inputs
        super().__init__(reading, ids, positions)
        self._rows, self._prefix, self._sizes = (positions, self._count, slots), prefix, sizes
        self._memory, self._memories = memory, 0
        self.states: list[Tensor] = []

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        cache = f"{self._prefix}cache{self.layers}", [self._sizes.slots, self._sizes.max_length]
        ahead = self._ahead if self.reading.blocks else None
        mixed: Tensor = torch.ops.fuseline.cached_attention(
            q, k, v, *self._rows, *cache, *scoring, ahead
        )
        return mixed

    def recall(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        assert self._memory is not None
        memory = f"memory{self._memories}", [self._sizes.max_batch, self._memory.length]
        self._memories += 1
        mixed: Tensor = torch.ops.fuseline.memory_attention(
            q, k, v, *self._rows, *memory, *scoring[:3], self._memory.varies
        )
        return mixed

    def _keeping(self, operator: Callable[..., tuple[Tensor, Tensor]], *args: Any) -> Tensor:
        name = f"{self._prefix}state{self.layers}"
        result, state = operator(*args, *self._rows, name, self._sizes.slots)
        self.states.append(state)
        return result

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._keeping(torch.ops.fuseline.short_convolution, x, weight)

    def recur(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        decay: Tensor,
        beta: Tensor | None,
        *,
        unit: bool = False,
    ) -> Tensor:
        return self._keeping(torch.ops.fuseline.linear_attention, q, k, v, decay, beta, unit)

    def embedded(self, own: Tensor, part: int) -> Tensor:
        capacity = [self._sizes.max_batch * self._sizes.max_length, self.reading.parts]
        given: Tensor = torch.ops.fuseline.given_embeddings(own, self.ids, capacity, part)
        return given

    def offsets(self) -> Tensor:
        capacity = [self._sizes.max_batch, self._sizes.max_length]
        offsets: Tensor = torch.ops.fuseline.position_offsets(*self._rows, capacity)
        return offsets

    def last(self, hidden: Tensor) -> Tensor:
        last: Tensor = torch.ops.fuseline.last_tokens(hidden, self._count)
        return last

    def _in_mode(self, mode: int) -> Tensor:
        holds: Tensor = torch.ops.fuseline.in_mode(*self._rows, self._sizes.max_batch, mode)
        return holds

    def is_long(self, switch: int) -> Tensor:
        return self._in_mode(LONG)

    def is_reply(self) -> Tensor:
        return self._in_mode(REPLYING)


class _MemoryStep(Step):
    """It only takes the keys and values that the decoder makes of the encoder's result."""

    def __init__(self, reading: Reading, ids: Tensor) -> None:
        super().__init__(reading, ids, ids)
        self.memories: list[Tensor] = []

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        return v.new_zeros((1, q.shape[2], q.shape[1], v.shape[3]))

    def recall(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        self.memories += k, v
        return self.attend(q, k, v, scoring)


class ModelExporter:
    """Exports the parts of one model, in `dtype`."""

    def __init__(
        self, role: str, root: nn.Module, parameters: Parameters, dtype: torch.dtype | None
    ) -> None:
        """`root` has the model under the name of its role, and may have a `preprocess`."""
        lowerings()  # defines the operators
        self._role, self._mixed = role, None
        if dtype and dtype != getattr(root, role).dtype:
            kept = ["preprocess"] if hasattr(root, "preprocess") else []
            self._mixed = MixedPrecision(root, dtype, kept, torch.float32)
            parameters.add_casts(root := self._mixed.module)
        self._root, self._model = root, getattr(root, role)
        self._memory: _Memory | None = None

    def _narrowed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._mixed.wrap(function) if self._mixed else function

    def _on(self, inputs: Inputs, function: Callable[..., Any]) -> ExportedMethod:
        """`function` takes their tensors as a list."""
        dims = ([inputs.dims.get(name) for name in inputs.tensors],) if inputs.dims else None
        tensors = ExampleTensors.of(as_module(function), ([*inputs.tensors.values()],), {}, dims)

        def method(x: ExampleTensors) -> Method:
            return Method(function, x.args, x.kwargs, x.dynamic_shapes, bool(x.dims_by_axis()))

        def again(sizes: Mapping[Axis, int], static: set[Axis]) -> Exported | Failed:
            return exporter.again(method(tensors.resized(sizes, static)))

        exporter = Exporter(self._root, [method(tensors)])
        return export_cases(exporter.exported[0], tensors.dims_by_axis(), again, two_is_meant=False)

    def encoder(self, inputs: Inputs, reading: Reading) -> ExportedMethod:
        """From a source to the keys and values of each cross-attention."""
        model = self._model

        def memories(given: dict[str, Tensor], masked: bool) -> list[Tensor]:
            if masked:
                given = {"attention_mask": torch.ones_like(given["input_ids"])} | given
            encoded = encoders.encode(model, given)
            ids = torch.zeros((1, 2), dtype=torch.int64, device=encoded[0].device)
            with adapted(model, reading):
                (step := _MemoryStep(replace(reading, renumbers=False), ids)).logits(model, encoded)
            return step.memories

        def function(masked: bool, tensors: list[Tensor]) -> Any:
            preprocess = getattr(self._root, "preprocess", None)
            with self._assumptions():
                given = encoders.prepared(preprocess, model, inputs.named(tensors))
                return self._narrowed(partial(memories, masked=masked))(given)

        try:
            method = self._on(inputs, partial(function, False))
        except FuselineError:
            if [*inputs.tensors] != ["input_ids"]:
                raise
            # Some encoders make their own mask only outside a trace. Others are faster with none.
            method = self._on(inputs, partial(function, True))
        program = method.general.program
        length = _results(method)[0].shape[2]
        if varies := isinstance(length, torch.SymInt):
            shapes = zip(inputs.tensors, tensor_arguments(program), strict=True)
            sizes: Any = (
                (x.shape[d], dim) for n, x in shapes for d, dim in inputs.dims.get(n, {}).items()
            )
            length = length.node.expr.subs({size.node.expr: dim.max for size, dim in sizes})
        self._memory = _Memory(int(length), varies)
        return method

    def _assumptions(self) -> AbstractContextManager[Any]:
        """In float16 some models look for an overflow, which the trial shows as well."""
        return AssumingFinite() if self._model.dtype is torch.float16 else nullcontext()

    def picture(self, pictures: Pictures, max_length: int) -> ExportedMethod:
        """From one picture to its tokens' features."""
        inputs = pictures.of_method(max_length)

        def function(tensors: list[Tensor]) -> Tensor:
            return pictures.traced(self._model, inputs.named(tensors))

        return self._on(inputs, self._narrowed(function))

    def _step(
        self, reading: Reading, sizes: Sizes, encoded: Any, inputs: list[Tensor]
    ) -> list[Tensor]:
        model = self._model
        if encoded:
            kind, width = encoded
            hidden = torch.zeros((1, 2, width), dtype=model.dtype, device=inputs[0].device)
            encoded = kind(last_hidden_state=hidden)
        step = _TracedStep(reading, inputs, PREFIXES[self._role], sizes, self._memory)
        logits = step.logits(model, encoded)
        if step.is_length(logits.shape[0]):
            raise FuselineError("it does not compute its logits with its output embeddings.")
        return [logits, *step.states]

    def step(
        self, reading: Reading, sizes: Sizes, encoded: tuple[type, int] | None
    ) -> ExportedMethod:
        """From (ids, positions, count, slots, ahead) to each row's logits, and the new states.

        `encoded` is the class and the width of the encoder's result, if there is one.
        """
        # The methods have their own bounds. With a narrow one here, export would take it as known.
        rows = {0: Dim("rows", min=1, max=sizes.rows)}
        tokens = {1: Dim("tokens", min=1, max=max(sizes.max_batch * sizes.chunk, sizes.rows))}
        device = next(self._model.parameters()).device
        shapes = (1, _TOKENS), (1, _TOKENS), (2,), (2,), (1, _TOKENS)
        args = [torch.ones(x, dtype=torch.int32, device=device) for x in shapes]
        narrowed = self._narrowed(partial(self._step, reading, sizes, encoded))

        def function(inputs: list[Tensor]) -> Any:
            with self._assumptions():
                return narrowed(inputs)

        with adapted(self._model, reading):
            dims = ([tokens, tokens, rows, rows, tokens],)
            method = Method(function, (args,), {}, dims, checks_guards=True)
            (exported,) = Exporter(self._root, [method]).exported
        if symbol_of(tensor_arguments(exported.program)[0].shape[1]) is None:
            raise FuselineError("it mixes tokens in a Python loop, of which we keep no state.")
        return ExportedMethod(exported, two_is_meant=False)


def _results(method: ExportedMethod) -> list[Any]:
    return [x.meta["val"] for x in method.general.program.graph.output_node().args[0]]


def vocabulary_of(step: ExportedMethod) -> int:
    return int(_results(step)[0].shape[1])


def most_tokens(step: ExportedMethod) -> int:
    """Of a step, as far as the model took one way."""
    tokens: Any = tensor_arguments(step.general.program)[0].shape[1]
    return int(tokens.node.shape_env.var_to_range[tokens.node.expr].upper)


def is_recurrent(step: ExportedMethod) -> bool:
    return len(_results(step)) > 1
