"""A transformers config from a GGUF file's metadata.

transformers' own table passes over keys that change the logits, such as those of rope scaling.
Here each key of the architecture is taken as it is used, and any that remains is refused.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import transformers
from torch import Tensor

from fuseline.errors import FuselineError
from fuseline.llm.checkpoints.loader import some_of

Options = dict[str, Any]

_REQUIRED = object()
_BYSTANDERS = {"rope.scaling.finetuned", "tensor_data_layout"}
# A file has room for one end token, and often lacks that of a turn. llama.cpp goes by its text.
_END_TEXTS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>"),
    *("<|eot_id|>", "<|eom_id|>", "<end_of_turn>"),
}


class _Keys:
    def __init__(self, metadata: Mapping[str, Any], prefix: str, tensors: Collection[str]) -> None:
        self.prefix, self.tensors = prefix, tensors
        self.left = {k.removeprefix(prefix): x for k, x in metadata.items() if k.startswith(prefix)}

    def take(self, key: str, default: Any = _REQUIRED) -> Any:
        if (value := self.left.pop(key, default)) is _REQUIRED:
            raise FuselineError(f"its metadata lacks '{self.prefix}{key}'.")
        if isinstance(value, list):
            raise FuselineError(
                f"its '{self.prefix}{key}' differs by layer, which is not supported."
            )
        return value


def _rope(keys: _Keys, factors: Mapping[str, Tensor]) -> Options:
    rope = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", 10_000.0)}
    kind = keys.take("rope.scaling.type", "linear")
    factor = keys.take("rope.scaling.factor", keys.take("rope.scale_linear", 0)) or 1.0
    length = keys.take("rope.scaling.original_context_length", None)
    original = {"original_max_position_embeddings": length or keys.left.get("context_length")}
    if factors:
        lists = {f"{name}_factor": x.tolist() for name, x in factors.items()}
        scale = {"attention_factor": keys.take("rope.scaling.attn_factor", 1.0)}
        return rope | {"rope_type": "longrope"} | original | lists | scale
    if kind == "yarn":
        given = {
            x: keys.take(f"rope.scaling.yarn_{x}", None)
            for x in ("beta_fast", "beta_slow", "truncate")
        }
        rope |= {name: x for name, x in given.items() if x is not None}
        return rope | {"rope_type": kind, "factor": factor} | original
    if kind not in ("none", "linear"):
        raise FuselineError(f"its rope scaling '{kind}' is not supported, or lacks its factors.")
    return rope if kind == "none" or factor == 1 else rope | {"rope_type": kind, "factor": factor}


def _llama(keys: _Keys, options: Options) -> Options:
    experts, chosen = keys.take("expert_count", 0), keys.take("expert_used_count", 0)
    if experts:
        return {
            "model_type": "mixtral",
            "num_local_experts": experts,
            "num_experts_per_tok": chosen,
        }
    return _attention_bias(keys, options) | {"mlp_bias": "blk.0.ffn_up.bias" in keys.tensors}


def _attention_bias(keys: _Keys, options: Options) -> Options:
    return {"attention_bias": "blk.0.attn_q.bias" in keys.tensors}


def _experts(keys: _Keys) -> Options:
    return {
        "num_experts": keys.take("expert_count"),
        "num_experts_per_tok": keys.take("expert_used_count"),
        "moe_intermediate_size": keys.take("expert_feed_forward_length"),
    }


def _qwen2_moe(keys: _Keys, options: Options) -> Options:
    shared = keys.take("expert_shared_feed_forward_length", options["intermediate_size"])
    return _experts(keys) | {"shared_expert_intermediate_size": shared, "norm_topk_prob": False}


def _qwen3_moe(keys: _Keys, options: Options) -> Options:
    return _experts(keys) | _attention_bias(keys, options) | {"norm_topk_prob": True}


def _query_scale(options: Options, layers_of_largest: int) -> Options:
    """The file lacks it. Gemma's largest size has its own, which llama.cpp tells by the depth."""
    width = options["hidden_size"] // options["num_attention_heads"]
    is_largest = options["num_hidden_layers"] == layers_of_largest
    return {"query_pre_attn_scalar": width if is_largest else options["head_dim"]}


