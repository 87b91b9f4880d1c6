"""Whole architectures from transformers, small and with random weights.

Their configurations keep `use_cache` on, as a user's would. transformers is imported on first
use, because that takes seconds and most tests do without it.
"""

import torch

from .case import HALVES, Example, case, trained

ENCODER = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 136,
}
VOCABULARY = 211


def architecture(name, **config):
    import transformers

    model_class = getattr(transformers, name)
    return trained(model_class(model_class.config_class(**config)))


def tokens(batch, length):
    return torch.randint(0, VOCABULARY, (batch, length))


def padded(model, length):
    mask = torch.ones(2, length, dtype=torch.int64)
    mask[1, torch.randint(2, length, ()) :] = 0
    return Example(model, (tokens(2, length),), {"attention_mask": mask})


def resnet(**config):
    model = architecture("ResNetForImageClassification", embedding_size=16, num_labels=37, **config)
    return Example(model, (torch.randn(2, 3, 64, 64),))


@case(narrow=(torch.float16,))
def resnet_bottleneck():
    return resnet(hidden_sizes=[32, 64, 128], depths=[2, 1, 1])


@case((torch.float32,), narrow=(torch.bfloat16,))
def resnet_basic():
    return resnet(hidden_sizes=[16, 24], depths=[1, 2], layer_type="basic")


@case((torch.float32,), narrow=(torch.float16,))
def bert():
    return Example(architecture("BertModel", vocab_size=VOCABULARY, **ENCODER), (tokens(1, 32),))


@case(narrow=HALVES)
def bert_with_mask():
    return padded(architecture("BertModel", vocab_size=VOCABULARY, **ENCODER), 19)


@case(narrow=(torch.float16,))
def vit():
    sizes = {"image_size": 56, "patch_size": 4, "num_labels": 37}  # 197 tokens
    model = architecture("ViTForImageClassification", **sizes, **ENCODER)
    return Example(model, (torch.randn(1, 3, 56, 56),))


@case(narrow=(torch.float16,))
def gpt2():
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    model = architecture("GPT2LMHeadModel", n_embd=64, n_layer=2, n_head=2, **ids)
    return Example(model, (tokens(2, 23),))


def small_qwen2():
    return architecture("Qwen2ForCausalLM", vocab_size=VOCABULARY, num_key_value_heads=1, **ENCODER)


@case(narrow=(torch.bfloat16,))
def qwen2():
    return Example(small_qwen2(), (tokens(1, 23),))


@case((torch.float32,))
def qwen2_with_mask():
    return padded(small_qwen2(), 17)
