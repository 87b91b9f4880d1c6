"""A write in place costs what it writes."""

import pytest
import torch

from tests.cases import CASES
from tests.harness import built_variant, prepare


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
@pytest.mark.parametrize("name", ["stacked_cache", "writes_that_read_their_tensor"])
def test_a_buffer_has_no_copy(name, target):
    (case,) = (x for x in CASES if x.name == f"writes.{name}-float32")
    inputs, options = prepare(case, case.example(), "cpu")
    (method,) = built_variant(target, *inputs, **options)["methods"]
    assert method["arena_bytes"] < next(inputs[0].buffers()).nbytes // 4


def moved_bytes(function, *args):
    (method,) = built_variant("cpu", function, args)["methods"]
    return sum(step["notes"]["bytes"] for step in method["steps"])


def test_a_row_of_an_argument():
    def forward(cache, row, position):
        cache.index_copy_(0, position, row)
        cache[7, 2:] = 0
        return row + 1

    cache = torch.zeros(1000, 64)
    assert moved_bytes(forward, cache, torch.ones(1, 64), torch.tensor([3])) < cache.nbytes // 50


def test_rows_in_a_loop():
    def forward(x):
        y = torch.zeros_like(x)
        for i in range(len(x)):
            y[i] = y[i - 1] + x[i]
        return y

    x = torch.ones(40, 256)
    assert moved_bytes(forward, x) < 12 * x.nbytes
