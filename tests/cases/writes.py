"""Writes to a part of a tensor, large enough to be made in place."""

import torch

from .case import Example, case, net, randn

FLOAT32 = (torch.float32,)


@case((torch.float32, torch.float16))
def stacked_cache():
    def forward(m, x, position):
        for layer in range(3):
            m.keys[layer].index_copy_(1, position, x)
            x = torch.tanh(x + m.keys[layer][:, :4].sum(1, keepdim=True))
        return x

    model, x = net(forward, keys=torch.randn(3, 2, 64, 32)), torch.randn(2, 1, 32)
    return Example(model, (x, torch.tensor([2])), other_args=((x, torch.tensor([0])),) * 2)


@case(FLOAT32)
def rows_in_a_loop():
    def forward(x):
        y = torch.zeros_like(x)
        for i in range(len(x)):
            y[i] = y[i - 1] * 0.5 + x[i]
        return y

    return Example(forward, randn((7, 1024)))


@case(FLOAT32)
def writes_that_read_their_tensor():
    def forward(m, x, ids):
        before = m.table[3].clone()
        m.table[3] += m.table[4] * x
        m.table[0] = m.table[3].flip(0)
        middle = m.table.sum(0)
        m.table.view(-1)[5:9] = x[:4]
        m.table.T[7, ids] = x[:3]
        m.table.index_add_(0, ids // 2, x.expand(3, -1))
        return before, middle, m.table[:6] * 2

    args = torch.randn(64), torch.tensor([2, 3, 9])
    return Example(net(forward, table=torch.randn(100, 64)), args, other_args=(args,))


@case((torch.float32, torch.float16))
def rows_of_arguments():
    """A library may take the product, and cannot read the caller's memory."""

    def forward(cache, other, row, position):
        cache.index_copy_(0, position, row)
        other[5] = row[0] * 2
        return cache[:8] + other[4], other @ other.T

    return Example(forward, (*randn((100, 64), (100, 64), (1, 64)), torch.tensor([3])))


@case(FLOAT32)
def two_futures_of_one_tensor():
    def forward(x, row, i):
        base = x.index_copy(0, i, row)
        left, right = base.index_copy(0, i + 1, row * 2), base.index_copy(0, i + 2, row * 3)
        return left - right, left.sum(0) + right.sum(0)

    return Example(forward, (*randn((100, 64), (1, 64)), torch.tensor([3])))


@case(FLOAT32)
def results_that_are_written_to():
    """One is returned twice, one is also the next state, and one is written to again."""

    def forward(m, x, row, i):
        first = x.index_copy(0, i, row)
        m.table.index_copy_(0, i, row * 2)
        again, fork = first.index_copy(0, i + 1, row), m.table.index_copy(0, i + 2, row)
        return first, again, again.clone(), m.table.clone(), fork

    args = (*randn((100, 64), (1, 64)), torch.tensor([3]))
    return Example(net(forward, table=torch.randn(100, 64)), args, other_args=(args,))


@case(FLOAT32)
def result_that_a_branch_has_read():
    """A body cannot read the caller's memory, which the copy that changes nothing leads to."""

    def forward(x, row, i):
        y = x.index_copy(0, i, row)
        read = torch.cond(i.sum() > 0, lambda y: y[:4] * 2, lambda y: y[:4] * 3, (y,))
        return torch.cat([y[:48], y[48:]]).index_copy(0, i + 1, read[:1])

    return Example(forward, (*randn((100, 64), (1, 64)), torch.tensor([3])))
