"""State that is read, replaced and copied, and what a failed or interrupted call leaves of it."""

import copy
import itertools
import pickle
import signal
from collections import namedtuple
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn

import fuseline
from fuseline import FuselineError, FuselineWarning
from tests.cases.case import net
from tests.harness import home, run_python
from tests.runtime import programs as p

FILES = Path(__file__).parents[1] / "files"
X, TABLE = p.WEIGHT, torch.arange(5.0)
Result = namedtuple("Result", ["image", "count"])


def stream():
    """Its image comes from a convolution, whose own layout is channels-last."""

    def forward(m, x):
        m.inner.image.copy_(m.conv(m.inner.image + x))
        m.turned.copy_(m.turned * 2 + 1)
        return Result(m.inner.image * 1, m.count.add_(1) * 1)

    torch.manual_seed(0)
    inner = net(None, image=torch.randn(1, 4, 3, 5).to(memory_format=torch.channels_last))
    parts = {"turned": torch.arange(6).view(2, 3).T.bfloat16(), "count": torch.tensor(0)}
    return net(forward, conv=nn.Conv2d(4, 4, 3, padding=1), inner=inner, **parts).requires_grad_(
        False
    )


def assert_state(program, model):
    state, buffers = program.get_state(), dict(model.named_buffers())
    assert state.keys() == buffers.keys()
    for name, x in state.items():
        assert isinstance(x, np.ndarray) and f"torch.{x.dtype}" == str(buffers[name].dtype)
        torch.testing.assert_close(torch.tensor(x.astype("f4")), buffers[name].float())


def test_state_is_the_models_buffers(device, tmp_path):
    model, x = stream(), torch.randn(1, 4, 3, 5)
    program = fuseline.compile(model, (x,), device=device)
    assert_state(program, model)
    program(x), model(x)
    assert_state(program, model)

    program.save(tmp_path / "model.fuse")
    loaded = fuseline.load(tmp_path / "model.fuse", device)
    assert_state(loaded, stream())
    loaded.set_state({name: x.to(home(device)) for name, x in model.named_buffers()})
    saved = loaded.get_state()
    torch.testing.assert_close(loaded(x).image, model(x).image)
    assert saved["count"] == 1  # a copy, which the call has left alone
    program.set_state(saved | {"count": saved["count"] + 6})
    assert program(x).count == 8


def test_copies_carry_the_state_and_a_shallow_one_shares_the_weights(device):
    model, x = stream(), torch.randn(1, 4, 3, 5)
    program = fuseline.compile(model, (x,), device=device)
    program(x), model(x)
    shallow, (deep, same) = copy.copy(program), copy.deepcopy([program, program])
    assert deep is same and shallow._loaded is program._loaded is not deep._loaded
    expected = model(x)
    for each in pickle.loads(pickle.dumps(program)), shallow, deep, program:
        torch.testing.assert_close(tuple(each(x)), tuple(expected))
    assert type(shallow(x)) is type(deep(x)) is Result


def typed_accumulator():
    flat = p.flat(p.accumulator())
    for state in flat.header["variants"][0]["states"]:
        state.update(dtype="float32", shape=[3, 4])
    return flat


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ([X, X], "takes a mapping"),
        ({"total": -X, "zero": X}, "no state 'zero'. Did you mean 'zeros'"),
        ({"total": -X}, "lacks 'zeros'"),
        (
            {"total": -X, "zeros": X.T},
            r"state 'zeros': expected float32\[3, 4\], got float32\[4, 3",
        ),
        ({"total": -X, "zeros": X.astype(ml_dtypes.bfloat16)}, "got bfloat16"),
        ({"total": -X, "zeros": X.astype(">f4")}, "got a tensor of >f4"),
        ({"total": -X, "zeros": X.tolist()}, "got list"),
        ({"total": -X, "zeros": torch.zeros(3, 4, device="meta")}, "meta device"),
        ({"total": -X, "zeros": torch.zeros(3, 4).to_sparse()}, "not a plain dense tensor"),
    ],
)
def test_a_wrong_state_changes_nothing(state, message):
    program = fuseline.Program.from_flat(typed_accumulator(), "cpu")
    with pytest.raises(FuselineError, match=message):
        program.set_state(state)
    assert_array_equal(program(X), 2 * X)


def test_state_may_be_strided_or_read_only():
    program = fuseline.Program.from_flat(typed_accumulator(), "cpu")
    program.set_state({"zeros": np.broadcast_to(X[1], (3, 4)), "total": X[::-1]})
    assert_array_equal(program(X), X + X[::-1] + X[1])


