"""What is served, and how: the same for the command and for a replica on Ray."""

from dataclasses import dataclass
from typing import Any, ClassVar

from fuseline.errors import FuselineError


@dataclass(frozen=True)
class Options:
    LONGEST: ClassVar[int] = 4096  # tokens, by default

    model: str
    name: str | None = None
    device: str = "auto"
    dtype: str | None = None
    quantize: str | None = None
    max_length: int | None = None
    max_batch: int | None = None
    max_waiting: int = 128
    draft: str | None = None
    tokenizer: str | None = None
    calibrate: bool = True

    def __post_init__(self) -> None:
        if self.dtype not in (None, "float32", "float16", "bfloat16"):
            raise FuselineError(f"dtype must be float32, float16 or bfloat16, not {self.dtype!r}.")
        if self.is_saved:
            self.refuse("a .fuse file", "dtype", "quantize", "max_length", "max_batch", "draft")

    @property
    def is_saved(self) -> bool:
        return self.model.endswith(".fuse")

    @property
    def served_name(self) -> str:
        return self.name or self.model

    def refuse(self, kind: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise FuselineError(f"--{name.replace('_', '-')} does not apply to {kind}.")

    def for_compile(self) -> dict[str, Any]:
        import torch

        dtype = getattr(torch, self.dtype) if self.dtype else None
        return {"device": self.device, "dtype": dtype, "quantize": self.quantize}
