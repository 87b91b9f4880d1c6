"""The tokens of a language model's step, and the operators that read what a step is given.

The model sees them as one text. They are really rows of one width, end to end, each with a slot of
the cache. Only the operators that keep something from step to step tell the rows apart.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import State, Value
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.registry import Result, lowers
from fuseline.compiler.ops.views import replaced, reshape

GIVEN = "embeddings"  # the state whose row `r` stands for the id `-1 - r`
LONG, REPLYING = 1, 2  # the modes of a text: past its rotary switch, and being generated

_library = torch.library.Library("fuseline", "FRAGMENT")


def defines(schema: str, fake: Callable[..., Any]) -> Callable[[Any], Any]:
    """An operator that only export ever calls, and its lowering."""
    name = f"fuseline::{_library.define(schema)}"
    torch.library.register_fake(name, fake, lib=_library)
    return lowers(name)


def state(name: str, shape: Shape, dtype: DType) -> Value:
    return Value(State(name, None), (), shape, dtype)


class Rows:
    """The first `count[b]` tokens of a row are real, and the rest repeat the last position."""

    def __init__(self, positions: Value, count: Value, slots: Value) -> None:
        self.positions, self.count, self.slots = positions, count, slots
        self.shape = count.shape[0], positions.shape[1] // count.shape[0]

    @property
    def decodes(self) -> bool:
        return self.shape[1] == 1

    def token(self, b: Index, i: Index) -> Index:
        return b * self.shape[1] + i

    def position(self, b: Index, i: Index) -> Scalar:
        return at(self.positions, 0, self.token(b, i))

    def is_real(self, b: Index, i: Index) -> Scalar:
        return sc.of_index(i, self.count.dtype) < at(self.count, b)

    def slot(self, b: Index, slots: Index) -> Index:
        return sc.clamped(at(self.slots, b), slots)

    def prompt(self, b: Index, prompts: int) -> Scalar:
        """The number of the prompt, whose beams have every `prompts`-th slot."""
        slot = at(self.slots, b)
        return slot - slot / prompts * prompts if prompts > 1 else sc.const(0, slot.dtype)

    def apart(self, x: Value, dim: int) -> Value:
        """With the rows on its first axis, which had size 1, and their tokens on `dim`."""

        def body(*i: Index) -> Scalar:
            return at(x, 0, *replaced(i, dim, self.token(i[0], i[dim]))[1:])

        return loop((self.shape[0], *replaced(x.shape, dim, self.shape[1])[1:]), x.dtype, body)


def _one_a_row(x: Tensor, count: Tensor) -> Tensor:
    return x.new_empty((1, count.shape[0], x.shape[2]))


@defines("last_tokens(Tensor x, Tensor count) -> Tensor", _one_a_row)
def last_tokens(out: Result, x: Value, count: Value) -> Value:
    width = x.shape[1] // count.shape[0]

    def body(_: Index, b: Index, d: Index) -> Scalar:
        return at(x, 0, b * width + sc.clamped(at(count, b) - 1, width), d)

    return loop(out.shape, out.dtype, body)


@defines(
    "given_embeddings(Tensor own, Tensor ids, int[] capacity, int part) -> Tensor",
    lambda own, *_: own.clone(),
)
def given_embeddings(out: Result, own: Value, ids: Value, capacity: list[int], part: int) -> Value:
    table = state(GIVEN, (*capacity, out.shape[2]), out.dtype)

    def body(_: Index, t: Index, d: Index) -> Scalar:
        token = at(ids, 0, t)
        given = at(table, sc.clamped(-1 - token, capacity[0]), part, d)
        return sc.where(token < 0, given, at(own, 0, t, d))

    return loop(out.shape, out.dtype, body)


@defines(
    "position_offsets(Tensor positions, Tensor count, Tensor slots, int[] capacity) -> Tensor",
    lambda positions, *_: positions.new_empty((3, *positions.shape)),
)
def position_offsets(
    out: Result, positions: Value, count: Value, slots: Value, capacity: list[int]
) -> Value:
    """From each position to its time, row and column, which pictures set apart."""
    rows, (prompts, length) = Rows(positions, count, slots), capacity
    table = state("offsets", (prompts, length, 3), DType.INT32)

    def body(axis: Index, b: Index, i: Index) -> Scalar:
        prompt = sc.clamped(rows.prompt(b, prompts), prompts)
        return at(table, prompt, sc.clamped(rows.position(b, i), length), axis)

    return reshape(loop((3, *rows.shape), out.dtype, body), out.shape)


@defines(
    "in_mode(Tensor positions, Tensor count, Tensor slots, int prompts, int mode) -> Tensor",
    lambda positions, *_: torch.empty_like(positions, dtype=torch.bool),
)
def in_mode(
    out: Result, positions: Value, count: Value, slots: Value, prompts: int, mode: int
) -> Value:
    """Whether the runtime has set that bit for a token's text."""
    rows, modes = Rows(positions, count, slots), state("modes", (prompts,), DType.INT32)

    def body(b: Index, _: Index) -> Scalar:
        return (at(modes, sc.clamped(rows.prompt(b, prompts), prompts)) & mode) > 0

    return reshape(loop(rows.shape, out.dtype, body), out.shape)
