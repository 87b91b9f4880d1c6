"""Attention on sm_90's warpgroups and clusters, at sizes where the cost model takes neither."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from fuseline.compiler.backends.cuda import attention_tiling, selectors
from fuseline.compiler.backends.cuda.target import CudaTarget
from fuseline.native.device import resolve_device
from tests.cases import CASES
from tests.cases.attention import math_backend, qkv
from tests.harness import check_on_device, compiled, convert

pytestmark = pytest.mark.cuda


@pytest.fixture
def choose(monkeypatch):
    """Takes a function that picks among the warpgroups' tilings."""
    if resolve_device("cuda").arch.rstrip("a") != "sm_90":
        pytest.skip("needs sm_90")

    def choose(pick, *, maps=True):
        def ranked(arch, units, itemsize, head, value, *sizes, op, mapped):
            found = attention_tiling.warpgroup_candidates(head, value, mapped=mapped and maps)
            return [pick([x for x in found if x.groups <= 2 or not op.causal])]

        monkeypatch.setattr(CudaTarget, "dispatch_work", 0)  # so that any band is skipped
        monkeypatch.setattr(selectors, "ranked_attention_tilings", ranked)

    return choose


def check(function, *args, dtype=torch.float16):
    args = convert(args, dtype=dtype)
    compiled(function, args, "cuda")[1](*args)


@pytest.mark.parametrize(
    ("maps", "place"), [*((True, n) for n in range(7)), (False, 0), (False, 2), (False, 4)]
)
def test_tilings(choose, maps, place):
    """Two blocks take all the tiles in turn."""
    choose(lambda found: replace(found[place % len(found)], blocks=2), maps=maps)

    def forward(q, k, v):
        return attend(q, k, v), attend(k, k, v, is_causal=True)

    check(forward, *qkv(1, 2, 300, 700, 64))


@pytest.mark.parametrize("size", [72, 80, 104, 128, 256])
def test_head_sizes(choose, size):
    choose(lambda found: max(found, key=lambda x: x.groups))
    check(attend, *qkv(2, 1, 70, 300, size), dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "name",
    [
        "values_near_the_largest-float16",
        "values_near_the_largest-bfloat16",
        "infinite_values-float16",
        "infinite_queries_and_keys-float16",
        "causal_mask_over_infinite_values-float16",
        "scaled_early_to_stay_finite-bfloat16",
        "joined_cache-float16",
        "masks-float16",
        "known_bands-float16",
        "known_bands_over_values_that_are_not_finite-float16",
        "fully_masked_rows-float16",
        "grouped_heads-float16",
    ],
)
def test_special_values_and_masks(choose, name):
    choose(lambda found: found[0])
    check_on_device(next(x for x in CASES if x.name == f"attention.{name}"), "cuda")


def test_tensor_maps_follow_the_callers_tensors_and_their_sizes(choose):
    choose(lambda found: found[0])

    def forward(packed):
        return attend(*packed.permute(2, 0, 3, 1, 4)).relu()

    def given(length):
        return torch.randn(2, length, 3, 2, 64).half()

    shapes = ({1: torch.export.Dim("length", max=300)},)
    _, check_call = compiled(forward, (given(70),), "cuda", dynamic_shapes=shapes)
    for x in [given(n) for n in (70, 70, 1, 257)]:
        check_call(x)


def test_scores_whose_rounding_is_more_than_one(choose):
    choose(lambda found: found[0])
    q, k, v = qkv(1, 1, 20, 150, 64)
    check(math_backend, q * 9000, k * 9000, v)


@pytest.mark.parametrize(
    "name", ["values_near_the_largest", "infinite_values", "fully_masked_rows"]
)
def test_a_cluster_that_shares_the_keys(choose, name):
    def shared(found):
        sizes = 2, found[0].head_size, found[0].value_size
        return attention_tiling.AttentionTiling(1, 2, 16, *sizes, split=3)

    choose(shared)
    check_on_device(next(x for x in CASES if x.name == f"attention.{name}-bfloat16"), "cuda")
