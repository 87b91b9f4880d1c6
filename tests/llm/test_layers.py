"""Experts, recurrent layers, sinks, chunks and rotary embeddings that change."""

import functools
import pickle

import pytest
import torch

import fuseline
from fuseline import FuselineError
from tests.harness import built_variant
from tests.llm.families import (
    CHUNK,
    assert_close,
    assert_same_tokens,
    compiled,
    decoder,
    grouped,
    text,
)
from tests.llm.together import assert_as_alone, assert_reuse_changes_no_bit

SWITCH = 24
FACTORS = {
    "short_factor": [1 + n / 10 for n in range(8)],
    "long_factor": [1.0 + n for n in range(8)],
}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": SWITCH}
MODELS = {
    "delta rule": lambda: decoder(
        "qwen3_5_text",
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=16,
        linear_value_head_dim=24,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
    # Its limit on the time step holds in a prompt, and not in a reply.
    "mamba": lambda: decoder(
        "mamba2",
        num_hidden_layers=1,
        num_heads=8,
        state_size=8,
        n_groups=2,
        time_step_limit=(0.1, 9.0),
    ),
    "convolution": lambda: decoder("lfm2", layer_types=["conv", "full_attention"]),
    "sinks and experts": lambda: decoder(
        "gpt_oss", num_local_experts=4, num_experts_per_tok=2, sliding_window=8
    ),
    "chunks": lambda: decoder(
        "llama4_text",
        num_local_experts=2,
        intermediate_size_mlp=96,
        attention_chunk_size=16,
        floor_scale=16,
        no_rope_layers=[1, 0],
        moe_layers=[],
    ),
    "longrope": lambda: decoder(
        "phi3", original_max_position_embeddings=SWITCH, rope_parameters=LONGROPE | FACTORS
    ),
}
RECURRENT = ["delta rule", "mamba", "convolution"]
EVERYWHERE = ("cpu", "cuda", "metal")


@functools.cache
def served(name, device):
    model = MODELS[name]()
    model.generation_config.eos_token_id = None
    options = {"draft": "lookup"} if name == "longrope" else {"max_beams": 3}
    return model, compiled(model, device, max_length=256, max_batch=2, **options)


@grouped(["delta rule", "sinks and experts"], EVERYWHERE)
def test_on_every_target(name, device):
    model, lm = served(name, device)
    assert_same_tokens(lm, model, 4, input_ids=text(70))


@grouped([x for x in MODELS if x != "longrope"], ("cpu", "cuda"))
def test_a_padded_batch_of_several_chunks(name, device):
    model, lm = served(name, device)
    ids = text(CHUNK + 41, batch=2)
    mask = torch.arange(ids.shape[1]) >= torch.tensor([[0], [CHUNK + 39]])
    replies = lm.generate(ids, 12, attention_mask=mask)[:, -12:]
    for row, keep, reply in zip(ids, mask, replies, strict=True):
        alone = model.generate(row[keep][None], max_new_tokens=12, do_sample=False)
        assert reply.tolist() == alone[0, -12:].tolist()


@grouped(MODELS)
def test_logits_of_every_token(name, device):
    model, lm = served(name, device)
    for ids in (text(37, batch=2), text(5)):
        assert_close(lm.logits(ids), model(ids).logits)


@grouped([*RECURRENT, "sinks and experts", "longrope"], ("cpu", "cuda"))
def test_requests_that_share_steps(name, device):
    """Under longrope, the second crosses the switch while the first is past it."""
    _, lm = served(name, device)
    sizes = (CHUNK + 9, 16), (SWITCH - 4, 9), (3, 9), (SWITCH, 4)
    options = {"temperature": 0.5, "seed": 1, "frequency_penalty": 1.0}
    requests = [{"input_ids": text(x, x), "max_new_tokens": n, **options} for x, n in sizes]
    assert_as_alone(lm, requests, logprobs=0)


def assert_exact_reuse(name, device, lengths):
    _, lm = served(name, device)
    lm.reset()
    assert_reuse_changes_no_bit(lm, text(lengths[-1] + 9), lengths, 64 if name in RECURRENT else 1)


@grouped([x for x in MODELS if x != "longrope"], ("cpu", "cuda"))
def test_a_prompt_that_is_reused_changes_no_bit(name, device):
    assert_exact_reuse(name, device, (5, 64, 75, CHUNK + 38))


@grouped(["delta rule", "sinks and experts"], ("metal",))
def test_nor_on_metal(name, device):
    assert_exact_reuse(name, device, (69,))


@grouped(RECURRENT, ("cpu", "cuda"))
def test_a_next_turn_a_shorter_prompt_and_a_fork(name, device):
    model, lm = served(name, device)
    first = assert_same_tokens(lm, model, 6, input_ids=text(70))
    second = torch.cat([first, text(5, 2)], 1)
    fork = torch.cat([first[:, :73], text(4, 3)], 1)
    for ids in (second, second, fork, first[:, :70], first[:, :64], first[:, :65], first[:, :1]):
        assert_same_tokens(lm, model, 6, input_ids=ids)


@grouped(["delta rule", "convolution", "sinks and experts"], ("cpu", "cuda"))
def test_beams_take_their_states_with_them(name, device):
    model, lm = served(name, device)
    assert_same_tokens(lm, model, 10, input_ids=text(9, batch=2), num_beams=3)


@grouped(["longrope"], ("cpu", "cuda"))
@torch.no_grad()
def test_both_sides_of_the_rotary_switch(name, device):
    """Each token is that of a whole forward pass, whose frequencies go by its length."""
    model, lm = served(name, device)

    def greedy(ids):
        for _ in range(10):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(2)], 1)
        return ids[0, -10:].tolist()

    whole = text(6).repeat(1, 6)
    for length in (10, SWITCH - 4, SWITCH, SWITCH + 1, 12):
        assert lm.generate(whole[:, :length], 10)[0, -10:].tolist() == greedy(whole[:, :length])
    mask = torch.arange(SWITCH - 2) >= torch.tensor([[0], [5]])
    replies = lm.generate(whole[:, : SWITCH - 2].repeat(2, 1), 10, attention_mask=mask)[:, -10:]
    assert replies.tolist() == [greedy(whole[:, x : SWITCH - 2]) for x in (0, 5)]


