"""`accelerate(model).generate` gives what transformers does, from a program or with a warning."""

import copy
import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch.testing import assert_close

import fuseline
from fuseline import FuselineError, FuselineWarning
from fuseline.llm import LanguageModel
from tests.cases.case import net
from tests.llm.families import decoder, text
from tests.llm.test_encoder_decoders import bart, padded_sources, sounds, whisper
from tests.llm.test_layers import MODELS as LAYERS
from tests.llm.test_layers import SWITCH
from tests.llm.test_pictures import qwen3_vl, with_grids

pytestmark = pytest.mark.xdist_group("accelerate-generate")
PROMPTS = {"input_ids": text(7, batch=2), "attention_mask": torch.ones(2, 7, dtype=torch.long)}
PADDED = PROMPTS | {"attention_mask": (torch.arange(7) >= torch.tensor([[0], [3]])).long()}


@pytest.fixture(autouse=True)
def compiles(monkeypatch):
    """The length and the batch of each. A warning that a test does not expect fails it."""
    found, compile = [], fuseline.llm.compile

    def counted(model, *sizes, **options):
        found.append(sizes[:2])
        return compile(model, *sizes, **options)

    monkeypatch.setattr("fuseline.llm.compile", counted)
    monkeypatch.setattr("fuseline.dropin.programs.Programs.compile", None)  # no second program
    with warnings.catch_warnings():
        warnings.simplefilter("error", FuselineWarning)
        yield found


@pytest.fixture
def on_host(monkeypatch):
    """The names of the processors for which tokens have waited."""
    found, stream = [], LanguageModel.stream

    def watched(*args, **settings):
        found.extend(type(x).__name__ for own in settings["logits_processor"] or () for x in own)
        return stream(*args, **settings)

    monkeypatch.setattr(LanguageModel, "stream", watched)
    return found


def llama():
    model = decoder("llama", num_hidden_layers=1)
    model.generation_config.update(eos_token_id=[2, *range(100, 110)], bad_words_ids=[[5]])
    return model


def speech():
    model = whisper()
    config = model.generation_config
    config.update(suppress_tokens=[7, 9], max_length=12, pad_token_id=2)
    config.no_timestamps_token_id, config.prev_sot_token_id = 235, 234  # Timestamps follow.
    config.decoder_start_token_id = model.config.decoder_start_token_id = 228
    config.lang_to_id = {"<|en|>": 229, "<|de|>": 230, "<|fr|>": 231}
    config.task_to_id = {"translate": 232, "transcribe": 233}
    return model


@functools.cache
def pair(make):
    return (model := make()), fuseline.accelerate(model, max_length=48, device="cpu")


def same(make, *args, **given):
    model, fast = pair(make)
    expected = model.generate(*args, **given)
    assert_close(fast.generate(*args, **given), expected, rtol=0, atol=0)
    return expected


@pytest.mark.parametrize(
    ("settings", "waiting"),
    [
        ({}, []),
        ({"max_length": 12, "forced_eos_token_id": 9, "forced_bos_token_id": 8}, []),
        ({"min_new_tokens": 15, "renormalize_logits": True}, []),
        ({"min_length": 19, "suppress_tokens": [*range(120, 300)], "eos_token_id": 110}, []),
        ({"begin_suppress_tokens": [*range(200)], "eos_token_id": None}, []),
        ({"do_sample": True, "top_k": 1, "temperature": 3.0, "num_return_sequences": 2}, []),
        ({"do_sample": True, "top_p": 1e-6}, []),
        ({"do_sample": True, "min_p": 1.0, "top_k": 0}, []),
        ({"no_repeat_ngram_size": 1}, []),
        (
            {"sequence_bias": [[[9], 9.0]], "repetition_penalty": 3.0},
            ["SequenceBiasLogitsProcessor", "RepetitionPenaltyLogitsProcessor"],
        ),
    ],
    ids=",".join,
)
def test_settings(on_host, settings, waiting):
    given = {name: x[1:] if "num_return_sequences" in settings else x for name, x in PADDED.items()}
    same(llama, **given, **settings, bad_words_ids=None)
    assert on_host == waiting


