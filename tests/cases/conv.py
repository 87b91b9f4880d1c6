"""Convolutions, batch norm and pools."""

import torch
import torch.nn.functional as F
from torch import nn

from .case import INF, NAN, Example, case, net, randn, trained


def side_by_side(layers, *shapes):
    """Each layer on an input of its own."""

    def forward(m, inputs):
        return [layer(x) for layer, x in zip(m.layers, inputs, strict=True)]

    return Example(trained(net(forward, layers=nn.ModuleList(layers))), (randn(*shapes),))


@case()
def arguments():
    layers = [
        nn.Conv2d(3, 5, 3),
        nn.Conv2d(3, 8, 7, stride=2, padding=3, bias=False),
        nn.Conv2d(3, 5, (1, 3), stride=(2, 1), padding=(0, 2)),
        nn.Conv2d(3, 7, 3, dilation=(2, 3), padding=(2, 1)),
        nn.Conv2d(3, 1, 1, stride=2, padding=1),
        nn.Conv2d(3, 4, 3, padding="same", dilation=2),
        nn.Conv2d(3, 4, (2, 4), padding="same"),
        nn.Conv2d(3, 6, (11, 13), padding="valid"),
    ]
    return side_by_side(layers, *[(2, 3, 11, 13)] * len(layers))


@case()
def groups():
    layers = [
        nn.Conv2d(6, 9, 3, groups=3, padding=1),
        nn.Conv2d(32, 64, 3, groups=2, stride=2),
        nn.Conv2d(5, 5, 3, groups=5, padding=2, dilation=2),
        nn.Conv2d(32, 32, 5, groups=32, padding=2, stride=2, bias=False),
        nn.Conv2d(4, 12, 3, groups=4),
    ]
    return side_by_side(layers, *[(2, layer.in_channels, 9, 10) for layer in layers])


@case(dtypes=[torch.float32])
def three_by_three_over_many_channels():
    """Odd sizes and paddings, and pixels that a transform of the windows would turn into NaNs."""

    def forward(m, x, spoilt):
        return (m.same(x)[:, :32] + x).relu(), m.valid(x), m.wide(x), m.valid(spoilt)

    x, spoilt = (
        y.contiguous(memory_format=torch.channels_last) for y in randn(*[(2, 32, 13, 10)] * 2)
    )
    spoilt[0, 3, 1, 1], spoilt[0, 9, 6, 6], spoilt[1, 0, 12, 4] = INF, -INF, NAN
    paddings = {"same": (80, 1), "valid": (32, 0), "wide": (48, (3, 2))}
    layers = {name: nn.Conv2d(32, n, 3, padding=padding) for name, (n, padding) in paddings.items()}
    return Example(net(forward, **layers), (x, spoilt))


@case(dtypes=[torch.float32])
def masked_filters():
    """What a filter's zeros hide must not reach the result, however large it is."""
    conv, x = nn.Conv2d(16, 16, 3, padding=1), torch.randn(1, 16, 8, 8)
    conv.weight.data[:, :, 2] = conv.weight.data[:, :, 1, 1:] = 0
    x[:, :, 5:] = 1e9
    return Example(net(lambda m, x: m.conv(x)[:, :, :5], conv=conv), (x,))


@case()
def windows_over_many_channels():
    """Counts of channels that each make another number of vectors, with padding of both kinds."""

    def layer(channels):
        first = nn.Conv2d(channels, channels, 3, 2, groups=channels)
        second = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        return nn.Sequential(nn.ZeroPad2d((0, 1, 2, 1)), first, nn.ReLU6(), second, nn.MaxPool2d(2))

    def forward(m, inputs):
        images = [x.movedim(-1, 1) for x in inputs]
        normed = F.layer_norm(m.layers[0][3](images[0]).movedim(1, -1), [96])
        return normed, [layer(x) for layer, x in zip(m.layers, images, strict=True)]

    counts = 96, 80, 48, 20
    model = net(forward, layers=nn.ModuleList(map(layer, counts)))
    return Example(trained(model), (randn(*[(2, 9, 8, count) for count in counts]),))


