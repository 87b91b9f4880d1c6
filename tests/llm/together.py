"""Requests that are certain to meet in the scheduler, whatever the threads do."""

import threading
from contextlib import contextmanager


class Gate:
    """A constraint that allows all, and holds the scheduler up at one token."""

    def __init__(self, at=0):
        self.reached, self.opened, self._left = threading.Event(), threading.Event(), at

    def __call__(self, _ids, scores):
        """As a logits processor, which files of every version take."""
        self.reached.set()
        self.opened.wait()
        return scores

    def fill(self, mask):
        if not self._left:
            self(None, None)
        mask[:] = 0xFFFFFFFF

    def accept(self, token):
        self._left -= 1


@contextmanager
def held(lm, **request):
    """What is submitted meanwhile joins in the same turn, and finds every slot free."""
    gate = Gate()
    holder = lm.submit(**request | {"max_new_tokens": 1, "logits_processor": gate})
    gate.reached.wait()
    holder.cancel()
    try:
        yield
    finally:
        gate.opened.set()


def ids_of(reply):
    return [token.id for token in reply]


def assert_as_alone(lm, requests, logprobs=None):
    """Each is the keywords of a call. With `logprobs`, it holds for every bit of those.

    No two may have the same reply, or a mix-up would not show.
    """
    expected = []
    for request in requests:
        lm.reset()
        expected.append([*lm.submit(**request, logprobs=logprobs)])
        lm.reset()
        assert [*lm.stream(**request)] == ids_of(expected[-1])
    assert all(expected.count(x) == 1 for x in expected)
    with held(lm, **requests[0]):
        lm.reset()
        replies = [lm.submit(**request, logprobs=logprobs) for request in requests]
    assert [[*reply] for reply in replies] == expected


def assert_reuse_changes_no_bit(lm, prompt, lengths, kept_every=1):
    fresh = [*lm.submit(prompt, 2, logprobs=3)]
    for length in lengths:
        lm.reset()
        lm.generate(prompt[:, :length], 1)
        reply = lm.submit(prompt, 2, logprobs=3)
        assert [*reply] == fresh and reply.cached_tokens == length // kept_every * kept_every
