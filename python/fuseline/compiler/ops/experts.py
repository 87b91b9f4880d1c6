"""Products in which each row chooses its matrix, as the experts of a mixture have them."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop, scatter
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Template, Value
from fuseline.compiler.ir.index import FewRows, Index, Shape
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.constants import filled
from fuseline.compiler.ops.matmul import with_bias
from fuseline.compiler.ops.pointwise import convert
from fuseline.compiler.ops.registry import Result, lowers
from fuseline.compiler.ops.scans import running
from fuseline.compiler.ops.views import reshape
from fuseline.compiler.ops.weight_formats import PLAIN, BlockFormat, WeightFormat

_TILE = 32  # rows that share a reading of their expert's matrix
_I32 = DType.INT32

_library = torch.library.Library("fuseline", "FRAGMENT")
_library.define("gathered_linear(Tensor x, Tensor weight, Tensor chosen) -> Tensor")


def _in_pytorch(x: Tensor, weight: Tensor, chosen: Tensor) -> Tensor:
    result = _result(x, weight, chosen)
    for expert in chosen.unique().tolist():
        result[chosen == expert] = x[chosen == expert].to(weight.dtype) @ weight[expert].mT
    return result


def _result(x: Tensor, weight: Tensor, _chosen: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:2], weight.shape[1]), dtype=weight.dtype)


_library.impl("gathered_linear", _in_pytorch, "CompositeExplicitAutograd")
torch.library.register_fake("fuseline::gathered_linear", _result, lib=_library)


@dataclass(frozen=True)
class GatheredMatmul(Template):
    """A `Matmul` whose batch `i` takes the matrix `b[chosen[i, 0]]`.

    If batches have several rows, nothing reads those of its result from `chosen[i, 1]` on.
    """

    format: WeightFormat = PLAIN

    @property
    def operand_names(self) -> tuple[str, ...]:
        return "a", *self.format.parts, "chosen"

    def matrices(self, value: Value) -> Value:
        """All of them, as numbers."""
        a, b, *scales, _ = value.inputs
        if not isinstance(format := self.format, BlockFormat):
            return b
        return loop((*b.shape[:2], a.shape[2]), value.dtype, partial(format.element, b, scales[0]))

    def unpacked(self, value: Value) -> Value:
        """For a kernel that lacks the format. All the matrices then pass through the arena."""
        a, *_, chosen = value.inputs
        matrices = self.matrices(value)
        matrices = matrices if self.format is PLAIN else copy(matrices)
        return replace(value, op=GatheredMatmul(), inputs=(a, matrices, chosen))

    def decompose(self, value: Value) -> Value:
        a, b, chosen = value.inputs[0], self.matrices(value), value.inputs[-1]

        def body(i: Index, m: Index, n: Index) -> Scalar:
            e = sc.clamped(at(chosen, i, 0), b.shape[0])
            return sc.combine(
                "reduce", "add", a.shape[2:], lambda k: at(a, i, m, k) * at(b, e, n, k)
            )

        return with_bias(value, loop(value.shape, value.dtype.compute, body))


def _product(a: Value, weight: Value, chosen: Value) -> Value:
    inputs = a, weight, copy(chosen)
    return Value(GatheredMatmul(), inputs, (*a.shape[:2], weight.shape[1]), a.dtype)


def _grouped(x: Value, weight: Value, chosen: Value) -> Value:
    """Each expert's rows are put together, and fill tiles of their own."""
    (pairs, depth), experts = x.shape, ix.upper(weight.shape[0])
    tiles = ix.minimum(pairs, (pairs + experts * (_TILE - 1)) // _TILE)

    def is_own(e: Index, p: Index) -> Scalar:
        return sc.cast(sc.apply("eq", at(chosen, p), sc.of_index(e, _I32)), _I32)

    ranks = running("add", loop((experts, pairs), _I32, is_own), 1)
    spans = loop((experts,), _I32, lambda e: (at(ranks, e, pairs - 1) + (_TILE - 1)) / _TILE)
    ends = running("add", spans, 0)

    def start(e: Index) -> Scalar:
        return (at(ends, e) - at(spans, e)) * _TILE

    def place_of(p: Index) -> Scalar:
        e = sc.clamped(at(chosen, p), experts)
        return start(e) + at(ranks, e, p) - 1

    def place(p: Index) -> Shape:
        return sc.clamped(at(places, p) / _TILE, tiles), sc.clamped(
            at(places, p) & _TILE - 1, _TILE
        )

    def owner(t: Index) -> Scalar:
        def is_over(e: Index) -> Scalar:
            return sc.cast(at(ends, e) <= sc.of_index(t, _I32), _I32)

        return sc.apply("minimum", sc.combine("fold", "add", [experts], is_over), experts - 1)

    def rows(t: Index) -> Scalar:
        e = sc.clamped(at(owners, t), experts)
        left = start(e) + at(ranks, e, pairs - 1) - sc.of_index(t * _TILE, _I32)
        return sc.apply("maximum", sc.apply("minimum", left, _TILE), 0)

    def gathered(t: Index, m: Index, k: Index) -> Scalar:
        return at(x, sc.clamped(at(sources, t, m), pairs), k)

    def told(t: Index, which: Index) -> Scalar:
        return sc.where(sc.below(which, 1), at(owners, t), rows(t))

    places, owners = loop((pairs,), _I32, place_of), loop((tiles,), _I32, owner)
    none = filled(Result((tiles, _TILE), _I32), 0)
    sources = scatter(none, (pairs,), lambda p: (place(p), sc.of_index(p, _I32), sc.TRUE))
    a = copy(loop((tiles, _TILE, depth), x.dtype, gathered))
    result = _product(a, weight, loop((tiles, 2), _I32, told))
    return loop((pairs, weight.shape[1]), x.dtype, lambda p, n: at(result, *place(p), n))


@lowers("fuseline::gathered_linear")
def gathered_linear(out: Result, x: Value, weight: Value, chosen: Value) -> Value:
    """`x[token, choice]` times `weight[chosen[token, choice]]`, transposed."""
    pairs, tokens = chosen.size, x.shape[0]
    if pairs == 0:
        return filled(out, 0)
    x, weight = reshape(convert(x, out.dtype), (pairs, x.shape[2])), convert(weight, out.dtype)
    chosen = reshape(convert(chosen, _I32), (pairs,))
    if not isinstance(tokens, FewRows) and not ix.at_most(pairs, weight.shape[0]):
        return reshape(_grouped(x, weight, chosen), out.shape)
    rows = reshape(x, (pairs, 1, x.shape[1]))
    return reshape(_product(rows, weight, reshape(chosen, (pairs, 1))), out.shape)
