"""Counter-based random bits, by SplitMix64: an element's are a function of a key and its index."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Shape
from fuseline.compiler.ir.scalar import Scalar, apply

_GAMMA = 0x9E3779B97F4A7C15
_MANTISSAS = {DType.BFLOAT16: 8, DType.FLOAT16: 11, DType.FLOAT32: 24, DType.FLOAT64: 53}


def top_bits(word: Scalar, count: int) -> Scalar:
    return apply("shift_right", word, 64 - count) & (1 << count) - 1


def mix(x: Scalar) -> Scalar:
    """SplitMix64's step: every bit of the result depends on every bit of `x`."""
    x = x + _GAMMA
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = apply("xor", x, top_bits(x, 64 - shift)) * factor
    return x


def next_key(key: Value) -> Value:
    """For the next call, or the next turn of a loop."""
    return loop((), DType.INT64, lambda: at(key) + _GAMMA)


@dataclass
class Stream:
    """That of a call, or of a turn of a loop. Each operator that draws takes a branch of it."""

    key: Value
    is_used: bool = False
    _branches: Iterator[int] = field(default_factory=itertools.count)

    def branch(self) -> Scalar:
        self.is_used = True
        return mix(mix(at(self.key)) + next(self._branches) * _GAMMA)


_stream: ContextVar[Stream] = ContextVar("stream")


@contextmanager
def drawing_from(key: Value) -> Iterator[Stream]:
    token = _stream.set(Stream(key))
    try:
        yield _stream.get()
    finally:
        _stream.reset(token)


def new_key() -> Value:
    """Of a stream that has nothing in common with the present one."""
    return loop((), DType.INT64, _stream.get().branch)


class Draws:
    """Those of one element. Each is independent of the rest, and the same wherever it is fused."""

    def __init__(self, shape: Shape, index: Shape) -> None:
        self._place = sc.of_index(ix.flatten(index, shape)) * _GAMMA

    def word(self) -> Scalar:
        return mix(_stream.get().branch() + self._place)

    def uniform(self, dtype: DType) -> Scalar:
        """From 0 to below 1, even once it is stored as `dtype`."""
        bits = _MANTISSAS[dtype]
        return _as_float(top_bits(self.word(), bits), bits, dtype) * 2.0**-bits

    def open_uniform(self, dtype: DType) -> Scalar:
        """Neither 0 nor 1, in the compute type."""
        bits = _MANTISSAS[dtype.compute] - 1
        return (_as_float(top_bits(self.word(), bits), bits, dtype) + 0.5) * 2.0**-bits

    def exponential(self, dtype: DType) -> Scalar:
        """Above 0."""
        return -apply("log", self.open_uniform(dtype))

    def normal(self, dtype: DType) -> Scalar:
        """By Box and Muller. In float32, the radius and the angle share a word."""
        if dtype is DType.FLOAT64:
            radius, turn = self.open_uniform(dtype), self.uniform(dtype)
        else:
            word = self.word()
            radius = (_as_float(top_bits(word, 31), 31, dtype) + 0.5) * 2.0**-31
            turn = _as_float(word & (1 << 24) - 1, 24, dtype) * 2.0**-24
        return apply("sqrt", -2 * apply("log", radius)) * apply("cos", (turn - 0.5) * math.tau)


def _as_float(x: Scalar, bits: int, dtype: DType) -> Scalar:
    return sc.cast(sc.cast(x, DType.INT32) if bits < 32 else x, dtype)
