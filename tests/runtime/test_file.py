import shutil
import signal
import subprocess
import sys
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fuseline import Program, load
from fuseline.errors import FuselineError
from fuseline.format import file
from fuseline.format.flat import FlatProgram
from tests.harness import run_python
from tests.runtime import programs as p

FILES = Path(__file__).parents[1] / "files"
X = p.WEIGHT
STEP = ("methods", 0, "steps", 0)


@pytest.fixture
def path(tmp_path):
    p.load(p.biased()).save(tmp_path / "model.fuse")
    return tmp_path / "model.fuse"


def test_a_new_process_needs_neither_torch_nor_a_compiler(path):
    script = f"""
import sys, numpy as np, fuseline
y = fuseline.load({str(path)!r})(np.ones((3, 4), np.float32))
assert y.tolist() == {(2 * X + 1).tolist()} and "torch" not in sys.modules
"""
    subprocess.run(["env", "CXX=/absent", sys.executable, "-c", script], check=True)


def test_a_loaded_program_can_replace_its_own_file(path):
    before, program = path.read_bytes(), load(path)
    program.save(path)
    assert path.read_bytes() == before
    assert_array_equal(program(X), 3 * X)
    assert list(path.parent.iterdir()) == [path]


OVERWRITTEN = """
import sys, numpy as np, fuseline
path, device, pixels = sys.argv[1], sys.argv[2], np.load(sys.argv[3])
whole = open(path, "rb").read()
program = fuseline.load(path, device)
expected = program(pixels)
for content in bytes(len(whole)), b"":
    with open(path, "wb") as file:
        file.write(content)
    program.reset()
    for each in program, program.session():
        assert all(map(np.array_equal, each(pixels), expected))
    program.save(path + ".again")
    assert open(path + ".again", "rb").read() == whole
"""


def test_a_loaded_program_does_not_depend_on_its_file(device, tmp_path):
    path = shutil.copyfile(FILES / "classifier.fuse", tmp_path / "model.fuse")
    run_python("-c", OVERWRITTEN, path, device, FILES / "pixels.npy")


REWRITTEN = """
import sys, threading, numpy as np, fuseline
path, x = sys.argv[1], np.ones((3, 4), np.float32)
whole, expected = open(path, "rb").read(), fuseline.load(path)(x)
def rewrite():
    for _ in range(30):
        with open(path, "wb") as file:
            file.write(whole)
        fuseline.load(path)
writer = threading.Thread(target=rewrite)
writer.start()
while writer.is_alive():
    try:
        assert (fuseline.load(path)(x) == expected).all()
    except fuseline.FuselineError as error:
        assert "Cannot load" in str(error)
"""


def test_a_file_that_is_rewritten_while_it_loads_is_whole_or_refused(path):
    flat = p.flat(p.biased())
    flat.blobs.append(memoryview(bytes(range(256)) * (1 << 15)))
    file.write(flat, path)
    run_python("-c", REWRITTEN, path)


def test_state_is_saved_at_its_initial_value(path):
    program = p.load(p.accumulator())
    program(X)
    program.save(path)
    assert_array_equal(load(path)(X), 2 * X)


def test_blobs_that_are_empty_or_span_several_checksums(path):
    flat = p.flat(p.biased())
    flat.blobs += [memoryview(np.random.default_rng(0).bytes(9 << 20)), memoryview(b"")]
    file.write(flat, path)
    load(path).save(path)
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    with pytest.raises(FuselineError, match="checksum differs"):
        load(path)


@pytest.mark.parametrize(
    ("offset", "message"),
    [
        (0, "not a Fuseline program"),
        (9, "format is version 259"),
        (12, "header is damaged"),
        (23, "truncated or damaged"),
        (24, "truncated or damaged"),
        (39, "truncated or damaged"),
        (50, "header is damaged"),
        (-1, "checksum differs"),
    ],
)
def test_a_flipped_bit_is_found(path, offset, message):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
    with pytest.raises(FuselineError, match=message):
        load(path)


@pytest.mark.parametrize("size", [0, 39, 100, -1])
def test_a_truncated_file_is_refused(path, size):
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(FuselineError, match=r"too short|truncated"):
        load(path)


def test_paths_that_do_not_work(tmp_path):
    for path, message in (tmp_path / "absent" / "a", "No such file"), (tmp_path, "not a file"):
        with pytest.raises(FuselineError, match=message):
            load(path)
        with pytest.raises(FuselineError, match=message):
            p.load(p.biased()).save(path)


