"""Matrix products."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop, through_views
from fuseline.compiler.ir.graph import Template, Users, Value, readers_of
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.constants import filled
from fuseline.compiler.ops.pointwise import convert, elementwise
from fuseline.compiler.ops.registry import Result, lowers
from fuseline.compiler.ops.views import expand, reshape, transpose


@dataclass(frozen=True)
class Matmul(Template):
    """`out[i, m, n] = sum(a[i, m, k] * b[i, n, k]) + bias[n]`, the bias being optional."""

    pairs: bool = False  # whether its reader takes neighbouring columns together
    exact: bool = False  # whether its matrix is part of an algorithm, and so is never quantised

    @property
    def operand_names(self) -> tuple[str, ...]:
        return "a", "b", "bias"

    def check(self, a: Any, b: Any, bias: Any = None) -> str | None:
        shaped = len(a.shape) == len(b.shape) == 3 and a.shape[::2] == b.shape[::2]
        fits = shaped and a.dtype is b.dtype and (bias is None or bias.shape == b.shape[1:2])
        return None if fits else "it takes a[B, M, K], b[B, N, K] and bias[N]"

    def reference(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        return a @ b.mT if bias is None else (a @ b.mT + bias).to(a.dtype)

    def decompose(self, value: Value) -> Value:
        a, b, *bias = value.inputs

        def body(i: Index, m: Index, n: Index) -> Scalar:
            return sc.combine(
                "reduce", "add", a.shape[2:], lambda k: at(a, i, m, k) * at(b, i, n, k)
            )

        return with_bias(value, loop(value.shape, value.dtype.compute, body), *bias)


def with_bias(value: Value, sums: Value, bias: Value | None = None) -> Value:
    """Finish a decomposition of `value`."""
    out = Result(value.shape, value.dtype)
    return elementwise(out, lambda x, b: x if b is None else x + b, sums, bias)


def weight_readers(product: Value, users: Users) -> list[Value | None]:
    """All that read its weight, itself among them."""
    weight = product.inputs[1]
    base = through_views(at(weight, *weight.axes)).attr
    return readers_of(base, users) if base in users else [product]


def at_odds(forms: Mapping[Value, object], users: Users) -> set[Value]:
    """The products whose weight would be stored twice, if each gave it such a form of its own.

    A layer that runs several times, as in the steps of a sampler, wants the same form each time.
    """
    return {
        x
        for x, form in forms.items()
        if any(y is None or forms.get(y, ...) != form for y in weight_readers(x, users))
    }


def batched_matmul(a: Value, b: Value, bias: Value | None = None) -> Value:
    shape = (a.shape[0], a.shape[1], b.shape[1])
    if 0 in (*shape, a.shape[2]):
        value = filled(Result(shape, a.dtype), 0)
        return with_bias(value, value, bias)
    return Value(Matmul(), (a, b) if bias is None else (a, b, bias), shape, a.dtype)


@lowers("linear")
def linear(out: Result, x: Value, weight: Value, bias: Value | None = None) -> Value:
    if bias is not None and (weight.rank == 1 or bias.shape != weight.shape[:1]):
        return elementwise(out, lambda y, b: y + b, linear(out, x, weight), bias)
    x, weight = convert(x, out.dtype), convert(weight, out.dtype)
    a, b = (reshape(y, [1, ix.product(y.shape[:-1]), y.shape[-1]]) for y in (x, weight))
    return reshape(batched_matmul(a, b, bias and convert(bias, out.dtype)), out.shape)


@lowers("matmul", "mm.default", "bmm.default", "mv", "dot")
def matmul(out: Result, a: Value, b: Value) -> Value:
    if b.rank == 1:
        return linear(out, a, b)
    if a.rank > 1 and a.shape[-1] == 1:
        return elementwise(out, lambda x, y: x * y, a, b)
    if all(size == 1 for size in b.shape[:-2]):
        return linear(out, a, transpose(reshape(b, b.shape[-2:])))
    batch = out.shape[: -min(a.rank, 2)]

    def stacked(x: Value) -> Value:
        matrix = (1, *x.shape)[-2:]
        return reshape(expand(convert(x, out.dtype), batch + matrix), [ix.product(batch), *matrix])

    return reshape(batched_matmul(stacked(a), transpose(stacked(b))), out.shape)


@lowers("addmm.default", "baddbmm.default")
def addmm(out: Result, c: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    if alpha == beta == 1 and b.rank == 2:
        return linear(out, a, transpose(b), c)
    product = matmul(out, a, b)
    if beta == 0:  # so that a NaN in c stays out
        return elementwise(out, lambda x, k: x * k, product, alpha)
    return elementwise(out, lambda x, k, y, j: x * k + y * j, product, alpha, c, beta)


@lowers("addbmm.default")
def _addbmm(
    out: Result, c: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1
) -> Value:
    """The batch joins the depth."""
    depth = b.shape[0] * b.shape[1]
    a, b = reshape(transpose(a, 0, 1), [a.shape[1], depth]), reshape(b, [depth, b.shape[2]])
    return addmm(out, c, a, b, beta=beta, alpha=alpha)


@lowers("bilinear")
def _bilinear(out: Result, a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    """A linear layer on the outer product."""
    depth = a.shape[-1] * b.shape[-1]
    outer = loop(
        (*a.shape, b.shape[-1]), out.dtype, lambda *i: at(a, *i[:-1]) * at(b, *i[:-2], i[-1])
    )
    return linear(
        out, reshape(outer, [*a.shape[:-1], depth]), reshape(weight, [weight.shape[0], depth]), bias
    )
