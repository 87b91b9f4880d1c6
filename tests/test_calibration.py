"""int4 codes that are fitted to the activations, in `fuseline.compile`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuseline
from fuseline.compiler.calibration import feedback
from fuseline.compiler.ops.quantizer import Quantizer, round_trip
from fuseline.compiler.ops.weight_formats import FORMATS
from tests.harness import assert_same_bits
from tests.test_experts import mixture

INT4 = FORMATS["int4"]
WIDTH = 96


def related(rows, seed=0, width=WIDTH):
    """Rows that lie near a subspace, as real activations do."""
    basis = torch.randn(12, width, generator=torch.Generator().manual_seed(100))
    draw = {"generator": torch.Generator().manual_seed(seed)}
    return torch.randn(rows, 12, **draw) @ basis / 4 + 0.05 * torch.randn(rows, width, **draw)


def error(actual, expected):
    actual, expected = (torch.as_tensor(x).detach().cpu().float() for x in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def int4(model, x, device="cpu", **options):
    return fuseline.compile(model, (x,), device=device, quantize="int4", **options)


class Block(nn.Module):
    """Siblings that merge, a matrix that is used twice, and one that is stored as [K, N]."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.twice = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.last = nn.Parameter(torch.randn(WIDTH, 40))

    def forward(self, x):
        return self.twice(self.twice(self.gate(x) + 2 * self.up(x).tanh())) @ self.last


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_calibration_is_the_default_and_does_not_flatter_itself(device, dtype):
    model, x, fresh = Block().eval(), related(256), related(256, seed=1)
    before = copy.deepcopy(model.state_dict())
    own, plain = (int4(model, x, device, dtype=dtype, **y) for y in ({}, {"calibrate": False}))
    assert error(own(fresh), model(fresh)) < 0.6 * error(plain(fresh), model(fresh))
    for program, count in ((own, 4), (plain, 0)):
        assert program.report.calibrated == count
        assert program.report.relative_error == pytest.approx(error(plain(x), model(x)), rel=0.1)
    assert own.report.weight_bytes == plain.report.weight_bytes
    assert "4 matrices calibrated" in str(own.report)
    assert all(before[name].equal(y) for name, y in model.state_dict().items())


def test_a_file_keeps_the_codes_and_the_findings(tmp_path):
    model, x = nn.Linear(WIDTH, 40).eval(), related(256)
    fuseline.build(model, (x,), targets=["cpu"], quantize="int4").save(tmp_path / "a.fuse")
    loaded, direct = fuseline.load(tmp_path / "a.fuse", "cpu"), int4(model, x)
    assert_same_bits(torch.as_tensor(loaded(x)), direct(x))
    assert loaded.report == direct.report and loaded.report.calibrated == 1


def test_the_users_calls_take_the_place_of_the_example():
    model, fresh = nn.Linear(WIDTH, 40).eval(), related(8, seed=99)
    calls = [related(8, seed) for seed in range(40)]
    own, blind = (int4(model, torch.zeros(8, WIDTH), calibrate=x) for x in (calls, True))
    assert error(own(fresh), model(fresh)) < 0.6 * error(blind(fresh), model(fresh))
    last = torch.cat(calls[-4:])
    held_out = error(torch.cat([own(x) for x in calls[-4:]]), model(last))
    assert held_out * 0.99 <= own.report.relative_error < 1.3 * held_out


def test_fp8_is_calibrated_too():
    model, x, fresh = Block().eval(), related(256), related(256, seed=1)
    own, plain = (
        fuseline.compile(model, (x,), device="cpu", quantize="fp8", calibrate=y)
        for y in (True, False)
    )
    assert error(own(fresh), model(fresh)) < 0.6 * error(plain(fresh), model(fresh))


