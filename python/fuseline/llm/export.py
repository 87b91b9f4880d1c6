"""One export of a transformers model, with its attention turned into our cached operator."""

from collections.abc import Callable, Iterator, Mapping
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
from fuseline.compiler.frontend.size_cases import ExportedMethod
from fuseline.compiler.ops.registry import lowerings
from fuseline.errors import FuselineError
from fuseline.llm.limits import blaming, check_attention, check_windows

STEP_ROWS = 16  # of `decode`. Every program has as many, so that all fuse and round alike.
PREFIXES = {"model": "", "draft": "draft."}  # of the methods and the states of each role


@dataclass
class _Trace:
    positions: Tensor
    count: Tensor
    slots: Tensor
    capacity: list[int]
    prefix: str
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
    scale = q.shape[3] ** -0.5 if scaling is None else scaling
    cache = f"{trace.prefix}cache{len(trace.windows)}", trace.capacity
    trace.windows.append(sliding_window)
    mixed = torch.ops.fuseline.cached_attention(
        q, k, v, trace.positions, trace.count, trace.slots, *cache, scale, sliding_window, softcap
    )
    return mixed.transpose(1, 2), None


def _last_only(_head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    last = (_trace.get().count.long() - 1).clamp(min=0)[:, None, None]
    return args[0].gather(1, last.expand(-1, 1, args[0].shape[2]))


class _LastLogits(nn.Module):
    """Runs `ids[batch, token]` at `positions`, for the logits after `count[batch]` of them."""

    def __init__(self, role: str, model: Any, capacity: list[int]) -> None:
        super().__init__()
        self.role, self.capacity = role, capacity
        self.add_module(role, model)

    def forward(self, ids: Tensor, positions: Tensor, count: Tensor, slots: Tensor) -> Tensor:
        for size, same in (
            *((positions.shape[0], x.shape[0]) for x in (count, slots)),
            *zip(ids.shape, positions.shape, strict=True),
        ):
            torch._check(size == same)
        model, trace = (
            getattr(self, self.role),
            _Trace(positions, count, slots, self.capacity, PREFIXES[self.role]),
        )
        token = _trace.set(trace)
        try:
            result = model(input_ids=ids, position_ids=positions, use_cache=False)
        finally:
            _trace.reset(token)
        check_windows(model.config.get_text_config(), trace.windows, self.capacity[1])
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


def export_models(
    models: Mapping[str, Any],
    max_batch: int,
    max_length: int,
    chunk: int,
    dtype: torch.dtype | None,
) -> ExportedModel:
    """For each role, a graph from (ids, positions, count, slots) to logits, at any batch."""
    lowerings()  # defines the operator
    # The methods have their own bounds. With a narrow one here, export would take a size as known.
    batch = {0: Dim("batch", min=1, max=max(max_batch, STEP_ROWS))}
    tokens = {**batch, 1: Dim("tokens", min=1, max=max(chunk, 4))}
    parameters, methods = Parameters(named_tensors(nn.ModuleDict(models))), {}
    for role, model in models.items():
        with (
            blaming(model),
            attending_with(model, registered("fuseline", _attention)),
            model.get_output_embeddings().register_forward_pre_hook(_last_only),
        ):
            module: nn.Module = _LastLogits(role, model, [max_batch, max_length])
            casts = dtype not in (None, model.dtype)
            narrowed = MixedPrecision(module, dtype, (), torch.float32) if dtype and casts else None
            if narrowed:
                parameters.add_casts(module := narrowed.module)
            shapes, device = ((2, 3), (2, 3), (2,), (2,)), next(model.parameters()).device
            args = tuple(torch.ones(x, dtype=torch.int32, device=device) for x in shapes)
            call = narrowed.wrap(module) if narrowed else module
            method = Method(call, args, {}, (tokens, tokens, batch, batch))
            (exported,) = Exporter(module, [method]).exported
        methods[role] = ExportedMethod(exported, two_is_meant=False)
    return ExportedModel(methods, parameters)


def vocabulary_of(model: ExportedModel, role: str) -> int:
    *_, logits = model.methods[role].general.program.graph.output_node().args[0]
    return int(logits.meta["val"].shape[1])
