"""Views, and the operators that only move data."""

import torch
import torch.nn.functional as F
from torch import nn

from .case import AS_WRITTEN, Example, case, net, randn


@case(dispatches=1)
def views_cost_no_dispatch():
    def forward(x, y):
        x = x.view(6, 20).t().reshape(4, 5, 6).transpose(0, 2).contiguous()[1:, :, ::2]
        x = x.unsqueeze(0).expand(3, -1, -1, -1).flatten(1).detach().to(y.dtype)
        x = F.dropout(torch.ops.aten.alias(x), 0.5, training=False)
        return x.split(25, dim=1)[1] + y

    return Example(forward, randn((2, 3, 20), (25,)))


@case()
def views_as_outputs():
    def forward(x):
        y = x * 2
        order = x.permute(2, 0, 1), x.mT.reshape(4, -1), x[0].t(), x[:, :1].expand(2, 4, 8)
        parts = x[..., -6::2], x[:, -4:-1], x[:, 3:99], x[:, 4:2], x[-1, :, 3], x[:1].squeeze(0)
        return order, parts, x.chunk(3, dim=-1), x.unbind(0), (x, y, y, y.flatten(-2), y[1])

    return Example(forward, randn((2, 5, 8)))


@case()
def cat():
    def forward(x, y, unset, nothing):
        return (
            torch.cat([x, -x, x]),
            torch.cat([x[:, :1], x * 2], dim=1),
            torch.cat([y, x, y.relu()], dim=-1) + 1,
            torch.cat([x.mT, y.mT], dim=1).softmax(1),
            torch.cat([torch.cat([x, y], -1)[..., 3:], y], -1),
            torch.cat([unset, x], dim=-2),
            torch.cat([x, nothing, -x], dim=1),
            torch.stack([x, x + 1], dim=-1),
        )

    return Example(forward, randn((2, 5, 8), (2, 5, 3), (0,), (2, 0, 8)))


@case()
def embedding():
    def forward(m, ids, short_ids, table):
        scalar, shifted = ids[0, 0], m.odd(ids + 1)
        return m.wide(ids), m.odd(short_ids), m.odd(scalar), shifted, F.embedding(ids, table)

    model = net(forward, wide=nn.Embedding(50, 64), odd=nn.Embedding(51, 5, padding_idx=0))
    ids = torch.randint(0, 50, (2, 197))
    ids[0, :2] = torch.tensor([49, 0])
    return Example(model, (ids, ids[1, :9].int(), torch.randn(50, 3)))


@case()
def index_copy():
    def forward(x, index, rows, columns):
        y = x * 2
        copied = x.index_copy(1, index, rows), x.index_copy(-1, index, columns)
        return copied, y.index_copy(1, index[:1], rows[:, :1] + 1) + y

    x, rows, columns = randn((2, 9, 16), (2, 3, 16), (2, 9, 3))
    return Example(forward, (x, torch.randperm(9)[:3], rows, columns))


@case()
def gathers():
    def forward(x, index):
        return x.gather(1, index), x.index_select(1, index[0]), x[:, index[1] - 11], x[0][index]

    return Example(forward, (torch.randn(4, 11), torch.randint(0, 11, (4, 6))))


@case(AS_WRITTEN)
def moving_integers_and_booleans():
    def forward(big, flags, index):
        return [
            (x.t().reshape(-1)[3::2], torch.cat([x, x[:, :2]], 1), x.index_copy(0, index, x[:2]))
            for x in (big, big.to(torch.int16), flags)
        ]

    big = torch.randint(-(2**62), 2**62, (5, 7))
    return Example(forward, (big, torch.rand(5, 7) > 0.5, torch.randperm(5)[:2]))
