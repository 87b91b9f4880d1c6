"""Dispatches that go through the same rows join, and a row's totals then serve them all.

That is how a recurrent layer reduces its state, updates it and reduces it again in one pass.
"""

from dataclasses import replace

from fuseline.compiler.fusion.group import Group, Store
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.graph import Loop, Scatter
from fuseline.compiler.ir.index import Var
from fuseline.compiler.ir.scalar import Scalar

_SHORT_ROW = 512  # that a consumer may go through for the sake of fewer points


def _is_update(store: Store) -> bool:
    over_copy = store.over is not None and isinstance(store.over.op, Loop)
    return over_copy and isinstance(store.target.op, Scatter) and store.target.op.disjoint


def _is_shorter(axis: Var, other: Var, producer: Group) -> bool:
    """Whether `other` runs along the producer's rows, and `axis` takes only their first points."""
    is_static = isinstance(axis.extent, int) and isinstance(other.extent, int)
    is_row = is_static and producer.inner == (other,) and ix.at_most(other.extent, _SHORT_ROW)
    return is_row and ix.at_most(axis.extent, other.extent)


def _moved(consumer: Group, mapping: dict[Var, Var]) -> Group:
    """On the producer's axes. Points past a shorter axis repeat its own, and count for nothing."""
    shorter = [x for x, y in mapping.items() if x.extent != y.extent]
    is_own = sc.inside([mapping[x] for x in shorter], [x.extent for x in shorter])

    def masked(node: Scalar) -> Scalar:
        if node.op != "total":
            return node
        term = sc.where(is_own, node.args[0], sc.identity(node.attr, node.args[0].dtype))
        return sc.make("total", node.dtype, (term,), attr=node.attr)

    point = {x: y % x.extent if x in shorter else y for x, y in mapping.items()}
    moved = consumer.rewritten(lambda roots: sc.rewrite(roots, point, masked))
    stores = [
        new if old.place.vars.isdisjoint(shorter) else replace(new, valid=new.valid & is_own)
        for old, new in zip(consumer.stores, moved.stores, strict=True)
    ]
    return replace(moved, stores=stores)


def _paired(producer: Group, place: Scalar, consumer: Group, load: Scalar) -> dict[Var, Var] | None:
    """The producer's axis for each of the consumer's: as the accesses show, or else in order."""
    shown = zip(load.indices, place.indices, strict=True)
    pairs = {x: y for x, y in shown if x in consumer.axes and y in producer.axes}
    left = [x for x in consumer.axes if x not in pairs]
    free = [x for x in producer.axes if x not in pairs.values()]
    every = [*pairs.items(), *zip(left, free, strict=False)]
    mapping = {x: y for x, y in every if isinstance(x, Var) and isinstance(y, Var)}
    alike = all(x.extent == y.extent or _is_shorter(x, y, producer) for x, y in mapping.items())
    whole = len({*mapping.values()}) == len(consumer.axes) == len(producer.axes)
    return mapping if alike and whole else None


def _stays_in_place(group: Group) -> bool:
    """Whether each point reads nothing of an updated tensor but what it writes there."""
    places = {x.over.inputs[0]: x.place for x in group.stores if x.over and _is_update(x)}
    if len(places) < sum(bool(x.over) for x in group.stores):
        return False
    return all(x.indices == places[x.attr].indices for x in group.loads() if x.attr in places)


def joined_by_rows(producer: Group, consumer: Group) -> Group | None:
    """One group for both, if each of the consumer's loads is what its own point or row stores."""
    stores = {store.target: store for store in producer.stores}
    first = next((load for load in consumer.loads() if load.attr in stores), None)
    if first is None or not (producer.is_loop and consumer.is_loop):
        return None
    if any(store.over in stores for store in consumer.stores):
        return None
    if not (producer.inner or (consumer.inner and stores[first.attr].over)):
        return None
    if (mapping := _paired(producer, stores[first.attr].place, consumer, first)) is None:
        return None
    own = ix.only_vars(mapping[x] for x in consumer.inner)
    inner, consumer = producer.inner or own, _moved(consumer, mapping)
    whole = (x for x in producer.stores if x.valid is sc.TRUE or not x.over)
    forwarded = {x.place: x.value for x in whole}
    loads = (load for load in consumer.loads() if load.attr in stores)
    if (own and {*own} != {*inner}) or any(load not in forwarded for load in loads):
        return None
    consumer = consumer.rewritten(lambda roots: sc.rewrite(roots, known=forwarded))
    joined = replace(
        consumer,
        outer=tuple(x for x in producer.axes if x not in inner),
        inner=inner,
        stores=producer.stores + consumer.stores,
        members=producer.members + consumer.members,
    )
    return joined if _stays_in_place(joined) else None
