"""What `compile` accepts, and what it promises about the model and its options."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuseline
from tests.cases import attention
from tests.cases.case import net, randn, trained
from tests.cases.models import small_qwen2, tokens
from tests.harness import Oracle, assert_same_bits, compiled, convert, home, run_python


def test_import_loads_neither_torch_nor_a_gpu_library():
    script = """
import pathlib, sys, fuseline
maps = pathlib.Path("/proc/self/maps")
print("torch" in sys.modules, maps.exists() and "libcu" in maps.read_text())
"""
    assert run_python("-c", script).split() == ["False", "False"]


def test_the_cpu_is_the_last_device():
    assert fuseline.devices()[-1] == "cpu"


def test_exported_program_with_grad_mode_switches(device, tmp_path):
    example = attention.rope()
    exported = torch.export.export(example.model, example.args)
    assert "wrap_with_set_grad_enabled" in str(exported.graph)
    torch.export.save(exported, tmp_path / "rope.pt2")
    for model in (exported, tmp_path / "rope.pt2"):
        program = fuseline.compile(model, example.args, device=device, fallback="error")
        Oracle(example.model, device).check(program, *example.args)


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_model_is_neither_changed_nor_needed(device, dtype):
    def forward(m, x):
        m.calls.add_(1)
        return m.norm(m.conv(x)) * m.gain + m.calls

    parts = {"conv": nn.Conv2d(3, 8, 3), "norm": nn.BatchNorm2d(8), "calls": torch.zeros(())}
    model = trained(net(forward, gain=nn.Parameter(torch.randn(4)), **parts)).to(home(device))
    del parts
    x, before = torch.randn(1, 3, 6, 6, device=home(device)), convert(dict(model.state_dict()))
    oracle = Oracle(model, device, dtype)
    program = fuseline.compile(model, (x,), device=device, dtype=dtype)
    oracle.check(program, x)
    assert_same_bits(model.state_dict(), before)

    for tensor in model.state_dict().values():
        tensor.fill_(7)
    oracle.check(program, x)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    oracle.check(program, x)


def test_configuration_is_not_changed():
    model = small_qwen2()
    fuseline.compile(model, (tokens(1, 4),), device="cpu")
    assert model.config.use_cache


def test_tied_weights_are_stored_once(device):
    model = nn.Sequential(nn.Embedding(1024, 64), nn.Linear(64, 1024, bias=False))
    model[1].weight = model[0].weight
    ids = torch.randint(0, 1024, (2, 9))
    program, check = compiled(model, (ids,), device)
    check(ids)
    assert program.report.weight_bytes == model[0].weight.nbytes


def test_dtype_narrows_weights_but_not_inputs_or_outputs(device):
    model, args = nn.Linear(128, 128, bias=False), randn((5, 128))
    program, check = compiled(model, args, device, dtype=torch.bfloat16)
    assert check(*args)["returned"].dtype == torch.float32
    assert program.report.weight_bytes == 128 * 128 * 2


def test_dtype_leaves_buffers_precise(device):
    """With its frequencies in bfloat16, the angle would be radians off."""

    def forward(m, x, positions):
        return x * (positions[:, None] * m.frequencies).cos().to(x.dtype)

    model = net(forward, frequencies=torch.rand(32)).to(home(device))
    args = convert((torch.ones(64, 32), torch.arange(2000, 2064)), device)
    program = fuseline.compile(model, args, device=device, dtype=torch.bfloat16)
    torch.testing.assert_close(program(*args), model(*args), rtol=0, atol=2**-8)


def test_dtype_saturates_constants(device):
    """A mask that became -inf would turn these fully masked rows into NaN."""
    lowest = torch.finfo(torch.float32).min

    def forward(m, x, keep):
        return x.masked_fill(~keep, lowest).softmax(-1), (x * 0 + m.mask).to(x.dtype).softmax(-1)

    model = net(forward, mask=torch.full((8,), lowest)).to(home(device))
    args = convert((torch.randn(3, 8), torch.zeros(3, 8, dtype=torch.bool)), device)
    program = fuseline.compile(model, args, device=device, dtype=torch.float16)
    assert_same_bits(program(*args), model(*args))


def test_keep_float32(device):
    """The head's weights and results are beyond float16."""
    model = net(lambda m, x: m.head(m.body(x)), body=nn.Linear(64, 64), head=nn.Linear(64, 64))
    nn.init.normal_(model.head.weight, std=1e6)
    model, x = model.to(home(device)), torch.randn(5, 64, device=home(device))
    program = fuseline.compile(
        model, (x,), device=device, dtype=torch.float16, keep_float32=["head"]
    )
    expected = model(x)
    assert (program(x) - expected).norm() < expected.norm() * 2 * torch.finfo(torch.float16).eps
    assert program.report.weight_bytes < sum(p.nbytes for p in model.parameters())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_program_that_is_already_decomposed():
    def forward(m, x):
        y = m.norm(m.conv(x)).flatten(2)[None]
        return F.scaled_dot_product_attention(y, y, y), F.max_pool2d(x, 2).log_softmax(1)

    model, x = (
        trained(net(forward, conv=nn.Conv2d(3, 4, 3), norm=nn.BatchNorm2d(4))),
        torch.randn(2, 3, 6, 6),
    )
    exported = torch.export.export(model, (x,)).run_decompositions()
    Oracle(model, "cpu").check(fuseline.compile(exported, device="cpu", fallback="error"), x)


def test_autocast_within_the_model():
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = m.fc(x)
        return y, x @ x.T

    model, x = net(forward, fc=nn.Linear(8, 8)), torch.randn(4, 8)
    program = fuseline.compile(model, (x,), device="cpu", fallback="error")
    torch.testing.assert_close(program(x), model(x), rtol=2**-7, atol=1e-5)


def test_a_norm_whose_variance_overflows_gives_zeros():
    """As eager does on the CPU."""
    x = torch.randn(4, 100) * 1e30
    assert not fuseline.compile(torch.nn.LayerNorm(100), (x,), device="cpu")(x).any()


def test_nans_of_either_sign_sort_last(device):
    """As in eager on the CPU. On CUDA, it puts the negative ones first."""
    x = torch.randn(2, 90)
    x[0, 2], x[1, 5], x[1, 7] = -torch.nan, torch.nan, -torch.nan
    program = fuseline.compile(lambda x: x.argsort(stable=True), (x,), device=device)
    assert torch.equal(program(x), x.argsort(stable=True))
