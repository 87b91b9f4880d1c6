"""A checkpoint's generation_config, and a call's overrides, give what they give in transformers."""

import copy
import functools
import pickle
from pathlib import Path

import pytest
import torch

import fuseline
from fuseline import FuselineError
from fuseline.llm.generation_config import describe_config
from fuseline.runtime.language_model import LanguageModel
from tests.llm.from_c import from_c
from tests.llm.models import MAIN, PAD, VOCABULARY, causal_model, padded, tokens
from tests.llm.served import on

NEW = 12


def from_transformers(model, ids, mask=None, **options):
    mask = torch.ones_like(ids) if mask is None else mask
    return model.generate(ids, attention_mask=mask, **{"do_sample": False, **options}).tolist()


def common_tokens(length):
    """So much of the vocabulary that a penalty for repeating it is bound to matter."""
    return torch.randperm(VOCABULARY - 1)[None, :length] + 1


# From the plain reply to a prompt of this length, to the end token and settings that change it.
SETTINGS = {
    "reward": (9, lambda _: {"repetition_penalty": 0.2}),
    "suppress": (9, lambda plain: {"suppress_tokens": [plain[0], plain[3], plain[4]]}),
    "begin": (9, lambda plain: {"begin_suppress_tokens": plain[:4]}),
    "min_new_tokens": (9, lambda plain: {"eos_token_id": plain[2], "min_new_tokens": 3}),
    "min_length": (9, lambda plain: {"eos_token_id": plain[1:3], "min_length": 11}),
    "min_new_tokens first": (
        9,
        lambda plain: {"eos_token_id": plain[2], "min_length": 20, "min_new_tokens": 2},
    ),
    "forced first": (1, lambda _: {"forced_bos_token_id": 777}),
    "forced last": (9, lambda _: {"forced_eos_token_id": [900, 800]}),
    "forced and suppressed": (
        9,
        lambda _: {"forced_eos_token_id": [800, 900], "suppress_tokens": [800]},
    ),
}


@on([MAIN], metal=[MAIN])
@pytest.mark.parametrize("name", SETTINGS)
def test_setting_in_the_call(served, lm, name):
    length, make = SETTINGS[name]
    model, ids = served.oracle.exact, tokens(1, length)
    plain = served.greedy(ids, 6)
    settings = {"eos_token_id": 2} | make(plain[0, length:].tolist())
    expected = from_transformers(model, ids, max_new_tokens=6, **settings)
    assert expected != plain.tolist()
    assert lm.generate(ids, 6, **settings).tolist() == expected
    assert lm.generate(ids, 6, eos_token_id=[]).tolist() == plain.tolist()


@on([MAIN])
def test_begin_follows_a_forced_first_token(served, lm):
    model, forced = served.oracle.exact, {"forced_bos_token_id": 777, "eos_token_id": 2}
    for ids in (tokens(1, 1), tokens(1, 2)):
        (text,) = from_transformers(model, ids, max_new_tokens=3, **forced)
        settings = forced | {"begin_suppress_tokens": [777, text[2]]}
        expected = from_transformers(model, ids, max_new_tokens=3, **settings)
        assert expected != [text]
        assert lm.generate(ids, 3, **settings).tolist() == expected


@on([MAIN])
def test_penalty_counts_the_prompt_and_the_reply_of_each_turn(served, lm):
    """The cache spares most of each prompt its prefill. An edit takes tokens out of it."""
    settings, text = {"repetition_penalty": 1.5, "eos_token_id": 2}, common_tokens(700)
    for keep in (None, None, 300):
        text = torch.cat([text[:, :keep], tokens(1, 3)], dim=1)
        expected = from_transformers(served.oracle.exact, text, max_new_tokens=NEW, **settings)
        assert expected != lm.generate(text, NEW, eos_token_id=2).tolist()
        text = lm.generate(text, NEW, **settings)
        assert text.tolist() == expected


@on([MAIN])
def test_a_penalty_covers_the_reply(lm):
    reply = lm.generate([5], 300, temperature=0.3, seed=0, eos_token_id=[], repetition_penalty=1e3)
    assert len(set(reply[0])) == 301
    assert len(set(lm.generate([5], 300, temperature=0.3, seed=0, eos_token_id=[])[0])) < 301


