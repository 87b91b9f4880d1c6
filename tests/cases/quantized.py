"""Linear layers with quantised weights. The oracle has the same weights, dequantised."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from .case import Example, case, net, randn

# Depths of whole groups, of whole groups for int4 alone, with a part group, and of less than one.
SHAPES = [(256, 136), (1024, 67), (96, 33), (203, 19), (7, 1)]


@torch.no_grad()
def uneven(layer):
    """Neighbouring groups get different scales and offsets, so that taking the wrong one shows."""
    for group in layer.weight.split(32, dim=1):
        group.mul_(torch.rand(len(group), 1) * 2).add_(torch.randn(len(group), 1) / 50)
    layer.weight[1:2, :64] = 0  # a group with no range to divide by
    layer.weight[2:3, :64] = 0.25
    return layer


@case(quantize="int8")
@case(quantize="int4")
@case((torch.float32,), quantize="fp8")
def linear():
    def forward(m, *inputs):
        return [layer(x) for layer, x in zip([*m.layers] * 3, inputs, strict=True)]

    layers = nn.ModuleList(uneven(nn.Linear(*shape, bias=shape[0] != 96)) for shape in SHAPES)
    inputs = randn(*((rows, depth) for rows in (1, 5, 200) for depth, _ in SHAPES))
    return Example(net(forward, layers=layers), inputs)


@case((torch.float32,), narrow=(torch.bfloat16,), quantize="int8")
@case((torch.float32,), narrow=(torch.float16,), quantize="int4")
def gated_block_of_any_rows():
    """One copy of each weight serves every count of rows, under a prologue and epilogues."""

    def forward(m, x):
        y = m.norm(x)
        return x + m.down(F.silu(m.gate(y)) * m.up(y))

    shapes = {"gate": (128, 352), "up": (128, 352), "down": (352, 128)}
    layers = {name: uneven(nn.Linear(*shape, bias=False)) for name, shape in shapes.items()}
    return Example(
        net(forward, norm=nn.RMSNorm(128, eps=1e-6), **layers),
        randn((5, 128)),
        dynamic_shapes=({0: Dim("rows", max=200)},),
        other_args=(randn((1, 128)), randn((200, 128))),
    )


@case((torch.float32,), quantize="int8")
def readers_with_more_heads():
    def forward(m, x, z):
        a, b, z = (y.unflatten(-1, (-1, 16)) for y in (m.a(x), m.b(x * 2), z))
        return torch.cat([z, F.rms_norm(a, (16,))], 1), F.pad(F.rms_norm(b, (16,)), (0, 0, 0, 1))

    return Example(net(forward, a=nn.Linear(64, 32), b=nn.Linear(64, 32)), randn((4, 64), (4, 32)))


@case((torch.float32,), quantize="int8")
@case((torch.bfloat16,), quantize="int4")
@case((torch.float16,), quantize="fp8")
def tied_embedding():
    """The embedding reads the rows of the quantised head."""

    def forward(m, ids):
        x = m.embedding(ids)
        return x, m.head(x.tanh())

    model = net(forward, embedding=nn.Embedding(211, 160), head=uneven(nn.Linear(160, 211)))
    model.embedding.weight = model.head.weight
    return Example(model, (torch.randint(0, 211, (2, 9)),))
