"""Writes docs/operators.md from the registry: `python -m fuseline.cli.operators`."""

import sys
import textwrap
from collections import defaultdict

from fuseline.compiler.ops import complex, counted
from fuseline.compiler.ops.registry import lowerings

_INTRODUCTION = """\
# Operators

<!-- Generated: python -m fuseline.cli.operators > docs/operators.md -->

These ATen operators have kernels on every target. A name without an overload stands for all of
them. Any other operator is taken apart by PyTorch's decompositions, and runs natively if all its
parts do. The rest [fall back](usage.md#fallback).
[benchmarks.md](benchmarks.md#conformance) counts each kind.
"""


def document() -> str:
    families: dict[str, list[str]] = defaultdict(list)
    for name, lowering in lowerings().items():
        families[lowering.family].append(f"`{name.removeprefix('aten::')}`")
    families[complex.__name__] = [
        f"`{x}`" for x in (*complex.RULES, *complex.PARTWISE, *complex.PRODUCTS)
    ]
    families[counted.__name__] = [f"`{x.removeprefix('aten::')}`" for x in counted.COUNTING]
    sections = [_INTRODUCTION]
    for family, names in sorted(families.items()):
        title = family.rpartition(".")[2].replace("_", " ").capitalize()
        summary = (sys.modules[family].__doc__ or "").partition("\n")[0]
        listed = textwrap.fill(", ".join(sorted(names, key=lambda x: x.strip("`_"))), 110)
        sections.append(f"## {title}\n\n{summary}\n\n{listed}\n")
    return "\n".join(sections)


if __name__ == "__main__":
    sys.stdout.write(document())
