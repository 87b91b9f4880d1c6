"""Small language models with random weights, and the ways in which the tests compile them."""

from dataclasses import dataclass

import torch

from tests.cases.case import trained

VOCABULARY = 4099
MAX_LENGTH = 1100  # two chunks of prefill, and part of a third
PAD = 0
END_TOKENS = list(range(3, 200))  # so many that random weights soon choose one

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "initializer_range": 0.06,  # At the usual 0.02 attention is near even, and hides wrong keys.
    "pad_token_id": PAD,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 448}
GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 24,
    "query_pre_attn_scalar": 100,
    "final_logit_softcapping": 4.0,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "qwen2": GROUPED | {"tie_word_embeddings": True},
    "qwen3": GROUPED | {"head_dim": 128},
    "llama": GROUPED | {"num_attention_heads": 8, "rope_parameters": LLAMA3_ROPE},
    "gemma2": GROUPED | GEMMA | {"head_dim": 128, "attn_logit_softcapping": 1.5},
    "gemma3_text": GROUPED | GEMMA | {"head_dim": 256, "num_key_value_heads": 1},
    "gpt2": {},
    "phi3": GROUPED | {"partial_rotary_factor": 0.75},
    "gpt_neox": {"intermediate_size": 448, "num_attention_heads": 2},
}


def causal_model(family, dtype=torch.float32, **config):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES.get(family, {}) | config)
    # Only transformers' eager attention applies a soft cap.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    options = {"dtype": dtype, "attn_implementation": attention}
    model = transformers.AutoModelForCausalLM.from_config(config, **options)
    model.generation_config.eos_token_id = END_TOKENS
    return trained(model)


@dataclass(frozen=True)
class Setup:
    family: str
    dtype: torch.dtype = torch.float32
    max_batch: int = 1
    quantize: str | None = None
    narrowed: bool = False  # whether `dtype` is given as an option, with a float32 model
    layers: int = 2

    def __str__(self):
        parts = self.family, "narrowed" * self.narrowed, str(self.dtype), self.quantize
        return "-".join(filter(None, parts)).replace("torch.", "") + f"-b{self.max_batch}"

    def model(self):
        return causal_model(self.family, self.dtype, num_hidden_layers=self.layers)

    def options(self):
        sizes = {"max_length": MAX_LENGTH, "max_batch": self.max_batch}
        return sizes | {"quantize": self.quantize, "calibrate": False}


# Each costs a compile, so tests choose from these and make no others.
MAIN = Setup("qwen2", max_batch=8)
BFLOAT16 = Setup("qwen2", torch.bfloat16)
EVERYWHERE = [
    MAIN,
    BFLOAT16,
    Setup("qwen3"),
    Setup("llama"),
    Setup("gemma2", max_batch=3),
    Setup("gemma3_text"),
    Setup("gpt2", max_batch=3),
    Setup("qwen2", max_batch=2, quantize="int8"),
    Setup("qwen2", quantize="int4"),
]
CUDA_ONLY = [
    Setup("qwen3", torch.bfloat16, max_batch=8),
    Setup("llama", torch.bfloat16, narrowed=True),
    Setup("gemma2", torch.bfloat16),
    Setup("gemma3_text", torch.bfloat16, max_batch=3),
    Setup("gpt2", torch.bfloat16),
    Setup("qwen2", torch.bfloat16, quantize="int8"),
    Setup("qwen2", torch.bfloat16, max_batch=2, quantize="int4"),
]
SETUPS = EVERYWHERE + CUDA_ONLY
METAL = [
    MAIN,
    Setup("qwen2", torch.float16, quantize="int4"),
    Setup("gemma2", torch.bfloat16),
]


def tokens(batch, length):
    return torch.randint(PAD + 1, VOCABULARY, (batch, length))


def padded(prompts, side):
    """Prompts of unequal length as one batch, and its attention mask."""
    ids = torch.nn.utils.rnn.pad_sequence(prompts, True, PAD, side)
    return ids, (ids != PAD).long()
