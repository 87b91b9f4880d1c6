"""`torch.compile(model, backend="fuseline")`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fuseline import FuselineWarning, api
from tests.cases.case import net, trained

ERROR, FREEZE = {"fallback": "error"}, {"freeze": True}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """Those that the backend has compiled."""
    made, plain = [], api.compile
    monkeypatch.setattr(api, "compile", lambda *a, **k: made.append(plain(*a, **k)) or made[-1])
    torch.compiler.reset()
    with torch.no_grad():
        yield made


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.hardware("torch.cuda")
def test_graph_breaks(device, programs):
    def forward(m, x, gain):
        y = m.norm(m.conv(x)).relu().flatten(2)
        y = y * gain if y.sum() > 20 else y - 1
        return {"y": F.scaled_dot_product_attention(*[y[None]] * 3, is_causal=True), "none": None}

    model = trained(net(forward, conv=nn.Conv2d(3, 4, 3), norm=nn.BatchNorm2d(4))).to(device)
    fast = torch.compile(model, backend="fuseline", options=ERROR)
    for scale, gain in ((0.0, 0.5), (9.0, 0.5), (9.0, 0.25)):
        x = torch.randn(1, 3, 6, 6, device=device) * scale
        torch.testing.assert_close(fast(x, gain), model(x, gain))
    assert len(programs) >= 3


def test_growing_sizes_compile_a_few_times(programs):
    model = net(lambda m, x: m.fc(x).softmax(0) * x.shape[0], fc=nn.Linear(4, 4))
    fast = torch.compile(model, backend="fuseline", options=ERROR)
    for rows in (3, 5, 16, 17, 40, 64, 2):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(fast(x), model(x))
    assert len(programs) == 3  # for 3 rows, up to 16 and up to 64


@pytest.mark.parametrize("freeze", [False, True])
def test_weights_may_change(freeze, programs):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = torch.compile(model, backend="fuseline", options={"freeze": freeze})
    for _ in range(2):
        model.weight.mul_(2)
        torch.testing.assert_close([fast(x), fast(x)], [model(x)] * 2)
    assert [x.report.weight_bytes > 0 for x in programs] == ([True] * 2 if freeze else [False])


def test_frozen_weights_may_get_other_memory():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = torch.compile(model, backend="fuseline", options=FREEZE)
    for _ in range(3):
        torch.testing.assert_close(fast(x), model(x))
        model.weight.data = torch.empty(4, 4)  # which frees the old, for the next to take its place
        model.weight.data = torch.randn(4, 4)


def test_a_buffer_that_changes_is_not_frozen_for_long(programs):
    def forward(m, x):
        m.calls.add_(1)
        torch._dynamo.graph_break()
        return x * m.calls

    fast = torch.compile(net(forward, calls=torch.zeros(1)), backend="fuseline", options=FREEZE)
    assert [fast(torch.ones(1)).item() for _ in range(5)] == [1, 2, 3, 4, 5]
    assert len(programs) <= 3


def test_weights_whose_changes_are_untracked_are_not_frozen():
    with torch.inference_mode():
        model, x = nn.Linear(4, 4), torch.randn(2, 4)
        fast = torch.compile(model, backend="fuseline", options=FREEZE)
        with pytest.warns(FuselineWarning, match="inference_mode"):
            fast(x)
        model.weight.mul_(2)
        torch.testing.assert_close(fast(x), model(x))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_graph_that_is_refused_runs_in_pytorch():
    x = torch.randn(3, dtype=torch.complex64).chalf()
    with pytest.warns(FuselineWarning, match="whole graph.*complex"):
        y = torch.compile(lambda x: x * 2, backend="fuseline")(x)
    assert torch.equal(y.cfloat(), x.cfloat() * 2)


def test_aliases_mutations_and_strides_are_eagers():
    def forward(x, total):
        total += x.sum()
        y = x.t() * 2
        return x[0], y, y[1]

    x, total = torch.ones(3, 4), torch.zeros(())
    row, y, part = torch.compile(forward, backend="fuseline")(x, total)
    row.zero_()
    part.zero_()
    assert (total, x.sum(), y.sum(), y.stride()) == (12, 8, 18, (1, 4))


def test_gradients_are_not_computed():
    fast = torch.compile(nn.Linear(4, 4), backend="fuseline")
    with torch.enable_grad(), pytest.warns(FuselineWarning, match="no gradients"):
        assert not fast(torch.randn(2, 4)).requires_grad


def test_an_unknown_option():
    with pytest.raises(Exception, match="no option 'freezing'"):
        torch.compile(torch.sin, backend="fuseline", options={"freezing": True})(torch.ones(2))
