"""The checks that every other test relies on do refuse wrong results."""

import pytest
import torch

from tests.cases.case import INF, NAN
from tests.harness import assert_contract, assert_same_bits

EXACT = torch.linspace(1, 2, 1000, dtype=torch.float64)


def with_first(value):
    return torch.cat([torch.tensor([value]), EXACT[1:].float()])


@pytest.mark.parametrize(
    ("actual", "eager"),
    [
        (EXACT.float() * (1 + 2e-5), EXACT.float()),
        ((EXACT + 2 / 1024).half(), EXACT.half()),
        (EXACT.half(), EXACT.float()),
        (EXACT.float()[None], EXACT.float()),
        ([EXACT.float()], EXACT.float()),
        (with_first(NAN), with_first(1.0)),
        (with_first(1.0), with_first(NAN)),
        (with_first(-INF), with_first(INF)),
        (torch.tensor(2**60 + 1), torch.tensor(2**60)),
    ],
)
def test_contract_refuses(actual, eager):
    assert_contract(eager, eager, EXACT)
    with pytest.raises(AssertionError):
        assert_contract(actual, eager, EXACT)


def test_same_bits_is_not_equality():
    assert_same_bits(torch.tensor(NAN), torch.tensor(NAN))
    with pytest.raises(AssertionError):
        assert_same_bits(torch.tensor(0.0), torch.tensor(-0.0))
