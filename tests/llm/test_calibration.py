"""int4 codes that are fitted to a language model's own text, or to the user's."""

import pytest
import torch
import torch.nn.functional as F

import fuseline
from fuseline import FuselineError
from tests.llm.families import compiled, decoder, text
from tests.llm.test_encoder_decoders import t5
from tests.llm.test_pretrained import SMOLLM2


def divergence(lm, model, ids):
    own, exact = (x.cpu().log_softmax(-1) for x in (lm.logits(ids), model(ids).logits))
    return float(F.kl_div(own, exact, reduction="sum", log_target=True)) / ids.numel()


def int4(model, device="cpu", **options):
    return compiled(model, device, max_length=64, quantize="int4", **options)


def with_related_activations(family, **options):
    """Random embeddings would be white noise, which leaves nothing to make up for."""
    model = decoder(family, num_hidden_layers=1, **options)
    table = model.get_input_embeddings().weight.detach()
    table.copy_(table[:, :6] @ torch.randn(6, table.shape[1]) / 10)
    return model


@pytest.mark.parametrize(
    ("family", "options", "share"),
    [
        ("llama", {"tie_word_embeddings": True}, 1),  # Nothing makes up for a lookup's error.
        (
            "qwen3_moe",
            {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64},
            0.8,
        ),
    ],
)
@torch.no_grad()
def test_its_own_text_is_the_default(device, family, options, share):
    model = with_related_activations(family, **options)
    model.generation_config.update(return_dict_in_generate=True, prompt_lookup_num_tokens=3)
    own, plain = int4(model, device), int4(model, device, calibrate=False)
    assert own.report.calibrated and not plain.report.calibrated
    ours, theirs = (divergence(x, model, text(64)) for x in (own, plain))
    assert ours < share * theirs
    for lm, measured in ((own, ours), (plain, theirs)):
        assert measured / 3 < lm.report.kl_divergence < measured * 3


@torch.no_grad()
def test_the_users_tokens():
    model = with_related_activations("gpt2")
    own = int4(model, calibrate=[text(300, seed=2)[0], text(200, seed=3)[0].tolist()])
    plain = int4(model, calibrate=False)
    assert divergence(own, model, text(64)) < 0.8 * divergence(plain, model, text(64))


def test_an_encoder_decoder_takes_the_users_sources():
    model = t5(num_layers=1)
    for x in model.parameters():
        x.detach().div_(3)  # or its results would be chaos under any rounding
    assert not int4(model).report.calibrated
    assert int4(model, calibrate=[{"input_ids": text(30, batch=4)}]).report.calibrated
    with pytest.raises(FuselineError, match="takes its sources"):
        int4(model, calibrate=[text(30)])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([[1, 10**6]], "not a token"),
        ([[]], "no tokens"),
        ([None], "token ids"),
        (["a"], "tokenizer"),
    ],
)
def test_refusals(given, cause):
    with pytest.raises(FuselineError, match=cause):
        int4(decoder("llama", num_hidden_layers=1), calibrate=given)


@pytest.mark.pretrained
@pytest.mark.exhaustive
@torch.no_grad()
def test_real_weights_lose_half_as_much():
    from pydoc_data.topics import topics

    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    ids = tokenizer(" ".join(topics["objects"].split()), return_tensors="pt").input_ids[:, :512]
    own, plain = (
        divergence(
            fuseline.llm.compile(model, 512, 1, "cpu", None, "int4", calibrate=x), model, ids
        )
        for x in ([topics["types"]], False)
    )
    assert own < plain / 2
