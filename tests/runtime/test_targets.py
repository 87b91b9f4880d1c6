"""A program on other targets than the one that it was compiled on."""

import os

import pytest
import torch

import fuseline
from fuseline.compiler.backends import targets
from tests.cases.case import net
from tests.harness import CUDA_TARGET, Oracle


def rebuilt_here(arch, monkeypatch, model, x, **options):
    if os.uname().machine != "x86_64":
        pytest.skip("builds for x86")
    monkeypatch.setattr(targets, "cpu_arch", lambda: arch)
    flat = fuseline.build(model, (x,), targets=["cpu"], **options)._flat
    for module in flat.header["variants"][0]["modules"]:
        flat.blobs[module["binary"]] = memoryview(b"for another system")
    return fuseline.Program.from_flat(flat, "cpu")


@pytest.mark.parametrize(
    ("arch", "dtype", "quantize"),
    [
        ("x86-64-v2", torch.bfloat16, "int8"),
        ("x86-64-v3", None, None),
        ("x86-64-v4", torch.float16, "int4"),
    ],
)
def test_weights_keep_the_width_that_they_were_packed_for(arch, dtype, quantize, monkeypatch):
    def forward(m, x):
        y = m.linear(x).view(1, 19, 2, 36).transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(y, y, y).softmax(-1)

    model, x = net(forward, linear=torch.nn.Linear(128, 72)), torch.randn(19, 128)
    options = {"dtype": dtype, "quantize": quantize, "calibrate": False}
    program = rebuilt_here(arch, monkeypatch, model, x, **options)
    Oracle(model, "cpu", dtype, quantize).check(program, x)


@pytest.mark.parametrize("arch", ["x86-64-v2", "x86-64-v4"])
def test_winograd_at_other_widths(arch, monkeypatch):
    """The last of the panels is partly filled."""
    model, x = torch.nn.Conv2d(16, 176, 3, padding=1), torch.randn(1, 16, 21, 18)
    program = rebuilt_here(arch, monkeypatch, model, x)
    assert program.report.weight_bytes > 1.7 * model.weight.nbytes
    Oracle(model, "cpu", None, None).check(program, x)


def test_targets_share_a_weight_whose_layouts_agree(tmp_path):
    table = torch.nn.Embedding(4096, 256).eval()
    built = fuseline.build(table, (torch.arange(3),), targets=[CUDA_TARGET, "metal", "cpu"])
    built.save(tmp_path / "table.fuse")
    assert 1 < (tmp_path / "table.fuse").stat().st_size / table.weight.nbytes < 1.1