@on([MAIN], metal=[MAIN])
def test_padding_counts_as_in_transformers(served, lm):
    prompts = [tokens(1, length)[0] for length in (1, 9, 4)]
    ids, mask = padded(prompts, "left")
    first = [int(served.greedy(prompt[None], 1)[0, -1]) for prompt in prompts]
    ids[0, 0] = first[0]  # masked out, and a part of n-grams all the same
    for settings in (
        {"forced_bos_token_id": 777, "eos_token_id": 2},
        {"no_repeat_ngram_size": 1, "eos_token_id": 2},
        {"min_length": 9, "eos_token_id": first[::2], "pad_token_id": 7},
        {"min_length": 10, "eos_token_id": first, "forced_eos_token_id": 2},
    ):
        expected = from_transformers(served.oracle.exact, ids, mask, max_new_tokens=4, **settings)
        assert lm.generate(ids, 4, attention_mask=mask, **settings).tolist() == expected
    with pytest.raises(FuselineError, match="must be on the left"):
        lm.generate(ids, 4, attention_mask=mask.flip(1), no_repeat_ngram_size=2)


@on([MAIN])
def test_padding_is_not_penalised(served, lm):
    prompts, settings = [tokens(1, n)[0] for n in (3, 9)], {"repetition_penalty": 9.0}
    ids, mask = padded(prompts, "left")
    alone = [
        from_transformers(served.oracle.exact, x[None], max_new_tokens=2, **settings)[0][-2:]
        for x in prompts
    ]
    ids[0, :2] = torch.tensor(alone[0])
    assert lm.generate(ids, 2, attention_mask=mask, **settings)[:, -2:].tolist() == alone


@on([MAIN], metal=[MAIN])
def test_sampling_draws_from_the_processed_logits(served, lm):
    ids = tokens(1, 9)
    settings = {"repetition_penalty": 0.2, "forced_eos_token_id": 900, "eos_token_id": 2}
    expected = from_transformers(served.oracle.exact, ids, max_new_tokens=4, **settings)
    assert lm.generate(ids, 4, temperature=2.0, top_k=1, **settings).tolist() == expected
    others = set(range(VOCABULARY)) - {10, 20, 30}
    drawn = lm.stream(ids, 8, temperature=9.0, seed=0, suppress_tokens=others, eos_token_id=[])
    assert {10, 20, 30} >= (seen := set(drawn)) and len(seen) > 1


@functools.cache
def compiled():
    model = causal_model("llama", num_hidden_layers=1)
    model.generation_config.update(eos_token_id=2, repetition_penalty=0.3, forced_eos_token_id=9)
    return model, fuseline.llm.compile(model, max_length=40, max_batch=2, device="cpu")


def checkpoint(**settings):
    """The same program with another generation_config, which spares a compile."""
    model, lm = compiled()
    model, flat = copy.deepcopy(model), lm._loaded.flat()
    vars(model.generation_config).update(settings)
    flat.header["variants"][0]["generation"] |= describe_config(model, VOCABULARY)
    return model, LanguageModel.from_flat(flat, "cpu")


def test_settings_are_saved_and_can_be_turned_off(tmp_path):
    (model, lm), ids = compiled(), tokens(1, 5)
    lm.save(tmp_path / "model.fuse")
    copies = lm, fuseline.llm.load(tmp_path / "model.fuse", "cpu"), pickle.loads(pickle.dumps(lm))
    calls = (
        {},
        {"repetition_penalty": None},
        {"repetition_penalty": 1.0, "forced_eos_token_id": None},
    )
    expected = [from_transformers(model, ids, max_new_tokens=NEW, **call) for call in calls]
    assert expected[0] != expected[1] != expected[2]
    for each in copies:
        assert [each.generate(ids, NEW, **call).tolist() for call in calls] == expected
    assert list(lm.stream(ids, NEW)) == expected[0][0][5:]


