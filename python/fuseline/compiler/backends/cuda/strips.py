"""Weights in the order of the matrix units' fragments, as cuda_kernels/strips.cuh has it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.operands import Layouts
from fuseline.compiler.backends.syntax import c_type
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index, ceil_div
from fuseline.compiler.ir.scalar import Scalar, apply
from fuseline.compiler.ir.weight import assume, on_any_device
from fuseline.compiler.ops.codes import bits_of, float_of
from fuseline.compiler.ops.constants import derived, weight_of
from fuseline.compiler.ops.views import reshape
from fuseline.compiler.ops.weight_formats import BlockFormat, WeightFormat

STRIP, GROUP = 8, 128  # rows and columns
_PIECE = 1 << 24  # weights packed at a time
_WINDOW = 8  # values of a high byte that 3 bits tell apart
_OVERFLOWS = 64  # of so many rows of groups, one may have several weights outside its window


class Place(NamedTuple):
    """Where a weight is."""

    group: Index  # its first word
    row: Index
    lane: Index  # of the row's four
    number: Index  # of the lane's 32


def _by_lane(x: Tensor, itemsize: int) -> Tensor:
    """`[strip, group, row, lane, number]`, of a matrix of whole strips and groups."""
    run = 4 // itemsize
    parts = x.view(len(x) // STRIP, STRIP, -1, GROUP // (4 * run), 4, run)
    return parts.permute(0, 2, 1, 4, 3, 5).flatten(4)


def _by_row(x: Tensor, groups: int) -> Tensor:
    """`[strip, group, row, part]`, of what each row of each group has."""
    return x.view(len(x) // STRIP, STRIP, groups, -1).transpose(1, 2)


def _padded(x: Tensor, columns: int) -> Tensor:
    return F.pad(x, (0, columns - x.shape[1], 0, -len(x) % STRIP))


def _words(x: Tensor) -> Tensor:
    return x.contiguous().view(torch.int32)


def _joined(codes: Tensor, headers: Tensor | None = None) -> Tensor:
    """Groups, from the words of their lanes and rows."""
    runs = [*codes.split(4, 4), *([] if headers is None else [headers])]
    return torch.cat([x.flatten(2) for x in runs], 2).flatten()


@dataclass(frozen=True)
class Strips(WeightFormat):
    """A matrix as one tensor of words. This class stores the weights as they are."""

    dtype: DType
    columns: int  # of the product, which are the matrix's rows
    depth: int
    matrices: int = field(default=1, kw_only=True)  # one below the other, all among `columns`

    @property
    def codes(self) -> str:
        """Its type in the kernels."""
        return "PlainCodes<T>"

    @property
    def lane_words(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def header_words(self) -> int:
        return 0

    @property
    def words(self) -> int:
        """Of a group."""
        return 32 * self.lane_words + STRIP * self.header_words

    @property
    def strips(self) -> int:
        return ceil_div(self.columns, STRIP)

    @property
    def groups(self) -> int:
        return ceil_div(self.depth, GROUP)

    @property
    def size(self) -> int:
        return self.strips * self.groups * self.words

    def write(self, hooks: Hooks) -> None:
        """What `fl::Strips` asks of an Op."""
        hooks.out.line(f"using Codes = fl::{self.codes};")
        hooks.constants(strips=self.strips, groups=self.groups)
        name = hooks.pointers["b"].name
        hooks.out.line(f"FL_INLINE const int32_t* weights() const {{ return {name}; }}")
        if hooks.group.has_operand("chosen"):
            batches = hooks.group.operand("chosen").value.shape[0]
            with hooks.method("int first_strip", {"batch": batches}) as (batch,):
                first = hooks.matrix(batch, self.matrices) * (self.strips // self.matrices)
                hooks.give(sc.of_index(first, DType.INT32))

    def pack(self, *parts: Tensor) -> Tensor:
        """From the parts of a matrix in its own format."""
        packed = parts[0].new_zeros(self.size, dtype=torch.int32)
        for words, rows in self._pieces(packed, parts):
            words.copy_(self._encode(*rows))
        return packed

    def restore(self, packed: Value, part: Value) -> Value:
        """One of those parts again, for a loop that reads it."""

        def body(_batch: Index, n: Index, k: Index) -> Scalar:
            place, run = self._place(n, k), 4 // self.dtype.itemsize
            word = self._code(packed, place, place.number // run)
            return float_of(
                bits_of(word, place.number % 2 * 16, 16) if run > 1 else word, self.dtype
            )

        return loop(part.shape, part.dtype, body)

    def _pieces(
        self, packed: Tensor, parts: tuple[Tensor, ...]
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        strip_words, step = self.groups * self.words, max(_PIECE // (STRIP * self.depth), 1)
        for first in range(0, self.strips, step):
            end = min(first + step, self.strips)
            rows = [x[0, first * STRIP : end * STRIP] for x in parts]
            yield packed[first * strip_words : end * strip_words], rows

    def _encode(self, *parts: Tensor) -> Tensor:
        weights = _padded(parts[0], self.groups * GROUP)
        return _joined(_words(_by_lane(weights, self.dtype.itemsize)))

    def _place(self, n: Index, k: Index) -> Place:
        run, column = 4 // self.dtype.itemsize, k % GROUP
        group = (n // STRIP * self.groups + k // GROUP) * self.words
        return Place(group, n % STRIP, column // run % 4, column // (4 * run) * run + column % run)

    def _code(self, packed: Value, place: Place, word: Index, first: int = 0) -> Scalar:
        """The lane's word that is so far from its `first`, which begins a run."""
        run, lane = min(self.lane_words - first, 4), place.row * 4 + place.lane
        return at(packed, place.group + 32 * (first + word // run * run) + lane * run + word % run)

    def _header(self, packed: Value, place: Place, word: Index = 0) -> Scalar:
        return at(packed, place.group + 32 * self.lane_words + place.row * self.header_words + word)


@dataclass(frozen=True)
class ScaledStrips(Strips):
    source: BlockFormat
    scale_type: DType

    @property
    def codes(self) -> str:
        return f"ScaledCodes<T, {c_type(self.scale_type)}, {self.source.in_kernels}>"

    @property
    def lane_words(self) -> int:
        return self.source.bits

    @property
    def header_words(self) -> int:
        return self.source.width("scales", GROUP) * self.scale_type.itemsize // 4

    @property
    def _planes(self) -> list[tuple[int, int]]:
        """The parts of a code that have words of their own: the bits below each, and its own."""
        return [(0, 4), (4, 2)] if self.source.bits == 6 else [(0, self.source.bits)]

    def _encode(self, *parts: Tensor) -> Tensor:
        codes, scales = self.source.codes.unpack(parts[0]), parts[1]
        lanes, planes = _by_lane(_padded(codes, self.groups * GROUP), self.dtype.itemsize), []
        for below, bits in self._planes:
            own = (lanes >> below & (1 << bits) - 1).unflatten(4, (bits, -1, 2)).transpose(5, 6)
            first, *others = own.flatten(4).unflatten(4, (-1, 8 // bits)).unbind(5)
            planes.append(sum((x << n * bits for n, x in enumerate(others, 1)), first))
        scales = _padded(scales, self.source.width("scales", self.groups * GROUP))
        return _joined(_words(torch.cat(planes, 4)), _words(_by_row(scales, self.groups)))

    def restore(self, packed: Value, part: Value) -> Value:
        per_group = self.source.width("scales", GROUP)

        def plane(place: Place, below: int, bits: int) -> Scalar:
            word = self._code(packed, place, place.number // (32 // bits), below)
            first = place.number % (32 // bits) // 2 * bits + place.number % 2 * 16
            return bits_of(word, first, bits) * (1 << below)

        def byte(_batch: Index, n: Index, i: Index) -> Scalar:
            def code(k: Index) -> Scalar:
                return reduce(add, (plane(self._place(n, k), *x) for x in self._planes))

            return sc.cast(self.source.codes.byte(code, i), part.dtype)

        def scale(_batch: Index, n: Index, i: Index) -> Scalar:
            place, run = self._place(n, i // per_group * GROUP), 4 // part.dtype.itemsize
            word = self._header(packed, place, i % per_group // run)
            own = bits_of(word, i % 2 * 16, 16) if run > 1 else word
            return float_of(own, part.dtype) if part.dtype.is_float else own

        return loop(part.shape, part.dtype, byte if part.dtype is DType.UINT8 else scale)


@dataclass(frozen=True)
class LosslessStrips(Strips):
    """bfloat16 in 12.25 bits. After the groups come the rows of high bytes that overflow."""

    @property
    def codes(self) -> str:
        return "LosslessCodes<T>"

    @property
    def lane_words(self) -> int:
        return 12

    @property
    def header_words(self) -> int:
        return 1

    @property
    def capacity(self) -> int:
        return ceil_div(self.strips * STRIP * self.groups, _OVERFLOWS)

    @property
    def size(self) -> int:
        return super().size + self.capacity * GROUP // 4

    def escapes(self, weight: Tensor) -> Tensor:
        """How many weights of each row of each group are outside its window."""
        counts = []
        for rows in weight[0].split(max(_PIECE // self.depth, 1)):
            high = self._whole_groups(rows).view(torch.uint8)[:, 1::2].unflatten(1, (-1, GROUP))
            counts.append(self._window(high)[1].sum(-1, dtype=torch.uint8))
        return torch.cat(counts)

    def pack(self, *parts: Tensor) -> Tensor:
        packed = parts[0].new_zeros(self.size, dtype=torch.int32)
        table, used = packed[super().size :].view(torch.uint8).view(-1, GROUP), 0
        for words, (rows,) in self._pieces(packed, parts):
            lanes = _by_lane(_padded(self._whole_groups(rows), self.groups * GROUP), 2)
            low, high = (
                lanes.flatten(3).contiguous().view(torch.uint8).unflatten(3, (-1, 2)).unbind(4)
            )
            base, outside = self._window(high)
            magnitude = (high & 127).maximum(base)
            nibbles = (magnitude - base | high & 128).unflatten(3, (4, 4, 2, 4))
            first, second = (_words(x)[..., 0] for x in nibbles.unbind(5))
            rotated = second << 4 | second >> 28 & 15
            codes = torch.cat([_words(low).unflatten(3, (4, 8)), first | rotated], 4)

            count = outside.sum(3, keepdim=True, dtype=torch.uint8)
            flips, place = (magnitude ^ high & 127).max(3, keepdim=True)
            mended = (flips.int() << 8 | place.int() << 16) * (count == 1) | base
            overflows = high[count[..., 0] > 1]
            table[used : used + len(overflows)] = overflows
            rows_of_table = torch.arange(used, used := used + len(overflows), device=table.device)
            mended[count > 1] = rows_of_table.int() << 8 | 128
            words.copy_(_joined(codes, mended))
        return packed

    def restore(self, packed: Value, part: Value) -> Value:
        table = super().size

        def body(_batch: Index, n: Index, k: Index) -> Scalar:
            place = self._place(n, k)
            word, byte = place.number // 4, place.number % 4 * 8
            header, nibbles = self._header(packed, place), self._code(packed, place, 8 + word // 2)
            sign = bits_of(nibbles, (byte + word % 2 * 4 + 7) % 32, 1) * 128
            high = sign + bits_of(nibbles, byte + word % 2 * 4, 3) + (header & 127)
            own = apply(
                "eq",
                bits_of(header, 16, 7),
                sc.of_index(place.lane * 32 + place.number, DType.INT32),
            )
            high = apply("xor", high, sc.where(own, bits_of(header, 8, 8), 0))
            row = sc.clamped(bits_of(header, 8, 23), self.capacity)
            overflow = bits_of(at(packed, table + row * 32 + place.lane * 8 + word), byte, 8)
            high = sc.where((header & 128) > 0, overflow, high)
            return float_of(
                high * 256 + bits_of(self._code(packed, place, word), byte, 8), self.dtype
            )

        return loop(part.shape, part.dtype, body)

    def _whole_groups(self, rows: Tensor) -> Tensor:
        """Zeros would be outside the window. The padding meets zeros, so it must be finite."""
        padding = rows[:, -1:].nan_to_num(0, 0, 0).expand(-1, -self.depth % GROUP)
        return torch.cat([rows, padding], 1) if padding.numel() else rows.contiguous()

    @staticmethod
    def _window(high: Tensor) -> tuple[Tensor, Tensor]:
        """It ends with the largest of the last axis. Gives its base, and what is below that."""
        magnitude = high & 127
        base = magnitude.amax(-1, keepdim=True).clamp(min=_WINDOW - 1) - (_WINDOW - 1)
        return base, magnitude < base


def _stacked(matrices: Tensor) -> Tensor:
    return matrices.flatten(0, 1)[None]


@on_any_device
def _pack(format: Strips, *parts: Tensor) -> Tensor:
    return format.pack(*map(_stacked, parts))


@on_any_device
def _is_compressible(format: LosslessStrips, weight: Tensor) -> bool:
    return int((format.escapes(_stacked(weight)) > 1).sum()) <= format.capacity


def in_strips(product: Value, source: WeightFormat, layouts: Layouts) -> tuple[Strips, Value]:
    """A product's known matrix. Loops that read it then read the strips, so it is stored once."""
    matrices, columns = map(ix.upper, product.inputs[1].shape[:2])
    parts = product.inputs[1 : 1 + len(source.parts)]
    sizes = product.dtype, matrices * columns, ix.upper(product.inputs[0].shape[2])
    format = Strips(str(product.dtype), *sizes, matrices=matrices)
    if isinstance(source, BlockFormat):
        format = ScaledStrips(source.name, *sizes, source, parts[1].dtype, matrices=matrices)
    elif layouts.lossless and product.dtype is DType.BFLOAT16:
        twelve = LosslessStrips("lossless12", *sizes, matrices=matrices)
        pays = twelve.size < format.size
        if pays and assume("to fit in 12 bits", _is_compressible, twelve, weight_of(parts[0])):
            format = twelve
    packed = derived([format.size], DType.INT32, _pack, format, *parts)
    for part in (reshape(x, (1, format.columns, x.shape[2])) for x in parts):
        layouts.moved(part, partial(format.restore, packed, part))
    return format, packed
