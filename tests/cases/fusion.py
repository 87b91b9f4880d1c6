"""What must take one dispatch on every target. test_steps.py counts those that use libraries."""

import torch
import torch.nn.functional as F
from torch import nn

from .case import INF, Example, case, net, randn, trained, weight


@case(dispatches=1)
def pointwise_chain():
    def forward(x, row, column, scalar):
        y = (x * row + column).tanh()
        return F.gelu(y * y - scalar) / (row.cos() + 2) + (-x).sin() * y

    return Example(forward, randn((3, 37, 40), (40,), (37, 1), ()))


@case(dispatches=1)
def add_relu():
    return Example(lambda x, y: (x + y).relu(), randn((2, 5, 9, 7), (2, 5, 9, 7)))


@case(dispatches=1)
def silu_gate():
    def forward(both):
        gate, up = both.chunk(2, dim=-1)
        return F.silu(gate) * up

    return Example(forward, randn((7, 2 * 344)))


@case(dispatches=1)
def rms_norm():
    def forward(m, x):
        wide = x.to(torch.float32)
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return m.gain * wide.to(x.dtype)

    return Example(net(forward, gain=nn.Parameter(torch.randn(1536))), randn((2, 5, 1536)))


@case(dispatches=1)
def residual_layer_norm():
    model = net(lambda m, x, y: m.norm(x + y), norm=trained(nn.LayerNorm(768)))
    return Example(model, randn((1, 197, 768), (1, 197, 768)))


@case(dispatches=1)
def residual_kept_beside_its_layer_norm():
    def forward(m, x, y):
        total = x + y
        return total, m.norm(total)

    return Example(net(forward, norm=trained(nn.LayerNorm(100))), randn((9, 100), (9, 100)))


@case(dispatches=1)
def mask_softmax():
    def forward(scores, bias, keep):
        return (scores * 0.125 + bias).masked_fill(~keep, -INF).softmax(-1)

    keep = torch.ones(33, 197, dtype=torch.bool).tril(50)
    return Example(forward, (*randn((2, 3, 33, 197), (2, 1, 1, 197)), keep))


@case(dispatches=1)
def constants_fold():
    def forward(m, x):
        positions = torch.arange(6, device=x.device)
        return x * (m.a @ m.b).softmax(0) + m.table(positions).mean(0)

    model = net(forward, a=weight(6, 9), b=weight(9, 20), table=nn.Embedding(6, 20))
    return Example(model, randn((6, 20)))


@case(dispatches=1)
def dead_code():
    def forward(m, x):
        m.unused(x).softmax(0)
        return x + 1

    return Example(net(forward, unused=nn.Linear(20, 300)), randn((6, 20)))
