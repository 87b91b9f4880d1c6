"""The later passes: a dispatch joins the one that feeds it, where their points pair one to one.

Templates go first and take their epilogues. Then what is left joins up, which is how a residual
sum and the norm after it come to share a dispatch that stores both.
"""

from collections.abc import Callable
from dataclasses import replace

from fuseline.compiler.fusion.group import Group, position
from fuseline.compiler.fusion.rows import joined_by_rows
from fuseline.compiler.fusion.schedule import Schedule
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.graph import PAIRED_COLUMNS
from fuseline.compiler.ir.scalar import Scalar

_LONGEST_ROW_OF_WINDOWS = 1024  # points; a row has one block of threads at most


def _would_starve(producer: Group, consumer: Group) -> bool:
    """Whether windows would be computed along long or strided rows, by few threads."""
    place = producer.stores[0].place
    strides = (ix.stride(place.attr.offset(place.indices), axis) for axis in consumer.inner)
    length = ix.upper(ix.product(axis.extent for axis in consumer.inner))
    return producer.has_folds and (length > _LONGEST_ROW_OF_WINDOWS or 1 not in strides)


def _swapped(producer: Group, consumer: Group, loads: list[Scalar]) -> list[Scalar]:
    """The loads of the column beside the first load's, if the producer holds both in its lanes."""
    root = producer.root
    if not root.op.swaps or consumer.inner or root.shape[-1] % PAIRED_COLUMNS != 0:
        return []
    in_order = position(producer.stores[0].place) == ix.flatten(root.axes, root.shape)
    partner = ix.partner(position(loads[0]))
    return [x for x in loads if in_order and x.attr is root and position(x) == partner]


def _joined(producer: Group, consumer: Group) -> Group | None:
    """One group that does the work of both, if each point needs only one point of the other."""
    stores = {store.target: store for store in producer.stores}
    loads = [load for load in consumer.loads() if load.attr in stores]
    if not loads or not consumer.is_loop or any(store.over in stores for store in consumer.stores):
        return None
    if producer.clashes_with(consumer):
        return None  # the scatter could no longer work in place
    read, written = position(loads[0]), position(stores[loads[0].attr].place)
    size, swapped = consumer.points, _swapped(producer, consumer, loads)
    for load in loads:
        store, own = stores[load.attr], read if load in swapped else position(load)
        pairs = (own, position(store.place), load.attr.size) == (read, written, size)
        if store.over or store.valid is not sc.TRUE or not pairs:
            return None
    if not consumer.inner:
        host, mapping = producer, ix.invert(read, consumer.axes, written)
        forwarded = {load: stores[load.attr].value for load in loads}
        forwarded |= {x: sc.make("swap", x.dtype, (forwarded[x],)) for x in swapped}
        if mapping is None:
            return None
        consumer = consumer.rewritten(lambda roots: sc.rewrite(roots, mapping, known=forwarded))
    else:
        host, mapping = consumer, ix.invert(written, producer.axes, read)
        plain = producer.is_loop and not producer.inner and not any(s.over for s in stores.values())
        if mapping is None or not plain or ix.invert(read, consumer.axes, 0) is None:
            return None
        producer = producer.substituted(mapping)
        if _would_starve(producer, consumer):
            return None
        values = {store.target: store.value for store in producer.stores}
        forwarded = {load: values[load.attr] for load in loads}
        consumer = consumer.rewritten(lambda roots: sc.rewrite(roots, known=forwarded))
    members = producer.members + consumer.members
    return replace(
        host, stores=producer.stores + consumer.stores, members=members, reason=consumer.reason
    )


def _joined_in_pairs(producer: Group, consumer: Group) -> Group | None:
    """The same for a consumer whose points each take two neighbouring columns, as a gate's may."""
    root = producer.root
    if not root.op.halves or len(producer.stores) != 1 or not consumer.is_loop or consumer.inner:
        return None
    (store,) = producer.stores
    loads = {position(x): x for x in consumer.loads() if x.attr is store.target}
    written, even = position(store.place), next((x for x in loads if x % 2 == 0), None)
    is_whole = written == ix.flatten(root.axes, root.shape) and 2 * consumer.points == root.size
    if even is None or loads.keys() != {even, even + 1} or not is_whole:
        return None
    is_plain = store.valid is sc.TRUE and not any(x.over for x in (store, *consumer.stores))
    mapping = ix.invert(even // 2, consumer.axes, written // 2)
    if mapping is None or not is_plain or root.shape[-1] % PAIRED_COLUMNS != 0:
        return None
    # Both columns of a pair come to the same result, and store it in the same place.
    own, is_even = store.value, sc.below(written % 2, 1)
    other = sc.make("swap", own.dtype, (own,))
    pair = sc.where(is_even, own, other), sc.where(is_even, other, own)
    forwarded = dict(zip((loads[even], loads[even + 1]), pair, strict=True))
    moved = consumer.rewritten(lambda roots: sc.rewrite(roots, mapping, known=forwarded))
    members = producer.members + consumer.members
    return replace(producer, stores=[store, *moved.stores], members=members, reason=consumer.reason)


def _absorb(producer: Group, schedule: Schedule, accepts: Callable[[Group], bool]) -> Group | None:
    """Join `producer` with one of its consumers, or else note why not."""
    why = "nothing but the caller reads it"
    for consumer in schedule.consumers(producer):
        time = schedule.slot([producer, consumer])
        ways = () if time is None else (_joined, _joined_in_pairs, joined_by_rows)
        joined = next(filter(None, (join(producer, consumer) for join in ways)), None)
        if not consumer.is_loop:
            why = "its reader is a template or PyTorch, which reads from memory"
        elif time is None:
            why = "its reader waits for another dispatch, which needs it too"
        elif joined is None:
            why = "its reader reduces it, or takes its elements in another order or twice"
        else:
            joined.stores = [
                store
                for store in joined.stores
                if store.target in schedule.results
                or set(schedule.readers[store.target]) - {consumer}
            ]
            if not schedule.fits(joined):
                why = "it would be too large together with its reader"
            elif joined.is_loop or accepts(joined):
                schedule.replace([producer, consumer], joined, time)
                return joined
            else:
                why = "the library cannot run its reader as an epilogue"
    producer.reason = producer.reason or why
    return None


def merge_groups(schedule: Schedule, accepts: Callable[[Group], bool]) -> None:
    for loops in (False, True):
        for first in schedule.in_order():
            group = first if first in schedule.time and first.is_loop == loops else None
            while group:
                group = _absorb(group, schedule, accepts)
