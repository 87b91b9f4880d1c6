"""Make a rotary embedding the epilogue of the product before it, so that it needs no copy.

It mixes each column with one that is half a head away, which another thread holds. But a score is
the same for any order of a head's columns, if queries and keys agree on it. So the weight's rows
are reordered to make such columns neighbours.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, element, loop, through_views
from fuseline.compiler.ir.graph import (
    PAIRED_COLUMNS,
    Graph,
    Loop,
    Users,
    Value,
    originating,
    readers_of,
)
from fuseline.compiler.ir.index import Index, Shape, Var
from fuseline.compiler.ir.operand import joined_parts, locate
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.attention import Attention
from fuseline.compiler.ops.constants import derived, is_known
from fuseline.compiler.ops.matmul import Matmul, at_odds
from fuseline.compiler.ops.views import reshape

_FARTHEST = 10  # operators between the product and the attention
_RUN = 8  # columns, of which a rotated part has a multiple

Terms = dict[Scalar, Scalar]  # loads of the product, and their factors


class Pairing(NamedTuple):
    """Of the first `width` columns of a head, whose pairs are side by side or else half apart."""

    width: int
    interleaved: bool

    def column(self, pair: Index, side: int) -> Index:
        return 2 * pair + side if self.interleaved else pair + side * (self.width // 2)


@dataclass
class Rotation:
    """A value whose heads are a range of a product's columns, with pairs of those mixed."""

    value: Value
    between: set[Value]  # from the product to the value
    pairing: Pairing
    first: Shape  # the product's element for a head's first column
    pair: Var
    factors: list[tuple[Scalar, Scalar]]  # for each side of `pair`: of itself, and of the other

    @property
    def base(self) -> Value:
        return locate(self.value).base

    @property
    def columns(self) -> range:
        first = self.first[2]
        return range(ix.lower(first), ix.upper(first) + ix.upper(self.value.shape[-1]))


def _from_product(value: Value, reach: int = _FARTHEST) -> set[Value]:
    """The products by weights that it comes from, and the loops on the way."""
    if isinstance(value.op, Matmul):
        return {value} if all(map(is_known, value.inputs[1:])) else set()
    if not reach or not isinstance(value.op, Loop) or value.op.body.op in ("reduce", "fold"):
        return set()
    found = {
        x for operand in dict.fromkeys(value.inputs) for x in _from_product(operand, reach - 1)
    }
    return found and found | {value}


def _terms(x: Scalar, between: set[Value]) -> Terms | None:
    """`x` as a weighted sum of the product's elements, if it is one."""
    if x.op == "load" and x.attr in between:
        if isinstance(x.attr.op, Matmul):
            return {x: sc.const(1, x.dtype)}
        return _terms(element(x.attr, x.indices), between)
    if x.op not in ("add", "sub", "neg", "mul"):
        return None
    a, *others = (_terms(y, between) for y in x.args)
    if x.op == "neg":
        return a and {load: -factor for load, factor in a.items()}
    (b,) = others
    if x.op == "mul":
        terms, scale = (a, x.args[1]) if a else (b, x.args[0])
        if not terms or any(y.attr in between for y in sc.loads([scale])):
            return None
        return {load: _times(scale, factor) for load, factor in terms.items()}
    if not a or not b or a.keys() & b.keys():
        return None
    return a | {load: -factor if x.op == "sub" else factor for load, factor in b.items()}


def _times(scale: Scalar, factor: Scalar) -> Scalar:
    return -_times(scale, factor.args[0]) if factor.op == "neg" else scale * factor


