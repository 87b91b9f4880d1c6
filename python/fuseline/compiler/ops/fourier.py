"""Fourier transforms, by Cooley and Tukey: each pass is a product with a small matrix.

A length that is dynamic, or has a large prime factor, becomes a convolution, by Bluestein. Rows
are `[row, length, part]`, with one part if they are real.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.complex import RULES, Complex, Pair, times
from fuseline.compiler.ops.constants import constant, torch_dtype
from fuseline.compiler.ops.matmul import Matmul
from fuseline.compiler.ops.registry import Result, UnsupportedError, lowers
from fuseline.compiler.ops.views import axis, moved, narrow, permute, reshape

_RADIX = 64  # the longest of a pass, unless it is prime
_LONGEST_PRIME = 256


def _pair(x: Value, *i: Index) -> Pair:
    return at(x, *i, 0), at(x, *i, 1) if x.shape[-1] == 2 else sc.const(0, x.dtype)


def _pick(pair: Pair, part: Index) -> Scalar:
    return where(sc.below(part, 1), *pair)


def _roots(rows: int, columns: int, length: int, sign: int) -> torch.Tensor:
    """Of unity, to the power of row times column. Those on an axis are exact."""
    powers = torch.outer(*(torch.arange(n, device="cpu") for n in (rows, columns))) % length
    angles = powers.double() * (sign * math.tau / length)
    roots = torch.stack([angles.cos(), angles.sin()], -1)
    return roots.where((4 * powers % length > 0)[..., None], roots.round())


def _product(x: Value, sign: int, count: int, parts: int) -> Value:
    rows, length, given = x.shape[0], ix.upper(x.shape[1]), ix.upper(x.shape[2])
    cos, sin = _roots(count, length, length, sign).unbind(-1)
    matrix = torch.stack([torch.stack([cos, -sin], -1), torch.stack([sin, cos], -1)], 1)
    matrix = matrix[:, :parts, :, :given].reshape(1, count * parts, length * given)
    operands = reshape(x, (1, rows, length * given)), constant(matrix.to(torch_dtype(x.dtype)))
    sums = Value(Matmul(exact=True), operands, (1, rows, count * parts), x.dtype)
    return reshape(sums, (rows, count, parts))


def _radix(length: int) -> int | None:
    """The factor that leaves the passes most alike."""
    factors = [n for n in range(2, _LONGEST_PRIME + 1) if length % n == 0 and n < length]
    even = length ** (1 / max(math.ceil(math.log(length, _RADIX) - 1e-9), 2))
    return min(factors, key=lambda n: abs(math.log(n / even)), default=None)


def _transform(x: Value, sign: int, count: Index, parts: int = 2) -> Value:
    """The first `count` results of each row, and of those the first `parts`."""
    rows, length, given = x.shape
    if not (isinstance(length, int) and isinstance(count, int)):
        return _by_convolution(x, sign, count, parts)
    if (radix := _radix(length) if length > _RADIX else None) is None:
        direct = length <= _LONGEST_PRIME
        return (_product if direct else _by_convolution)(x, sign, count, parts)
    rest = length // radix
    columns = permute(reshape(x, (rows, radix, rest, given)), 0, 2, 1, 3)
    first = _product(reshape(columns, (rows * rest, radix, given)), sign, radix, 2)
    twiddles = constant(_roots(radix, rest, length, sign).to(torch_dtype(x.dtype)))

    def turned(row: Index, j: Index, part: Index) -> Scalar:
        own = _pair(first, row // radix * rest + j, row % radix)
        return _pick(times(own, _pair(twiddles, row % radix, j)), part)

    second = loop((rows * radix, rest, 2), x.dtype, turned)
    second = _transform(second, sign, ix.ceil_div(count, radix), parts)

    def in_order(row: Index, k: Index, part: Index) -> Scalar:
        return at(second, row * radix + k % radix, k // radix, part)

    return loop((rows, count, parts), x.dtype, in_order)


def _by_convolution(x: Value, sign: int, count: Index, parts: int) -> Value:
    (rows, length, _), real = x.shape, x.dtype
    size = 1 << (ix.upper(length) + ix.upper(count) - 2).bit_length()

    def chirp(j: Index, part: Index) -> Scalar:
        whole = sc.of_index(ix.maximum(length, 1))
        steps = apply("rem", sc.of_index(j) * sc.of_index(j) + whole, whole * 2) - whole
        angle = sc.cast(steps, real) / sc.cast(whole, real) * (sign * math.pi)
        return _pick((apply("cos", angle), apply("sin", angle)), part)

    chirps = copy(loop((length, 2), real, chirp))

    def padded(row: Index, j: Index, part: Index) -> Scalar:
        return where(sc.below(j, length), _pick(times(_pair(x, row, j), _pair(chirps, j)), part), 0)

    def kernel(_: Index, j: Index, part: Index) -> Scalar:
        def conjugate(distance: Index) -> Scalar:
            return _pick((at(chirps, distance, 0), -at(chirps, distance, 1)), part)

        behind = where(sc.below(size - j, length), conjugate(size - j), 0)
        return where(sc.below(j, count), conjugate(j), behind)

    a, b = (
        _transform(loop((n, size, 2), real, body), -1, size)
        for n, body in ((rows, padded), (1, kernel))
    )
    both = loop(a.shape, real, lambda r, k, p: _pick(times(_pair(a, r, k), _pair(b, 0, k)), p))
    sums = _transform(both, 1, ix.upper(count))

    def result(row: Index, k: Index, part: Index) -> Scalar:
        return _pick(times(_pair(sums, row, k), _pair(chirps, k)), part) / size

    return loop((rows, count, parts), real, result)


def _along(x: Value, dim: int, sign: int, count: Index | None = None, parts: int = 2) -> Value:
    """`x` has its parts on a last axis."""
    if 0 in x.shape or x.dtype.is_narrow_float:
        raise UnsupportedError("it is empty, or has 16 bits")
    x = moved(x, dim, -2)
    count, rows = x.shape[-2] if count is None else count, ix.product(x.shape[:-2])
    y = _transform(reshape(x, (rows, *x.shape[-2:])), sign, count, parts)
    return moved(reshape(y, (*x.shape[:-2], count, parts)), -2, dim)


def _normalised(x: Value, sizes: Sequence[Index], mode: int) -> Value:
    """Modes 1 and 2 divide by the root of the size, and by the size."""
    size = sc.of_index(ix.product(sizes), x.dtype)
    divisor = apply("sqrt", size) if mode == 1 else size
    return loop(x.shape, x.dtype, lambda *i: at(x, *i) / divisor) if mode else x


def _of_complex(out: Result, x: Complex, dims: list[int], mode: int, forward: bool) -> Complex:
    y = x.pairs()
    for dim in dims:
        y = _along(y, axis(dim, x.real.rank), -1 if forward else 1)
    return Complex.of_pairs(_normalised(y, [out.shape[d] for d in dims], mode))


def _of_real(out: Result, x: Value, dims: list[int], mode: int, _one_sided: bool) -> Complex:
    y = reshape(x, (*x.shape, 1))
    for dim in reversed(dims):
        y = _along(y, axis(dim, x.rank), -1, out.shape[dim])
    return Complex.of_pairs(_normalised(y, [x.shape[d] for d in dims], mode))


def _to_real(out: Result, x: Complex, dims: list[int], mode: int, length: Index) -> Value:
    *others, last = (axis(dim, x.real.rank) for dim in dims)
    half = narrow(x.pairs(), last, 0, length // 2 + 1)
    for dim in others:
        half = _along(half, dim, 1)

    def mirrored(*i: Index) -> Scalar:
        def element(k: Index) -> Scalar:
            return at(half, *i[:last], k, *i[last + 1 :])

        far = element(length - i[last])
        return where(
            sc.below(i[last], half.shape[last]), element(i[last]), _pick((far, -far), i[-1])
        )

    y = _along(loop((*out.shape, 2), out.dtype, mirrored), last, 1, parts=1)
    return reshape(_normalised(y, [out.shape[d] for d in dims], mode), out.shape)


RULES.update(_fft_c2c=_of_complex, _fft_r2c=_of_real, _fft_c2r=_to_real)


@lowers("unfold_backward")
def _overlap_add(out: Result, frames: Value, _: Sequence[Index], dim: int, *window: int) -> Value:
    """As an inverse short-time transform ends. Each sample sums the frames that cover it."""
    (size, hop), dim = window, axis(dim, len(out.shape))
    if not out.shape or out.dtype is DType.BOOL:
        raise UnsupportedError("it has no axes, or no sums")

    def term(i: Sequence[Index], back: Index) -> Scalar:
        frame, offset = i[dim] // hop - back, i[dim] % hop + back * hop
        covers = sc.inside([frame, offset], [frames.shape[dim], size])
        return where(covers, at(frames, *i[:dim], frame, *i[dim + 1 :], offset), 0)

    def body(*i: Index) -> Scalar:
        return sc.combine("fold", "add", [ix.ceil_div(size, hop)], partial(term, i))

    return loop(out.shape, out.dtype, body)
