"""The options of `compile` and `build`, checked before any work is done."""

from dataclasses import dataclass
from typing import Any

from fuseline.errors import FuselineError


@dataclass(frozen=True)
class Options:
    max_length: int
    max_batch: int
    dtype: Any
    quantize: str | None
    draft: Any
    lossless: bool

    def __post_init__(self) -> None:
        for name, least in (("max_length", 2), ("max_batch", 1)):
            if not isinstance(size := getattr(self, name), int) or size < least:
                raise FuselineError(f"{name} must be an int of at least {least}, not {size!r}.")
        if isinstance(self.draft, int | float):
            raise FuselineError(
                f'draft must be "lookup", a smaller model or its name, not {self.draft!r}.'
            )
        if not isinstance(self.lossless, bool):
            raise FuselineError(f"lossless must be True or False, not {self.lossless!r}.")

    @property
    def has_draft_model(self) -> bool:
        return self.draft is not None and self.draft != "lookup"
