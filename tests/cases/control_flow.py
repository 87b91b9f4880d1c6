"""Branches and loops, which the runtime runs."""

import torch
from torch import nn
from torch._higher_order_ops import map as for_each
from torch._higher_order_ops import scan
from torch.export import Dim

from .case import Example, case, net, randn

FLOAT32 = (torch.float32,)
BOTH = (torch.float32, torch.float16)


@case(BOTH)
def branches():
    def forward(m, x, first, second):
        def inner(x):
            return torch.cond(second, lambda x: m.fc(x).sin(), lambda x: m.fc(-x), (x + 1,))

        y = torch.cond(first, inner, lambda x: x * 3, (x,))
        return y, *torch.cond(second, lambda x: (x + y, x.sum(1)), lambda x: (-x, y.sum(1)), (x,))

    (x,), yes, no = randn((3, 32)), torch.tensor(True), torch.tensor(False)
    others = tuple((x, a.clone(), b.clone()) for a, b in ((yes, no), (no, yes), (no, no)))
    return Example(net(forward, fc=nn.Linear(32, 32)), (x, yes, yes.clone()), other_args=others)


@case(FLOAT32)
def branch_that_is_not_taken():
    """Its index would be out of range."""

    def forward(x, i):
        return torch.cond(i.max() < 4, lambda x, i: x[i], lambda x, i: x[:2] * 0, (x, i))

    (x,) = randn((4, 3))
    return Example(forward, (x, torch.tensor([1, 3])), other_args=((x, torch.tensor([1, 9])),))


@case(BOTH)
def while_loops():
    """The carried values trade places, and the temporaries must not overwrite what is captured."""

    def forward(m, x, n):
        bias = m.fc(x).softmax(-1)

        def body(i, a, b):
            return i + 1, m.fc(m.fc(b + bias).softmax(-1)).tanh(), a.clone()

        _, a, b = torch.while_loop(lambda i, *_: i < n, body, (torch.zeros_like(n), x, x.flip(0)))
        return a, b + x

    (x,) = randn((3, 32))
    others = tuple((x, torch.tensor(n)) for n in (0, 1, 6))
    return Example(net(forward, fc=nn.Linear(32, 32)), (x, torch.tensor(3)), other_args=others)


@case(FLOAT32)
def loops_and_branches_in_each_other():
    def forward(x, n):
        def collatz(count, n):
            following = torch.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, (n,))
            return count + 1, following

        def row(total, x):
            steps, _ = torch.while_loop(lambda _, n: n > 1, collatz, (n * 0, n + total % 3))
            return total + steps, x * steps

        return scan(row, torch.zeros_like(n), x)

    (x,) = randn((3, 5))
    return Example(forward, (x, torch.tensor(6)), other_args=((x, torch.tensor(1)),))


@case(FLOAT32)
def scans():
    def forward(m, x):
        def step(h, row):
            h = (m.fc(h) + row).tanh()
            return h, (h * 2, h.sum())

        first = torch.zeros_like(x[0])
        rows = for_each(lambda row: m.fc(row).softmax(0), x)
        return scan(step, first, x), scan(step, first, x, reverse=True), rows

    shapes = ({0: Dim("length", min=2, max=40)},)
    others = (randn((2, 16)), randn((40, 16)))
    return Example(net(forward, fc=nn.Linear(16, 16)), randn((5, 16)), {}, shapes, others)


@case(FLOAT32)
def state_through_a_loop():
    def forward(m, x, n):
        body = lambda i, z: (i + 1, (z.roll(1) + x).sin())  # noqa: E731
        _, z = torch.while_loop(lambda i, _: i < n, body, (torch.zeros_like(n), m.z))
        before = m.z * 2
        m.z.copy_(z)
        return before, z + 1

    return Example(net(forward, z=torch.ones(6)), (torch.randn(6), torch.tensor(2)))


@case(BOTH)
def recurrent_layers_of_any_length():
    def forward(m, x):
        y, last = m.lstm(x)
        return m.rnn(m.gru(y)[0]), last

    lstm = nn.LSTM(8, 16, num_layers=2, batch_first=True, bidirectional=True)
    gru, rnn = nn.GRU(32, 8, batch_first=True), nn.RNN(8, 8, bias=False, batch_first=True)
    shapes = ({0: Dim("batch", max=4), 1: Dim("length", max=24)},)
    others = (randn((1, 1, 8)), randn((4, 24, 8)), randn((1, 7, 8)))
    model = net(forward, lstm=lstm, gru=gru, rnn=rnn)
    return Example(model, randn((2, 5, 8)), {}, shapes, others)


@case(FLOAT32)
def long_recurrent_layer_with_a_projection():
    model = net(lambda m, x, h, c: m.lstm(x, (h, c)), lstm=nn.LSTM(4, 12, proj_size=5))
    return Example(model, randn((70, 4), (1, 5), (1, 12)))


@case(BOTH)
def recurrent_layers_of_several_blocks():
    """Their widths leave a part of the last block idle."""

    def forward(m, x, h, c):
        return m.lstm(x, (h, c)), m.gru(x)

    lstm, gru = nn.LSTM(8, 72, bidirectional=True), nn.GRU(8, 100, bias=False)
    return Example(net(forward, lstm=lstm, gru=gru), randn((11, 2, 8), (2, 2, 72), (2, 2, 72)))