def test_a_penalty_runs_on_the_device_unless_it_counts_padding(on_host):
    """Whether it does depends on the version of transformers."""
    same(llama, **PROMPTS, repetition_penalty=1.5, bad_words_ids=None)
    assert not on_host
    for beams in (1, 2):
        same(llama, **PADDED, repetition_penalty=1.5, num_beams=beams, bad_words_ids=None)


def test_ngrams_across_a_gap_wait_for_the_host(on_host):
    mask = PROMPTS["attention_mask"].index_fill(1, torch.tensor(3), 0)
    same(llama, **PROMPTS | {"attention_mask": mask}, no_repeat_ngram_size=2, bad_words_ids=None)
    assert on_host == ["NoRepeatNGramLogitsProcessor"]


def test_pytorch_takes_a_call_that_spans_the_rotary_switch():
    longrope = LAYERS["longrope"]
    same(longrope, text(SWITCH - 3), max_new_tokens=4)
    same(longrope, text(SWITCH + 1), max_new_tokens=4)
    mask = (torch.arange(SWITCH + 1) >= torch.tensor([[0], [9]])).long()
    with pytest.warns(FuselineWarning, match="rotary embedding's switch"):
        same(longrope, text(SWITCH + 1, batch=2), attention_mask=mask, max_new_tokens=4)
        same(longrope, text(SWITCH - 3), max_new_tokens=9)


def test_beams_are_padded_by_the_config_whatever_ends_them():
    from transformers import EosTokenCriteria, StoppingCriteriaList

    given = padded_sources() | {"pad_token_id": 0, "max_new_tokens": 20}
    criteria = StoppingCriteriaList([EosTokenCriteria([*range(30, 90)])])
    assert (
        same(bart, **given, stopping_criteria=criteria, forced_eos_token_id=None)[:, -1].min() == 2
    )
    same(bart, **given, eos_token_id=999)


def test_the_modules_generation_config_is_followed_with_no_compile(compiles, monkeypatch):
    first = same(llama, **PROMPTS)
    compiles.clear()
    for each in pair(llama):
        monkeypatch.setattr(each.generation_config, "bad_words_ids", [[first[0, 7].item()]])
        monkeypatch.setattr(each.generation_config, "max_new_tokens", 3)
    assert same(llama, **PROMPTS)[0, 7] != first[0, 7] and not compiles


def test_sampling_follows_pytorchs_seed():
    def sample(seed):
        torch.manual_seed(seed)
        options = {"do_sample": True, "num_return_sequences": 2, "max_new_tokens": 6}
        return [pair(llama)[1].generate(text(5), **options).tolist() for _ in range(2)]

    first = sample(1)
    assert first == sample(1) != sample(2) and first[0] != first[1] and first[0][0] != first[0][1]


