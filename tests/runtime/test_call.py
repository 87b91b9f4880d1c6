import json
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes  # noqa: F401 (it gives NumPy bfloat16)
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from fuseline import Program, _native
from fuseline.errors import FuselineError
from fuseline.native.device import resolve_device
from tests.runtime import programs as p

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64"]
DTYPES += ["float16", "bfloat16", "float32", "float64"]
ONES = np.ones((3, 4), np.float32)


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [[], [0, 3], [5, 7]])
def test_every_dtype_and_rank_comes_back_as_it_went_in(dtype, shape):
    program = p.load(p.identity(shape, dtype, np.dtype(dtype).itemsize))
    values = np.array(np.abs(random(*shape[::-1])) * 9).astype(int)
    array = values.astype(dtype).T
    result = program(array)
    assert (type(result), result.dtype, result.shape) == (np.ndarray, array.dtype, array.shape)
    assert result.tobytes() == array.tobytes()
    tensor = torch.from_numpy(values).to(getattr(torch, dtype)).t()
    torch.testing.assert_close(program(tensor), tensor, rtol=0, atol=0)


@pytest.mark.parametrize(
    "view",
    [
        random(4, 6).T,
        random(6, 4)[::-1],
        random(12, 8)[::2, ::2],
        random(25)[1:].reshape(6, 4),
        np.broadcast_to(random(4), (6, 4)),
        np.frombuffer(b"\0" + random(24).tobytes(), np.float32, offset=1).reshape(6, 4),
    ],
)
def test_any_strides_and_alignment(view):
    assert_array_equal(p.load(p.adder())(view, random(6, 4)), view + random(6, 4))


def test_torch_tensors_that_are_not_plain():
    program = p.load(p.adder())
    negated = torch.randn(3, 4, dtype=torch.complex64).conj().imag
    parameter = torch.nn.Parameter(torch.randn(3, 4))
    assert torch.equal(program(negated, parameter), negated + parameter)
    assert torch.equal(program(ONES, parameter), 1 + parameter)


def test_sizes_change_from_call_to_call_and_outputs_stay():
    program = p.load(p.adder())
    inputs = [random(rows, 4) for rows in [*range(70), 4096, 1, 1]]
    for x, result in zip(inputs, [program(x, x) for x in inputs], strict=True):
        assert_array_equal(result, x + x)


def test_a_guard_chooses_between_steps():
    method = p.adder()
    method["steps"].append(p.add(("input", 0), ("input", 0), ("output", 0), ["n", 4, "*"]))
    method["steps"][1]["guard"] = ["n", -2, "+"]
    program = p.load(method)
    assert_array_equal(program(ONES[:2], 5 * ONES[:2]), 6 * ONES[:2])
    assert_array_equal(program(ONES, 5 * ONES), 2 * ONES)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (ONES, ONES[:2], r"'b': expected float32\[3, 4\], got float32\[2, 4\]"),
        (ONES[:, :3], ONES, r"'a': .*got float32\[3, 3\]\.\nCompile with dynamic_shapes"),
        (ONES[0], ONES, r"'a': expected float32\[\?, 4\], got float32\[4\]"),
        (ONES, ONES.astype(float), r"'b': .*got float64\[3, 4\]"),
        (ONES, ONES.astype(">f4"), "'b': .*got a tensor of >f4"),
        (ONES, torch.ones(3, 4, dtype=torch.complex64), "'b': .*complex64"),
        (random(4097, 4), ONES, "Axis 0 must be from 0 to 4096"),
        (ONES, [1.0], "'b': .*got list"),
        (ONES, torch.ones(3, 4, device="meta"), "'b' is on the meta device"),
        (ONES, torch.ones(3, 4).to_sparse(), "'b' is not a plain dense tensor"),
    ],
)
def test_bad_input_is_refused_and_the_program_stays_usable(a, b, message):
    program = p.load(p.adder())
    with pytest.raises(FuselineError, match=message):
        program(a, b)
    assert_array_equal(program(ONES, ONES), 2 * ONES)


def test_requirements_are_checked():
    program = p.load(p.adder(requires=[{"holds": ["n", 2, "%"], "text": "an odd batch"}]))
    program(ONES, ONES)
    with pytest.raises(FuselineError, match=r"requires an odd batch.*'a' float32\[2, 4\]"):
        program(ONES[:2], ONES[:2])


