"""The token loop, on a toy model whose every token depends on the whole of its cache."""

import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch

import fuseline
from fuseline import FuselineError
from fuseline.runtime.language_model import LanguageModel, load
from tests.harness import home, run_python
from tests.runtime import programs
from tests.runtime import toy_model as toy
from tests.runtime.toy_model import reply

PROMPT = [5, 9, 20, 7, 33]


def model(device, **options):
    return LanguageModel.from_flat(toy.flat(device, **options), device)


@pytest.fixture
def lm(device):
    return model(device)


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(0, toy.MUTE, length).tolist()


def work(lm, prompt):
    """The tokens ever prefilled and decoded in the first row, once `prompt` has run."""
    return lm._logits(prompt)[0, [toy.PREFILLED, toy.DECODED]].tolist()


def assert_usable(lm):
    assert lm.generate(PROMPT, 8).tolist() == [PROMPT + reply(PROMPT, 8)]


@pytest.mark.parametrize("max_batch", [1, 4])
def test_prompts_of_any_length(device, max_batch):
    lm = model(device, max_batch=max_batch)
    for length in (1, 31, 32, 33, 48, 49, 150, toy.MAX_LENGTH - 1):
        prompt, count = prompt_of(length, length), min(60, toy.MAX_LENGTH - length)
        assert lm.generate(prompt, count).tolist() == [prompt + reply(prompt, count)]


def test_chunks_have_few_widths(lm):
    for length, width in ((2, 32), (32, 32), (33, 48), (50, 32), (96, 48)):
        lm.reset()
        assert lm._logits(prompt_of(length))[0, toy.WIDTH] == width


def test_batch_padded_on_either_side(lm):
    prompts = [prompt_of(length, length) for length in (120, 3, 50)]
    ids, mask = np.full((3, 120), -1), np.zeros((3, 120), bool)
    for row, place in enumerate((slice(None), slice(117, None), slice(50))):
        ids[row, place], mask[row, place] = prompts[row], True
    replies = [reply(prompt, 20) for prompt in prompts]
    assert np.array_equal(lm.generate(ids, 20, attention_mask=mask), np.hstack([ids, replies]))
    assert list(lm.stream(ids, 20, attention_mask=mask)) == np.transpose(replies).tolist()
    assert_usable(lm)


def test_end_tokens(device):
    other = prompt_of(5)
    first, second = reply(PROMPT, 30), reply(other, 30)
    ends = [first[2], second[6]]
    assert not set(ends) & {*first[:2], *second[:6]}
    lm = model(device, end_tokens=ends)
    padded = first[:3] + [toy.PAD] * 4
    assert lm.generate([PROMPT, other], 30).tolist() == [PROMPT + padded, other + second[:7]]
    assert list(lm.stream(PROMPT, 30)) == first[:3]
    assert list(lm.stream(PROMPT, 30, eos_token_id=first[0])) == first[:1]
    assert list(lm.stream(PROMPT, 30, eos_token_id=[])) == first
    # Steps ran past the first row's end, and the cache holds their tokens, not the padding.
    lm.generate([PROMPT, other], 30)
    assert list(lm.stream(PROMPT + padded, 9, eos_token_id=[])) == reply(PROMPT + padded, 9)


def test_only_what_the_cache_lacks_is_run(lm):
    (ids,) = lm.generate(PROMPT, 10).tolist()
    assert work(lm, [*ids, 4, 4]) == [5 + 3, 9]
    assert work(lm, [*ids, 4, 4]) == [8 + 1, 9]
    assert work(lm, [*ids[:7], 0, 0]) == [9 + 2, 9]
    lm.reset()
    assert work(lm, ids) == [11 + 15, 9]


def test_one_new_token_is_decoded(lm):
    ids = np.array([prompt_of(12, 1), prompt_of(12, 2)])
    for length in range(4, 13):
        logits = lm._logits(ids[:, :length])
        chosen = logits[:, toy.COUNTERS :].argmax(1) + toy.COUNTERS
        assert chosen.tolist() == [reply(row[:length], 1)[0] for row in ids.tolist()]
        assert logits[:, [toy.PREFILLED, toy.DECODED]].tolist() == [[4, length - 4]] * 2


def test_abandoned_stream(lm):
    """Steps that ran ahead of the reader do not count."""
    expected = reply(PROMPT, 20)
    assert list(islice(lm.stream(PROMPT, 100), 4)) == expected[:4]
    assert work(lm, PROMPT + expected[:12])[0] == 5 + 12 - 3
    assert list(lm.stream(PROMPT + expected[:12], 8)) == expected[12:]


def test_sampling(lm):
    options = {"temperature": 1.5, "top_p": 0.5, "top_k": 7}
    tokens = lm.generate([PROMPT, PROMPT], 9, seed=2**63 + 11, **options)[:, 5:]
    assert tokens.tolist() == [reply(PROMPT, 9, 3 + 10 + 21 + 11 + row) for row in range(2)]
    assert len({next(lm.stream(PROMPT, **options)) for _ in range(20)}) > 1
    assert list(lm.stream(PROMPT, 9, top_k=7, seed=1)) == reply(PROMPT, 9)


