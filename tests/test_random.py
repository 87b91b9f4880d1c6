"""Random numbers have eager's distributions, are fresh at each call, and follow a seed."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributions as D
from torch._higher_order_ops.scan import scan
from torch.export import Dim

import fuseline
from fuseline import FuselineError
from tests.cases.case import net
from tests.harness import home, run_python

COUNT = 20_000
WEIGHTS = torch.tensor([0.0, 1, 0, 2, 5, 0])

# Each takes ones.
SAMPLERS = {
    "rand": torch.rand_like,
    "randn": lambda x: torch.randn(x.shape, device=x.device),
    "randint": lambda x: torch.randint(-3, 4, x.shape, device=x.device),
    "randint_like": lambda x: torch.randint_like(x, 1000),
    "normal": lambda x: torch.normal(x * 2, 3.0),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "normal_": lambda x: x.clone().normal_(1, 0.5),
    "random_": lambda x: x.long().random_(9),
    "exponential_": lambda x: x.clone().exponential_(3),
    "log_normal_": lambda x: x.clone().log_normal_(),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "geometric_": lambda x: x.clone().geometric_(0.2),
    "bernoulli": lambda x: (x * 0.3).bernoulli(),
    "bernoulli_": lambda x: x.clone().bernoulli_(0.9),
    "one class": lambda x: (x[:, None] * WEIGHTS.to(x)).multinomial(1)[:, 0],
    "second class": lambda x: (x[:, None] * WEIGHTS.to(x)).multinomial(2)[:, 1],
    "with replacement": lambda x: (x[:6] * WEIGHTS.to(x)).multinomial(COUNT, True),
    "Normal": lambda x: D.Normal(x, x * 2).rsample(),
    "Categorical": lambda x: D.Categorical(logits=x[:6] * WEIGHTS.to(x) / 3).sample((COUNT,)),
    "Laplace": lambda x: D.Laplace(x, x).sample(),
    "Gamma": lambda x: D.Gamma(x * 2.5, x).sample(),
    "small Gamma": lambda x: D.Gamma(x * 0.2, x).sample(),
    "Beta": lambda x: D.Beta(x * 1.5, x).sample(),
    "StudentT": lambda x: D.StudentT(x * 3).sample(),
    "gumbel_softmax": lambda x: torch.nn.functional.gumbel_softmax(x.expand(2, -1), dim=0)[0],
}


def native(model, args, device, **options):
    return fuseline.compile(model, args, device=device, fallback="error", **options)


def ones(count, device, dtype=None):
    return torch.ones(count, device=home(device), dtype=dtype)


def distance(a, b):
    """Kolmogorov and Smirnov's. Two samples of COUNT pass 0.025 once in 100,000 times."""
    a, b = (x.double().cpu().sort().values for x in (a, b))
    below = (torch.searchsorted(x, torch.cat([a, b]), right=True) / len(x) for x in (a, b))
    return torch.sub(*below).abs().max()


def test_the_distributions_are_eagers(device):
    def forward(x):
        return {name: sample(x) for name, sample in SAMPLERS.items()}

    x = ones(COUNT, device)
    ours, eager = native(forward, (x,), device)(x), forward(x)
    assert [x.dtype for x in ours.values()] == [x.dtype for x in eager.values()]
    assert [name for name in SAMPLERS if not distance(ours[name], eager[name]) < 0.025] == []
    for name in ("one class", "second class", "with replacement"):
        assert ours[name].unique().tolist() == [1, 3, 4]


def test_every_draw_is_independent(device):
    def forward(x):
        return torch.stack([torch.randn_like(x), torch.randn_like(x), torch.rand_like(x)])

    x = ones(COUNT, device)
    program = native(forward, (x,), device)
    rows = torch.cat([program(x), program(x), program.session()(x)])
    rows = torch.cat([rows, rows.roll(1, 1)])
    assert (rows.corrcoef().cpu() - torch.eye(len(rows))).abs().max() < 0.04


