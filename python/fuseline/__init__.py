"""Fuseline, an inference compiler for PyTorch.

program = fuseline.compile(model, (pixels,), dtype=torch.float16)
logits = program(pixels).logits
"""

from fuseline import llm
from fuseline.api import build, compile
from fuseline.errors import FuselineError, FuselineWarning
from fuseline.runtime import Program, devices, load

__all__ = [
    "FuselineError",
    "FuselineWarning",
    "Program",
    "build",
    "compile",
    "devices",
    "llm",
    "load",
]
