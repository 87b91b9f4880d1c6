"""Mixtures of experts in `fuseline.compile`."""

import pytest
import torch
from torch.export import Dim

import fuseline
from fuseline.compiler.ops.quantizer import round_trip
from fuseline.compiler.ops.weight_formats import FORMATS
from tests.harness import built_variant, compiled
from tests.llm.families import assert_close, decoder

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
TOKENS = ({1: Dim("tokens", max=200)},)


def mixture(**sizes):
    model = decoder("qwen3_moe", num_hidden_layers=1, **EXPERTS | sizes)
    model.set_experts_implementation("eager")  # which also runs in float64
    return model.model.layers[0].mlp


@pytest.mark.parametrize(("tokens", "inner"), [(1, 40), (3, 40), (1, 18), (9, 18)])
def test_a_few_tokens(device, tokens, inner):
    model, x = mixture(moe_intermediate_size=inner), torch.randn(1, tokens, 64)
    compiled(model, (x,), device, fallback="error")[1](x)


def test_tokens_are_grouped_however_they_choose(device):
    """Equal tokens all take the same experts, and fill several of their tiles."""
    model, x = mixture(), torch.randn(1, 150, 64)
    _, check = compiled(model, (x,), device, dynamic_shapes=TOKENS, fallback="error")
    for each in (x, x[:, :1], x[:, :1].repeat(1, 97, 1)):
        check(each)
    assert model.experts.config._experts_implementation == "eager"


@pytest.mark.parametrize(("quantize", "tokens"), [("int4", 2), ("int8", 40), ("fp8", 9)])
@torch.no_grad()
def test_quantised(device, quantize, tokens):
    model, x = mixture(hidden_size=128, moe_intermediate_size=120), torch.randn(1, tokens, 128)
    program = fuseline.compile(model, (x,), device=device, quantize=quantize, calibrate=False)
    stored = sum(weight.nbytes for weight in model.parameters())
    for weight in model.parameters():
        weight.copy_(round_trip(weight.flatten(0, -2), FORMATS[quantize]).view_as(weight))
    assert_close(program(x), model(x))
    assert program.report.weight_bytes < stored / 2


def from_mxfp4():
    model = mixture(hidden_size=128, moe_intermediate_size=96)
    numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for weight in model.experts.parameters():
        groups = weight.view(-1, 32)
        codes = torch.randint(8, groups.shape) % torch.randint(1, 9, (len(groups), 1))
        groups.copy_(numbers[codes] * groups.sign() / 2 ** torch.randint(3, 8, (len(groups), 1)))
    return model


@pytest.mark.parametrize(("dtype", "tokens"), [(torch.bfloat16, 2), (torch.float16, 9)])
@torch.no_grad()
def test_mxfp4_in_16_bits(device, dtype, tokens):
    experts, x = from_mxfp4().experts.to(dtype), torch.randn(tokens, 128).to(dtype)
    given = x, torch.rand(tokens, 6).topk(2).indices, torch.rand(tokens, 2).to(dtype)
    program, check = compiled(experts, given, device, fallback="error")
    check(*given)
    assert program.report.weight_bytes < sum(x.nbytes for x in experts.parameters()) / 3


@pytest.mark.parametrize("tokens", [2, 70])
@torch.no_grad()
def test_values_from_mxfp4_keep_that_format(device, tokens):
    model, x = from_mxfp4(), torch.randn(1, tokens, 128)
    program = fuseline.compile(model, (x,), device=device)
    assert_close(program(x), model(x), 1e-5)
    assert program.report.weight_bytes < sum(x.nbytes for x in model.parameters()) / 4
    model.experts.down_proj[-1, -1, -1] = 0.1
    with pytest.raises(fuseline.FuselineError, match="MXFP4"):
        program.load_state_dict(model.state_dict())
    assert_close(fuseline.compile(model, (x,), device=device)(x), model(x), 1e-5)


@torch.no_grad()
def test_an_expert_that_no_token_chooses_is_not_read():
    model, x = mixture(), torch.randn(1, 40, 64).abs()
    model.gate.weight[4] = -9
    model.experts.gate_up_proj[4] = torch.nan
    assert fuseline.compile(model, (x,), device="cpu")(x).isfinite().all()


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_a_router_is_one_dispatch_after_its_product(target):
    router = mixture(num_experts=32, num_experts_per_tok=4, norm_topk_prob=True).gate
    (method,) = built_variant(target, router, (torch.randn(2, 64),))["methods"]
    assert len(method["steps"]) == 2
