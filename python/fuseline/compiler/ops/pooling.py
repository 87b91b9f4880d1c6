"""Pooling over the last one, two or three axes, and the matrix of an image's windows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop, scatter
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.ir.scalar import Scalar, apply
from fuseline.compiler.ops.constants import filled
from fuseline.compiler.ops.pointwise import as_stored, is_nan
from fuseline.compiler.ops.reductions import finish, mean, reduce
from fuseline.compiler.ops.registry import Result, lowers
from fuseline.compiler.ops.views import reshape


def each_axis(values: Sequence[int], rank: int) -> tuple[int, ...]:
    """One number may stand for all the axes."""
    return tuple(values) * (rank // len(values))


@dataclass(frozen=True)
class _Window:
    """On one axis: `taps` positions from `first`, `step` apart, of which those before `end`."""

    first: Index
    taps: Index
    end: Index
    step: int = 1

    def within(self, size: Index) -> "_Window":
        """The same, with no more taps than an axis has room for."""
        room = ix.ceil_div(ix.upper(size), self.step)
        if ix.upper(self.taps) <= room:
            return self
        skipped = ix.ceil_div(ix.maximum(-self.first, 0), self.step)
        return replace(self, first=self.first + skipped * self.step, taps=room)

    def covers(self, size: Index) -> bool:
        return self.step == 1 and ix.at_most(self.first, 0) and ix.at_most(size, self.end)


Windows = Callable[[Shape], list[_Window]]  # of an element of the result


def _sliding(rank: int, *geometry: Sequence[int]) -> Windows:
    size, stride, padding, dilation = geometry
    axes = list(
        zip(*(each_axis(x, rank) for x in (size, stride or size, padding, dilation)), strict=True)
    )
    return lambda i: [
        _Window(p * step - pad, taps, p * step - pad + taps * gap, gap)
        for p, (taps, step, pad, gap) in zip(i[-rank:], axes, strict=True)
    ]


def _adaptive(rank: int, out: Result, x: Value) -> Windows:
    return lambda i: [
        _Window(p * n // m, ix.ceil_div(n, m) + int(n % m != 0), ix.ceil_div((p + 1) * n, m))
        for p, n, m in zip(i[-rank:], x.shape[-rank:], out.shape[-rank:], strict=True)
    ]


def _fold(
    combiner: str, x: Value, i: Shape, windows: Windows, term: Callable[..., Scalar]
) -> Scalar:
    """Combine `term(element, its position in the plane)` over the window of `i`."""
    spans = windows(i)
    plane = x.shape[-len(spans) :]
    spans = [span.within(size) for span, size in zip(spans, plane, strict=True)]

    def tap(*k: Index) -> Scalar:
        point = [span.first + n * span.step for span, n in zip(spans, k, strict=True)]
        counted = sc.inside(point, plane) & sc.inside(point, [span.end for span in spans])
        found = term(at(x, *i[: -len(spans)], *point), ix.flatten(point, plane))
        return sc.where(counted, found, sc.identity(combiner, found.dtype))

    return sc.combine("fold", combiner, [span.taps for span in spans], tap)


def _pooled(combiner: str, out: Result, x: Value, windows: Windows) -> Value:
    """In the compute type. One window over the whole plane is a reduction, which threads share."""
    if 0 in out.shape:
        return filled(Result(out.shape, x.dtype.compute), 0)
    spans = windows(ix.axes(out.shape))
    axes = range(-len(spans), 0)
    if all(out.shape[d] == 1 and spans[d].covers(x.shape[d]) for d in axes):
        return reduce(combiner, x, axes)
    return loop(
        out.shape, x.dtype.compute, lambda *i: _fold(combiner, x, i, windows, lambda a, _: a)
    )


def _maxima(out: Result, x: Value, windows: Windows) -> list[Value]:
    """With the position of the first maximum, or of the last NaN."""
    peaks = finish(out, _pooled("maximum", out, x, windows))
    stored = as_stored(x)

    def position(*i: Index) -> Scalar:
        def rank(a: Scalar, place: Index) -> Scalar:
            is_peak = apply("eq", a, sc.rounded(at(peaks, *i), x.dtype))
            other = sc.where(is_peak, sc.of_index(place), sc.identity("minimum", DType.INT64))
            return sc.where(is_nan(a), sc.of_index(-1 - place), other)

        best = _fold("minimum", stored, i, windows, rank)
        return sc.where(best < 0, -1 - best, best)

    return [peaks, loop(out.shape, DType.INT64, position)]


def _max_pool(rank: int, out: Result, x: Value, *args: Any) -> list[Value]:
    return _maxima(out, x, _sliding(rank, *args[:4]))


def _adaptive_max_pool(rank: int, out: Result, x: Value, _size: Any) -> list[Value]:
    return _maxima(out, x, _adaptive(rank, out, x))


def _averages(out: Result, x: Value, windows: Windows, count: Callable[..., Index]) -> Value:
    sums = _pooled("add", out, x, windows)

    def body(*i: Index) -> Scalar:
        return at(sums, *i) / sc.of_index(count(windows(i)), x.dtype)

    return loop(out.shape, out.dtype, body)


def _adaptive_avg_pool(rank: int, out: Result, x: Value, _size: Any) -> Value:
    if out.shape[-rank:] == (1,) * rank:
        return finish(out, mean(x, range(-rank, 0)))
    return _averages(
        out, x, _adaptive(rank, out, x), lambda spans: ix.product(w.end - w.first for w in spans)
    )


def _avg_pool(rank: int, out: Result, x: Value, *args: Any) -> Value:
    size, stride, padding, _ceil_mode, count_padding, *override = args
    divisor = override[0] if override else None
    margins = [pad * count_padding for pad in each_axis(padding, rank)]

    def count(spans: list[_Window]) -> Index:
        return divisor or ix.product(
            ix.minimum(span.end, limit + margin) - ix.maximum(span.first, -margin)
            for span, limit, margin in zip(spans, x.shape[-rank:], margins, strict=True)
        )

    return _averages(out, x, _sliding(rank, size, stride, padding, [1]), count)


for _rank in (1, 2, 3):
    lowers(f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    lowers(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    lowers(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))
    lowers(f"adaptive_avg_pool{_rank}d")(partial(_adaptive_avg_pool, _rank))
for _rank in (2, 3):
    lowers(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_avg_pool, _rank))


@lowers("max_unpool2d", "max_unpool3d")
def _max_unpool(out: Result, x: Value, positions: Value, size: list[Index], *_: Any) -> Value:
    lead = x.rank - len(size)
    planes = filled(Result((*x.shape[:lead], ix.product(size)), out.dtype), 0)

    def body(*i: Index) -> tuple[Shape, Scalar, Scalar]:
        place, valid = sc.lookup(at(positions, *i), planes.shape[-1])
        return (*i[:lead], place), at(x, *i), valid

    return reshape(scatter(planes, x.shape, body), out.shape)


def _window_counts(image: Shape, *geometry: Sequence[int]) -> list[Index]:
    return [
        (n + 2 * pad - gap * (taps - 1) - 1) // step + 1
        for n, taps, gap, pad, step in zip(image, *geometry, strict=True)
    ]


@lowers("im2col")
def _windows_of_image(out: Result, x: Value, *args: Sequence[int]) -> Value:
    size, dilation, padding, stride = geometry = [each_axis(arg, 2) for arg in args]
    windows = _sliding(2, size, stride, padding, dilation)

    def body(*i: Index) -> Scalar:
        point = [w.first + tap * w.step for w, tap in zip(windows(i), i[-4:-2], strict=True)]
        return sc.where(sc.inside(point, x.shape[-2:]), at(x, *i[:-4], *point), 0)

    shape = (*x.shape[:-2], *size, *_window_counts(x.shape[-2:], *geometry))
    return reshape(loop(shape, x.dtype, body), out.shape)


@lowers("col2im")
def _image_of_windows(out: Result, x: Value, _size: Any, *args: Sequence[int]) -> Value:
    size, dilation, padding, stride = geometry = [each_axis(arg, 2) for arg in args]
    counts = _window_counts(out.shape[-2:], *geometry)
    x = reshape(x, (*out.shape[:-2], *size, *counts))

    def body(*i: Index) -> Scalar:
        def tap(*k: Index) -> Scalar:
            starts = [i[d - 2] + padding[d] - k[d] * dilation[d] for d in range(2)]
            window = [starts[d] // stride[d] for d in range(2)]
            aligned = sc.below(starts[0] % stride[0] + starts[1] % stride[1], 1)
            return sc.where(aligned & sc.inside(window, counts), at(x, *i[:-2], *k, *window), 0)

        return sc.combine("fold", "add", size, tap)

    return loop(out.shape, out.dtype, body)
