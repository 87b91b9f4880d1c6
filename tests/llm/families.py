"""Tiny random models of each kind of layer, and what transformers makes of them."""

import pytest
import torch

import fuseline
from fuseline.compiler.backends.cuda.target import CudaTarget
from fuseline.compiler.backends.target import Target

VOCABULARY = 256
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "vocab_size": VOCABULARY}
BASE = SPECIAL | {
    "initializer_range": 0.2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "tie_word_embeddings": False,
}
CHUNK = 160  # of a prefill: two chunks of a recurrent layer, and part of a third


def random_model(auto, config):
    """Norms and biases are disturbed too, so that ignoring one shows."""
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in (x for x in model.parameters() if x.ndim == 1):
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def config_of(family, **options):
    import transformers

    return transformers.AutoConfig.for_model(family, **options)


def decoder(family, **options):
    return random_model("AutoModelForCausalLM", config_of(family, **BASE | options))


def compiled(model, device, **options):
    with pytest.MonkeyPatch.context() as patch:
        for target in (Target, CudaTarget):
            patch.setattr(target, "prefill_chunk", CHUNK)
        return fuseline.llm.compile(model, device=device, **options)


def grouped(names, devices=("cpu",)):
    def parameter(name, device):
        marks = [] if device == "cpu" else [getattr(pytest.mark, device)]
        group = pytest.mark.xdist_group(f"{name}-{device}")
        return pytest.param(name, device, marks=[*marks, group])

    return pytest.mark.parametrize(
        ("name", "device"), [parameter(x, y) for x in names for y in devices]
    )


def text(length, seed=1, batch=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY - 8, (batch, length), generator=generator)


def assert_same_tokens(lm, model, count, **given):
    """Returns them."""
    expected = model.generate(max_new_tokens=count, do_sample=False, **given)
    assert lm.generate(max_new_tokens=count, **given).tolist() == expected.tolist()
    return expected


def assert_close(actual, expected, tolerance=1e-4):
    assert (actual - expected).norm() <= tolerance * expected.norm()
