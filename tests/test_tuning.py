"""`tune=True`. Times are made up here, so that the tests say who wins."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fuseline
from fuseline.compiler.backends.cpu import templates, tiling
from fuseline.compiler.backends.cuda.products import Products
from fuseline.compiler.backends.cuda.tiling import Problem
from fuseline.compiler.backends.cuda.warpgroup_tiling import warpgroup_candidates
from fuseline.compiler.tuning.autotuner import Autotuner
from fuseline.errors import FuselineWarning
from fuseline.native.device import resolve_device
from tests.cases.case import net, randn, trained
from tests.harness import assert_same_bits, built_variant, compiled, convert

pytestmark = pytest.mark.filterwarnings("error::fuseline.errors.FuselineWarning")


@pytest.fixture(autouse=True)
def races(monkeypatch):
    """The later a candidate comes, the faster it is. Gives the candidates of each contest."""
    held = []

    def seconds(tuner, entered):
        held.append([x.name for x in entered])
        return {x: 1 / (n + 1) ** 2 for n, x in enumerate(entered)}

    monkeypatch.setattr(Autotuner, "seconds", seconds)
    stored = {}
    monkeypatch.setattr("fuseline._native.find_in_cache", stored.get)
    monkeypatch.setattr("fuseline._native.store_in_cache", stored.__setitem__)
    monkeypatch.setattr("fuseline.compiler.tuning.benchmark._MOST", 2)
    return held


@pytest.fixture
def checking_all(monkeypatch):
    winner = Autotuner.winner

    def checked(tuner):
        for candidate in tuner.candidates:
            tuner.check(candidate)
        return winner(tuner)

    monkeypatch.setattr(Autotuner, "winner", checked)


def projection():
    """Odd sizes, with an epilogue that no library has."""
    model = net(lambda m, x, y: F.gelu(m.linear(x)) + y, linear=nn.Linear(379, 74))
    return model, randn((197, 379), (197, 74))


def stem():
    return nn.Conv2d(3, 20, 7, stride=2, padding=3), randn((1, 3, 31, 29))


def residual_convolution():
    model = net(lambda m, x: (m.conv(y := -x) + y).relu(), conv=nn.Conv2d(64, 64, 3, padding=1))
    return model, (torch.randn(2, 64, 9, 7).contiguous(memory_format=torch.channels_last),)


def depthwise():
    """The first has its padding apart, and on one side, as TensorFlow's models do."""
    first, second = nn.Conv2d(24, 24, 3, 2, groups=24), nn.Conv2d(24, 24, (5, 3), 1, 2, 2, 24)
    model = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), first, nn.ReLU6(), second)
    return model, (torch.randn(2, 24, 18, 21).contiguous(memory_format=torch.channels_last),)


def masked_attention():
    def forward(qkv, mask):
        return F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), mask)

    return forward, randn((1, 37, 3, 2, 24), (37, 37))


PROBLEMS = [projection, stem, residual_convolution, depthwise, masked_attention]


@pytest.mark.parametrize("problem", PROBLEMS)
def test_every_candidate_is_right(problem, device, checking_all, races):
    model, args = problem()
    _, check = compiled(model, args, device, dtype=torch.float16, tune=True)
    check(*args)
    assert bool(races) == (device == "cuda" or problem not in (depthwise, masked_attention))


@pytest.mark.parametrize(
    ("problem", "headers"), [(projection, ["warpgroup_gemm"]), (depthwise, ["depthwise"])]
)
def test_candidates_for_a_gpu_build_without_one(problem, headers, monkeypatch):
    def last_of_ours(tuner):
        return tuner.candidates[-2]

    absent = SimpleNamespace(target="cuda", arch="sm_90", units=132)
    monkeypatch.setattr("fuseline.compiler.backends.targets.device_like", lambda _: absent)
    monkeypatch.setattr("fuseline.compiler.backends.cuda.products._TRIED", 2)
    monkeypatch.setattr(Autotuner, "winner", last_of_ours)
    model, args = problem()
    built = fuseline.build(model, args, targets=["cuda:sm_90"], dtype=torch.bfloat16, tune=True)
    sources = b"".join(built._flat.blobs)
    assert all(f"fl::{header}<".encode() in sources for header in headers)


