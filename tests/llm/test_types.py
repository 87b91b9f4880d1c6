"""Models whose own type is not the one that they are compiled in, or has no template."""

import copy

import pytest
import torch

import fuseline
from tests.llm.models import causal_model, tokens


@pytest.mark.parametrize(
    ("own", "option"), [(torch.bfloat16, torch.float32), (torch.float64, None)], ids=str
)
@torch.no_grad()
def test_logits_have_float32s_precision(own, option):
    model, ids = causal_model("gpt2", own, num_hidden_layers=1), tokens(1, 6)
    model.generation_config.eos_token_id = torch.tensor([2])
    lm = fuseline.llm.compile(model, max_length=8, device="cpu", dtype=option)
    expected = copy.deepcopy(model).double()(ids).logits.float()
    for length in (5, 6):  # by prefill, then by decode
        logits = lm._logits(ids[:, :length])
        assert (logits - expected[:, length - 1]).norm() <= 1e-5 * logits.norm()
