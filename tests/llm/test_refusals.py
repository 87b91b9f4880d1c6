"""Bad input, and models that cannot be served, get an error that names the cause."""

from functools import partial

import pytest
import torch

import fuseline
from fuseline import FuselineError
from tests.harness import assert_same_bits
from tests.llm.models import MAIN, MAX_LENGTH, VOCABULARY, causal_model, tokens
from tests.llm.served import on, teacher_forced


def ones(*shape):
    return torch.ones(shape, dtype=torch.int64)


# The prompt, the other arguments, and what the message must say.
MISTAKES = {
    "empty prompt": (ones(1, 0), {}, "empty"),
    "no rows": (ones(0, 4), {}, "empty|batch"),
    "row of padding": (ones(2, 2), {"attention_mask": torch.tensor([[1, 1], [0, 0]])}, "empty"),
    "token too large": (torch.tensor([[5, VOCABULARY, 5]]), {}, str(VOCABULARY)),
    "token past 32 bits": (torch.tensor([[5, 2**32 + 5]]), {}, str(2**32 + 5)),
    "negative token": (torch.tensor([[5, -1]]), {}, "-1"),
    "float tokens": (torch.ones(1, 4), {}, "float32"),
    "text": ("Hello", {}, "input_ids"),
    "three axes": (ones(1, 2, 3), {}, "input_ids"),
    "long prompt": (ones(1, MAX_LENGTH + 1), {}, "max_length"),
    "long reply": (ones(1, 10), {"max_new_tokens": MAX_LENGTH - 9}, "max_length"),
    "negative reply": (ones(1, 4), {"max_new_tokens": -1}, "max_new_tokens"),
    "large batch": (ones(MAIN.max_batch + 1, 4), {}, "max_batch"),
    "mask of other shape": (ones(2, 4), {"attention_mask": ones(2, 5)}, "attention_mask"),
    "negative temperature": (ones(1, 4), {"temperature": -1.0}, "temperature"),
    "NaN temperature": (ones(1, 4), {"temperature": float("nan")}, "temperature"),
    "negative top_k": (ones(1, 4), {"temperature": 1.0, "top_k": -2}, "top_k"),
    "top_p above one": (ones(1, 4), {"temperature": 1.0, "top_p": 1.5}, "top_p"),
}


@on([MAIN])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_bad_input_leaves_the_cache_as_it_was(lm, mistake):
    """Prefill rounds otherwise than decode, so a cache that was filled again has other bits."""
    ids, options, message = MISTAKES[mistake]
    text = tokens(1, 20)
    expected = teacher_forced(lm, text, 10)[:, -1]
    lm.reset()
    teacher_forced(lm, text[:, :-1], 10)
    with pytest.raises(FuselineError, match=message):
        lm.generate(ids, **{"max_new_tokens": 4, **options})
    assert_same_bits(lm._logits(text), expected)


@on([MAIN])
def test_stream_checks_its_prompt_too(lm):
    with pytest.raises(FuselineError, match=str(VOCABULARY)):
        next(lm.stream(torch.tensor([[VOCABULARY]]), 4))


DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 10_000.0, "factor": 2.0}
UNSERVED = {
    "mamba 1": (partial(causal_model, "mamba"), "mixes tokens"),
    "alibi": (partial(causal_model, "bloom"), "alibi|attention"),
    "dynamic rope": (partial(causal_model, "llama", rope_parameters=DYNAMIC_ROPE), "dynamic"),
}


@pytest.mark.parametrize("name", UNSERVED)
def test_architecture_that_cannot_be_served(name):
    make, reason = UNSERVED[name]
    model = make()
    with pytest.raises(FuselineError, match=f"(?i){reason}"):
        fuseline.llm.compile(model, max_length=4096 if "rope" in name else 64, device="cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 0}, "max_length"),
        ({"max_length": 2049}, "2048"),  # GPT-2 has no embedding for a later position
        ({"max_batch": 0}, "max_batch"),
        ({"quantize": "int3"}, "int3"),
        ({"dtype": torch.int8}, "dtype"),
    ],
)
def test_bad_option(options, message):
    with pytest.raises(FuselineError, match=message):
        fuseline.llm.compile(causal_model("gpt2"), device="cpu", **{"max_length": 64, **options})


def test_file_that_is_no_language_model(tmp_path):
    fuseline.compile(torch.relu, (torch.ones(3),), device="cpu").save(tmp_path / "relu.fuse")
    with pytest.raises(FuselineError, match="language model"):
        fuseline.llm.load(tmp_path / "relu.fuse", device="cpu")
