"""Which steps get a side branch, and the arena that lets them run at once."""

import itertools
import random

import pytest
import torch
from torch import nn

from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import State, Value
from fuseline.compiler.memory import branches
from fuseline.compiler.memory.arena import plan_branches
from fuseline.compiler.memory.branches import on_branches
from fuseline.compiler.memory.storage import Buffer, Ref
from fuseline.format.steps import GemmStep, HostStep, KernelStep
from tests.cases.case import net
from tests.compiler.test_arena import buffer
from tests.harness import built_variant


@pytest.fixture(autouse=True)
def any_step_may_fork(monkeypatch):
    monkeypatch.setattr(branches, "FEWEST_STEPS", 1)


def step(*refs, work=0, kind=KernelStep):
    """Whatever its kind, all that matters is its refs."""
    made = object.__new__(kind)
    vars(made).update(buffers=list(refs), notes={"bytes": work})
    return made


def steps_of(*reads, **more):
    """Step n writes a buffer of its own, and reads those of `reads[n]`."""
    results = [buffer(1024) for _ in reads]
    return [
        step(Ref("w", result), *(Ref("r", results[n]) for n in sources), **more)
        for result, sources in zip(results, reads, strict=True)
    ]


def assigned(steps):
    return [place.branch for place in on_branches(steps)]


def planned(steps):
    used = [[ref.buffer for ref in x.buffers] for x in steps]
    return used, *plan_branches(used, on_branches(steps))


SHORTCUT = [], [0], [1], [0], [2, 3]
TOWERS = [], [0], [], [2], [3], [1, 4]


@pytest.mark.parametrize(
    ("reads", "expected"),
    [
        (([], [0], [1, 0], [2]), [0, 0, 0, 0]),
        (SHORTCUT, [0, 0, 0, 1, 0]),
        ((*SHORTCUT, [4], [4], [6], [5, 7]), [0, 0, 0, 1, 0, 1, 0, 0, 0]),
        (TOWERS, [1, 1, 0, 0, 0, 0]),
        (([], *[[0]] * 6), [0, 0, 1, 2, 3, 1, 2]),
    ],
    ids=["chain", "shortcut", "two shortcuts", "towers", "heads"],
)
def test_the_longest_path_stays_on_branch_zero(reads, expected):
    assert assigned(steps_of(*reads)) == expected


def test_one_step_is_not_worth_a_fork(monkeypatch):
    monkeypatch.setattr(branches, "FEWEST_STEPS", 2)
    assert not any(assigned(steps_of(*SHORTCUT)))
    assert any(assigned(steps_of(*TOWERS)))


@pytest.mark.parametrize("excess", [0, 1])
def test_a_step_that_fills_the_card_stays(excess):
    assert any(assigned(steps_of(*SHORTCUT, work=branches.MOST_BYTES + excess))) == (not excess)


def test_library_steps_take_turns():
    assert not any(assigned(steps_of(*SHORTCUT, kind=GemmStep)))


@pytest.mark.parametrize("change", [("__class__", HostStep), ("guard", 0)])
def test_no_branch_crosses_a_host_step_or_another_guard(change):
    steps = steps_of(*SHORTCUT)
    setattr(steps[2], *change)
    assert not any(assigned(steps))


@pytest.mark.parametrize(("access", "expected"), [("r", [0, 1]), ("w", [0, 0])])
def test_a_write_to_state_follows_its_readers(access, expected):
    first, second = (Buffer("state", Value(State("s", None), (), (4,), DType.UINT8)) for _ in "ab")
    assert assigned([step(Ref("r", first)), step(Ref(access, second))]) == expected


@pytest.mark.parametrize("seed", range(30))
def test_steps_that_may_run_at_once_share_no_bytes(seed):
    r = random.Random(seed)
    reads = [
        r.sample(range(max(n - 6, 0), n), min(n, r.choice([0, 1, 1, 2, 3]))) for n in range(40)
    ]
    steps = steps_of(*reads)
    chosen, (used, offsets, size) = assigned(steps), planned(steps)
    assert 0 < max(chosen) < 4
    assert max(offsets.values()) + 1024 == size

    before = []
    for n, sources in enumerate(reads):
        direct = {*sources, *(m for m in range(n) if chosen[m] == chosen[n])}
        before.append(direct.union(*(before[m] for m in direct)))
    for a, b in itertools.combinations(range(len(steps)), 2):
        if offsets[used[a][0]] == offsets[used[b][0]]:
            assert {n for n, buffers in enumerate(used) if used[a][0] in buffers} <= before[b]


def test_each_tower_reuses_its_own_memory():
    reads = [[n - 1] if n % 50 else [] for n in range(100)]
    assert planned(steps_of(*reads, [49, 99]))[2] <= 6 * 1024


@pytest.mark.parametrize(
    ("target", "fewest", "forked"),
    [("cuda:sm_90", 1, ["shortcut"]), ("cuda:sm_90", 2, []), ("cpu", 1, [])],
)
def test_a_residual_block_forks_on_cuda(target, fewest, forked, monkeypatch):
    def forward(m, x):
        x = m.stem(x).relu()
        return (m.second(m.first(x).relu()) + m.shortcut(x)).relu()

    monkeypatch.setattr(branches, "FEWEST_STEPS", fewest)
    sizes = {"stem": 1, "first": 3, "second": 3, "shortcut": 1}
    convs = {name: nn.Conv2d(16, 16, size, padding="same") for name, size in sizes.items()}
    variant = built_variant(
        target, net(forward, **convs).half(), (torch.randn(1, 16, 8, 8).half(),)
    )
    assert [x["module"] for x in variant["methods"][0]["steps"] if "branch" in x] == forked
