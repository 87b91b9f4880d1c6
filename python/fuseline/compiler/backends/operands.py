"""Putting the operands of templates into the form that a kernel reads."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from fuseline.compiler.ir.build import at, copy, loop
from fuseline.compiler.ir.graph import Constant, Graph, Loop, Value
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.ir.operand import Operand, is_zero_padding, locate
from fuseline.compiler.ops.constants import constant, is_known, weight_of
from fuseline.compiler.ops.convolution import Conv
from fuseline.compiler.ops.joining import pad, pad_axis
from fuseline.compiler.ops.views import narrow


def dense(value: Value) -> Value:
    """`value` in row-major memory: rearranged now if it is known, and by a dispatch if not."""
    return constant(weight_of(value)) if is_known(value) else copy(value)


def _viewed(value: Value, point: Shape, like: Value) -> Value:
    return loop(like.shape, like.dtype, lambda *_: at(value, *point))


class Layouts:
    """Rearranges each operand once, however many templates read it."""

    lossless = True  # whether weights may be compressed where that changes no bit

    def __init__(self) -> None:
        self._made: dict[tuple[Value, object], Value] = {}
        self._moved: dict[Value, list[tuple[Value, Callable[[], Value]]]] = {}
        self._movers: set[Value] = set()
        # Weights that something else needs row by row. Packing would store them twice.
        self.shared: set[Value] = set()
        # For a weight that products of several shapes pack: the one form that they all read.
        self.forms: dict[Value, object] = {}
        self.decoded: set[Value] = set()  # weights that a decode step reads

    def ensure(self, value: Value, suits: Callable[[Operand], bool]) -> Value:
        """`value` where it lies if that suits, and dense if not."""
        if suits(locate(value)):
            return value
        return self.packed(value, "dense", lambda x: x, lambda x: x)

    def padded(self, value: Value, axis: int, multiple: int) -> Value:
        """`value` with zeros after it, so that a size is a multiple of `multiple`."""
        size = value.shape[axis]
        if size % multiple == 0:
            return value
        arrange = partial(pad_axis, dim=axis, multiple=multiple)
        return self.packed(value, (axis, multiple), arrange, lambda x: narrow(x, axis, 0, size))

    def packed(
        self,
        value: Value,
        kind: object,
        arrange: Callable[[Value], Value],
        restore: Callable[[Value], Value],
    ) -> Value:
        """`arrange(value)`, dense. `restore` views it as `value` again."""
        if (value, kind) not in self._made:
            arranged = arrange(value)
            result = self._made[value, kind] = dense(arranged)
            self._movers |= {result, arranged}
            if is_known(value) or result.rank == value.rank:
                self.moved(value, partial(restore, result))
        return self._made[value, kind]

    def moved(self, value: Value, restore: Callable[[], Value]) -> None:
        """`restore` gives `value` again, from where it now lies."""
        self._moved.setdefault(locate(value).base, []).append((value, restore))

    def _restored(self, base: Value) -> Value:
        for value, restore in self._moved.get(base, ()):
            point = locate(value).point_of_base()
            if point is not None and isinstance(base.op, Constant | Loop):
                return _viewed(restore(), point, base)
        return base

    def leave(self, value: Value) -> None:
        """A template relies on where this loop reads."""
        self._movers.add(value)

    def share(self, graph: Graph) -> None:
        """Let loops read a value where it has moved to, so that it is stored only there.

        That keeps a tied weight single, and padded channels padded from one layer to the next.
        """
        restored = cache(self._restored)
        for value in graph.nodes():
            in_place = value.is_view or is_zero_padding(value)  # a template may rely on its layout
            if isinstance(value.op, Loop) and not in_place and value not in self._movers:
                value.inputs = tuple(map(restored, value.inputs))

    def with_aligned_columns(self, value: Value, axis: int, multiple: int) -> Value:
        """A product or convolution whose known weight has zeros added, cut off its result again."""
        x, weight, *bias = value.inputs
        columns = weight.shape[axis]
        if columns % multiple == 0 or not is_known(weight):
            return value
        weight = self.padded(weight, axis, multiple)
        inputs = (x, weight, *(pad_axis(b, 0, multiple) for b in bias))
        shape = (*value.shape[:-1], weight.shape[axis])
        return narrow(replace(value, inputs=inputs, shape=shape), -1, 0, columns)

    def with_aligned_channels(self, value: Value, multiple: int) -> Value:
        """A convolution whose input and weight have zero channels added."""
        x, w, *bias = value.inputs
        return replace(value, inputs=(self.padded(x, 3, multiple), pad_axis(w, 3, multiple), *bias))


def is_channels_last(x: Value) -> bool:
    return x.shape[3] != 1 and locate(x).has_runs(x.shape[3])


def with_margins(value: Value, channels: Index) -> Value:
    """A convolution that has its padding in memory, so that a row of a window is contiguous.

    That suits an image of few channels, which has to be copied to channels-last anyway.
    """
    assert isinstance(value.op, Conv)
    x, w, *bias = value.inputs
    (n, height, width, _), (top, left) = x.shape, value.op.padding
    padded = copy(pad(x, [n, height + 2 * top, width + 2 * left, channels], [0, top, left, 0]))
    inputs = (padded, pad(w, [*w.shape[:3], channels]), *bias)
    return replace(value, op=replace(value.op, padding=(0, 0)), inputs=inputs)
