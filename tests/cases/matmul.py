"""Matrix products, from one row to sizes that fill a GPU, and what fuses into them."""

import torch
import torch.nn.functional as F
from torch import nn

from .case import AS_WRITTEN, HALVES, INF, NAN, Example, case, net, randn, trained, weight


@case()
def linear():
    def forward(m, x, tokens, w, b):
        constant = m.odd(x), m.no_bias(x[0]), m.to_one(x[1, 0]), m.wide(tokens), m.odd(x[:0])
        return constant, F.linear(x, w, b), m.from_one(x[..., :1])

    model = net(
        forward,
        odd=nn.Linear(37, 19),
        no_bias=nn.Linear(37, 5, bias=False),
        to_one=nn.Linear(37, 1),
        from_one=nn.Linear(1, 9),
        wide=nn.Linear(192, 328),
    )
    return Example(model, randn((2, 7, 37), (1, 197, 192), (11, 37), (11,)))


@case()
def one_row():
    def forward(m, x, odd, few):
        return m.head(x), m.odd(odd).relu(), x @ m.right, m.few(few)

    layers = {"head": nn.Linear(512, 1000), "odd": nn.Linear(1003, 67), "few": nn.Linear(256, 130)}
    return Example(
        net(forward, right=weight(512, 72), **layers), randn((1, 512), (1, 1003), (3, 256))
    )


@case()
def large():
    """Several tiles on every axis, a long sum, and sizes that no tile divides."""

    def forward(m, x, deep, a, b):
        return m.down(F.gelu(m.up(x))) + x, m.deep(deep), a @ b

    layers = {"up": nn.Linear(256, 512), "down": nn.Linear(512, 256), "deep": nn.Linear(3072, 64)}
    return Example(net(forward, **layers), randn((2, 160, 256), (40, 3072), (131, 259), (259, 133)))


@case()
def norms_between_products():
    """Before a product alone, and as the next residual too."""

    def forward(m, x):
        x = m.first(m.start(x) + x)
        x = m.down(F.gelu(m.up(x))) + x
        return m.last(m.bare(x)) + x[..., :18], m.deep(m.scaled(m.wide(x)))

    model = net(
        forward,
        start=nn.Linear(224, 224),
        first=nn.LayerNorm(224, eps=1e-12),
        up=nn.Linear(224, 328),
        down=nn.Linear(328, 224),
        bare=nn.LayerNorm(224, elementwise_affine=False),
        last=nn.Linear(224, 18, bias=False),
        wide=nn.Linear(224, 2048),
        scaled=nn.LayerNorm(2048, bias=False),
        deep=nn.Linear(2048, 24),
    )
    return Example(trained(model), randn((2, 37, 224)))


def written_rms_norm(x, scale):
    wide = x.float()
    return scale * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@case(HALVES)
def rms_norms_between_products_that_repeat():
    def forward(m, x):
        for _ in range(2):
            x = m.start(x) + x
            x = m.second(written_rms_norm(x, m.scale)) + x
            x = m.third(unit := m.norm(x)) + unit
        return x.unbind()

    x = torch.randn(5, 7, 256)
    x[0] += 30
    x[1], x[2] = 0, x[2] * 1e-3
    x[3, 0, 7], x[3, 1, 200] = NAN, INF
    layers = {name: nn.Linear(256, 256, bias=False) for name in ("start", "second", "third")}
    model = net(forward, scale=weight(256), norm=nn.RMSNorm(256, 1e-5), **layers)
    return Example(trained(model), (x,))


@case()
def norms_of_hard_rows_before_a_product():
    def forward(m, x):
        unit = m.norm(m.nothing(x[7:].expand(8, -1, -1).contiguous()) + x)
        return (m.linear(unit)[:, :, :320] + unit).unbind()

    x = torch.randn(8, 3, 320)
    x[0] += 100
    x[1] = x[1, :, :1]  # no variance
    x[2, :, 0] = 300
    x[3] *= 1e-3
    x[4] = x[4].sign() * 60_000
    x[5, 0, 7], x[5, 1, 200] = NAN, INF
    x[6] = 0
    layers = {"nothing": nn.Linear(320, 320, bias=False), "linear": nn.Linear(320, 328)}
    nn.init.zeros_(layers["nothing"].weight)
    model = net(forward, norm=nn.LayerNorm(320, eps=1e-12), **layers)
    return Example(trained(model), (x,))


@case(HALVES)
def norms_of_many_rows_before_a_product():
    model = nn.Sequential(nn.Linear(16, 96), nn.LayerNorm(96), nn.Linear(96, 1152))
    return Example(trained(model), randn((1500, 16)))


@case(HALVES)
def norm_of_a_transposed_product():
    """No epilogue has its rows."""
    model = net(
        lambda m, x: m.second(m.norm(x + m.first(x).T)),
        first=nn.Linear(96, 96),
        norm=nn.LayerNorm(96),
        second=nn.Linear(96, 40),
    )
    return Example(trained(model), randn((96, 96)))


