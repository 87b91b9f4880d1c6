"""How far back a NaN among the values reaches, under a causal mask."""

import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from tests.harness import compiled


def test_no_further_than_in_eager_on_the_cpu():
    q, k, v = torch.randn(3, 1, 2, 1100, 16)
    v[0, 0, -1, 3] = v[0, 1, 600, 5] = float("nan")
    _, check = compiled(lambda *x: attend(*x, is_causal=True), (q, k, v), "cpu")
    check(q, k, v)