def test_a_symbol_is_solved_from_its_scale_and_offset():
    method = p.identity([3], "float32", 4)
    method["inputs"][0]["shape"] = [["n", 2, "*", 3, "+"]]
    method["symbols"] = [p.ROWS | {"scale": 2, "offset": 3}]
    method["call"]["result"] = {"size": ["n", -7, "+", 2, "/"]}
    program = p.load(method)
    assert program(random(11)) == (4 - 7) // 2
    with pytest.raises(FuselineError, match="in steps of 2"):
        program(random(10))


def mutator():
    """a += b, then returns a + b."""
    method = p.adder()
    method["inputs"][0]["mutated"] = True
    method["steps"].insert(0, p.add(("input", 0), ("input", 1), ("input", 0), ["n", 4, "*"]))
    return p.load(method)


def test_a_mutated_input_is_written_back():
    program, whole = mutator(), np.zeros((3, 8), np.float32)
    program(whole[:, ::2], ONES)
    assert_array_equal(whole, np.tile([1, 0], (3, 4)))


def test_a_mutated_input_must_not_overlap_another():
    same = torch.ones(3, 4)
    with pytest.raises(FuselineError, match="shares memory"):
        mutator()(same, same)
    assert_array_equal(same, ONES)


def test_a_mutated_input_must_be_writable():
    with pytest.raises(FuselineError, match="read-only"):
        mutator()(np.broadcast_to(ONES, (3, 4)), ONES)
    with pytest.raises(FuselineError, match="expanded along axis 0"):
        mutator()(torch.ones(4).expand(3, 4), ONES)


def test_each_session_has_its_own_state():
    program = p.load(p.accumulator())
    program(ONES)
    assert_array_equal(program.session()(ONES), p.WEIGHT + 1)
    assert_array_equal(program(ONES), p.WEIGHT + 2)
    program.reset()
    assert_array_equal(program(ONES), p.WEIGHT + 1)


def test_methods_share_state():
    flat = p.flat(p.accumulator(), p.accumulator(name="again"))
    bundle = _native.Bundle(json.dumps(flat.header), flat.blobs, flat.version)
    session = _native.Session(_native.Program(bundle, resolve_device("cpu").native))
    _native.Runner(session, "forward", None).call((ONES,))
    assert_array_equal(_native.Runner(session, "again", None).call((ONES,))[0], p.WEIGHT + 2)
    with pytest.raises(FuselineError, match="no method 'other'"):
        _native.Runner(session, "other", None)


def test_an_index_out_of_range_raises_once():
    buffers = [p.ref("weight"), p.ref("input"), p.ref("output", 0, "w"), p.ref("flag", 0, "w")]
    step = p.kernel("gather", buffers, 2, [12])
    program = p.load(p.method([p.port("ids", [2], "int64")], [p.port("y", [2])], [step]))
    with pytest.raises(FuselineError, match="index was out of range"):
        program(np.array([0, 12]))
    program.synchronize()
    assert_array_equal(program(np.array([3, 11])), [3, 11])


def test_exhausted_memory_is_an_error():
    with pytest.raises(FuselineError, match="Out of memory"):
        p.load(p.adder(arena_bytes=1 << 60))
    program = p.load(p.method([p.port("x", [3, 4])], [p.port("y", [1 << 58])], []))
    for x in ONES, torch.ones(3, 4):
        with pytest.raises(FuselineError, match="Out of memory for output 'y'"):
            program(x)


def test_weights_are_lent_for_as_long_as_the_program_lives():
    flat = p.flat(p.biased())
    weight = torch.zeros(12).numpy()  # torch aligns to 64 bytes.
    flat.blobs[2] = memoryview(weight).cast("B")
    program, alive = Program.from_flat(flat, "cpu"), weakref.ref(weight)
    weight += 1
    del flat, weight
    assert_array_equal(program(ONES), 3 * ONES)
    del program
    assert alive() is None


def test_threads_share_a_session_or_have_their_own():
    program = p.load(p.accumulator())

    def work(session):
        for _ in range(500):
            session(ONES)
        return session

    with ThreadPoolExecutor(4) as pool:
        sessions = list(pool.map(work, [program, program, program.session(), program.session()]))
    totals = [session(0 * ONES)[0, 0] for session in sessions]
    assert totals == [1000, 1000, 500, 500]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_run_the_program():
    program, x = p.load(p.adder()), random(4096, 4)
    program(x, x)
    if (child := os.fork()) == 0:
        same = False
        try:
            same = np.array_equal(program(x, x), x + x)
        finally:
            os._exit(0 if same else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_the_report():
    report = p.load(p.biased()).report
    assert (report.dispatches, report.arena_bytes, report.weight_bytes) == (2, 48, 48)
    assert report.fallback_ops == []
    assert "dispatches    2" in str(report)
