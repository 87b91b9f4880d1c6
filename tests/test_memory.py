"""The memory plan, judged from the saved file alone."""

import numpy as np
import pytest
import torch

from tests.cases.models import architecture
from tests.harness import CUDA_TARGET, built_variant


def largest_live_set(method):
    """The most bytes of the arena that a step touches or that a later step reads."""
    live, largest = np.zeros(method["arena_bytes"], dtype=bool), 0
    for step in reversed(method["steps"]):
        spans = list(arena_spans(step))
        for span, _ in spans:
            live[span] = True
        largest = max(largest, np.count_nonzero(live))
        for span, access in sorted(spans, key=lambda pair: "r" in pair[1]):
            live[span] = "r" in access
    return largest


def arena_spans(part):
    if isinstance(part, dict) and part.get("space") == "arena":
        yield slice(part["offset"], part["offset"] + part["bytes"]), part["access"]
    elif isinstance(part, dict | list):
        for child in part.values() if isinstance(part, dict) else part:
            yield from arena_spans(child)


@pytest.mark.parametrize(("target", "dtype"), [("cpu", None), (CUDA_TARGET, torch.float16)])
def test_resnet50_arena_is_near_its_largest_live_set(target, dtype):
    model, args = architecture("ResNetForImageClassification"), (torch.randn(1, 3, 224, 224),)
    (method,) = built_variant(target, model, args, dtype=dtype)["methods"]
    assert 0 < method["arena_bytes"] <= 1.2 * largest_live_set(method)