def test_one_choice_serves_all_sizes(device):
    model, shapes = nn.Linear(72, 40), ({0: Dim("rows", max=150)},)
    _, check = compiled(
        model, randn((5, 72)), device, dtype=torch.bfloat16, dynamic_shapes=shapes, tune=True
    )
    for rows in (1, 2, 65, 150):
        check(torch.randn(rows, 72))


def test_a_bound_that_the_model_does_not_allow(races):
    model = net(lambda m, x: m.linear(x).view(-1, 3, 80), linear=nn.Linear(400, 80))
    shapes = ({0: Dim.DYNAMIC(max=100)},)
    compiled(model, randn((6, 400)), "cpu", dynamic_shapes=shapes, tune=True)[1](
        torch.randn(9, 400)
    )
    assert len(races) == 1


def test_a_word_is_no_switch():
    with pytest.raises(fuseline.FuselineError, match="tune must be True or False, not 'no'"):
        fuseline.compile(nn.ReLU(), randn((2,)), device="cpu", tune="no")


def layers():
    """The first three are alike."""
    parts = [x for _ in range(3) for x in (nn.Linear(400, 400), nn.ReLU())]
    return trained(nn.Sequential(*parts, nn.Linear(400, 100))), randn((60, 400))


def test_equal_kernels_race_once_and_only_once(races):
    plain = built_variant("cpu", *layers())
    tuned = built_variant("cpu", *layers(), tune=True)
    assert len(races) == 2
    assert tuned["kernels"] != plain["kernels"]
    assert built_variant("cpu", *layers(), tune=True)["kernels"] == tuned["kernels"]
    assert len(races) == 2


def test_a_saved_program_keeps_its_choices(tmp_path, races):
    model, args = layers()
    program = fuseline.compile(model, args, device="cpu", tune=True)
    program.save(tmp_path / "model.fuse")
    races.clear()
    assert_same_bits(fuseline.load(tmp_path / "model.fuse", "cpu")(*args), program(*args))
    assert not races


@pytest.mark.parametrize("text", [b"", b"\xff\xfe", b"a tiling that is no more"])
def test_a_damaged_choice_is_made_again(text, monkeypatch, races):
    first = built_variant("cpu", *projection(), tune=True)
    monkeypatch.setattr("fuseline._native.find_in_cache", lambda _: text)
    assert built_variant("cpu", *projection(), tune=True)["kernels"] == first["kernels"]
    assert len(races) == 2


def test_the_default_stays_unless_it_is_clearly_beaten(monkeypatch):
    def seconds(_, entered):
        return {x: 1 if x is entered[0] else 0.99 for x in entered}

    monkeypatch.setattr(Autotuner, "seconds", seconds)
    tuned = built_variant("cpu", *projection(), tune=True)
    assert tuned["kernels"] == built_variant("cpu", *projection())["kernels"]


def test_a_wrong_candidate_cannot_win(monkeypatch):
    place = templates.select_matmul

    def without_bias(value, arch, layouts, config):
        if config == tiling.TASKS[-1]:
            value.inputs = value.inputs[:2]
        return place(value, arch, layouts, config)

    monkeypatch.setattr(templates, "select_matmul", without_bias)
    model, args = projection()
    with pytest.warns(FuselineWarning, match=r"'Task\(rows=256.*cannot win for .*linear"):
        _, check = compiled(model, args, "cpu", tune=True)
    check(*args)


