"""Real encoder-decoders give transformers' text: in a pipeline, from a command and from C++."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
from typer.testing import CliRunner

import fuseline
from fuseline.cli.app import app

pytestmark = [pytest.mark.pretrained, pytest.mark.filterwarnings("error::fuseline.FuselineWarning")]
ROOT, WHISPER = Path(__file__).parents[1], "openai/whisper-tiny"
SPEECH = ROOT / "tests/files/speech.wav"


def recording(seconds):
    """The sentence, again and again."""
    once = np.pad(soundfile.read(SPEECH, dtype="float32")[0], (0, 7 * 16_000))
    return np.resize(once, seconds * 16_000)


def recognizer():
    task = "automatic-speech-recognition"
    return transformers.pipeline(task, WHISPER, device="cpu", dtype=torch.float32)


def test_whisper_in_a_pipeline_and_from_the_command_line(tmp_path):
    eager, fast, greedy = recognizer(), recognizer(), {"generate_kwargs": {"num_beams": 1}}
    fast.model = fuseline.accelerate(fast.model, device="cpu")
    short = eager(recording(5), return_language=True)
    assert fast(recording(5), return_language=True) == short and "brown fox" in short["text"]
    original = soxr.resample(recording(35), 16_000, 44_100)
    samples = soxr.resample(original, 44_100, 16_000)  # as the command will hear them
    long = eager(samples, return_timestamps=True, **greedy)
    assert fast(samples, return_timestamps=True, **greedy) == long
    assert long["chunks"][-1]["timestamp"][1] > 30

    soundfile.write(path := tmp_path / "stereo.wav", original[:, None] * [0, 2], 44_100, "FLOAT")
    command = ["transcribe", WHISPER, str(path), "--device", "cpu", "--beams", "1", "--json"]
    done = CliRunner().invoke(app, command, catch_exceptions=False)
    assert json.loads(done.stdout) == {"text": long["text"].strip()}


@pytest.mark.exhaustive
def test_the_example_that_transcribes_in_cpp(tmp_path, monkeypatch):
    saved = [str(tmp_path / name) for name in ("whisper.fuse", "tokens.txt")]
    monkeypatch.setattr(sys, "argv", ["whisper.py", *saved, "--device", "cpu"])
    runpy.run_path(str(ROOT / "examples/whisper.py"), run_name="__main__")
    root, host = Path(fuseline._native.__file__).parent, tmp_path / "transcribe"
    flags = f"-I{root}/include", f"-L{root}/lib", "-lfuseline", f"-Wl,-rpath,{root}/lib"
    source = ROOT / "examples/cpp/transcribe.cpp"
    subprocess.run(["c++", "-std=c++20", source, *flags, "-o", host], check=True)

    def run(sound):
        return subprocess.run([host, *saved, sound], capture_output=True, text=True, check=False)

    expected = recognizer()(soundfile.read(SPEECH)[0], generate_kwargs={"num_beams": 1})
    assert run(SPEECH).stdout == expected["text"] + "\n"
    soundfile.write(slow := tmp_path / "slow.wav", np.zeros(80), 8_000)
    assert "16 kHz" in run(slow).stderr and "not a WAV file" in run(source).stderr


def test_t5_translates():
    tokenizer = transformers.AutoTokenizer.from_pretrained(name := "google-t5/t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    texts = "The house is wonderful.", "A small library runs the model on any machine."
    texts = [f"translate English to German: {x}" for x in texts]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    lm = fuseline.llm.compile(model, max_length=64, max_batch=2, device="cpu")
    for beams in 1, 4:
        expected = model.generate(**inputs, max_new_tokens=32, num_beams=beams)
        assert lm.generate(inputs, 32, num_beams=beams).tolist() == expected.tolist()
    assert tokenizer.decode(expected[0], skip_special_tokens=True) == "Das Haus ist wunderbar."
