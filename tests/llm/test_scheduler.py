"""Requests share steps, and each gets what it would get alone."""

import asyncio
import functools
import itertools
import select
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import fuseline
from fuseline import FuselineError
from fuseline.runtime.scheduler import QueueFull
from tests.harness import run_python
from tests.llm.families import CHUNK, compiled, decoder, grouped, text
from tests.llm.together import Gate, assert_as_alone, assert_reuse_changes_no_bit, held, ids_of

SLOTS, LENGTH = 18, 3 * CHUNK + 20  # more than a step's rows
FILES = Path(__file__).parents[1] / "files"
everywhere, on_cpu = grouped(["slots"], ("cpu", "cuda")), grouped(["slots"])


@functools.cache
def compiled_once(device):
    model = decoder("llama", num_hidden_layers=1)
    model.generation_config.eos_token_id = None
    return compiled(model, device, max_length=LENGTH, max_batch=SLOTS, max_beams=2, draft="lookup")


@pytest.fixture
def lm(name, device):
    return compiled_once(device).session()


@pytest.fixture
def small():
    """It has two slots, and 32 positions."""
    return fuseline.llm.load(FILES / "version3/batch.fuse", "cpu")


def prompt(length, seed=1):
    return text(length, seed)[0].tolist()


class Watcher:
    """A constraint that allows all, and notes something at each token."""

    def __init__(self, note):
        self._note, self.notes = note, []

    def fill(self, mask):
        mask[:] = 0xFFFFFFFF

    def accept(self, token):
        self.notes.append(self._note())


@everywhere
def test_requests_of_every_kind_get_the_tokens_that_they_get_alone(lm):
    kinds = [
        {},
        {"temperature": 1.5},
        {"temperature": 0.9, "top_k": 9, "top_p": 0.8, "min_p": 0.1},
        {"repetition_penalty": 1.5, "min_new_tokens": 4, "eos_token_id": [*range(100)]},
        {"frequency_penalty": -2.0, "presence_penalty": 0.5, "logit_bias": {7: 3.0}},
        {"num_beams": 2},
        {"no_repeat_ngram_size": 1, "temperature": 0.5},
        {"logits_processor": [lambda _, scores: -scores]},
    ]
    lengths = itertools.cycle([3, 1, 40, 9, 9, 2, CHUNK + 9])
    requests = [
        {"input_ids": prompt(next(lengths), n), "max_new_tokens": 3 + n % 7, "seed": n}
        | kinds[n % len(kinds)]
        for n in range(SLOTS + 4)
    ]
    assert_as_alone(lm, requests)
    assert lm.load == (SLOTS, 0, 0)


@everywhere
def test_a_full_house_changes_no_bit(lm):
    """The log-probabilities show them. The first request outlasts the others' prefills."""
    requests = [(prompt(5, n), 2 * SLOTS - n) for n in range(SLOTS)]
    with held(lm, input_ids=[1]):
        replies = [lm.submit(*x, temperature=1.0, seed=3, logprobs=2) for x in requests]
    together = [[*reply] for reply in replies]
    for n in (0, 9, SLOTS - 1):
        lm.reset()
        assert [*lm.submit(*requests[n], temperature=1.0, seed=3, logprobs=2)] == together[n]


@on_cpu
def test_a_batch_beside_a_stream(lm):
    """Its rows end their prompts in different chunks, with steps between those."""
    ids, mask = text(2 * CHUNK + 5, batch=3), np.ones((3, 2 * CHUNK + 5), int)
    mask[0, 7:] = mask[2, CHUNK + 9 :] = 0
    options = {"attention_mask": mask, "temperature": 1.0, "seed": 2}
    expected, alone = lm.generate(ids, 6, **options).tolist(), [*lm.stream([5], 30)]
    lm.reset()
    stream = lm.stream([5], 30)
    assert lm.generate(ids, 6, **options).tolist() == expected
    assert [*stream] == alone


