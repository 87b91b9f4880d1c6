"""A compiled program as plain data. docs/format.md specifies the header."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass
class FlatProgram:
    """A header and the blobs that it refers to by position."""

    header: Json
    # Flat byte views that nothing else writes to. Those of weights are aligned to 64 bytes.
    blobs: list[memoryview]
    # For each "record" of a result, what builds the model's own class from the fields by name.
    # A file cannot hold these, so a loaded program returns a mapping with attribute access.
    records: dict[str, Callable[[dict[str, Any]], Any]] = field(default_factory=dict)