@case()
def large():
    """The layers of real networks: a stem, patches, 3x3, 1x1 and a strided shortcut."""
    layers = [
        nn.Conv2d(3, 64, 7, stride=2, padding=3),
        nn.Conv2d(3, 96, 16, stride=16),
        nn.Conv2d(64, 64, 3, padding=1),
        nn.Conv2d(256, 72, 1),
        nn.Conv2d(64, 128, 1, stride=2),
    ]
    shapes = (1, 3, 64, 64), (2, 3, 64, 48), (1, 64, 28, 28), (3, 256, 7, 7), (2, 64, 15, 15)
    return side_by_side(layers, *shapes)


@case()
def odd_operands():
    """A weight that is an input, an input with no batch, and one in channels-last."""

    def forward(m, x, w, b, last):
        return F.conv2d(x, w, b, padding=1), m.conv(x[0]), m.conv(last).flatten(1), last + 1

    x, w, b, last = randn((2, 5, 6, 7), (4, 5, 3, 3), (4,), (2, 5, 4, 6))
    last = last.contiguous(memory_format=torch.channels_last)
    return Example(net(forward, conv=nn.Conv2d(5, 3, 3)), (x, w, b, last))


@case()
def padded_channels():
    """Channels added for alignment stay out of results, although 1 / 0 and exp(0) are not 0."""

    def forward(m, x):
        y = m.first(x)
        z = m.second(y.sigmoid())
        joined = m.third(torch.cat([y, z], dim=1))
        return joined, m.second((y * y + m.floor).rsqrt()), y.mean(1), z.softmax(1), z.flatten(1)

    layers = {
        "first": nn.Conv2d(3, 5, 3),
        "second": nn.Conv2d(5, 7, 1),
        "third": nn.Conv2d(12, 3, 3),
    }
    return Example(net(forward, floor=torch.ones(5, 1, 1), **layers), randn((2, 3, 9, 8)))


@case()
def batch_norm():
    layers = [
        nn.BatchNorm2d(5),
        nn.BatchNorm2d(16, affine=False, eps=0.1),
        nn.BatchNorm1d(7),
        nn.Sequential(nn.Conv2d(6, 9, 3, groups=3), nn.BatchNorm2d(9), nn.ReLU(inplace=True)),
        nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 4, 3, padding=1)),
        nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)),  # norms the axis that is not the output
    ]
    shapes = (2, 5, 3, 7), (1, 16, 4, 4), (3, 7), (2, 6, 5, 5), (1, 3, 5, 5), (2, 6, 6)
    return side_by_side(layers, *shapes)


@case()
def batch_norm_of_shared_convolutions():
    """Folding changes neither a weight nor a result that something else uses."""

    def forward(m, a, b, c):
        y = m.conv(c)
        return m.first(m.conv(a)), m.second(m.conv(b)), m.first(y) * y.sigmoid()

    model = net(forward, conv=nn.Conv2d(2, 4, 3), first=nn.BatchNorm2d(4), second=nn.BatchNorm2d(4))
    return Example(trained(model), randn(*[(1, 2, 5, 6)] * 3))


class Block(nn.Module):
    """conv + batch norm + residual + relu."""

    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return y.relu_()


@case()
def residual_blocks():
    chains = [nn.Sequential(Block(channels), Block(channels)) for channels in (32, 5)]
    return side_by_side(chains, (2, 32, 14, 14), (1, 5, 7, 9))


