"""One export of a transformers model, with its attention turned into our cached operator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim

from fuseline.compiler.frontend.capture import ExportedModel
from fuseline.compiler.frontend.export import Exporter, Method
from fuseline.compiler.frontend.mixed_precision import MixedPrecision
from fuseline.compiler.frontend.parameters import Parameters, named_tensors
from fuseline.compiler.frontend.specializations import ExportedMethod
from fuseline.compiler.ops.registry import lowerings
from fuseline.errors import FuselineError
from fuseline.format.flat import FORWARD
from fuseline.llm.limits import check_attention, check_windows


@dataclass
class _Trace:
    positions: Tensor
    count: Tensor
    capacity: list[int]
    windows: list[int | None] = field(default_factory=list)  # of each layer so far


_trace: ContextVar[_Trace] = ContextVar("trace")


def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    check_attention(module, attention_mask, others)
    trace = _trace.get()
    cache, scale = f"cache{len(trace.windows)}", q.shape[3] ** -0.5 if scaling is None else scaling
    trace.windows.append(sliding_window)
    mixed = torch.ops.fuseline.cached_attention(
        q, k, v, trace.positions, trace.count, cache, trace.capacity, scale, sliding_window, softcap
    )
    return mixed.transpose(1, 2), None


def _last_only(_head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    last = (_trace.get().count.long() - 1).clamp(min=0)[:, None, None]
    return args[0].gather(1, last.expand(-1, 1, args[0].shape[2]))


class _LastLogits(nn.Module):
    """Runs `ids[batch, token]` at `positions`, for the logits after `count[batch]` of them."""

    def __init__(self, model: Any, capacity: list[int]) -> None:
        super().__init__()
        self.model, self.capacity = model, capacity

    def forward(self, ids: Tensor, positions: Tensor, count: Tensor) -> Tensor:
        for size, same in (
            (positions.shape[0], count.shape[0]),
            *zip(ids.shape, positions.shape, strict=True),
        ):
            torch._check(size == same)
        trace = _Trace(positions, count, self.capacity)
        token = _trace.set(trace)
        try:
            result = self.model(input_ids=ids, position_ids=positions, use_cache=False)
        finally:
            _trace.reset(token)
        check_windows(self.model.config.get_text_config(), trace.windows, self.capacity[1])
        logits: Tensor = result.logits
        if logits.shape[1] != 1:
            raise FuselineError("it does not compute its logits with its output embeddings.")
        return logits[:, 0]


def registered(name: str, attention: Callable[..., tuple[Tensor, None]]) -> str:
    transformers.AttentionInterface.register(name, attention)
    return name


@contextmanager
def attending_with(model: Any, name: str) -> Iterator[None]:
    configs = {id(x.config): x.config for x in model.modules() if hasattr(x, "config")}.values()
    before = [config._attn_implementation for config in configs]
    try:
        for config in configs:
            config._attn_implementation_internal = name
        yield
    finally:
        for config, implementation in zip(configs, before, strict=True):
            config._attn_implementation_internal = implementation


def export_model(
    model: Any, max_batch: int, max_length: int, chunk: int, dtype: torch.dtype | None
) -> ExportedModel:
    """A graph from (ids, positions, count) to logits, for any batch and up to `chunk` tokens."""
    lowerings()  # defines the operator
    # The methods have their own bounds. With a narrow one here, export would take a size as known.
    batch = {0: Dim("batch", min=1, max=max(max_batch, 4))} if max_batch > 1 else {}
    tokens = {**batch, 1: Dim("tokens", min=1, max=max(chunk, 4))}
    rows, device = min(max_batch, 2), next(model.parameters()).device
    shapes = ((rows, 3), (rows, 3), (rows,))
    args = tuple(torch.ones(shape, dtype=torch.int32, device=device) for shape in shapes)
    with (
        attending_with(model, registered("fuseline", _attention)),
        model.get_output_embeddings().register_forward_pre_hook(_last_only),
    ):
        module: nn.Module = _LastLogits(model, [max_batch, max_length])
        parameters = Parameters(named_tensors(module))
        narrowed = None if dtype is None else MixedPrecision(module, dtype, (), torch.float32)
        if narrowed:
            parameters.add_casts(module := narrowed.module)
        method = Method(
            narrowed.wrap(module) if narrowed else module, args, {}, (tokens, tokens, batch)
        )
        (exported,) = Exporter(module, [method]).exported
    return ExportedModel({FORWARD: ExportedMethod(exported, two_is_meant=False)}, parameters)


def vocabulary_of(model: ExportedModel) -> int:
    *_, logits = model.methods[FORWARD].general.program.graph.output_node().args[0]
    return int(logits.meta["val"].shape[1])
