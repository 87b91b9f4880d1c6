"""Layers that repeat are lowered once, and come out as if each had been lowered by itself."""

import pytest
import torch
from torch import nn

import fuseline
from fuseline.compiler.backends import step_cache
from fuseline.compiler.backends.cpu.target import CpuTarget
from tests.cases import CASES
from tests.harness import prepare


@pytest.fixture(autouse=True)
def unbuilt(monkeypatch):
    monkeypatch.setattr("fuseline._native.build_module", lambda *_: b"")


def test_more_layers_write_no_more_kernels(monkeypatch):
    counts, plain = [], CpuTarget.step
    monkeypatch.setattr(CpuTarget, "step", lambda *x: counts.append(counts.pop() + 1) or plain(*x))
    for depth in (3, 9):
        counts.append(0)
        layers = (nn.TransformerEncoderLayer(16, 2, 32) for _ in range(depth))
        fuseline.build(nn.Sequential(*layers).eval(), (torch.ones(4, 1, 16),), targets=["cpu"])
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    "case",
    [
        x
        for x in CASES
        if x.name.startswith(("models", "lookalikes", "state")) and x.name.endswith("float16")
    ],
    ids=lambda x: x.name,
)
@pytest.mark.exhaustive
def test_the_program_is_the_same(case, monkeypatch):
    inputs, options = prepare(case, case.example(), "cpu")
    targets = ["cpu", "cuda:sm_90"]
    cached = fuseline.build(*inputs, targets=targets, **options)._flat
    monkeypatch.setattr(step_cache, "label", lambda _: object())  # so that no key comes twice
    apart = fuseline.build(*inputs, targets=targets, **options)._flat
    assert cached.header == apart.header and cached.blobs == apart.blobs
