"""What a model must be like for our caches and states to hold all that it remembers.

Each check raises with the reason. A model that slipped through would give wrong tokens.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb
from typing import Any

import numpy as np
import torch
from torch import nn

from fuseline.compiler.frontend import export_errors
from fuseline.compiler.frontend.size_domain import evaluate, symbols_in
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.graph import (
    ControlFlow,
    Graph,
    HostCall,
    Loop,
    Streaming,
    Template,
    Value,
)
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ops.matmul import Matmul
from fuseline.errors import FuselineError

_LAYER_TYPES = {
    *("full_attention", "sliding_attention", "chunked_attention", "attention"),
    *("linear_attention", "conv", "mamba", "hybrid", "mlp", "moe"),
}
# Arguments of an attention function that do not bear on its result.
_BYSTANDERS = {
    *("position_ids", "cache_position", "use_cache", "past_key_values", "cache"),
    "encoder_hidden_states",
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
}


def reason_of(error: FuselineError) -> str:
    """Export's advice on values that a trace lacks is for the author of a model."""
    cause = error.__cause__
    if cause is None or not export_errors.is_from_data(cause):
        return str(error)
    owners = (frame.f_locals.get("self") for frame, _ in walk_tb(cause.__traceback__))
    modules = [x for x in owners if isinstance(x, nn.Module)]
    place = export_errors.place_of(cause)
    if modules and any(name.endswith("_experts") for name in vars(modules[-1])):
        return (
            f"it loops in Python over the experts that its tokens choose{place}, and does not use "
            "transformers' interface for experts."
        )
    return f"it decides in Python by a tensor's values{place}, which a program has only as it runs."


@contextmanager
def blaming(model: Any) -> Iterator[None]:
    try:
        yield
    except FuselineError as error:
        name = type(model).__name__
        raise FuselineError(f"cannot generate with {name}: {reason_of(error)}") from error


def text_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module) or not hasattr(model, "get_output_embeddings"):
        raise FuselineError("it is not a transformers model, nor the name of one.")
    if model.get_output_embeddings() is None:  # type: ignore[operator]
        raise FuselineError("it has no language model head. Load it with AutoModelForCausalLM.")
    if others := sorted(set(getattr(text_config(model), "layer_types", None) or ()) - _LAYER_TYPES):
        raise FuselineError(f"it has layers of type {others}, whose cache we do not know.")


def rotary_switch(config: Any) -> int | None:
    """The length past which its rotary embedding is another."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = {"dynamic": "max_position_embeddings", "longrope": "original_max_position_embeddings"}
    if any(x.get("rope_type") in kinds for x in rope.values() if isinstance(x, dict)):
        raise FuselineError("the rotary embedding of some of its layers changes with the length.")
    name = kinds.get(rope.get("rope_type", ""))
    return (rope.get(name) or getattr(config, name)) if name else None


def switch_within(config: Any, max_length: int) -> int | None:
    switch = rotary_switch(config)
    if switch is None or switch >= max_length:
        return None
    if config.rope_parameters["rope_type"] == "dynamic":
        raise FuselineError(
            f"its rotary embedding (rope_type 'dynamic') changes with each token past {switch}. "
            f"Use max_length={switch} or less."
        )
    return switch


def check_attention(
    module: nn.Module, mask: torch.Tensor | None, arguments: dict[str, Any]
) -> bool:
    """Says whether it is causal."""
    if mask is not None:
        raise FuselineError("it builds an attention mask of its own.")
    causal = arguments.pop("is_causal", None)
    if arguments.pop("dropout", 0):
        raise FuselineError("it is in training mode, where dropout is random. Call model.eval().")
    if unknown := sorted(k for k, x in arguments.items() if x is not None and k not in _BYSTANDERS):
        raise FuselineError(f"its attention takes {unknown}, which we do not know how to apply.")
    return bool(getattr(module, "is_causal", True) if causal is None else causal)


def span_of_layer(
    module: Any, number: int, given: int | None, max_length: int
) -> tuple[int | None, int | None]:
    """The window and the chunk of an attention. A model may give them to the mask alone."""
    config, own = getattr(module, "config", None), getattr(module, "layer_idx", None)
    types = getattr(config, "layer_types", None)
    kind = types[number if own is None else own] if types else "sliding_attention"
    if kind == "chunked_attention":
        return given, config.attention_chunk_size  # type: ignore[union-attr]
    window = getattr(config, "sliding_window", None)
    if kind == "sliding_attention" and not given and window and window < max_length:
        raise FuselineError(
            f"it limits attention to {window} tokens by a mask. Use max_length={window} or less."
        )
    return given, None


def _involves(size: Index, tokens: Index) -> bool:
    return any(part == tokens for part in ix.walk(size))


def _mixes(value: Value, tokens: Index) -> bool:
    op = value.op
    if value.origin.operator.startswith("fuseline."):
        return False
    if any(_involves(size, tokens) and size % tokens != 0 for size in value.shape):
        return True  # shifted or padded along the tokens
    if isinstance(op, Loop):
        spans = (x.attr[1] for x in sc.walk([op.body]) if x.op in ("fold", "reduce"))
        return any(_involves(var.extent, tokens) for over in spans for var in over)
    if isinstance(op, Matmul):
        return _involves(value.inputs[0].shape[2], tokens)
    if isinstance(op, Streaming):
        return _involves(value.inputs[0].shape[1], tokens)
    return isinstance(op, Template | ControlFlow)


def _numbers_tokens(value: Value, tokens: Index) -> bool:
    """Whether it is like `arange(tokens)`, which in a program starts again with each step."""
    if not isinstance(value.op, Loop) or value.origin.operator.startswith("fuseline."):
        return False
    indices = (x.indices[0] for x in sc.walk([value.op.body]) if x.op == "index")
    return any(_involves(var.extent, tokens) for index in indices for var in ix.variables(index))


def check_sizes(graph: Graph) -> None:
    """What export assumed of a step's sizes must hold for all of them."""
    for holds, why in graph.requires:
        symbols = symbols_in(holds)
        ranges = np.meshgrid(*(np.arange(x.lo, x.hi + 1) for x in symbols), sparse=True)
        if np.min(evaluate(holds, dict(zip(symbols, ranges, strict=True)))) <= 0:
            raise FuselineError(f"it takes another way by the number of its tokens: {why}.")


def check_native(graph: Graph) -> None:
    for value in (x for x in graph.nodes() if isinstance(x.op, HostCall)):
        raise FuselineError(f"{value.origin} has no kernel.")


def check_graph(graph: Graph) -> None:
    """Tokens meet only in our own operators, and take our positions. PyTorch is not needed."""
    check_native(graph)
    ids = graph.inputs[0]
    from_ids, from_numbering = {ids}, set[Value]()
    for value in graph.nodes():
        if not from_ids.isdisjoint(value.inputs):
            from_ids.add(value)
            if _mixes(value, ids.shape[1]):
                raise FuselineError(
                    f"{value.origin} mixes tokens outside attention, with no cache."
                )
        elif _numbers_tokens(value, ids.shape[1]) or not from_numbering.isdisjoint(value.inputs):
            from_numbering.add(value)
            # An integer may only pick tokens out. A scale may set in too late for a trial to see.
            if value.dtype.is_float:
                raise FuselineError(
                    f"{value.origin} counts positions by itself, not by position_ids."
                )
