"""The wider set of operators, with the arguments that are easy to get wrong."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from .case import AS_WRITTEN, INF, NAN, Example, case, net, randn, trained

WIDE_AND_NARROW = (torch.float32, torch.bfloat16)


def distinct(*shape):
    """No two of a row are equal even in bfloat16, so there is one right order."""
    return torch.rand(shape).argsort(-1).float() - shape[-1] // 2


@case(WIDE_AND_NARROW)
def special_functions():
    def forward(x, y):
        inverse = x.asinh(), (x.abs() + 1).acosh(), (x.tanh() / 2).atanh(), x.abs().log10()
        pairs = (
            x.hypot(y),
            x.logaddexp(y),
            x.copysign(y),
            x.fmax(y),
            x.xlogy(y.abs()),
            x.lerp(y, 0.3),
        )
        return (
            inverse,
            pairs,
            F.mish(x),
            F.softplus(x, 2, 3),
            F.elu(x),
            x.erfc(),
            y[:, 1:].signbit(),
        )

    x, y = randn((3, 19), (3, 19))
    x[0, :3], y[1, :2] = torch.tensor([NAN, INF, -INF]), torch.tensor([NAN, -0.0])
    return Example(forward, (x, y))


@case(WIDE_AND_NARROW)
def nan_passes_through():
    def forward(x, y):
        bounded = x.clamp(-1, 1), x.clamp(max=y), x.relu(), F.hardtanh(x), F.relu6(x), x.minimum(y)
        pooled = F.max_pool1d(x, 3, return_indices=True), x.cummax(1), x.abs().sort(stable=True)
        return bounded, x.amin(1), x.max(1), x.median(1).values, x.nansum(1), pooled

    x, y = distinct(4, 19), torch.randn(4, 19)
    x[0, 0] = x[1, 9] = x[2, 18] = y[3, 4] = NAN
    return Example(forward, (x, y))


@case(AS_WRITTEN)
def integers():
    def forward(a, b, small):
        quotients = a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), (a + 0.5) % b, a / b
        bits = a << b.abs(), a >> b.abs(), a ^ b, ~a, small << 5, small * small, a ** b.abs()
        return quotients, bits, small.sum(), small.cumsum(0), small + a, small * 0.5

    a, b = torch.arange(-9, 10).unsqueeze(1), torch.tensor([-4, -3, 2, 5])
    return Example(forward, (a, b, torch.randint(0, 256, (4,), dtype=torch.uint8)))


@case(WIDE_AND_NARROW)
def statistics():
    def forward(x):
        norms = [torch.linalg.vector_norm(x, order, dim=-1) for order in (0, 1, 2, 3, INF)]
        spreads = torch.var_mean(x, (0, 2), correction=0), x.std(1), x.logsumexp(-1)
        pairs = (
            F.pdist(x[0].float()).to(x.dtype),
            F.bilinear(x[0], x[1], x.mT @ x),
            torch.addbmm(x[0, 0], x.mT, x),
        )
        return (
            norms,
            spreads,
            pairs,
            x.prod(0),
            torch.cdist(x.float(), x[:, :2].float() + 1).to(x.dtype),
            F.normalize(x, dim=1),
        )

    return Example(forward, randn((3, 5, 24)))


@case(WIDE_AND_NARROW)
def scans():
    def forward(x, long):
        return x.cumprod(0), x.logcumsumexp(-1), long.cumsum(-1), long.cummin(-1)

    return Example(forward, randn((5, 7), (2, 1100)))


@case(WIDE_AND_NARROW)
def sorting():
    def forward(short, long, ties):
        ordered = short.sort(descending=True), long.sort(), ties.sort(dim=0, stable=True)
        chosen = long.topk(5), short.topk(2, largest=False), short.kthvalue(3), short.median(-1)
        return ordered, chosen, torch.searchsorted(ordered[1].values, short[:2], right=True)

    return Example(forward, (distinct(3, 11), distinct(2, 200), torch.randint(0, 4, (150, 2))))


@case(WIDE_AND_NARROW)
def scatters_that_collide():
    def forward(x, new, few, many):
        reduced = x.scatter_reduce(1, few, new, "amax", include_self=False)
        added = x.scatter_add(1, many, new), x.index_add(1, many[0], new, alpha=2)
        put = x.index_put((few[0] % 3, few[1]), new[0, :6], accumulate=True)
        return reduced, added, put, x.scatter_reduce(1, many, new, "mean")

    few, many = torch.randint(0, 9, (3, 6)), torch.randint(0, 9, (3, 70))
    return Example(forward, (*randn((3, 9), (3, 70)), few, many))


@case([torch.float32])
def masks_and_bags():
    def forward(m, x, ids):
        y = x.clone()
        y[x > 0] = 2.0
        bags = m.bag(ids, torch.tensor([0, 0, 3, 7], device=ids.device))
        last = F.embedding_bag(ids.view(2, 5), m.bag.weight[:4].repeat(3, 1), padding_idx=-1)
        return y, x.masked_scatter(x < 0, -x), bags, last, F.one_hot(ids, 12), x.take(ids)

    model = net(forward, bag=nn.EmbeddingBag(12, 8, padding_idx=3))
    return Example(model, (torch.randn(4, 6), torch.randperm(10) + 2))


@case(WIDE_AND_NARROW)
def uneven_pools():
    def forward(x, volume):
        options = {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}
        overhang = [F.avg_pool2d(x, **options, count_include_pad=x_) for x_ in (True, False)]
        adaptive = F.adaptive_avg_pool2d(x, (3, 13)), F.adaptive_max_pool2d(x, (5, 4))
        return overhang, adaptive, F.max_pool3d(volume, **options), F.adaptive_avg_pool3d(volume, 3)

    return Example(forward, (torch.rand(1, 2, 8, 10) + 1, torch.randn(1, 2, 4, 5, 6)))


@case([torch.float32])
def windows_and_edges():
    def forward(x):
        padded = [F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")]
        windows = F.unfold(x, 3, dilation=2, padding=1)
        moved = x.roll((1, -2), (2, 3)), x.diagonal(1, 2, 3), F.pixel_shuffle(x, 2), x.triu(-1)
        pairs = torch.stack((x[..., -6::2], -x[..., -5::2]), -1).flatten(-2)
        return padded, F.fold(windows, (6, 7), 3, dilation=2, padding=1), moved, pairs

    return Example(forward, randn((2, 4, 6, 7)))


@case([torch.float32, torch.float16])
def interpolation():
    def forward(x):
        modes = ("nearest", "nearest-exact", "bilinear", "bicubic")
        scaled = [F.interpolate(x, scale_factor=1.7, mode=mode) for mode in modes]
        corners = F.interpolate(x, (9, 3), mode="bilinear", align_corners=True)
        smooth = F.interpolate(x.float(), (2, 3), mode="bicubic", antialias=True).to(x.dtype)
        return scaled, corners, smooth, F.interpolate(x, scale_factor=2)

    return Example(forward, randn((1, 2, 5, 8)))


@case([torch.float32])
def grid_sampling():
    def forward(x, grid):
        kinds = (
            ("bilinear", "zeros", False),
            ("nearest", "border", True),
            ("bicubic", "reflection", False),
        )
        return [F.grid_sample(x, grid, *kind) for kind in kinds]

    return Example(forward, randn((2, 3, 5, 6), (2, 4, 3, 2)))


@case(WIDE_AND_NARROW)
def other_convolutions():
    def forward(m, line, image, volume):
        return m.line(line), m.image(image), m.volume(volume), m.up(volume)

    model = net(
        forward,
        line=nn.ConvTranspose1d(4, 6, 5, stride=3, padding=2, dilation=2),
        image=nn.ConvTranspose2d(8, 4, (4, 3), stride=2, padding=1, output_padding=(0, 1)),
        volume=nn.Conv3d(4, 8, 3, stride=(2, 1, 1), padding=1, groups=2),
        up=nn.ConvTranspose3d(4, 2, 2, stride=2),
    )
    return Example(model, randn((2, 4, 9), (1, 8, 5, 6), (1, 4, 5, 4, 3)))


@case([torch.float16])
def norms_of_large_halves():
    """Their squares would overflow."""

    def forward(m, x):
        return m.layer(x), m.group(x), m.instance(x), F.rms_norm(x, [96], eps=1e-6), x.std(-1)

    norms = {
        "layer": nn.LayerNorm(96),
        "group": nn.GroupNorm(2, 4),
        "instance": nn.InstanceNorm1d(4),
    }
    return Example(trained(net(forward, **norms)), (torch.randn(2, 4, 96) * 900,))


@case([torch.float32])
def empty_and_rank_zero():
    def forward(gain, count, unset, nothing, x):
        joined = torch.cat([unset, x], -2), torch.cat([x, nothing, -x], 1)
        of_nothing = nothing.sum(1), nothing.prod(), nothing.softmax(-1), nothing.mT @ nothing
        of_one = gain * count, x * gain, gain.sum(-1), gain.cumsum(0), gain.sort(), gain.softmax(0)
        return joined, of_nothing, of_one, x.mean() - count

    gain, unset, nothing, x = randn((), (0,), (2, 0, 4), (2, 5, 4))
    return Example(forward, (gain, torch.tensor(3), unset, nothing, x))


@case([torch.float32])
def numbers_taken_from_tensors():
    def forward(m, x, n):
        total, best = x.sum().item(), m.w.select(0, x.argmax().item())
        return m.w * total, torch.full((3,), total, device=x.device), best, x.select(0, n.item())

    return Example(net(forward, w=torch.randn(6, 4)), (torch.randn(6), torch.tensor(-2)))


@case(AS_WRITTEN)
def integers_wrap():
    """A compiler that takes overflow for impossible would fold these comparisons."""

    def forward(*each):
        return [(x * 3 < 0, x + 1 > x, (-x - 1).abs() < 0, x * 2 // 2, (x << 1) > 0) for x in each]

    narrow = torch.tensor([2**31 - 1, 2**30, 5], dtype=torch.int32)
    return Example(forward, (narrow, torch.tensor([2**63 - 1, 2**62, 5])))


@case(AS_WRITTEN)
def resizing_bytes():
    def forward(image):
        sizes = {"size": (7, 9)}, {"size": (23, 50)}, {"scale_factor": 1.7}
        options = itertools.product(("bilinear", "bicubic"), (False, True), sizes)
        resized = [F.interpolate(image, mode=a, antialias=b, **c) for a, b, c in options]
        return *resized, F.interpolate(image, (5, 40), mode="bilinear", align_corners=True)

    image = torch.randint(256, (2, 3, 23, 31), dtype=torch.uint8)
    return Example(forward, (image,), eager_on_cpu=True)


@case(AS_WRITTEN)
def resizing_bytes_of_any_size():
    def forward(image):
        options = itertools.product((False, True), repeat=2)
        resize = partial(F.interpolate, image, mode="bilinear")
        resized = [resize((5, 12), antialias=a, align_corners=b) for a, b in options]
        return *resized, resize(scale_factor=(1, 1.5))

    images = [(torch.randint(256, (1, 3, 5, n), dtype=torch.uint8),) for n in (31, 2, 12, 300)]
    shapes = ({3: Dim("width", min=2, max=300)},)
    return Example(
        forward, images[0], dynamic_shapes=shapes, other_args=images[1:], eager_on_cpu=True
    )
