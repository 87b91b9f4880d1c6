"""Random programs. Each maker draws one operation to suit some tensors that already exist."""

import random

import torch
from torch import nn
from torch.nn import functional as F

LENGTHS = (7, 1, 19)  # of the dynamic axis: the example's, the least and the greatest
SIZES = (1, 2, 3, 4, 4, 6, 8, 8, 12, 16, 33)
MOST_ELEMENTS = 20_000
MAKERS = []


def maker(weight):
    return lambda function: MAKERS.extend([function] * weight) or function


class RandomProgram(nn.Module):
    """A step is source text over `v`, the tensors so far, so that a failure can be read."""

    def __init__(self):
        super().__init__()
        self.steps, self.returned = [], []
        self.w, self.shapes = nn.ParameterList(), []

    def forward(self, *inputs):
        v = [*inputs, *self.buffers()]
        for step in self.steps:
            v.append(eval(step, {"torch": torch, "F": F, "v": v, "w": self.w}))
        return tuple(v[n] for n in self.returned)

    def __str__(self):
        first = len(self.shapes) - len(self.steps)
        lines = enumerate(["given"] * first + self.steps)
        listing = [f"v[{n}] = {step}  # {self.shapes[n]}" for n, step in lines]
        return "\n".join([*listing, f"return {self.returned}"])


class Tensor:
    """What a maker knows of an operand. Its text is its name."""

    def __init__(self, number, shapes):
        self.number, self.shape, self.rank = number, shapes[0], len(shapes[0])
        self.static = [d for d in range(self.rank) if len({s[d] for s in shapes}) == 1]
        self.sizes = [n if d in self.static else None for d, n in enumerate(self.shape)]

    def __format__(self, _):
        return f"v[{self.number}]"


