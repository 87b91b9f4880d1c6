"""Sorting, selection and searching.

What is sorted is words: 32 bits that order an element, above the 32 of its position. No two of a
row are equal, so every algorithm gives the same order, and that is the stable one.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop, scatter, streamed, unwritten
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Streaming, Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.comparisons import common_type
from fuseline.compiler.ops.constants import filled, torch_dtype
from fuseline.compiler.ops.pointwise import as_stored, convert, elementwise, is_nan, operand
from fuseline.compiler.ops.reductions import reduce
from fuseline.compiler.ops.registry import Result, UnsupportedError, lowers
from fuseline.compiler.ops.views import moved, narrow, ranked, reshape

POSITION, WORD = DType.INT32, DType.INT64
NO_WORD = (1 << 63) - 2  # pads a run. It is greater than any word, and one more does not overflow.
_RUN = 8
# A top-k takes a round for each within these, where launches cost more than the work.
_MOST_ROUNDS, _LONGEST_ROW, _MOST_ROWS = 10, 512, 16


def count_leading(
    size: Index, holds: Callable[[Index], Scalar], among: Index | None = None
) -> Scalar:
    """By binary search, how many positions below `size` pass a test that the first ones pass.

    Only the first `among` are tried.
    """
    if ix.upper(size) >= 1 << 30:
        raise UnsupportedError("a row of 2^30 elements is too long to search")
    found = sc.const(0, POSITION)
    limit = sc.of_index(size if among is None else ix.minimum(size, among), POSITION)
    for bit in reversed(range(ix.upper(size).bit_length())):
        last = found + ((1 << bit) - 1)
        position = 0 if size == 1 else ix.Lookup(where(last < limit, last, 0), size)
        found = where((last < limit) & holds(position), found + (1 << bit), found)
    return found


def _word(key: Scalar, position: Index) -> Scalar:
    return sc.cast(key, WORD) * (1 << 32) + sc.of_index(position, WORD)


def position_in(word: Scalar) -> Scalar:
    return sc.cast(word & 0x7FFFFFFF, POSITION)


def key_in(word: Scalar) -> Scalar:
    return sc.cast(apply("shift_right", word, 32), POSITION)


@dataclass(frozen=True)
class Sort(Streaming):
    """The least words of each row of a matrix, in order. Along a row, their positions ascend."""

    word: Scalar
    key_bits: int = 32  # With fewer, no key is negative.

    @property
    def hooks(self) -> tuple[Scalar, ...]:
        return (self.word,)

    def decompose(self, value: Value) -> Value:
        """Short runs are sorted by counting, and then merge."""
        (words,), width = value.inputs, min(ix.upper(value.inputs[0].shape[1]), _RUN)
        rows, size = words.shape
        length = ix.ceil_div(size, width) * width

        def padded(row: Index, j: Index) -> Scalar:
            return where(sc.below(j, size), at(words, row, j), NO_WORD)

        runs = merged(copy(loop((rows, length), WORD, padded)), 1, width)
        return narrow(merged_whole(runs, width, 2), 1, 0, value.shape[1])


def merged(runs: Value, length: int, count: int) -> Value:
    """Each `count` sorted runs of `length` become one. A word counts those that precede it."""
    total = runs.shape[1]

    def body(row: Index, j: Index) -> tuple[Sequence[Index], Scalar, Scalar]:
        first, own, word = j // (count * length) * count, j // length % count, at(runs, row, j)

        def preceding(other: Index) -> Scalar:
            bound = word + sc.cast(sc.below(other, own), WORD)  # only padding is ever equal
            start = (first + other) * length
            return count_leading(length, lambda k: at(runs, row, start + k) < bound, total - start)

        place = sc.of_index(first * length + j % length, POSITION)
        for step in range(1, count):
            place = place + preceding((own + step) % count)
        return (row, sc.clamped(place, total)), word, sc.TRUE

    return scatter(unwritten(runs.shape, WORD), runs.shape, body)


def merged_whole(runs: Value, length: int, most: int) -> Value:
    """Sorted rows, from sorted runs of `length`, of which up to `most` merge at a time."""
    while (count := ix.ceil_div(ix.upper(runs.shape[1]), length)) > 1:
        rounds = next(n for n in itertools.count(1) if most**n >= count)
        ways = next(n for n in itertools.count(2) if n**rounds >= count)
        runs, length = merged(runs, length, ways), length * ways
    return runs


def least_words(words: Value, count: Index, key_bits: int = 32) -> Value:
    return Value(Sort(streamed(words), key_bits), (words,), (words.shape[0], count), WORD)


@dataclass(frozen=True)
class Select(Streaming):
    """The word of each row of a matrix that has the rank in the second input, a column."""

    word: Scalar
    rank: Scalar

    @property
    def hooks(self) -> tuple[Scalar, ...]:
        return self.word, self.rank

    def decompose(self, value: Value) -> Value:
        words, ranks = value.inputs
        return picked(least_words(words, words.shape[1]), ranks)


def _keys(x: Value, *, descending: bool) -> list[Value]:
    """The rows as matrices of int32 that sort alike, the least significant first."""
    x = as_stored(reshape(x, (ix.product(x.shape[:-1]), x.shape[-1])))
    if ix.upper(x.shape[1]) >= 1 << 30:
        raise UnsupportedError("a row of 2^30 elements is too long to sort")

    def key(part: int, *i: Index) -> Scalar:
        whole = WORD if x.dtype.itemsize == 8 else POSITION
        number = at(x, *i)
        number = (
            sc.make("ordinal", whole, (number,)) if x.dtype.is_float else sc.cast(number, whole)
        )
        if whole is WORD:
            high = apply("shift_right", number, 32)
            number = sc.cast(high if part else (number & 0xFFFFFFFF) - (1 << 31), POSITION)
        return ~number if descending else number

    return [loop(x.shape, POSITION, partial(key, n)) for n in range(1 + (x.dtype.itemsize == 8))]


def _words(keys: Value) -> Value:
    return loop(keys.shape, WORD, lambda row, j: _word(at(keys, row, j), j))


def _positions(words: Value) -> Value:
    return loop(words.shape, POSITION, lambda *i: position_in(at(words, *i)))


def sorted_words(keys: Value, key_bits: int = 32) -> Value:
    """Of a matrix of int32. The upper half of each is a key, and the lower its position."""
    return least_words(_words(keys), keys.shape[1], key_bits)


def sort_order(x: Value, count: Index | None = None, *, descending: bool = False) -> Value:
    """Where the first `count` elements of each sorted row are. Equal ones keep their order."""
    shape = (*x.shape[:-1], x.shape[-1] if count is None else count)
    if 0 in shape or x.shape[-1] == 1:
        return loop(shape, POSITION, lambda *_: sc.const(0, POSITION))
    *low, high = _keys(x, descending=descending)
    earlier = _positions(sorted_words(low[0])) if low else None
    order = _positions(least_words(_words(picked(high, earlier) if earlier else high), shape[-1]))
    return reshape(picked(earlier, order) if earlier else order, shape)


def _with_rank(x: Value, ranks: Value) -> Value:
    """Where the element of each row is that sorting would put at its rank."""
    if x.dtype.itemsize == 8 or 0 in x.shape:
        return picked(sort_order(x), ranks)
    words = _words(_keys(x, descending=False)[0])
    column = reshape(ranks, (words.shape[0], 1))
    found = Value(Select(streamed(words), streamed(column, 1)), (words, column), column.shape, WORD)
    return reshape(_positions(found), ranks.shape)


def picked(x: Value, positions: Value) -> Value:
    """The elements of each row at positions that are known to be in it."""

    def body(*i: Index) -> Scalar:
        return at(x, *i[:-1], sc.clamped(at(positions, *i), x.shape[-1]))

    return loop(positions.shape, x.dtype, body)


def _along(out: Result, x: Value, dim: int, choose: Callable[[Value], Value]) -> list[Value]:
    """The values and the positions that `choose` takes from the rows along `dim`."""
    rows = moved(ranked(x), dim, -1)
    positions = choose(rows)
    results = picked(rows, positions), convert(positions, DType.INT64)
    return [reshape(moved(result, -1, dim), out.shape) for result in results]


@lowers("sort.default")
def sort(out: Result, x: Value, dim: int, descending: bool) -> list[Value]:
    return _along(out, x, dim, partial(sort_order, descending=descending))


@lowers("sort.stable")
def _stable(out: Result, x: Value, *, dim: int = -1, descending: bool = False) -> list[Value]:
    return sort(out, x, dim, descending)


def _suits_rounds(x: Value, count: Index) -> bool:
    rows, size = ix.product(x.shape[:-1]), x.shape[-1]
    if not (isinstance(size, int) and isinstance(count, int)):
        return False
    is_small = 0 < ix.upper(rows) <= _MOST_ROWS and 1 < size <= _LONGEST_ROW
    return is_small and 0 < count <= _MOST_ROUNDS and x.dtype.compute is DType.FLOAT32


def _in_rounds(x: Value, count: int, *, largest: bool) -> list[Value]:
    """The first values and positions of sorted rows. Each is the least word after the last.

    These are reductions, so a router's choice is one dispatch with its softmax and its shares.
    """
    (keys,) = _keys(x, descending=largest)
    x, (rows, size) = reshape(x, keys.shape), keys.shape

    def signed(i: Index, j: Index) -> Scalar:
        """With a last bit for the sign, which the key of a zero lacks."""
        return _word(at(keys, i, j), 2 * j) + sc.cast(apply("copysign", 1, at(x, i, j)) < 0, WORD)

    def least_after(last: Value | None, i: Index) -> Scalar:
        def term(j: Index) -> Scalar:
            word = at(words, i, j)
            return word if last is None else where(word > at(last, i), word, NO_WORD)

        return sc.combine("reduce", "minimum", [size], term)

    def side_by_side(i: Index, n: Index) -> Scalar:
        found = at(rounds[0], i)
        for number, each in enumerate(rounds[1:], 1):
            found = where(sc.below(n, number), found, at(each, i))
        return found

    def value(*i: Index) -> Scalar:
        word = at(least, *i)
        bits = apply("abs", ~key_in(word) if largest else key_in(word))
        magnitude = sc.make("float_of_bits", DType.FLOAT32, (bits,))
        return where((word & 1) > 0, -magnitude, magnitude)

    words, rounds = loop(keys.shape, WORD, signed), list[Value]()
    for _ in range(count):
        rounds.append(loop((rows,), WORD, partial(least_after, rounds[-1] if rounds else None)))
    least = copy(loop((rows, count), WORD, side_by_side))
    positions = loop(least.shape, POSITION, lambda *i: position_in(at(least, *i)) / 2)
    return [loop(least.shape, x.dtype, value), positions]


@lowers("topk.default")
def _top(out: Result, x: Value, count: Index, dim: int, largest: bool, *_: Any) -> list[Value]:
    if x.rank and dim in (-1, x.rank - 1) and _suits_rounds(x, count):
        values, positions = _in_rounds(x, ix.upper(count), largest=largest)
        return [reshape(y, out.shape) for y in (values, convert(positions, DType.INT64))]
    return _along(out, x, dim, partial(sort_order, count=count, descending=largest))


@lowers("kthvalue.default")
def _kth(out: Result, x: Value, k: Index, dim: int, *_: Any) -> list[Value]:
    def choose(rows: Value) -> Value:
        ranks = loop((*rows.shape[:-1], 1), POSITION, lambda *_: sc.of_index(k - 1, POSITION))
        return _with_rank(rows, ranks)

    return _along(out, x, dim, choose)


def _median(skips: bool, out: Result, x: Value, dim: int | None = None, *_: Any) -> list[Value]:
    """The lower of two middle values. Unless it `skips` NaNs, the first NaN if there is one."""
    nan = torch.empty(0, dtype=torch_dtype(out.dtype), device="cpu").median().item()  # or its cast
    nothing = filled(Result((), out.dtype), nan)
    if x.size == 0:
        if dim is not None:
            raise UnsupportedError("an empty tensor has no median")
        return [nothing]

    def choose(rows: Value) -> Value:
        numbers = loop(rows.shape, POSITION, lambda *i: sc.cast(~is_nan(at(rows, *i)), POSITION))
        size = sc.of_index(rows.shape[-1], POSITION)

        def place(count: Scalar) -> Scalar:
            middle = apply("maximum", count - 1, 0) / 2
            return middle if skips else where(count < size, count, middle)

        counts = reduce("add", numbers, -1)
        return _with_rank(rows, elementwise(Result(counts.shape, POSITION), place, counts))

    found = _along(out, reshape(x, [x.size]) if dim is None else x, dim or 0, choose)
    if dim is not None or ix.lower(x.size) > 0:
        return found
    return [loop((), out.dtype, lambda: where(sc.below(0, x.size), at(found[0]), at(nothing)))]


lowers("median.default", "median.dim")(partial(_median, False))
lowers("nanmedian.default", "nanmedian.dim")(partial(_median, True))


@lowers("searchsorted.Tensor", "searchsorted.Scalar")
def search_sorted(
    out: Result,
    edges: Value,
    x: Any,
    *,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    common = common_type(edges, x)
    edges = as_stored(convert(edges if sorter is None else picked(edges, sorter), common))
    x = as_stored(x) if isinstance(x, Value) else x

    def body(*i: Index) -> Scalar:
        sought = sc.rounded(operand(x, i, common), common)

        def is_passed(j: Index) -> Scalar:
            edge = at(edges, *i[: edges.rank - 1], j)
            return ~(edge > sought if right or side == "right" else edge >= sought)

        return sc.cast(count_leading(edges.shape[-1], is_passed), out.dtype)

    return loop(out.shape, out.dtype, body)


@lowers("bucketize.Tensor", "bucketize.Scalar")
def _bucketize(out: Result, x: Any, edges: Value, *, right: bool = False) -> Value:
    return search_sorted(out, edges, x, right=right)
