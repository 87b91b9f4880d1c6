"""Fuseline, an inference compiler for PyTorch.

program = fuseline.compile(model, (pixels,), dtype=torch.float16)
logits = program(pixels).logits
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fuseline.errors import FuselineError, FuselineWarning
from fuseline.plugins.decorators import backend, kernel, step
from fuseline.plugins.registry import (
    get_backend,
    get_kernel,
    get_step,
    list_backends,
    list_kernels,
    list_steps,
)

if TYPE_CHECKING:
    from fuseline import llm, testing
    from fuseline.api import build, check, compile, verify
    from fuseline.compiler.frontend.example import Example
    from fuseline.dropin import accelerate
    from fuseline.native.device import devices
    from fuseline.program import Method, Program, load

__all__ = [
    "Example",
    "FuselineError",
    "FuselineWarning",
    "Method",
    "Program",
    "accelerate",
    "backend",
    "build",
    "check",
    "compile",
    "devices",
    "get_backend",
    "get_kernel",
    "get_step",
    "kernel",
    "list_backends",
    "list_kernels",
    "list_steps",
    "llm",
    "load",
    "step",
    "testing",
    "verify",
]

# These bring NumPy and the native module, which listing plugins and --help do without.
_HOMES = dict.fromkeys(("build", "check", "compile", "verify"), "api")
_HOMES |= dict.fromkeys(("Method", "Program", "load"), "program")
_HOMES |= {"Example": "compiler.frontend.example", "devices": "native.device"}
_HOMES |= {"accelerate": "dropin"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fuseline' has no attribute '{name}'")
    module = import_module(f"fuseline.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
