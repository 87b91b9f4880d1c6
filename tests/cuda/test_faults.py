"""Each of the emulator's checks passes a kernel that is right, and catches a planted fault."""

import functools

import pytest
import torch

from tests.cuda.gpu import Fault, Module, call, made_by, on_device, to_ptx
from tests.cuda.toolchain import ARCH, HERE, ROOT
from tests.harness import run_python

pytestmark = pytest.mark.xdist_group("cuda emulator")  # One worker waits for the build.

RACE = "shared-memory race: it "
STUCK = "deadlock or divergent barrier: .*"

# By kernel: for `fault` from 1, the thread that is named and the cause.
FAULTS = {
    "global_access": [
        (63, "out-of-bounds global read of 4 bytes at offset 256 of an allocation of 256 bytes"),
        (0, "out-of-bounds global write of 4 bytes at offset -4"),
        (5, "misaligned global read of 4 bytes at offset 22"),
    ],
    "shared_access": [
        (63, "out-of-bounds shared write of 4 bytes"),
        (63, "out-of-bounds shared write of 4 bytes"),
        (9, "misaligned shared read of 8 bytes"),
    ],
    "local_access": [(7, "out-of-bounds local read of 4 bytes at offset 32 of 32")],
    "exchange": [
        (32, RACE + r"writes .* thread \(0, 0, 0\) read at `ld.* no barrier between"),
        (0, RACE + r"reads .* thread \(32, 0, 0\) wrote at `st.* no barrier between"),
        (32, RACE + r"writes .* thread \(0, 0, 0\) wrote at `st.* no barrier between"),
        (0, RACE + r"reads .* thread \(1, 0, 0\) wrote at `st.* no barrier between"),
    ],
    "bytes": [(0, RACE + r"writes .* thread \(1, 0, 0\) read")],
    "barriers": [
        (0, STUCK + r"thread \(40, 0, 0\) has exited"),
        (32, r"divergent barrier: thread \(0, 0, 0\) waits at `bar.sync 0`"),
        (0, STUCK + r"thread \(7, 0, 0\) waits at `bar.warp.sync"),
        (48, "the thread is not in its own mask of members"),
    ],
    "copies": [
        (0, RACE + r"reads .* thread \(0, 0, 0\) is copying to .* has not waited"),
        (32, RACE + r"reads .* thread \(33, 0, 0\) wrote .* no barrier after its wait"),
        (0, RACE + r"writes .* thread \(0, 0, 0\) is copying to .* has not waited"),
    ],
    "bulk_copies": [
        (0, RACE + "reads .* a bulk copy wrote .* no wait for its mbarrier"),
        (0, STUCK),
        (32, "the mbarrier is not initialised"),
        (0, RACE + r"writes .* thread \(1, 0, 0\) read"),
    ],
    "clusters": [
        (32, RACE + r"reads .* thread \(32, 0, 0\) of block \(0, 0, 0\) wrote"),
        (32, r"the block has exited while thread .* of block \(1, 0, 0\) may still use its shared"),
        (0, r"it uses the shared memory of block \(1, 0, 0\), which may not have started"),
        (0, r"the block has exited while thread .* of block \(0, 0, 0\) may still use its shared"),
    ],
}

PRODUCT_FAULTS = [
    "has a 128-byte swizzle, whose pattern must start at a multiple of 1024",
    RACE + "reads .* wrote at `cp.async.* no fence.proxy.async between",
    RACE + "reads .* wrote at `st.* no fence.proxy.async between",
    RACE + "reads .* no barrier",
    "there is no wgmma.fence",
    RACE + "writes .* warpgroup 0 still reads at `wgmma",
    "it touches an accumulator of a wgmma that has not been waited for",
    "there is no wgmma.fence",
]


@functools.cache
def module(name="faults", head=""):
    return Module(to_ptx(head + (HERE / "kernels" / f"{name}.cuh").read_text()))


def run(kernel, fault):
    grid = 2 if kernel == "clusters" else 1
    module().run(kernel, torch.arange(64.0), fault, grid=grid, block=64, shared=256)


@pytest.mark.parametrize(
    ("kernel", "fault"), [(name, n + 1) for name, x in FAULTS.items() for n in range(len(x))]
)
def test_a_fault_is_named_with_its_place(kernel, fault):
    run(kernel, 0)
    thread, cause = FAULTS[kernel][fault - 1]
    place = rf"kernel {kernel}, block \(\d, 0, 0\), thread \({thread}, 0, 0\), at `.*\): "
    with pytest.raises(Fault, match=place + cause):
        run(kernel, fault)


def test_fresh_memory_is_poison_and_has_only_its_declared_alignment():
    x = torch.zeros(3)
    with on_device(x, upload=False) as address:
        module().launch("peek", address, block=1, shared=4)
    assert x[0].isnan() and x[1] == 128 and x[2].isnan() and address % 512 == 256


