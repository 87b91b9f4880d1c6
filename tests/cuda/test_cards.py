"""Saved files on other cards than their own, and on cards and drivers that are too old."""

import functools
import json
import pickle
import re
import subprocess
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuseline
from fuseline.format import file
from fuseline.format.flat import FlatProgram
from fuseline.native.device import build_module
from tests.cases.case import net
from tests.cuda import toolchain
from tests.harness import Oracle, run_python
from tests.runtime.test_runner import CLASSIFIER, PIXELS, assert_logits, run

pytestmark = pytest.mark.xdist_group("cuda cards")

# It needs no torch, so it starts at once.
LOAD_AND_CALL = """
import pickle, sys, warnings
import fuseline

path, device, inputs = pickle.loads(open(sys.argv[1], "rb").read())
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    try:
        program = fuseline.load(path, device)
        found = {"error": "", "arch": program._loaded.variant["arch"], "y": program(*inputs)}
    except fuseline.FuselineError as error:
        found = {"error": str(error)}
found |= {"warnings": [str(x.message) for x in caught], "devices": fuseline.devices()}
open(sys.argv[1], "wb").write(pickle.dumps(found))
"""


@pytest.fixture
def on_card(tmp_path):
    """What happens when a new process with an emulated card loads a file and calls it."""

    def load_and_call(card, path, *inputs, device="auto", driver=13000):
        exchange = tmp_path / "exchange"
        exchange.write_bytes(pickle.dumps((str(path), device, inputs)))
        run_python("-c", LOAD_AND_CALL, exchange, **toolchain.environment(card, driver))
        return SimpleNamespace(**pickle.loads(exchange.read_bytes()))

    return load_and_call


def folded_norm():
    """Warpgroups that measure and apply a norm, and one product in a cluster."""

    def forward(m, x):
        return m.last(m.second(m.norm(m.first(x[:, :128]))).relu()), m.deep(x)

    layers = {"first": nn.Linear(128, 128), "second": nn.Linear(128, 96), "last": nn.Linear(96, 40)}
    return net(forward, norm=nn.LayerNorm(128), deep=nn.Linear(2048, 24), **layers), (70, 2048)


def deep_ring():
    """Neither operand is a weight."""
    return net(lambda m, x: x[:48] @ x[48:].T), (96, 4096)


def long_row():
    """A small card's shared memory cannot hold the row."""
    return nn.Sequential(nn.ReLU(), nn.Linear(50176, 6)), (1, 50176)


def long_stream():
    return nn.Sequential(nn.LayerNorm(16384), nn.Linear(16384, 400)), (1, 16384)


def wide_heads():
    return net(lambda m, x: F.scaled_dot_product_attention(x[:, :, :20], x, -x)), (1, 1, 250, 256)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def build(problem, *archs):
        model, shape = problem()
        model, x = model.half().eval(), torch.randn(shape).half()
        flat = fuseline.build(model, (x,), targets=[f"cuda:{arch}" for arch in archs])._flat
        path = tmp_path_factory.mktemp("built") / "model.fuse"
        file.write(flat, path)
        return SimpleNamespace(model=model, x=x, path=path, flat=flat)

    return build


def check(made, y):
    results = tuple(map(torch.from_numpy, y)) if isinstance(y, tuple) else torch.from_numpy(y)
    Oracle(made.model, "cpu").check(lambda _: results, made.x)


@pytest.mark.parametrize(
    ("problem", "arch", "card", "is_slower"),
    [
        (folded_norm, "sm_90", "sm_86", True),
        (folded_norm, "sm_90", "sm_120", True),
        (deep_ring, "sm_90", "sm_80", True),
        (deep_ring, "sm_80", "sm_89", True),
        (deep_ring, "sm_80", "sm_90", False),
        (long_row, "sm_90", "sm_89", True),
        (long_row, "sm_80", "sm_90", False),
        (long_stream, "sm_80", "sm_121", True),
        (wide_heads, "sm_90", "sm_86", True),
        (wide_heads, "sm_120", "sm_80", False),
    ],
)
def test_a_file_runs_on_another_card(problem, arch, card, is_slower, built, on_card):
    made = built(problem, arch)
    found = on_card(card, made.path, made.x.numpy())
    assert not found.error
    check(made, found.y)
    assert [f'"cuda:{card}"' in x for x in found.warnings] == ([True] if is_slower else [])


@pytest.mark.cuda
@pytest.mark.parametrize("arch", toolchain.CARDS)
@pytest.mark.parametrize("problem", [folded_norm, deep_ring, long_row, long_stream, wide_heads])
def test_every_file_runs_on_the_card_at_hand(problem, arch, built):
    made = built(problem, arch)
    with warnings.catch_warnings(action="ignore", category=fuseline.FuselineWarning):
        program = fuseline.load(made.path, "cuda")
    check(made, program(made.x.numpy()))


@pytest.mark.parametrize(
    ("card", "chosen"), [("sm_89", "sm_89"), ("sm_80", "sm_80"), ("sm_86", "sm_89")]
)
def test_the_exact_variant_is_first_and_then_one_that_fits(card, chosen, built, on_card):
    made = built(deep_ring, "sm_90", "sm_80", "sm_89")
    found = on_card(card, made.path, made.x.numpy())
    assert (found.error, found.arch, found.warnings) == ("", chosen, [])