def test_kernels_for_another_machine_are_built_again():
    flat = p.flat(p.biased())
    flat.header["variants"][0]["arch"] = "another"
    flat.blobs[1] = memoryview(b"not for this machine")
    assert_array_equal(Program.from_flat(flat, "cpu")(X), 3 * X)


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (("target",), "metal", "compiled for metal, and cannot run on cpu"),
        (("methods",), [], "no method"),
        (("weights", 0, "blob"), 3, "no blob 3"),
        (("states", 0, "bytes"), 4, "initial value has 48"),
        (("modules", 0, "binary"), 3, "no blob 3"),
        (("methods", 0, "inputs", 0, "shape"), [1] * 65, "input 'x' has over 64 axes"),
        (("methods", 0, "inputs", 0, "shape"), [0, 1 << 40, 1 << 40], "overflows"),
        ((*STEP, "block", 0), 1 << 32, "more than 2147483647"),
        (("kernels", 0, "entry"), "absent", "no symbol 'absent'"),
        ((*STEP, "kernel"), 9, "step 0, 'add': there is no kernel 9"),
        ((*STEP, "grid"), [1], "expected 3 sizes"),
        ((*STEP, "grid", 0), ["s9"], "unknown symbol 's9'"),
        ((*STEP, "buffers", 0, "index"), 1, "no input 1"),
        ((*STEP, "buffers", 0, "access"), "w", "not marked as mutated"),
        ((*STEP, "buffers", 1, "access"), "rw", "writes to a weight"),
        ((*STEP, "buffers", 2, "bytes"), 49, "do not fit in arena"),
        ((*STEP, "buffers", 2, "offset"), -16, "do not fit in arena"),
    ],
)
def test_a_malformed_program_is_refused(keys, value, message):
    flat = p.flat(p.biased())
    reduce(getitem, keys[:-1], flat.header["variants"][0])[keys[-1]] = value
    with pytest.raises(FuselineError, match=message):
        Program.from_flat(flat, "cpu")


def test_a_binary_that_the_system_refuses_is_built_again():
    flat = p.flat(p.biased())
    flat.blobs[1] = memoryview(b"for another operating system")
    assert_array_equal(Program.from_flat(flat, "cpu")(X), 3 * X)
    flat.blobs[0] = flat.blobs[1]
    with pytest.raises(FuselineError, match=r"(?s)do not load here.*Building them again failed"):
        Program.from_flat(flat, "cpu")


def test_a_host_steps_tensor_must_fit_its_memory():
    step = {"kind": "host", "label": "h", "operator": "aten.clone.default", "args": [], "held": []}
    operand = {"ref": p.ref("arena"), "dtype": "float32", "shape": [["n", -1, "*", 4097, "+"]]}
    step |= {"kwargs": {}, "inputs": [operand], "outputs": []}
    with pytest.raises(FuselineError, match="step 'h': 4 bytes at offset 0 do not fit"):
        p.load(p.adder() | {"steps": [step]})
    program = p.load(p.adder(arena_bytes=4) | {"steps": [step]})  # enough for the largest n alone
    with pytest.raises(FuselineError, match="step 'h': 16376 bytes at offset 0 do not fit"):
        program(X, X)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({}, "'variants' is missing"),
        ({"variants": []}, "no variant"),
        ({"variants": [{"target": 3}]}, "'target' is not a string"),
        ({"variants": "x" * (64 << 20)}, "header is over 64 MiB"),
    ],
    ids=range(4),
)
def test_a_header_that_is_no_program(path, header, message):
    file.write(FlatProgram(header, []), path)
    with pytest.raises(FuselineError, match=message):
        load(path)


def test_a_malformed_python_call(path):
    file.write(p.flat(p.biased() | {"call": {}}), path)
    with pytest.raises(FuselineError, match="header is malformed"):
        load(path)


SAVE_WITHOUT_ROOM = """
import resource, signal, sys, fuseline
program = fuseline.load(sys.argv[1])
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
program.save(sys.argv[1])
"""


@pytest.mark.parametrize("action", ["SIG_DFL", "SIG_IGN"], ids=["killed", "full"])
def test_a_save_that_stops_halfway_leaves_the_old_file(path, action):
    before = path.read_bytes()
    command = [sys.executable, "-c", SAVE_WITHOUT_ROOM, path, action]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if action == "SIG_DFL":
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert "FuselineError: Cannot save" in done.stderr
        assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


def test_saving_another_program_disturbs_neither_the_loaded_one_nor_the_mode(path):
    program, other = load(path), p.flat(p.biased())
    other.blobs[2] = memoryview((5 * X).tobytes())
    path.chmod(0o600)
    file.write(other, path)
    assert_array_equal(program(X), 3 * X)
    assert_array_equal(load(path)(X), 11 * X)
    assert path.stat().st_mode & 0o777 == 0o600
