"""Pointwise operators: their arguments, broadcasting, special values and type promotion."""

import torch
import torch.nn.functional as F

from .case import AS_WRITTEN, INF, NAN, Example, case, randn


@case()
def unary():
    def forward(x, positive):
        return {
            "neg": -x,
            "relu": x.relu(),
            "sin": x.sin(),
            "cos": x.cos(),
            "tanh": x.tanh(),
            "exp": x.exp(),
            "sigmoid": x.sigmoid(),
            "silu": F.silu(x),
            "gelu": F.gelu(x),
            "gelu_tanh": F.gelu(x, approximate="tanh"),
            "rsqrt": positive.rsqrt(),
            "sqrt": positive.sqrt(),
        }

    return Example(forward, (torch.randn(3, 197) * 2, torch.rand(5, 67) * 9 + 0.01))


@case()
def extreme_arguments():
    """Where a cheap approximation goes wrong: far from zero, or very near it."""

    def forward(angle, large, small):
        far = large.tanh(), large.sigmoid(), F.silu(large), F.gelu(large, approximate="tanh")
        return angle.sin(), angle.cos(), far, small.tanh(), small.sin(), F.gelu(small)

    return Example(forward, (torch.randn(301) * 8e3, torch.randn(301) * 90, torch.randn(301) / 1e3))


@case()
def binary():
    def forward(x, y):
        return (
            (x + y, x - y, x * y, x / y),
            (x + 1.5, x - 2, x * -0.3, x / 3, 2.5 - x, 2 / y),
            (torch.add(x, y, alpha=-2.5), torch.sub(x, y, alpha=3), torch.rsub(x, y, alpha=0.5)),
        )

    return Example(forward, (torch.randn(7, 33), torch.rand(7, 33) + 0.5))


@case()
def powers():
    def forward(x, positive):
        whole = x**0, x**1, x**2, x**3.0, x**5, positive**-1, positive**-2
        return whole, positive**0.5, positive**-0.5, x**1.7, positive**x, 2.0**x

    return Example(forward, (torch.randn(5, 41), torch.rand(5, 41) * 2 + 0.5))


@case()
def broadcasting():
    def forward(x, row, column, channel, one):
        return x + row, x * column, x - channel, row * column + channel, x * one, one - row

    return Example(forward, randn((2, 3, 5, 24), (24,), (5, 1), (1, 3, 1, 1), (1,)))


@case()
def large():
    """Many blocks or tasks, with a tail that fills no vector."""
    return Example(lambda x, y, z: (x * y + 1, z.relu()), randn((517, 264), (264,), (300_007,)))


@case()
def zero_dimensional_and_empty():
    def forward(gain, count, x, empty):
        scalars = gain * count, -gain, gain.sum(-1), gain.softmax(0)
        return scalars, x * gain, empty + 1, empty * x[0], empty.softmax(-1), empty.sum(0)

    return Example(forward, (torch.rand(()) + 1, torch.tensor(3), *randn((2, 5), (0, 5))))


@case()
def nan_and_infinity():
    def forward(x, y):
        unary = x.relu(), x.tanh(), x.sin(), x.rsqrt(), x.exp(), x.sigmoid(), x**2
        bounds = x.clamp(-1.0, 1.0), torch.maximum(x, y), torch.minimum(y, x)
        return unary, bounds, (x + y, x - x, x * 0, x / y), (x == x, x != x, x < y, x >= y)

    x, y = torch.randn(4, 19), torch.rand(4, 19) + 1
    x[0, :6] = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1.0])
    y[0, :6] = torch.tensor([1.0, -INF, -INF, 0.0, 1.0, -0.0])
    x[3, 18] = y[2, 9] = NAN
    return Example(forward, (x, y))


@case()
def full():
    def forward(x):
        like = {"dtype": x.dtype, "device": x.device}
        return (
            torch.full((3, 5), 0.1, **like),
            torch.full((), -INF, **like),
            torch.full((4,), 2**40, device=x.device),
            torch.full((2, 1), True, device=x.device),
            x + torch.full((7,), 2.5, **like),
            torch.full_like(x, 3) - torch.ones_like(x) * x + torch.zeros_like(x),
            x * torch.arange(2, 23, 3, device=x.device),
        )

    return Example(forward, randn((3, 7)))


