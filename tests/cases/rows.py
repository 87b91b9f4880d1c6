"""Reductions, and the norms and softmax that are built on them."""

import torch
import torch.nn.functional as F
from torch import nn

from .case import INF, NAN, Example, case, net, randn, trained


@case()
def mean():
    def forward(x, one):
        single = x.mean(-1), x.mean(1), x.mean(0, keepdim=True), one.mean(1)
        several = x.mean(), x.mean((2, 3), keepdim=True), x.mean((0, -2))
        return single, several, x.mean(-1, dtype=torch.float32), x.sum(2), x.amax(1)

    return Example(forward, (torch.randn(2, 5, 7, 37) + 1, torch.randn(4, 1)))


@case()
def softmax():
    def forward(x, wide, one):
        axes = x.softmax(-1), x.softmax(1), x.softmax(0), x.mT.softmax(-1)
        return axes, x.softmax(-1, dtype=torch.float32), wide.softmax(-1), one.softmax(-1)

    return Example(forward, (torch.randn(3, 5, 197), torch.randn(9, 64) * 200, torch.randn(4, 1)))


@case()
def special_rows():
    """A row with NaN, with +inf or with nothing but -inf spoils itself and no other."""

    def forward(x):
        return x.softmax(-1), x.mean(-1), x.amax(-1), F.layer_norm(x, (45,))

    x = torch.randn(7, 45) + 1
    x[0, 44], x[1, 3], x[2], x[3, :40] = NAN, INF, -INF, -INF
    return Example(forward, (x,))


@case()
def long_rows():
    """Too long for registers, and for a sum kept in half precision."""

    def forward(m, x, tall):
        return x.softmax(-1), x.mean(-1), m.norm(x), x.mean(), tall.mean(0)

    model = net(forward, norm=trained(nn.LayerNorm(20_011)))
    return Example(model, (torch.randn(3, 20_011) + 4, torch.randn(17_000, 5) + 4))


@case()
def layer_norm():
    def forward(m, x, tokens):
        plain = F.layer_norm(x, (37,), eps=0.1), F.layer_norm(x.mT, (5,))
        return plain, m.last(x), m.two_axes(x), m.no_bias(x), m.hidden(tokens)

    model = net(
        forward,
        last=nn.LayerNorm(37),
        two_axes=nn.LayerNorm((5, 37)),
        no_bias=nn.LayerNorm(37, bias=False),
        hidden=nn.LayerNorm(768, eps=1e-12),
    )
    nn.init.normal_(model.two_axes.weight)
    return Example(trained(model), randn((2, 5, 37), (1, 197, 768)))


@case()
def layer_norm_of_hard_rows():
    """Squares that overflow float16, and a mean that swamps the variance."""
    model = net(lambda m, x, y: (m.norm(x), m.norm(y)), norm=trained(nn.LayerNorm(96)))
    return Example(model, (torch.randn(6, 96) * 900, torch.randn(6, 96) + 50))


@case()
def norms_over_a_middle_axis():
    """Both axes have length 8, so shapes alone do not say which is reduced."""

    def forward(x, gain):
        rms = x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6) * gain
        centred = x - x.mean(1, keepdim=True)
        unit = centred * torch.rsqrt(centred.pow(2).mean(1, keepdim=True) + 1e-5)
        return rms, unit * gain, x - x.mean(-1).unsqueeze(1)

    return Example(forward, randn((2, 8, 8), (8,)))


@case((torch.float32, torch.float16))
def group_norms_after_convolutions():
    """On sm_90 the convolutions take the moments, of one norm each. One image has a large mean."""

    def forward(m, x):
        y = m.first(x)
        z = m.second(F.silu(m.narrow(y))) + y
        return m.wide(z), m.narrow(z)

    convs = {name: nn.Conv2d(64, 64, 1) for name in ("first", "second")}
    model = net(forward, narrow=nn.GroupNorm(32, 64), wide=nn.GroupNorm(4, 64), **convs)
    x = torch.randn(3, 64, 24, 25)
    x[1], x[2] = x[1] + 30, 0
    return Example(trained(model), (x,))


@case((torch.float32, torch.float16))
def norms_and_pools_over_channels_last():
    """The second image has a mean that swamps its variance, and the third is even."""

    def forward(m, x):
        y = m.conv(x)
        return F.silu(m.narrow(y)), m.wide(y), m.instance(y), y.mean((2, 3))

    norms = {"narrow": nn.GroupNorm(8, 40), "wide": nn.GroupNorm(2, 40)}
    model = net(forward, conv=nn.Conv2d(8, 40, 1), instance=nn.InstanceNorm2d(40), **norms)
    x = torch.randn(3, 8, 45, 47)
    x[1], x[2] = x[1] + 30, 0
    return Example(trained(model), (x,))
