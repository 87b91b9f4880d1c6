"""Models with an encoder, and beam search."""

import functools

import numpy as np
import pytest
import torch

import fuseline
from fuseline import FuselineError
from fuseline.runtime.language_model import LanguageModel
from tests.llm.families import (
    BASE,
    SPECIAL,
    assert_close,
    assert_same_tokens,
    compiled,
    config_of,
    grouped,
    random_model,
    text,
)
from tests.llm.from_c import from_c
from tests.llm.together import assert_as_alone

LAYERS = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 96))
}
BART = SPECIAL | LAYERS | {"d_model": 64, "init_std": 0.3, "tie_word_embeddings": False}
LANGUAGES = {"<|en|>": 250, "<|de|>": 251, "<|fr|>": 252}


def t5(family="t5", **more):
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4} | more
    config = config_of(family, **SPECIAL, **sizes, decoder_start_token_id=0, initializer_factor=3.0)
    return random_model("AutoModelForSeq2SeqLM", config)


def bart():
    model = random_model(
        "AutoModelForSeq2SeqLM", config_of("bart", **BART, max_position_embeddings=64)
    )
    ends = [2, *range(100, 120)]
    model.generation_config.update(num_beams=3, forced_bos_token_id=1, eos_token_id=ends)
    model.generation_config.update(no_repeat_ngram_size=2, min_length=5, length_penalty=2.0)
    return model


