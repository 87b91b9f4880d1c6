"""The CUDA device, on flat programs written by hand, so that no fault here is the compiler's."""

import ctypes
import itertools
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from fuseline import Program, load
from fuseline.errors import FuselineError
from fuseline.format.flat import FlatProgram
from fuseline.native.device import resolve_device
from tests.harness import home

pytestmark = pytest.mark.cuda

GPU = "cuda:0"
FLOATS = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}

SOURCE = r"""
#define KERNEL extern "C" __global__ void
#define EACH(i) \
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
#if __CUDA_ARCH__ >= 900
#define GRID_CONTROL(action) asm volatile("griddepcontrol." #action ";" ::: "memory")
#else
#define GRID_CONTROL(action)
#endif

KERNEL copy(char* to, const char* from, long long n) { EACH(i) to[i] = from[i]; }

KERNEL add(float* out, const float* a, const float* b, long long n) {
  GRID_CONTROL(launch_dependents);
  GRID_CONTROL(wait);
  EACH(i) out[i] = a[i] + b[i];
}

KERNEL gather(float* out, const float* table, const long long* ids, int* flag, long long n) {
  EACH(i) {
    const bool inside = ids[i] >= 0 && ids[i] < n;
    out[i] = inside ? table[ids[i]] : 0;
    if (!inside) *flag = 1;
  }
}

KERNEL reverse(float* out, const float* x, long long n) {
  extern __shared__ float staged[];
  EACH(i) staged[i] = x[i];
  __syncthreads();
  EACH(i) out[i] = staged[n - 1 - i];
}

KERNEL listen(float* heard, volatile int* signal, long long n) {
  GRID_CONTROL(launch_dependents);
  for (long long i = 0; i < n && !*signal; ++i) {}
  *heard = *signal;
}

KERNEL call_out(volatile int* signal, long long) {
  *signal = 1;
  GRID_CONTROL(wait);
  __syncthreads();
  *signal = 0;
}

#if __CUDA_ARCH__ >= 900
KERNEL __cluster_dims__(8, 1, 1) cluster_ranks(float* out, long long) {
  unsigned rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  out[blockIdx.x] = rank;
}
#endif
"""


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def ref(space, index, size, offset=0):
    access = "r" if space in ("weight", "input") else "rw"
    return {"space": space, "index": index, "offset": offset, "bytes": size, "access": access}


