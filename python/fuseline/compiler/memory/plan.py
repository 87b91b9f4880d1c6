"""The branch of each step of a method, and the place of each of its buffers."""

from collections.abc import Sequence

from fuseline.compiler.memory.arena import plan_branches
from fuseline.compiler.memory.branches import in_one_chain, on_branches
from fuseline.compiler.memory.storage import Buffer, buffers_of
from fuseline.format.steps import Step


def _flatten(steps: Sequence[Step], flat: list[Step], spans: list[tuple[int, int]]) -> None:
    """A step that nests stands before, between and after its bodies, and spans them."""
    for step in steps:
        start = len(flat)
        flat.append(step)
        for body in step.bodies:
            _flatten(body, flat, spans)
            flat.append(step)
        if step.bodies:
            spans.append((start, len(flat) - 1))


def plan_method(steps: Sequence[Step], *, branches: bool) -> tuple[dict[Buffer, int], int]:
    """Sets each step's branch. Returns the offsets in the arena, and its size."""
    flat: list[Step] = []
    spans: list[tuple[int, int]] = []
    _flatten(steps, flat, spans)
    used = [[x for x, _ in buffers_of(step) if x.space == "arena"] for step in flat]
    # A loop may come back for anything that it shares with the steps around it.
    for start, end in spans:
        outside = {x for buffers in (*used[:start], *used[end + 1 :]) for x in buffers}
        shared = [x for buffers in used[start:end] for x in buffers if x in outside]
        used[start] += shared
        used[end] += shared
    places = (on_branches if branches else in_one_chain)(flat)
    for step, place in zip(flat, places, strict=True):
        step.branch = place.branch
    return plan_branches(used, places)
