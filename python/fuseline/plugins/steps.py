"""Users' steps, and where they go among the passes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fuseline.compiler.ir.graph import Graph
from fuseline.errors import FuselineError, suggestion
from fuseline.plugins import view
from fuseline.plugins.registry import registry
from fuseline.plugins.validation import label, validate


class Config(Mapping[str, Any]):
    """The dotted options. It notes what is asked for, so that a misspelt one can be named."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options, self._asked = options, set[str]()

    def __getitem__(self, key: str) -> Any:
        self._asked.add(key)
        return self._options[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)

    def refuse_unread(self, steps: Iterable[str]) -> None:
        """A step may have had no cause to read an option of its own, unless it read one like it."""
        owners = {name.rpartition(":")[2] for name in steps}
        for key in self._options.keys() - self._asked:
            owner, _, short = str(key).partition(".")
            read = [x for x in self._asked if x.startswith(f"{owner}.")]
            if owner not in owners or suggestion(short, (x.partition(".")[2] for x in read)):
                hint = suggestion(key, read or self._asked)
                raise FuselineError(f"no step reads the option '{key}'.{hint}")


def _anchor(name: str, step: Any, among: Sequence[str]) -> str | None:
    """The full name of the step that it goes beside."""
    wanted = label(step).before or label(step).after
    if wanted is None or wanted in among:  # a step that is in no source has only its short name
        return wanted
    return registry().resolve("steps", wanted, name.partition(":")[0])


def in_order(extra: Sequence[Any]) -> dict[str, Any]:
    """Our steps, and these among them, each given by its name or as a function."""
    pending = {}
    for given in extra:
        name = registry().resolve("steps", given) if isinstance(given, str) else label(given).name
        if name in pending:
            raise FuselineError(f"two steps are named '{name}'.")
        pending[name] = registry().get("steps", name) if isinstance(given, str) else given
        validate(name, pending[name])
    steps = {name: registry().get("steps", name) for name in registry().names("steps", "fuseline")}
    pending = {name: step for name, step in pending.items() if name not in steps}
    order, anchors = (
        list(steps),
        {name: _anchor(name, x, list(pending)) for name, x in pending.items()},
    )
    while pending:
        name = next((name for name in pending if anchors[name] in (None, *order)), "")
        if not name:
            waits = ", ".join(f"'{name}' goes beside '{anchors[name]}'" for name in pending)
            raise FuselineError(
                f"the steps have no order: {waits}. Ask for those too, in no circle."
            )
        steps[name] = pending.pop(name)
        place = order.index(anchor) if (anchor := anchors[name]) else len(order)
        if label(steps[name]).after:  # and after those that were asked for earlier
            place = 1 + max(
                n
                for n, x in enumerate(order)
                if n == place or (n > place and anchors.get(x) == anchor)
            )
        order.insert(place, name)
    return {name: steps[name] for name in order}


def run_step(name: str, step: Any, config: Config, graph: Graph) -> None:
    shown = view.Graph(graph)
    with view.blaming(name):
        if step(shown, config) is not shown:
            raise FuselineError("A step must return its graph.")
        graph.nodes()  # which finds a cycle