def test_a_rotary_embedding_that_looks_at_the_length_itself():
    rope = LONGROPE | FACTORS | {"short_mscale": 1.1, "long_mscale": 1.4}
    model = decoder("phimoe", num_hidden_layers=1, num_local_experts=4, rope_parameters=rope)
    lm = compiled(model, "cpu", max_length=2 * SWITCH)
    for ids in (text(SWITCH), text(SWITCH + 1)):
        assert_close(lm.logits(ids), model(ids).logits)


@grouped(["delta rule"])
def test_sessions_and_copies_have_caches_of_their_own(name, device):
    model, lm = served(name, device)
    expected = model.generate(text(7), max_new_tokens=6, do_sample=False)[0, 7:].tolist()
    for other in (lm.session(), pickle.loads(pickle.dumps(lm))):
        stream = lm.stream(text(7), 6)
        first = next(stream)
        assert_same_tokens(other, model, 3, input_ids=text(5, 2))
        assert [first, *stream] == expected and other.max_length == 256


def test_a_recurrent_model_takes_no_draft():
    with pytest.raises(FuselineError, match="recurrent state"):
        fuseline.llm.build(MODELS["convolution"](), 32, targets=["cpu"], draft="lookup")


def test_a_decode_step_copies_no_state():
    """Nothing in its arena is as large as the states of all slots."""
    built = fuseline.llm.build(MODELS["delta rule"](), 16, targets=["cpu"], max_beams=64)
    (variant,) = built._flat.header["variants"]
    largest = max(x["bytes"] for x in variant["states"] if x["name"].startswith("state"))
    arenas = {x["name"]: x["arena_bytes"] for x in variant["methods"]}
    assert arenas["decode"] < largest / 4 and arenas["fork"] == 0


@pytest.mark.parametrize("name", ["delta rule", "mamba"])
def test_a_step_passes_over_its_state_once(name, monkeypatch):
    monkeypatch.setattr("fuseline.native.device._native.build_module", lambda *_: b"none")
    variant = built_variant("cuda:sm_90", MODELS[name](), 32, build=fuseline.llm.build)
    (decode,) = (x for x in variant["methods"] if x["name"] == "decode")
    (matrices,) = (n for n, x in enumerate(variant["states"]) if len(x["shape"]) == 5)
    refs = (x for step in decode["steps"] for x in step.get("buffers", ()))
    assert [x["access"] for x in refs if (x["space"], x["index"]) == ("state", matrices)] == ["rw"]
