"""`fuseline selftest`, through the command line."""

import re
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

import fuseline
from fuseline.cli.app import app
from fuseline.cli.selftest import CHECKS
from fuseline.compiler.backends.metal import target
from fuseline.native.device import metal_build


def selftest(arguments):
    return CliRunner().invoke(app, f"selftest {arguments}", catch_exceptions=False)


@pytest.mark.metal
def test_every_check_passes_and_every_template_is_reached():
    with mock.patch.object(target, "module_source", wraps=target.module_source) as written:
        result = selftest("--device metal --dtype float16")
    assert result.exit_code == 0, result.stdout
    assert re.findall(r"\| (\S+) +\| ok", result.stdout) == list(CHECKS)
    assert ("metal3.1, emulated" in result.stdout) == (metal_build() == "emulated")
    headers = {kernel.header for call in written.call_args_list for kernel in call.args[1]}
    assert headers == {
        f"{x}.metal" for x in ("prelude", "gemm", "gemv", "attention", "decode_attention", "sort")
    }


def test_defaults_are_the_devices_present_and_three_types():
    result = selftest("--check indexing")
    assert result.exit_code == 0, result.stdout
    assert f"torch {torch.__version__}" in result.stdout
    assert re.findall(r"^(\S+) \(.*\)$", result.stdout, re.MULTILINE) == fuseline.devices()
    assert f"{3 * len(fuseline.devices())} passed, 0 failed." in result.stdout


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x * 1.0001, "has relative error 1.0e-04"),
        (lambda x: x.nan_to_num(), "output 4 of call 0 differs"),
        (lambda x: x.half(), "is torch.float16"),
        (lambda x: x.missing, "AttributeError"),
    ],
)
def test_wrong_results_fail(monkeypatch, spoil, message):
    def compile_wrongly(model, *_, **__):
        return lambda *args: [spoil(x) if x.is_floating_point() else x for x in model(*args)]

    monkeypatch.setattr(fuseline, "compile", compile_wrongly)
    result = selftest("--device cpu --dtype float32 --check pointwise")
    assert result.exit_code == 1
    assert re.search(r"\| pointwise +\| FAILED", result.stdout)
    assert re.search(f"cpu, pointwise, float32: .*{message}", result.stdout)


def test_wrong_tokens_fail(monkeypatch):
    def generate(prompt, max_new_tokens):
        return torch.cat([prompt, prompt[:, :max_new_tokens]], 1)

    monkeypatch.setattr(fuseline.llm, "compile", lambda *_, **__: mock.Mock(generate=generate))
    result = selftest("--device cpu --dtype bfloat16 --check generation")
    assert result.exit_code == 1
    assert "where PyTorch has" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("--device abacus", 1, "Unknown device"),
        ("--check sorting", 2, "convolution"),
        ("--dtype int3", 2, "bfloat16"),
    ],
)
def test_mistakes(arguments, code, message):
    result = selftest(arguments)
    assert result.exit_code == code
    assert message in result.output