@pytest.mark.parametrize(
    "rows",
    [
        related(0),
        related(1),
        related(3),
        related(20),
        torch.zeros(50, WIDTH),
        torch.full((50, WIDTH), torch.nan),
        related(50) * 1e30,
    ],
)
def test_too_little_is_no_worse_than_none(rows):
    weight, fresh = torch.randn(1, 512, WIDTH), related(1000, seed=1)
    codes = feedback.fit(weight, feedback.Activations.of([rows]), INT4)
    own, plain = feedback.dequantised(codes, INT4, weight)[0], round_trip(weight[0], INT4)
    exact = fresh @ weight[0].T
    assert error(fresh @ own.T, exact) <= error(fresh @ plain.T, exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_compiler_finds_the_codes_again(dtype):
    weight = torch.randn(1, 64, 128).to(dtype)
    codes = feedback.fit(weight, feedback.Activations.of([related(400, 0, 128)]), INT4)
    found = Quantizer(INT4).quantize(weight[0], feedback.dequantised(codes, INT4, weight)[0])
    for own, fitted, plain in zip(found, codes, Quantizer(INT4).quantize(weight[0]), strict=True):
        assert own.equal(fitted[0].flatten(1).to(own.dtype)) and not own.equal(plain)


@torch.no_grad()
def test_an_expert_that_no_token_reached_is_rounded_plainly():
    weight = torch.randn(2, 40, WIDTH)
    seen = feedback.Activations.of([related(300), related(0)])
    codes = feedback.fit(weight, seen, INT4)[0].flatten(2)
    reached, other = (
        x.equal(Quantizer(INT4).quantize(y)[0]) for x, y in zip(codes, weight, strict=True)
    )
    assert other and not reached


@torch.no_grad()
def test_experts(device):
    model = mixture(hidden_size=WIDTH, num_experts_per_tok=6)
    x, fresh = related(256)[None], related(256, seed=1)[None]
    own, plain = (int4(model, x, device, calibrate=y) for y in (True, False))
    assert error(own(fresh), model(fresh)) < 0.75 * error(plain(fresh), model(fresh))


def test_state_and_the_random_stream_are_left_alone():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x.mul_(2)), self.calls + 0

    model, x = Counting(WIDTH, 8).eval(), related(64)
    model.register_buffer("calls", torch.zeros(()))
    stream = torch.get_rng_state()
    program = int4(model, x)
    assert torch.get_rng_state().equal(stream) and x.equal(related(64)) and model.calls == 0
    assert program(x)[1] == 1


def test_it_is_cached_by_the_weights_and_the_inputs(monkeypatch, tmp_path):
    monkeypatch.delenv("FUSELINE_COMPILE_CACHE")
    monkeypatch.setenv("FUSELINE_CACHE_DIR", str(tmp_path))
    fits, fit = [], feedback.fit
    monkeypatch.setattr(feedback, "fit", lambda *x: fits.append(1) or fit(*x))
    model, x = nn.Linear(WIDTH, 40).eval(), related(256)
    first, again = int4(model, x), int4(model, x)
    assert len(fits) == 1 and again.report == first.report
    assert_same_bits(again(x), first(x))
    assert not int4(model, x, calibrate=False)(x).equal(first(x))
    int4(model, related(256, seed=1))
    model.weight.detach()[0, 0] += 1
    int4(model, x)
    assert len(fits) == 3


def test_codes_that_harm_the_whole_are_dropped(monkeypatch):
    fit = feedback.fit
    monkeypatch.setattr(feedback, "fit", lambda *x: (fit(*x)[0] ^ 1, fit(*x)[1]))
    model, x = nn.Linear(WIDTH, 40).eval(), related(256)
    own, plain = int4(model, x), int4(model, x, calibrate=False)
    assert own.report == plain.report
    assert_same_bits(own(x), plain(x))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b = (nn.Parameter(torch.randn(WIDTH, WIDTH) / 10) for _ in range(2))
        self.column = nn.Parameter(torch.randn(WIDTH, 1))

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    ("function", "is_measured"),
    [
        (lambda m, x: F.linear(x, m.a) + x @ m.a, True),
        (lambda m, x: x @ m.column.expand(WIDTH, WIDTH) + x @ m.a, True),
        (lambda m, x: x @ (m.a @ m.b), False),
        (lambda m, x: F.linear(x, m.a + m.b @ m.b), False),
        (lambda m, x: F.linear(x, m.a) + F.linear(x, m.b.triu()), False),
    ],
)
def test_matrices_that_are_shared_or_computed(function, is_measured):
    model, x = Function(function).eval(), related(256)
    own, plain = int4(model, x), int4(model, x, calibrate=False)
    found = error(plain(x), model(x))
    assert error(own(x), model(x)) <= found
    assert own.report.relative_error == (pytest.approx(found, rel=0.1) if is_measured else None)