@on_cpu
def test_others_go_on_between_the_chunks_of_a_long_prompt(lm):
    order = []
    with held(lm, input_ids=[1]):
        short = lm.submit([5], 20, constraint=Watcher(lambda: order.append("short")))
        long = lm.submit(prompt(3 * CHUNK + 1), 1, constraint=Watcher(lambda: order.append("long")))
    assert (len(ids_of(short)), len(ids_of(long))) == (20, 1)
    assert order.index("long") == 1 + 4  # a token from its prefill, and one before each chunk


@on_cpu
def test_a_request_takes_the_slot_that_holds_most_of_its_prompt(lm):
    prompts = [prompt(4, 9) + prompt(10 + n, n) for n in range(3)]
    with held(lm, input_ids=[1]):
        replies = [lm.submit(x, 5) for x in prompts]
    texts = [x + ids_of(reply) for x, reply in zip(prompts, replies, strict=True)]
    assert [(x.prompt_tokens, x.cached_tokens) for x in replies] == [(14, 0), (15, 0), (16, 0)]
    for n in (1, 2, 0):
        reply = lm.submit([*texts[n], 8, 8], 3)
        assert ids_of(reply) == [*lm.session().stream([*texts[n], 8, 8], 3)]
        assert reply.cached_tokens == len(texts[n]) - 1
    assert ids_of(stranger := lm.submit([2, 2], 1)) and stranger.cached_tokens == 0
    assert ids_of(again := lm.submit(prompts[0], 1)) and again.cached_tokens == 13


@everywhere
def test_conversations_that_begin_alike_keep_their_slots(lm):
    texts = [prompt(3, 9) + prompt(12, n) for n in range(3)]
    for turn in range(2):
        for n, own in enumerate(texts):
            reply = lm.submit(own, 3)
            new = ids_of(reply)
            assert new == [*lm.session().stream(own, 3)]
            assert reply.cached_tokens == (len(own) - 2 if turn else 3 * (n > 0))
            own += [*new, 8]


def test_a_processor_runs_in_its_callers_modes(small):
    with torch.inference_mode():
        calls = torch.zeros(())
        reply = small.submit([3, 4], 5, logits_processor=lambda _, x: x + calls.add_(1))
    assert len(ids_of(reply)) == calls


@everywhere
def test_a_prompt_that_is_reused_changes_no_bit(lm):
    assert_reuse_changes_no_bit(lm, text(2 * CHUNK + 7), (1, 5, CHUNK + 3))


@pytest.mark.cuda
def test_nor_on_warpgroups_under_a_window():
    layers = {"head_dim": 64, "layer_types": ["sliding_attention", "full_attention"]}
    model = decoder("qwen3", use_sliding_window=True, sliding_window=150, **layers).bfloat16()
    lm = fuseline.llm.compile(model, 512, device="cuda")
    assert_reuse_changes_no_bit(lm, text(400), (5, 171, 390))


def test_the_queue_is_bounded_and_a_cancelled_request_leaves_at_once(small):
    small.max_waiting, expected = 1, [*small.stream([3], 9)]
    with held(small, input_ids=[1]):
        first, second, third = (small.submit([3], 9) for _ in range(3))
        assert small.load == (2, 2, 1)
        with pytest.raises(QueueFull, match="max_waiting is 1"):
            small.submit([3], 9)
        first.cancel()
        assert (small.load, first.finish_reason, [*first]) == ((2, 2, 0), "cancelled", [])
        del second
        assert small.load == (2, 1, 0)
    assert (ids_of(third), third.finish_reason) == (expected, "length")
    with pytest.raises(FuselineError, match="at least 0"):
        small.max_waiting = -1


def test_a_request_that_is_cancelled_midway_leaves_what_was_read(small):
    expected, gate = [*small.stream([3, 4], 20)], Gate(at=6)
    small.reset()
    reply = small.submit([3, 4], 20, constraint=gate)
    assert ids_of(itertools.islice(reply, 3)) == expected[:3]
    gate.reached.wait()
    reply.cancel()
    gate.opened.set()
    after = small.submit([3, 4, *expected[:9]], 11)
    assert (ids_of(after), after.cached_tokens) == (expected[9:], 2 + 2)


