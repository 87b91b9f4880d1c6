"""The Metal device, on programs written by hand. What needs no fake runs on a Mac too."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fuseline
from fuseline import FuselineError
from tests.metal.runtime import fake
from tests.metal.runtime.programs import SOURCE, kernel, load
from tests.runtime import programs as p
from tests.runtime.programs import WEIGHT, port, ref

pytestmark = pytest.mark.metal

X = np.arange(12, dtype=np.float32).reshape(3, 4) * 10


def fan(*steps):
    """Steps between x, y and four slots of the arena."""
    return p.method([port("x", [3, 4])], [port("y", [3, 4])], list(steps), arena_bytes=4 * 48)


def add(a, b, out, **more):
    def named(name, access):
        if isinstance(name, int):
            return ref("arena", 0, access, 48, 48 * name)
        return ref({"x": "input", "y": "output"}[name], 0, access, 48)

    return kernel("add", [named(a, "r"), named(b, "r"), named(out, "w")], 12, **more)


def test_dynamic_sizes_and_any_strides():
    program = load(p.adder())
    for rows in (3, 0, 500, 1, 3):
        a, b = torch.randn(rows, 4), torch.randn(4, 2 * rows + 1).T[1::2]
        assert torch.equal(program(a, b), a + b)
    np.testing.assert_array_equal(program(X[::-1], X), X[::-1] + X, strict=True)


def test_state_belongs_to_a_session():
    method = p.accumulator()
    for step in method["steps"]:
        step["buffers"] = [x | {"bytes": 48} for x in step["buffers"]]
    program = load(method)
    program(X)
    np.testing.assert_array_equal(program(X), WEIGHT + 2 * X)
    np.testing.assert_array_equal(program.session()(X), WEIGHT + X)
    program.reset()
    np.testing.assert_array_equal(program(X), WEIGHT + X)


def test_a_mutated_input_is_written_back():
    method = fan(add("x", "x", "x"), add("x", "x", "y"))
    method["inputs"][0]["mutated"] = True
    x = X.T.copy().T
    np.testing.assert_array_equal(load(method)(x), 4 * X)
    np.testing.assert_array_equal(x, 2 * X)


def test_scalars_scratch_and_a_grid_of_three_axes():
    np.testing.assert_array_equal(load(p.identity([3, 4], "float32", 4))(X), X)
    step = kernel("places", [ref("output", 0, "w")], grid=[2, 3, 4], block=[1, 2, 1])
    places = load(p.method([port("x", [3, 4])], [port("y", [4, 6, 2], "int32")], [step]))(X)
    np.testing.assert_array_equal(places, np.tensordot([100, 10, 1], np.indices((4, 6, 2)), 1))


def test_guards_choose_steps():
    method = p.adder()
    twice = p.add(("input", 0), ("input", 0), ("output", 0), ["n", 4, "*"], guard=["n", -1, "+"])
    method["steps"][0]["guard"] = [2, "n", -1, "*", "+"]
    method["steps"].append(twice)
    program = load(method)
    np.testing.assert_array_equal(program(X[:1], WEIGHT[:1]), X[:1] + WEIGHT[:1])
    np.testing.assert_array_equal(program(X, WEIGHT), 2 * X)


def test_two_kernels_raise_the_flag_once():
    def gather(output):
        buffers = [
            ref("weight"),
            ref("input"),
            ref("output", output, "w", 8),
            ref("flag", 0, "w", 4),
        ]
        return kernel("gather", buffers, 2, scalars=[12])

    outputs = [port("y", [2]), port("z", [2])]
    program = load(p.method([port("ids", [2], "int64")], outputs, [gather(0), gather(1)]))
    with pytest.raises(FuselineError, match="index was out of range"):
        program(np.array([3, 12]))
    assert program(np.array([3, 11])).tolist() == [3, 11]


def test_a_host_step_between_kernels():
    def operand(slot, access):
        return {"ref": ref("arena", 0, access, 48, 48 * slot), "dtype": "float32", "shape": [3, 4]}

    host = {"kind": "host", "label": "flip", "operator": "aten.flip.default", "kwargs": {}}
    host |= {
        "args": [{"tensor": 0}, [0]],
        "held": [],
        "inputs": [operand(0, "r")],
        "outputs": [operand(1, "w")],
    }
    program = load(fan(add("x", "x", 0), host, add(1, "x", "y")))
    np.testing.assert_array_equal(program(X), 2 * X[::-1] + X)


def chain(length):
    """Each step needs the one before it, and the result is (length + 1) x."""
    middle = (add(n % 2, "x", (n + 1) % 2) for n in range(length - 2))
    return fan(add("x", "x", 0), *middle, add(length % 2, "x", "y"))


def test_a_call_of_more_command_buffers_than_a_queue_holds():
    np.testing.assert_array_equal(load(chain(2500))(X), 2501 * X)


def test_sessions_on_many_threads():
    program = load(fan(add("x", "x", 0), add(0, "x", "y")))
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda n: program.session()(X + n), range(16)))
    np.testing.assert_array_equal(results, [3 * (X + n) for n in range(16)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"buffers": [ref("input")] * 31, "scalars": [1]}, "needs 32 buffers, and Metal allows 31"),
        ({"scalars": [1] * 512}, "needs 512 scalars"),
        ({"block": [32, 33, 1]}, "needs 1056 threads"),
        ({"kernel": 4, "block": [64, 1, 1], "scratch": 32768}, "threadgroup memory.* 28672"),
        ({"grid": [1 << 31, 1, 1], "block": [2, 1, 1]}, "32 bits"),
    ],
)
def test_a_step_past_a_limit_is_refused_by_name(change, message):
    with pytest.raises(FuselineError, match=f"Step 'add' .*{message}"):
        load(fan(add("x", "x", "y") | change))(X)


def test_too_much_memory():
    with pytest.raises(FuselineError, match="Out of memory on metal"):
        load(p.adder(arena_bytes=1 << 46))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (SOURCE.replace("a[i] +", "undeclared_name +"), "(?s)cannot compile.*undeclared_name"),
        (SOURCE + "void set(float* x) { *x = 0; }", "(?s)cannot compile.*address space"),
        (SOURCE.replace("void add", "void sum"), "no kernel 'add'"),
    ],
    ids=["undeclared", "no address space", "no entry"],
)
def test_bad_source(source, message):
    with pytest.raises(FuselineError, match=message):
        load(p.adder(), source)


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="torch has no mps device")
def test_results_go_back_to_mps():
    x = torch.randn(3, 4, device="mps")
    torch.testing.assert_close(load(p.adder())(x, x), x + x)


@fake.needs_emulator
class TestOnTheEmulator:
    @pytest.mark.parametrize(
        ("steps", "barriers", "factor"),
        [
            ([("x", "x", 0), ("x", "x", 1), ("x", "x", 2), (0, 2, "y")], 1, 4),
            ([("x", "x", 0), (0, 0, 1), (0, "x", 2), (1, 2, "y")], 2, 7),
            ([("x", "x", 0), (0, 0, "y"), ("x", "x", 0)], 2, 4),
            ([("x", "x", "y"), ("x", "x", "y")], 1, 2),
        ],
    )
    def test_one_command_buffer_with_the_fewest_barriers(self, steps, barriers, factor):
        program = load(fan(*(add(*step) for step in steps)))
        for _ in range(2):
            with fake.counting("commit", "memoryBarrierWithScope:") as counts:
                np.testing.assert_array_equal(program(X), factor * X)
            assert counts == [1, barriers]

    @pytest.mark.parametrize(("length", "buffers"), [(32, 1), (33, 2), (64, 2), (100, 4)])
    def test_a_long_call_is_several_command_buffers(self, length, buffers):
        program = load(chain(length))
        for x in (X, X + 1):
            with fake.counting("commit", "memoryBarrierWithScope:") as counts:
                np.testing.assert_array_equal(program(x), (length + 1) * x)
            assert counts == [buffers, length - buffers]

    @pytest.mark.parametrize("place", [0, 40, 99])
    def test_any_command_buffer_of_a_call_can_fail_it(self, place):
        method = chain(100)
        method["steps"][place]["grid"][0] = 1 << 16
        with pytest.raises(FuselineError, match="Metal failed to run the program: in add"):
            load(method)(X)

    def test_a_plan_that_hides_a_write_lacks_a_barrier(self):
        first = add("x", "x", 0)
        first["buffers"][2]["access"] = "r"
        with pytest.raises(FuselineError, match="a barrier is missing"):
            load(fan(first, add(0, "x", "y")))(X)

    def test_an_overrun_is_reported_and_the_program_stays_usable(self):
        method = p.adder()
        method["steps"][0]["grid"][0] = ["n", "n", "*", 2, "*"]
        program = load(method)
        with pytest.raises(FuselineError, match=r"Metal failed to run the program: in add: .*"):
            program(X, X)
        np.testing.assert_array_equal(program(X[:2], X[:2]), 2 * X[:2])

    def test_kernels_are_built_once_and_a_call_makes_no_buffer(self):
        first = load(p.adder())
        first(X, X)
        builds = (
            "newLibraryWithSource:options:error:",
            "newComputePipelineStateWithDescriptor:options:reflection:error:",
        )
        with fake.counting(*builds) as built:
            load(p.adder())(X, X)
        with fake.counting("newBufferWithLength:options:") as allocated:
            first(X, X)
        assert built + allocated == [0, 0, 0]

    def test_a_file_is_mapped_and_never_taken_by_auto(self, tmp_path):
        step = kernel("add", [ref("input"), ref("weight"), ref("output", 0, "w")], 12)
        load(fan(step)).save(path := tmp_path / "model.fuse")
        with fake.counting("newBufferWithBytesNoCopy:length:options:deallocator:") as wrapped:
            program = fuseline.load(path, "metal")
        assert wrapped == [1]
        program.save(path)
        for each in (program, fuseline.load(path, "metal")):
            np.testing.assert_array_equal(each(X), X + WEIGHT)
        assert "metal" not in fuseline.devices()
        with pytest.raises(FuselineError, match="only emulates"):
            fuseline.load(path)

    def test_nothing_is_leaked(self):
        load(p.adder())
        gc.collect()
        before = fake.census()
        program = load(p.adder())
        program(X, X)
        with pytest.raises(FuselineError):
            load(p.adder(), SOURCE.replace("void add", "void sum"))
        assert fake.census() != before
        del program
        gc.collect()
        assert fake.census() == before