@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 7},
        {"max_length": 8},
        {"max_length": 8, "max_new_tokens": 7},
        {"max_new_tokens": 7, "suppress_tokens": (3, VOCABULARY + 5), "eos_token_id": None},
        {"max_new_tokens": 7, "num_beams": 1, "length_penalty": 2.0, "chat_format": "chatml"},
        {"max_new_tokens": 7, "do_sample": True, "temperature": 9.0, "min_p": 0.1},
        {"max_new_tokens": 7, "top_k": 1, "penalty_alpha": 0.5, "renormalize_logits": True},
    ],
    ids=str,
)
def test_call_with_no_options(settings):
    (model, lm), ids = checkpoint(**settings), tokens(1, 5)
    assert lm.generate(ids).tolist() == from_transformers(model, ids)


def test_default_length_gives_way_to_the_cache():
    assert checkpoint(max_new_tokens=2048)[1].generate(tokens(1, 5)).shape == (1, 40)
    with pytest.raises(FuselineError, match="sets max_length to 5"):
        checkpoint(max_length=5)[1].generate(tokens(1, 5))


def test_end_tokens_are_the_generation_configs_alone():
    model, lm = checkpoint(eos_token_id=None, forced_bos_token_id=2, forced_eos_token_id=None)
    assert model.config.eos_token_id == 2
    ids = tokens(1, 1)
    assert lm.generate(ids, 4).tolist() == from_transformers(model, ids, max_new_tokens=4)


def test_with_no_pad_token_the_calls_end_token_pads():
    (model, lm), ids = checkpoint(pad_token_id=None, repetition_penalty=None), tokens(2, 5)
    end = int(lm.generate(ids, 3)[0, 5])
    expected = from_transformers(model, ids, max_new_tokens=3, eos_token_id=end)
    assert expected[0][5:] == [end] * 3
    assert lm.generate(ids, 3, eos_token_id=end).tolist() == expected


@pytest.mark.parametrize(
    ("settings", "is_masked"),
    [({}, True), ({"eos_token_id": [2, PAD]}, False), ({"pad_token_id": 7}, False)],
)
def test_without_a_mask_pad_tokens_are_padding(settings, is_masked):
    model, lm = checkpoint(repetition_penalty=None)
    ids, mask = padded([tokens(1, 2)[0], tokens(1, 9)[0]], "left")
    expected = model.generate(ids, max_new_tokens=4, do_sample=False, **settings).tolist()
    assert lm.generate(ids, 4, **settings).tolist() == expected
    assert (lm.generate(ids, 4, attention_mask=mask, **settings).tolist() == expected) is is_masked


def test_do_sample():
    _, lm = checkpoint(temperature=3.0, top_p=0.9, repetition_penalty=None)
    generate = functools.partial(lm.generate, tokens(1, 5), NEW, seed=1)
    greedy, sampled = generate(), generate(do_sample=True)
    assert not torch.equal(greedy, sampled)
    assert torch.equal(sampled, generate(temperature=3.0, top_p=0.9, top_k=50))
    assert torch.equal(greedy, generate(do_sample=True, top_k=1))
    assert torch.equal(greedy, generate(do_sample=False, temperature=3.0))
    with pytest.raises(FuselineError, match="needs a temperature above 0"):
        generate(do_sample=True, temperature=0)


def test_a_filter_that_is_not_implemented_matters_only_to_do_sample():
    _, lm = checkpoint(typical_p=0.1)
    with pytest.raises(FuselineError, match=r"typical_p to 0\.1"):
        lm.generate([5], 2, do_sample=True)
    assert lm.generate([5], 2, do_sample=True, typical_p=None)[0, -1] == 9


def test_do_sample_takes_the_checkpoints_min_p():
    (_, lm), ids = checkpoint(min_p=1.0, temperature=9.0), tokens(1, 5)
    greedy, sampled = [*lm.stream(ids, NEW)], {"do_sample": True, "seed": 0}
    assert [*lm.stream(ids, NEW, **sampled)] == greedy
    assert [token.id for token in lm.submit(ids, NEW, **sampled)] == greedy
    assert [*lm.stream(ids, NEW, **sampled, min_p=None)] != greedy