class Draw(random.Random):
    def __init__(self, seed, dynamic, mutating):
        super().__init__(seed)
        self.model, self.mutating = RandomProgram(), mutating
        self.generator = torch.Generator().manual_seed(seed)
        a, b, c, d = (self.choice(SIZES[1:-1]) for _ in range(4))
        self.calls = [
            (self.randn(n, b), self.randn(2, n, b), self.randn(2, c, n, d), self.randn(b, b))
            for n in (LENGTHS if dynamic else (a, a))
        ]
        if mutating:
            self.model.register_buffer("small", self.randn(b, b))
            self.model.register_buffer("large", self.randn(2, c, b))
        # Each world follows the program on one call, in float32 and in float64.
        self.worlds = [
            [x.to(dtype, copy=True) for x in (*call, *self.model.buffers())]
            for call in self.calls
            for dtype in (torch.float32, torch.float64)
        ]
        self.tensors, self.unused = [], set()
        while len(self.tensors) < len(self.worlds[0]):
            self._note()
        self.given = list(self.tensors)

    def randn(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def weight(self, *shape, scale=1.0):
        self.model.w.append(nn.Parameter(self.randn(*shape) * scale, requires_grad=False))
        return f"w[{len(self.model.w) - 1}]"

    def operand(self):
        return self.choice(self.tensors[-3:] if self.random() < 0.65 else self.tensors)

    def like(self, x):
        """Something that broadcasts to `x`."""
        fits = [
            y
            for y in self.tensors
            if y.rank <= x.rank and y is not x
            if all(m in (1, n) for m, n in zip(y.sizes[::-1], x.sizes[::-1], strict=False))
        ]
        if fits and self.random() < 0.8:
            return f"{self.choice(fits[-5:])}"
        return self.weight(*(self.choice([1, n or 1, n or 1]) for n in x.sizes))

    def positions(self, size, count):
        """Indices that are known only when the program runs, and that differ if they can."""
        start = f"(v[3][0, 0] > 0).long() * {self.randrange(size)}"
        return f"((torch.arange({count}, device=v[3].device) + {start}) % {size})"

    def _note(self):
        number = len(self.tensors)
        self.tensors.append(Tensor(number, [world[number].shape for world in self.worlds]))
        self.model.shapes.append(self.tensors[-1].sizes)

    def _run(self, step, world):
        weights = [weight.to(world[0].dtype) for weight in self.model.w]
        return eval(step, {"torch": torch, "F": F, "v": world, "w": weights})

    def extend(self):
        """Add one operation, unless it does not apply or it magnifies rounding errors."""
        x = self.operand()
        try:
            step = self.choice(MAKERS)(self, x)
            results = [self._run(step, world) for world in self.worlds]
        except (RuntimeError, IndexError, ValueError, TypeError):
            return
        writes = "_(" in step and "clone" not in step
        if writes or all(map(_is_tame, results[::2], results[1::2])):
            for world, result in zip(self.worlds, results, strict=True):
                world.append(result)
            self.model.steps.append(step)
            self.unused = {n for n in self.unused if f"v[{n}]" not in step} | {len(self.tensors)}
            self._note()


def _is_tame(result, exact):
    if not 0 < result.numel() <= MOST_ELEMENTS or result.dim() > 5:
        return False
    size, error = (x.square().mean().sqrt() for x in (exact, result - exact))
    return 0.03 < size < 30 and error < 5e-7 * size


@torch.no_grad()
def random_program(seed, length, *, dynamic=False, mutating=False):
    """A model, the arguments of several calls, and its `dynamic_shapes`."""
    draw = Draw(seed, dynamic, mutating)
    while len(draw.model.steps) < length:
        draw.extend()
    shared = draw.sample(range(len(draw.tensors)), length // 10)
    draw.model.returned = sorted(draw.unused) + shared
    n = torch.export.Dim("n", max=max(LENGTHS))
    return draw.model, draw.calls, ((({0: n}, {1: n}, {2: n}, None),) if dynamic else None)


def _cut(r, x):
    """A subscript that takes part of one static axis, and the axis."""
    dim = r.choice(x.static)
    start = r.randrange(x.shape[dim])
    stop = r.randint(start + 1, x.shape[dim] + 1)
    start -= r.choice([0, x.shape[dim]])
    return (
        "[" + ":, " * dim + r.choice([f"{start}:{stop}:{r.choice([1, 1, 2, 3])}", f"{start}"]) + "]"
    )


@maker(8)
def view(r, x):
    dim = r.randrange(x.rank)
    size = x.sizes[dim] or 1
    factor = r.choice([n for n in range(1, size + 1) if size % n == 0])
    return f"{x}" + r.choice(
        [
            f".permute({r.sample(range(x.rank), x.rank)})",
            f".transpose({dim}, -1)",
            f".flatten({dim}, {min(dim + 1, x.rank - 1)})",
            f".unflatten({dim}, ({factor}, -1))",
            f".unsqueeze({dim}).expand({[*[-1] * dim, r.randint(1, 3), *[-1] * (x.rank - dim)]})",
            f".flip({dim})",
            f".repeat({[r.randint(1, 2) for _ in x.shape]})",
        ]
    )


@maker(2)
def regroup(r, x):
    if None in x.sizes:
        raise ValueError
    count, shape = x.shape.numel(), []
    for _ in range(r.randint(1, 3)):
        shape.append(r.choice([n for n in range(1, 40) if count % n == 0]))
        count //= shape[-1]
    return f"{x}.reshape({[*shape, count]})"


@maker(3)
def part(r, x):
    return f"{x}{_cut(r, x)}"


@maker(4)
def unary(r, x):
    name = r.choice(["F.relu", "F.silu", "F.gelu", "torch.tanh", "torch.sin", "torch.neg"])
    return r.choice([f"{name}({x})", f"{name}({x})", f"{x} * 0.75 + 0.5"])


@maker(7)
def binary(r, x):
    y = r.like(x)
    return r.choice(
        [
            *(f"{x} + {y}", f"{y} - {x}", f"{x} * {y}", f"torch.maximum({x}, {y})"),
            *(f"{x} / ({y}.abs() + 1)", f"{x} * {y} + {r.like(x)}"),
            f"torch.where({x} > 0, {x} * {y}, {x})",
        ]
    )


@maker(3)
def join(r, x):
    dim = r.randrange(x.rank)
    others = [y for y in r.tensors if y.rank == x.rank and _but(y, dim) == _but(x, dim)]
    parts = ", ".join(f"{y}" for y in [x, *r.choices(others, k=r.randint(1, 3))])
    widths = [r.randint(-1 if n and n > 2 else 0, 2) for n in x.sizes[:-3:-1] for _ in range(2)]
    return r.choice(
        [
            f"torch.cat([{parts}], {dim})",
            f"torch.stack([{x}, -{x}], {dim})",
            f"F.pad({x}, {widths}, value={r.choice([0, 0, 1.5])})",
        ]
    )


def _but(x, dim):
    return x.sizes[:dim] + x.sizes[dim + 1 :]


@maker(5)
def reduction(r, x):
    dims = r.sample(range(x.rank), r.randint(1, min(x.rank, 2)))
    name = r.choice(["sum", "mean", "amax", "amin"])
    return r.choice(
        [
            f"{x}.{name}({dims}, keepdim={r.random() < 0.5})",
            f"{x} + {x}.{name}({dims}, keepdim=True)",
            f"{x}.{r.choice(['softmax', 'log_softmax', 'cumsum'])}({dims[0]})",
        ]
    )


@maker(2)
def norm(r, x):
    name, shape = r.choice(["layer_norm", "rms_norm"]), x.sizes[-r.randint(1, 2) :]
    if min(shape) < 4:
        raise ValueError
    return f"F.{name}({x}, {shape}, {r.weight(*shape)}, eps=0.1)"


@maker(5)
def product(r, x):
    k, n = x.sizes[-1], r.choice(SIZES)
    if k is None or r.random() < 0.4:
        y = r.choice([y for y in r.tensors if y.rank > 1 and k in y.sizes[-2:]])
        return f"{x} @ {y}{'' if y.sizes[-2] == k else '.mT'} * 0.25"
    return f"F.linear({x}, {r.weight(n, k, scale=k**-0.5)}, {r.choice([None, r.weight(n)])})"


def _image(r):
    return r.choice([y for y in r.tensors if y.rank == 4 and 1 in y.static][-3:])


@maker(3)
def convolution(r, _):
    x, size, gap = _image(r), r.randint(1, 3), r.randint(1, 2)
    groups = r.choice([1, 1, 2, x.shape[1]])
    inner, n = x.shape[1] // groups, groups * r.choice([1, 3, 8])
    weight = r.weight(n, inner, size, size, scale=(inner * size * size + 1) ** -0.5)
    stride = (1 if None in x.sizes else r.randint(1, 2), r.randint(1, 2))
    y = f"F.conv2d({x}, {weight}, {r.choice([None, r.weight(n)])}, {stride}, "
    y += f"{size // 2 * gap}, {gap}, {groups})"
    statistics = f"{r.weight(n)}, {r.weight(n)}.abs() + 0.5, {r.weight(n)}, {r.weight(n)}"
    return r.choice([y, f"F.batch_norm({y}, {statistics})"])


@maker(1)
def pool(r, _):
    x, name = _image(r), r.choice(["max_pool2d", "avg_pool2d"])
    if None in x.sizes:
        return f"F.{name}({x}, 3, 1, 1)"
    windows = (
        f"F.{name}({x}, {r.randint(2, 3)}, 2, {r.randint(0, 1)}, ceil_mode={r.random() < 0.5})"
    )
    return r.choice([windows, f"F.adaptive_avg_pool2d({x}, {r.randint(1, 3)})"])


@maker(1)
def attention(r, _):
    q = r.choice([y for y in r.tensors if y.rank in (3, 4) and y.sizes[-1]])
    k, v = r.choices([y for y in r.tensors if y.sizes == q.sizes], k=2)
    return f"F.scaled_dot_product_attention({q}, {k}, {v}, is_causal={r.random() < 0.5})"


@maker(3)
def indexing(r, x):
    dim = r.choice(x.static)
    size = x.shape[dim]
    count = r.randint(1, size)
    some, many = r.positions(size, count), r.positions(size, r.choice(SIZES))
    return r.choice(
        [
            f"{x}.index_select({dim}, {many})",
            f"{x}[{':, ' * dim}{many} - {size}]",
            (
                f"{x}.gather({dim}, {r.positions(size, size)}"
                f".view({[size, *[1] * (x.rank - dim - 1)]}).expand_as({x}))"
            ),
            f"{x}.index_copy({dim}, {some}, {x}.narrow({dim}, 0, {count}).cos())",
        ]
    )


@maker(4)
def write(r, x):
    """To an input, a buffer or a copy. v[3] decides positions, so it is spared."""
    if not r.mutating:
        return f"{x}.clone().mul_({r.like(x)}).relu_()"
    x = r.choice([y for y in r.given if y.number != 3])
    dim, cut = r.choice(x.static), _cut(r, x)
    count = r.randint(1, x.shape[dim])
    new = f"({x} + {r.like(x)}).sin()"
    return f"{x}" + r.choice(
        [
            f".mul_(0.5).add_({r.like(x)}.tanh())",
            f".copy_({x}.flip({dim}))",
            f".copy_({new})",
            f"{cut}.copy_({new}{cut})",
            (
                f".index_copy_({dim}, {r.positions(x.shape[dim], count)}, "
                f"{new}.narrow({dim}, 0, {count}))"
            ),
        ]
    )
