"""Python numbers that are known only at the call, such as `n ** -0.5` or `x.item()`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Symbolic
from fuseline.compiler.ir.scalar import Scalar


def _modulo(a: Scalar, b: Scalar) -> Scalar:
    rest = sc.apply("rem", a, b)
    return sc.where(rest < 0, rest + b, rest)


_ARITHMETIC: dict[str, Callable[..., Scalar]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    **{name: partial(sc.apply, name) for name in ("eq", "ne")},
    **{f"_sym_{name}": partial(sc.apply, name) for name in ("sqrt", "sin", "cos", "log2")},
    "sym_float": lambda x: x,
    "sym_max": partial(sc.apply, "maximum"),
    "sym_min": partial(sc.apply, "minimum"),
}
_BY_POSITIVE: dict[str, Callable[..., Scalar]] = {
    "mod": _modulo,
    "floordiv": lambda a, b: (a - _modulo(a, b)) / b,
}
ITEMS = ("aten.item.default", "aten._local_scalar_dense.default")


@dataclass(frozen=True, eq=False)
class Deferred:
    """A function, named as in docs/format.md, of numbers, sizes, values and others of its kind."""

    function: str
    args: tuple[Any, ...]
    kind: type  # bool, int or float

    @property
    def is_native(self) -> bool:
        """Whether a kernel can compute it. If not, PyTorch runs the operators that take it."""
        if self.function in ITEMS:
            return isinstance(self.args[0], Value) and not self.args[0].is_held
        known = self.function in _ARITHMETIC or (self.function, self.kind) == ("pow", float)
        if self.function in _BY_POSITIVE and self.kind is int:
            known = isinstance(self.args[1], int) and self.args[1] > 0
        parts = (
            x.is_native if isinstance(x, Deferred) else not isinstance(x, Value) for x in self.args
        )
        return known and all(parts)

    def scalar(self, dtype: DType) -> Scalar:
        """In the compute type of `dtype`. Floats are float32 on the way, unless that is wider."""
        if self.function in ITEMS:
            (x,) = self.args
            return sc.cast(sc.rounded(at(x, *x.axes), x.dtype), dtype)
        real = DType.FLOAT64 if dtype is DType.FLOAT64 else DType.FLOAT32
        kinds = (x.kind if isinstance(x, Deferred) else type(x) for x in (self, *self.args))
        common = real if float in kinds else DType.INT64
        args = (number(x, common) for x in self.args)
        function = (_ARITHMETIC | _BY_POSITIVE).get(self.function, partial(sc.apply, "pow"))
        return sc.cast(function(*args), dtype)


def number(x: Deferred | Symbolic | float, dtype: DType) -> Scalar:
    """A Python number or a size, in the compute type of `dtype`."""
    if isinstance(x, Deferred):
        return x.scalar(dtype)
    return sc.of_index(x, dtype) if isinstance(x, Symbolic) else sc.const(x, dtype)
