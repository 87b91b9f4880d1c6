"""A sort of long rows, by passes over the digits of their keys, from the least significant."""

from dataclasses import dataclass

from fuseline.compiler.backends import streaming
from fuseline.compiler.backends.gpu_templates import Launch
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.target import Selected
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.build import streamed
from fuseline.compiler.ir.graph import Streaming, Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.sorting import POSITION, WORD

_THREADS = 512
_STEP = 4 * _THREADS  # words
_MOST_TILES = 256  # of a row, since each reads the counts of all
_FEWEST_BITS, _MOST_BITS = 5, 8


@dataclass(frozen=True)
class RadixPass(Streaming, Selected):
    """Of words, it gives their counts as `[row, tile, digit]`. With those too, it moves them."""

    inputs: tuple[Scalar, ...]
    shift: int
    bits: int
    span: int

    @property
    def hooks(self) -> tuple[Scalar, ...]:
        return self.inputs

    def flops(self, value: Value) -> Index:
        return 0

    def write(self, hooks: Hooks) -> Launch:
        (rows, length), moves = hooks.group.root.inputs[0].shape, len(self.inputs) > 1
        tiles = ix.ceil_div(length, self.span)
        hooks.sizes(length=length, tiles=tiles)
        streaming.write_input(hooks, "word", 0, "row j")
        if moves:
            streaming.write_input(hooks, "count", 1, "row tile digit")
        streaming.write_store(hooks, "row j" if moves else "row tile digit")
        arguments = self.shift, self.bits, self.span, _THREADS, int(moves)
        return Launch("radix_sort", arguments, (rows * tiles,), _THREADS)


def radix_sorted(words: Value, key_bits: int) -> Value:
    rows, length = words.shape
    bits = max(ix.ceil_div(key_bits, ix.ceil_div(key_bits, _MOST_BITS)), _FEWEST_BITS)
    span = ix.round_up(ix.ceil_div(ix.upper(length), _MOST_TILES), _STEP)
    shape = rows, ix.ceil_div(length, span), 1 << bits
    for shift in range(32, 32 + key_bits, bits):
        counts = Value(RadixPass((streamed(words),), shift, bits, span), (words,), shape, POSITION)
        op = RadixPass((streamed(words), streamed(counts, 1)), shift, bits, span)
        words = Value(op, (words, counts), words.shape, WORD)
    return words
