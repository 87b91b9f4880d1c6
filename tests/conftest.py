"""Markers, and the `device` fixture that runs a test on each target."""

import gc
import importlib
import os
import sys
import zlib
from collections import defaultdict

import pytest
import torch

import fuseline
from fuseline.native.device import Device, metal_build
from tests.cuda import toolchain as emulator

pytest.register_assert_rewrite("tests.harness")


def pytest_addoption(parser):
    parser.addoption(
        "--emulate-cuda", action="store_true", help="run just the cuda tests, on tests/cuda"
    )
    parser.addoption("--emulated-arch", choices=emulator.CARDS, default="sm_90")
    parser.addoption(
        "--built-for", choices=emulator.CARDS, help="compile for this card, whichever is present"
    )
    parser.addoption("--portable", action="store_true", help="run CUDA kernels' portable forms")
    parser.addoption(
        "--eager-on-cpu", action="store_true", help="keep the shared cases' tensors on the host"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs an NVIDIA GPU")
    config.addinivalue_line("markers", "hardware(reason): needs what the CUDA emulator lacks")
    config.addinivalue_line("markers", "metal: needs an Apple GPU, or the build that emulates one")
    config.addinivalue_line("markers", "pretrained: downloads weights from the Hugging Face hub")
    config.addinivalue_line("markers", "exhaustive: left to `make test-all`, for its time")

    # Eager sets the error that a program is allowed, so it must not be coarser than float32.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    # cuDNN's attention builds a kernel for each new shape, which takes longer than a test.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"  # in child processes, whose idle threads would spin
    os.environ["FUSELINE_COMPILE_CACHE"] = "0"  # It cannot see what a test patches.
    gc.set_threshold(50_000)
    importlib.import_module("tests.harness").EAGER_ON_CPU = config.getoption("--eager-on-cpu")
    if config.getoption("--emulate-cuda"):
        if torch.version.cuda or not emulator.SUPPORTED:  # Such a build loads the real libraries.
            raise pytest.UsageError("--emulate-cuda needs x86-64 Linux and a CPU build of PyTorch.")
        emulator.install(config.getoption("--emulated-arch"))
        Device.torch_name = "cpu"  # The emulator's memory is the host's, so fallbacks can use it.
    if arch := config.getoption("--built-for"):
        importlib.import_module("tests.cuda.cards").build_for(arch)
        config.addinivalue_line("filterwarnings", "ignore:The program was built for")
    if config.getoption("--portable"):
        importlib.import_module("tests.cuda.cards").take_portable_forms()


# These have no test of CUDA, and import libraries that a machine with a GPU may lack.
HOST_ONLY = "serve", "test_pretrained_generate.py", "test_transcribe.py"


def pytest_ignore_collect(collection_path, config):
    wants_cuda = config.option.markexpr.split(" and ")[0] == "cuda"
    return (wants_cuda and collection_path.name in HOST_ONLY) or None


def take_types_in_turn(items):
    """Of a shared case's types, `make test` gives one to emulated Metal and another to NVRTC."""
    variants = defaultdict(list)
    for item in (x for x in items if x.path.name == "test_cases.py"):
        is_built = item.originalname == "test_builds_without_device"
        if is_built or item.get_closest_marker("metal"):
            variants[item.callspec.params["case"].make, is_built].append(item)
    for (make, is_built), tests in variants.items():
        del tests[(zlib.crc32(make.__name__.encode()) + is_built) % len(tests)]
        for test in tests:
            test.add_marker("exhaustive")


def pytest_collection_modifyitems(config, items):
    take_types_in_turn(items)
    if config.getoption("--emulate-cuda"):
        config.hook.pytest_deselected(items=[x for x in items if not x.get_closest_marker("cuda")])
        items[:] = [x for x in items if x.get_closest_marker("cuda")]


def has_metal():
    return metal_build() == "emulated" or "metal" in fuseline.devices()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and "cuda:0" not in fuseline.devices():
        pytest.skip("no CUDA device")
    if emulator.installed() and (marker := item.get_closest_marker("hardware")):
        pytest.skip(f"needs {marker.args[0]}")
    if emulator.installed() and item.get_closest_marker("pretrained"):
        pytest.skip("a whole model takes too long on the emulator")
    if item.get_closest_marker("metal") and not has_metal():
        pytest.skip("no Metal device, real or emulated")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except fuseline.FuselineError as error:
        if sys.platform != "linux" and "nvrtc" in str(error).lower():
            pytest.skip("NVRTC exists for Linux only")
        raise


@pytest.fixture(autouse=True)
def frozen_heap():
    """torch.export collects garbage, which would walk all of torch and transformers each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(
    params=["cpu", *(pytest.param(x, marks=getattr(pytest.mark, x)) for x in ("cuda", "metal"))]
)
def device(request):
    return request.param
