"""Writes through a view, as writes to the tensor that it is a view of."""

from collections.abc import Callable, Sequence

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import Put, at, loop, patch, put_of, through_views
from fuseline.compiler.ir.graph import Input, Parameter, Patch, Scatter, State, Value
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.ir.operand import locate
from fuseline.compiler.ir.scalar import Scalar

Place = Callable[..., Sequence[Index]]  # of each element of a view, in its tensor


def _moved(put: Put, place: Place) -> Put:
    def moved(*i: Index) -> tuple[Sequence[Index], Scalar, Scalar]:
        position, new, valid = put(*i)
        return place(*position), new, valid

    return moved


def written(x: Value, domain: Shape, put: Put, body: Callable[..., Scalar] | None = None) -> Value:
    """A scatter. If `x` only rearranges a tensor that can be written in place, it goes there."""
    view = locate(x)
    base, point = view.base, view.point_of_base()
    lasts = isinstance(base.op, State | Input | Parameter | Scatter)
    if base is x or point is None or not lasts:
        return patch(x, domain, put, body)

    def place(*i: Index) -> Shape:
        return through_views(at(x, *i)).indices

    result = patch(base, domain, _moved(put, place), body and (lambda *_: body(*point)))
    return loop(x.shape, x.dtype, lambda *i: at(result, *place(*i)))


def with_view_replaced(x: Value, new: Value, place: Place, body: Callable[..., Scalar]) -> Value:
    """`x`, with each element of `new` at its place. `body` gives any element of that.

    If `new` is that part of `x` after a scatter, only what the scatter writes is written.
    """
    old, view = through_views(at(x, *place(*new.axes))), locate(new)
    inner, point = view.base, view.point_of_base()
    if view.load is old and not view.is_padded:
        return x
    scatters = isinstance(inner.op, Scatter) and point is not None
    if not scatters or through_views(at(inner.inputs[0], *view.load.indices)) is not old:
        return written(x, new.shape, lambda *i: (place(*i), at(new, *i), sc.TRUE), body)
    assert isinstance(inner.op, Scatter)
    assert point is not None

    def outer(*i: Index) -> Sequence[Index]:
        return place(*(ix.substitute(index, ix.bind(inner.axes, i)) for index in point))

    put = _moved(put_of(inner), outer)
    return written(x, inner.op.domain, put, body if isinstance(inner.op, Patch) else None)
