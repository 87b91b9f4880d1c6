"""A program in a Python host: the caller's outputs, pickles and forks."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import fuseline
from fuseline.errors import FuselineError
from tests.harness import home, run_python
from tests.runtime import programs as p

FILES = Path(__file__).parents[1] / "files"
X = p.WEIGHT


def test_run_writes_into_the_callers_tensors(device):
    program = fuseline.load(FILES / "classifier.fuse", device)
    pixels = torch.from_numpy(np.load(FILES / "pixels.npy")).to(home(device))
    expected, _ = program(pixels)
    pool, seen = torch.zeros(3, 4, 3, device=home(device)), np.zeros((), np.int64)
    program.run([pixels], [pool[1], seen])
    assert torch.equal(pool[1], expected) and not pool[::2].any() and seen == 8
    program.run([pixels], [pool[:, :, 0].T, torch.empty((), dtype=torch.int64, device=pool.device)])
    assert torch.equal(pool[:, :, 0].T, expected)


def test_run_binds_memory_in_place():
    step = p.kernel("add", [p.ref("input"), p.ref("output", 0, "w")], 1)
    flat = p.flat(p.method([p.port("x", [4])], [p.port("y", [2], "int64")], [step]))
    flat.header["variants"][0]["kernels"][0]["entry"] = "addresses"
    program = fuseline.Program.from_flat(flat, "cpu")
    x, y = torch.zeros(4), torch.zeros(2, dtype=torch.int64)
    program.run([x], [y])
    assert y.tolist() == [x.data_ptr(), y.data_ptr()]


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (X.copy(), "two lists"),
        ([], "has 1 outputs, not 0"),
        ([None], "output 'y': expected float32"),
        ([X[:2].copy()], r"output 'y': expected float32\[3, 4\], got float32\[2, 4\]"),
        ([X], "input 'x' shares memory with 'y'"),
        ([np.broadcast_to(X[0], (3, 4))], "output 'y'.* is read-only"),
        ([torch.zeros(4).expand(3, 4)], "output 'y'.* is expanded"),
        ([torch.zeros(3, 4, device="meta")], "cannot be used where it lies"),
    ],
)
def test_run_refuses(outputs, message):
    with pytest.raises(FuselineError, match=message):
        p.load(p.biased()).run([X], outputs)


def test_a_pickle_holds_the_program_and_its_state(device):
    program, pixels = (
        fuseline.load(FILES / "classifier.fuse", device),
        np.load(FILES / "pixels.npy"),
    )
    logits, _ = program(pixels)
    twin = pickle.loads(pickle.dumps(program))
    assert twin.report == program.report
    again, seen = twin(pixels)
    assert_array_equal(again, logits)
    assert seen == 8


WORKERS = """
import multiprocessing, operator, sys, numpy, fuseline
program, x = fuseline.load("classifier.fuse", "cpu"), numpy.load("pixels.npy")
lm = fuseline.llm.load("sentence.fuse")
for method in "spawn", "fork":
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert (pool.apply(operator.call, (program, x))[0] == program(x)[0]).all()
        assert pool.apply(lm.generate, ([1], 2)).tolist() == [[1, 2, 3]]
print("done")
"""


def test_worker_processes_take_programs():
    assert run_python("-c", WORKERS, cwd=FILES) == "done\n"


FORK = """
import os, signal, sys, numpy, fuseline
load = lambda: fuseline.load("classifier.fuse", sys.argv[1])
program, x = load(), numpy.load("pixels.npy")
logits, _ = program(x)
if os.fork() == 0:
    signal.alarm(20)
    for call in program, lambda x: program.session()(x), lambda x: load()(x):
        try:
            print((call(x)[0] == logits).all())
        except fuseline.FuselineError as error:
            print("told" if "before the process forked" in str(error) else error)
    del call, program
    print("freed", flush=True)
    os._exit(0)
os.wait()
print((program(x)[0] == logits).all())
"""


def test_a_child_works_on_the_cpu_and_is_told_on_a_gpu(device):
    outcome = "True" if device == "cpu" else "told"
    assert run_python("-c", FORK, device, cwd=FILES).split() == [*[outcome] * 3, "freed", "True"]
