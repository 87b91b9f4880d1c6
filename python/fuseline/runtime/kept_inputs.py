"""The inputs that a model holds on to, as in `self.previous = x`, of which a program has copies.

Eager would see a later change to one. A program cannot, so it refuses the call.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.runtime.dlpack import imported


def _watch(x: Any) -> Callable[[], bool]:
    """What tells whether it has changed since."""
    if isinstance(x, np.ndarray):
        data = x.tobytes()
        return lambda: x.tobytes() != data
    if x.is_cpu or x.is_inference():  # NumPy may write to the one, and the other has no version
        copy = x.detach().clone()
        return lambda: not (x.equal(copy) or x.allclose(copy, 0, 0, equal_nan=True))
    version = x._version
    return lambda: x._version != version


class KeptInputs:
    """Those of one session, whose methods share their state."""

    def __init__(self, methods: Sequence[Json]) -> None:
        self._kept: list[tuple[Json, Json, deque[Callable[[], bool]]]] = [
            (method, x, deque(maxlen=x["calls"]))
            for method in methods
            for x in method["call"].get("kept", ())
        ]

    def __len__(self) -> int:
        return len(self._kept)

    def check(self) -> None:
        for method, each, earlier in self._kept:
            if any(has_changed() for has_changed in earlier):
                raise FuselineError(
                    f"input '{method['inputs'][each['input']]['name']}' of an earlier call has "
                    f"been changed in place, and the model keeps it in '{each['state']}'.\n"
                    "Pass a new tensor to each call, or have the model keep a clone. "
                    "To go on, call reset or set_state."
                )

    def note(self, name: str, inputs: Sequence[Any]) -> None:
        """After a call of that method."""
        for method, each, earlier in self._kept:
            if method["name"] == name:
                earlier.append(_watch(imported(inputs[each["input"]], "input")))

    def forget(self) -> None:
        for *_, earlier in self._kept:
            earlier.clear()
