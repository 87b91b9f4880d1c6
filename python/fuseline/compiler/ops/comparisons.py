"""Comparisons, and choices between two elements."""

import math
import operator
from functools import partial
from typing import Any

import torch

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import broadcast_at, loop
from fuseline.compiler.ir.deferred import Deferred
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.constants import dtype_of, torch_dtype
from fuseline.compiler.ops.pointwise import Argument, Formula, as_stored, is_nan, operand
from fuseline.compiler.ops.registry import Result, lowers


def common_type(a: Argument, b: Argument) -> DType:
    def stand_in(x: Argument) -> Any:
        if isinstance(x, Value):
            return torch.empty([1] * min(x.rank, 1), dtype=torch_dtype(x.dtype), device="meta")
        return x.kind(1) if isinstance(x, Deferred) else x if isinstance(x, int | float) else 1

    return dtype_of(torch.result_type(stand_in(a), stand_in(b)))


def _compare(formula: Formula, out: Result, *args: Argument) -> Value:
    common = common_type(*args)

    def side(x: Argument, i: tuple[Index, ...]) -> Scalar:
        return sc.rounded(operand(as_stored(x) if isinstance(x, Value) else x, i, common), common)

    def body(*i: Index) -> Scalar:
        return sc.cast(formula(*(side(x, i) for x in args)), out.dtype)

    return loop(out.shape, out.dtype, body)


for _name in ("lt", "le", "gt", "ge"):
    lowers(_name)(partial(_compare, getattr(operator, _name)))
for _name in ("eq", "ne"):
    lowers(_name)(partial(_compare, partial(apply, _name)))


def _classify(test: Formula, out: Result, x: Value) -> Value:
    x = as_stored(x)
    return loop(out.shape, out.dtype, lambda *i: sc.cast(test(broadcast_at(x, i)), out.dtype))


def _is_infinite(x: Scalar) -> Scalar:
    return apply("eq", apply("abs", x), math.inf) if x.dtype.is_float else ~sc.TRUE


def _sign_bit(x: Scalar) -> Scalar:
    return (apply("copysign", 1, x) if x.dtype.is_float else x) < 0


lowers("isnan")(partial(_classify, is_nan))
lowers("isinf")(partial(_classify, _is_infinite))
lowers("signbit")(partial(_classify, _sign_bit))


@lowers("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def select(out: Result, condition: Value, a: Argument, b: Argument) -> Value:
    def branch(x: Argument, i: tuple[Index, ...]) -> Scalar:
        element = operand(x, i, out.dtype)
        return element if isinstance(x, Value) else sc.rounded(element, out.dtype)

    def body(*i: Index) -> Scalar:
        return where(operand(condition, i, DType.BOOL), branch(a, i), branch(b, i))

    return loop(out.shape, out.dtype, body)


@lowers("masked_fill")
def masked_fill(out: Result, x: Value, mask: Value, fill: Argument) -> Value:
    return select(out, mask, fill, x)
