"""A write in place costs what it writes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fuseline
from tests.cases import CASES
from tests.cases.case import net
from tests.harness import built_variant, compiled, prepare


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


class Tracking(nn.Module):
    """Instance norms in training mode, as image translation runs them."""

    def __init__(self):
        super().__init__()
        self.conv, self.plain = nn.Conv1d(3, 3, 1), nn.InstanceNorm1d(3)
        self.tracked = nn.InstanceNorm1d(3, affine=True, track_running_stats=True, momentum=0.3)
        self.frozen = nn.InstanceNorm1d(3, track_running_stats=True).eval()

    def forward(self, x):
        y = self.tracked(self.conv(x)) + self.plain(x) + self.frozen(x)
        return y, self.tracked.running_mean + 0, self.tracked.running_var + 0


@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize("shapes", [None, ({2: Dim("length", min=2, max=64)},)])
def test_instance_norm_updates_its_buffers(shapes, dtype):
    model, x = Tracking(), torch.randn(2, 3, 20) + 1
    _, check = compiled(model, (x,), "cpu", dynamic_shapes=shapes, dtype=dtype, fallback="error")
    for n in range(3):
        check(x[..., : 20 - n if shapes else 20] * (n + 1))


def test_instance_norm_updates_plain_attributes():
    class Loose(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.variance = torch.zeros(3), torch.ones(3)

        def forward(self, x):
            return F.instance_norm(x, self.mean, self.variance), self.mean + self.variance

    model, x = Loose(), torch.randn(2, 3, 4, 5) + 1
    _, check = compiled(model, (x,), "cpu", fallback="error")
    assert not model.mean.any()
    for n in range(3):
        check(x * (n + 1))


@pytest.mark.parametrize(
    "update",
    [
        lambda m, x: F.batch_norm(m.known, m.mean, m.variance, training=True) + x,
        lambda m, x: (torch.batch_norm_update_stats(x, m.mean, m.variance, 0.1), x + m.mean)[1],
        lambda m, x: torch._batch_norm_impl_index(
            x, None, None, m.mean, m.variance, True, 0.1, 1e-5, False
        )[0],
    ],
)
def test_other_hidden_writes_to_statistics_are_refused(update):
    model = net(update, known=torch.randn(4, 3) + 1, mean=torch.zeros(3), variance=torch.ones(3))
    with pytest.raises(fuseline.FuselineError, match="changes its statistics"):
        fuseline.compile(model, (torch.randn(4, 3),), device="cpu")
    assert not model.mean.any()


def test_a_write_in_a_branch_is_refused_with_the_way_out():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda y: m.total.add_(y) + 1, lambda y: y - 1, (x,))

    with pytest.raises(fuseline.FuselineError, match="Return the new value"):
        fuseline.compile(net(forward, total=torch.zeros(4)), (torch.ones(4),), device="cpu")


def test_instance_norm_updates_its_arguments():
    def forward(x, mean, variance):
        return F.instance_norm(x, mean, variance), mean + variance

    args = torch.randn(2, 3, 4, 5) + 1, torch.randn(3), torch.rand(3)
    _, check = compiled(forward, args, "cpu", fallback="error")
    check(*args)
