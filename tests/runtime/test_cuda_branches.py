"""Branches in flat programs written by hand. However they are chosen, the result is the list's."""

import random

import pytest
import torch

from fuseline.debug.step_timer import StepTimer
from fuseline.errors import FuselineError
from tests.cuda import toolchain
from tests.runtime.test_cuda_steps import Builder, assert_equal, needs_sm_90, rand

pytestmark = pytest.mark.cuda

EARLY = b"""
KERNEL early(float* out, const volatile float* x, long long) {
  const float value = x[threadIdx.x];
  GRID_CONTROL(wait);
  out[threadIdx.x] = value;
}
"""
ONE_EACH = {"grid": [1, 1, 1], "block": [64, 1, 1]}


def read(ref):
    return ref | {"access": "r"}


def add(b, out, x, y, branch, **more):
    fields = {"branch": branch, "dependent": True, "grid": [2, 1, 1]} | more
    b.kernel("add", [out | {"access": "w"}, read(x), read(y)], out["bytes"] // 4, **fields)


@pytest.mark.parametrize("seed", range(12))
def test_any_branches_give_the_result_of_the_list(seed):
    r, b, n = random.Random(seed), Builder(), 512
    x, slots = b.input(n), [b.arena(4 * n) for _ in range(7)] + [b.state(4 * n)]
    factors = [2] * len(slots)
    for slot in slots:
        add(b, slot, x, x, r.randrange(8))
    for _ in range(30):
        out, first, second = (r.randrange(len(slots)) for _ in range(3))
        runs, fields = r.random() > 0.1, {"dependent": r.random() > 0.2}
        add(b, slots[out], slots[first], slots[second], r.randrange(4), guard=int(runs), **fields)
        if runs:
            factors[out] = factors[first] + factors[second]
    result = b.output(len(slots), n)
    for k, slot in enumerate(slots):
        add(b, result | {"offset": 4 * n * k, "bytes": 4 * n}, slot, x, k)
    program = b.load()
    inputs = [(3 * rand(n)).round() for _ in range(3)]
    outputs = [program(whole) for whole in inputs]  # All are kept, so each call patches nodes.
    for whole, output in zip(inputs, outputs, strict=True):
        assert_equal(output, torch.stack([(factor + 1) * whole for factor in factors]))


def test_a_kernel_joins_a_library_step_and_a_kernel():
    b, w = Builder(), rand(8, 8).round()
    x, staged, product, twice = b.input(8, 8), *(b.arena(256) for _ in range(3))

    def matrix(ref):
        return {"ref": ref, "transposed": False, "stride": 8, "batch_stride": 0}

    b.copy(staged, x)
    operands = {"a": matrix(read(staged)), "b": matrix(b.weight(w)), "out": matrix(product)}
    sizes = {"batch": 1, "m": 8, "n": 8, "k": 8}
    b.step("gemm", dtype="float32", activation="none", branch=1, **sizes, **operands)
    add(b, twice, staged, staged, 0)
    add(b, b.output(8, 8), product, twice, 0)
    whole = (3 * rand(8, 8)).round()
    assert_equal(b.load()(whole), whole @ w + 2 * whole)


def test_state_may_be_read_early_after_a_step_that_is_not_dependent():
    needs_sm_90()
    b = Builder()
    b.blobs[0] = memoryview(bytes(b.blobs[0]) + EARLY)
    x, state, other = b.input(64), b.state(256), b.arena(256)
    add(b, state, x, x, 0)
    add(b, other, x, x, 0, dependent=False)
    b.kernel("early", [b.output(64), read(state)], 64, dependent=True, branch=1, **ONE_EACH)
    value = rand(64)
    assert_equal(b.load()(value), 2 * value)


def undeclared_read():
    """The second step reads what the first writes, but says that it touches no bytes of it."""
    b = Builder()
    x, state = b.input(64), b.state(256)
    add(b, state, x, x, 0)
    add(b, b.output(64), state | {"bytes": 0}, x, 1)
    return b.load()


@pytest.mark.skipif(not toolchain.installed(), reason="a GPU may run them in either order")
def test_a_missing_edge_shows_on_the_emulator():
    x = rand(64)
    assert_equal(undeclared_read()(x), x)


@pytest.mark.skipif(not toolchain.installed(), reason="only the emulator checks this")
@pytest.mark.parametrize("branch", [0, 1])
def test_the_check_of_dependent_launch_follows_each_edge_of_a_join(branch):
    needs_sm_90()
    b = Builder()
    b.blobs[0] = memoryview(bytes(b.blobs[0]) + EARLY)
    x, slots = b.input(64), [b.arena(256), b.arena(256)]
    add(b, slots[branch], x, x, branch)
    add(b, slots[1 - branch], x, x, 1 - branch)
    b.kernel("early", [slots[0], read(slots[1])], 64, dependent=True, **ONE_EACH)
    b.copy(b.output(64), slots[0])
    with pytest.raises(FuselineError, match=r"before griddepcontrol\.wait, and kernel add"):
        b.load()(rand(64))


def test_a_branch_out_of_range_is_refused():
    b = Builder()
    x = b.input(4)
    add(b, b.output(4), x, x, 8)
    with pytest.raises(FuselineError, match="there is no branch 8"):
        b.load()


def test_steps_are_timed_in_a_chain_and_the_call_with_its_branches(monkeypatch):
    loaded = undeclared_read()._loaded
    timer = StepTimer(loaded, *loaded.variant["methods"], [rand(64)])
    steps = timer._copy._header["steps"]
    assert [step["branch"] for step in steps] == [0, 0, 0, 1]
    seconds = {(0, 0): 1, (0, 1): 3, (0, 2): 6, (2, 4): 4}
    monkeypatch.setattr(timer, "_time", lambda *window: seconds[window])
    assert timer.measure([0, 1]) == (3, [2, 3])
