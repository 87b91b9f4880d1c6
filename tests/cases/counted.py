"""Sizes that depend on the data. Each case also runs with nothing picked, or with all."""

import torch
from torch import nn
from torch.export import Dim

from tests.cases.case import NAN, Example, case, net, randn

FLOAT32 = (torch.float32,)


def picking(forward, *shape, some=False, **options):
    """With `some`, one element at least is positive."""
    x = torch.randn(shape)
    one = (-x.abs()).index_fill(0, torch.tensor([2]), 1)
    others = (x.abs(),), (one,), *([] if some else [(-x.abs(),)])
    return Example(forward, (x,), other_args=others, **options)


@case((torch.float32, torch.float16))
def masks_and_positions():
    def forward(x):
        rows, picked = x[:, 0] > 0, x > 0
        found = picked.nonzero(), *torch.where(picked), x.masked_select(picked[:1]), x[picked]
        found += (torch.nonzero_static(picked, size=60),)
        return *found, x[rows] * 2, x.T[:, rows], x[rows][:, 1:].flatten(), x[x[:, 1] > 0][:3]

    return picking(forward, 37, 3)


@case(FLOAT32)
def work_along_a_count():
    def forward(m, x):
        y = x[x[:, 0] > 0]
        totals = y.sum(0), y.softmax(0), y.T @ y, y.cumsum(0), y.T.flatten(), y.flip(0)
        joined = torch.cat([y, x, y]), y[y[:, 1] > 0], x * y.shape[0], y[1:] - y[:-1]
        totals += y.median(), y.amax(1)
        return *totals, *joined, m.layer(y).relu(), y.sort(dim=0, descending=True, stable=True)

    return picking(net(forward, layer=nn.Linear(8, 16)), 50, 8)


@case(FLOAT32)
def extremes_of_what_is_picked():
    def forward(x):
        y = x[x > 0] - 5
        return y.amax(0), y.mean(), y.argmin(), y.median(), y[-1]

    return picking(forward, 70, some=True)


@case(FLOAT32)
def padding_reaches_nothing():
    """Rows that are left out hold NaNs, and positions that would be out of range. So does the last,
    which the padding repeats.
    """

    def forward(x, ids, table):
        keep = ids < len(table)
        y, into = x[keep] * table[ids[keep]], table.clone()
        into[ids[keep]] = y
        return y.T @ y, y.sum(), into, table.index_add(0, ids[keep], y)

    x, ids = torch.randn(9, 8), torch.tensor([3, 99, 0, 50, 7, 5, 99, 1, 99])
    x[ids > 7] = NAN
    return Example(forward, (x, ids, torch.randn(8, 8)))


@case(FLOAT32)
def writes_through_a_mask():
    def forward(x):
        y, picked = x * 2, x[:, 0] > 0
        y[picked] = x[picked].exp()
        return y

    return picking(forward, 20, 4)


@case((torch.float32, torch.bfloat16))
def unique_values():
    def forward(x):
        x = (x * 2).round() + 0.0
        whole = x.unique(return_inverse=True, return_counts=True)
        return whole, x.long().unique(), x.unique_consecutive(return_counts=True)

    return picking(forward, 30, 4)


@case(FLOAT32)
def repeats_within_a_stated_bound():
    def forward(x):
        y = x.repeat_interleave((x > 0) * 3)
        torch._check(y.shape[0] <= 60)
        return y

    return picking(forward, 20)


@case(FLOAT32)
def a_count_of_a_dynamic_size():
    def forward(x):
        return x[x[:, 0] > 0], x[x > 1].sum()

    shapes, others = ({0: Dim("rows", max=40)},), (randn((1, 3)), randn((40, 3)))
    return Example(forward, randn((9, 3)), dynamic_shapes=shapes, other_args=others)


@case(FLOAT32)
def membership_in_what_is_picked():
    """Sets that are searched, and one that is small. A NaN is in none."""

    def forward(x):
        y = (x * 4).round()
        few, holed = y[:9][x[:9] > 0], y.where(y != -1, NAN)
        found = torch.isin(y.abs(), y[x > 0]), torch.isin(y.long(), few, invert=True)
        return *found, torch.isin(holed, holed[::2])

    return picking(forward, 90)
