"""Instructions that the shared cases use rarely or never, held to the PTX ISA."""

import functools
import math
import re

import pytest
import torch

from tests.cuda.gpu import Module, to_ptx
from tests.cuda.toolchain import ROOT

pytestmark = pytest.mark.xdist_group("cuda emulator")

E4M3 = "{ .reg .b16 h; cvt.rn.satfinite.e4m3x2.f32 h, a, b; cvt.u32.u16 d, h; }"
# Each has the operands a, b and c, in 32 bits, and gives d. In lane 5 of a warp, `lane` is 5.
PTX = [
    ("div.s32 d, a, b;", (-7, 2), -3),
    ("div.s32 d, a, b;", (-(2**31), -1), -(2**31)),
    ("rem.s32 d, a, b;", (-7, 2), -1),
    ("mad.hi.u32 d, a, b, c;", (-1, -1, 1), -1),
    ("add.cc.u32 d, a, b; addc.u32 d, c, c;", (-1, 1, 5), 11),
    ("sub.cc.u32 d, a, b; subc.u32 d, c, a;", (1, 2, 5), 3),
    ("shl.b32 d, a, b;", (1, 32), 0),
    ("shr.s32 d, a, b;", (-8, 40), -1),
    ("shf.l.wrap.b32 d, a, b, c;", (0x12345678, 0x0ABCDEF0, 36), 0xABCDEF01),
    ("shf.r.clamp.b32 d, a, b, c;", (1, 2, 40), 2),
    ("bfe.s32 d, a, b, c;", (0xA50, 4, 8), -0x5B),
    ("bfe.u32 d, a, b, c;", (0xA50, 4, 8), 0xA5),
    ("bfi.b32 d, a, b, c, 4;", (0x12, 0xFFFF, 8), 0xF2FF),
    ("prmt.b32 d, a, b, c;", (0x80332211, 0x77665544, 0xB470), 0xFF447711),
    ("brev.b32 d, a;", (6,), 0x60000000),
    ("popc.b32 d, a;", (-2,), 31),
    ("clz.b32 d, a;", (0,), 32),
    ("dp4a.s32.u32 d, a, b, c;", (0x0201FF, 0x0304FF, 1000), 1000 - 255 + 4 + 6),
    ("dp2a.hi.u32.s32 d, a, b, c;", (0x00020003, 0xFF050000, 1), 1 + 15 - 2),
    ("add.rz.f32 d, a, b;", (1.0, -1e-20), 1 - 2**-24),
    ("fma.rp.f32 d, a, a, b;", (1.0, 1e-20), 1 + 2**-23),
    ("mul.ftz.f32 d, a, b;", (1e-20, 1e-20), 0),
    ("sub.f32 d, a, a;", (math.inf,), 0x7FFFFFFF),
    ("min.f32 d, a, b;", (math.nan, 2.0), 2.0),
    ("max.f32 d, a, b;", (-0.0, 0.0), 0.0),
    ("cvt.rzi.s32.f32 d, a;", (3e9,), 2**31 - 1),
    ("cvt.rmi.s32.f32 d, a;", (-2.5,), -3),
    ("cvt.sat.f32.f32 d, a;", (math.nan,), 0),
    ("cvt.rn.bf16x2.f32 d, a, b;", (1 + 2**-8, 1 + 3 * 2**-8), 0x3F803F82),
    # 17 is a tie between 16 and 18, and 3 * 2 ** -10 one between two subnormals.
    (E4M3, (17.0, -3 * 2**-10), 0x5882),
    (E4M3, (-math.inf, 500.0), 0xFE7E),
    # 1.5 * (1 + 2 ** -7) is a tie, which the tiny addend decides.
    ("fma.rn.bf16x2 d, a, b, c;", (0x3FC03FC0, 0x3F813F81, 0xB0003000), 0x3FC13FC2),
    ("shfl.sync.up.b32 d, lane, a, 0, -1;", (2,), 3),
    ("shfl.sync.up.b32 d, lane, a, 0, -1;", (6,), 5),
    ("shfl.sync.down.b32 d, lane, a, 0x181f, -1;", (2,), 7),
    ("shfl.sync.down.b32 d, lane, a, 0x181f, -1;", (3,), 5),
    ("setp.lt.u32 p, lane, a; vote.sync.ballot.b32 d, !p, -1;", (4,), -16),
    ("elect.sync d|p, -1; selp.b32 d, a, b, p;", (1, 2), 2),
    ("setp.lt.u32 p, lane, a; bar.red.popc.u32 d, 1, 32, p;", (9,), 9),
]

