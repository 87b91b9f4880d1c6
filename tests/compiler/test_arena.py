"""The memory plan, on random lifetimes."""

import itertools
import random

import pytest

from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Input, Value
from fuseline.compiler.memory.arena import ALIGNMENT, plan_arena
from fuseline.compiler.memory.storage import Buffer


def buffer(nbytes):
    return Buffer("arena", Value(Input("x"), (), (nbytes,), DType.UINT8))


@pytest.mark.parametrize("seed", range(20))
def test_live_buffers_do_not_overlap(seed):
    r = random.Random(seed)
    steps, lives = [[] for _ in range(30)], {}
    for _ in range(60):
        x = buffer(r.choice([0, 1, 256, 257, r.randrange(20_000)]))
        first = r.randrange(len(steps))
        last = min(first + r.choice([0, 1, 2, 20]), len(steps) - 1)
        steps[first].append(x)
        steps[last].append(x)
        lives[x] = set(range(first, last + 1))
    offsets, size = plan_arena(steps)

    for x in lives:
        assert offsets[x] % ALIGNMENT == 0
        assert 0 <= offsets[x] <= size - x.nbytes
    for a, b in itertools.combinations(lives, 2):
        if lives[a] & lives[b]:
            assert min(offsets[a] + a.nbytes, offsets[b] + b.nbytes) <= max(offsets[a], offsets[b])


def test_a_chain_needs_room_for_two():
    steps = list(itertools.pairwise(buffer(1024) for _ in range(10)))
    assert plan_arena(steps)[1] == 2048