class Builder:
    """Writes a program of one method. A size of "n" is the first axis of the first input."""

    def __init__(self, max_n=None):
        self.max_n = max_n
        self.blobs = [memoryview(SOURCE.encode())]
        self.entries, self.weights, self.states = [], [], []
        self.inputs, self.outputs, self.steps = [], [], []
        self.arena_bytes = 0

    def port(self, space, ports, shape, dtype, **more):
        sizes = [["n"] if size == "n" else size for size in shape]
        ports.append({"name": f"x{len(ports)}", "dtype": name_of(dtype), "shape": sizes, **more})
        count = math.prod(self.max_n if size == "n" else size for size in shape)
        return ref(space, len(ports) - 1, count * dtype.itemsize)

    def input(self, *shape, dtype=torch.float32, mutated=False):
        port = self.port("input", self.inputs, shape, dtype, mutated=mutated)
        return port | {"access": "rw" if mutated else "r"}

    def output(self, *shape, dtype=torch.float32):
        return self.port("output", self.outputs, shape, dtype)

    def arena(self, size, shift=0):
        offset = self.arena_bytes + shift
        self.arena_bytes = (offset + size + 256) // 256 * 256
        return ref("arena", 0, size, offset)

    def blob(self, tensor):
        self.blobs.append(memoryview(tensor.cpu().flatten().clone().view(torch.uint8).numpy()))
        return len(self.blobs) - 1

    def weight(self, tensor):
        self.weights.append({"name": f"w{len(self.weights)}", "blob": self.blob(tensor)})
        return ref("weight", len(self.weights) - 1, tensor.nbytes)

    def state(self, size, initial=None):
        blob = None if initial is None else self.blob(initial)
        self.states.append({"name": f"s{len(self.states)}", "bytes": size, "blob": blob})
        return ref("state", len(self.states) - 1, size)

    def step(self, kind, **fields):
        self.steps.append({"kind": kind, "label": f"step{len(self.steps)}", **fields})

    def kernel(self, entry, buffers, n, **more):
        if entry not in self.entries:
            self.entries.append(entry)
        fields = {"grid": [8, 1, 1], "block": [128, 1, 1], "scratch": 0, "dependent": False} | more
        self.step(
            "kernel", kernel=self.entries.index(entry), buffers=buffers, scalars=[n], **fields
        )

    def copy(self, to, source, size=None):
        self.kernel("copy", [to, source], to["bytes"] if size is None else size)
        return to

    def staged(self, tensor, shift=0):
        """An input, copied to the arena, where a library may read it."""
        port = self.input(*tensor.shape, dtype=tensor.dtype)
        return self.copy(self.arena(tensor.nbytes, shift * tensor.element_size()), port)

    def poisoned(self, shape, dtype, shift=0):
        """Room for a result, full of NaNs, which a library must not read."""
        nans = torch.full(shape, math.nan, dtype=dtype)
        return self.copy(self.arena(nans.nbytes, shift * dtype.itemsize), self.weight(nans))

    def load(self):
        n = {"name": "n", "min": 0, "max": self.max_n, "input": 0, "axis": 0}
        method = {
            "name": "forward",
            "symbols": [n | {"scale": 1, "offset": 0}] if self.max_n else [],
            "requires": [],
            "inputs": self.inputs,
            "outputs": self.outputs,
            "arena_bytes": self.arena_bytes,
            "steps": self.steps,
            "call": {
                "args": [{"tensor": index} for index in range(len(self.inputs))],
                "names": [port["name"] for port in self.inputs],
                "kwargs": {},
                "result": {"tensor": 0},
            },
        }
        variant = {
            "target": "cuda",
            "arch": resolve_device(GPU).arch,
            "modules": [{"source": 0, "binary": None}],
            "kernels": [{"module": 0, "entry": entry} for entry in self.entries],
            "weights": self.weights,
            "states": self.states,
            "methods": [method],
        }
        return Program.from_flat(FlatProgram({"variants": [variant]}, self.blobs), GPU)


