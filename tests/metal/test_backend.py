"""What the compiler makes for Metal. The shared cases say whether it is right."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuseline
from fuseline.compiler.backends.metal import tiling
from fuseline.compiler.backends.metal.target import MetalTarget
from tests.cases import CASES
from tests.cases.case import net, randn, trained
from tests.cases.conv import Block
from tests.compiler.test_random_graphs import check, drawn
from tests.harness import built_variant, check_on_device
from tests.llm.models import causal_model

CASE = {case.name: case for case in CASES}
TEMPLATES = ("Gemm", "Gemv", "Attention", "DecodeAttention")


def attend(q, k):
    return F.scaled_dot_product_attention(q, k, k)


def gated(m, x):
    y = F.rms_norm(x, [64])
    return F.silu(m.gate(y)) * m.up(y)


def gate_and_up():
    return net(gated, gate=nn.Linear(64, 96), up=nn.Linear(64, 96))


@pytest.mark.parametrize(
    ("make", "shapes", "quantize", "template", "dispatches"),
    [
        (lambda: lambda a, b: (a.mT @ b).relu(), [(3, 37, 21), (3, 37, 19)], None, "Gemm", 1),
        (lambda: nn.Linear(64, 40), [(9, 64)], "int4", "Gemm", 1),
        (
            lambda: trained(Block(16)),
            [(1, 16, 9, 9)],
            None,
            "Gemm",
            2,
        ),  # one makes it channels-last
        (gate_and_up, [(1, 64)], None, "Gemv", 1),
        (gate_and_up, [(1, 64)], "int8", "Gemv", 1),
        (lambda: attend, [(1, 2, 9, 32), (1, 2, 50, 32)], None, "Attention", 1),
        (lambda: attend, [(1, 2, 1, 32), (1, 2, 50, 32)], None, "DecodeAttention", 1),
        (lambda: attend, [(1, 2, 1, 32), (1, 2, 5000, 32)], None, "DecodeAttention", 2),
    ],
)
def test_template_and_dispatches(make, shapes, quantize, template, dispatches, tmp_path):
    def build(*inputs, **options):
        built = fuseline.build(*inputs, **options)
        built.save(tmp_path / "model.fuse")
        return built

    variant = built_variant("metal", make(), randn(*shapes), build=build, quantize=quantize)
    source = (tmp_path / "model.fuse").read_bytes()
    assert [name for name in TEMPLATES if f"fl::{name}<".encode() in source] == [template]
    assert len(variant["methods"][0]["steps"]) == dispatches


def test_five_dispatches_a_layer():
    def dispatches(layers):
        model = causal_model("qwen2", torch.bfloat16, num_hidden_layers=layers)
        variant = built_variant("metal", model, build=fuseline.llm.build, max_length=64)
        return next(len(x["steps"]) for x in variant["methods"] if x["name"] == "decode")

    assert dispatches(3) - dispatches(2) == 5


@pytest.mark.metal
@pytest.mark.parametrize(
    "tiles", [(4, 4, 2, 2, 1), (4, 3, 2, 1, 2), (2, 4, 1, 2, 2), (3, 1, 1, 1, 4)], ids=str
)
def test_every_layout_of_a_product(tiles, monkeypatch):
    """Only products too large to emulate would choose some of them."""
    monkeypatch.setattr(tiling, "gemm_tiling", lambda *_: tiling.GemmTiling(*tiles))
    check_on_device(CASE["matmul.strided_operands-float16"], "metal")


@pytest.mark.metal
@pytest.mark.parametrize(("kind", "seed"), [("static", 0), ("dynamic_mutating", 3)])
def test_fusion_keeps_to_any_limit_on_buffers(kind, seed, monkeypatch):
    counts, step = [], MetalTarget.step

    def counted(*arguments):
        made = step(*arguments)
        counts.append(sum(ref.buffer is not None for ref in made.buffers))
        return made

    monkeypatch.setattr(MetalTarget, "most_buffers", 4)
    monkeypatch.setattr(MetalTarget, "step", counted)
    check(*drawn(kind, seed), "metal")
    assert max(counts) == 4


@pytest.mark.parametrize(
    ("function", "dtype", "culprit"),
    [
        (torch.clone, torch.float64, "an input or a result"),
        (lambda x: x @ x, torch.float64, "aten.matmul"),
        (lambda x: x.sum(0, dtype=torch.float64).float() + 1, torch.float32, "aten.sum"),
    ],
    ids=["stored", "multiplied", "computed"],
)
def test_float64_is_refused_by_name(function, dtype, culprit):
    with pytest.raises(fuseline.FuselineError, match=f"{culprit}.*Metal has no float64"):
        fuseline.build(function, (torch.ones(5, 5, dtype=dtype),), targets=["metal"])
