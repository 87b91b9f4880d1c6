"""Where the time of a call goes."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fuseline.debug.roofline import Roofline, roofline_of
from fuseline.debug.step_timer import StepTimer
from fuseline.debug.tables import table
from fuseline.format.flat import Json
from fuseline.format.sizes import evaluate
from fuseline.outputs import write_files
from fuseline.runtime.loading import Loaded

_SHOWN = 30  # rows of each table, the slowest first


@dataclass(frozen=True)
class Dispatch:
    step: int  # its place in the method
    label: str
    module: str
    source: str
    seconds: float
    bytes: int
    flops: int
    floor: float  # the seconds that its bytes or its operations need, at the device's best


@dataclass(frozen=True)
class Profile:
    device: str
    seconds: float  # of a whole call
    dispatches: list[Dispatch]
    roofline: Roofline

    @property
    def modules(self) -> dict[str, float]:
        """The seconds of each module, with those of the modules inside it."""
        found: dict[str, float] = defaultdict(float)
        for dispatch in self.dispatches:
            parts = dispatch.module.split(".") if dispatch.module else []
            for depth in range(len(parts) + 1):
                found[".".join(parts[:depth])] += dispatch.seconds
        return dict(found)

    def __str__(self) -> str:
        modules = self.modules
        total = modules.get("") or 1.0
        slowest = sorted(self.dispatches, key=lambda x: -x.seconds)[:_SHOWN]

        def row(x: Dispatch) -> tuple[object, ...]:
            time = f"{x.seconds * 1e6:.1f}", f"{x.seconds / total:.1%}"
            work = f"{x.bytes / 1e6:.2f}", f"{x.flops / 1e6:.1f}"
            distance = f"{x.seconds / x.floor:.1f}" if x.floor else ""
            return x.step, x.label, x.module, *time, *work, distance

        heaviest = sorted(filter(None, modules), key=lambda name: -modules[name])[:_SHOWN]
        by_module = [(x, f"{modules[x] * 1e6:.1f}", f"{modules[x] / total:.1%}") for x in heaviest]
        summary = (
            f"A call takes {self.seconds * 1e6:.1f} µs on {self.device}, and its "
            f"{len(self.dispatches)} dispatches {modules.get('', 0) * 1e6:.1f}. "
            f"The floor is from {self.roofline}."
        )
        heads = ("step", "dispatch", "module", "µs", "share", "MB", "MFLOP", "× floor")
        tables = [table(heads, map(row, slowest)), table(("module", "µs", "share"), by_module)]
        return "\n\n".join([summary, *tables[: 1 + bool(by_module)]])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a trace for ui.perfetto.dev, with the dispatches inside their modules."""
        events: list[dict[str, Any]] = []
        opened: list[str] = []
        now = 0.0
        for dispatch in [*self.dispatches, None]:
            parts = dispatch.module.split(".") if dispatch and dispatch.module else []
            shared = max(n for n in range(len(opened) + 1) if opened[:n] == parts[:n])
            events += [{"ph": "E", "ts": now} for _ in opened[shared:]]
            events += [
                {"ph": "B", "ts": now, "name": name, "cat": "module"} for name in parts[shared:]
            ]
            opened = parts
            if dispatch:
                begin = {"ph": "B", "ts": now, "name": dispatch.label, "cat": "dispatch"}
                now += dispatch.seconds * 1e6
                events += [{**begin, "args": vars(dispatch)}, {"ph": "E", "ts": now}]
        trace = {"traceEvents": [{**x, "pid": 1, "tid": 1} for x in events]}
        write_files({path: json.dumps(trace)})


def profile(loaded: Loaded, method: Json, inputs: Sequence[Any], state: Sequence[Any]) -> Profile:
    """A branch or a loop is timed as one."""
    steps, timer = method["steps"], StepTimer(loaded, method, inputs, state)
    running = [n for n, x in enumerate(steps) if evaluate(x.get("guard", 1), timer.symbols) > 0]
    whole, each = timer.measure(running)
    roofline = roofline_of(loaded.device.name, timer.is_narrow)
    dispatches = []
    for n, seconds in zip(running, each, strict=True):
        step, notes = steps[n], steps[n].get("notes", {})
        moved, flops = (evaluate(notes.get(name, 0), timer.symbols) for name in ("bytes", "flops"))
        names = step["label"], step["module"], step["source"]
        dispatches.append(Dispatch(n, *names, seconds, moved, flops, roofline.floor(moved, flops)))
    return Profile(loaded.device.name, whole, dispatches, roofline)
