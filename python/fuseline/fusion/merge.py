"""The later passes: a dispatch joins the one that feeds it, where their points pair one to one.

Templates go first and take their epilogues. Then what is left joins up, which is how a residual
sum and the norm after it come to share a dispatch that stores both.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from fuseline.fusion.group import Group
from fuseline.ir import index as ix
from fuseline.ir import scalar as sc
from fuseline.ir.graph import HostCall, HostResult, Value
from fuseline.ir.index import Index
from fuseline.ir.scalar import Scalar


def _position(load: Scalar) -> Index:
    return ix.flatten(load.indices, load.attr.shape)


def _joined(producer: Group, consumer: Group) -> Group | None:
    """One group that does the work of both, if each point needs only one point of the other."""
    stores = {store.target: store for store in producer.stores}
    loads = [load for load in consumer.loads() if load.attr in stores]
    if not loads or not consumer.is_loop or any(store.over in stores for store in consumer.stores):
        return None
    read, written = _position(loads[0]), _position(stores[loads[0].attr].place)
    size = ix.product(axis.extent for axis in consumer.axes)
    for load in loads:
        store = stores[load.attr]
        if store.over or (_position(load), _position(store.place), load.attr.size) != (
            read,
            written,
            size,
        ):
            return None
    if not consumer.inner:
        host, mapping = producer, ix.invert(read, consumer.axes, written)
        forwarded = {load: stores[load.attr].value for load in loads}
        if mapping is None:
            return None
        consumer = consumer.rewritten(lambda roots: sc.rewrite(roots, mapping, known=forwarded))
    else:
        host, mapping = consumer, ix.invert(written, producer.axes, read)
        plain = producer.is_loop and not producer.inner and not any(s.over for s in stores.values())
        if mapping is None or not plain or ix.invert(read, consumer.axes, 0) is None:
            return None
        producer = producer.substituted(mapping)
        values = {store.target: store.value for store in producer.stores}
        forwarded = {load: values[load.attr] for load in loads}
        consumer = consumer.rewritten(lambda roots: sc.rewrite(roots, known=forwarded))
    members = producer.members + consumer.members
    return replace(
        host, stores=producer.stores + consumer.stores, members=members, reason=consumer.reason
    )


class _Schedule:
    def __init__(self, groups: list[Group], results: set[Value]) -> None:
        self.results = results
        self.time: dict[Group, int] = {}
        self.reads: dict[Group, list[Value]] = {}
        self.readers: dict[Value, dict[Group, None]] = defaultdict(dict)
        self.writer: dict[Value, Group] = {}
        for time, group in enumerate(groups):
            self._add(group, time)

    def _add(self, group: Group, time: int) -> None:
        self.time[group], self.reads[group] = time, group.reads()
        for value in self.reads[group]:
            self.readers[value][group] = None
        for value in [group.root] if isinstance(group.root.op, HostCall) else group.writes():
            self.writer[value] = group

    def _remove(self, group: Group) -> None:
        del self.time[group]
        for value in self.reads.pop(group):
            del self.readers[value][group]

    def consumers(self, group: Group) -> list[Group]:
        found = {reader: None for value in group.writes() for reader in self.readers[value]}
        return sorted(found, key=self.time.__getitem__)

    def _slot(self, producer: Group, consumer: Group) -> int | None:
        """When the two can run together: at the time of one or of the other."""
        if self.consumers(producer)[0] is consumer:
            return self.time[consumer]
        needed = (x.inputs[0] if isinstance(x.op, HostResult) else x for x in self.reads[consumer])
        writers = (self.writer[value] for value in needed if value in self.writer)
        ready = all(self.time[writer] <= self.time[producer] for writer in writers)
        return self.time[producer] if ready else None

    def absorb(self, producer: Group, accepts: Callable[[Group], bool]) -> Group | None:
        """Join `producer` with one of its consumers."""
        for consumer in self.consumers(producer):
            time = self._slot(producer, consumer)
            joined = None if time is None else _joined(producer, consumer)
            if time is None or joined is None:
                continue
            joined.stores = [
                store
                for store in joined.stores
                if store.target in self.results or set(self.readers[store.target]) - {consumer}
            ]
            if joined.is_loop or accepts(joined):
                self._remove(producer)
                self._remove(consumer)
                self._add(joined, time)
                return joined
        return None

    def in_order(self) -> list[Group]:
        return sorted(self.time, key=self.time.__getitem__)


def merge_groups(
    groups: list[Group], results: set[Value], accepts: Callable[[Group], bool]
) -> list[Group]:
    schedule = _Schedule(groups, results)
    for loops in (False, True):
        for first in schedule.in_order():
            group = first if first in schedule.time and first.is_loop == loops else None
            while group:
                group = schedule.absorb(group, accepts)
    return schedule.in_order()
