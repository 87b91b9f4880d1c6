"""What a graph takes for granted is checked, so that it is refused and never answered wrongly."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fuseline
from fuseline import FuselineError
from tests.cases.case import net, randn
from tests.harness import built_variant, compiled, home


@pytest.mark.parametrize(
    ("function", "dim", "right", "wrong", "message"),
    [
        (lambda x: x + 1 if x.shape[0] % 2 else x - 1, Dim.AUTO(max=16), 6, 5, "exported"),
        (lambda x: x.squeeze(0) + 1, Dim("n", max=9), 6, 1, "squeeze"),
        (lambda x: x[1] + 1, Dim("n", min=2, max=9), 2, 1, "2"),
        (lambda x: x[-2] + 1, Dim("n", max=9), 2, 1, "out of bounds"),
    ],
    ids=["branch", "squeeze", "least size", "position"],
)
def test_sizes_that_the_graph_does_not_hold_for(function, dim, right, wrong, message):
    program, check = compiled(function, randn((4, 3)), "cpu", dynamic_shapes=({0: dim},))
    with pytest.raises(FuselineError, match=message):
        program(torch.ones(wrong, 3))
    check(torch.randn(right, 3))


def test_integer_division_by_zero(device):
    args = torch.tensor([7], device=home(device)), torch.tensor([2], device=home(device))
    program, check = compiled(lambda a, b: a // b, args, device)
    with pytest.raises(FuselineError, match="divided by zero"):
        program(args[0].cpu(), torch.tensor([0]))
    check(*args)


def test_strides_of_a_view():
    x = torch.randn(5, 3)
    compiled(lambda x: x.t().as_strided((2, 2), (1, 2)), (x,), "cpu")[1](x)
    with pytest.raises(FuselineError, match="strides"):
        fuseline.compile(lambda x: x[:, 1:].as_strided((2, 2), (1, 2)), (x,), device="cpu")


def test_a_branch_for_size_one_that_returns_something_else():
    shapes = ({0: Dim("n", max=9)},)
    program, check = compiled(
        lambda x: x + 1 if len(x.shape) * x.shape[0] > 2 else x[0],
        randn((4, 3)),
        "cpu",
        dynamic_shapes=shapes,
    )
    with pytest.raises(FuselineError, match="returns or changes other things"):
        program(torch.ones(1, 3))
    check(torch.randn(2, 3))


def test_a_branch_that_changes_nothing_costs_no_steps():
    shapes = ({0: Dim("n", max=9)},)
    variant = built_variant(
        "cpu",
        lambda x: x + 1 if x.shape[0] > 1 else x[:1] + 1,
        randn((4, 3)),
        dynamic_shapes=shapes,
    )
    assert len(variant["methods"][0]["steps"]) == 1


def test_an_exported_program_that_does_not_hold_for_one():
    shapes = ({0: Dim("n", max=9)},)
    exported = torch.export.export(net(lambda m, x: x[:2] * 2), randn((4,)), dynamic_shapes=shapes)
    with pytest.raises(FuselineError, match="compile the module itself"):
        fuseline.compile(exported, device="cpu")(torch.ones(1))


def test_assertions_are_kept(device):
    def forward(x):
        torch._assert_async((x > 0).all(), "x must be positive")
        return x.log()

    program, check = compiled(forward, (torch.ones(3),), device, fallback="error")
    with pytest.raises(FuselineError, match="assertion"):
        program(torch.tensor([1.0, -1.0, 1.0]))
    check(torch.rand(3) + 1)


def test_constant_index_out_of_range():
    with pytest.raises(FuselineError, match="constants"):
        fuseline.compile(lambda x: x + torch.ones(3)[torch.tensor([5])], randn((3,)), device="cpu")


def test_integer_bias_is_not_folded_through_a_float():
    model = net(
        lambda m, x: x @ m.w.T + m.b, w=torch.arange(32).view(8, 4), b=torch.arange(8) + 2**55
    )
    x = torch.randint(-5, 5, (3, 4))
    compiled(model, (x,), "cpu")[1](x)


def test_narrowed_constants_stay_finite():
    def forward(m, x, keep):
        return x * m.gain, (1 - keep) * torch.finfo(torch.float32).min

    model, args = net(forward, gain=nn.Parameter(torch.full((4,), -1e9))), (torch.zeros(4),) * 2
    product, mask = fuseline.compile(model, args, device="cpu", dtype=torch.float16)(*args)
    assert (product.tolist(), mask.tolist()) == ([0.0] * 4, [torch.finfo().min] * 4)


def test_a_large_factor_is_not_clipped():
    x = torch.tensor([1 / 1024, -1, 8])
    program = fuseline.compile(lambda x: x * 1e6 - 1e5, (x,), device="cpu", dtype=torch.float16)
    torch.testing.assert_close(program(x), x * 1e6 - 1e5)


def test_keep_float32_names_a_module_of_an_exported_program():
    exported = torch.export.export(nn.Linear(4, 4), randn((2, 4)))
    with pytest.raises(FuselineError, match="nowhere"):
        fuseline.compile(exported, device="cpu", dtype=torch.float16, keep_float32=["nowhere"])


def test_numpy_examples():
    x = np.arange(3, dtype=np.float32)
    assert fuseline.compile(lambda y: y + 1, (x,), device="cpu")(x).tolist() == [1, 2, 3]


def test_a_norm_before_a_product_of_one_row_is_still_one_dispatch():
    """The product reads each element many times, which must not spread to the norm's parts."""
    model = net(lambda m, x: m.head(F.layer_norm(x, [64])[:1]), head=nn.Linear(64, 32))
    x = torch.randn(8, 64, dtype=torch.float64)  # which has no template, so the product is a loop
    assert fuseline.compile(model.double(), (x,), device="cpu").report.dispatches == 2


def test_cuda_kernels_never_promise_that_pointers_are_apart():
    """With such a promise the compiler loads activations before the kernel has waited for them."""
    built = fuseline.build(
        lambda x: F.rms_norm(x, [64]) + x, randn((4, 64)), targets=["cuda:sm_90"]
    )
    (module,) = built._flat.header["variants"][0]["modules"]
    source = bytes(built._flat.blobs[module["source"]]).decode()
    assert "wait_for_producer();" in source
    assert "__restrict" not in source