@case()
def summed_convolutions():
    """A shortcut, a padded partner, one that has another reader, and two that differ in shape."""

    def forward(m, x):
        x = m.first(x).relu()
        y = (m.wide(m.narrow(x).relu()) + m.shortcut(x)).relu()
        kept = m.kept(y)
        return m.padded(y) + m.plain(-y), kept + m.other(y * 2), kept, m.a(y) + m.b(y[:, :, :1])

    model = net(
        forward,
        first=nn.Conv2d(8, 128, 1),
        narrow=nn.Conv2d(128, 64, 3, 2, 1),
        wide=nn.Sequential(nn.Conv2d(64, 192, 1, bias=False), nn.BatchNorm2d(192)),
        shortcut=nn.Conv2d(128, 192, 1, 2, bias=False),
        padded=nn.Conv2d(192, 21, 3, padding=1),
        plain=nn.Conv2d(192, 21, 1),
        **{name: nn.Conv2d(192, 16, 1) for name in ("kept", "other", "a", "b")},
    )
    return Example(trained(model), randn((2, 8, 13, 10)))


@case()
def stems():
    """Few channels. A NaN must reach only the windows that hold it."""
    layers = [
        nn.Conv2d(3, 24, 7, 2, 3),
        nn.Conv2d(3, 16, (2, 3), (1, 2), (0, 2), (3, 2)),
        nn.Conv2d(1, 8, (1, 10), (1, 5)),
        nn.Conv2d(7, 10, 4, 4),
    ]
    example = side_by_side(layers, (2, 3, 33, 30), (1, 3, 20, 21), (2, 1, 1, 403), (1, 7, 16, 19))
    example.args[0][0][0, 1, 16, 12] = NAN
    return example


def by_definition(example):
    """cuDNN, and oneDNN's bfloat16 on some processors, spread a NaN further than the window."""
    plain = type(example.model).forward

    def forward(m, *args):
        torch._C._set_mkldnn_enabled(False), torch._C._set_cudnn_enabled(False)
        try:
            return plain(m, *args)
        finally:
            torch._C._set_mkldnn_enabled(True), torch._C._set_cudnn_enabled(True)

    type(example.model).forward = forward
    return example