def whisper():
    sizes = {"num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 32}
    config = config_of(
        "whisper", **BART, **sizes, decoder_start_token_id=249, begin_suppress_tokens=[2]
    )
    model = random_model("AutoModelForSpeechSeq2Seq", config)
    speech = {"lang_to_id": LANGUAGES, "task_to_id": {"translate": 253, "transcribe": 254}}
    vars(model.generation_config).update(speech, no_timestamps_token_id=255, is_multilingual=True)
    model.generation_config._from_model_config = False
    return model


@functools.cache
def served(name, device):
    model = {"t5": t5, "bart": bart, "whisper": whisper}[name]()
    return model, compiled(model, device, max_batch=2, **{"max_length": 48} if name == "t5" else {})


def padded_sources():
    mask = (torch.arange(30) < torch.tensor([[11], [30]])).long()
    return {"input_ids": text(30, batch=2) * mask, "attention_mask": mask}


def sounds(seed=0):
    return torch.randn(2, 8, 40, generator=torch.Generator().manual_seed(seed)) * 3


@grouped(["t5"], ("cpu", "cuda", "metal"))
def test_a_padded_batch_of_sources(name, device):
    model, lm = served(name, device)
    assert_same_tokens(lm, model, 6, **padded_sources())


@grouped(["t5", "bart"], ("cpu", "cuda"))
def test_another_source_is_never_taken_for_the_last(name, device):
    model, lm = served(name, device)
    start = {"decoder_input_ids": text(20, 5)}
    first = torch.tensor([[model.generation_config.decoder_start_token_id]])
    whole = {"decoder_input_ids": torch.cat([first, text(20, 5)], 1)}
    for source in (text(9), text(9, 2), text(9)[:, :1], text(48), text(9)):
        assert_close(lm.logits(source, **whole), model(source, **whole).logits)
        assert_same_tokens(lm, model, 12, input_ids=source, num_beams=1, **start)


@grouped(["t5", "bart", "whisper"], ("cpu", "cuda"))
def test_requests_that_share_steps(name, device):
    _, lm = served(name, device)
    if name == "whisper":
        given = [{"input_features": sounds(n)[:1]} for n in range(3)]
        given[1] |= {"language": "fr"}
    else:
        given = [{"input_ids": text(length, length)} for length in (9, 30, 4)]
    requests = [x | {"max_new_tokens": 9} for x in given]
    assert_as_alone(lm, requests, logprobs=None if name == "bart" else 0)  # which searches


@grouped(["t5", "bart"])
def test_a_source_without_a_mask_has_no_padding(name, device):
    model, lm = served(name, device)
    assert_same_tokens(lm, model, 9, input_ids=padded_sources()["input_ids"])
    assert_same_tokens(lm, model, 9, input_ids=text(9).index_fill(1, torch.tensor(4), 0))


@grouped(["bart"])
def test_a_padded_start_of_the_reply(name, device):
    model, lm = served(name, device)
    given = padded_sources() | {"decoder_input_ids": text(4, 3, 2)}
    right = torch.tensor([[1, 1, 0, 0], [1, 1, 1, 1]])
    logits, kept = lm.logits(given, decoder_attention_mask=right), right.bool()
    assert_close(logits[kept], model(**given, decoder_attention_mask=right).logits[kept])
    left = right.flip(1)
    for call, mask in (lm.generate, right), (lm.generate, left), (lm.logits, left):
        with pytest.raises(FuselineError, match="decoder_input_ids has padding"):
            call(given, decoder_attention_mask=mask)


def test_a_model_whose_reply_may_begin_with_any_token():
    import transformers

    sizes = {"image_size": 8, "patch_size": 2, "embed_dim": 64, "window_size": 4}
    encoder = transformers.DonutSwinConfig(**sizes, depths=[1], num_heads=[2])
    decoder = config_of("mbart", **BART, max_position_embeddings=32)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    model = random_model("AutoModelForImageTextToText", config)
    model.generation_config.decoder_start_token_id = 1
    given = {"pixel_values": torch.randn(1, 3, 8, 8), "decoder_input_ids": torch.tensor([[200]])}
    lm = compiled(model, "cpu", max_beams=1, max_length=32)
    assert assert_same_tokens(lm, model, 9, **given)[0, 0] == 200
    with pytest.raises(FuselineError, match="sources have one length"):
        lm.generate(given, attention_mask=[[1, 0]])


@grouped(["bart"])
def test_beams_on_renormalised_scores(name, device):
    model, lm = served(name, device)
    given = padded_sources() | {"suppress_tokens": [*range(120, 250)]}
    own = assert_same_tokens(lm, model, 20, **given, renormalize_logits=True)
    assert own.tolist() != assert_same_tokens(lm, model, 20, **given).tolist()


@grouped(["bart"])
def test_a_processor_that_does_the_work_of_a_setting(name, device):
    from transformers import LogitsProcessorList, NoRepeatNGramLogitsProcessor

    model, lm = served(name, device)
    given = {"logits_processor": LogitsProcessorList([NoRepeatNGramLogitsProcessor(3)])}
    with pytest.raises(FuselineError, match="no_repeat_ngram_size=None"):
        lm.generate(text(9), 9, **given)
    assert_same_tokens(lm, model, 9, input_ids=text(9), no_repeat_ngram_size=0, **given)


@grouped(["whisper"])
def test_speech_with_a_mask_and_another_end(name, device):
    model, lm = served(name, device)
    given = {"input_features": sounds()[:1], "attention_mask": (torch.arange(40) < 30).long()[None]}
    whole = assert_same_tokens(lm, model, 8, **given)
    assert_same_tokens(lm, model, 8, **given, eos_token_id=int(whole[0, -1]))


@grouped(["whisper"])
@pytest.mark.parametrize("beams", [1, 2])
def test_speech_keeps_an_end_token_from_a_list(name, device, beams):
    model, lm = served(name, device)
    given = {"input_features": sounds(), "num_beams": beams}
    first, second = assert_same_tokens(lm, model, 8, **given)[:, (2, 5)].diagonal().tolist()
    for ends, pad in (([first], 7), ([first, second], 7), ([first, second], first), (first, 7)):
        assert_same_tokens(lm, model, 8, **given, eos_token_id=ends, pad_token_id=pad)


def test_speech_whose_checkpoint_has_a_list_of_end_tokens():
    model, given = whisper(), {"input_features": sounds()[:1]}
    end = int(model.generate(**given, max_new_tokens=3)[0, -1])
    model.generation_config.eos_token_id = [end]
    lm = compiled(model, "cpu", max_beams=1)
    assert assert_same_tokens(lm, model, 8, **given)[0, -1] == end
    assert end not in assert_same_tokens(lm, model, 8, **given, eos_token_id=end)


@grouped(["whisper"])
def test_the_header_says_whether_padding_is_ignored(name, device):
    _, lm = served(name, device)
    flat = lm._loaded.flat()
    given = {"input_features": sounds(), "attention_mask": (torch.arange(80) < 70).view(2, 40)}
    source = flat.header["variants"][0]["generation"]["source"]
    source["ignores_mask"] = False
    with pytest.raises(FuselineError, match="sources have one length"):
        LanguageModel.from_flat(flat, device).generate(given, 4)
    del source["ignores_mask"]
    assert LanguageModel.from_flat(flat, device).generate(given, 4).equal(lm.generate(given, 4))


@grouped(["bart"], ("cpu", "cuda"))
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_beams": 5, "early_stopping": True},
        {"num_beams": 2, "early_stopping": "never", "repetition_penalty": 1.5},
        {"length_penalty": -1.0, "suppress_tokens": [*range(120, 200)], "pad_token_id": 7},
        {"num_beams": 1, "no_repeat_ngram_size": 1},
    ],
    ids=str,
)
def test_beam_search(name, device, settings):
    model, lm = served(name, device)
    assert_same_tokens(lm, model, 20, **padded_sources(), **settings)
    assert_same_tokens(lm, model, 7, input_ids=text(13, 4), **settings)