def test_noise_fuses_and_is_the_same_for_all_its_readers(device):
    def forward(x):
        noise = torch.randn_like(x)
        return (x + noise).relu(), noise.T * 1, torch.randperm(50, device=x.device)

    x = ones((30, 20), device)
    shifted, noise, order = native(forward, (x,), device)(x)
    torch.testing.assert_close(shifted, (x + noise.T).relu())
    assert order.sort().values.tolist() == [*range(50)] != order.tolist()
    assert native(lambda x: (x + torch.randn_like(x)).relu(), (x,), device).report.dispatches == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_a_uniform_number_never_rounds_to_its_end(dtype):
    x = ones(COUNT, "cpu", dtype)
    unit, wide = native(lambda x: (torch.rand_like(x), x.clone().uniform_(2, 3)), (x,), "cpu")(x)
    assert 0 <= unit.min() < 0.01 and 0.99 < unit.max() < 1 and 2 <= wide.min() < wide.max() < 3


def test_seeds(device):
    x, shapes = ones(8, device), ({0: Dim("n", max=64)},)
    program = native(lambda x: torch.randn_like(x) * x, (x,), device, dynamic_shapes=shapes)

    def after(seed, own=program):
        seed()
        return torch.cat([own(x), own(x[:3])]).tolist()

    first = after(lambda: torch.manual_seed(1))
    assert first == after(lambda: torch.manual_seed(1)) != after(lambda: torch.manual_seed(2))
    assert len(set(first)) == 11
    seven = after(lambda: program.seed(7))
    assert seven != after(lambda: torch.manual_seed(1)) != first
    twin = copy.copy(program)
    assert seven == after(lambda: twin.seed(7), twin) != after(lambda: program.seed(8))
    program.seed(None)
    assert after(lambda: torch.manual_seed(1)) == first
    with pytest.raises(FuselineError, match="A seed is an int or None"):
        program.seed(0.5)


def test_the_key_is_no_part_of_the_state(device):
    def forward(m, x):
        return m.first.add_(torch.rand_like(x)) + m.second.add_(x)

    model = net(forward, first=ones(4, device), second=ones(4, device))
    program = native(model, (x := ones(4, device),), device)
    program.seed(0)
    first = program(x)
    program.set_state(state := program.get_state())
    assert sorted(state) == ["first", "second"] and state["second"].tolist() == [2] * 4
    program.reset()
    assert not torch.equal(program(x), first)


def test_each_turn_of_a_loop_draws_anew(device):
    def step(i, rows):
        noise = torch.cond(i >= 0, torch.rand_like, torch.zeros_like, (rows[:1],))
        return i + 1, torch.cat([rows[1:], noise])

    def forward(x):
        looped = torch.while_loop(lambda i, _: i < 5, step, (x.new_zeros(()), x))[1]
        return looped, scan(lambda c, row: (c + 1, torch.rand_like(row)), x[0] * 0, x)[1]

    program = native(forward, (x := ones((5, 3), device),), device)
    assert len(torch.stack([*program(x), *program(x)]).unique()) == 60


@pytest.mark.parametrize(
    "sample",
    [lambda p: p.bernoulli(), lambda p: p.multinomial(1), lambda p: D.Normal(0.0, p).sample()],
    ids=["bernoulli", "multinomial", "Normal"],
)
def test_parameters_that_eager_refuses(sample):
    program = native(sample, (torch.rand(4),), "cpu")
    with pytest.raises(FuselineError, match="assertion failed"):
        program(torch.tensor([0.5, -1, 0.5, 0.5]))
    assert program(torch.full([4], 0.5)).isfinite().all()


def test_a_file_draws_without_torch_and_from_a_native_host(tmp_path):
    program = native(lambda x: x + torch.randn_like(x), (ones(9, "cpu"),), "cpu")
    program.save(tmp_path / "noise.fuse")
    np.save(tmp_path / "x.npy", x := np.ones(9, np.float32))
    program.seed(5)
    expected = program(x).tolist()
    script = (
        "import sys, numpy, fuseline; x = numpy.load('x.npy')"
        "; p = fuseline.load('noise.fuse', 'cpu')"
        "; assert (p(x) != p.session()(x)).all() and 'torch' not in sys.modules"
        "; p.seed(5); print(p(x).tolist())"
    )
    assert run_python("-c", script, cwd=tmp_path).strip() == str(expected)
    host = Path(sys.executable).with_name("fuseline-run")
    command = [host, "noise.fuse", "x.npy", "--device=cpu", "--out=.", "--seed=5"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert np.load(tmp_path / "output0.npy").tolist() == expected


def test_verify_follows_the_programs_own_noise():
    model = net(lambda m, x: m.layer(x + torch.randn_like(x)), layer=torch.nn.Linear(8, 8))
    assert fuseline.verify(model, (torch.ones(9, 8),), device="cpu").ok
