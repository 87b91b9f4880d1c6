"""The memory plan: buffers whose lives do not overlap share the arena."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fuseline.compiler.ir.index import round_up
from fuseline.compiler.memory.branches import Place
from fuseline.compiler.memory.storage import Buffer

ALIGNMENT = 256


def _aligned(buffer: Buffer) -> int:
    return round_up(buffer.nbytes, ALIGNMENT)


def plan_arena(steps: Sequence[Iterable[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer that the steps use, and the size of the arena.

    The largest go first, each into the lowest gap that is free for its whole life.
    """
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for time, buffers in enumerate(steps):
        for buffer in buffers:
            first.setdefault(buffer, time)
            last[buffer] = time
    taken: list[list[tuple[int, int]]] = [[] for _ in steps]
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(first, key=_aligned, reverse=True):
        life, size, offset = taken[first[buffer] : last[buffer] + 1], _aligned(buffer), 0
        for start, end in sorted({span for spans in life for span in spans}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        for spans in life:
            spans.append((offset, offset + size))
    return offsets, max(
        (offset + _aligned(buffer) for buffer, offset in offsets.items()), default=0
    )


def plan_branches(
    steps: Sequence[Sequence[Buffer]], places: Sequence[Place]
) -> tuple[dict[Buffer, int], int]:
    """A plan in which steps that may run at once share no bytes, since that would order them.

    A side branch has a region for the buffers that only it uses. One that several branches use
    goes with those of branch 0, and lives through every step that may run beside a use.
    """
    users: dict[Buffer, set[int]] = defaultdict(set)
    for buffers, place in zip(steps, places, strict=True):
        for buffer in buffers:
            users[buffer].add(place.branch)
    regions: dict[int, list[list[Buffer]]] = defaultdict(lambda: [[] for _ in steps])
    for time, (buffers, place) in enumerate(zip(steps, places, strict=True)):
        for buffer in buffers:
            if len(users[buffer]) == 1:
                regions[place.branch][time].append(buffer)
            else:
                regions[0][place.first].append(buffer)
                regions[0][place.last].append(buffer)
    offsets: dict[Buffer, int] = {}
    size = 0
    for branch in sorted(regions):
        within, extent = plan_arena(regions[branch])
        offsets |= {buffer: size + offset for buffer, offset in within.items()}
        size += extent
    return offsets, size