@case(AS_WRITTEN)
def integers():
    """Values that a float cannot hold stay exact, and narrow types wrap."""

    def forward(big, i32, i16, i8, u8):
        wide = big + 1, big - i32, big * 3, -big, big.relu(), i32**2, torch.add(big, i32, alpha=2)
        narrow = i16 * i16, i8 + i8, -i8, u8 + 200, u8 - 7, u8 * u8
        return wide, narrow, i32 / 7, i32.sum(), u8.sum(0), big > i32

    def values(low, high, dtype):
        return torch.randint(low, high, (3, 37), dtype=dtype)

    wide = values(-(2**60), 2**60, torch.int64), values(-30_000, 30_000, torch.int32)
    narrow = values(-999, 999, torch.int16), values(-128, 128, torch.int8)
    return Example(forward, (*wide, *narrow, values(0, 256, torch.uint8)))


@case()
def booleans():
    def forward(a, b, x):
        logic = a & b, a | b, ~a, a + b, a * b, a == b, x > 0, x.bool()
        return logic, a * x, a + 1, a.sum(1), torch.where(a, x, -x), x.masked_fill(b, -2.0)

    return Example(forward, (torch.rand(5, 21) > 0.5, torch.rand(21) > 0.5, torch.randn(5, 21)))


@case(AS_WRITTEN)
def type_promotion():
    def forward(f32, f16, bf16, i64, i32, u8, scalar):
        floats = f32 + f16, f16 * bf16, f16 * i32, bf16 / 3, f16 * scalar, i32 * scalar
        integers = i64 + i32, i32 + u8, i32 + 1, i32 + 1.0, i64 / u8, i32.sin(), u8**0.5
        return floats, integers, torch.cat([f16, f32]), torch.cat([i32, i64])

    x, n = torch.randn(29), torch.randint(1, 99, (29,))
    floats = x, x.flip(0).half(), x.roll(3).bfloat16()
    return Example(forward, (*floats, n, n.roll(1).int(), n.roll(2).byte(), torch.tensor(0.37)))


@case(AS_WRITTEN)
def casts_round():
    """A cast that the model writes loses what its type cannot hold, even inside one kernel."""

    def forward(x, n):
        lost = [(x - x.to(t).float()) * 256 for t in (torch.float16, torch.bfloat16, torch.int32)]
        return lost, (x * 4096).half(), x.bfloat16(), x.long(), n.to(torch.int8), n.bfloat16()

    return Example(forward, (torch.randn(3, 43) * 20, torch.randint(-9999, 9999, (43,))))


@case(AS_WRITTEN)
def constants_that_compare_equal():
    """0.0 and -0.0, or 1 and 1.0, are not common subexpressions."""

    def forward(x, n):
        return 1 / (x * 0.0), 1 / (x * -0.0), n + 1, n + 1.0

    return Example(forward, (torch.randn(9), torch.tensor([4, -1, 2**24])))


@case((torch.float32,))
def special_functions():
    """Each range is an output of its own, so that a large one hides no error in another."""

    def forward(x, edges):
        ranges = x * 1e-3, 1 + x * 1e-3, 2 + x * 1e-3, x + 2, x * 8, x * 20 + 21, x * 1e6
        gammas = [*(y.lgamma() for y in (*ranges, edges)), (x + 3).digamma(), (x * 30).digamma()]
        chances = x.abs(), x.abs() * 1e-30, 1 - x.abs() * 1e-4, edges
        inverses = [*map(torch.special.ndtri, chances), *(y.erfinv() for y in (x, x * 1e-9, edges))]
        tails = torch.special.erfcx, torch.special.log_ndtr
        tails = [f(y) for f in tails for y in (x * 3, x + 4, x * 50 + 60, -x.abs() * 5, edges)]
        return gammas, inverses, tails, edges.digamma(), edges.angle()

    edges = torch.tensor([0.0, -0.0, 1, -1, 2, -2, 0.5, INF, -INF, NAN])
    return Example(forward, (torch.rand(200) * 2 - 1, edges))


@case((torch.float32,))
def modified_bessel_functions():
    def forward(x, edges):
        special = torch.special
        kinds = special.i0, special.i1, special.i0e, special.i1e
        return [f(y) for f in kinds for y in (x * 1e-3, x * 3, x + 10, x * 80, edges)]

    return Example(forward, (torch.rand(200) * 2 - 1, torch.tensor([0, 200, INF, -INF, NAN])))
