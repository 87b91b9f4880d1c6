"""Timing the steps of a method, through a copy that runs any range of them.

The copy takes two scalars, which guard each step. So the runtime needs no timers, and on CUDA a
range still runs as a graph.
"""

import copy
import statistics
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fuseline.compiler.ir.index import round_up
from fuseline.compiler.memory.arena import ALIGNMENT
from fuseline.format.flat import Json
from fuseline.format.steps import json_refs, json_steps
from fuseline.runtime.loading import Loaded
from fuseline.runtime.method import Method

_SECONDS = 0.5  # to spend, unless the least rounds take longer
_LEAST_ROUNDS, _MOST_ROUNDS = 7, 200
_LEAD = 3  # steps that run before a timed one on a GPU, to hide the launch and to overlap with it


def _terms(expr: Any) -> list[Any]:
    return expr if isinstance(expr, list) else [expr]


def _with_chain(method: Json) -> int:
    """Puts a copy of the steps in one chain before them, if they branch. Returns its length.

    A step's own time shows only where no other runs beside it.
    """
    if not any(step.get("branch") for step in method["steps"]):
        return 0
    chain = [{**step, "branch": 0} for step in copy.deepcopy(method["steps"])]
    method["steps"] = chain + method["steps"]
    return len(chain)


def _with_window(method: Json) -> None:
    """Step n runs if `first <= n < end`. Outputs move to the arena, to outlast a call."""
    refs = [ref for ref in json_refs(method["steps"]) if ref["space"] == "output"]
    for output in {ref["index"] for ref in refs}:
        own = [ref for ref in refs if ref["space"] == "output" and ref["index"] == output]
        start = round_up(method["arena_bytes"], ALIGNMENT)
        method["arena_bytes"] = start + max(ref["bytes"] for ref in own)
        for ref in own:
            ref.update(space="arena", index=0, offset=start)
    for n, step in enumerate(method["steps"]):
        within = [n + 1, "first", -1, "*", "+", "end", -n, "+", "min"]
        step["guard"] = [*_terms(step.get("guard", 1)), *within, "min"]
    method["symbols"] += [
        {"name": x, "min": 0, "max": len(method["steps"])} for x in ("first", "end")
    ]
    method["call"] = {"args": [], "names": [], "kwargs": {}, "result": {"value": None}}
    method["outputs"] = []
    method.pop("counted", None)


def _work(step: Json) -> Hashable:
    """Equal for steps that differ only in where their tensors are."""
    plain = copy.deepcopy(
        {x: y for x, y in step.items() if x not in ("label", "module", "source", "notes", "branch")}
    )
    for ref in [*json_refs(plain)]:
        del ref["index"], ref["offset"]
    return repr(plain)


class StepTimer:
    """Each round starts from `state` and from the caller's tensors, and changes neither."""

    def __init__(
        self, loaded: Loaded, method: Json, inputs: Sequence[Any], state: Sequence[Any] = ()
    ) -> None:
        self._steps: list[Json] = method["steps"]
        self.is_narrow = any(x.get("notes", {}).get("narrow") for x in json_steps(self._steps))
        self._holds = any(x.get("held") for x in self._steps)  # which ends with a call
        self._on_cpu, self._state = loaded.device.target == "cpu", tuple(state)
        self._given = [
            (x, port["mutated"]) for x, port in zip(inputs, method["inputs"], strict=True)
        ]

        windowed = copy.deepcopy(method)
        self._start = _with_chain(windowed)  # of the steps as a call runs them
        _with_window(windowed)
        header = {"variants": [{**loaded.variant, "methods": [windowed]}]}
        own = Loaded.from_flat(replace(loaded.flat(), header=header), loaded.device)
        self._session = own.new_session()
        self._copy = Method(own, self._session, windowed)
        self._start_anew()
        values = self._copy._call_with(self._inputs, (0, 0))
        self.symbols = dict(zip((x["name"] for x in method["symbols"]), values, strict=False))

    def _start_anew(self) -> None:
        self._inputs = tuple(_copy(x) if mutated else x for x, mutated in self._given)
        if self._state:
            self._session.set_state(self._state)

    def _time(self, first: int, end: int) -> float:
        if first in (0, self._start):
            self._start_anew()
        start = time.perf_counter()
        self._copy._call_with(self._inputs, (first, end))
        self._session.synchronize()
        return time.perf_counter() - start

    def measure(self, steps: Sequence[int]) -> tuple[float, list[float]]:
        """The seconds of the whole method, and each of these steps' share of them in one chain."""
        count = len(self._steps)
        self._time(0, count)
        once = self._time(0, count)
        if self._on_cpu and not self._holds:
            return self._alone(steps, _rounds(2 * once))
        works, firsts = [_work(self._steps[n]) for n in steps], dict[Hashable, int]()
        for position, work in enumerate(works):
            firsts.setdefault(work, position)
        rounds = _rounds(once * (len(firsts) + 2))
        seconds = {work: self._added(steps, n, rounds) for work, n in firsts.items()}
        idle, chain, whole = (
            statistics.median(self._time(start, start + length) for _ in rounds)
            for start, length in ((0, 0), (0, count), (self._start, count))
        )
        chain = chain if self._start else whole
        return max(whole - idle, 0), _scaled([seconds[work] for work in works], chain - idle)

    def _alone(self, steps: Sequence[int], rounds: range) -> tuple[float, list[float]]:
        """In their order, so that each finds the caches as a call leaves them.

        The empty range starts anew, which step 0 would not if its guard is off.
        """
        ranges = [(0, len(self._steps)), (0, 0), *((n, n + 1) for n in steps)]
        times = [[(self._time(a, a), self._time(a, b)) for a, b in ranges] for _ in rounds]
        least = np.min(times, axis=0)  # whatever else runs can only add to a time
        whole, _, *each = np.maximum(least[:, 1] - least[:, 0].min(), 0).tolist()
        return whole, _scaled(each, whole)

    def _added(self, steps: Sequence[int], position: int, rounds: range) -> float:
        """What a step adds to the few before it. The noise of a longer range would drown it."""
        step = steps[position]
        first = 0 if self._holds or position < _LEAD else steps[position - _LEAD]

        def until(end: int) -> float:
            if first:
                self._time(0, first)
            return self._time(first, end)

        return max(statistics.median(until(step + 1) - until(step) for _ in rounds), 0)


def _rounds(seconds: float) -> range:
    return range(min(max(int(_SECONDS / seconds), _LEAST_ROUNDS), _MOST_ROUNDS))


def _scaled(parts: list[float], total: float) -> list[float]:
    factor = max(total, 0) / (sum(parts) or 1)
    return [x * factor for x in parts]


def _copy(x: Any) -> Any:
    return x.clone() if hasattr(x, "clone") else np.array(x)
