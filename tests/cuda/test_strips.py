"""Weights in strips: 12 bits give the bits of 16, and a row those that it has alone."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import fuseline
from fuseline.compiler.backends import targets
from fuseline.compiler.backends.cuda import strip_tiling
from fuseline.compiler.backends.cuda.products import Products
from fuseline.compiler.backends.operands import Layouts
from fuseline.compiler.ops.matmul import Matmul
from tests.cases.case import net
from tests.harness import assert_same_bits, compiled, home

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def in_strips(monkeypatch, tmp_path):
    """Any linear layer, as if a decode step read it. The compile cache must not know."""
    usual = Products.takes_strips
    monkeypatch.setattr(
        Products, "takes_strips", lambda self, x: isinstance(x.op, Matmul) or usual(self, x)
    )
    monkeypatch.setattr("fuseline.compiler.cache.key_of", lambda *_: None)


def awkward(rows, columns):
    weight = (torch.randn(rows, columns) / 20).bfloat16()
    weight[0], weight[1, ::2], weight[2, :128] = 0, -0.0, weight[2, :128] * 1e-38
    weight[3, 5], weight[4, 9], weight[5, -1] = torch.inf, torch.nan, -torch.inf
    weight[6, 130], weight[7, 3] = 1e30, 1e-40
    for row in range(8, min(rows, 8 + 128)):  # one escape, in each place of a group
        weight[row, row - 8] = 1e-20 * (-1) ** row
    return weight


def tied(weight):
    return net(lambda m, ids, *inputs: (m.w[ids], *(x @ m.w.T for x in inputs)), w=weight)


def test_twelve_bits_are_sixteen(monkeypatch):
    weight = awkward(203, 328)
    args = torch.arange(203), *(torch.randn(rows, 328).bfloat16() for rows in (1, 5, 16, 70))
    twelve = fuseline.compile(tied(weight), args, device="cuda")
    monkeypatch.setattr(Layouts, "lossless", False)
    sixteen = fuseline.compile(tied(weight), args, device="cuda")
    assert [[*x.report.weight_formats] for x in (twelve, sixteen)] == [["lossless12"], ["bfloat16"]]
    assert "lossless12" in str(twelve.report)
    assert twelve.report.weight_bytes < 0.8 * sixteen.report.weight_bytes
    table, *products = twelve(*args)
    assert_same_bits((table, *products), sixteen(*args))
    assert_same_bits(table.nan_to_num(7), weight.nan_to_num(7))
    for x, product in zip(args[1:], products, strict=True):
        expected = (x.double() @ weight.double().T).bfloat16()
        torch.testing.assert_close(product, expected, equal_nan=True, atol=1e-2, rtol=1e-2)


@pytest.mark.pretrained
def test_real_weights_come_back_from_twelve_bits():
    import transformers

    name, programs = "HuggingFaceTB/SmolLM2-135M-Instruct", {}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    for weight in (x.detach() for x in model.parameters() if x.ndim == 2):
        ids, x = torch.arange(len(weight)), torch.eye(weight.shape[1])[-16:].bfloat16()
        if weight.shape not in programs:
            programs[weight.shape] = fuseline.compile(tied(weight), (ids, x), device="cuda")
        program = programs[weight.shape]
        program.load_state_dict({"w": weight})
        table, columns = program(ids, x)
        assert [*program.report.weight_formats] == ["lossless12"]
        assert_same_bits(table, weight)
        assert torch.equal(columns, weight[:, -16:].T)


def test_a_matrix_of_outliers_stays_at_sixteen_bits():
    weight = (torch.randn(64, 256) * 10 ** (torch.rand(64, 256) * -20)).bfloat16()
    args = torch.arange(3), torch.randn(2, 256).bfloat16()
    program, check = compiled(tied(weight), args, "cuda")
    assert [*program.report.weight_formats] == ["bfloat16"]
    check(*args)


@pytest.mark.parametrize(
    ("dtype", "quantize"),
    [(torch.bfloat16, None), (torch.float32, None), (torch.bfloat16, "int4")],
    ids=str,
)
@pytest.mark.parametrize(("depth", "columns"), [(1096, 1208), (6144, 24)])
def test_a_row_has_the_bits_that_it_has_alone(monkeypatch, dtype, quantize, depth, columns):
    """On few multiprocessors, so that rings wrap. Many rows this deep do not stay resident."""
    usual = targets._cuda
    monkeypatch.setattr(targets, "_cuda", lambda arch, *_: usual(arch, 2))
    layers = nn.RMSNorm(depth), nn.Linear(depth, 2 * columns), nn.GLU(), nn.Linear(columns, 40)
    model = net(lambda m, x: (m.a(x), m.b(x * 1)), a=nn.Sequential(*layers), b=nn.Linear(depth, 9))
    x = torch.randn(16, depth).to(home("cuda"), dtype)
    shapes = ({0: Dim("rows", min=1, max=16)},)
    program, check = compiled(model.to(x), (x,), "cuda", dynamic_shapes=shapes, quantize=quantize)
    check(x)
    for rows in (1, 3, 9):
        assert_same_bits(program(x[-rows:]), tuple(y[-rows:] for y in program(x)))


@pytest.mark.parametrize(
    "shape",
    [(32, 1), (64, 3, (2, 1)), (96, 2), (128, 3, (1, 1), False), (192, 1), (256, 2, (1, 2), False)],
    ids=str,
)
def test_each_tiling_of_many_rows(monkeypatch, shape):
    def forced(arch, _units, format, in_fp8, rows):
        usual = strip_tiling.strip_tiling(arch, 2, format, in_fp8, rows)
        own = strip_tiling.StripTiling(*shape[:2], format, 2, 2, *shape[2:])
        return own if hasattr(usual, "groups") else usual

    monkeypatch.setattr("fuseline.compiler.backends.cuda.strip_gemm.strip_tiling", forced)
    model = net(lambda m, x, y: m.layer(x) + y, layer=nn.Linear(456, 200)).bfloat16()
    args = torch.randn(270, 456).bfloat16(), torch.randn(270, 200).bfloat16()
    compiled(model, args, "cuda")[1](*args)
