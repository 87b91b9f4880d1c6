"""Where the random numbers of a session's calls come from."""

import operator
import sys

from fuseline.errors import FuselineError
from fuseline.native import _native


class Seeding:
    """Until it has a seed of its own, each call takes one from PyTorch's generator, if any."""

    def __init__(self, session: _native.Session) -> None:
        self._session, self._follows_torch = session, True

    def seed(self, seed: int | None) -> None:
        if seed is not None:
            try:
                self._session.seed(operator.index(seed) % (1 << 64))
            except TypeError:
                raise FuselineError(f"A seed is an int or None, not {seed!r}.") from None
        self._follows_torch = seed is None

    def before_call(self) -> None:
        if self._follows_torch and (torch := sys.modules.get("torch")):
            self._session.seed(torch.empty((), dtype=torch.int64, device="cpu").random_().item())
