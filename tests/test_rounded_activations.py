"""What the CPU's int8 and int4 products do to activations."""

import pytest
import torch
from torch.export import Dim

import fuseline
from fuseline.compiler.ops.quantizer import round_trip
from fuseline.compiler.ops.weight_formats import FORMATS
from tests.cases.case import net
from tests.harness import assert_same_bits, compiled

BITS = {"int8": 8.25, "int4": 5}


@pytest.mark.parametrize("quantize", BITS)
@torch.no_grad()
def test_rows_of_every_kind(quantize):
    layer, x = torch.nn.Linear(256, 64, bias=False), torch.randn(40, 256)
    rows = ({0: Dim("rows", max=64)},)
    program, check = compiled(layer, (x,), "cpu", quantize=quantize, dynamic_shapes=rows)
    assert program.report.weight_bytes * 8 == BITS[quantize] * layer.weight.numel()
    for size in (1e-30, 1, 1e30):
        check(x * size)
    for count in (1, 2, 7):
        assert_same_bits(program(x[:count]), program(x)[:count])

    x[3, 200], x[9, 0], x[10], x[11, 5:8], x[12, 3] = torch.inf, torch.nan, 0, -torch.inf, torch.inf
    x[12, 100], x[13, 7], x[13, 200] = -torch.inf, torch.nan, torch.inf
    result = check(x)["returned"]
    assert result.isnan().all(1).nonzero().flatten().tolist() == [9, 13]
    assert all(result[n].isinf().any() for n in (3, 11, 12))


@pytest.mark.parametrize("quantize", BITS)
@torch.no_grad()
def test_an_outlier_spares_its_neighbours(quantize):
    """They are left a hundredth off, where eight bits would round them all to zero."""
    layer, x = torch.nn.Linear(128, 32, bias=False), torch.randn(8, 128)
    weight, outlier = round_trip(layer.weight, FORMATS[quantize]), torch.zeros(128)
    outlier[5], x[:, 5] = 1000, 0
    result = fuseline.compile(layer, (x,), device="cpu", quantize=quantize)(x + outlier)
    assert (result - (x + outlier) @ weight.T).norm() < 0.01 * (x @ weight.T).norm()


def test_rows_that_are_padded_shifted_or_transposed():
    def forward(m, x):
        padded = torch.nn.functional.pad(x[:, :64], (0, 0, 2, 3))
        return m.linear(padded), m.linear(x[::2, 3:67]), m.linear(x.T)

    model, x = net(forward, linear=torch.nn.Linear(64, 9)), torch.randn(64, 70)
    compiled(model, (x,), "cpu", quantize="int4")[1](x)
