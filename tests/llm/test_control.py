"""Penalties, biases, masks and log-probabilities, against the same in PyTorch."""

import numpy as np
import pytest
import torch

from fuseline import FuselineError
from tests.llm.models import MAIN, VOCABULARY, tokens
from tests.llm.served import on
from tests.llm.together import held, ids_of

NEVER = {"eos_token_id": []}
ON_HOST = {"logits_processor": [lambda _, scores: scores]}


@torch.no_grad()
def greedy(served, ids, count, change):
    """`change` takes the reply so far, and the logits that follow it."""
    reply = []
    for _ in range(count):
        text = torch.tensor([ids[0].tolist() + reply], device=served.oracle.exact.device)
        reply.append(change(reply, served.oracle.exact(text).logits[0, -1].cpu()).argmax().item())
    return reply


def as_openai(logit_bias, presence_penalty=0, frequency_penalty=0):
    def change(reply, logits):
        counts = torch.tensor(reply, dtype=torch.int64).bincount(minlength=VOCABULARY)
        logits[[*logit_bias]] += torch.tensor([*logit_bias.values()])
        return logits - counts * frequency_penalty - (counts > 0) * presence_penalty

    return change


class Residues:
    """Allows the ids that leave the same remainder as the sum of the reply does."""

    def __init__(self):
        self.reply = []

    @staticmethod
    def allowed(reply):
        return np.arange(VOCABULARY) % 37 == sum(reply, len(reply)) % 37

    def fill(self, mask):
        assert mask.shape == (129,) and not mask.any()
        bits = np.packbits(self.allowed(self.reply), bitorder="little")
        mask.view(np.uint8)[: len(bits)] = bits

    def accept(self, token):
        self.reply.append(token)


@on([MAIN], metal=[MAIN])
def test_each_request_has_its_own_controls(served, lm):
    """The penalties count the reply alone, and the prompt has a token that they would lower."""
    ids, count = torch.cat([tokens(1, 4), torch.tensor([[301]])], 1), 7
    few = {"logit_bias": dict.fromkeys(range(300, 303), 50.0)}
    settings = [few, few | {"presence_penalty": 2.0}, few | {"frequency_penalty": 0.6}]
    expected = [greedy(served, ids, count, as_openai(**x)) for x in settings]
    assert len({*map(tuple, expected)}) == 3

    def masked(reply, logits):
        return logits.masked_fill(~torch.from_numpy(Residues.allowed(reply)), -torch.inf)

    with held(lm, input_ids=[1]):
        replies = [lm.submit(ids, count, **x, **NEVER) for x in settings]
        constrained = lm.submit(ids, count, constraint=(residues := Residues()), **NEVER)
        plain = lm.submit(ids, count, logprobs=20, **NEVER)
    assert [ids_of(x) for x in replies] == expected
    assert ids_of(constrained) == residues.reply == greedy(served, ids, count, masked)
    assert_logprobs(served, ids, found := [*plain], 20)
    assert ids_of(found) == greedy(served, ids, count, lambda _, logits: logits)


@torch.no_grad()
def assert_logprobs(served, ids, reply, count):
    text = torch.tensor([ids[0].tolist() + ids_of(reply)[:-1]], device=served.oracle.exact.device)
    logprobs = served.oracle.exact(text).logits[0, -len(reply) :].log_softmax(-1).cpu()
    for token, own in zip(reply, logprobs, strict=True):
        assert token.logprob == pytest.approx(own[token.id].item(), abs=1e-4)
        assert [x for x, _ in token.top] == own.topk(count).indices.tolist()
        assert [x for _, x in token.top] == pytest.approx(own.topk(count).values.tolist(), abs=1e-4)


@on([MAIN])
def test_log_probabilities_are_the_models_own(served, lm):
    ids, options = tokens(1, 5), {"temperature": 2.0, "seed": 1, "logit_bias": {9: 12}, **NEVER}
    for count, more in ((0, {}), (3, {"constraint": Residues()}), (1, ON_HOST)):
        assert_logprobs(
            served, ids, [*lm.submit(ids, 20, logprobs=count, **options, **more)], count
        )
    assert [*lm.submit(ids, 1, **options)] == [(next(lm.stream(ids, 1, **options)), None, [])]


@on([MAIN])
def test_the_host_applies_them_as_the_device_does(served, lm):
    ids = tokens(2, 5)
    settings = {"logit_bias": dict.fromkeys(range(300, 304), 50.0)}
    settings |= {"presence_penalty": 0.7, "frequency_penalty": 0.3}
    expected = [greedy(served, row[None], 12, as_openai(**settings)) for row in ids]
    for more in ({}, ON_HOST):
        assert lm.generate(ids, 12, **settings, **more, **NEVER)[:, 5:].tolist() == expected
    options = {"temperature": 1.0, "seed": 0, "repetition_penalty": 1.3, **settings, **NEVER}
    on_device, on_host = (
        ids_of(lm.submit(ids[0], 12, constraint=Residues(), **options, **x)) for x in ({}, ON_HOST)
    )
    assert on_device == on_host


@on([MAIN])
def test_a_mask_that_leaves_no_choice(lm):
    others = np.flatnonzero(Residues.allowed([])).tolist()
    for options in ({}, {"temperature": 1.0}):
        nothing = Residues()
        nothing.allowed = lambda _: np.zeros(VOCABULARY, bool)
        for reply in (
            lm.submit([5], 3, constraint=nothing, **options),
            lm.submit([5], 3, constraint=Residues(), suppress_tokens=others, **options),
        ):
            with pytest.raises(FuselineError, match="leave no choice for new token 0"):
                ids_of(reply)