def test_results_are_of_the_inputs_kind(lm, device):
    device = home(device)
    expected = [PROMPT + reply(PROMPT, 3)]
    result = lm.generate(torch.tensor([PROMPT], dtype=torch.int32, device=device), 3)
    torch.testing.assert_close(result, torch.tensor(expected, device=device))
    np.testing.assert_array_equal(lm.generate(np.uint8(PROMPT), 3), expected, strict=True)


@pytest.mark.parametrize("call", ["generate", "stream"])
def test_bad_requests_change_nothing(lm, call):
    stream = lm.stream(PROMPT, 10)
    assert next(stream) == reply(PROMPT, 1)[0]
    for ids, options, message in [
        ([], {}, "prompt is empty"),
        (np.zeros((0, 3), int), {}, "no prompt"),
        ([[1]] * 5, {}, "5 prompts, and max_batch is 4"),
        ([[1], [2]], {"attention_mask": [[1], [0]]}, "Prompt 1 is empty"),
        ([1, 64], {}, "id 64 at position 1, and the model's ids are from 0 to 63"),
        ([-1], {}, "id -1"),
        ([2**32 + 1], {}, "id 4294967297"),
        ([1] * 190, {"max_new_tokens": 11}, "at most 10 new tokens"),
        ([1] * 201, {}, "Shorten the prompt"),
        ([[1, 2], [3]], {}, "differ in length"),
        ([1.0], {}, "must be integers, not float64"),
        (torch.ones(2, dtype=torch.bfloat16), {}, "cannot be read as integers"),
        ("hello", {}, "got a str"),
        ([[[1]]], {}, r"shape \[1, 1, 1\]"),
        ([1, 2], {"attention_mask": [1]}, "must be the same"),
        ([1, 2], {"attention_mask": [1, 2]}, "1 for a token and 0 for padding"),
        ([1], {"max_new_tokens": 0}, "at least 1"),
        ([1], {"max_new_tokens": 2**63 - 1}, "max_length is 200"),
        ([1], {"max_new_tokens": 2**70}, "64 bits"),
        ([1], {"max_new_tokens": 1.5}, "must be an integer"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"temperature": "hot"}, "must be a number"),
        ([1], {"top_k": -1}, "top_k"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"top_p": 1.1}, "top_p"),
        ([1], {"eos_token_id": [64]}, "end tokens"),
    ]:
        with pytest.raises(FuselineError, match=message):
            getattr(lm, call)(ids, **options)
    assert list(stream) == reply(PROMPT, 10)[1:]
    assert work(lm, [*PROMPT, 0, 0]) == [5 + 2, 9]


def test_a_stream_outlasts_other_calls(lm):
    for interfere in (
        lm.reset,
        lambda: assert_usable(lm),
        lambda: lm.stream([1]),
        lambda: lm._logits([1, 2]),
    ):
        stream = lm.stream(PROMPT, 30)
        first = next(stream)
        interfere()
        assert [first, *stream] == reply(PROMPT, 30)


@pytest.mark.parametrize(("token", "message"), [(toy.SETS_FLAG, "index"), (toy.MUTE, "not log")])
def test_failure_midway(lm, token, message):
    with pytest.raises(FuselineError, match=message):
        lm.generate([*PROMPT, token], 8)
    assert_usable(lm)


def test_ctrl_c(device):
    length = 1 << 20  # Each token reads the whole cache, so this would take hours.
    lm = model(device, max_batch=1, max_length=length)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            lm.generate(PROMPT, length - len(PROMPT))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert_usable(lm)


def test_threads_take_turns(lm):
    prompts = [prompt_of(20, seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda prompt: lm.generate(prompt, 40).tolist(), prompts)
    assert list(results) == [[prompt + reply(prompt, 40)] for prompt in prompts]


def test_saved_model_needs_no_torch(lm, device, tmp_path):
    lm.generate([1, 2, 3], 5)
    lm.save(tmp_path / "toy.fuse")
    script = (
        "import sys; from fuseline.runtime.language_model import load\n"
        f"print(list(load(*sys.argv[1:]).stream({PROMPT}, 6)), 'torch' in sys.modules)"
    )
    printed = run_python("-c", script, tmp_path / "toy.fuse", device)
    assert printed.strip() == f"{reply(PROMPT, 6)} False"


def test_each_loader_names_the_other(tmp_path):
    model("cpu").save(tmp_path / "toy.fuse")
    programs.load(programs.adder()).save(tmp_path / "adder.fuse")
    with pytest.raises(FuselineError, match=r"fuseline\.llm\.load"):
        fuseline.load(tmp_path / "toy.fuse")
    with pytest.raises(FuselineError, match="not a language model"):
        load(tmp_path / "adder.fuse")


def test_log_must_be_visible():
    flat = toy.flat("cpu")
    flat.header["variants"][0]["states"][4]["visible"] = False
    with pytest.raises(FuselineError, match="needs a visible state 'log' of 3200 bytes"):
        LanguageModel.from_flat(flat, "cpu")


def test_report():
    report = model("cpu").report
    assert (report.dispatches, report.state_bytes) == (1, 16 * (2 * 200 + 64 + 4))
    assert "state         7.3 KiB" in str(report)
