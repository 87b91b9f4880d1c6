"""Buffers and inputs that the model writes to."""

import torch
from torch import nn

from .case import Example, case, net, randn


@case()
def buffers():
    """The value from before the update stays readable, and a returned buffer is a copy."""

    def forward(m, x):
        residual = x - m.level
        m.level.mul_(0.5).add_(x.mean(0))
        m.calls.add_(1)
        return residual, x * m.level, m.level, m.calls * 2

    model = net(forward, level=torch.linspace(1, 4, 37), calls=torch.tensor(5))
    return Example(model, randn((3, 37)))


@case()
def buffers_named_like_arguments():
    def forward(m, k, v):
        m.k[:2] += k
        return m.k * 2, v.mul_(m.v)

    return Example(net(forward, k=torch.zeros(5, 3), v=torch.randn(3)), randn((2, 3), (3,)))


@case(narrow=[torch.float16])
def buffers_of_submodules_reassigned():
    """Export by itself drops these writes. One returns an old value, and one hands it on."""

    def delayed(m, x):
        oldest, m.older, m.old = m.older, m.old, x
        return oldest

    def summed(m, x):
        m.register_buffer("total", m.total + x)
        return m.total

    older, old, total = randn((5,), (5,), (5,))
    parts = {"delay": net(delayed, older=older, old=old), "sum": net(summed, total=total)}
    return Example(net(lambda m, x: (m.delay(x), m.sum(m.sum(x))), **parts), randn((5,)))


@case()
def cache():
    def forward(m, x):
        m.keys.index_copy_(1, m.position, m.project(x))
        m.position.add_(2)
        return (x @ m.keys.mT).softmax(-1), m.keys.mean(1)

    parts = {"keys": torch.zeros(2, 12, 16), "position": torch.arange(2)}
    return Example(net(forward, project=nn.Linear(16, 16), **parts), randn((2, 2, 16)))


@case()
def buffers_read_while_written():
    """Writing each element as it is computed would overwrite others before they are read."""

    def forward(m, x):
        m.square.copy_(m.square.t() + x)
        previous = m.first.clone()
        m.first.copy_(m.second)
        m.second.copy_(previous)
        return m.square * m.first - m.second

    square, first, second = randn((70, 70), (70,), (70,))
    return Example(net(forward, square=square, first=first, second=second), randn((70, 70)))


@case()
def inputs():
    def forward(x, y, window, sample):
        before = x * 2
        x.add_(y).relu_()
        window[:, 1:] = window[:, :-1].clone()
        window[:, 0] = sample
        return before, x, window * 2

    return Example(forward, randn((3, 41), (41,), (2, 60, 5), (2, 5)))


@case()
def intermediates_through_views():
    def forward(x):
        y = x + 1
        before, flat = y * 3, y.view(-1)
        y[1].mul_(2)
        y.t()[2:4].copy_(x[:, :2].t())
        return before, flat - 1

    return Example(forward, randn((4, 7)))


@case((torch.float32,))
def a_state_gated_by_half_of_one_row():
    def forward(m, x):
        gate, rest = m.layer(x).chunk(2, -1)
        m.h.mul_(gate.sigmoid())
        return rest.tanh()

    return Example(net(forward, layer=nn.Linear(64, 64), h=torch.randn(1, 32)), randn((1, 64)))