@grouped(["bart"])
@pytest.mark.parametrize("beams", [1, 3])
def test_transformers_logits_processors(name, device, beams):
    from transformers import LogitsProcessorList, SequenceBiasLogitsProcessor

    def not_the_last_but_one(ids, scores):
        return scores.scatter(1, ids[:, -2:-1], -1e4)

    model, lm = served(name, device)
    given = padded_sources() | {"num_beams": beams}
    processors = [SequenceBiasLogitsProcessor([[[9], 5.0]]), not_the_last_but_one]
    own = assert_same_tokens(
        lm, model, 9, logits_processor=LogitsProcessorList(processors), **given
    )
    assert own.tolist() != assert_same_tokens(lm, model, 9, **given).tolist()
    with pytest.raises(ZeroDivisionError):
        lm.generate(logits_processor=lambda ids, x: x + 1 / (ids.shape[1] - 3), **given)
    assert_same_tokens(lm, model, 9, **given)


@grouped(["whisper"], ("cpu", "cuda"))
@pytest.mark.parametrize("settings", [{}, {"language": "German"}, {"task": "translate"}], ids=str)
def test_speech(name, device, settings):
    model, lm = served(name, device)
    for seed in range(2):
        assert_same_tokens(lm, model, 8, input_features=sounds(seed), **settings)


@grouped(["whisper"])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"input_features": None}, "needs input_features"),
        ({"input_features": torch.zeros(1, 8, 80)}, r"input_features.*\[1, 8, 40\]"),
        ({"input_features": torch.zeros(3, 8, 40)}, "max_batch"),
        ({"input_features": torch.zeros(1, 8, 40, dtype=torch.int16)}, "floats"),
        ({"pixel_values": torch.zeros(1, 3, 8, 8)}, "pixel_values"),
        ({"language": "klingon"}, "klingon"),
        ({"return_timestamps": True}, "return_timestamps"),
        ({"num_beams": 6}, "max_beams"),
        ({"num_beams": 2, "temperature": 1.0}, "cannot sample"),
    ],
)
def test_bad_input(name, device, given, message):
    model, lm = served(name, device)
    with pytest.raises(FuselineError, match=message):
        lm.generate(**{"input_features": sounds(), "max_new_tokens": 4} | given)
    assert_same_tokens(lm, model, 4, input_features=sounds())


@grouped(["t5"])
def test_bad_sources(name, device):
    _, lm = served(name, device)
    for mask, message in (([0, 1, 1], "on the right"), ([1, 0, 1], "middle"), ([0, 0, 0], "empty")):
        with pytest.raises(FuselineError, match=message):
            lm.generate(text(3), 4, attention_mask=[mask])
    with pytest.raises(FuselineError, match="max_length"):
        lm.generate(text(49), 4)
    with pytest.raises(FuselineError, match="out of range"):
        lm.generate([[5, 256]], 4)