def multiply(pitch, fault=0, dtype=torch.float16):
    a, b = (torch.randint(-8, 9, (rows, 64)).to(dtype) for rows in (64, 16))
    c = torch.zeros(64, 16)
    kernels = module("warpgroup", f'#define TYPE "{"f16" if dtype is torch.float16 else "bf16"}"\n')
    kernels.run("product", c, a, b, pitch, fault, block=128, shared=11 << 10)
    return c, a.float() @ b.float().T


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("pitch", [16, 32, 64, 128])
def test_wgmma_with_each_swizzle(pitch, dtype):
    assert torch.equal(*multiply(pitch, dtype=dtype))


@pytest.mark.parametrize(("fault", "cause"), list(enumerate(PRODUCT_FAULTS, 1)))
def test_a_fault_with_wgmma(fault, cause):
    with pytest.raises(Fault, match=f"kernel product, block .*, thread .*{cause}"):
        multiply(128, fault)


def chain(*links):
    """Launches (to, early, order, dependent) on four numbers, of which the first is constant."""
    with on_device(x := torch.tensor([7.0, 0, 0, 0])) as address:
        for to, early, order, dependent in links:
            arguments = address + 4 * to, address + 4 * early, order
            module().launch("link", *arguments, block=1, dependent=dependent)
    return x.tolist()


@pytest.mark.parametrize(
    "middle", [(2, 0, 1, True), (2, 0, 0, False)], ids=["waits first", "not dependent"]
)
def test_a_kernel_that_is_over_may_be_read_early(middle):
    assert chain((1, 0, 0, False), middle, (3, 1, 0, True)) == [7, 7, 7, 7]


@pytest.mark.parametrize(
    ("links", "cause"),
    [
        ([(2, 1, 0, True)], "reads offset 4 .* before griddepcontrol.wait, and kernel link"),
        ([(2, 0, 0, True), (3, 1, 0, True)], "reads offset 4 .* before griddepcontrol.wait"),
        ([(2, 0, 2, True)], "writes global memory before griddepcontrol.wait"),
        ([(2, 0, 3, True)], "no thread reaches griddepcontrol.wait"),
    ],
)
def test_a_hazard_of_dependent_launch(links, cause):
    with pytest.raises(Fault, match=f"kernel link.*dependent launch: .*{cause}"):
        chain((1, 0, 0, False), *links)


def test_a_load_that_promises_a_constant_is_early_wherever_it_stands():
    with on_device(torch.zeros(3)) as x:
        module().launch("link", x + 4, x, 0, block=1)
        module().launch("read_as_constant", x + 8, x, block=1, dependent=True)
        module().launch("link", x + 4, x, 0, block=1)
        with pytest.raises(Fault, match="a load that ptxas may move before griddepcontrol"):
            module().launch("read_as_constant", x + 8, x + 4, block=1, dependent=True)


@pytest.mark.parametrize(
    ("kernel", "options", "cause"),
    [
        ("peek", {"block": 1025}, r"blocks of \(1025, 1, 1\) threads"),
        ("peek", {"grid": 0}, r"a grid of \(0, 1, 1\)"),
        ("clusters", {"grid": 3}, r"clusters of \(2, 1, 1\) in a grid of \(3, 1, 1\)"),
        ("link", {"shared": 49153, "opt_in": False}, "49153 bytes .* is allowed 49152"),
        ("peek", {"shared": 232449}, "at most 232448 bytes"),
    ],
)
def test_the_limits_of_a_launch(kernel, options, cause):
    with pytest.raises(Fault, match=cause):
        module().launch(kernel, 0, 0, 0, **options)


def test_an_earlier_card_refuses_a_later_ones_module(monkeypatch):
    monkeypatch.setenv(ARCH, "sm_80")
    with pytest.raises(Fault, match="for another device"):
        Module(to_ptx(""))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("brkpt;", "`brkpt`.* does not know the instruction brkpt"),
        ("{ .reg .b32 r; add.sat.s32 r, r, r; }", "does not know the modifier .sat"),
        ("{ .reg .b32 r; mov.u32 r, %clock; }", "`%clock` is no known name"),
        ("again: bra again;", "the loop does not seem to end"),
    ],
)
def test_nothing_unknown_is_ignored_and_nothing_hangs(text, cause):
    source = f'extern "C" __global__ void k() {{ asm volatile("{text}" ::); }}'
    with pytest.raises(Fault, match=f"kernel k.*{cause}"):
        Module(to_ptx(source)).launch("k", block=1)


def test_a_copy_out_of_bounds_and_a_missing_context():
    module()
    with pytest.raises(Fault, match="out-of-bounds copy of 4 bytes at address 0x0"):
        call("cuMemsetD8Async", None, 0, 4, None)
    call("cuCtxSetCurrent", None)
    with pytest.raises(Fault, match="no current context"):
        made_by("cuMemAlloc_v2", 4)
    call("cuCtxSetCurrent", made_by("cuDevicePrimaryCtxRetain", 0))


def test_it_is_no_device_until_it_is_installed():
    script = """
import fuseline
from tests.cuda.gpu import Module, to_ptx
Module(to_ptx(""))
print(fuseline.devices())
"""
    assert run_python("-c", script, cwd=ROOT) == run_python(
        "-c", "import fuseline; print(fuseline.devices())"
    )
