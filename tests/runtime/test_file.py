import subprocess
import sys
from functools import reduce
from operator import getitem

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fuseline.errors import FuselineError
from fuseline.program import file
from fuseline.runtime import Program, load
from tests.runtime import programs as p

X = p.WEIGHT
STEP = ("methods", 0, "steps", 0)


@pytest.fixture
def path(tmp_path):
    p.load(p.biased()).save(tmp_path / "model.fuse")
    return tmp_path / "model.fuse"


def test_a_new_process_needs_neither_torch_nor_a_compiler(path):
    script = f"""
import sys, numpy as np, fuseline.runtime
y = fuseline.runtime.load({str(path)!r})(np.ones((3, 4), np.float32))
assert y.tolist() == {(2 * X + 1).tolist()} and "torch" not in sys.modules
"""
    subprocess.run(["env", "CXX=/absent", sys.executable, "-c", script], check=True)


def test_a_loaded_program_can_replace_its_own_file(path):
    before, program = path.read_bytes(), load(path)
    program.save(path)
    assert path.read_bytes() == before
    assert_array_equal(program(X), 3 * X)
    assert list(path.parent.iterdir()) == [path]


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
        (8, "format is version 0"),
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
        (("modules", 0, "binary"), 0, "Cannot load the program's kernels"),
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
