"""Making loops: the functions that operators and steps are written with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Constant, Loop, Patch, Scatter, Scratch, Value
from fuseline.compiler.ir.index import Index, Shape, Var
from fuseline.compiler.ir.scalar import Scalar


def at(value: Value, *indices: Index) -> Scalar:
    """An element of `value`."""
    assert len(indices) == value.rank, f"{len(indices)} indices into {value}"
    return sc.make("load", value.dtype.compute, indices=indices, attr=value)


def broadcast_at(value: Value, indices: Sequence[Index]) -> Scalar:
    """The element of `value` that broadcasting pairs with `indices`."""
    last = indices[len(indices) - value.rank :]
    return at(value, *(0 if size == 1 else i for size, i in zip(value.shape, last, strict=True)))


def detach(roots: Sequence[Scalar], *first: Value) -> tuple[list[Scalar], tuple[Value, ...]]:
    """Expressions whose loads name inputs by position, and those inputs, `first` leading."""
    inputs = list(first)

    def number(node: Scalar) -> Scalar:
        if node.op != "load":
            return node
        if node.attr not in inputs[len(first) :]:
            inputs.append(node.attr)
        position = inputs.index(node.attr, len(first))
        return sc.make("load", node.dtype, indices=node.indices, attr=position)

    return sc.rewrite(roots, change=number), tuple(inputs)


def attach(
    roots: Sequence[Scalar], inputs: Sequence[Value], mapping: dict[Var, Index] | None = None
) -> list[Scalar]:
    """The reverse of `detach`, at the given values of the variables."""
    renamed = dict(mapping or {})
    for node in sc.walk(roots):
        if node.op == "fold":  # the indices may come from another fold, and must not be captured
            renamed.update({var: ix.fresh(var.extent) for var in node.attr[1]})

    def name(node: Scalar) -> Scalar:
        if node.op == "fold":
            bound = tuple(renamed[var] for var in node.attr[1])
            return sc.make("fold", node.dtype, node.args, attr=(node.attr[0], bound))
        return at(inputs[node.attr], *node.indices) if node.op == "load" else node

    return sc.rewrite(roots, renamed, name)


def element(value: Value, indices: Sequence[Index]) -> Scalar:
    """The body of a loop at `indices`."""
    assert isinstance(value.op, Loop)
    return attach([value.op.body], value.inputs, ix.bind(value.axes, indices))[0]


def through_views(load: Scalar) -> Scalar:
    """The same element, loaded from a value that is not a view."""
    while load.attr.is_view:
        load = element(load.attr, load.indices)
    return load


def loop(shape: Sequence[Index], dtype: DType, body: Callable[..., Scalar]) -> Value:
    """The tensor whose element at each index is `body(*index)`."""
    shape = tuple(shape)
    axes = ix.axes(shape)
    result = sc.const(0, dtype) if 0 in shape else body(*axes)
    assert result.dtype is dtype.compute, f"a body of {result.dtype} for a loop of {dtype}"
    if result.op == "load" and result.attr.dtype is dtype:
        result = through_views(result)
        if result.attr.shape == shape and result.indices == axes:
            source: Value = result.attr
            return source
    (numbered,), inputs = detach([result])
    layouts = tuple(x.order if _has_layout(x) else () for x in inputs)
    return Value(Loop(numbered), inputs, shape, dtype, _inherit_order(numbered, axes, layouts))


def _has_layout(x: Value) -> bool:
    """A constant is stored in any order, and an outer product is computed in any."""
    if not isinstance(x.op, Loop) or x.op.stored or x.op.body.op != "mul":
        return not isinstance(x.op, Constant)
    axes = set(ix.only_vars(x.axes))
    return not all(y.op == "load" and y.vars < axes for y in x.op.body.args)


@lru_cache(maxsize=4096)
def _inherit_order(
    body: Scalar, axes: Shape, layouts: tuple[tuple[int, ...], ...]
) -> tuple[int, ...]:
    """Lay a result out like the first operand that spans it. Channels-last spreads this way."""
    for load in sc.loads([body]):
        depth: dict[Index, tuple[int, int]] = {}
        for level, dim in enumerate(layouts[load.attr]):
            for var in ix.variables(load.indices[dim]):
                depth[var] = (level, -abs(ix.upper(ix.stride(load.indices[dim], var) or 1)))
        if all(var in depth for var in ix.only_vars(axes)):
            return tuple(sorted(range(len(axes)), key=lambda d: depth.get(axes[d], (-1, 0))))
    return ()


def streamed(value: Value, position: int = 0) -> Scalar:
    """A hook that gives the element of a template's input at `source_axes`."""
    return sc.make("load", value.dtype.compute, indices=source_axes(value), attr=position)


def source_axes(value: Value) -> Shape:
    return ix.axes(value.shape, "s")


def unwritten(shape: Sequence[Index], dtype: DType) -> Value:
    return Value(Scratch(), (), tuple(shape), dtype)


def copy(value: Value) -> Value:
    """`value` in memory of its own, dense and row-major."""
    (body,), inputs = detach([at(value, *value.axes)])
    return Value(Loop(body, stored=True), inputs, value.shape, value.dtype, origin=value.origin)


Put = Callable[..., tuple[Sequence[Index], Scalar, Scalar]]


def scatter(base: Value, domain: Shape, put: Put) -> Value:
    """`base`, overwritten: for each point, `put` gives a position, an element and its validity."""
    return patch(base, domain, put, None)


def update(base: Value, domain: Shape, put: Put) -> Value:
    """A scatter whose points read `base`, but never where another point writes."""
    value = scatter(base, domain, put)
    assert isinstance(value.op, Scatter)
    value.op = replace(value.op, disjoint=True)
    return value


def patch(base: Value, domain: Shape, put: Put, body: Callable[..., Scalar] | None) -> Value:
    """The same, where `body` gives any element of the result too."""
    if 0 in domain:
        return base
    position, new, valid = put(*ix.axes(domain))
    parts = [*map(sc.of_index, position), new, valid]
    if body is None:
        (*where, new, valid), inputs = detach(parts, base)
        return Value(Scatter(domain, tuple(where), new, valid), inputs, base.shape, base.dtype)
    (*where, new, valid, whole), inputs = detach([*parts, body(*base.axes)], base)
    return Value(Patch(domain, tuple(where), new, valid, whole), inputs, base.shape, base.dtype)


def put_of(value: Value) -> Put:
    """That with which a scatter was made."""
    op = value.op
    assert isinstance(op, Scatter)

    def put(*i: Index) -> tuple[Sequence[Index], Scalar, Scalar]:
        parts, point = [*op.position, op.element, op.valid], ix.bind(ix.axes(op.domain), i)
        *position, new, valid = attach(parts, value.inputs, point)
        return [x.attr if x.op == "const" else x.indices[0] for x in position], new, valid

    return put