def test_each_candidate_gets_a_time(device, monkeypatch, capsys):
    monkeypatch.undo()
    monkeypatch.setattr("fuseline.compiler.tuning.cache.recall", lambda *_: None)
    monkeypatch.setattr("fuseline.compiler.tuning.cache.remember", lambda *_: None)
    monkeypatch.setattr("fuseline.compiler.tuning.benchmark._MOST", 2)
    monkeypatch.setenv("FUSELINE_DEBUG", "1")
    model, args = nn.Linear(16, 80), randn((50, 16))
    compiled(model, args, device, dtype=torch.float16, tune=True)[1](*convert(args))
    table = capsys.readouterr().err.partition("== tuning aten.linear")[2].partition("==")[0]
    rows = [line.split(maxsplit=2) for line in table.splitlines()[1:]]
    assert len(rows) > 1
    assert "built-in" in (name for *_, name in rows)
    assert all(0 < float(time) < float("inf") for time, *_ in rows)


def warpgroup_tilings(units, problem):
    """One for each width of the instruction, each division of the work, and each kind of ring."""
    found = {}
    for x in warpgroup_candidates(units, problem):
        wraps = x.stages * 64 * x.split < problem.depth
        found[x.columns] = found[x.stack, x.groups, x.teams] = x
        found["ring", wraps, x.loaders, x.rows % 64 > 0] = x
        found["split", x.split] = found["sends", x.split > 1, x.lanes(problem.columns)] = x
    return list(dict.fromkeys(found.values()))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dtype", "units", "rows", "columns", "depth"),
    [
        (torch.float16, 132, 135, 136, 760),
        (torch.bfloat16, 132, 40, 138, 520),
        (torch.float16, 3, 600, 264, 136),  # so that a block has several tiles
    ],
)
def test_each_kind_of_warpgroup_tiling_is_right(
    dtype, units, rows, columns, depth, checking_all, races, monkeypatch
):
    if resolve_device("cuda").arch != "sm_90":
        pytest.skip("warpgroups need sm_90")
    tilings = warpgroup_tilings(units, Problem(1, rows, columns, depth))
    monkeypatch.setattr(
        "fuseline.compiler.backends.cuda.selectors.CudaMatmul.configs",
        lambda *_: tilings,
    )
    model = net(lambda m, x, y: m.linear(x) * y, linear=nn.Linear(depth, columns))
    args = randn((rows, depth), (rows, columns))
    compiled(model, args, "cuda", dtype=dtype, tune=True)[1](*args)
    assert len(races[0]) >= len(tilings) > 10


def test_the_assembler_takes_the_widest_tiles_for_each_size_of_block(monkeypatch):
    problem, widest = Problem(1, 40_000, 256, 256), {}
    for x in sorted(warpgroup_candidates(132, problem), key=lambda x: (x.columns, x.stack)):
        widest[x.threads] = x
    model, args = nn.Linear(256, 256).half(), (torch.empty(40_000, 256).half(),)
    for threads, tiles in widest.items():
        monkeypatch.setattr(Products, "config", lambda *_, config=tiles: config)
        (step,) = built_variant("cuda:sm_90", model, args)["methods"][0]["steps"]
        assert step["block"][0] == threads


def test_a_tied_weight_has_no_packed_candidates(monkeypatch):
    entered = []

    def default(tuner):
        entered.extend(x.name for x in tuner.candidates)
        return tuner.candidates[0]

    absent = SimpleNamespace(target="cuda", arch="sm_90", units=132)
    monkeypatch.setattr("fuseline.compiler.backends.targets.device_like", lambda _: absent)
    monkeypatch.setattr("fuseline.compiler.backends.cuda.products._TRIED", 2)
    monkeypatch.setattr(Autotuner, "winner", default)
    model = net(lambda m, x: (m.linear(x), m.linear(x[:1])), linear=nn.Linear(256, 256))
    built_variant("cuda:sm_90", model, randn((128, 256)), dtype=torch.float16, tune=True)
    assert entered
    assert not [name for name in entered if name.startswith("Warpgroup")]
