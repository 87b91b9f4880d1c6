"""Every case on every target."""

import subprocess
import sys
from collections import defaultdict
from unittest import mock

import pytest
from torch.utils._pytree import tree_leaves

import fuseline
from fuseline.compiler.backends.cuda.target import CudaTarget
from fuseline.compiler.backends.sources import module_source
from fuseline.compiler.frontend.capture import export_model
from tests.cases import CASES
from tests.harness import check_on_device, check_without_device, prepare


@pytest.fixture(
    scope="module",
    params=[pytest.param(x, id=x.name, marks=pytest.mark.xdist_group(x.name)) for x in CASES],
)
def case(request):
    """A case's tests run together, and share an export where devices and options agree."""
    exports = {}

    def export_once(model, examples, *options):
        (example,) = examples.values()
        devices = [getattr(x, "device", None) for x in tree_leaves((example.args, example.kwargs))]
        key = repr((devices, example.dynamic_shapes, options))
        if key not in exports:
            exports[key] = export_model(model, examples, *options)
        return exports[key]

    with mock.patch("fuseline.compiler.pipeline.export_model", export_once):
        yield request.param


def bundle_by_header(backend, kernels):
    """Each kernel after the same text as in a module of its own, with fewer starts of NVRTC."""
    modules = defaultdict(list)
    for kernel in kernels:
        modules[kernel.header].append(kernel)
    return {module_source(backend.folder, module): module for module in modules.values()}


def test_matches_eager(case, device, monkeypatch):
    # One module, as on one core. Other workers have the rest, and other tests split programs.
    monkeypatch.setattr("fuseline.compiler.backends.cpu.target._KERNELS_PER_MODULE", 1000)
    check_on_device(case, device)


def test_builds_without_device(case, monkeypatch):
    if "cuda:0" not in fuseline.devices():  # or the usual modules are in the cache
        monkeypatch.setattr(CudaTarget, "bundle", bundle_by_header)
    check_without_device(case)


if sys.platform == "darwin":

    def test_apples_compiler_takes_it(case, tmp_path):
        """It needs no GPU."""
        inputs, options = prepare(case, case.example(), "cpu")
        flat = fuseline.build(*inputs, targets=["metal"], **options)._flat
        for module in flat.header["variants"][0]["modules"]:
            (tmp_path / "case.metal").write_bytes(flat.blobs[module["source"]])
            command = "xcrun", "metal", "-std=metal3.1", "-fno-fast-math", "-c", "case.metal"
            done = subprocess.run(
                command, cwd=tmp_path, capture_output=True, text=True, check=False
            )
            assert done.returncode == 0, done.stderr
