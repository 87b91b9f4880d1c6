"""Products that multiply in FP8, against PyTorch on the same rounded rows and weights."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fuseline
from fuseline.compiler.backends.cuda import fp8_rows, strip_tiling
from fuseline.compiler.frontend.quantized_weights import attach
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Input, Value
from fuseline.compiler.ops.quantized import QuantizedMatmul
from fuseline.compiler.ops.quantizer import round_trip, rows_in_fp8
from fuseline.compiler.ops.weight_formats import FORMATS
from tests.cases.case import net
from tests.cases.quantized import uneven
from tests.harness import assert_same_bits, built_variant, convert, convert_model
from tests.llm.families import decoder, text
from tests.test_given_codes import KINDS

# The units of sm_90 keep 13 bits of a sum within a group.
SUMS = 2**-11


@pytest.fixture
def always(monkeypatch):
    """At sizes that a test can afford, and on any card. The compile cache must not know."""
    monkeypatch.setattr(fp8_rows, "gains", lambda *_: True)
    monkeypatch.setattr(fp8_rows, "has_fp8", lambda _: True)
    monkeypatch.setattr("fuseline.compiler.cache.key_of", lambda *_: None)


def by_definition(layer, x):
    peak = x.float().abs().amax(-1, keepdim=True).clamp(min=2**-100)
    codes = (x.float() * (torch.full_like(peak, 448) / peak)).to(torch.float8_e4m3fn)
    weight = round_trip(layer.weight, FORMATS["fp8"]).double()
    return F.linear(codes.double() * peak / 448, weight, layer.bias.double())


def compile_fp8(model, *args, **options):
    given = convert_model(model, "cuda"), convert(args, "cuda")
    program = fuseline.compile(*given, device="cuda", quantize="fp8", calibrate=False, **options)
    return lambda *x: program(*convert(x, "cuda")).cpu()


def assert_rounds_to(actual, exact):
    allowed = (torch.finfo(actual.dtype).eps / 2 + SUMS) * exact.norm(dim=1)
    assert ((actual - exact).norm(dim=1) <= allowed).all()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@torch.no_grad()
def test_rows_of_every_size_and_count(always, dtype):
    layer = uneven(nn.Linear(300, 72)).to(dtype)
    x = (torch.randn(150, 300) * torch.logspace(-3, 3, 150)[:, None]).to(dtype)
    x[1], x[2, 5] = 0, 5000  # which makes its neighbours subnormal
    run = compile_fp8(layer, x, dynamic_shapes=({0: Dim("rows", max=160)},))
    result = run(x)
    assert_rounds_to(result, by_definition(layer, x))
    for count in (1, 40):
        assert_same_bits(run(x[-count:]), result[-count:])

    x[3, 7], x[4, 299] = -torch.inf, torch.nan
    spoilt, weights = run(x), round_trip(layer.weight, FORMATS["fp8"])[:, 7]
    torch.testing.assert_close(spoilt[3].float(), -torch.inf * weights, equal_nan=True)
    assert spoilt[4].isnan().all() and spoilt[5:].equal(result[5:])


@pytest.mark.cuda
@pytest.mark.parametrize(
    "shape",
    [
        (32, 1, (1, 1), True),
        (96, 3, (1, 2), False),
        (128, 2, (2, 1), True),
        (128, 3, (1, 1), False),
        (192, 2, (1, 2), True),
        (256, 2, (2, 1), False),
    ],
    ids=str,
)
@torch.no_grad()
def test_each_tiling(always, monkeypatch, shape):
    def forced(arch, _units, format, in_fp8, rows):
        usual = strip_tiling.strip_tiling(arch, 2, format, in_fp8, rows)
        own = strip_tiling.StripTiling(*shape[:2], format, 2, 1, *shape[2:])
        return own if hasattr(usual, "groups") else usual

    monkeypatch.setattr("fuseline.compiler.backends.cuda.strip_gemm.strip_tiling", forced)
    model = net(lambda m, x, y: m.layer(x) + y, layer=uneven(nn.Linear(456, 200))).half()
    x, y = torch.randn(270, 456).half(), torch.randn(270, 200).half()
    assert_rounds_to(compile_fp8(model, x, y)(x, y), by_definition(model.layer, x) + y)


def gated_block(width, inner):
    def forward(m, x):
        y = m.norm(x)
        return x + m.down(F.silu(m.gate(y)) * m.up(y))

    shapes = {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
    layers = {name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()}
    return net(forward, norm=nn.RMSNorm(width), **layers).bfloat16()


@pytest.mark.cuda
@torch.no_grad()
def test_rows_that_a_norm_and_a_gate_make(always):
    model, x = gated_block(128, 256), torch.randn(40, 128).bfloat16()
    own, exact = compile_fp8(model, x)(x) - x, model.double()(x.double()) - x
    assert 0.03 < (own - exact).norm() / exact.norm() < 0.09


def test_rows_are_rounded_by_what_makes_them():
    x, model = torch.zeros(4096, 1024).bfloat16(), gated_block(1024, 2048)
    variant = built_variant("cuda:sm_90", model, (x,), quantize="fp8", calibrate=False)
    labels = [step["label"] for step in variant["methods"][0]["steps"]]
    assert labels == ["rms_norm_linear", "linear", "silu_mul_linear", "linear_add"]


def test_rows_are_rounded_by_their_activation_function():
    layers = nn.Linear(1024, 2048), nn.GELU(), nn.Linear(2048, 2048)
    x, model = torch.zeros(8, 512, 1024).half(), nn.Sequential(*layers).half().eval()
    variant = built_variant("cuda:sm_90", model, (x,), quantize="fp8", calibrate=False)
    labels = [step["label"] for step in variant["methods"][0]["steps"]]
    assert labels[1:] == ["linear", "gelu_linear", "linear"]


@pytest.mark.parametrize(
    ("arch", "dtype", "sizes", "rounds"),
    [
        ("sm_89", DType.FLOAT16, (512, 4096, 4096), True),
        ("sm_86", DType.FLOAT16, (512, 4096, 4096), False),
        ("sm_90", DType.FLOAT32, (512, 4096, 4096), False),
        ("sm_90", DType.BFLOAT16, (64, 4096, 4096), False),
        ("sm_90", DType.BFLOAT16, (4096, 256, 4096), False),
    ],
)
def test_only_where_that_gains(arch, dtype, sizes, rounds):
    (rows, columns, depth), op = sizes, QuantizedMatmul(FORMATS["fp8"], may_round=True)
    a = Value(Input("a"), (), (1, rows, depth), dtype)
    assert fp8_rows.multiplies_in_fp8(Value(op, (a,), (1, rows, columns), dtype), arch) == rounds


@pytest.mark.cuda
@pytest.mark.parametrize("quantize", [None, "fp8"])
@torch.no_grad()
def test_a_checkpoint_multiplies_in_fp8_only_if_asked(always, quantize):
    layer, x = nn.Linear(128, 16, bias=False), torch.randn(20, 128).half()
    attach([(layer, "weight")], KINDS["fp8 in blocks"][0](16, 128), torch.float16)
    given = convert_model(layer, "cuda"), convert((x,), "cuda")
    program = fuseline.compile(*given, device="cuda", quantize=quantize)
    own, rows = program(*given[1]).cpu(), rows_in_fp8(x.float()) if quantize else x
    exact = rows.double() @ layer.weight.double().T
    assert (own - exact).norm() < 1e-3 * exact.norm()
    assert [*program.report.weight_formats] == ["fp8 x fp8" if quantize else "fp8"]
    assert "quantisation" not in str(program.report)


@pytest.mark.cuda
@torch.no_grad()
def test_the_report_counts_the_rounding_of_rows(always):
    layer, x = convert_model(nn.Linear(128, 64).half(), "cuda"), torch.randn(40, 128).half()
    (x,) = convert((x,), "cuda")
    program = fuseline.compile(layer, (x,), device="cuda", quantize="fp8", calibrate=False)
    found = float((program(x) - layer(x)).norm() / layer(x).norm())
    assert program.report.relative_error == pytest.approx(found, rel=0.05)


@pytest.mark.cuda
@torch.no_grad()
def test_a_language_model_prefills_in_fp8_and_decodes_without(always):
    model = decoder("llama").bfloat16()
    lm = fuseline.llm.compile(model, 64, device="cuda", quantize="fp8", calibrate=False)
    ids, layers = text(20), [x for x in model.modules() if isinstance(x, nn.Linear)]
    prefilled, decoded = lm._logits(ids), lm.logits(ids)[:, -1]
    for layer in layers:
        layer.weight.copy_(round_trip(layer.weight, FORMATS["fp8"]))
    exact, eager = (x(ids).logits[:, -1] for x in (copy.deepcopy(model).float(), model))
    for layer in layers:
        layer.register_forward_pre_hook(lambda _, x: rows_in_fp8(x[0]))
    errors = [(x - exact).norm() for x in (decoded, eager, prefilled, model(ids).logits[:, -1])]
    assert errors[0] < 2 * errors[1] < errors[2] < 2 * errors[3]
    assert [*lm.report.weight_formats] == ["fp8"]
