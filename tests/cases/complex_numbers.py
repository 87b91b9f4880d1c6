"""Complex numbers and Fourier transforms. Results are viewed as real, as the oracle needs."""

import torch
from torch import fft, view_as_complex, view_as_real
from torch.export import Dim

from tests.cases.case import Example, case, net, randn

FLOAT32 = (torch.float32,)


def as_real(*results):
    return [view_as_real(z.resolve_conj()) if z.is_complex() else z for z in results]


@case(FLOAT32)
def arithmetic():
    def forward(a, b, x):
        z, w = view_as_complex(a), torch.complex(b, x)
        sums = z.add(w, alpha=2j) - x, 1 - z, (z * w.conj() / (w + 3) * (2 - 1j)).exp(), z**2 / x
        parts = z.abs(), z.angle(), z.real * w.imag, torch.polar(b.abs(), x).log(), z @ w.mT
        moved = torch.cat([z, x.to(z.dtype)])[1::2].flip(0).sum(1), torch.where(x > 0, z, w[:1])
        return as_real(*sums, *parts, *moved, torch.einsum("ij,ik->jk", z, w))

    return Example(forward, randn((5, 6, 2), (5, 6), (5, 6)))


@case(FLOAT32)
def exp_of_what_is_not_finite():
    parts = torch.tensor([0, 1, torch.inf, -torch.inf, torch.nan])
    return Example(
        lambda x: as_real(view_as_complex(x).exp()), (torch.cartesian_prod(parts, parts),)
    )


@case(FLOAT32)
def directions_at_any_magnitude():
    def forward(x):
        return as_real(view_as_complex(x).sgn())

    parts = torch.tensor([0, 1e-37, -1e-20, 3, -1e20, 2e38, 3e38, torch.inf])
    return Example(forward, (torch.cartesian_prod(parts, parts),), eager_on_cpu=True)


@case(FLOAT32, dispatches=1)
def rotation_by_a_table():
    def forward(m, x):
        return view_as_real(view_as_complex(x.unflatten(-1, (-1, 2))) * m.table(x)).flatten(-2)

    table = torch.polar(torch.ones(7, 8), torch.arange(56.0).view(7, 8))
    model = net(forward)
    model.table = lambda x: table.to(x.device)
    return Example(model, randn((3, 7, 16)))


@case(FLOAT32)
def transforms_of_each_kind_of_length():
    """One pass, two and three, a prime, and a prime that is too large for a pass."""

    def forward(*signals):
        return as_real(*map(fft.rfft, signals))

    return Example(forward, randn((3, 1), (2, 30), (3, 400), (2, 4374), (2, 101), (1, 2 * 263)))


@case(FLOAT32)
def inverses_norms_and_several_axes():
    def forward(x, pairs):
        z = view_as_complex(pairs)
        there = fft.fft(z, dim=0, norm="ortho"), fft.fft(x, 9), fft.rfft2(x), fft.ihfft(x)
        back = fft.ifft2(z), fft.irfft(z), fft.irfft(z, 135, norm="forward"), fft.irfft2(z, (4, 6))
        return as_real(*there, *back, fft.fftshift(z))

    return Example(forward, randn((2, 6, 10), (5, 70, 2)))


@case(FLOAT32)
def a_transform_of_any_length():
    def forward(x):
        return fft.irfft(fft.rfft(x) * 1j, x.shape[1])

    shapes, others = (
        ({1: Dim("n", min=4, max=90)},),
        (randn((2, 4)), randn((2, 77)), randn((2, 90))),
    )
    return Example(forward, randn((2, 30)), dynamic_shapes=shapes, other_args=others)


@case(FLOAT32)
def short_time_transforms():
    def forward(m, wave):
        spectrum = torch.stft(wave, 80, 20, window=m.window, return_complex=True)
        return spectrum.abs(), torch.istft(spectrum * 0.5, 80, 20, window=m.window, length=300)

    return Example(net(forward, window=torch.hann_window(80)), randn((2, 300)))
