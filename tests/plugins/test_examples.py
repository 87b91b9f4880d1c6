"""The plugins in examples/ and in the manual, and the one that `plugins new` writes."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim
from typer.testing import CliRunner

import fuseline
from fuseline.cli.app import app
from fuseline.testing import check_kernel
from tests.cases.case import net, randn
from tests.conftest import has_metal
from tests.harness import assert_same_bits, built_variant, compiled, run_python

MANUAL = Path(__file__).parents[2] / "docs/extending.md"


def snake_norm(x):
    y = x + torch.sin(x * 3).pow(2)
    return torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-5) * y


def model():
    return net(
        lambda m, x: snake_norm(m.fc(x)) * m.gain, fc=nn.Linear(8, 200), gain=torch.randn(200)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.cuda)])
def test_each_backend_matches_the_reference(examples, dtype, gpu):
    outcomes = check_kernel("SnakeNorm", [torch.randn(2, 3, 200, dtype=dtype)], {"frequency": 2})
    assert outcomes.pop("project:SnakeNormCuda") in (["passed"] if gpu else ["passed", "built"])
    assert outcomes == {
        "reference": "passed",
        "project:SnakeNormCpp": "passed",
        "project:SnakeNormMetal": "passed" if has_metal() else "not run",
        "project:SnakeNormHls": "passed" if dtype is torch.float32 else "not applicable",
    }


def test_it_is_found_fused_and_saved(examples, device, tmp_path, monkeypatch):
    shapes = ({0: Dim("rows", max=9)},)
    program, check = compiled(model(), randn((4, 8)), device, dynamic_shapes=shapes)
    for rows in (1, 9):
        check(x := torch.randn(rows, 8))
    program.save(path := tmp_path / "model.fuse")
    assert b"A block takes a row" in path.read_bytes().replace(b"threadgroup takes", b"block takes")
    assert program.report.dispatches == 2

    monkeypatch.chdir(tmp_path)
    assert "project:SnakeNorm" not in fuseline.list_kernels()
    assert_same_bits(fuseline.load(path, device)(x), program(x))


def test_simulation_and_emit(examples, tmp_path):
    options = {"fuseline.language": "hls"}
    with pytest.warns(fuseline.FuselineWarning, match="SnakeNormHls"):
        compiled(model(), randn((4, 8)), "cpu", options=options)[1](torch.randn(4, 8))

    torch.export.save(torch.export.export(model(), randn((4, 8))), path := tmp_path / "model.pt2")
    for language, file, text in [
        ("hls", "0_SnakeNorm/snake_norm.cpp", "float held[200]"),
        ("metal", "module0.metal", "simd_sum(squares)"),
    ]:
        done = CliRunner().invoke(
            app, ["emit", str(path), "--language", language, "--out", tmp_path]
        )
        assert done.exit_code == 0, done.output
        assert text in (tmp_path / file).read_text()
    assert "'rtl'" in CliRunner().invoke(app, ["emit", str(path), "--language", "rtl"]).output


def test_the_step(examples):
    layers, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(4, 8)
    options = {"prune.threshold": 0.2, "prune.module": "1"}
    program = fuseline.compile(layers, (x,), device="cpu", steps=["prune"], options=options)
    layers[1].weight.data *= layers[1].weight.abs() >= 0.2
    torch.testing.assert_close(program(x), layers(x))
    assert built_variant("cpu", layers, (x,), steps=["project:prune"])["weights"]


def test_the_manual_and_a_new_plugin(source):
    blocks = re.findall(r"```\w+\n# (\S+)\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    Path("plugins").mkdir()
    for name, text in blocks:
        Path(name).write_text(text)
    assert CliRunner().invoke(app, ["plugins", "new", "MyKernel"]).exit_code == 0
    assert "exists already" in CliRunner().invoke(app, ["plugins", "new", "my_kernel"]).output
    assert "5 passed" in run_python("-m", "pytest", "-q", "-p", "no:cacheprovider")
