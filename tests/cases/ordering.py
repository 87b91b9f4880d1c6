"""Sorts, scans and accumulations, at sizes that take each path of their kernels."""

import torch
import torch.nn.functional as F
from torch.export import Dim

from .case import AS_WRITTEN, INF, NAN, Example, case, randn

FLOAT32 = (torch.float32,)


def with_specials(*shape):
    x = torch.randn(shape).mul(40).round()
    for value in (NAN, INF, -INF, 0.0, -0.0):
        x.view(-1)[torch.randint(x.numel(), (3,))] = value
    return x


@case((torch.float32, torch.bfloat16))
def stable_sorts():
    """A cast to bfloat16 gives a NaN a sign, and eager on CUDA then sorts it first."""

    def forward(short, tile, long):
        down = long.sort(descending=True, stable=True)
        return short.sort(stable=True), tile.sort(dim=0, stable=True), down

    args = with_specials(70, 3), with_specials(300, 2), with_specials(2, 5000)
    return Example(forward, args, eager_on_cpu=True)


@case(FLOAT32)
def sort_of_many_tiles():
    return Example(lambda x: x.sort(stable=True), (with_specials(19_000),))


@case(AS_WRITTEN)
def sorts_of_integers():
    def forward(wide, narrow, truth):
        rows = wide.sort(descending=True, stable=True), narrow.sort(stable=True)
        return rows, wide.median(-1).values, truth.argsort(stable=True), wide.topk(3).values

    wide = torch.randint(-3, 3, (2, 90)) * (1 << 61) + torch.randint(-4, 4, (2, 90)) * (1 << 30)
    wide[0, :2] = torch.tensor([-(1 << 63), (1 << 63) - 1])
    narrow = torch.randint(-128, 128, (99,), dtype=torch.int8)
    return Example(forward, (wide, narrow, torch.rand(50) < 0.5))


@case()
def routers():
    """Few rows are chosen from in rounds, with what comes before and after."""

    def forward(x, special):
        shares, chosen = x.float().softmax(-1).topk(8)
        logits, others = x[:, :37].topk(3, largest=False)
        extremes = special.topk(6).values, special.topk(4, largest=False).values.signbit()
        return shares / shares.sum(-1, True), chosen, logits.softmax(-1), others, extremes

    x = torch.stack([torch.randperm(128) for _ in range(5)]) / 16 - 4
    special = torch.tensor([[3, NAN, -0.0, INF, -INF, 1], [-2, 0.0, 5, -1, 7, 9]])
    return Example(forward, (x, special), eager_on_cpu=True)


@case(FLOAT32)
def selections():
    """An ascending row is the worst for a running threshold."""

    def forward(x, router, holes):
        tops = x.topk(50), x.topk(700, largest=False), router.softmax(-1).topk(8)
        middles = holes.median(-1).values, holes.nanmedian(-1).values
        return tops, x.kthvalue(1234), x.median(-1), middles

    x = torch.stack([torch.randperm(6001), torch.arange(6001)]).float()
    holes = torch.randn(3, 301)
    holes[1, ::7], holes[2] = NAN, NAN
    return Example(forward, (x, torch.randn(37, 128), holes))


@case((torch.float32, torch.float16))
def long_scans():
    def forward(long, columns, counts):
        extremes = long.cummax(0), columns.cummin(1)
        sums = (long * 2).cumsum(0).relu(), columns.cumsum(1), columns.logcumsumexp(1)
        return extremes, sums, counts.cumsum(-1), (columns[:, :40] / 9 + 1).cumprod(1)

    return Example(forward, (*randn((9000,), (2, 300, 70)), torch.randint(-9, 9, (130, 21))))


@case(FLOAT32)
def scans_keep_a_nan_to_what_follows():
    x = torch.randn(2, 5000)
    x[0, 2500], x[1, 4999] = NAN, INF
    return Example(lambda x: (x.cumsum(1), x.cummax(1)), (x,))


@case((torch.float32, torch.float16))
def messages_along_edges():
    """One node gets half of them, and some get none."""

    def forward(x, edges):
        for _ in range(2):
            x = torch.zeros_like(x).index_add(0, edges[1], x[edges[0]] * 0.125) / 16 + x
        return x

    edges = torch.randint(90, (2, 1500))
    edges[1, ::2] = 7
    return Example(forward, (torch.randn(100, 43), edges))


@case(FLOAT32)
def accumulations_along_any_axis():
    def forward(x, new, where, counts):
        middle = (
            x.scatter_reduce(1, where, new, "amin"),
            x.scatter_reduce(1, where[:1], new, "mean"),
        )
        put = x.index_put((where[0, :, 0] % 2, where[0, :, 1] - 9), new[0, :, :4], accumulate=True)
        return middle, put, counts.scatter_add(0, where.flatten(), where.flatten())

    where, counts = torch.randint(9, (2, 150, 3)), torch.zeros(9, dtype=torch.int64)
    return Example(forward, (*randn((2, 9, 4), (2, 150, 4)), where, counts))


@case(FLOAT32)
def ordering_of_any_length():
    def forward(x, where):
        added = x.new_zeros(2, 11).index_add(1, where, x)
        return x.sort(), F.pad(x, (0, 4), value=-9).topk(4).values, x.cumsum(1), x.median(1), added

    def rows(n):
        return torch.randn(2, n), torch.randint(11, (n,))

    n, others = Dim("n", max=4500), tuple(map(rows, (1, 33, 2049, 4500)))
    return Example(forward, rows(70), dynamic_shapes=({1: n}, {0: n}), other_args=others)