@grouped(["bart"])
def test_a_source_and_a_search_from_c(name, device, tmp_path):
    model, lm = served(name, device)
    lm.save(path := tmp_path / "bart.fuse")
    source, expected = text(9)[0].tolist(), model.generate(text(9), max_new_tokens=12)
    assert from_c(path, source, 12) == [source + expected[0, 1:].tolist()]
    assert fuseline.llm.load(path).generate(np.array(source), 12).tolist() == expected.tolist()


def test_a_header_whose_end_token_is_no_token():
    model = bart()
    model.generation_config.pad_token_id = None
    flat = fuseline.llm.build(model, targets=["cpu"], max_batch=2, max_beams=1)._flat
    flat.header["variants"][0]["generation"]["end_tokens"] = [1 << 40, *range(2, 100)]
    lm = LanguageModel.from_flat(flat, "cpu")
    assert 1 << 40 in lm.generate(padded_sources(), 20, num_beams=1)


def test_a_model_that_counts_its_tokens_in_float16():
    """NLLB's kind: positions by a running sum, from a table that grows with a longer text."""
    config = config_of("m2m_100", **BART, max_position_embeddings=32)
    model = random_model("AutoModelForSeq2SeqLM", config)
    lm = compiled(model, "cpu", max_batch=2, max_beams=1, dtype=torch.float16)
    start = {"decoder_input_ids": torch.cat([torch.full((2, 1), 2), text(29, 5, 2)], 1)}
    expected = model(**padded_sources(), **start).logits
    assert_close(lm.logits(padded_sources(), **start), expected, 0.02)
    assert_close(
        lm._logits(start["decoder_input_ids"], inputs=padded_sources()), expected[:, -1], 0.02
    )


def test_preprocessing_is_part_of_the_program(tmp_path):
    def spectrum(audio):
        return torch.fft.rfft(audio.view(1, 40, 14)).abs().log1p().mT

    model, audio = whisper(), torch.randn(1, 560, generator=torch.Generator().manual_seed(0))
    example = fuseline.Example(kwargs={"audio": torch.zeros(1, 560)})
    lm = compiled(model, "cpu", preprocess=spectrum, example=example, max_beams=1)
    expected = model.generate(spectrum(audio), max_new_tokens=8).tolist()
    assert lm.generate(audio=audio, max_new_tokens=8).tolist() == expected
    lm.save(path := tmp_path / "speech.fuse")
    assert from_c(path, [], 8, audio=audio.numpy()) == expected


@pytest.mark.exhaustive
def test_an_encoder_that_needs_a_mask_in_a_trace():
    blocks = {"local_radius": 3, "global_block_size": 4}
    model = t5("longt5", num_layers=1, encoder_attention_type="transient-global", **blocks)
    lm, start = compiled(model, "cpu", max_length=24, max_beams=1), text(5, 2)
    for source in map(text, (1, 3, 4, 7, 8, 13, 24)):
        expected = model(source, decoder_input_ids=start).logits
        assert_close(lm.logits(source, decoder_input_ids=start), expected)


def test_experts_in_a_loop_of_python_are_refused():
    layers = {"num_sparse_encoder_layers": 1, "num_decoder_layers": 2}
    model = t5("switch_transformers", num_experts=2, **layers)
    with pytest.raises(FuselineError, match=r"loops in Python over the experts .*\.py:\d+"):
        compiled(model, "cpu", max_length=16)


def test_one_attention_over_the_reply_and_the_source_is_refused():
    own = BASE | {"layer_types": ["sliding_attention", "full_attention"]}
    vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    encoder = {"text_config": own, "vision_config": vision, "mm_tokens_per_image": 4}
    config = config_of("t5gemma2", encoder=encoder, decoder=own)
    with pytest.raises(FuselineError, match="its own tokens and its source together"):
        compiled(random_model("AutoModelForSeq2SeqLM", config), "cpu", max_length=16)
