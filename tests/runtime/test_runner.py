"""fuseline-run, and the files of format version 1 that every release must load."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fuseline
from tests.runtime import programs as p

FILES = Path(__file__).parents[1] / "files"
CLASSIFIER, PIXELS = FILES / "classifier.fuse", FILES / "pixels.npy"
DTYPES = "bool uint8 int8 int16 int32 int64 float16 float32 float64"


def run(*arguments, **environment):
    command = [Path(sysconfig.get_path("scripts"), "fuseline-run"), *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )


def assert_logits(logits):
    assert_allclose(logits, np.load(FILES / "logits.npy"), rtol=1e-5, atol=1e-5)


def test_version_1_loads(device):
    logits, seen = fuseline.load(CLASSIFIER, device)(np.load(PIXELS))
    assert_logits(logits)
    assert seen == 4


def test_a_language_model_of_version_1_loads():
    ids = fuseline.llm.load(FILES / "sentence.fuse").generate([1, 2], 20)
    assert ids.tolist() == [[1, 2, 3, 4, 5, 6, 7, 8, 9, 4, 2, 10, 0]]


def test_it_writes_the_first_calls_results_and_times_the_rest(device, tmp_path):
    done = run(CLASSIFIER, PIXELS, "--out", tmp_path / "new", "--repeat=20", "--device", device)
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(rf"p50 \S+ ms, p99 \S+ ms, over 20 calls on {device}\S*\n", done.stdout)
    assert_logits(np.load(tmp_path / "new" / "output0.npy"))
    assert np.load(tmp_path / "new" / "output1.npy") == 4


@pytest.mark.parametrize("dtype", [*DTYPES.split(), ml_dtypes.bfloat16])
def test_every_type_in_either_order(dtype, tmp_path):
    x = np.arange(24).reshape(2, 3, 4).astype(dtype)
    p.load(p.identity([2, 3, 4], x.dtype.name, x.itemsize)).save(tmp_path / "copy.fuse")
    for name, array in ("rows", x), ("columns", np.asfortranarray(x)):
        np.save(tmp_path / "x.npy", array)
        run(tmp_path / "copy.fuse", tmp_path / "x.npy", "--out", tmp_path / name)
        y = np.load(tmp_path / name / "output0.npy")
        assert y.dtype == (np.dtype("V2") if dtype is ml_dtypes.bfloat16 else x.dtype)
        assert_array_equal(y.view(x.dtype), x)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((5, 3, 16, 16), "f4"), "Axis 0 must be from 1 to 4"),
        (np.zeros((1, 3, 16, 16)), "expected float32"),
        (np.zeros(3, ">f4"), "big-endian"),
        (np.zeros(3, "c8"), "no program takes its type, '<c8'"),
        (np.array([None]), "no program takes its type, '|O'"),
        (np.zeros(3, "f4,f4"), "records"),
    ],
)
def test_an_array_that_does_not_fit(array, message, tmp_path):
    np.save(tmp_path / "x.npy", array)
    done = run(CLASSIFIER, tmp_path / "x.npy", "--out", tmp_path / "out", "--device=cpu")
    assert done.returncode == 1 and message in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ((), 2, "Name a .fuse file"),
        ((CLASSIFIER, PIXELS), 2, "Give --out"),
        ((CLASSIFIER, "--out"), 2, "--out needs a value"),
        ((CLASSIFIER, "--repeat", "0"), 2, "positive number"),
        ((CLASSIFIER, "--fast"), 2, "no option --fast"),
        ((CLASSIFIER, "--repeat=1"), 1, "takes 1 tensors, and got 0"),
        ((CLASSIFIER, FILES, "--repeat=1"), 1, "Is a directory"),
        ((CLASSIFIER, CLASSIFIER, "--repeat=1"), 1, "not a .npy file"),
        ((CLASSIFIER, PIXELS, "--out", PIXELS), 1, "Cannot make"),
        ((FILES / "sentence.fuse", "--repeat=1"), 1, "is a language model"),
        ((FILES / "fallbacks.fuse", "--repeat=1"), 1, "demo.reverse.default, demo.scale.default"),
    ],
)
def test_mistakes(arguments, code, message):
    done = run("--device=cpu", *arguments)
    assert done.returncode == code and message in done.stderr


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names an x86 architecture")
def test_an_older_processor_rebuilds_or_says_what_is_missing(tmp_path):
    arguments = CLASSIFIER, PIXELS, "--out", tmp_path, "--device=cpu"
    older = {"FUSELINE_CPU_ARCH": "x86-64-v2"}
    error = run(*arguments, **older, PATH="", CXX="").stderr
    assert "built for x86-64-v3, and this device is x86-64-v2" in error and "Install g++" in error
    assert run(*arguments, **older).returncode == 0
    assert_logits(np.load(tmp_path / "output0.npy"))


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("position", [0, 1], ids=["model", "tensor"])
def test_it_never_overwrites_an_input(tmp_path, position, link):
    files, output = [CLASSIFIER, PIXELS], tmp_path / "output1.npy"
    before = files[position].read_bytes()
    files[position] = tmp_path / "given" if link else output
    files[position].write_bytes(before)
    if link:
        link(files[position], output)
    done = run(*files, "--out", tmp_path / ".." / tmp_path.name, "--device", "cpu")
    assert done.returncode == 1 and "would overwrite the input" in done.stderr
    assert output.read_bytes() == before and set(tmp_path.iterdir()) == {files[position], output}


def test_a_full_disk_leaves_the_old_outputs(tmp_path):
    """There is room for the kernels, which are loaded from a file, and for the first output."""
    outputs = [p.port("a", [4]), p.port("b", [1 << 20])]
    p.load(p.method([], outputs, [])).save(tmp_path / "model.fuse")
    (out := tmp_path / "out").mkdir()
    (out / "output0.npy").write_text("old")
    command = [Path(sysconfig.get_path("scripts"), "fuseline-run"), "model.fuse", "--out", out]
    limited = ["sh", "-c", 'ulimit -f 1024 && exec "$@"', "sh", *command]
    done = subprocess.run(limited, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "output1.npy': File too large" in done.stderr
    assert [x.read_text() for x in out.iterdir()] == ["old"]