def rand(*shape, dtype=torch.float32):
    return torch.randn(shape, device=home(GPU)).to(dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_rounded_once(actual, exact):
    """Sums in float32 leave little but the last rounding. TF32 or narrow sums leave far more."""
    assert_equal(actual.isnan(), exact.isnan())
    limit = max(torch.finfo(actual.dtype).eps, 1e-5)
    error = (actual.double() - exact).nan_to_num().norm() / exact.nan_to_num().norm()
    assert error.item() <= limit


def keep_busy():
    """Holds up the current stream, so that what follows is still queued when the host goes on."""
    torch.cuda._sleep(200_000_000)


def needs_sm_90():
    if int(resolve_device(GPU).arch.removeprefix("sm_")) < 90:
        pytest.skip("needs sm_90 or later")


def triple(n=1000, max_n=None):
    """x + x + x in two kernels."""
    b = Builder(max_n)
    count = ["n"] if max_n else n
    x, twice = b.input(n), b.arena(4 * (max_n or n))
    b.kernel("add", [twice, x, x], count, dependent=True)
    b.kernel("add", [b.output(n), twice, x], count, dependent=True)
    return b.load()


def accumulator(initial=None):
    b = Builder()
    total = b.state(4000, initial)
    b.kernel("add", [total, total, b.input(1000)], 1000)
    b.copy(b.output(1000), total)
    return b.load()


@pytest.fixture(params=[None, "FUSELINE_GRAPHS", "FUSELINE_DEPENDENT_LAUNCH"])
def each_switch(request, monkeypatch):
    if request.param:
        monkeypatch.setenv(request.param, "0")


# Kernels and graphs


def test_one_kernel():
    b = Builder()
    w = rand(1000)
    b.kernel("add", [b.output(1000), b.input(1000), b.weight(w)], 1000)
    program = b.load()
    for x in (rand(1000), rand(1000)):
        assert_equal(program(x), x + w)


@pytest.mark.hardware("torch.cuda")
def test_queued_calls_keep_their_own_tensors(each_switch):
    program = triple()
    inputs = [rand(1000) for _ in range(100)]
    program(inputs[0])
    keep_busy()
    outputs = [program(x) for x in inputs]
    assert_equal(torch.stack(outputs), 3 * torch.stack(inputs))


def test_a_long_dependent_chain_in_reused_memory(each_switch):
    b, n = Builder(), 100_000
    x, buffers = b.input(n), [b.arena(4 * n), b.arena(4 * n)]
    b.kernel("add", [buffers[0], x, x], n, dependent=True)
    for i in range(1, 50):
        to = b.output(n) if i == 49 else buffers[i % 2]
        b.kernel("add", [to, buffers[1 - i % 2], x], n, dependent=True, grid=[1 + i % 7, 1, 1])
    program = b.load()
    for _ in range(5):
        whole = (100 * rand(n)).round()
        assert_equal(program(whole), 51 * whole)


@pytest.mark.parametrize("early", [1, 0])
@pytest.mark.hardware("kernels that overlap")
def test_a_dependent_kernel_starts_early_even_after_patching(early, monkeypatch):
    needs_sm_90()
    monkeypatch.setenv("FUSELINE_DEPENDENT_LAUNCH", str(early))
    b, one = Builder(), {"grid": [1, 1, 1], "block": [1, 1, 1]}
    b.input(1)
    signal = b.state(4)
    b.kernel("listen", [b.output(1), signal], 200_000, **one)
    b.kernel("call_out", [signal], 0, dependent=True, **one)
    program = b.load()
    heard = [program(rand(1)) for _ in range(3)]
    assert torch.cat(heard).tolist() == [early] * 3


def test_more_shapes_than_the_graph_cache_holds():
    program = triple("n", max_n=200)
    inputs = [rand(n) for n in [*range(150), 3, 149, 0, 200]]
    outputs = [program(x) for x in inputs]
    assert_equal(torch.cat(outputs), 3 * torch.cat(inputs))


def test_guards_and_empty_grids_skip_steps():
    b = Builder(max_n=8)
    x, out = b.input("n"), b.output("n")
    b.copy(out, x, ["n", 4, "*"])
    b.kernel("add", [out, out, x], ["n"], guard=["n", -4, "+"])
    b.kernel("add", [out, out, out], ["n"], grid=[["n", 8, "/"], 1, 1])
    program = b.load()
    for n, factor in ((4, 1), (5, 2), (8, 4)):
        x = rand(n)
        assert_equal(program(x), factor * x)


def reverser(n):
    b = Builder()
    middle = b.copy(b.arena(4 * n), b.input(n))
    b.kernel("reverse", [b.output(n), middle], n, grid=[1, 1, 1], scratch=4 * n)
    return b.load()


@pytest.mark.hardware("torch.cuda")
def test_all_of_shared_memory():
    needs_sm_90()
    n = torch.cuda.get_device_properties(GPU).shared_memory_per_block_optin // 4
    program = reverser(n)
    for x in (rand(n), rand(n)):
        assert_equal(program(x), x.flip(0))


def test_too_much_shared_memory_is_refused_at_load():
    with pytest.raises(FuselineError, match=r"step1.*4000000 bytes of shared memory"):
        reverser(1_000_000)


def test_clusters(each_switch):
    needs_sm_90()
    b = Builder()
    b.staged(rand(1))
    b.kernel("cluster_ranks", [b.output(24)], 0, grid=[24, 1, 1])
    program = b.load()
    for ranks in [program(rand(1)) for _ in range(2)]:
        assert ranks.tolist() == 3 * list(range(8))


def test_a_refused_launch_names_the_step_and_leaves_capture_usable():
    b = Builder()
    x = b.staged(rand(4))
    b.kernel("add", [b.output(4), x, x], 4, block=[2048, 1, 1])
    with pytest.raises(FuselineError, match=r"step1.*cuLaunchKernelEx"):
        b.load()(rand(4))
    x = rand(1000)
    assert_equal(triple()(x), 3 * x)


def test_a_host_step_between_graphs():
    b = Builder()
    x = b.staged(rand(100))
    b.kernel("add", [x, x, x], 100)
    y, out = b.arena(400), b.output(100)
    b.step(
        "host",
        operator="aten.flip.default",
        args=[{"tensor": 0}, [0]],
        held=[],
        kwargs={},
        inputs=[{"ref": x, "dtype": "float32", "shape": [100]}],
        outputs=[{"ref": y, "dtype": "float32", "shape": [100]}],
    )
    b.kernel("add", [out, y, y], 100)
    b.kernel("add", [out, out, out], 100)
    program = b.load()
    for x in (rand(100), rand(100), rand(100).cpu()):
        assert_equal(program(x), 8 * x.flip(0))


# The caller's memory

VIEWS = {
    "misaligned": lambda x: x.flatten()[1:61].view(3, 4, 5),
    "sliced": lambda x: x[1:4, ::2, 2:7],
    "permuted": lambda x: x[:5, :3, :4].permute(1, 2, 0),
    "expanded": lambda x: x[0, :4, :1].expand(3, 4, 5),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32, torch.int64], ids=str)
