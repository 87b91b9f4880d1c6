"""Rotary embeddings between a projection and attention."""

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend

from .case import Example, case, net

HEADS, SIZE, WIDTH = 4, 32, 128


def halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def interleaved(x, cos, sin):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], cos[:, ::2], sin[:, ::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def partial(x, cos, sin):
    return torch.cat([halves(x[..., :16], cos[:, :16], sin[:, :16]), x[..., 16:]], -1)


def in_float32(x, cos, sin):
    return halves(x.float(), cos.float(), sin.float()).to(x.dtype)


def layer(of_queries, of_keys=None, *, shared=1, more=lambda q, k: (), dynamic=False):
    def forward(m, x):
        q, k, v = (y(x).unflatten(-1, (-1, SIZE)).transpose(1, 2) for y in (m.q, m.k, m.v))
        tables = m.cos[: x.shape[1]], m.sin[: x.shape[1]]
        turned = of_queries(q, *tables), (of_keys or of_queries)(k, *tables)
        return attend(*turned, v, enable_gqa=True), *more(q, turned[1])

    angles = torch.rand(64, SIZE) * 6
    layers = {name: nn.Linear(WIDTH, WIDTH // (1 if name == "q" else shared)) for name in "qkv"}
    model, x = net(forward, cos=angles.cos(), sin=angles.sin(), **layers), torch.randn(2, 40, WIDTH)
    if not dynamic:
        return Example(model, (x * 4,))
    dims = ({0: torch.export.Dim("batch", max=3), 1: torch.export.Dim("length", max=64)},)
    return Example(model, (x * 4,), dynamic_shapes=dims, other_args=((torch.randn(3, 7, WIDTH),),))


# Each has a dispatch for its table, one for its product and one for attention.
@case(dispatches=3)
def by_halves():
    return layer(halves)


@case(dispatches=3)
def by_neighbours_with_shared_keys():
    return layer(interleaved, shared=2)


@case(dispatches=3)
def on_half_of_a_head():
    return layer(partial)


@case(dispatches=3)
def widened():
    return layer(in_float32)


@case()
def at_any_size():
    return layer(halves, dynamic=True)


@case()
def with_other_pairs_in_the_keys():
    return layer(halves, interleaved)


@case()
def with_keys_that_are_kept():
    return layer(halves, more=lambda q, k: [k])


@case()
def with_plain_queries_that_are_kept():
    return layer(halves, more=lambda q, k: [q + 1])


def sampler(*, keep=False):
    """A prefix's keys, joined in each of three steps with those of one layer that repeats."""

    def heads(layers, x, start):
        q, k, v = (y(x).unflatten(-1, (-1, SIZE)).transpose(1, 2) for y in layers)
        tables = [y[start : start + x.shape[1]] for y in (cos, sin)]
        return *(halves(y, *(z.to(x) for z in tables)) for y in (q, k)), v

    def forward(m, prefix, x):
        q, *cache = heads(m.prefix, prefix, 0)
        results = [attend(q, *cache)]
        for _ in range(3):
            q, *new = heads(m.step, x, 40)
            cache = [torch.cat(pair, 2) for pair in zip(cache, new, strict=True)]
            x = x + attend(q, *cache).transpose(1, 2).flatten(2)
            results += cache[:1] if keep else []
            cache = [y[:, :, :40] for y in cache]
        return x, *results

    cos, sin = (f(torch.rand(64, SIZE) * 6) for f in (torch.cos, torch.sin))
    layers = [nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in "qkv") for _ in range(2)]
    model = net(forward, prefix=layers[0], step=layers[1])
    return Example(model, (torch.randn(1, 40, WIDTH), torch.randn(1, 24, WIDTH)))


@case((torch.float32, torch.float16))
def in_the_steps_of_a_sampler():
    return sampler()


@case((torch.float32,))
def in_steps_whose_joined_keys_are_kept():
    return sampler(keep=True)


@case()
def by_angles_from_a_sibling_projection():
    def forward(m, x):
        q, k, v = (y(x).unflatten(-1, (-1, SIZE)).transpose(1, 2) for y in (m.q, m.k, m.v))
        angles = m.angles(x).cumsum(1)[:, None] / 8
        return attend(*(halves(y, angles.cos(), angles.sin()) for y in (q, k)), v)

    layers = {name: nn.Linear(WIDTH, WIDTH) for name in "qkv"}
    model = net(forward, angles=nn.Linear(WIDTH, SIZE), **layers)
    return Example(model, (torch.randn(2, 24, WIDTH),))