@case(HALVES)
def norm_whose_shift_cancels_a_channel():
    model = trained(nn.Sequential(nn.Linear(64, 256), nn.LayerNorm(256), nn.Linear(256, 64, False)))
    with torch.no_grad():
        model[0].bias[7], model[1].bias[:] = 300, 0
        model[1].bias[7] = -model[:2](torch.randn(40, 64))[:, 7].mean()
    return Example(model, randn((40, 64)))


@case(HALVES)
def summed_products_of_padded_results():
    """Each term reads the result of a kernel that stores more columns than it has."""

    def forward(m, x, q, h):
        heads = F.scaled_dot_product_attention(q, q, q).transpose(1, 2).flatten(2)
        return m.a(m.conv(x).transpose(1, 2).flatten(1)) + m.b(h), m.c(-h) + m.d(heads[0])

    layers = {name: nn.Linear(192 if name == "d" else 64, 64) for name in "abcd"}
    model = net(forward, conv=nn.Conv1d(8, 2, 3, padding=1), **layers)
    return Example(model, randn((8, 8, 32), (1, 16, 8, 12), (8, 64)))


@case()
def summed_products():
    def forward(m, x, h):
        return (m.left(x) + m.right(h)).tanh(), m.square(h) + m.turned(x[:, :128]).T

    model = net(
        forward,
        left=nn.Linear(192, 64),
        right=nn.Linear(64, 64, bias=False),
        square=nn.Linear(64, 40),
        turned=nn.Linear(128, 40),
    )
    return Example(model, randn((40, 192), (40, 64)))


@case()
def batched():
    def forward(a, b, matrix, heads, keys):
        broadcast = a @ matrix, a[0, 0] @ b, a[:, :1] @ b[:1], a @ b[0]
        return a @ b, broadcast, torch.bmm(a[0], b[1]), heads @ keys.mT

    shapes = (2, 3, 5, 13), (2, 3, 13, 7), (13, 4), (2, 3, 197, 64), (2, 3, 72, 64)
    return Example(forward, randn(*shapes))


@case()
def vectors_and_empty_sums():
    def forward(u, v, matrix, stack):
        products = u @ v, matrix @ u, u @ matrix.t(), stack @ u, v @ stack.mT
        return products, u[:, None] @ v[None], matrix[:, :0] @ matrix[:0]

    return Example(forward, (torch.rand(21), torch.rand(21), *randn((6, 21), (2, 5, 21))))


@case()
def strided_operands():
    """Transposes, slices and expansions that become the strides of the product."""

    def forward(m, a, b, heads):
        transposed = a.t() @ b, a @ b.t(), torch.mm(a.t(), b[:, :40].t()), (a @ m.w.t()).t()
        split = heads.view(2, 24, 4, 16).transpose(1, 2)
        return transposed, a[3:, 1:34] @ b[:33, ::2], split @ split.mT, a.expand(2, -1, -1) @ b.mT

    return Example(net(forward, w=weight(24, 64)), randn((40, 64), (40, 64), (2, 24, 64)))


@case()
def addmm():
    def forward(m, a, b, row, matrix, column):
        return (
            torch.addmm(m.bias, a, m.w),
            torch.addmm(matrix, a, b),
            torch.addmm(column, a, b, alpha=2),
            torch.addmm(row, a, b, beta=-1.5, alpha=0.25).tanh(),
            torch.addmm(row * NAN, a, b, beta=0),
        )

    model = net(forward, w=weight(72, 48), bias=weight(48))
    return Example(model, randn((33, 72), (72, 48), (48,), (33, 48), (33, 1)))


@case()
def epilogues():
    """In float32, a library's tanh GELU in place of the erf one is outside the contract."""

    def forward(m, x, residual):
        y = [layer(x + index) for index, layer in enumerate(m.layers)]
        activated = y[0].relu(), F.gelu(y[1]), F.gelu(y[2], approximate="tanh")
        added = (y[3] + residual).relu(), y[4].relu() + residual, residual.add(y[5], alpha=-2.5)
        return activated, added, (y[6], y[6].relu()), y[7] + residual[:, :1], y[8].mT * 0.5

    model = net(forward, layers=nn.ModuleList(nn.Linear(96, 128) for _ in range(9)))
    return Example(model, randn((2, 65, 96), (2, 65, 128)))


@case()
def sibling_projections():
    """Merged although their widths and biases differ, and although one is an output."""

    def forward(m, x):
        return m.q(x), m.k(x).view(2, 17, 2, 8).transpose(1, 2), m.v(x).relu(), m.odd(x)

    layers = {"q": nn.Linear(64, 64), "k": nn.Linear(64, 16, bias=False), "v": nn.Linear(64, 16)}
    return Example(net(forward, odd=nn.Linear(64, 3), **layers), randn((2, 17, 64)))