def _gemma2(keys: _Keys, options: Options) -> Options:
    return _query_scale(options, 46) | {
        "sliding_window": keys.take("attention.sliding_window", 4096),
        "attn_logit_softcapping": keys.take("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.take("final_logit_softcapping", 30.0),
    }


def _gemma3(keys: _Keys, options: Options) -> Options:
    local = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base_swa", 10_000.0)}
    window = keys.take("attention.sliding_window", 0)
    full = {"layer_types": ["full_attention"] * options["num_hidden_layers"]}
    return {
        **_query_scale(options, 62),
        **({"sliding_window": window} if window else full),
        "rope_parameters": {
            "full_attention": options["rope_parameters"],
            "sliding_attention": local,
        },
        "final_logit_softcapping": keys.take("final_logit_softcapping", 0) or None,
    }


def _phi3(keys: _Keys, options: Options) -> Options:
    rope, head = options["rope_parameters"], options["head_dim"]
    rope["partial_rotary_factor"] = keys.take("rope.dimension_count", head) / head
    length = rope.get("original_max_position_embeddings", options["max_position_embeddings"])
    window = keys.take("attention.sliding_window", 0) or None
    return {"original_max_position_embeddings": length, "sliding_window": window}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    options: Callable[[_Keys, Options], Options] = lambda keys, options: {}
    pairs_rotations: bool = False  # In Q and K, the two rows of a rotation are neighbours.
    norm_offset: float = 0  # what was added to the norms' weights


ARCHITECTURES = {
    "gemma": Architecture("gemma", norm_offset=1),
    "gemma2": Architecture("gemma2", _gemma2, norm_offset=1),
    "gemma3": Architecture("gemma3_text", _gemma3, norm_offset=1),
    "llama": Architecture("llama", _llama, pairs_rotations=True),
    "phi3": Architecture("phi3", _phi3),
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe", _qwen2_moe),
    "qwen3": Architecture("qwen3", _attention_bias),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
}


def token_of(metadata: Mapping[str, Any], role: str, vocabulary: int) -> int | None:
    token = metadata.get(f"tokenizer.ggml.{role}_token_id")
    return token if token is not None and 0 <= token < vocabulary else None


def end_tokens(metadata: Mapping[str, Any], vocabulary: int) -> list[int]:
    texts = metadata.get("tokenizer.ggml.tokens", ())
    ends = [token_of(metadata, x, vocabulary) for x in ("eos", "eot", "eom")]
    ends += [token for token, text in enumerate(texts) if text in _END_TEXTS]
    return [x for x in dict.fromkeys(ends) if x is not None]


def read_config(
    metadata: Mapping[str, Any], tensors: Collection[str], factors: Mapping[str, Tensor]
) -> Any:
    """`factors` are longrope's "long" and "short", which the file has as tensors."""
    if rotations := [x for x in metadata if ".hadamard." in x]:
        raise FuselineError(f"its weights are rotated ('{rotations[0]}'), which is not supported.")
    name = metadata["general.architecture"]
    keys, architecture = _Keys(metadata, f"{name}.", tensors), ARCHITECTURES[name]
    width, heads = keys.take("embedding_length"), keys.take("attention.head_count")
    head = keys.take("attention.key_length", width // heads)
    texts = metadata.get("tokenizer.ggml.tokens")
    vocabulary = keys.take("vocab_size", len(texts) if texts else _REQUIRED)
    options: Options = {
        "bos_token_id": token_of(metadata, "bos", vocabulary),
        "pad_token_id": token_of(metadata, "padding", vocabulary),
        "eos_token_id": end_tokens(metadata, vocabulary) or None,
        "model_type": architecture.model_type,
        "vocab_size": vocabulary,
        "hidden_size": width,
        "head_dim": head,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.take("attention.head_count_kv", heads),
        "num_hidden_layers": keys.take("block_count"),
        "intermediate_size": keys.take("feed_forward_length"),
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys, factors),
        "max_position_embeddings": keys.take("context_length"),
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    if not 0 < (layers := options["num_hidden_layers"]) <= len(tensors):
        raise FuselineError(f"it has {len(tensors)} tensors for {layers} layers.")
    options |= architecture.options(keys, options)
    assumed = {
        "attention.value_length": head,
        "rope.dimension_count": head,
        "attention.causal": True,
    }
    others = [k for k, x in keys.left.items() if k not in _BYSTANDERS and assumed.get(k) != x]
    if others:
        listed = some_of([f"{name}.{x} = {keys.left[x]}" for x in others])
        raise FuselineError(f"its metadata has {listed}, which is not supported.")
    return transformers.AutoConfig.for_model(**options)