def test_a_reply_in_an_event_loop(small):
    expected, gate = [*small.stream([3], 9)], Gate(at=2)
    reply = small.submit([3], 9, eos_token_id=expected[5], constraint=gate)
    expected = expected[: expected.index(expected[5]) + 1]

    def is_readable():
        return bool(select.select([reply], [], [], 0)[0])

    gate.reached.wait()
    assert is_readable() and ids_of(reply.read()) == expected[:2]
    assert not is_readable() and reply.read() == [] and reply.finish_reason is None

    async def rest():
        ready, tokens = asyncio.Event(), []
        asyncio.get_running_loop().add_reader(reply, ready.set)
        gate.opened.set()
        while not reply.finish_reason:
            await ready.wait()
            ready.clear()
            tokens += reply.read()
        return ids_of(tokens)

    assert asyncio.run(rest()) == expected[2:]
    assert reply.finish_reason == "stop" and is_readable()


def test_a_callback_fails_only_its_own_request(small):
    expected, notes = [*small.stream([3], 9)], iter([1, 1, 0])
    with held(small, input_ids=[1]):
        failing = small.submit([3], 9, constraint=Watcher(lambda: 1 / next(notes)))
        waiting = small.submit([3], 9, constraint=Watcher(lambda: small.generate([1], 1)))
        other = small.submit([3], 9)
    assert ids_of(other) == expected and ids_of(failing.read()) == expected[:2]
    with pytest.raises(ZeroDivisionError):
        failing.read()
    with pytest.raises(FuselineError, match="has failed"):
        next(iter(failing))
    with pytest.raises(FuselineError, match="within one of its own calls"):
        ids_of(waiting)


def test_a_reset_spares_what_is_running(small):
    expected, gate = [*small.stream([3, 4], 9)], Gate(at=3)
    reply = small.submit([3, 4], 9, constraint=gate)
    gate.reached.wait()
    small.reset()
    gate.opened.set()
    assert ids_of(reply) == expected
    assert ids_of(again := small.submit([3, 4], 9)) == expected and again.cached_tokens == 0


def test_more_streams_than_slots_in_one_thread_and_in_many(small):
    expected = [[*small.stream([n], 20)] for n in range(6)]
    streams = [small.stream([n], 20) for n in range(6)]
    assert [*map(list, zip(*zip(*streams, strict=True), strict=True))] == expected
    logits = small.logits([1, 2, 3])

    def work(n):
        assert np.array_equal(small.logits([1, 2, 3]), logits)
        next(small.stream([n], 20))
        return [*small.stream([n], 20)]

    with ThreadPoolExecutor(6) as pool:
        assert [*pool.map(work, [*range(6)] * 5)] == expected * 5
    assert small.load == (2, 0, 0)


def test_a_lone_stream_runs_on_its_readers_thread_and_only_as_it_is_read(small):
    threads = []
    note = lambda _, scores: threads.append(threading.get_ident()) or scores  # noqa: E731
    stream = small.stream([3], 20, logits_processor=note)
    assert len([*itertools.islice(stream, 3)]) == 3 and small.load.running == 1
    stream.close()
    assert threads == [threading.get_ident()] * 3 and small.load.running == 0


def test_a_callback_may_hold_the_last_reference_to_its_model(small):
    gate, gone, threads = Gate(), threading.Event(), []
    gate.lm = small.session()
    weakref.finalize(
        gate.lm._scheduler, lambda: threads.append(threading.get_ident()) or gone.set()
    )
    reply, opened = gate.lm.submit([3], 9, constraint=gate), gate.opened
    gate.reached.wait()
    del gate, reply
    opened.set()
    gone.wait()
    assert threads != [threading.get_ident()]


def test_ctrl_c_while_a_call_waits_for_its_turn(small):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for call in (small.generate, small.stream, small.logits):
            with held(small, input_ids=[1]):
                with pytest.raises(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, 0.02)
                    call([3])
                assert small.load == (2, 0, 0)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert ids_of(small.submit([3], 4)) == [*small.stream([3], 4)]


