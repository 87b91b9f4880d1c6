"""Putting the operands of templates into the form that a kernel reads."""

from collections.abc import Callable
from dataclasses import replace

from fuseline.ir import index as ix
from fuseline.ir.build import at, copy, loop
from fuseline.ir.graph import Graph, Loop, Value
from fuseline.ir.index import Index
from fuseline.ir.operand import Operand, locate
from fuseline.kernels.constants import constant, data_of
from fuseline.kernels.convolution import Conv
from fuseline.kernels.joining import pad


def dense(value: Value) -> Value:
    """`value` in row-major memory: rearranged now if it is known, and by a dispatch if not."""
    data = data_of(value)
    return copy(value) if data is None else constant(data)


class Layouts:
    """Rearranges each operand once, however many templates read it."""

    def __init__(self) -> None:
        self._made: dict[tuple[Value, object], Value] = {}
        self._moved: dict[Value, Value] = {}

    def ensure(self, value: Value, suits: Callable[[Operand], bool]) -> Value:
        """`value` where it lies if that suits, and dense if not."""
        return (
            value if suits(locate(value)) else self.packed(value, "dense", lambda x: x, lambda x: x)
        )

    def packed(
        self,
        value: Value,
        kind: object,
        arrange: Callable[[Value], Value],
        restore: Callable[[Value], Value],
    ) -> Value:
        """`arrange(value)`, dense. `restore` views it as `value` again."""
        if (value, kind) not in self._made:
            result = self._made[value, kind] = dense(arrange(value))
            if data_of(value) is not None:
                self._move(locate(value), restore(result))
        return self._made[value, kind]

    def _move(self, operand: Operand, restored: Value) -> None:
        base, axes = operand.base, operand.value.axes
        mapping = ix.invert(operand.offset, ix.only_vars(axes), base.offset(base.axes))
        if mapping is not None and base.size == restored.size:
            point = [ix.substitute(axis, mapping) for axis in axes]
            self._moved.setdefault(
                base, loop(base.shape, base.dtype, lambda *_: at(restored, *point))
            )

    def share(self, graph: Graph) -> None:
        """Let loops read a weight where it has moved to, so that a tied one is stored once."""
        for value in graph.nodes():
            if isinstance(value.op, Loop) and not value.is_view:
                value.inputs = tuple(self._moved.get(x, x) for x in value.inputs)


def with_channels(value: Value, channels: Index, *, margins: bool, row_multiple: int = 1) -> Value:
    """A convolution whose input has zero channels added, and its padding too if `margins`.

    With its margins in memory, a whole row of a window is contiguous, which suits few channels.
    """
    assert isinstance(value.op, Conv)
    x, w, *bias = value.inputs
    n, height, width, _ = x.shape
    top, left = value.op.padding if margins else (0, 0)
    width = ix.ceil_div(width + 2 * left, row_multiple) * row_multiple
    padded = pad(x, [n, height + 2 * top, width, channels], [0, top, left, 0])
    op = replace(value.op, padding=(0, 0)) if margins else value.op
    inputs = (x if padded is x else copy(padded), pad(w, [*w.shape[:3], channels]), *bias)
    return replace(value, op=op, inputs=inputs)
