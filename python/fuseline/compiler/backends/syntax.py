"""How operations are spelled in the subset of C++ that CUDA, Metal and the host all accept."""

import math
from typing import NamedTuple

import numpy as np

from fuseline.compiler.ir.dtype import DType

ATOM, UNARY, PRODUCT, SUM, OTHER = range(5)  # how loosely an expression binds

COMBINERS = {
    "add": "fl::Sum{}",
    "mul": "fl::Product{}",
    "maximum": "fl::Max{}",
    "minimum": "fl::Min{}",
}
_INFIX = {
    name: (symbol, binds)
    for binds, operators in (
        (PRODUCT, {"mul": "*", "div": "/", "rem": "%"}),
        (SUM, {"add": "+", "sub": "-"}),
        (OTHER, {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}),
        (OTHER, {"shift_left": "<<", "shift_right": ">>"}),
        (OTHER, {"and": "&", "or": "|", "xor": "^", "logical_and": "&&", "logical_or": "||"}),
    )
    for name, symbol in operators.items()
}
_WRAPPING = ("add", "sub", "mul", "neg", "shift_left")
_TYPES = {"float16": "half", "bfloat16": "bfloat", "float32": "float", "float64": "double"}


class Text(NamedTuple):
    code: str
    binds: int = ATOM

    def within(self, loosest: int) -> str:
        return self.code if self.binds <= loosest else f"({self.code})"


def c_type(dtype: DType) -> str:
    return _TYPES.get(dtype.value, "bool" if dtype is DType.BOOL else f"{dtype}_t")


def lanes_type(dtype: DType, count: int | str) -> str:
    return f"fl::Lanes<{c_type(dtype)}, {count}>"


def literal(value: float, dtype: DType) -> Text:
    name = c_type(dtype)
    if dtype is DType.BOOL:
        return Text(str(value).lower())
    if not dtype.is_float:
        digits = f"{value + 1} - 1" if value < 0 and value == dtype.limits[0] else str(value)
        plain = dtype is DType.INT32 and value >= 0
        return Text(digits if plain else f"{name}({digits})")
    if math.isnan(value):
        return Text(f"fl::nan<{name}>()")
    size = f"{np.float32(abs(value))!s}f" if dtype is DType.FLOAT32 else repr(abs(value))
    size = f"fl::infinity<{name}>()" if math.isinf(value) else size
    return Text(f"-{size}", UNARY) if math.copysign(1, value) < 0 else Text(size)


def infix(op: str, a: Text, b: Text) -> Text:
    symbol, binds = _INFIX[op]
    return Text(f"{a.within(min(binds, SUM))} {symbol} {b.within(binds - 1)}", binds)


def operation(op: str, dtype: DType, *args: Text) -> Text:
    """`dtype` is the result's. An operation that C has no operator for is a function in `fl`."""
    if op == "cast":
        return Text(f"{c_type(dtype)}({args[0].code})")
    if op == "where":
        condition, a, b = (arg.within(SUM) for arg in args)
        return Text(f"{condition} ? {a} : {b}", OTHER)
    if dtype is DType.BOOL and op in ("and", "or"):
        op = f"logical_{op}"
    if op in _WRAPPING and dtype in (DType.INT32, DType.INT64):
        # Signed overflow is undefined, and GPU compilers have no switch to make it wrap.
        unsigned = [Text(f"u{c_type(dtype)}({arg.code})") for arg in args]
        wrapped = infix("sub", Text("0"), *unsigned) if op == "neg" else infix(op, *unsigned)
        return operation("cast", dtype, wrapped)
    if op in _INFIX:
        result = infix(op, *args)
    elif op in ("neg", "not"):
        sign = "-" if op == "neg" else "!" if dtype is DType.BOOL else "~"
        result = Text(sign + args[0].within(ATOM), UNARY)
    else:
        return Text(f"fl::{op}({', '.join(arg.code for arg in args)})")
    promoted = dtype.itemsize < 4 and (dtype is not DType.BOOL or op == "xor")
    return operation("cast", dtype, result) if promoted else result