# A value that is on, and one beside None that is off.
UNIMPLEMENTED = {
    "num_beam_groups": (2, 1),
    "num_return_sequences": (2, 1),
    "encoder_no_repeat_ngram_size": (3, 0),
    "encoder_repetition_penalty": (1.2, 1.0),
    "guidance_scale": (3.0, 1.0),
    "penalty_alpha": (0.6, 0.0),
    "bad_words_ids": ([[4, 5]], []),
    "force_words_ids": ([[4]], []),
    "sequence_bias": ({(4,): -torch.inf}, []),
    "stop_strings": (["\n\N{SNOWMAN}"], []),
    "exponential_decay_length_penalty": ((2, 1.5), None),
    "remove_invalid_values": (True, False),
    "token_healing": (True, False),
    "dola_layers": ("high", None),
    "max_time": (0.5, None),
    "watermarking_config": (object(), None),
    "cache_implementation": ("quantized", None),
}


@pytest.mark.parametrize("name", UNIMPLEMENTED)
def test_setting_that_is_not_implemented(name):
    value, off = UNIMPLEMENTED[name]
    plain, lm = compiled()[1], checkpoint(**{name: value})[1]
    with pytest.raises(FuselineError, match=f"generation_config sets {name} to"):
        lm.generate([5], 3)
    with pytest.raises(FuselineError, match=name):
        plain.stream([5], 3, **{name: value})
    for each in (None, off):
        assert lm.generate([5], 3, **{name: each}).tolist() == plain.generate([5], 3).tolist()


def test_setting_of_a_later_transformers(monkeypatch):
    import transformers

    initialise = transformers.GenerationConfig.__init__
    later = lambda self, **given: initialise(self, **{"novelty": None, **given})  # noqa: E731
    monkeypatch.setattr(transformers.GenerationConfig, "__init__", later)
    _, lm = checkpoint(novelty=3)
    with pytest.raises(FuselineError, match="sets novelty to 3"):
        lm.generate([5], 2)
    assert lm.generate([5], 2, novelty=None)[0, -1] == 9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"repetition_penalty": float("nan")}, "repetition_penalty must be"),
        ({"repetition_penalty": 1e300}, "repetition_penalty must be"),
        ({"min_new_tokens": -1}, "min_new_tokens must be"),
        ({"min_length": 1.5}, "min_length must be"),
        ({"suppress_tokens": [VOCABULARY]}, f"suppress_tokens has the token id {VOCABULARY}"),
        ({"forced_bos_token_id": "<s>"}, "forced_bos_token_id must be token ids"),
        ({"repetition_penality": 1.1}, "no setting 'repetition_penality'"),
        ({"do_sample": "yes"}, "do_sample must be"),
    ],
    ids=str,
)
def test_bad_setting_leaves_a_stream_running(settings, message):
    _, lm = compiled()
    expected = list(lm.stream([5], 6))
    stream = lm.stream([5], 6)
    with pytest.raises(FuselineError, match=message):
        lm.generate([PAD], 3, **settings)
    assert list(stream) == expected


def test_c_follows_the_file(tmp_path):
    (model, lm), ids, path = compiled(), tokens(1, 5), tmp_path / "model.fuse"
    reply = functools.partial(from_c, path, ids[0].tolist(), NEW)
    expected = functools.partial(from_transformers, model, ids, max_new_tokens=NEW)
    lm.save(path)
    assert reply(None) == expected()
    assert reply(b'{"repetition_penalty": 2}') == expected(repetition_penalty=2.0) != expected()
    checkpoint(num_beams=3)[1].save(path)
    assert "num_beams is 3, and max_beams is 1" in reply(None)
    assert reply(b'{"num_beams": null}') == expected()


def test_file_of_format_version_1():
    lm = fuseline.llm.load(Path(__file__).parents[1] / "files/sentence.fuse", "cpu")
    reply = lm.generate([1], 3, repetition_penalty=1.0, num_beams=1, do_sample=False)
    assert reply.tolist() == [[1, 2, 3, 4]]
    with pytest.raises(FuselineError, match=r"cannot apply min_new_tokens\.\nCompile the model"):
        lm.generate([1], 3, min_new_tokens=2)
