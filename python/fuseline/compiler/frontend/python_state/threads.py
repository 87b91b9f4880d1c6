"""What other threads are running while a model is traced."""

import sys
import threading
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from fuseline.compiler.frontend.python_state.places import LIBRARIES, is_users, package_of


@dataclass(eq=False)
class Activation:
    """A function that a thread was seen in."""

    code: CodeType
    namespace: dict[str, Any]
    variables: list[Any]


class OtherThreads:
    def __init__(self) -> None:
        self._seen: dict[tuple[int, CodeType], Activation] = {}
        self._waiting: dict[int, tuple[FrameType, int]] = {}  # in one call of a library, all along
        for thread, frame in self._look().items():
            if not is_users(frame.f_globals):
                self._waiting[thread] = frame, frame.f_lasti

    def activations(self, *, waiting_too: bool = False) -> tuple[Activation, ...]:
        """All that have been seen so far."""
        now = {thread: (x, x.f_lasti) for thread, x in self._look().items()}
        self._waiting = dict(self._waiting.items() & now.items())
        idle = () if waiting_too else self._waiting
        return tuple(x for (thread, _), x in self._seen.items() if thread not in idle)

    def _look(self) -> dict[int, FrameType]:
        innermost = {n: x for n, x in sys._current_frames().items() if n != threading.get_ident()}
        frame: FrameType | None
        for thread, frame in innermost.items():
            while frame:
                if (thread, frame.f_code) not in self._seen:
                    self._note(thread, frame)
                frame = frame.f_back  # noqa: PLW2901
        return innermost

    def _note(self, thread: int, frame: FrameType) -> None:
        package, code = package_of(frame.f_globals.get("__name__")), frame.f_code
        if package == "threading" and code.co_name == "run":  # its target may not have begun
            variables = list(vars(frame.f_locals["self"]).values())
        elif package not in LIBRARIES:
            variables = [] if code.co_name == "<module>" else list(frame.f_locals.values())
        else:
            return
        self._seen[thread, code] = Activation(code, frame.f_globals, variables)
