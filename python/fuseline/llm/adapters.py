"""The places at which transformers' models hand their layers over to a `Step`."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.activations import ACT2FN

from fuseline.compiler.frontend import experts
from fuseline.errors import FuselineError
from fuseline.llm.limits import check_attention, rotary_switch, span_of_layer, text_config
from fuseline.llm.step import (
    Reading,
    Scoring,
    Step,
    current_step,
    layers_of,
    replacing,
    source_files,
)

ATTENTION = "fuseline"


def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    step = current_step()
    assert step is not None
    is_own = check_attention(module, attention_mask, others)
    if not is_own and not step.has_source:
        raise FuselineError("its attention is not causal.")
    if is_own and not step.is_length(k.shape[2]):
        raise FuselineError("its causal attention has other keys than its tokens'.")
    scale = q.shape[3] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale, softcap, position_bias, None, None, s_aux)
    if is_own:
        window, chunk = span_of_layer(module, step.layers, sliding_window, step.reading.max_length)
        mixed = step.attend(q, k, v, scoring._replace(window=window, chunk=chunk))
    elif s_aux is None:
        return step.recall(q, k, v, scoring), None
    else:
        raise FuselineError("its cross-attention has sinks.")
    step.layers += 1
    return mixed, None


def _convolution(
    step: Step,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    y = step.convolve(x.mT.to(weight.dtype), weight)
    y = y if bias is None else y + bias
    mixed: Tensor = y if activation is None else ACT2FN[activation](y)
    return mixed.to(x.dtype).mT


def _delta_rule(
    step: Step,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    if (group := value.shape[2] // key.shape[2]) > 1:  # Older transformers repeats them itself.
        query, key = (x.repeat_interleave(group, dim=2) for x in (query, key))
    wide = (x.float() for x in (query, key, value, g, beta))
    mixed = step.recur(*wide, unit=use_qk_l2norm_in_kernel) * query.shape[3] ** -0.5
    return mixed.to(query.dtype), None


def _state_space(
    step: Step,
    x: Tensor,
    dt: Tensor,
    rates: Tensor,
    into: Tensor,
    out_of: Tensor,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0, math.inf),
    **others: Any,
) -> Tensor:
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    dt = nn.functional.softplus(dt) if dt_softplus else dt
    if tuple(dt_limit) != (0, math.inf) or not dt_softplus:  # Mamba's decode step has no limit.
        dt = dt.where(step.is_reply()[..., None], dt.clamp(*dt_limit))
    dt = dt.float()
    x, shape = x.float(), (-1, -1, -1, x.shape[2] // into.shape[2], -1)
    q, k = (y.float()[:, :, :, None].expand(shape).flatten(2, 3) for y in (out_of, into))
    mixed = step.recur(q, k, x * dt[..., None], rates.float() * dt, None)
    skip: Tensor | None = others.get("D")
    return mixed if skip is None else mixed + skip.float()[:, None] * x


# The functions that transformers lets a library of kernels replace, by their names in its models.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _state_space,
}


def _in_a_step(ours: Callable[..., Any], theirs: Callable[..., Any], /, *a: Any, **k: Any) -> Any:
    if (step := current_step()) is None:
        return theirs(*a, **k)
    result = ours(step, *a, **k)
    step.layers += 1
    return result


class _LastPosition(TorchFunctionMode):
    """A rotary embedding takes the largest of its positions for the end of the text."""

    def __init__(self, positions: Tensor, last: int) -> None:
        super().__init__()
        self._positions, self._last = positions, last

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_of_all = func in (torch.max, Tensor.max) and len(args) == 1 and not kwargs
        if is_of_all and args[0] is self._positions:
            return self._last
        return func(*args, **(kwargs or {}))


def _at_length(rotary: Any, length: int) -> Any:
    """A copy of a rotary embedding that keeps the frequencies and the scale of such a text."""
    fixed = copy.deepcopy(rotary, {id(rotary.config): rotary.config})
    device = rotary.inv_freq.device
    fixed(torch.zeros(1, device=device), torch.full((1, 1), length - 1, device=device))
    fixed.rope_type = "default"

    def tables(x: Tensor, position_ids: Tensor) -> Any:
        with _LastPosition(position_ids, length - 1):
            return fixed(x, position_ids)

    return tables


def _rotary(
    short: Any, long: Any, switch: int, x: Tensor, position_ids: Tensor
) -> tuple[Tensor, ...]:
    step = current_step()
    assert step is not None
    tables: tuple[Tensor, ...] = short(x, position_ids)
    if switch >= step.reading.max_length:
        return tables
    is_long = step.is_long(switch)[..., None]
    return tuple(a.where(is_long, b) for a, b in zip(long(x, position_ids), tables, strict=True))


@contextmanager
def attending_with(model: Any, name: str) -> Iterator[None]:
    configs = {id(x.config): x.config for x in model.modules() if hasattr(x, "config")}.values()
    with ExitStack() as stack:
        for config in configs:
            stack.enter_context(replacing(config, "_attn_implementation_internal", name))
        yield


def _embedded(_module: nn.Module, _args: Any, own: Tensor) -> Tensor:
    step = current_step()
    return step.embedded(own, 0) if step and step.reading.embeds else own


def _stacked(part: int, _layer: nn.Module, _args: Any, hidden: Tensor) -> Tensor:
    step = current_step()
    return hidden + step.embedded(torch.zeros_like(hidden), part) if step else hidden


def _last(_head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    return step.last(args[0]) if (step := current_step()) else args[0]


@contextmanager
def adapted(model: Any, reading: Reading) -> Iterator[None]:
    """Meanwhile the model runs only in a `Step`."""
    transformers.AttentionInterface.register(ATTENTION, _attention)
    with ExitStack() as stack:
        stack.enter_context(attending_with(model, ATTENTION))
        stack.enter_context(experts.gathering(model))
        stack.enter_context(model.get_output_embeddings().register_forward_pre_hook(_last))
        if not model.config.is_encoder_decoder:
            stack.enter_context(model.get_input_embeddings().register_forward_hook(_embedded))
        for part, layer in zip(range(1, reading.parts), layers_of(model), strict=False):
            stack.enter_context(layer.register_forward_hook(partial(_stacked, part)))
        for file in source_files(model):
            for name in _FUNCTIONS.keys() & vars(file).keys():
                ours = partial(_in_a_step, _FUNCTIONS[name], getattr(file, name))
                stack.enter_context(replacing(file, name, ours))
        for part in [*model.modules()]:
            if getattr(part, "rope_type", None) in ("dynamic", "longrope"):
                switch = rotary_switch(text_config(model))
                assert switch is not None
                short, long = _at_length(part, 1), _at_length(part, switch + 1)
                stack.enter_context(
                    replacing(part, "forward", partial(_rotary, short, long, switch))
                )
        yield
