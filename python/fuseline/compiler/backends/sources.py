"""The hand-written kernel sources, and generated kernels joined to them."""

import hashlib
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from fuseline.compiler.fusion.group import Group
from fuseline.compiler.ir.graph import ControlFlow
from fuseline.format.steps import Kernel

_PACKAGE = Path(__file__).parents[2]
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


def home_of(folder: str) -> Path:
    """A wheel has the kernels inside the package, and a checkout at its top."""
    return (_PACKAGE if (_PACKAGE / folder).is_dir() else _PACKAGE.parents[1]) / folder


@cache
def _read(folder: str, name: str) -> str:
    return (home_of(folder) / name).read_text(encoding="utf-8").replace("#pragma once\n", "")


def module_source(folder: str, kernels: Iterable[Kernel]) -> str:
    """The kernels, after each file that they need, once."""
    seen: set[str] = set()

    def paste(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        return _INCLUDE.sub(lambda found: paste(found[1]), _read(folder, name))

    kernels = list(kernels)
    return "\n".join([*(paste(kernel.header) for kernel in kernels), *(k.source for k in kernels)])


def label(group: Group) -> str:
    """The operators of a group, such as `conv2d_add_relu`: safe to use as a name in source."""
    if isinstance(group.root.op, ControlFlow) and "." not in group.root.origin.operator:
        return type(group.root.op).__name__.lower()
    lead = [] if group.is_loop else [group.root]
    working = [value for value in (*lead, *group.members) if not value.is_view]
    operators = (value.origin.operator.split(".") for value in working)
    names = dict.fromkeys(
        re.sub(r"[^A-Za-z0-9]+", "_", x[1]).strip("_") for x in operators if x[1:]
    )
    return "_".join(list(names)[:4]) or "copy"


def named(group: Group, source: Callable[[str], str], header: str) -> Kernel:
    """A kernel, from a function that writes it under a name. Equal sources get equal names."""
    entry = f"{label(group)}_{hashlib.sha256(source('NAME').encode()).hexdigest()[:8]}"
    return Kernel(entry, source(entry), header)