@pytest.mark.parametrize("shape", [[3, 5], [-3, -4], [2**62, 4], [1] * 64 + [12]])
def test_a_states_shape_must_fit_its_bytes(shape):
    flat = typed_accumulator()
    flat.header["variants"][0]["states"][0]["shape"] = shape
    with pytest.raises(FuselineError, match="malformed"):
        fuseline.Program.from_flat(flat, "cpu")


def test_a_state_with_no_type_is_bytes_and_needs_no_torch():
    script = """
import sys, numpy as np, fuseline
program, x = fuseline.load("classifier.fuse", "cpu"), np.load("pixels.npy")
program(x)
((name, state),) = program.get_state().items()
program.set_state({name: (state.view("i8") * 10).view("u1")})
print(name, state.dtype, state.shape, program(x)[1], "torch" in sys.modules)
"""
    assert run_python("-c", script, cwd=FILES) == "seen uint8 (8,) 44 False\n"


def summer(device):
    model = net(lambda m, ids: m.total.add_(m.table[ids]) * 1, total=torch.zeros(1), table=TABLE)
    return fuseline.compile(model, (torch.tensor([1]),), device=device)


def assert_refuses(program, *args):
    for use in lambda x: x(*args), fuseline.Program.get_state, copy.copy, pickle.dumps:
        with pytest.raises(FuselineError, match=r"reset\(\) or set_state\(\) first"):
            use(program)


def test_after_a_bad_index_the_state_must_be_restored(device):
    program, good, bad = summer(device), *torch.tensor([[2], [9]], device=home(device))
    program(good)
    saved = program.get_state()
    for restore, expected in (lambda: program.set_state(saved), 4), (program.reset, 2):
        with pytest.raises(FuselineError, match=r"(?s)out of range.*reset"):
            program(bad)
            program.synchronize()
        assert_refuses(program, good)
        assert program.session()(good) == 2
        restore()
        assert program(good) == expected
    with pytest.raises(FuselineError, match="expected int64"):
        program(good.float())  # refused before it began
    assert program(good) == 4


@pytest.mark.cuda
@pytest.mark.hardware("tensors on the GPU")
@pytest.mark.parametrize("notice", [fuseline.Program.get_state, copy.copy, None])
def test_a_bad_index_that_is_noticed_later(notice):
    program, good, bad = summer("cuda"), *torch.tensor([[2], [9]], device="cuda")
    program(bad)
    torch.cuda.synchronize()
    with pytest.raises(FuselineError, match="in an earlier call"):
        notice(program) if notice else program(good)
    assert_refuses(program, good)


def test_after_a_host_step_that_raised(device):
    model = net(lambda m, x: torch.linalg.cholesky(m.total.add_(x)) + 1, total=torch.zeros(2, 2))
    with pytest.warns(FuselineWarning):
        program = fuseline.compile(model, (x := torch.eye(2),), device=device)
    with pytest.raises(FuselineError, match="failed in PyTorch"):
        program(-x)
    assert_refuses(program, x)
    program.reset()
    torch.testing.assert_close(program(x), x + 1)


def test_a_program_with_no_state_stays_usable(device):
    program = fuseline.compile(lambda ids: TABLE[ids], (torch.tensor([1]),), device=device)
    with pytest.raises(FuselineError, match=r"its inputs\.$"):
        program(torch.tensor([9]))
    assert copy.copy(program)(torch.tensor([3])) == 3 and program.get_state() == {}


def long_call(steps):
    """Changes its state, fills its first output many times, and in the end its second."""
    size = 1 << 24

    def step(output):
        buffers = [p.ref("input"), p.ref("output", output, "w")]
        return p.kernel("copy", buffers, size // 64, [64], scratch=64)

    ports = [p.port(name, [size], "uint8") for name in "xab"]
    doubling = p.add(("state", 0), ("state", 0), ("state", 0), 12)
    program = p.load(p.method(ports[:1], ports[1:], [doubling, *[step(0)] * steps, step(1)]))
    return program, np.ones(size, np.uint8), [np.zeros(size, np.uint8) for _ in "ab"]


@contextmanager
def signals(handler):
    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_a_handler_runs_during_a_long_call_and_stops_it_only_by_raising():
    program, x, (begun, ended) = long_call(20_000)
    calls = itertools.count(1)  # in one step, as a handler may interrupt another

    def handler(*_):
        if begun[0] and next(calls) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), signals(handler):
        program.run([x], [begun, ended])
    assert not ended.any()
    assert_refuses(program, x)
