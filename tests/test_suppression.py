"""torchvision's `nms`. Where it is not installed, its operator is defined here by its rule."""

import pytest
import torch
from torch.export import Dim

from tests.harness import assert_same_bits, compiled


def by_the_rule(boxes, scores, threshold):
    sizes = boxes[:, None, 2:].minimum(boxes[:, 2:]) - boxes[:, None, :2].maximum(boxes[:, :2])
    both, areas = sizes.relu().prod(2), (boxes[:, 2:] - boxes[:, :2]).prod(1)
    overlaps, kept = (both / (areas[:, None] + areas - both)).double() > threshold, []
    for n in scores.argsort(descending=True, stable=True).tolist():
        if not overlaps[n, kept].any():
            kept.append(n)
    return torch.tensor(kept, dtype=torch.int64, device=boxes.device)


@pytest.fixture(scope="module")
def nms():
    try:
        from torchvision.ops import nms
    except ImportError:
        pass
    else:
        yield nms
        return

    def fake(boxes, *_):
        """As torchvision's, which thereby claims to keep two boxes or more."""
        return boxes.new_empty(torch.library.get_ctx().create_unbacked_symint(), dtype=torch.int64)

    library = torch.library.Library("torchvision", "FRAGMENT")
    library.define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    library.impl("nms", by_the_rule, "CompositeExplicitAutograd")
    torch.library.register_fake("torchvision::nms", fake, lib=library)
    yield torch.ops.torchvision.nms


def scene(count):
    """On a grid, so that scores tie, and some overlaps are exactly the threshold."""
    corners, sizes = torch.randint(12, (count, 2)), torch.randint(5, (count, 2))
    return torch.cat([corners, corners + sizes], 1).float(), torch.randint(20, (count,)) / 20


def test_a_detectors_last_steps(nms, device):
    def forward(boxes, scores):
        likely = scores > 0.3
        best = nms(boxes[likely], scores[likely], 0.2)[:50]
        return boxes[likely][best], scores[likely][best], nms(boxes, scores, 0.5)

    rows = {0: Dim("boxes", max=300)}
    program, _ = compiled(
        forward, scene(150), device, dynamic_shapes=(rows, rows), fallback="error"
    )
    for args in (*map(scene, (300, 65, 64, 2, 0)), (scene(9)[0], torch.zeros(9))):
        assert_same_bits(program(*args), forward(*args))
