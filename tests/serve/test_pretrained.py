"""Real models behind a server give what their own libraries give."""

import io
import json
import re
import threading
from pathlib import Path

import numpy as np
import openai
import pytest
import soundfile
import torch
import transformers

import fuseline
from fuseline.serve import limits
from fuseline.serve.transcription import subtitles
from fuseline.speech.sound import read_sound
from tests.serve.servers import NAME, as_command, in_thread
from tests.serve.tiny import user

pytestmark = pytest.mark.pretrained
SMOLLM2, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
WHISPER, ROOT = "openai/whisper-tiny", Path(__file__).parents[2]
SPEECH = ROOT / "tests/files/speech.wav"


def test_smollm2():
    messages, tokenizer = (
        user("What is the capital of France?"),
        transformers.AutoTokenizer.from_pretrained(SMOLLM2),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=32)[0, inputs.input_ids.shape[1] :]
    due = tokenizer.decode(tokens, skip_special_tokens=True)
    with in_thread(SMOLLM2, dtype="float32", max_length=256, max_batch=2) as server:
        reply = server.chat(messages, max_tokens=32)
        assert reply.choices[0].message.content == due and "Paris" in due
        assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == (
            "stop",
            len(tokens),
        )
        chunks = server.chat(messages, max_tokens=32, stream=True)
        assert "".join(x.choices[0].delta.content or "" for x in chunks) == due
        schema = {"properties": {"capital": {"enum": ["Rome", "Paris"]}}, "required": ["capital"]}
        schema |= {"type": "object", "additionalProperties": False}
        format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        held = server.chat(messages, max_tokens=32, response_format=format)
        assert json.loads(held.choices[0].message.content) == {"capital": "Paris"}


def test_minilm():
    from sentence_transformers import SentenceTransformer

    texts = ["A much longer sentence, about an umbrella. " * 9, "It rains.", "Où?", "a", "Sun!"]
    model = SentenceTransformer(MINILM, device="cpu")
    with in_thread(MINILM, max_batch=2) as server:
        create = server.client.embeddings.create
        for options in ({}, {"encoding_format": "float", "dimensions": 384}):
            found = create(model=NAME, input=texts, **options)
            np.testing.assert_allclose(
                [x.embedding for x in found.data], model.encode(texts), atol=1e-5
            )
        assert found.usage.prompt_tokens == sum(map(len, model.tokenizer(texts).input_ids))
        assert create(model=NAME, input="a " * 254).usage.total_tokens == 256
        for options, message in [
            ({"input": ["a", "a " * 255]}, "Input 1 is over the 256 tokens"),
            ({"input": ""}, "at least 1 character"),
            ({"input": [[1, 2]]}, "valid string"),
            ({"input": "a", "dimensions": 8}, "384 dimensions"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                create(model=NAME, **options)


def silence(seconds):
    soundfile.write(data := io.BytesIO(), np.zeros(8000 * seconds), 8000, format="FLAC")
    return data.getvalue()


def heard():
    task, greedy = "automatic-speech-recognition", {"num_beams": 1}
    pipeline = transformers.pipeline(task, WHISPER, device="cpu", dtype=torch.float32)
    return pipeline(read_sound(SPEECH).at(16_000), generate_kwargs=greedy)["text"].strip()


def test_whisper(monkeypatch):
    with in_thread(WHISPER) as server:
        create = server.client.audio.transcriptions.create
        found = create(model=NAME, file=SPEECH, temperature=0)
        assert found.text == heard() and "brown fox" in found.text
        assert found.usage.seconds == soundfile.info(SPEECH).duration
        cues = create(model=NAME, file=SPEECH, language="en", response_format="srt")
        assert re.match(r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\n.*brown fox", cues)
        monkeypatch.setattr(limits, "SOUND_SECONDS", 8)
        for options, message in [
            ({"file": b"words"}, "Cannot read 'file' as sound"),
            ({"file": silence(9)}, "longer than 8 s"),
            ({"language": "elvish"}, "elvish"),
            ({"temperature": 0.5}, "temperature"),
            ({"response_format": "verbose_json"}, "'json', 'text', 'srt' or 'vtt'"),
            ({"timestamp_granularities": ["word"]}, "not supported"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                create(**{"model": NAME, "file": SPEECH} | options)
        for body in ({"json": {}}, {"files": {"model": (None, NAME), "file": (None, str(SPEECH))}}):
            assert server.http.post("/v1/audio/transcriptions", **body).status_code == 400
        (abandoned := threading.Event()).set()
        with pytest.raises(fuseline.FuselineError, match="abandoned"):
            server.service._model.transcribe(
                read_sound(SPEECH), "en", 1, timestamps=False, abandoned=abandoned
            )


def test_subtitles():
    segments = [
        {"start": 0, "end": 1.5, "text": "One."},
        {"start": 3601.0, "end": None, "text": "Two"},
    ]
    cues = "00:00:00.000 --> 00:00:01.500\nOne.\n\n01:00:01.000 --> 01:01:02.000\nTwo\n\n"
    assert subtitles(segments, 3661.9999, "vtt") == f"WEBVTT\n\n{cues}"


@pytest.mark.exhaustive
def test_whisper_from_a_file(tmp_path):
    fuseline.llm.compile(WHISPER, device="cpu").save(path := tmp_path / "whisper.fuse")
    with in_thread(path) as server:
        create = server.client.audio.transcriptions.create
        assert create(model=NAME, file=SPEECH, response_format="text") == heard() + "\n"
        with pytest.raises(openai.BadRequestError, match="up to 30 s"):
            create(model=NAME, file=silence(31))


@pytest.mark.exhaustive
def test_t5_translates(tmp_path):
    prompt, lm = (
        "translate English to German: The house is small.",
        fuseline.llm.compile("google-t5/t5-small", device="cpu"),
    )
    assert lm.generate(prompt) == lm.generate(prompt, num_beams=3) == "Das Haus ist klein."
    lm.save(path := tmp_path / "t5.fuse")
    with in_thread(path) as server:
        reply = server.complete(prompt)
        assert (reply.choices[0].text, reply.usage.prompt_tokens) == ("Das Haus ist klein.", 11)


@pytest.mark.exhaustive
def test_smolvlm_sees():
    from PIL import Image

    from tests.serve.test_pictures import encoded, part

    question = {"type": "text", "text": "What colour is this?"}
    with in_thread(
        "HuggingFaceTB/SmolVLM-256M-Instruct", dtype="float32", max_length=1024, max_batch=1
    ) as server:
        for colour in ("red", "blue"):
            reply = server.chat(
                user([part(encoded(Image.new("RGB", (400, 100), colour))), question])
            )
            assert colour in reply.choices[0].message.content.lower()


@pytest.mark.exhaustive
def test_the_manuals_example(capsys):
    page = (ROOT / "docs/serving.md").read_text()
    with as_command(
        re.search(r"^fuseline serve (\S+)", page, re.MULTILINE)[1], name=None
    ) as server:
        exec(
            re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace(
                ":8000", f":{server.port}"
            ),
            {},
        )
    assert "Paris" in capsys.readouterr().out