def test_an_outer_product_is_exact():
    model = Function(lambda m, x: x[:, :1] @ m.column.T).eval()
    program = int4(model, related(256))
    assert not program.report.calibrated and not program.report.relative_error


def test_repeated_rows_are_no_further_evidence():
    from fuseline.compiler.calibration.feedback import Activations

    rows = related(16)
    once, often = (Activations.of([x]) for x in (rows, rows.repeat(8, 1)))
    assert often.rows.equal(once.rows) and often.held.equal(once.held)
    assert Activations.of([torch.eye(512)]).rows.item() == 512 - 64


def test_an_exported_program_brings_its_examples():
    exported = torch.export.export(nn.Linear(WIDTH, 40).eval(), (related(256),))
    assert fuseline.compile(exported, device="cpu", quantize="int4").report.calibrated == 1


def test_accelerate_takes_calls_as_the_module_does():
    model, x = nn.Linear(WIDTH, 40).eval(), related(256)
    own, plain = (
        fuseline.accelerate(model, max_batch=256, device="cpu", quantize="int4", calibrate=y)
        for y in ([x], False)
    )
    with torch.no_grad():
        assert error(own(torch.zeros_like(x)), model.bias.expand(256, -1)) < 1e-6
        assert error(own(x), model(x)) < 0.6 * error(plain(x), model(x))


def doubling(m, x):
    return torch.while_loop(lambda y: y.norm() < 10, lambda y: (y * 2,), (x @ m.a,))


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: Function(doubling), torch.zeros(2, WIDTH)),
        (lambda: nn.Sequential(nn.Embedding(4, 64), nn.Linear(64, 8)), torch.tensor([9, 9])),
    ],
)
def test_a_placeholder_that_cannot_be_run(device, make, x):
    model, x = (y.to("cuda" if device == "cuda" else "cpu") for y in (make().eval(), x))
    with pytest.warns(fuseline.FuselineWarning, match="rounded plainly"):
        assert "not measured" in str(int4(model, x, device).report)


def test_other_devices_keep_their_seeds(monkeypatch):
    monkeypatch.setattr(torch.cuda, "manual_seed_all", pytest.fail)
    assert int4(nn.Linear(WIDTH, 40).eval(), related(256)).report.calibrated


def test_new_weights_are_refused():
    model, x = nn.Linear(WIDTH, 40).eval(), related(64)
    with pytest.raises(fuseline.FuselineError, match="calibrate=False"):
        int4(model, x).load_state_dict(model.state_dict())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"calibrate": []}, "at least one"),
        ({"calibrate": "text"}, "True, False, or a list"),
        ({"calibrate": [torch.ones(4, 5)]}, "like an example"),
        ({"calibrate": [(related(4), related(4))]}, "takes 1 values"),
        ({"calibrate": {"other": [related(4)]}}, "names 'other'"),
        ({"calibrate": [related(4)], "quantize": None}, "give quantize"),
    ],
)
def test_refusals(options, cause):
    model, options = nn.Linear(WIDTH, 8).eval(), {"quantize": "int4"} | options
    with pytest.raises(fuseline.FuselineError, match=cause):
        fuseline.compile(model, (related(4),), device="cpu", **options)