def test_strided_inputs(view, dtype):
    x = VIEWS[view]((20 * rand(8, 8, 8)).to(dtype))
    b = Builder()
    b.copy(b.output(*x.shape, dtype=dtype), b.staged(x))
    assert_equal(b.load()(x), x)


@pytest.mark.parametrize("view", ["misaligned", "sliced", "permuted"])
def test_a_mutated_view_is_written_back(view):
    b = Builder()
    x = b.input(3, 4, 5, mutated=True)
    b.kernel("add", [x, x, x], 60)
    b.copy(b.output(3, 4, 5), x)
    base = rand(8, 8, 8)
    expected = base.clone()
    VIEWS[view](expected).mul_(2)
    b.load()(VIEWS[view](base))
    assert_equal(base, expected)


@pytest.mark.hardware("torch.cuda")
def test_host_data():
    program, x = triple(), torch.randn(2000)
    assert_equal(program(x[:1000]), 3 * x[:1000])
    assert_equal(program(x[::2]), 3 * x[::2])
    assert_equal(program(x[:1000].pin_memory()), 3 * x[:1000])
    assert_equal(program(x.numpy()[:1000]), 3 * x.numpy()[:1000])


@pytest.mark.hardware("torch.cuda")
def test_the_flag_raises_once():
    b, table = Builder(), rand(4)
    ids = b.input(4, dtype=torch.int64)
    b.kernel("gather", [b.output(4), b.weight(table), ids, ref("flag", 0, 4)], 4)
    program = b.load()
    program(torch.tensor([0, 1, 9, 3], device=home(GPU)))
    with pytest.raises(FuselineError, match="out of range"):
        program.synchronize()
    assert_equal(program(torch.tensor([3, 2, 1, 0], device=home(GPU))), table.flip(0))
    program.synchronize()


# Streams, threads and lifetimes


