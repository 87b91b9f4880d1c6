"""Where the random numbers of a session's calls come from."""

import operator
import sys
from typing import Any

from fuseline.errors import FuselineError
from fuseline.native import _native

_SEEDS = 1 << 64


class Seeding:
    """Until it has a seed of its own, each call takes one from a generator of PyTorch's, if any."""

    def __init__(self, session: _native.Session) -> None:
        self._session = session
        self._own: int | None = None
        self._is_displaced = False  # whether an argument has seeded the session since `_own` did
        self.turns = _native.Turns()  # so that a call runs with its own seed, and no other thread's

    def seed(self, seed: int | None) -> None:
        try:
            own = None if seed is None else operator.index(seed) % _SEEDS
        except TypeError:
            raise FuselineError(f"A seed is an int or None, not {seed!r}.") from None
        with self.turns:
            self._own, self._is_displaced = own, False
            if own is not None:
                self._session.seed(own)

    def before_call(self, owned: Any, argument: Any = None) -> None:
        """Each is a generator or None. One that the caller passes goes before the own seed."""
        if self._own is None or argument is not None:
            if torch := sys.modules.get("torch"):
                generator = owned if argument is None else argument
                device = "cpu" if generator is None else generator.device
                seed = torch.empty((), dtype=torch.int64, device=device)
                self._session.seed(seed.random_(generator=generator).item())
                self._is_displaced = True
        elif self._is_displaced:
            self._own, self._is_displaced = (self._own + 1) % _SEEDS, False
            self._session.seed(self._own)
