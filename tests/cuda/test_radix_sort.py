"""Rows of more words than their blocks take in one step."""

import pytest
import torch

from fuseline.compiler.backends.cuda import radix_sort
from tests.harness import compiled

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_block_takes_several_steps(monkeypatch, dtype):
    monkeypatch.setattr(radix_sort, "_MOST_TILES", 2)
    x = (torch.randn(2, 9001) * 300).round().to(dtype) * 100_000_000
    _, check = compiled(lambda x: x.sort(stable=True), (x,), "cuda")
    check(x)