FORK_AND_EXIT = """
import os, sys, threading, fuseline
from tests.llm.together import Gate, held, ids_of

def in_child(work):
    if not (child := os.fork()):
        try:
            print(work(), flush=True)
        except fuseline.FuselineError as error:
            print(str(error).split(",")[0], flush=True)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

lm = fuseline.llm.load(sys.argv[1], "cpu")
expected = ids_of(lm.submit([3], 9))
in_child(lambda: ids_of(lm.submit([3], 9)) == expected)
with held(lm, input_ids=[1]):
    in_child(lambda: lm.generate([3], 9))
    in_child(lambda: ids_of(lm.session().submit([3], 9)) == expected)

def generate():
    while True:
        started.set()
        lm.generate([3], 9)

started = threading.Event()
threading.Thread(target=generate, daemon=True).start()
started.wait()
unread = [lm.submit([3], 30, constraint=Gate(at=-1)) for _ in range(200)]
"""


def test_fork_and_exit():
    assert run_python("-c", FORK_AND_EXIT, FILES / "version3/batch.fuse").splitlines() == [
        "True",
        "The session was in the middle of a call when the process forked",
        "True",
    ]


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_file_runs_one_request_at_a_time(version):
    lm = fuseline.llm.load(FILES / f"version{version}/batch.fuse", "cpu")
    sampled = {"temperature": 2.0, "max_new_tokens": 9}
    assert_as_alone(lm, [{"input_ids": [n], "seed": n, **sampled} for n in range(3)])
    assert lm.load == (1, 0, 0)
    controls = {"min_p": 0.1, "presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {1: 1}}
    for name, x in (controls | {"logprobs": 0, "constraint": Gate()}).items():
        with pytest.raises(FuselineError, match=rf"cannot apply (a )?{name}\.\nCompile"):
            lm.submit([1], **sampled, **{name: x})


@on_cpu
def test_a_bad_request_is_refused_at_once(lm):
    for request, message in [
        ({"input_ids": [[1], [2]]}, "a batch of one"),
        ({"max_new_tokens": LENGTH}, "max_length is"),
        ({"logprobs": 21}, "logprobs must be from 0 to 20"),
        ({"logprobs": 0.5}, "logprobs must be an integer"),
        ({"logprobs": 1, "num_beams": 2}, "neither logprobs nor a constraint"),
        ({"constraint": print}, "must have the methods"),
        ({"min_p": 1.5}, "min_p must be a number from 0 to 1"),
        ({"presence_penalty": 2.5}, "presence_penalty must be a number from -2 to 2"),
        ({"frequency_penalty": float("nan")}, "frequency_penalty must be"),
        ({"logit_bias": [1]}, "must map token ids"),
        ({"logit_bias": {256: 1}}, "has the key 256, and the model's ids are from 0 to 255"),
        ({"logit_bias": {1.5: 1}}, "has the key 1.5"),
        ({"logit_bias": {1: -float("inf")}}, "from -100 to 100"),
        ({"inputs_embeds": np.ones((1, 2, 3), "f"), "input_ids": None}, "inputs_embeds"),
    ]:
        with pytest.raises(FuselineError, match=message):
            lm.submit(**{"input_ids": [1]} | request)
    assert lm.load == (SLOTS, 0, 0)


@everywhere
def test_a_draft_changes_neither_penalties_nor_log_probabilities(lm):
    """A constraint turns the draft off."""
    others = [*range(3, 256)]
    options = {"suppress_tokens": others, "frequency_penalty": 0.05, "presence_penalty": 0.3}
    options |= {"repetition_penalty": 1.05, "temperature": 0.7, "seed": 0, "logprobs": 1}
    drafted = [*lm.submit(prompt(4), 90, **options)]
    assert 0 < lm.speculation.accepted < lm.speculation.proposed
    lm.reset()
    assert drafted == [*lm.submit(prompt(4), 90, **options, constraint=Gate(at=-1))]
    assert lm.speculation == (0, 0, 0)
