"""Operators that PyTorch runs, between native segments."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.special import bessel_j0

import fuseline
from fuseline import FuselineError, FuselineWarning
from tests.cases.case import net, randn
from tests.harness import built_variant, compiled, convert, home

pytestmark = pytest.mark.filterwarnings("ignore:PyTorch will run")


@torch.library.custom_op("tests::on_the_cpu", mutates_args=(), device_types="cpu")
def on_the_cpu(x: torch.Tensor, gain: float) -> torch.Tensor:
    return torch.from_numpy(np.cbrt(x.numpy()) * gain).to(x.dtype)


on_the_cpu.register_fake(lambda x, gain: torch.empty_like(x))


@torch.library.custom_op("tests::double_in_place", mutates_args=["x"])
def double_in_place(x: torch.Tensor) -> None:
    x.mul_(2)


def test_one_warning_and_the_report_name_them(device):
    def forward(x):
        return torch.linalg.svdvals(x * 2).sqrt(), torch.fft.rfft(x).sqrt().abs() + 1

    with pytest.warns(FuselineWarning, match="svdvals.*sqrt") as warned:
        program, check = compiled(forward, randn((5, 4)), device)
    assert len(warned) == 1
    assert set(program.report.fallback_ops) == {
        "aten.linalg_svdvals.default",
        "aten.sqrt.default",
        "aten.abs.default",
    }
    check(torch.randn(5, 4))


def test_refusal_lists_each_with_its_module_and_line():
    inner = net(lambda m, x: torch.linalg.inv(x))
    model = net(lambda m, x: bessel_j0(m.inner(x)), inner=inner)
    listed = r"linalg_inv.* in inner at test_fallback.py:\d+\n.*j0.* at test_fallback.py:\d+"
    with pytest.raises(FuselineError, match=listed):
        fuseline.compile(model, randn((3, 3)), device="cpu", fallback="error")


def test_independent_operators_share_a_turn():
    def forward(x):
        return sum(torch.linalg.inv(torch.linalg.inv(x * n + 1).exp()).sin() for n in (2, 3, 4))

    steps = built_variant("cpu", forward, randn((3, 3)))["methods"][0]["steps"]
    turns = [kind for kind, _ in itertools.groupby(step["kind"] for step in steps)]
    assert turns == ["kernel", "host", "kernel", "host", "kernel"]


def test_sizes_that_depend_on_the_data(device, tmp_path):
    def forward(m, x):
        chosen = x[x[:, 0] > 0]
        return (
            chosen * 2,
            m.fc(chosen.sum(0)).relu(),
            x.round().unique_consecutive(return_inverse=True, dim=0),
            chosen.shape[0] * x,
        )

    shapes = ({0: Dim("rows", max=20)},)
    model = net(forward, fc=nn.Linear(4, 3))
    program, check = compiled(model, randn((6, 4)), device, dynamic_shapes=shapes)
    assert "aten.linear.default" not in program.report.fallback_ops
    for x in (torch.randn(20, 4), -torch.ones(3, 4), torch.ones(1, 4)):
        check(x)
    program.save(tmp_path / "model.fuse")
    chosen = fuseline.load(tmp_path / "model.fuse", device)(x.numpy())[0]
    assert isinstance(chosen, np.ndarray) and chosen.tolist() == [[2, 2, 2, 2]]


def test_a_held_result_is_not_a_view_of_the_arena(device):
    x = torch.randn(3, 2, device=home(device))
    program, _ = compiled(lambda x: (x + 1).view(torch.complex64), (x,), device)
    first = program(x)
    program(x + 5)
    assert torch.equal(first, (x + 1).view(torch.complex64))


def test_numbers_are_returned_as_numbers(device):
    x = torch.tensor([1.5, 2.0], device=home(device))
    program, _ = compiled(lambda x: (x.sum().item() * 2, x.argmax().item()), (x,), device)
    assert program(x + 1) == (11.0, 1)


def test_a_branch_or_a_loop_with_no_kernel_inside_falls_back_whole(device):
    def forward(m, x, n):
        y = torch.cond(x.sum() > 0, lambda x: bessel_j0(m.fc(x)), lambda x: x * 3, (x + 1,))
        more, step = lambda i, _: i < n, lambda i, z: (i + 1, bessel_j0(z.tanh()))
        return torch.while_loop(more, step, (torch.zeros_like(n), y))[1].relu()

    x = torch.rand(2, 4)
    program, check = compiled(net(forward, fc=nn.Linear(4, 4)), (x, torch.tensor(2)), device)
    assert program.report.fallback_ops == ["higher_order.cond", "higher_order.while_loop"]
    check(x, torch.tensor(3))
    check(-x, torch.tensor(0))


def test_an_operator_of_the_users_that_mutates(device):
    def forward(x):
        y = x + 1
        double_in_place(y[1:])
        return y * x

    program, check = compiled(forward, randn((4,)), device)
    assert program.report.fallback_ops == ["tests.double_in_place.default"]
    check(torch.randn(4))


def test_complex_numbers_stay_wide_under_dtype():
    model, x = net(lambda m, x: m.fc(torch.fft.rfft(x).abs()), fc=nn.Linear(5, 3)), torch.randn(8)
    program = fuseline.compile(model, (x,), device="cpu", dtype=torch.bfloat16)
    torch.testing.assert_close(program(x), model(x), rtol=0, atol=2**-4)


@pytest.mark.cuda
@pytest.mark.hardware("torch.cuda")
def test_an_operator_for_the_cpu_alone_runs_there():
    x = torch.randn(8)
    program = fuseline.compile(lambda x: on_the_cpu(x + 1, 2.0) * x, (x,), device="cuda")
    with pytest.warns(FuselineWarning, match="on_the_cpu.* on cpu"):
        result = program(x.cuda())
    torch.testing.assert_close(result, (on_the_cpu(x + 1, 2.0) * x).cuda())


def test_an_operator_without_16_bit_floats_runs_in_float32(device):
    def forward(x):
        return torch.special.bessel_j0(x * 2) + 1

    x = torch.randn(8).half()
    program, _ = compiled(forward, (x,), device)
    with pytest.warns(FuselineWarning, match="bessel_j0.*float32"):
        result = program(convert(x, device))
    torch.testing.assert_close(result.cpu(), forward(x.float()).half())


def test_random_numbers_are_fresh_at_each_call(device):
    x = torch.zeros(64, device=home(device))
    program, _ = compiled(lambda x: (torch.poisson(x + 9), torch.poisson(x + 9)), (x,), device)
    assert len({tuple(y.tolist()) for _ in range(2) for y in program(x)}) == 4
