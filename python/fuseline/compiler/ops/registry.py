"""The one place that says an operator is supported."""

import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.index import Shape

F = TypeVar("F", bound=Callable[..., Any])


class UnsupportedError(Exception):
    """A reader has no kernel for these arguments, so the operator is decomposed or falls back."""


@dataclass(frozen=True)
class Result:
    """What PyTorch says that an operator returns (first, if it returns several tensors)."""

    shape: Shape
    dtype: DType


@dataclass(frozen=True)
class Lowering:
    """Turns an operator into values.

    The function takes the `Result`, then the positional arguments of the operator's schema with
    their defaults filled in, then those keyword arguments that it names.
    """

    function: Callable[..., Any]
    keywords: frozenset[str]
    family: str  # the module whose import registered it


_lowerings: dict[str, Lowering] = {}


def lowers(*operators: str) -> Callable[[F], F]:
    """Register a reader for ATen operators: `"add"` for every overload, `"add.Tensor"` for one."""

    def register(function: F) -> F:
        parameters = inspect.signature(function).parameters.values()
        keywords = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        for operator in operators:
            name = operator if "::" in operator else f"aten::{operator}"
            assert name not in _lowerings, f"{name} has two readers"
            _lowerings[name] = Lowering(function, keywords, frame.f_globals["__name__"])
        return function

    return register


@cache
def lowerings() -> dict[str, Lowering]:
    """Every reader by operator name. The built-in ones are imported on first use."""
    package = importlib.import_module(__package__)
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return _lowerings


def find_lowering(name: str, overload: str) -> Lowering | None:
    return lowerings().get(f"{name}.{overload or 'default'}") or lowerings().get(name)
