"""Attention."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend

from .case import INF, NAN, Example, case, net, randn


def math_backend(*args, **kwargs):
    """PyTorch's fused kernels differ from it, and from each other, in where they give NaN."""
    with sdpa_kernel(SDPBackend.MATH):
        return attend(*args, **kwargs)


def qkv(batch, heads, queries, keys, size):
    return randn((batch, heads, queries, size), *[(batch, heads, keys, size)] * 2)


@case()
def head_sizes():
    inputs = [qkv(1, 2, 37, 45, size) for size in (8, 13, 32, 40, 64, 128)]
    return Example(lambda inputs: [attend(*three) for three in inputs], (inputs,))


@case()
def lengths():
    sizes = (197, 197), (128, 128), (1, 300), (70, 1), (3, 1100)
    inputs = [qkv(2, 3, queries, keys, 64) for queries, keys in sizes]
    return Example(lambda inputs: [attend(*three) for three in inputs], (inputs,))


@case()
def one_query_over_many_keys():
    """Keys that several blocks share out, where some see none of them, and the widest heads."""

    def forward(q, k, v, keep, wide):
        masked = attend(q, k, v, attn_mask=keep), attend(q, k, v, scale=9.0)
        return masked, attend(*wide), attend(wide[0][:, :, :1], *wide[1:])

    keep = torch.zeros(3, 1, 1, 1100, dtype=torch.bool)
    keep[0, ..., ::3] = keep[1, ..., 1090:] = True
    return Example(forward, (*qkv(3, 2, 1, 1100, 24), keep, qkv(1, 1, 9, 35, 256)))


@case()
def nan_stays_with_its_query():
    q, k, v = qkv(1, 2, 19, 70, 16)
    q[0, 0, 3, 5] = NAN
    return Example(lambda three: attend(*three), ((q, k, v),))


