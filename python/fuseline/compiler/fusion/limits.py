"""How large a dispatch may grow."""

import os
from dataclasses import dataclass, field

_MOST_MEMBERS = 256  # beyond this, C compilers slow down faster than the kernel speeds up


def _most_members() -> int:
    return 0 if os.environ.get("FUSELINE_FUSION") == "0" else _MOST_MEMBERS


@dataclass(frozen=True)
class Limits:
    buffers: int  # that it reads and writes
    members: int = field(default_factory=_most_members)
