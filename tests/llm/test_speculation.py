"""A row's bits do not depend on its company, so a draft changes the steps and never a token."""

import functools
import itertools

import pytest
import torch

import fuseline
from fuseline import FuselineError
from tests.harness import assert_same_bits, home
from tests.llm.from_c import from_c
from tests.llm.models import (
    MAIN,
    MAX_LENGTH,
    SETUPS,
    VOCABULARY,
    Setup,
    causal_model,
    padded,
    tokens,
)
from tests.llm.served import in_short_chunks, on

NEVER = {"eos_token_id": []}
SAMPLED = {"temperature": 0.3, "top_k": 20, "seed": 3}
FEW_TOKENS = {"suppress_tokens": range(3, VOCABULARY)}  # so that any weights repeat themselves
QWEN3 = Setup("qwen3", torch.bfloat16, max_batch=8)


def similar(model):
    """It agrees with the model for a few tokens at a time, and its vocabulary has more padding."""
    model.resize_token_embeddings(model.config.vocab_size + 5, mean_resizing=False)
    for weight in model.parameters():
        weight.detach().mul_(1 + 0.03 * torch.randn_like(weight))
    return model


@functools.cache
def drafting(setup, device, kind):
    model = setup.model().to(home(device))
    draft = similar(setup.model()).to(home(device)) if kind == "model" else kind
    return in_short_chunks(model, device, draft=draft, **setup.options())


@pytest.fixture(params=["lookup", "model"])
def fast(request, setup, device):
    (lm := drafting(setup, device, request.param)).reset()
    return lm


def with_an_echo(lm, rows, **options):
    """Random weights copy nothing, but they soon go round in circles."""
    ids = lm.generate(tokens(rows, 5), 40, **NEVER, **options)
    lm.reset()
    return ids


@on([setup for setup in SETUPS if setup.max_batch > 1], metal=[MAIN])
def test_a_row_has_the_bits_that_it_has_alone(lm, setup):
    ids = tokens(setup.max_batch, 21)
    lm._logits(ids[:, :-1])
    together, other = lm._logits(ids), torch.cat([ids[:, :-1], ids[:, -1:] - 1], 1)
    for rows in range(1, setup.max_batch, 3):
        lm._logits(other)  # or the last token would be in the cache, and be prefilled
        assert_same_bits(lm._logits(ids[:rows]), together[:rows])


@on([MAIN, QWEN3])
@pytest.mark.parametrize(
    "options",
    [{}, SAMPLED, {"repetition_penalty": 1.01, "min_new_tokens": 30, "eos_token_id": [7]}],
    ids=["greedy", "sampled", "penalised"],
)
def test_the_tokens_are_those_without_a_draft(lm, fast, options, request):
    if request.node.callspec.params["fast"] == "lookup":
        options = options | FEW_TOKENS
    ids, options = with_an_echo(lm, 1), NEVER | options
    assert_same_bits(fast.generate(ids, 60, **options), lm.generate(ids, 60, **options))
    steps, proposed, accepted = fast.speculation
    assert 0 < accepted <= proposed and 0 < steps < 60
    assert lm.speculation == (0, 0, 0)


@on([MAIN])
def test_a_batch_whose_rows_end_apart(lm, fast):
    texts = with_an_echo(lm, 3)
    ids, mask = padded([text[: 45 - 4 * n] for n, text in enumerate(texts)], "left")
    ends = {"eos_token_id": lm.generate(ids, 9, attention_mask=mask, **NEVER)[1, -1].item()}
    for _ in range(2):  # the second time, from what the first left in the caches
        expected = lm.generate(ids, 25, attention_mask=mask, **ends)
        assert_same_bits(fast.generate(ids, 25, attention_mask=mask, **ends), expected)
        ids, mask = expected, None
    few = NEVER | FEW_TOKENS
    assert_same_bits(fast.generate(ids, 40, **few), lm.generate(ids, 40, **few))
    assert fast.speculation.proposed > 0


@on([MAIN])
def test_a_stream_that_is_left_and_a_cache_that_is_filled(served, fast):
    ids = with_an_echo(served.lm, 1)
    expected = served.greedy(ids, 12)
    assert [*itertools.islice(fast.stream(ids, 50, **NEVER), 7)] == expected[0, -12:-5].tolist()
    assert_same_bits(fast.generate(expected[:, :-5], 5, **NEVER), expected)
    ids = ids.repeat(1, 25)[:, : MAX_LENGTH - 11]
    assert_same_bits(fast.generate(ids, 11, **NEVER), served.greedy(ids, 11))


@on([QWEN3, MAIN])
def test_the_next_prompt_finds_the_same_cache(lm, fast):
    """However many steps had run ahead of a stream that was left."""
    ids, more = with_an_echo(lm, 1), tokens(1, 4)
    for count in (2, 4, 5, 8):
        logits = []
        for each in (lm, fast):
            each.reset()
            reply = torch.tensor([[*itertools.islice(each.stream(ids, 30, **NEVER), count)]])
            logits.append(each._logits(torch.cat([ids, reply, more], 1)))
        assert_same_bits(*logits)


@on([MAIN])
def test_it_backs_off_where_nothing_is_accepted(fast):
    """Every pair of these has been seen, and at this temperature the next token is noise."""
    pairs = torch.cartesian_prod(*[torch.arange(300, 312)] * 2).flatten()[None]
    others = [x for x in range(VOCABULARY) if not 300 <= x < 312]
    fast.generate(pairs, 200, temperature=50.0, seed=0, suppress_tokens=others, **NEVER)
    assert 0 < fast.speculation.steps <= 12


@on([MAIN], ["cpu"])
def test_a_saved_file_drafts_too(fast, tmp_path):
    fast.save(tmp_path / "model.fuse")
    loaded, ids = fuseline.llm.load(tmp_path / "model.fuse", "cpu"), with_an_echo(fast, 1)
    assert_same_bits(loaded.generate(ids, 30, **NEVER), fast.generate(ids, 30, **NEVER))
    assert loaded.speculation == fast.speculation != (0, 0, 0)
    reply = from_c(tmp_path / "model.fuse", ids[0].tolist(), 30, b'{"eos_token_id": []}')
    assert reply == fast.generate(ids, 30, **NEVER).tolist()


@on([], metal=[MAIN])
def test_lookup_on_metal(lm, setup, device):
    fast, ids = drafting(setup, device, "lookup"), tokens(1, 5)
    options = {"suppress_tokens": range(2, VOCABULARY), **NEVER}
    assert_same_bits(fast.generate(ids, 20, **options), lm.generate(ids, 20, **options))
    assert fast.speculation.accepted > 0


@pytest.mark.parametrize(
    ("draft", "message"),
    [
        (lambda: causal_model("llama", vocab_size=3000), "their tokenizers differ"),
        (lambda: torch.nn.Linear(2, 2), "Linear: it is not a transformers model"),
        (lambda: 4, 'draft must be "lookup"'),
    ],
)
def test_drafts_that_are_refused(draft, message):
    with pytest.raises(FuselineError, match=message):
        fuseline.llm.compile(
            causal_model("llama", num_hidden_layers=1), device="cpu", draft=draft()
        )