@case()
def nan_stays_in_its_row():
    """Padding a sum with a neighbour's values times zero would spread it."""
    x = torch.randn(35, 21)
    x[1, 0] = x[33, 20] = NAN
    return Example(net(lambda m, x: m.fc(x).relu(), fc=nn.Linear(21, 40)), (x,))


@case(AS_WRITTEN)
def float32_is_not_tf32():
    """The result is made of the low bits, which TF32 drops."""

    def forward(m, x):
        return m.fc(x) - 1, m.conv(x.view(1, 256, 16, 16)) - 1

    model = net(
        forward, fc=nn.Linear(256, 256, bias=False), conv=nn.Conv2d(256, 256, 1, bias=False)
    )
    nn.init.eye_(model.fc.weight)
    nn.init.dirac_(model.conv.weight)
    return Example(model, (1 + torch.rand(256, 256) / 4096,))


@case(AS_WRITTEN)
def float32_at_the_ends_of_its_range():
    """Subnormals keep every bit, and the largest floats stay finite."""

    def forward(m, tiny, huge):
        image = huge.view(1, 64, 16, 8)
        return m.large(tiny), m.small(huge), m.conv(image), (tiny * 2.0**20) @ huge.T

    conv = nn.Conv2d(64, 32, 3, padding=1, bias=False)
    large, small = (nn.Linear(128, 64, bias=False) for _ in range(2))
    for layer, factor in ((large, 1e37), (small, 1e-38), (conv, 1e-38)):
        layer.weight.data *= factor
    model = net(forward, large=large, small=small, conv=conv)
    return Example(model, (torch.randn(64, 128) * 1e-42, torch.randn(64, 128) * 5e37))


@case()
def one_row_with_its_neighbours():
    """On a GPU these are the prologues and the paired outputs of one kernel each."""

    def forward(m, x, angles):
        kept = x.sin()  # feeds a product, and is needed again after it
        residual = kept + m.square(kept)
        normed = F.rms_norm(residual, [64])
        gated = m.down(F.silu(m.gate(normed)) * m.up(normed))
        q, v = m.both(F.layer_norm(gated, [64])).split([32, 16], dim=-1)
        turned = q * angles.cos() + torch.cat([-q[:, 16:], q[:, :16]], -1) * angles.sin()
        return residual, turned, v + 1, m.odd(gated.tanh())

    sizes = {"square": 64, "gate": 96, "up": 96, "both": 48, "odd": 37}
    layers = {name: nn.Linear(64, size) for name, size in sizes.items()}
    return Example(net(forward, down=nn.Linear(96, 64), **layers), randn((1, 64), (1, 32)))


@case((torch.float32, torch.bfloat16))
def gates():
    """On CUDA, a gate is the epilogue of its product, and a projection's ranges are too."""

    def forward(m, x, one):
        pairs, again, parts = m.pairs(x), m.again(x * 2), m.parts(one)
        gated = F.silu(m.gate(x + 1)) * m.up(x + 1), F.glu(m.halves(x - 1))
        alone = m.single(one * 2)
        ranges = parts[:, 8:24].tanh(), parts[:, 24:].sigmoid(), parts.softmax(-1)
        interleaved = pairs[:, ::2].tanh() * pairs[:, 1::2], alone[:, 1::2] - alone[:, ::2].exp()
        return gated, interleaved, F.glu(again), again, ranges

    names = "gate", "up", "halves", "pairs", "again", "parts", "single"
    layers = {name: nn.Linear(128, 96) for name in names}
    return Example(net(forward, **layers), randn((70, 128), (1, 128)))


@case()
def one_long_row():
    """Too long for a Metal threadgroup to hold, and weights so many that each takes turns."""

    def forward(m, x, short):
        gate, up = m.long(F.rms_norm(x, [8200])).chunk(2, dim=-1)
        return F.silu(gate) * up, m.tall(short)

    model = net(forward, long=nn.Linear(8200, 10), tall=nn.Linear(8, 32801))
    return Example(model, randn((1, 8200), (1, 8)))


@case([torch.float32])
def float32_keeps_its_accuracy_and_its_infinities():
    """All terms are positive, so that no rounding toward zero cancels."""
    x, w = torch.rand(24, 8192) + 1, torch.rand(40, 8192) + 1
    special, whole = torch.randn(40, 256), torch.randint(1, 4, (48, 256)).float()
    special[0, 3], special[1, 9], special[2, 0] = torch.inf, -torch.inf, torch.nan
    special[4], whole[:, 7] = torch.eye(256)[7] * torch.finfo().max, 1
    special[3, :2] = torch.tensor([torch.inf, -torch.inf])
    return Example(lambda x, w, a, b: (x @ w.T, a @ b.T), (x, w, special, whole))
