"""Plain text tables."""

import re
from collections.abc import Iterable, Sequence

_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]\d+)?%?|")


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Columns of numbers are set to the right."""
    columns = [[*map(str, column)] for column in zip(heads, *rows, strict=True)]
    padded = []
    for column in columns:
        pad = str.rjust if all(map(_NUMBER.fullmatch, column[1:])) else str.ljust
        width = max(map(len, column))
        padded.append([pad(cell, width) for cell in column])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))
