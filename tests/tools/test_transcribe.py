"""`fuseline transcribe` reads what people record, and says what is wrong with the rest."""

import numpy as np
import pytest
import soundfile
import transformers

from fuseline import FuselineError
from fuseline.cli.transcript import as_text
from fuseline.speech.sound import read_sound
from tests.tools.test_commands import fuseline


def tone(rate):
    return np.sin(2 * np.pi * 440 * np.arange(rate) / rate)


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 8_000), ("a.flac", 44_100)])
def test_channels_are_mixed_and_resampled(tmp_path, name, rate):
    soundfile.write(tmp_path / name, tone(rate)[:, None] * [0.8, 0.2], rate)
    samples = read_sound(tmp_path / name).at(16_000)
    np.testing.assert_allclose(samples[500:-500], tone(16_000)[500:-500] / 2, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "second"), [("a.mp3", 48_000), ("a.mp3", 32_000), ("a.ogg", 48_000)]
)
def test_recordings_that_were_joined_are_heard_to_their_end(tmp_path, name, second):
    parts = []
    for rate in (48_000, second):
        soundfile.write(tmp_path / name, tone(rate) / 2, rate)
        parts.append((tmp_path / name).read_bytes())
    (tmp_path / name).write_bytes(b"".join(parts))
    assert read_sound(tmp_path / name).seconds == pytest.approx(2, abs=0.15)


def test_a_cut_end_is_forgiven_and_damage_is_not(tmp_path):
    for name in ("a.wav", "a.flac"):
        soundfile.write(tmp_path / name, np.tile(tone(16_000), 5) / 2, 16_000)
    (tmp_path / "a.wav").write_bytes((tmp_path / "a.wav").read_bytes()[: 44 + 16_384 + 1])
    assert len(read_sound(tmp_path / "a.wav").samples) == 8192
    data = (tmp_path / "a.flac").read_bytes()
    for count in (1, len(data) // 10):
        start = len(data) // 2
        spoilt = bytes(x ^ 0x55 for x in data[start : start + count])
        (tmp_path / "a.flac").write_bytes(data[:start] + spoilt + data[start + count :])
        with pytest.raises(FuselineError, match="damaged"):
            read_sound(tmp_path / "a.flac")


@pytest.mark.parametrize(("start", "cause"), [(20, "codec is unknown"), (26, "samples a second")])
def test_a_header_that_makes_no_sense(tmp_path, start, cause):
    soundfile.write(path := tmp_path / "a.wav", tone(16_000), 16_000)
    data = path.read_bytes()
    path.write_bytes(data[:start] + b"\x34\x12" + data[start + 2 :])
    with pytest.raises(FuselineError, match=cause):
        read_sound(path)


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("tone.wav", tone(16_000), 16_000)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile tone.wav\n")
    assert "Cannot read 'list.wav' as sound" in fuseline("transcribe bert list.wav", code=1)


def test_bad_files_and_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.wav").write_text("These are words, and no sound.")
    soundfile.write("empty.wav", np.zeros(0), 16_000)
    soundfile.write("nan.wav", np.full(9, np.nan), 16_000, "FLOAT")
    soundfile.write("tone.wav", tone(16_000), 16_000)
    transformers.BertConfig().save_pretrained("bert")
    for given, message in {
        "bert absent.wav": "'absent.wav': No such file",
        "bert bert": "Is a directory",
        "bert text.wav": "Cannot read 'text.wav' as sound",
        "bert empty.wav": "has no samples",
        "bert nan.wav": "not finite",
        "bert tone.wav": "a bert model does not recognise speech",
        "whisper.fuse tone.wav": "is compiled already",
    }.items():
        assert message in fuseline(f"transcribe {given}", code=1)


def test_a_segment_may_have_no_end():
    segments = [{"start": 0, "end": 1.5, "text": "One."}, {"start": 1.5, "end": None, "text": "Tw"}]
    assert as_text({"segments": segments}) == "    0.00     1.50  One.\n    1.50        ?  Tw"