KERNEL = """
extern "C" __global__ void k%d(int* x) {
  int d;
  asm volatile("{ .reg .b32 a, b, c, d, lane; .reg .pred p; mov.b32 a, %%1; mov.b32 b, %%2; "
               "mov.b32 c, %%3; mov.b32 lane, %%%%laneid; %s mov.b32 %%0, d; }"
               : "=r"(d) : "r"(x[0]), "r"(x[1]), "r"(x[2]));
  if (threadIdx.x == 5) x[3] = d;
}
"""

CALLS = """
__device__ __noinline__ double signed_power(double x, int n) { return x < 0 ? -pow(-x, n) : x; }

extern "C" __global__ void calls(double* x) {
  const int t = threadIdx.x;
  x[t] = t % 2 ? sin(x[t] * 1e22) : signed_power(x[t], 3) + signed_power(-x[t], 2);
}

extern "C" __global__ void transpose(short* x) {
  __shared__ __align__(16) short tile[64];
  const int t = threadIdx.x;
  asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.b16 [%0], {%1};"
               :: "l"(tile + t % 8 * 8), "r"(reinterpret_cast<int*>(x)[t]) : "memory");
  __syncwarp();
  reinterpret_cast<int*>(x)[t] = reinterpret_cast<int*>(tile)[t];
}
"""


@functools.cache
def module():
    return Module(to_ptx(CALLS + "".join(KERNEL % (n, x[0]) for n, x in enumerate(PTX))))


def bits(x):
    if isinstance(x, float):
        return torch.tensor(x).view(torch.int32).item()
    return (x + 2**31) % 2**32 - 2**31


@pytest.mark.parametrize("n", range(len(PTX)), ids=[x[0] for x in PTX])
def test_an_instruction(n):
    _, operands, expected = PTX[n]
    x = torch.tensor([*map(bits, operands), 7, 7, 7][:4], dtype=torch.int32)
    module().run(f"k{n}", x)
    assert x[3].item() == bits(expected)


def test_device_functions_in_divergent_lanes():
    """A sine of a large number calls a function of libdevice, which has local memory."""
    x = torch.randn(32, dtype=torch.float64)
    expected = torch.where(x < 0, x**3 - x, x - x**2)
    expected[1::2] = (x[1::2] * 1e22).sin()
    module().run("calls", x)
    torch.testing.assert_close(x, expected, rtol=1e-14, atol=1e-14)


@pytest.mark.parametrize("dtype", ["float", "double"])
def test_every_function_of_the_prelude(dtype):
    names = re.findall(
        r"(?m)^FL_UNARY\((\w+), (\w+)\)", (ROOT / "cuda_kernels/prelude.cuh").read_text()
    )
    suffix = "f" * (dtype == "float")
    body = "".join(f"*x = {name}{suffix}(*x); x += 32;" for _, name in names)
    kernels = Module(
        to_ptx(f'extern "C" __global__ void k({dtype}* x) {{ x += threadIdx.x; {body} }}')
    )
    row = torch.cat([torch.randn(28) * 2, torch.tensor([0, 1e9, -math.inf, math.nan])]).double()
    x = row.to(getattr(torch, dtype)).repeat(len(names), 1)
    expected = [getattr(torch, name.replace("rint", "round"))(row) for name, _ in names]
    kernels.run("k", x)
    limit = 8 * torch.finfo(x.dtype).eps
    assert names
    torch.testing.assert_close(
        x, torch.stack(expected).to(x.dtype), rtol=limit, atol=0, equal_nan=True
    )


def test_a_transposed_store():
    x = torch.arange(64, dtype=torch.int16).view(8, 8)
    expected = x.T.clone()
    module().run("transpose", x)
    assert torch.equal(x, expected)
