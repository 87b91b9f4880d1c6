"""Sampled tokens follow the model's distribution, and a seed repeats them."""

import pytest
import torch

from tests.llm.models import MAIN, tokens
from tests.llm.served import on

pytestmark = on([MAIN])

SEEDS = 400  # each draws a token for every row of a batch
COMMON = 15  # A token expected this often is missed once in three million runs.


def distribution(model, prompt, temperature, top_k=None, top_p=None, min_p=None):
    """The chance of each next token, by transformers' own rules."""
    import transformers

    with torch.no_grad():
        scores = model(prompt).logits[:, -1] / temperature
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(prompt, scores)
    if top_p:
        scores = transformers.TopPLogitsWarper(top_p)(prompt, scores)
    if min_p:
        scores = transformers.MinPLogitsWarper(min_p)(prompt, scores)
    return scores.softmax(-1)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.3},
        {"temperature": 0.6},
        {"temperature": 0.5, "top_k": 5},
        {"temperature": 2.0, "top_k": 70},
        {"temperature": 0.35, "top_p": 0.6},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.5},
        {"temperature": 0.6, "top_k": 50, "min_p": 0.3},
    ],
    ids=lambda options: "-".join(f"{name}={value}" for name, value in options.items()),
)
def test_frequencies(served, lm, options):
    prompt = tokens(1, 3)
    batch = prompt.repeat(MAIN.max_batch, 1)
    drawn = torch.cat([lm.generate(batch, 1, seed=seed, **options)[:, -1] for seed in range(SEEDS)])
    expected = distribution(served.oracle.exact, prompt, **options) * len(drawn)
    counts = drawn.bincount(minlength=len(expected)).double()

    common = expected >= COMMON
    assert common.sum() > 1
    if "top_k" in options or "top_p" in options:
        assert torch.equal(common, expected > 0), "too few draws to show the support"
        assert counts.nonzero().tolist() == expected.nonzero().tolist()
    else:  # The rare tokens count as one.
        counts, expected = (
            torch.cat([x[common], x[~common].sum()[None]]) for x in (counts, expected)
        )

    # Pearson's test, at the level of one in a million.
    chi_square = ((counts - expected).square() / expected)[expected > 0].sum()
    freedom = (expected > 0).sum() - 1
    assert torch.special.gammaincc(freedom.double() / 2, chi_square / 2) > 1e-6


def test_seed_repeats_a_reply(lm):
    ids = tokens(1, 9)

    def reply(seed):
        return lm.generate(ids, 40, temperature=1.0, top_p=0.9, seed=seed, eos_token_id=[]).tolist()

    first = reply(7)
    assert reply(8) != first
    assert reply(7) == first
    lm.reset()
    assert reply(7) == first


def test_every_row_and_step_draws_anew(lm):
    """When all 4,099 tokens are about as likely, 400 draws give some 380 different ones."""
    batch = tokens(1, 3).repeat(8, 1)
    drawn = lm.generate(batch, 50, temperature=1e4, seed=0, eos_token_id=[])[:, 3:]
    assert len(drawn.unique()) > 355


def test_later_steps_stay_in_their_support(served, lm):
    text = lm.generate(tokens(4, 9), 40, temperature=3.0, top_k=3, seed=0, eos_token_id=[])
    best = served.oracle.exact(text).logits[:, 8:-1].topk(3).indices
    chosen = best == text[:, 9:, None]
    assert chosen.any(dim=-1).all()
    assert chosen.flatten(0, 1).any(dim=0).all()


@pytest.mark.parametrize(
    "options",
    [{"temperature": 2.0, "top_k": 1}, {"temperature": 2.0, "top_p": 1e-6}, {"temperature": 1e-6}],
    ids=["top_k", "top_p", "cold"],
)
def test_narrowest_choice_is_greedy(served, lm, options):
    ids = tokens(1, 9)
    result = lm.generate(ids, 10, seed=0, eos_token_id=[], **options)
    assert result.tolist() == served.greedy(ids, 10).tolist()