def written(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


@case()
def values_near_the_largest():
    """Their sum would overflow before it is divided."""

    def forward(q, k, v):
        v = v * (torch.finfo(v.dtype).max / 2)
        few = q, k[:, :, :150], v[:, :, :150]
        return written(*few), math_backend(*few), math_backend(q[:, :, :1], k, v)

    q, k, v = qkv(1, 2, 21, 1100, 16)
    return Example(forward, (q, k, v.sigmoid()))


@case()
def infinite_values():
    """Each gives NaN where its weight rounds to zero, and itself where it is only small."""

    def forward(q, k, v, bias):
        scores = q @ k.mT / 64
        return (scores + bias).softmax(-1) @ v, math_backend(q, k, v, attn_mask=bias, scale=1 / 64)

    (q, k, v), bias = qkv(1, 2, 19, 700, 16), torch.zeros(19, 700)
    v[0, 0, 5, 0], v[0, 0, 5, 9], v[0, 1, 650, 2], v[0, 1, 5, 3] = INF, -INF, INF, NAN
    v[0, 1, 7, 4], v[0, 1, 690, 4] = INF, -INF
    for query, gap in enumerate((6, 14, 30, 70, 90, 130, INF)):
        bias[query, 5] = bias[query, 650] = -gap
    bias[8, 330], bias[8, 699] = 60, 120  # a peak that rises in steps
    return Example(forward, (q, k, v, bias))


@case()
def infinite_queries_and_keys():
    def forward(q, k, v, keep):
        masked = (q @ k.mT).masked_fill(~keep, -INF).softmax(-1) @ v
        return written(q, k, v), masked, math_backend(q, k, v, attn_mask=keep)

    q, k, v = qkv(1, 3, 19, 70, 13)
    q[0, 0, 3, 5], k[0, 1, 66, 2], q[0, 2, 4, 1] = INF, -INF, -INF
    k[0, 2, :, 1].abs_()  # so that all of a query's scores are -inf
    return Example(forward, (q, k, v, torch.rand(19, 70) > 0.3))


@case()
def causal_mask_over_infinite_values():
    """A weight of zero does not hide them."""
    q, k, v = qkv(1, 3, 100, 110, 24)
    v[0, 0, 40, 1], v[0, 0, 99, 17], v[0, 1, 105, 23] = INF, NAN, -INF
    return Example(lambda *three: math_backend(*three, is_causal=True), (q, k, v))


@case([torch.float32, torch.bfloat16], dispatches=3)
def scaled_early_to_stay_finite():
    def forward(q, k, v):
        return (
            (q * 0.125 @ k.mT).softmax(-1) @ v,
            (q @ (k / 16).mT).softmax(-1) @ v,
            attend(q[:, :, :1] / 32, k, v, scale=1.0),
        )

    q, k, v = qkv(1, 2, 16, 16, 16)
    k[0, 0], q[0, 0] = torch.eye(16) * 2.0**65, torch.eye(16).flip(0) * 2.0**65
    return Example(forward, (q, k, v))


@case()
def masks():
    def forward(q, k, v, keep, padding, bias):
        return [attend(q, k, v, attn_mask=mask) for mask in (keep, padding, bias, bias[0, 0])]

    keep, padding = torch.rand(2, 3, 50, 77) > 0.4, torch.ones(2, 1, 1, 77, dtype=torch.bool)
    padding[0, ..., 20:] = padding[1, ..., :70] = False
    bias = torch.randn(1, 3, 50, 77).masked_fill(torch.rand(50, 77) > 0.8, -INF)
    return Example(forward, (*qkv(2, 3, 50, 77, 32), keep, padding, bias))


@case()
def causal():
    """With unequal lengths, the mask is aligned to the top left."""

    def forward(q, k, v):
        return (
            attend(q, k, v, is_causal=True),
            attend(q[:, :, :19], k, v, is_causal=True),
            attend(q, k[:, :, :70], v[:, :, :70], is_causal=True, scale=0.3),
        )

    return Example(forward, qkv(1, 2, 133, 133, 64))


@case()
def fully_masked_rows():
    """A query that sees no key gives zeros from attention, but NaN from a plain softmax."""

    def forward(q, k, v, keep):
        bias = torch.zeros_like(keep, dtype=q.dtype).masked_fill(~keep, -INF)
        plain = (q @ k.mT / 4).masked_fill(~keep, -INF).softmax(-1) @ v
        return attend(q, k, v, attn_mask=keep), attend(q, k, v, attn_mask=bias), plain

    keep = torch.ones(2, 1, 24, 24, dtype=torch.bool).tril()
    keep[1, :, :, :5] = False
    q, k, v = qkv(2, 2, 24, 24, 16)
    v[1, 0, 9, 3] = NAN
    return Example(forward, (q, k, v, keep))


@case()
def grouped_heads():
    def forward(q, k, v):
        k_all, v_all = (x[:, :, None].expand(2, 2, 3, 21, 32).reshape(2, 6, 21, 32) for x in (k, v))
        return (
            attend(q, k, v, enable_gqa=True),
            attend(q, k[:, :1], v[:, :1], enable_gqa=True, is_causal=True),
            attend(q, k_all, v_all, is_causal=True),
        )

    return Example(forward, randn((2, 6, 21, 32), (2, 2, 21, 32), (2, 2, 21, 32)))


@case()
def layouts():
    """Heads cut from one projection, no head axis, narrower values, and large scores."""

    def forward(packed, bias):
        q, k, v = packed.view(2, 29, 3, 4, 16).permute(2, 0, 3, 1, 4)
        return (
            attend(q, k, v).transpose(1, 2).reshape(2, 29, 64),
            attend(q[0], k[0], v[0]),
            attend(q, k, v[..., :8]),
            attend(q, k, v, scale=9.0),
            torch.softmax(q @ k.mT / 1.7 + bias, dim=-1) @ v,
        )

    return Example(forward, randn((2, 29, 192), (29, 29)))


@case(dispatches=1)
def written_out():
    def forward(packed, bias, hidden):
        q, k, v = packed.view(2, 45, 3, 3, 16).permute(2, 0, 3, 1, 4)
        scores = (q * 0.25 @ k.mT / 9).tanh() * 9 + bias
        weights = scores.masked_fill(hidden, -INF).softmax(-1, dtype=torch.float32).to(q.dtype)
        return (weights @ v).transpose(1, 2).reshape(2, 45, 48)

    hidden = torch.rand(2, 1, 45, 45) < 0.3
    hidden[1, 0, 7] = True
    return Example(forward, (*randn((2, 45, 144), (3, 45, 45)), hidden))


@case(dispatches=1)
def written_with_its_heads_in_the_batch():
    def forward(q, k, v, bias):
        scores = torch.bmm(q, k.mT / torch.tensor(5.0)).view(2, 3, 20, 70) + bias
        return torch.bmm(scores.view(6, 20, 70).softmax(-1), v)

    return Example(forward, randn((6, 20, 24), (6, 70, 24), (6, 70, 8), (2, 1, 1, 70)))


@case()
def written_in_other_ways():
    """Most only look like attention: the axis, the order or a second reader differs."""

    def forward(q, k, v):
        def scores(scale):
            return q @ k.mT * scale

        shown, reused = scores(0.1).softmax(-1), scores(0.2)
        return (
            torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", v, q).softmax(-1), k),
            (q @ k[0, 0].T).softmax(-1) @ v[0, 0],
            (v @ k.mT).softmax(-2) @ q,
            (k @ v.mT).mT.softmax(-1) @ q,
            (k @ q.mT).softmax(-1).mT @ v,
            (v @ v.mT / 8).roll(1, -1).softmax(-1) @ q,
            ((y := q @ v.mT / 4) + y.mT).softmax(-1) @ k,
            (k @ k.mT / 8).softmax(-1).square() @ v,
            ((q @ q.mT / 8).softmax(-1) @ v).softmax(-1) @ k[..., :16, :],
            (w := (v @ q.mT / 3).softmax(-1)) @ w.mT,
            (shown @ v, shown, reused.softmax(-1) @ v + reused[..., :16]),
        )

    return Example(forward, qkv(2, 2, 24, 24, 16))


@case()
def rope():
    def forward(m, q, k, positions):
        with torch.no_grad():
            angles = positions[:, None].float() * m.frequencies.float()
            angles = torch.cat([angles, angles], dim=-1)
            cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
        return [x * cos + torch.cat([-x[..., 16:], x[..., :16]], dim=-1) * sin for x in (q, k)]

    model = net(forward, frequencies=10_000 ** -(torch.arange(16) / 16))
    return Example(model, (*randn((2, 4, 19, 32), (2, 2, 19, 32)), torch.randint(0, 2000, (19,))))


@case()
def known_bands():
    """The last is no band, for one hole."""

    def forward(m, q, k, v):
        masks = m.around, m.sliding, m.ahead, m.holed
        return [attend(q, k, v, attn_mask=mask) for mask in masks]

    distance = torch.arange(330) - torch.arange(300)[:, None]
    around, sliding = distance.abs() <= 20, (distance <= 0) & (distance > -150)
    ahead, holed = torch.zeros(300, 330).masked_fill(distance > 3, -INF), around.clone()
    holed[200, 190] = False
    model = net(forward, around=around, sliding=sliding, ahead=ahead, holed=holed)
    return Example(model, qkv(1, 2, 300, 330, 64))


@case()
def known_bands_over_values_that_are_not_finite():
    """Eager adds a mask, so they reach the queries that do not see them.

    Its float32 kernel on CUDA splits an infinite value in two, which makes a NaN.
    """

    def forward(m, q, k, v):
        return [attend(q, k, v, attn_mask=mask) for mask in (m.around, m.causal)]

    q, k, v = qkv(5, 2, 300, 300, 64)
    k[0, 1, 299, 3], v[1, 0, 0, 5], v[2, 1, 290, 63] = NAN, INF, NAN
    q[3, 0, 10, 7], k[3, 0, :40, 7] = INF, -1  # so that only hidden scores are +inf
    distance = torch.arange(300) - torch.arange(300)[:, None]
    model = net(forward, around=distance.abs() <= 20, causal=distance <= 0)
    return Example(model, (q, k, v), eager_on_cpu=True)


@case()
def few_queries_over_many_keys():
    """Blocks share out the keys. With fewer than were compiled for, some get none."""

    def forward(q, k, v, keep):
        return attend(q, k, v), attend(q, k, v, attn_mask=keep)

    def given(keys):
        return *qkv(1, 2, 20, keys, 64), torch.arange(keys).expand(1, -1) % 700 < 90

    keys = torch.export.Dim("keys", max=4000)
    dims = None, {2: keys}, {2: keys}, {1: keys}
    return Example(forward, given(2100), dynamic_shapes=dims, other_args=(given(5), given(300)))


@case(dispatches=2)
def joined_cache():
    """The new keys lie otherwise than the old, and heads share both."""

    def forward(q, old_k, old_v, new):
        k, v = (torch.cat([x, new[n].transpose(1, 2)], 2) for n, x in enumerate((old_k, old_v)))
        return attend(q, k, v, enable_gqa=True), attend(q[:, :2, :1], k, v)

    return Example(forward, randn((2, 4, 70, 64), *[(2, 2, 150, 64)] * 2, (2, 2, 70, 2, 64)))


@case([torch.float32, torch.float16])
def joined_cache_that_is_state():
    def forward(m, q, k, v):
        k, v = torch.cat([m.k, k], 2), torch.cat([m.v, v], 2)
        m.k, m.v = k[:, :, -40:], v[:, :, -40:]
        return attend(q, k, v)

    (k, v), length = randn(*[(1, 2, 40, 16)] * 2), {2: torch.export.Dim("length", max=60)}
    model, others = net(forward, k=k, v=v), (qkv(1, 2, 50, 50, 16), qkv(1, 2, 1, 1, 16))
    return Example(model, qkv(1, 2, 9, 9, 16), dynamic_shapes=(length,) * 3, other_args=others)
