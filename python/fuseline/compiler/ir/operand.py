"""Where the elements of a template's operand lie in memory."""

from dataclasses import dataclass
from functools import cached_property

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, element, through_views
from fuseline.compiler.ir.graph import Loop, Value
from fuseline.compiler.ir.index import Index, Shape, Var
from fuseline.compiler.ir.scalar import Scalar

JOINED = "_joined"  # ends the name of the second part of an operand


@dataclass(frozen=True)
class Operand:
    """Each element of `value` is `load` where `valid` holds, and zero elsewhere."""

    value: Value
    load: Scalar
    valid: Scalar
    name: str = ""  # that its template gives it

    @property
    def base(self) -> Value:
        """The value that has to be in memory."""
        base: Value = self.load.attr
        return base

    @cached_property
    def offset(self) -> Index:
        return self.base.offset(self.load.indices)

    @property
    def is_padded(self) -> bool:
        return self.valid is not sc.TRUE

    def strides(self) -> tuple[Index, ...] | None:
        """The step along each axis, if there is one."""
        found = [ix.stride(self.offset, x) if isinstance(x, Var) else 0 for x in self.value.axes]
        steps = tuple(step for step in found if step is not None)
        return None if self.is_padded or len(steps) < len(found) else steps

    def start(self) -> Index:
        return ix.substitute(self.offset, ix.bind(self.value.axes, [0] * self.value.rank))

    def point_of_base(self) -> Shape | None:
        """Where each element of the base is in the operand, if each is there exactly once."""
        base, axes = self.base, self.value.axes
        mapping = ix.invert(self.offset, ix.only_vars(axes), base.offset(base.axes))
        if mapping is None or self.is_padded or base.size != self.value.size:
            return None
        return tuple(ix.substitute(axis, mapping) for axis in axes)

    def has_runs(self, length: Index, alignment: int = 1) -> bool:
        """Whether the last axis is made of contiguous, aligned runs of `length` elements."""
        size = self.value.shape[-1]
        if size % length != 0:
            return False
        run, step = ix.axes([size // length, length], "run")
        mapping = ix.bind(self.value.axes[-1:], [run * length + step])
        first = ix.substitute(self.offset, mapping) - step
        (valid,) = sc.rewrite([self.valid], mapping)
        return step not in ix.variables(first) | valid.vars and first % alignment == 0

    def is_dense(self, alignment: int = 1) -> bool:
        """Whether the elements lie row-major, one after another."""
        first = self.offset - ix.flatten(self.value.axes, self.value.shape)
        return not self.is_padded and not ix.variables(first) and first % alignment == 0


def is_zero_padding(value: Value) -> bool:
    if not isinstance(value.op, Loop) or value.op.stored or value.op.body.op != "where":
        return False
    _, inside, outside = value.op.body.args
    plain = sc.loads([value.op.body]) == [inside] and value.inputs[0].dtype is value.dtype
    return plain and outside is sc.const(0, value.dtype)


def locate(value: Value, name: str = "") -> Operand:
    """Look through views and zero padding."""
    load, valid = through_views(at(value, *value.axes)), sc.TRUE
    while is_zero_padding(load.attr):
        body = element(load.attr, load.indices)
        if body.op == "const":
            break
        if body.op == "where":
            valid, body = valid & body.args[0], body.args[1]
        load = through_views(body)
    return Operand(value, load, valid, name)


def joined_parts(value: Value, name: str = "") -> tuple[Operand, Operand] | None:
    """The two tensors that it is a concatenation of, each valid where it has the elements."""
    load = through_views(at(value, *value.axes))
    whole: Value = load.attr
    if not isinstance(whole.op, Loop) or whole.op.stored or load.children:
        return None
    body = element(whole, load.indices)
    if body.op != "where" or body.args[0].op != "nonnegative":
        return None
    side, *parts = body.args
    if any(x.op != "load" or x.children or x.attr.dtype is not value.dtype for x in parts):
        return None
    first, second = map(through_views, parts)
    return Operand(value, first, side, name), Operand(value, second, ~side, name + JOINED)
