"""What a model must be like for a cache of keys and values to hold all that it remembers.

Each check raises with the reason. A model that slipped through would give wrong tokens.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.graph import Graph, HostCall, Loop, Streaming, Template, Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ops.attention import Attention
from fuseline.compiler.ops.matmul import Matmul
from fuseline.errors import FuselineError

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")
# Arguments of an attention function that do not bear on its result.
_BYSTANDERS = {
    *("position_ids", "cache_position", "use_cache", "past_key_values", "encoder_hidden_states"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
}


@contextmanager
def blaming(model: Any) -> Iterator[None]:
    try:
        yield
    except FuselineError as error:
        raise FuselineError(f"cannot generate with {type(model).__name__}: {error}") from error


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module) or not hasattr(model, "get_output_embeddings"):
        raise FuselineError("it is not a transformers model, nor the name of one.")
    config = model.config.get_text_config()  # type: ignore[operator,union-attr]
    if getattr(model.config, "is_encoder_decoder", False):
        raise FuselineError("it is an encoder-decoder model, not a causal language model.")
    if model.get_output_embeddings() is None:  # type: ignore[operator]
        raise FuselineError("it has no language model head. Load it with AutoModelForCausalLM.")
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES):
        raise FuselineError(f"it has layers of type {others}, and only attention has a cache.")
    if getattr(config, "alibi", False) or not getattr(model, "_supports_attention_backend", False):
        raise FuselineError(
            "it does not use transformers' attention interface alone: it may have no attention, "
            "or add biases of its own such as ALiBi."
        )
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope, *(x for x in rope.values() if isinstance(x, dict))]:
        if (kind := parameters.get("rope_type")) in _LENGTH_DEPENDENT_ROPE:
            raise FuselineError(
                f"its rotary embedding (rope_type '{kind}') changes with the length."
            )


def check_attention(
    module: nn.Module, mask: torch.Tensor | None, arguments: dict[str, Any]
) -> None:
    if mask is not None:
        raise FuselineError("it builds an attention mask of its own.")
    causal = arguments.pop("is_causal", None)
    if not (getattr(module, "is_causal", True) if causal is None else causal):
        raise FuselineError("its attention is not causal.")
    if arguments.pop("dropout", 0):
        raise FuselineError("it is in training mode, where dropout is random. Call model.eval().")
    if arguments.get("s_aux") is not None:
        raise FuselineError("it has attention sinks.")
    if unknown := sorted(k for k, x in arguments.items() if x is not None and k not in _BYSTANDERS):
        raise FuselineError(f"its attention takes {unknown}, which we do not know how to apply.")


def check_windows(config: Any, windows: list[int | None], max_length: int) -> None:
    """A model may give its window to the mask alone, which we never build."""
    if not windows:
        raise FuselineError("it has no attention layers that use transformers' interface.")
    window = getattr(config, "sliding_window", None) or getattr(
        config, "attention_chunk_size", None
    )
    types = getattr(config, "layer_types", None) or ["sliding_attention"] * len(windows)
    missed = (
        kind != "full_attention" and not given for kind, given in zip(types, windows, strict=False)
    )
    if window and window < max_length and any(missed):
        raise FuselineError(
            f"it limits attention to {window} tokens by a mask. Use max_length={window} or less."
        )


def _involves(size: Index, tokens: Index) -> bool:
    return any(part == tokens for part in ix.walk(size))


def _mixes(value: Value, tokens: Index) -> bool:
    op = value.op
    if any(_involves(size, tokens) and size % tokens != 0 for size in value.shape):
        return True  # shifted or padded along the tokens
    if isinstance(op, Loop):
        spans = (x.attr[1] for x in sc.walk([op.body]) if x.op in ("fold", "reduce"))
        return any(_involves(var.extent, tokens) for over in spans for var in over)
    if isinstance(op, Matmul):
        return _involves(value.inputs[0].shape[2], tokens)
    if isinstance(op, Streaming):
        return _involves(value.inputs[0].shape[1], tokens)
    return isinstance(op, Template) and not (isinstance(op, Attention) and op.cached)


def _numbers_tokens(value: Value, tokens: Index) -> bool:
    """Whether it is like `arange(tokens)`, which in a program starts again with each step."""
    if not isinstance(value.op, Loop):
        return False
    indices = (x.indices[0] for x in sc.walk([value.op.body]) if x.op == "index")
    return any(_involves(var.extent, tokens) for index in indices for var in ix.variables(index))


def check_graph(graph: Graph) -> None:
    """Tokens meet only in cached attention and take our positions. PyTorch is not needed."""
    ids = graph.inputs[0]
    from_ids, from_numbering = {ids}, set[Value]()
    for value in graph.nodes():
        if isinstance(value.op, HostCall):
            raise FuselineError(f"{value.origin} has no kernel.")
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
