"""A compiled program as plain data. docs/format.md specifies the header."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]
# For each "record" of a result, what builds the model's own class from the fields by name.
Records = Mapping[str, Callable[[dict[str, Any]], Any]]

VERSION = 3
FORWARD = "forward"  # the method that a call of the program runs


@dataclass
class FlatProgram:
    """A header and the blobs that it refers to by position."""

    header: Json
    # Flat byte views that nothing else writes to. Those of weights are aligned to 64 bytes.
    blobs: list[memoryview]
    # By method. A file cannot hold these, so a loaded program returns mappings in their place.
    records: Mapping[str, Records] = field(default_factory=dict)
    version: int = VERSION
