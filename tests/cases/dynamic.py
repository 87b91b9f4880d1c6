"""Sizes that change between calls, down to 1 and up to their bounds."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from .case import Example, case, net, randn, trained
from .conv import Block


def sized(model, inputs, dynamic_shapes, first, *others):
    other_args = tuple(inputs(*sizes) for sizes in others)
    return Example(model, inputs(*first), dynamic_shapes=dynamic_shapes, other_args=other_args)


@case()
def loops():
    def forward(x, row):
        moved = x.t().reshape(-1), torch.cat([x, -x], dim=1), x[:, -1], x[:, ::2]
        counted = x / x.shape[1], x + torch.arange(x.shape[1], device=x.device)
        return (x * row).relu(), x.softmax(-1), x.mean(0), x.mean(1), moved, counted

    def inputs(rows, columns):
        return torch.randn(rows, columns) + 1, torch.randn(columns)

    rows, columns = Dim.DYNAMIC(max=40), Dim.DYNAMIC(max=1500)
    shapes = {0: rows, 1: columns}, {0: columns}
    return sized(forward, inputs, shapes, (4, 24), (1, 1), (40, 1500), (3, 197), (1, 8))


@case()
def transformer_layer():
    def forward(m, ids):
        batch, length = ids.shape
        x = m.tokens(ids) + m.positions(torch.arange(length, device=ids.device))
        q, k, v = m.qkv(m.norm(x)).view(batch, length, 3, 2, 32).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + m.out(mixed.transpose(1, 2).reshape(batch, length, 64))

    model = net(
        forward,
        tokens=nn.Embedding(50, 64),
        positions=nn.Embedding(200, 64),
        norm=trained(nn.LayerNorm(64)),
        qkv=nn.Linear(64, 192),
        out=nn.Linear(64, 64),
    )
    shapes = ({0: Dim("batch", max=3), 1: Dim("length", max=200)},)
    sizes = (2, 9), (1, 1), (3, 200), (1, 67), (3, 1)
    return sized(model, lambda *size: (torch.randint(0, 50, size),), shapes, *sizes)


@case((torch.float32,))
def written_attention():
    def forward(q, k, v):
        future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
        return (q @ k.mT / 4).masked_fill(future, -torch.inf).softmax(-1) @ v

    def inputs(batch, queries, keys):
        return randn((batch, 2, queries, 16), *[(batch, 2, keys, 16)] * 2)

    batch, queries, keys = Dim("batch", max=3), Dim("queries", max=70), Dim("keys", max=90)
    shapes = tuple({0: batch, 2: length} for length in (queries, keys, keys))
    return sized(forward, inputs, shapes, (2, 9, 11), (1, 1, 90), (3, 70, 1), (3, 70, 90))


@case((torch.float32,))
def image_size():
    shapes = ({2: Dim("height", max=30), 3: Dim("width", max=30)},)
    sizes = (8, 9), (1, 1), (30, 29), (2, 17)
    return sized(trained(Block(32)), lambda *size: randn((1, 32, *size)), shapes, *sizes)


@case()
def matmul():
    m, k, n = (Dim(name, max=150) for name in "mkn")
    shapes = {0: m, 1: k}, {0: k, 1: n}
    sizes = (16, 32, 24), (1, 150, 9), (150, 1, 150), (37, 61, 1), (128, 128, 128)
    return sized(lambda a, b: a @ b, lambda m, k, n: randn((m, k), (k, n)), shapes, *sizes)


@case()
def convolution_batch():
    features = nn.Conv2d(3, 16, 3, stride=2), Block(16), nn.MaxPool2d(2)
    model = trained(
        nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 9))
    )
    shapes = ({0: Dim("batch", max=6)},)
    return sized(model, lambda batch: randn((batch, 3, 17, 19)), shapes, (2,), (1,), (6,))


@case((torch.float32,))
def derived_size():
    def forward(x, pairs):
        return x + pairs[1:].view(-1, 2).mean(1)

    n = Dim("n", max=99)
    shapes = {0: n}, {0: 2 * n + 1}
    return sized(forward, lambda n: randn((n,), (2 * n + 1,)), shapes, (5,), (1,), (99,))


@case((torch.float32,))
def example_of_size_one():
    """torch.export alone would fix the size at 1."""
    model = net(lambda m, x: m.fc(x).softmax(-1), fc=nn.Linear(12, 7))
    shapes = ({0: Dim("batch", max=8)},)
    return sized(model, lambda batch: randn((batch, 12)), shapes, (1,), (8,), (3,))


@case()
def many_rows_from_a_product_of_one():
    """Its reader takes two columns for a point, but the number of its points is not fixed."""

    def forward(m, x, z):
        y = m.linear(x)
        return z * y[:, :16] + y[:, 16:32]

    model, shapes = net(forward, linear=nn.Linear(64, 256)), (None, {0: Dim("rows", max=8)})
    return sized(model, lambda rows: randn((1, 64), (rows, 16)), shapes, (4,), (1,), (8,))


@case((torch.float32,))
def branches_on_a_size_of_one():
    """Export follows only the branches for sizes above 1."""

    def forward(m, x):
        rows, columns = x.shape
        m.calls.add_(1)
        if rows > 1:
            return (x - x.mean(0)) * m.calls
        return x.softmax(-1) if columns != 1 else x + m.calls

    model, shapes = net(forward, calls=torch.zeros(())), ({0: Dim("m", max=6), 1: Dim("n", max=9)},)
    return sized(model, lambda *size: randn(size), shapes, (4, 5), (1, 7), (3, 1), (1, 1), (6, 9))


@case((torch.float32,))
def numbers_from_sizes_and_data():
    def forward(x, gain):
        n = x.shape[1]
        ordered = x.sort().values, x.cumsum(-1), F.interpolate(x[None], scale_factor=1.5)
        return x * n**-0.5, x / (n / 3), x * gain.item(), x[:, : math.floor(n / 2)], ordered

    shapes = {1: Dim.AUTO(min=6, max=150)}, None
    return sized(forward, lambda n: randn((2, n), ()), shapes, (12,), (6,), (150,), (33,))


@case((torch.float32,))
def slices_that_export_took_for_long_enough():
    def forward(x):
        return x[-2:].mean(0), x[:2] * 2, x.squeeze(0).sum(-1).sum()

    shapes = ({0: Dim.AUTO(max=9)},)
    return sized(forward, lambda n: randn((n, 4)), shapes, (5,), (1,), (2,), (9,))


@case((torch.float32,))
def sizes_that_are_products_of_differences():
    def forward(m, x):
        return m.norm(m.conv(x)), m.conv(x[:, :, 1:]), x.diagonal(0, 2, 3) * 2

    model = trained(net(forward, conv=nn.Conv2d(2, 4, 3), norm=nn.GroupNorm(2, 4)))
    shapes = ({2: Dim.AUTO(min=6, max=20), 3: Dim.AUTO(min=6, max=12)},)
    return sized(model, lambda *size: randn((1, 2, *size)), shapes, (9, 7), (20, 12), (6, 11))


@case((torch.float32, torch.float16))
def tiles_for_each_range_of_rows():
    def forward(m, x):
        y = m.fc(x).relu().unflatten(2, (2, 64)).transpose(1, 2)
        return F.scaled_dot_product_attention(y, y, y)

    sizes = (1, 1), (1, 16), (1, 17), (2, 32), (1, 65), (3, 43), (2, 150)
    dims = ({0: Dim("batch", max=8), 1: Dim("length", max=300)},)
    others = tuple(randn((*size, 256)) for size in sizes)
    model = net(forward, fc=nn.Linear(256, 128))
    return Example(model, randn((2, 9, 256)), dynamic_shapes=dims, other_args=others)
