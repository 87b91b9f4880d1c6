"""The options of `compile` and `build`, checked before any work is done."""

from dataclasses import dataclass
from typing import Any

from fuseline.compiler.frontend.example import Example
from fuseline.errors import FuselineError


@dataclass(frozen=True)
class Options:
    max_length: int
    max_batch: int
    dtype: Any
    quantize: str | None
    draft: Any
    lossless: bool
    max_beams: int | None = None
    pictures: bool = True
    example: Any = None
    preprocess: Any = None
    calibrate: Any = True
    tokenizer: Any = None

    def __post_init__(self) -> None:
        for name, least in (("max_length", 2), ("max_batch", 1), ("max_beams", 1)):
            size = 1 if name == "max_beams" and self.max_beams is None else getattr(self, name)
            if not isinstance(size, int) or size < least:
                raise FuselineError(f"{name} must be an int of at least {least}, not {size!r}.")
        if isinstance(self.draft, int | float):
            raise FuselineError(
                f'draft must be "lookup", a smaller model or its name, not {self.draft!r}.'
            )
        if not isinstance(self.lossless, bool):
            raise FuselineError(f"lossless must be True or False, not {self.lossless!r}.")
        if self.example is not None and not isinstance(self.example, Example):
            raise FuselineError(f"example must be a fuseline.Example, not {self.example!r}.")
        if self.preprocess is not None and not (callable(self.preprocess) and self.example):
            raise FuselineError("preprocess must be a module or a function, and needs an example.")

    @property
    def has_draft_model(self) -> bool:
        return self.draft is not None and self.draft != "lookup"
