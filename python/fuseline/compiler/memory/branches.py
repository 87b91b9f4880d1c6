"""Which steps may run side by side in a CUDA graph.

The longest path stays on branch 0. The other steps form strands, which take the side branches.
The runtime finds the edges itself, so any choice is correct.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.graph import State, Workspace
from fuseline.compiler.memory.storage import buffers_of
from fuseline.format.steps import HostStep, KernelStep, Step

FEWEST_STEPS = 2  # on side branches, for which a graph gives up the quick launch of a straight one
MOST_BYTES = 8 << 20  # A step that moves more fills the card anyway, and stays on branch 0.

_BRANCHES = 4
_LAUNCH_BYTES = 4 << 20  # which take about as long to move as a kernel takes to start and end

Edges = list[set[int]]  # for each step, earlier ones that it must follow


@dataclass(frozen=True)
class Place:
    """A step's branch. Steps before `first` precede it, and those after `last` follow it."""

    branch: int
    first: int
    last: int


def in_one_chain(steps: Sequence[Step]) -> list[Place]:
    return [Place(0, n, n) for n in range(len(steps))]


def on_branches(steps: Sequence[Step]) -> list[Place]:
    """No branch reaches across a host step or one that nests, or from one guard to another."""

    def stretch(step: Step) -> tuple[bool, ix.Index]:
        return isinstance(step, HostStep) or bool(step.bodies), step.guard

    places: list[Place] = []
    for (is_fence, _), run in groupby(steps, stretch):
        part, start = list(run), len(places)
        found = in_one_chain(part) if is_fence else _place(part)
        places += [Place(x.branch, start + x.first, start + x.last) for x in found]
    return places


def _place(steps: Sequence[Step]) -> list[Place]:
    edges = _hazards(steps)
    work = [ix.upper(step.notes["bytes"]) for step in steps]
    main = _longest_path(edges, [_LAUNCH_BYTES + x for x in work])
    light = [n for n, x in enumerate(work) if n not in main and x <= MOST_BYTES]
    branches = _assign(edges, _strands(edges, light) if len(light) >= FEWEST_STEPS else [])
    end = len(steps) - 1
    backward: Edges = [set() for _ in steps]
    for n, after in enumerate(edges):
        for earlier in after:
            backward[end - earlier].add(end - n)
    firsts, lasts = _first_beside(edges, branches), _first_beside(backward, branches[::-1])
    return [Place(branch, firsts[n], end - lasts[end - n]) for n, branch in enumerate(branches)]


def _touched(step: Step) -> Iterator[tuple[Hashable, bool]]:
    """Each memory, and whether the step writes it."""
    if not isinstance(step, KernelStep):
        yield "the libraries' workspace", True
    for buffer, writes in buffers_of(step):
        if isinstance(buffer.value.op, State | Workspace):
            yield (buffer.space, buffer.value.op.name), writes
        else:
            yield buffer, writes


def _hazards(steps: Sequence[Step]) -> Edges:
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = defaultdict(list)
    edges: Edges = []
    for n, step in enumerate(steps):
        after = set()
        for memory, writes in _touched(step):
            after.add(writer.get(memory, n))
            if writes:
                after.update(readers.pop(memory, ()))
                writer[memory] = n
            else:
                readers[memory].append(n)
        edges.append(after - {n})
    return edges


def _longest_path(edges: Edges, costs: Sequence[int]) -> set[int]:
    lengths: list[int] = []
    for after, cost in zip(edges, costs, strict=True):
        lengths.append(cost + max((lengths[n] for n in after), default=0))
    path, choices = set(), set(range(len(edges)))
    while choices:
        n = max(choices, key=lambda x: (lengths[x], -x))
        path.add(n)
        choices = edges[n]
    return path


def _strands(edges: Edges, steps: Sequence[int]) -> list[list[int]]:
    """Paths that cover `steps`. Each step continues the longest that ends in a predecessor."""
    by_end: dict[int, list[int]] = {}
    for n in steps:
        ends = sorted(x for x in edges[n] if x in by_end)
        end = max(ends, key=lambda x: len(by_end[x]), default=n)
        by_end[n] = by_end.pop(end, [])
        by_end[n].append(n)
    return list(by_end.values())


class _Order:
    """What precedes what, among the steps so far. A branch is a chain, so its latest tells all."""

    def __init__(self) -> None:
        self._latest: list[list[int]] = []
        self.tails = [-1] * _BRANCHES

    def latest(self, steps: set[int]) -> list[int]:
        """On each branch, the last that is one of `steps` or precedes one, or else -1."""
        rows = [self._latest[n] for n in steps if n >= 0]
        return [max((row[b] for row in rows), default=-1) for b in range(_BRANCHES)]

    def add(self, after: set[int], branch: int) -> list[int]:
        latest = self.latest(after | {self.tails[branch]})
        latest[branch] = self.tails[branch] = len(self._latest)
        self._latest.append(latest)
        return latest


def _assign(edges: Edges, strands: Sequence[list[int]]) -> list[int]:
    """A strand takes a branch that is idle by the time it can start, or else the least recent."""
    branches, order = [0] * len(edges), _Order()
    by_start = {strand[0]: strand for strand in strands}
    busy_until = dict.fromkeys(range(1, _BRANCHES), -1)
    for n, after in enumerate(edges):
        if strand := by_start.get(n):
            latest = order.latest(after)
            idle = [branch for branch, end in busy_until.items() if end <= latest[branch]]
            chosen = idle[0] if idle else min(busy_until, key=busy_until.__getitem__)
            busy_until[chosen] = max(busy_until[chosen], strand[-1])
            for member in strand:
                branches[member] = chosen
        order.add(after, branches[n])
    return branches


def _first_beside(edges: Edges, branches: Sequence[int]) -> list[int]:
    """For each step, the first that does not precede it, which may be itself."""
    order, firsts = _Order(), []
    next_on_branch: dict[tuple[int, int], int] = {}
    for n, (after, branch) in enumerate(zip(edges, branches, strict=True)):
        next_on_branch[branch, order.tails[branch]] = n
        latest = order.add(after, branch)
        firsts.append(min(next_on_branch.get(pair, n) for pair in enumerate(latest)))
    return firsts