@pytest.mark.parametrize("initial", [None, torch.arange(1000.0)], ids=["zeros", "values"])
@pytest.mark.hardware("torch.cuda")
def test_reset_follows_queued_calls(initial):
    program, x = accumulator(initial), torch.ones(1000, device=home(GPU))
    start = 0 if initial is None else initial.to(GPU)
    program(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        second = program(x)
    program.reset()
    assert_equal(program(x), start + x)
    assert_equal(second, start + 2 * x)


@pytest.mark.hardware("torch.cuda")
def test_a_call_does_not_wait_and_synchronize_does():
    program, x = triple(), rand(1000)
    program(x)
    keep_busy()
    program(x)
    assert not torch.cuda.current_stream().query()
    program.synchronize()
    assert torch.cuda.current_stream().query()


@pytest.mark.hardware("torch.cuda")
def test_a_new_stream_waits_for_the_previous_call():
    program, x = accumulator(), torch.ones(1000, device=home(GPU))
    outputs = [program(x)]
    default, first, second = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    for slow, quick in ((default, first), (first, second), (second, default)):
        with torch.cuda.stream(slow):
            keep_busy()
            outputs.append(program(x))
        with torch.cuda.stream(quick):
            outputs.append(program(x))
    torch.cuda.synchronize()
    assert [out[0].item() for out in outputs] == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.hardware("torch.cuda")
def test_a_captured_stream_is_refused():
    program, x = triple(), rand(1000)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        y = x + 1
        with pytest.raises(FuselineError, match="being captured"):
            program(y)
    assert_equal(program(x), 3 * x)


def test_sessions_on_threads():
    program = triple("n", max_n=64)

    def work(_):
        session = program.session()
        inputs = [torch.randn(n) for n in range(1, 65)]
        assert_equal(torch.cat([session(x) for x in inputs]), 3 * torch.cat(inputs))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_thread_without_a_context_is_left_without_one():
    program = triple()

    def work():
        program(torch.ones(1000).numpy())
        context = ctypes.c_void_p(1)
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
        return context.value

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() is None


@pytest.mark.hardware("torch.cuda")
def test_freeing_a_program_with_queued_work():
    program, x = triple(), rand(1000)
    program(x)
    keep_busy()
    y = program(x)
    del program
    assert_equal(y, 3 * x)


@pytest.mark.hardware("torch.cuda")
def test_exhausted_memory_names_the_size_and_leaks_nothing():
    b, total = Builder(), torch.cuda.mem_get_info(GPU)[1]
    b.copy(b.output(4), b.input(4))
    b.arena(total // 16)
    b.state(1 << 44)
    # Leaked arenas would soon fill the card, and then the error would name their size.
    for _ in range(20):
        with pytest.raises(FuselineError, match=f"out of memory: {1 << 44} bytes"):
            b.load()


def test_an_absent_device():
    with pytest.raises(FuselineError, match="cuda:99 is not available"):
        resolve_device("cuda:99")


# cuBLASLt


def matrix(buffer, stride, batch_stride=0, transposed=False):
    return {"ref": buffer, "transposed": transposed, "stride": stride, "batch_stride": batch_stride}


def gemm_case(dtype, m, n, k, *, batch=1, bias=False, residual=None, activation="none", **layout):
    """Returns a program, its input and the exact result. `residual` is "apart" or "in place"."""
    flip_a, flip_b = layout.get("transposed", (False, True))
    pad, shift, share_b = (layout.get(key, 0) for key in ("pad", "shift", "share_b"))
    b = Builder()

    def operand(place, count, rows, columns, transposed):
        outer, inner = (columns, rows) if transposed else (rows, columns)
        stored = rand(count, outer, inner + pad, dtype=dtype)
        values = stored[..., :inner].double()
        described = matrix(place(stored), inner + pad, stored[0].numel() * (count > 1), transposed)
        return stored, values.mT if transposed else values, described

    x, left, left_matrix = operand(lambda t: b.staged(t, shift), batch, m, k, flip_a)
    _, right, right_matrix = operand(b.weight, 1 if share_b else batch, k, n, flip_b)
    exact, out = left @ right, b.poisoned((batch, m, n), dtype, shift)
    bias_ref = residual_matrix = None
    if bias:
        values = rand(n, dtype=dtype)
        exact, bias_ref = exact + values, b.weight(values)
    if residual:
        place = (lambda t: b.copy(out, b.weight(t))) if residual == "in place" else b.weight
        _, values, residual_matrix = operand(place, batch, m, n, False)
        exact = exact + values
    sizes = {"dtype": name_of(dtype), "batch": batch, "m": m, "n": n, "k": k}
    epilogue = {"bias": bias_ref, "residual": residual_matrix, "activation": activation}
    b.step("gemm", a=left_matrix, b=right_matrix, out=matrix(out, n, m * n), **sizes, **epilogue)
    b.copy(b.output(batch, m, n, dtype=dtype), out)
    return b.load(), x, ACTIVATIONS[activation](exact)


def check(program, x, exact):
    first = program(x)
    assert_rounded_once(first, exact)
    assert_equal(program(x.clone()), first)


@FLOATS
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("residual", [None, "apart", "in place"])
@pytest.mark.parametrize("bias", [False, True])
def test_gemm_epilogues_are_fused(dtype, bias, residual, activation, capfd):
    check(*gemm_case(dtype, 48, 64, 32, bias=bias, residual=residual, activation=activation))
    assert "fuseline:" not in capfd.readouterr().err


EVERYTHING = {"bias": True, "residual": "apart", "activation": "relu"}
GEMMS = {
    **{
        f"transposed {flips}": ((40, 24, 56), {"transposed": flips})
        for flips in itertools.product([False, True], repeat=2)
    },
    "odd": ((7, 13, 5), EVERYTHING),
    "one row": ((1, 96, 64), EVERYTHING),
    "one column": ((96, 1, 64), EVERYTHING | {"activation": "gelu_tanh"}),
    "padded rows": ((16, 24, 32), EVERYTHING | {"pad": 3}),
    "misaligned": ((16, 24, 32), EVERYTHING | {"shift": 1}),
    "batched": ((16, 24, 32), {"batch": 3}),
    "batched odd": ((5, 7, 3), EVERYTHING | {"batch": 3}),
    "batch stride zero": ((16, 24, 32), EVERYTHING | {"batch": 3, "share_b": True}),
    "long sums": ((16, 32, 32768), {"bias": True}),
    "large": ((1024, 768, 3072), EVERYTHING),
}


@FLOATS
@pytest.mark.parametrize("name", GEMMS)
def test_gemm_shapes(dtype, name):
    sizes, options = GEMMS[name]
    check(*gemm_case(dtype, *sizes, **options))


@FLOATS
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_gemm_with_nothing_to_sum_is_its_epilogue(dtype, activation):
    b = Builder()
    x, bias = rand(6, 10, dtype=dtype), rand(10, dtype=dtype)
    residual, out, empty = b.staged(x), b.poisoned((6, 10), dtype), matrix(b.arena(0), 0)
    sizes = {"dtype": name_of(dtype), "batch": 1, "m": 6, "n": 10, "k": 0}
    epilogue = {"bias": b.weight(bias), "residual": matrix(residual, 10), "activation": activation}
    b.step("gemm", a=empty, b=empty, out=matrix(out, 10), **sizes, **epilogue)
    b.copy(b.output(6, 10, dtype=dtype), out)
    check(b.load(), x, ACTIVATIONS[activation](x.double() + bias))


def test_gemm_with_a_dynamic_size():
    b, w = Builder(max_n=70), rand(16, 8)
    x = b.copy(b.arena(70 * 64), b.input("n", 16), ["n", 64, "*"])
    out = b.arena(70 * 32)
    sizes = {"dtype": "float32", "batch": 1, "m": ["n"], "n": 8, "k": 16}
    operands = {"a": matrix(x, 16), "b": matrix(b.weight(w), 8), "out": matrix(out, 8)}
    b.step("gemm", **sizes, **operands, bias=None, residual=None, activation="none")
    b.copy(b.output("n", 8), out, ["n", 32, "*"])
    program = b.load()
    assert program(rand(0, 16)).shape == (0, 8)
    for x in (rand(n, 16) for n in (1, 70, 33, 1)):
        assert_rounded_once(program(x), x.double() @ w.double())


# cuDNN


def conv_case(dtype, x_shape, w_shape, *, bias=False, residual=None, activation="none", **window):
    """As `gemm_case`, with shapes in NHWC."""
    window = {key: window.get(key, [1, 1]) for key in ("stride", "padding", "dilation")}
    window["groups"] = x_shape[3] // w_shape[3]
    x, w = rand(*x_shape, dtype=dtype), rand(*w_shape, dtype=dtype)
    exact = F.conv2d(x.double().permute(0, 3, 1, 2), w.double().permute(0, 3, 1, 2), **window)
    exact = exact.permute(0, 2, 3, 1)
    b = Builder()
    out = b.poisoned(exact.shape, dtype)
    refs = {"x": b.staged(x), "w": b.weight(w), "out": out, "bias": None, "residual": None}
    if bias:
        values = rand(w_shape[0], dtype=dtype)
        exact, refs["bias"] = exact + values, b.weight(values)
    if residual:
        values = rand(*exact.shape, dtype=dtype)
        exact, refs["residual"] = exact + values, b.weight(values)
    if residual == "in place":
        refs["residual"] = b.copy(out, refs["residual"])
    shapes = {"x_shape": x_shape, "w_shape": w_shape, "out_shape": exact.shape}
    b.step("conv", dtype=name_of(dtype), activation=activation, **refs, **shapes, **window)
    b.copy(b.output(*exact.shape, dtype=dtype), out)
    return b.load(), x, ACTIVATIONS[activation](exact)


CONVS = {
    "3x3": ((2, 14, 12, 64), (32, 3, 3, 64), {}),
    "1x1 strided": ((1, 14, 14, 128), (256, 1, 1, 128), {"stride": [2, 2], "padding": [0, 0]}),
    "three channels": ((1, 32, 32, 3), (16, 7, 7, 3), {"stride": [2, 2], "padding": [3, 3]}),
    "depthwise": ((2, 9, 9, 16), (16, 3, 3, 1), {}),
    "odd groups, dilated": ((1, 9, 11, 6), (10, 3, 2, 3), {"dilation": [2, 3], "stride": [1, 2]}),
}


@FLOATS
@pytest.mark.parametrize("activation", ["none", "relu"])
@pytest.mark.parametrize("residual", [None, "apart", "in place"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("name", CONVS)
def test_conv(dtype, name, bias, residual, activation):
    x_shape, w_shape, window = CONVS[name]
    epilogue = {"bias": bias, "residual": residual, "activation": activation}
    check(*conv_case(dtype, x_shape, w_shape, **epilogue, **window))


@FLOATS
@pytest.mark.parametrize("epilogue", [EVERYTHING, {"bias": True}], ids=["everything", "bias"])
def test_an_ordinary_conv_is_fused(dtype, epilogue, capfd):
    check(*conv_case(dtype, (1, 7, 7, 512), (512, 3, 3, 512), **epilogue))
    assert "fuseline:" not in capfd.readouterr().err


# Both libraries

LIBRARIES = {
    "gemm": lambda dtype: gemm_case(dtype, 48, 64, 32, **EVERYTHING),
    "conv": lambda dtype: conv_case(dtype, (1, 8, 8, 32), (32, 3, 3, 32), **EVERYTHING),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_libraries_without_graphs(library, monkeypatch):
    monkeypatch.setenv("FUSELINE_GRAPHS", "0")
    check(*LIBRARIES[library](torch.float16))


@FLOATS
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_fused_relu_keeps_nans(library, dtype):
    program, x, _ = LIBRARIES[library](dtype)
    assert program(torch.full_like(x, math.nan)).isnan().all()


@pytest.mark.parametrize("library", LIBRARIES)
def test_libraries_load_without_torch_and_exit_cleanly(library, tmp_path):
    program, x, _ = LIBRARIES[library](torch.float16)
    program.save(tmp_path / "program.fuse")
    (tmp_path / "x").write_bytes(x.cpu().numpy().tobytes())
    script = f"""
import sys, numpy
from fuseline import load
program = load("program.fuse")
program(numpy.fromfile("x", "float16").reshape({tuple(x.shape)})).tofile("y")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)
    assert (tmp_path / "y").read_bytes() == program(x).cpu().numpy().tobytes()
    assert_equal(load(tmp_path / "program.fuse")(x), program(x))