def without_portable_forms(made, path):
    """As release 0.1.0 wrote it."""
    header = json.loads(json.dumps(made.flat.header).replace('"portable"', '"unknown"'))
    file.write(FlatProgram(header, made.flat.blobs), path)
    return path


@pytest.mark.parametrize(("problem", "arch"), [(folded_norm, "sm_90"), (deep_ring, "sm_80")])
def test_an_older_file_says_what_to_build_for(problem, arch, built, on_card, tmp_path):
    error = on_card("sm_86", without_portable_forms(built(problem, arch), tmp_path / "old")).error
    assert f"built for {arch}" in error and '"cuda:sm_86"' in error and "ptxas" not in error


def test_an_older_file_gives_the_variant_that_works(built, on_card, tmp_path):
    made = built(folded_norm, "sm_90", "sm_89")
    found = on_card("sm_120", without_portable_forms(made, tmp_path / "old"), made.x.numpy())
    assert (found.error, found.arch) == ("", "sm_89")
    check(made, found.y)


def test_the_fences_of_an_older_nvrtc(built, on_card, tmp_path, monkeypatch):
    made = built(folded_norm, "sm_90")
    monkeypatch.setenv("FUSELINE_CACHE_DIR", str(tmp_path / "cache"))
    blobs = [memoryview(bytes(x).replace(b"__CUDACC_VER_MAJOR__", b"11")) for x in made.flat.blobs]
    file.write(FlatProgram(made.flat.header, blobs), tmp_path / "model.fuse")
    check(made, on_card("sm_90", tmp_path / "model.fuse", made.x.numpy()).y)
    entries = b"".join(x.read_bytes() for x in (tmp_path / "cache").glob("*.kernel"))
    ptx = b"".join(re.findall(rb"(?m)^\t.*$", entries))
    assert b"wgmma" in ptx and b"barrier.cluster" in ptx and b"sync_restrict" not in ptx


def test_c_hears_of_a_slower_form(built, tmp_path):
    made = built(deep_ring, "sm_80")
    np.save(tmp_path / "x.npy", made.x.numpy())
    done = run(made.path, tmp_path / "x.npy", "--out", tmp_path, **toolchain.environment("sm_89"))
    assert done.returncode == 0 and done.stderr.count("portable form") == 1
    check(made, np.load(tmp_path / "output0.npy"))


@pytest.mark.parametrize(
    ("card", "driver", "why"),
    [
        ("sm_75", 13000, "is an sm_75, and the kernels need sm_80"),
        ("sm_86", 12020, "for CUDA 12.2, and the kernels need 12.3"),
        ("sm_86", 12080, "for CUDA 12.8, and the kernels need 13, or else NVRTC 12"),
    ],
)
def test_auto_passes_over_what_is_too_old(card, driver, why, on_card, tmp_path):
    found = on_card(card, CLASSIFIER, np.load(PIXELS), driver=driver)
    assert (found.error, found.arch, found.devices) == ("", "x86-64-v3", ["cpu"])
    assert [why in x for x in found.warnings] == [True]
    assert_logits(found.y[0])
    assert why in on_card(card, CLASSIFIER, device="cuda", driver=driver).error

    done = run(CLASSIFIER, PIXELS, "--out", tmp_path, **toolchain.environment(card, driver))
    assert done.returncode == 0 and done.stderr.count(why) == 1
    assert_logits(np.load(tmp_path / "output0.npy"))


def test_a_file_for_cuda_alone_says_what_is_too_old(built, on_card):
    found = on_card("sm_75", built(deep_ring, "sm_80").path)
    assert "is an sm_75" in found.error and not found.warnings


def test_a_driver_that_lacks_our_functions_is_too_old(tmp_path):
    source = "int cuDriverGetVersion(int* version) { return *version = 11080, 0; }"
    command = "gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"
    subprocess.run(command, input=source, text=True, check=True)
    done = run(CLASSIFIER, PIXELS, "--out", tmp_path, LD_LIBRARY_PATH=str(tmp_path))
    assert done.returncode == 0 and "driver is for CUDA 11.8" in done.stderr


@pytest.mark.skipif(bool(torch.version.cuda), reason="this PyTorch loads the real libraries")
def test_compile_passes_over_an_old_card():
    script = """if True:
        import torch, warnings, fuseline
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", fuseline.FuselineWarning)
            program = fuseline.compile(torch.nn.ReLU(), (torch.ones(3),))
        print(program, *(x.message for x in caught))
    """
    said = run_python("-c", script, **toolchain.environment("sm_75"))
    assert "on cpu" in said and said.count("is an sm_75") == 1


@pytest.mark.parametrize("arch", ["sm_120", "sm_121"])
def test_no_bulk_copy_calls_the_driver(arch):
    model, x = nn.Linear(256, 256).half(), torch.ones(1, 256).half()
    flat = fuseline.build(model, (x,), targets=[f"cuda:{arch}"])._flat
    (module,) = flat.header["variants"][0]["modules"]
    source = bytes(flat.blobs[module["source"]]).decode()
    assert b"__cuda_syscall" not in bytes(flat.blobs[module["binary"]])
    to_the_cluster = source.replace("bulk.shared::cta", "bulk.shared::cluster")
    assert b"__cuda_syscall" in build_module("cuda", arch, to_the_cluster)
