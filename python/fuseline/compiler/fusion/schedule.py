"""Groups in the order that they run, and who reads what."""

import math
from collections import defaultdict
from collections.abc import Sequence

from fuseline.compiler.fusion.group import Group
from fuseline.compiler.fusion.limits import Limits
from fuseline.compiler.ir.graph import Call, CallResult, HostCall, Value


class Schedule:
    def __init__(self, groups: list[Group], results: set[Value], limits: Limits) -> None:
        self.results = results  # needed after the last group
        self._limits = limits
        self.time: dict[Group, float] = {}
        self.readers: dict[Value, dict[Group, None]] = defaultdict(dict)
        self.writer: dict[Value, Group] = {}
        self._reads: dict[Group, list[Value]] = {}
        for time, group in enumerate(groups):
            self.replace([], group, time)
        self._gather_host_calls(groups)

    def _gather_host_calls(self, groups: list[Group]) -> None:
        """Run all that can run on one side before turning to the other, so that turns are few.

        Odd turns are the host's. The calls of one share a time, so no merge comes between them.
        """
        turn: dict[Group, int] = {}
        for group in groups:
            latest = max((turn[x] for x in self._writers([group])), default=0)
            turn[group] = latest + (latest % 2 != isinstance(group.root.op, HostCall))
            self.time[group] = turn[group] * len(groups) + self.time[group] * (1 - turn[group] % 2)

    def _writers(self, groups: Sequence[Group]) -> list[Group]:
        needed = (x for group in groups for x in self._reads[group])
        sources = (x.inputs[0] if isinstance(x.op, CallResult) else x for x in needed)
        return [self.writer[x] for x in sources if x in self.writer]

    def replace(self, old: Sequence[Group], new: Group, time: float) -> None:
        for group in old:
            del self.time[group]
            for value in self._reads.pop(group):
                del self.readers[value][group]
        self.time[new], self._reads[new] = time, new.reads()
        for value in self._reads[new]:
            self.readers[value][new] = None
        for value in [new.root] if isinstance(new.root.op, Call) else new.writes():
            self.writer[value] = new

    def fits(self, group: Group) -> bool:
        buffers = {*group.reads(), *group.writes()}
        return len(buffers) <= self._limits.buffers and len(group.members) <= self._limits.members

    def consumers(self, group: Group) -> list[Group]:
        found = {reader: None for value in group.writes() for reader in self.readers[value]}
        return sorted(found, key=self.time.__getitem__)

    def slot(self, groups: Sequence[Group]) -> float | None:
        """The latest time, up to that of the last of `groups`, when all can run as one."""
        readers = (reader for group in groups for reader in self.consumers(group))
        after = max((self.time[x] for x in self._writers(groups) if x not in groups), default=-1)
        before = min((self.time[x] for x in readers if x not in groups), default=math.inf)
        if after >= before:
            return None
        own = [self.time[group] for group in groups if after < self.time[group] < before]
        return max(own, default=(after + before) / 2)

    def in_order(self) -> list[Group]:
        return sorted(self.time, key=self.time.__getitem__)