def spoil(example):
    """Gives each input an infinity of each sign and a NaN, far apart."""
    for x in example.args[0]:
        pixels = x.flatten(2)
        pixels[0, 0, 0], pixels[0, -1, pixels.shape[2] // 2], pixels[-1, 1, -2] = INF, NAN, -INF
    return example


@case()
def transposed():
    """Phases of the stride that have unequal taps or none. No zero may stand in for a tap."""
    layers = [
        nn.ConvTranspose2d(16, 8, 3, 2, 1, output_padding=1),
        nn.ConvTranspose2d(4, 6, (3, 2), (1, 3), (2, 0), (0, 2), groups=2, dilation=(2, 1)),
        nn.ConvTranspose2d(8, 8, (4, 1), 2, groups=8, bias=False, dilation=(2, 1)),
        nn.ConvTranspose1d(3, 5, 7, 5, 4, output_padding=3, dilation=3),
        nn.ConvTranspose1d(8, 3, 5, 4, dilation=6),
        nn.ConvTranspose3d(4, 2, (3, 2, 2), 2, (1, 0, 1), dilation=(1, 3, 1)),
    ]
    shapes = (2, 16, 7, 6), (1, 4, 7, 5), (1, 8, 5, 6), (2, 3, 11), (1, 8, 19), (1, 4, 4, 5, 3)
    return spoil(side_by_side(layers, *shapes))


@case([torch.float32, torch.float16])
def transposed_with_infinite_weights():
    """No padding may meet them, whether they are known or come with the call."""

    def forward(m, x, w, b):
        return m.up(x), F.conv_transpose2d(x, w, b, 2, 1, groups=2)

    up, (x, w, b) = nn.ConvTranspose2d(8, 4, 4, 2), randn((2, 8, 5, 6), (8, 3, 3, 5), (6,))
    spoilt = w.clone()
    up.weight.data[1, 2, 0, 3], spoilt[5, 1, 0, 0], spoilt[0, 2, 2, 4] = INF, -INF, NAN
    return by_definition(Example(net(forward, up=up), (x, w, b), other_args=((x, spoilt, b),)))


@case()
def infinities_beside_padding():
    """Zeros that align channels, filters and rows of windows, and weights that a norm shrinks."""
    faint = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
    layers = [
        nn.Conv2d(3, 16, 7, 2, 3),
        nn.Sequential(nn.Conv2d(5, 3, 1), nn.Conv2d(3, 5, 3, padding=1)),
        nn.Conv2d(20, 12, 3, groups=2, dilation=2),
        nn.Conv2d(12, 12, 3, 2, 1, groups=12),
        nn.Conv3d(3, 4, 2, padding=1),
        faint,
    ]
    shapes = (
        (1, 3, 23, 20),
        (1, 5, 7, 8),
        (1, 20, 9, 9),
        (1, 12, 9, 8),
        (1, 3, 4, 4, 4),
        (1, 8, 3, 4),
    )
    example = by_definition(spoil(side_by_side(layers, *shapes)))
    for layer in layers[1]:
        layer.weight.data.abs_()  # so that infinities pass through both
    faint[0].weight.data[2] /= 100
    faint[1].weight.data[2] = 1e-6
    return example


@case(dtypes=[torch.float32])
def three_by_three_with_faint_taps():
    """An infinity takes its sign from a tap that is lost in the rounding of the others."""

    def forward(m, x, huge):
        return m.conv(x), m.conv(huge)

    conv, x = nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 10, 10)
    taps = conv.weight.data[:, 3]
    taps[:8, 1, 1], taps[8:16, 1, 1], taps[16:24, 0, 1], taps[24:, 1, 2] = 0, 1e-12, -1e-12, 1e-12
    x[0, 3, 4, 5], x[0, 3, 8, 1] = INF, -INF
    huge = torch.zeros_like(x)
    huge[0, :2] = 3e38
    return Example(net(forward, conv=conv), (x, huge))


@case()
def max_pool():
    def forward(x, special):
        return (
            F.max_pool2d(x, 2),
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, (2, 3), (1, 2), (1, 0)),
            F.max_pool2d(x, 3, 2, 1, dilation=2),
            F.max_pool2d(x, 3, 3, ceil_mode=True),
            F.max_pool2d(x[0], 2, 2, 1, ceil_mode=True),
            F.max_pool2d(special, 3, 2, 1),
        )

    # Negative throughout, so that padding with zeros shows.
    x, special = torch.randn(2, 5, 11, 13) - 9, torch.randn(1, 16, 8, 8)
    special[0, 0, 3, 3], special[0, 1], special[0, 2, 0, 0] = NAN, -INF, INF
    return Example(forward, (x, special))


@case()
def windows_larger_than_the_image():
    """EfficientNet pools 7 x 7 pixels with a window of 1280."""

    def forward(x):
        return (
            F.avg_pool2d(x, 1280, ceil_mode=True),
            F.avg_pool2d(x, (7, 6)),
            F.avg_pool2d(x, (9, 8), 1, 4),
            F.avg_pool2d(x, 13, 2, 6, count_include_pad=False),
            F.max_pool2d(x, 13, 1, 6, return_indices=True),
            F.max_pool2d(x, 5, 1, 2, dilation=2),
            F.adaptive_max_pool2d(x, 1, return_indices=True),
        )

    return Example(forward, (torch.randn(2, 5, 7, 6) - 9,))


@case()
def adaptive_avg_pool():
    def forward(x, features):
        sizes = 1, (5, 7), (4, 5), (13, 3), (None, 2), (0, 2)
        return [F.adaptive_avg_pool2d(x, size) for size in sizes], F.adaptive_avg_pool2d(
            features, 1
        )

    return Example(forward, randn((2, 3, 10, 7), (1, 512, 7, 7)))
