"""Bad input gets a FuselineError that names the cause, and the program stays usable."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

import fuseline
from fuseline import FuselineError
from tests.cases.case import randn
from tests.harness import CUDA_TARGET, compiled, convert, home, run_python


def scale(pixels, gain):
    return pixels * gain


def test_wrong_shape_dtype_or_count(device):
    pixels, gain = convert(randn((2, 4), (4,)), device)
    program, check = compiled(scale, (pixels, gain), device)
    mistakes = [
        ((pixels[:1], gain), {}, r"'pixels'.*float32\[2, 4\].*float32\[1, 4\]"),
        ((pixels, gain[None]), {}, r"'gain'.*float32\[4\].*float32\[1, 4\]"),
        ((pixels.half(), gain), {}, r"'pixels'.*float32\[2, 4\].*float16\[2, 4\]"),
        ((pixels, gain.to(torch.complex64)), {}, r"'gain'.*complex64"),
        ((pixels, "loud"), {}, r"'gain'.*(str|loud)"),
        ((pixels,), {}, r"gain"),
        ((pixels, gain, gain), {}, r"2.*3"),
        ((pixels, gain), {"bias": gain}, r"bias"),
    ]
    for args, kwargs, message in mistakes:
        with pytest.raises(FuselineError, match=message):
            program(*args, **kwargs)
        check(pixels, gain)


def test_dynamic_size_out_of_bounds_or_inconsistent(device):
    length = Dim("length", max=8)
    shapes = {"pixels": {0: length}, "gain": {0: length}}
    program, check = compiled(scale, randn((4,), (4,)), device, dynamic_shapes=shapes)
    with pytest.raises(FuselineError, match=r"'pixels'.*(8.*9|9.*8)"):
        program(*convert(randn((9,), (9,)), device))
    with pytest.raises(FuselineError, match=r"'gain'.*6"):
        program(*convert(randn((5,), (6,)), device))
    check(*randn((8,), (8,)))


def test_dynamic_size_without_a_bound():
    with pytest.raises(FuselineError, match="max"):
        fuseline.compile(torch.nn.ReLU(), randn((4,)), dynamic_shapes=({0: Dim("length")},))


def test_python_value_other_than_the_one_compiled_in():
    x = torch.randn(3)
    program = fuseline.compile(scale, (x, 2), device="cpu")
    with pytest.raises(FuselineError, match=r"gain.*2.*3"):
        program(x, 3)
    assert torch.equal(program(x, 2), x * 2)


@pytest.mark.parametrize("token", [10, -1, 2**32 + 1])
def test_token_out_of_range(device, token):
    good = torch.tensor([0, 9, 3], device=home(device))
    program, check = compiled(nn.Embedding(10, 8), (good,), device)
    with pytest.raises(FuselineError, match="out of range"):
        program(torch.tensor([0, token, 3], device=home(device)))
        program.synchronize()
    check(good)
    program.synchronize()


def test_index_out_of_range_writes_nothing(device):
    def forward(cache, index, row):
        return cache.index_copy_(1, index, row) + 0

    args = torch.zeros(2, 4, 8), torch.tensor([1]), torch.randn(2, 1, 8)
    cache, index, row = convert(args, device)
    program, check = compiled(forward, (cache, index, row), device)
    with pytest.raises(FuselineError, match="out of range"):
        program(cache, index + 3, row)  # unchecked, this would land in the next batch entry
        program.synchronize()
    assert not cache.any()
    check(cache, index, row)


@pytest.mark.parametrize(
    ("x", "kind"), [(torch.eye(2).to_sparse(), "sparse"), (torch.eye(2).to(torch.uint16), "uint16")]
)
def test_input_of_a_kind_that_only_pytorch_has(x, kind):
    with pytest.raises(FuselineError, match=kind):
        fuseline.compile(lambda x: x * 2, (x,), device="cpu")


def test_model_that_does_not_export():
    def branches_on_data(x):
        return x + 1 if x.sum() > 0 else x - 1

    with pytest.raises(FuselineError, match="export"):
        fuseline.compile(branches_on_data, randn((3,)))


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(4)], ids=["dropout", "norm"])
def test_training_mode(layer):
    model = nn.Sequential(nn.Linear(4, 4), layer).train()
    before = convert(dict(model.state_dict()))
    with pytest.raises(FuselineError, match=r"eval\(\)"):
        fuseline.compile(model, randn((3, 4)))
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, r"(?i)cuda"),
        ({"device": "abacus"}, "abacus"),
        ({"dtype": torch.int8}, "int8"),
        ({"fallback": "maybe"}, "maybe"),
        ({"dtype": torch.float16, "keep_float32": ["decoder"]}, "decoder"),
    ],
)
def test_absent_device_or_wrong_option(options, message):
    with pytest.raises(FuselineError, match=message):
        fuseline.compile(nn.Linear(4, 4), randn((3, 4)), **options)


def test_memory_exhausted(device):
    """At its bound, the square in the middle is larger than any address space."""

    def forward(x):
        square = x @ x.t()
        return (square @ square).sum(1)

    shapes = ({0: Dim("rows", max=2**24)},)
    args = convert(randn((4, 8)), device)
    with pytest.raises(FuselineError, match="memory"):
        fuseline.compile(forward, args, device=device, dynamic_shapes=shapes)(*args)
    _, check = compiled(scale, args * 2, device)
    check(*args * 2)


REPORT_FAILURE = """
import os, sys, torch, fuseline
os.environ.update(PATH="", CXX="", HIDE_NVRTC="1")
try:
    fuseline.build(torch.nn.ReLU(), (torch.ones(3),), targets=[sys.argv[1]])
except fuseline.FuselineError as error:
    print(error)
"""

DLOPEN_WITHOUT_NVRTC = """
#include <dlfcn.h>
#include <cstdlib>
#include <cstring>
extern "C" void* dlopen(const char* path, int flags) noexcept {
  if (path && std::strstr(path, "nvrtc") && std::getenv("HIDE_NVRTC")) path = "absent.so";
  return reinterpret_cast<decltype(&dlopen)>(dlsym(RTLD_NEXT, "dlopen"))(path, flags);
}
"""


def test_absent_compiler(tmp_path):
    message = run_python("-c", REPORT_FAILURE, "cpu", FUSELINE_CACHE_DIR=tmp_path).lower()
    assert "compiler" in message and "install" in message


@pytest.mark.skipif(sys.platform != "linux", reason="hides the library with LD_PRELOAD")
def test_absent_library(tmp_path):
    shim = tmp_path / "shim.so"
    build = ["c++", "-O2", "-shared", "-fPIC", "-x", "c++", "-", "-o", shim, "-ldl"]
    subprocess.run(build, input=DLOPEN_WITHOUT_NVRTC, text=True, check=True)
    environment = {"FUSELINE_CACHE_DIR": tmp_path, "LD_PRELOAD": shim}
    message = run_python("-c", REPORT_FAILURE, CUDA_TARGET, **environment).lower()
    assert "nvrtc" in message and "install" in message