def _rotation(value: Value, between: set[Value], pairing: Pairing) -> Rotation | None:
    size, lead = ix.upper(value.shape[-1]), value.axes[:-1]

    def terms(column: Index) -> Terms:
        x = element(value, (*lead, column))
        is_stored = x.args and x is sc.rounded(x.args[0], value.dtype)
        return _terms(x.args[0] if is_stored else x, between) or {}

    pair, origin = ix.fresh(pairing.width // 2), [*terms(0)]
    if len(origin) != 2:
        return None
    product: Value = origin[0].attr
    first = min((x.indices for x in origin), key=lambda i: ix.lower(i[2]))

    def load(column: Index) -> Scalar:
        return at(product, *first[:2], first[2] + column)

    factors = []
    for side in (0, 1):
        own, other = (load(pairing.column(pair, x)) for x in (side, 1 - side))
        if (found := terms(pairing.column(pair, side))).keys() != {own, other}:
            return None
        factors.append((found[own], found[other]))
    if pairing.width < size:
        rest = pairing.width + ix.fresh(size - pairing.width)
        if terms(rest) != {load(rest): sc.const(1, value.dtype)}:
            return None
    return Rotation(value, between, pairing, first, pair, factors)


def _point(rotation: Rotation, row: Index, head: Index) -> dict[Var, Index] | None:
    """The rotated value's leading axes, if they number the product's rows and heads."""
    (_, m, n), columns, size = rotation.first, rotation.columns, rotation.value.shape[-1]
    heads, axes = len(columns) // size, ix.only_vars(rotation.value.axes[:-1])
    if (n - columns.start) % size != 0:
        return None
    return ix.invert(m * heads + (n - columns.start) // size, axes, row * heads + head)


def _parts(x: Value) -> list[Scalar]:
    """An element of queries or keys, in each tensor that they are joined from, as a cache is."""
    parts = joined_parts(x)
    if parts and x.axes[3] not in parts[0].valid.vars:
        return [part.load for part in parts]
    return [through_views(at(x, *x.axes))]


def _in_heads(load: Scalar, x: Value) -> Value | None:
    """A part of `x`, with the columns of a head as its last axis."""
    base, size, column = load.attr, x.shape[3], x.axes[3]
    last = 1 if base.shape[-1:] == (size,) else 2  # pairs may have been stacked
    in_order = ix.flatten(load.indices[-last:], base.shape[-last:]) == column
    is_whole = ix.product(base.shape[-last:]) == size and isinstance(size, int) and size % _RUN == 0
    if not in_order or not is_whole or any(column in ix.variables(i) for i in load.indices[:-last]):
        return None
    return reshape(base, (*base.shape[:-last], size))


def _rotation_of(base: Value, value: Value, users: Users) -> Rotation | None:
    """`value` is `base` in heads."""
    size = ix.upper(value.shape[-1])
    between = _from_product(base)
    products = [y for y in between if isinstance(y.op, Matmul)]
    if len(products) != 1 or not isinstance(base.op, Loop):
        return None
    (product,), inner = products, between - {base, *products}
    if not all(between.issuperset(users[y]) for y in inner):
        return None
    suits = product.shape[0] == 1 and product.shape[2] % PAIRED_COLUMNS == 0
    if not suits or product.dtype is not value.dtype:
        return None
    pairings = (Pairing(n, y) for n in range(size, 0, -_RUN) for y in (False, True))
    found = next(filter(None, (_rotation(value, between, y) for y in pairings)), None)
    if not found or _point(found, 0, 0) is None or found.columns.start % _RUN:
        return None
    is_whole = value.size == product.shape[1] * len(found.columns)
    return found if is_whole and _is_alone(found, users) else None


def _product(rotation: Rotation) -> Value:
    return next(x for x in rotation.between if isinstance(x.op, Matmul))


def _is_alone(rotation: Rotation, users: Users) -> bool:
    """Whether nothing else reads its columns."""
    product, columns = _product(rotation), rotation.columns
    for user in set(users[product]) - rotation.between:
        if user is None or not isinstance(user.op, Loop):
            return False
        read = [x.indices[2] for x in sc.loads([element(user, user.axes)]) if x.attr is product]
        if any(ix.upper(n) >= columns.start and ix.lower(n) < columns.stop for n in read):
            return False
    return True


def _spans(rotations: Sequence[Rotation]) -> list[tuple[int, int, Index, int]]:
    reordered = (x for x in rotations if not x.pairing.interleaved)
    return [
        (x.columns.start, x.columns.stop, x.value.shape[-1], x.pairing.width) for x in reordered
    ]


def _paired(x: torch.Tensor, axis: int, spans: list[tuple[int, int, int, int]]) -> torch.Tensor:
    """A span has a start, a stop, the size of a head, and how much of one is reordered."""
    order = torch.arange(x.shape[axis], device=x.device)
    for start, stop, size, width in spans:
        heads = order[start:stop].view(-1, size)[:, :width]
        heads.copy_(heads.unflatten(1, (2, -1)).mT.flatten(1))
    return x.index_select(axis, order)


def _table(rotation: Rotation, made: dict[Any, Value]) -> Callable[..., Scalar]:
    """At a point of the leading axes and a new column: its own factor, or its partner's."""
    value, factors = rotation.value, [x for side in rotation.factors for x in side]
    used = [x for x in value.axes[:-1] if any(x in factor.vars for factor in factors)]
    is_copy = all(
        x.op == "neg" or (x.op == "load" and x.attr.dtype is value.dtype) for x in sc.walk(factors)
    )

    def body(*i: Index) -> Scalar:
        point = ix.bind([*used, rotation.pair], [*i[:-2], i[-1] // 2])
        a, b, c, d = sc.rewrite(factors, point)
        is_even, is_own = sc.below(i[-1] % 2, 1), sc.below(i[-2], 1)
        return sc.where(is_even, sc.where(is_own, a, b), sc.where(is_own, c, d))

    shape = *(x.extent for x in ix.only_vars(used)), 2, rotation.pairing.width
    new = loop(shape, value.dtype if is_copy else value.dtype.compute, body)
    table = made.setdefault((new.op, new.inputs, new.shape, new.dtype), copy(new))
    return lambda point, *i: at(table, *(point[x] for x in used), *i)


def _fold(
    product: Value, rotations: Sequence[Rotation], tables: dict[Any, Value]
) -> dict[Value, Value]:
    """What takes the place of the product, and of each rotated value."""
    a, *parameters = product.inputs
    if spans := _spans(rotations):
        parameters = [derived(x.shape, x.dtype, _paired, x, x.rank // 2, spans) for x in parameters]
    sums = replace(product, op=Matmul(pairs=True), inputs=(a, *parameters))

    def body(_: Index, m: Index, n: Index) -> Scalar:
        result = own = at(sums, 0, m, n)
        for x in rotations:
            local, size, width = n - x.columns.start, x.value.shape[-1], x.pairing.width
            point, table = _point(x, m, local % len(x.columns) // size), _table(x, tables)
            first, second = (table(point, which, local % size % width) for which in (0, 1))
            mixed = own * first + at(sums, 0, m, ix.partner(n)) * second
            result = sc.where(
                sc.inside([local, local % size], [len(x.columns), width]), mixed, result
            )
        return result

    def view(x: Rotation) -> Value:
        place = *x.first[:2], x.first[2] + x.value.axes[-1]
        return reshape(loop(x.value.shape, whole.dtype, lambda *_: at(whole, *place)), x.base.shape)

    with originating(replace(rotations[0].value.origin, node="")):  # they are no model's results
        whole = loop(product.shape, product.dtype, body)
        return {product: whole} | {x.base: view(x) for x in rotations}


def _scored(users: Users) -> tuple[list[list[Value]], dict[Value, Rotation]]:
    """The tensors of each attention's queries and keys, and the rotations that serve no more."""
    meetings, views, joins = list[list[Value]](), defaultdict[Value, list[Any]](list), set[Value]()
    for value in (x for x in users if isinstance(x.op, Attention) and not x.op.cached):
        meetings.append([])
        for x in value.inputs[:2]:
            parts = _parts(x)
            if parts[1:]:
                joins.add(through_views(at(x, *x.axes)).attr)
            for load in parts:
                meetings[-1].append(load.attr)
                views[load.attr].append(_in_heads(load, x))

    def uses(value: Value) -> int:
        return sum(uses(x) if x in joins else 1 for x in readers_of(value, users))

    found = {
        base: _rotation_of(base, each[0], users)
        for base, each in views.items()
        if all(x and x.shape == each[0].shape for x in each) and uses(base) == len(each)
    }
    return meetings, {base: x for base, x in found.items() if x}


def _with_own_factors(rotations: dict[Value, Rotation], users: Users) -> dict[Value, Rotation]:
    """Those whose factors are ready before the products, and so come from none of them."""
    later = {_product(x) for x in rotations.values()}
    for value in users:
        if not later.isdisjoint(value.inputs):
            later.add(value)

    def sources(x: Rotation) -> set[Value]:
        return {load.attr for load in sc.loads(y for side in x.factors for y in side)}

    return {base: x for base, x in rotations.items() if later.isdisjoint(sources(x))}


def _by_product(users: Users) -> dict[Value, list[Rotation]]:
    """All that meet in a score must be reordered alike, and all that share a weight."""
    meetings, rotations = _scored(users)
    rotations = _with_own_factors(rotations, users)
    while True:
        found = dict[Value, list[Rotation]]()
        for x in rotations.values():
            found.setdefault(_product(x), []).append(x)
        forms = {product: _spans(each) for product, each in found.items()}
        unfit = {x.base for product in at_odds(forms, users) for x in found[product]}
        for bases in meetings:
            if len({x in rotations and rotations[x].pairing for x in bases}) > 1:
                unfit.update(bases)
        if not unfit:
            return found
        rotations = {base: x for base, x in rotations.items() if base not in unfit}


def fold_rotary_embeddings(graph: Graph) -> None:
    found = _by_product(graph.users())
    new, tables = dict[Value, Value](), dict[Any, Value]()

    def folded(value: Value) -> Value | None:
        if value in found:
            new.update(_fold(value, found[value], tables))
        return new.get(value)

    graph.transform(folded)
    graph.merge_constants({})
