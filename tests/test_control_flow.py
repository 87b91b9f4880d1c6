"""Loops as a user meets them. tests/cases/control_flow.py has their arithmetic."""

import pytest
import torch
from torch import nn

import fuseline
from tests.cases.case import net
from tests.harness import built_variant, home
from tests.runtime.test_state import signals


def count_up(limit):
    """It never ends for a negative limit."""
    return torch.while_loop(lambda n: n != limit, lambda n: (n + 1,), (torch.zeros_like(limit),))[0]


def test_a_recurrent_layer_is_as_long_for_500_steps_as_for_50():
    short, long = (
        built_variant("cpu", nn.LSTM(8, 16), (torch.randn(steps, 1, 8),)) for steps in (50, 500)
    )
    assert len(long["kernels"]) == len(short["kernels"]) < 12
    (loop,) = (x for x in long["methods"][0]["steps"] if x["kind"] == "repeat")
    assert loop["count"] == 500


def test_ctrl_c_stops_a_loop_that_never_ends(device):
    program, signalled = fuseline.compile(count_up, (torch.tensor(3),), device=device), []
    assert program(torch.tensor(4)) == 4

    def handler(*_):
        signalled.append(True)
        if len(signalled) == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), signals(handler):
        program(torch.tensor(-1, device=home(device)))
    assert program(torch.tensor(7)) == 7


def test_a_profile_and_a_page_show_a_loop(tmp_path):
    x = torch.randn(30, 1, 8)
    program = fuseline.compile(nn.Sequential(nn.GRU(8, 16)), (x,), device="cpu")
    assert program.report.dispatches > 30
    profile = program.profile(x)
    assert profile.modules[""] == pytest.approx(profile.seconds)
    assert sum(x.flops for x in profile.dispatches) > 30 * 2 * 48 * 16
    program.explain(tmp_path / "page.html")
    assert 'class="repeat"' in (tmp_path / "page.html").read_text()


def test_verify_and_check_follow_loops():
    def forward(x, n):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return y * count_up(n)

    assert fuseline.verify(forward, (torch.randn(40), torch.tensor(3)), device="cpu").ok
    assert fuseline.verify(nn.LSTM(8, 16), (torch.randn(20, 2, 8),), device="cpu").ok
    assert fuseline.check(forward, (torch.randn(40), torch.tensor(3)), target="cuda").ok


def test_dtype_narrows_the_products_in_a_body():
    def forward(m, x):
        y = torch.cond(x.sum() > 0, m.fc, lambda x: x * m.scale, (x,))
        return torch.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, m.fc(y) + i // 2), (0, y))[
            1
        ]

    model, x = net(forward, fc=nn.Linear(64, 64), scale=torch.randn(64)), torch.randn(2, 64)
    program = fuseline.compile(model, (x,), device="cpu", dtype=torch.float16, fallback="error")
    assert program.report.weight_bytes < 64 * 64 * 3
    with torch.no_grad():
        for given in (x, -x):
            torch.testing.assert_close(program(given), model(given), atol=0.01, rtol=0.01)


def test_keep_float32_reaches_into_a_branch():
    model = net(lambda m, x: torch.cond(x.sum() > 0, m.fc, lambda x: -x, (x,)), fc=nn.Linear(8, 8))
    model.fc.weight.data *= 1e7
    x, options = torch.rand(2, 8), {"dtype": torch.float16, "keep_float32": ["fc"]}
    with torch.no_grad():
        torch.testing.assert_close(
            fuseline.compile(model, (x,), device="cpu", **options)(x), model(x)
        )