class Recorder(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize("ends", [2, None])
def test_a_streamer_and_stopping_criteria(ends):
    def criteria(ids, scores):
        return ids.shape[1] >= torch.tensor([9, 12])

    given = PADDED | {"stopping_criteria": [criteria], "eos_token_id": ends}
    heard = Recorder(), Recorder()
    expected, actual = (
        x.generate(**given, streamer=y) for x, y in zip(pair(llama), heard, strict=True)
    )
    assert actual.tolist() == expected.tolist() and heard[0] == heard[1] and len(heard[0]) == 7


def test_embeddings_and_threads():
    same(llama, inputs_embeds=torch.randn(2, 5, 64), max_length=14, min_length=12)
    with ThreadPoolExecutor(2) as pool:
        [*pool.map(lambda n: same(llama, text(5, n)), range(6))]


def test_it_compiles_again_to_grow_and_for_new_weights(compiles):
    fast = fuseline.accelerate(model := llama(), max_length=16, device="cpu")

    def check(ids):
        assert_close(fast.generate(ids, max_new_tokens=6), model.generate(ids, max_new_tokens=6))

    for ids in text(10), text(3), text(11, batch=3), text(4), text(26, batch=4):
        check(ids)
    assert compiles == [(16, 1), (32, 4)]
    for each in fast, model:
        each.lm_head.weight.data.neg_()
    check(text(4))
    assert len(compiles) == 3 and copy.deepcopy(fast).can_generate()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"return_dict_in_generate": True, "output_scores": True}, "return_dict_in_generate"),
        ({"num_beams": 2, "do_sample": True}, "cannot sample"),
        ({"num_beams": 2, "num_return_sequences": 2}, "one sequence"),
        ({"num_beams": 2, "max_time": 1e6}, "MaxTimeCriteria"),
        ({"past_key_values": transformers.DynamicCache()}, "past_key_values"),
        ({"position_ids": torch.arange(0, 14, 2).expand(2, 7)}, "position_ids"),
        ({"attention_mask": PADDED["attention_mask"].flip(1)}, "padded on the right"),
        ({"inputs_embeds": torch.ones(2, 7, 64)}, "not both"),
        (
            {"input_ids": text(7), "attention_mask": None, "prompt_lookup_num_tokens": 2},
            "assisted generation",
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_pytorch_runs_the_rest_with_one_warning(given, cause):
    def generated(model):
        torch.manual_seed(0)
        result = model.generate(**PROMPTS | copy.deepcopy(given), max_new_tokens=3)
        return result if torch.is_tensor(result) else (result.sequences, result.scores)

    model, fast = pair(llama)
    with pytest.warns(FuselineWarning, match=cause) as caught:
        assert_close(generated(fast), generated(model))
    assert sum(x.category is FuselineWarning for x in caught) == 1


def test_hooks_and_refusals(compiles):
    fast, calls = fuseline.accelerate(model := llama(), device="cpu"), []
    fast.register_forward_hook(lambda *_: calls.append(None))
    with pytest.warns(FuselineWarning, match="hook"):
        fast.generate(text(4), min_new_tokens=3, max_new_tokens=3)
    assert len(calls) == 3
    with pytest.raises(FuselineError, match="return_dict_in_generate"):
        fuseline.accelerate(model, fallback="error").generate(text(4), return_dict_in_generate=True)
    with pytest.raises(FuselineError, match="training mode"):
        fast.train().generate(text(4))
    assert not compiles


def test_a_model_that_cannot_be_compiled_is_tried_once(compiles):
    model = llama()
    model.model.layers[0].mlp = net(lambda m, x: x.cumsum(1))
    fast = fuseline.accelerate(model, device="cpu")
    with pytest.warns(FuselineWarning, match="mixes tokens"):
        for _ in range(2):
            assert_close(*(x.generate(text(4), max_new_tokens=9) for x in (fast, model)))
    assert len(compiles) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_beams": 1, "begin_suppress_tokens": [*range(3, 200)]},
        {
            "num_beams": 5,
            "early_stopping": True,
            "max_length": 9,
            "decoder_input_ids": text(3, 2, 2),
        },
        {"encoder_repetition_penalty": 2.0, "attention_mask": None},
    ],
    ids=",".join,
)
def test_an_encoder_decoder(settings):
    same(bart, **padded_sources() | settings)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"decoder_start_token_id": 9}, "own start token"),
        ({"attention_mask": padded_sources()["attention_mask"].flip(1)}, "on the right"),
        (
            {"decoder_input_ids": PADDED["input_ids"]}
            | {"decoder_attention_mask": PADDED["attention_mask"]},
            "has padding",
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_pytorch_runs_of_an_encoder_decoder(given, cause):
    with pytest.warns(FuselineWarning, match=cause):
        same(bart, **padded_sources() | given, max_new_tokens=6)


def test_speech_with_its_language_detected(on_host):
    model, fast = pair(speech)
    assert_close(fast.detect_language(sounds()), model.detect_language(sounds()))
    for settings in {}, {"language": ["de", "fr"], "num_beams": 3}:
        same(speech, sounds(), **settings)
    same(speech, sounds(), prompt_ids=torch.tensor([234, 20, 30]))
    assert not on_host


def test_a_long_recording_with_timestamps():
    given = {"attention_mask": (torch.arange(120) < torch.tensor([[120], [70]])).long()}
    given |= {"input_features": torch.cat([*map(sounds, range(3))], 2), "return_segments": True}
    expected, actual = (x.generate(**given, return_timestamps=True) for x in pair(speech))
    assert_close(actual, expected)
    assert len(expected["segments"][0]) >= 3


def test_pictures(compiles):
    """transformers notes this model's positions in it, which must not count as a change."""
    replies = [same(qwen3_vl, **with_grids([grid])).tolist() for grid in ((3, 4), (4, 3))]
    assert replies[0] != replies[1] and len(compiles) == 1
