"""Compute equal values once."""

from typing import Any

from fuseline.compiler.ir.graph import Graph, Value


def merge_common_subexpressions(graph: Graph) -> None:
    seen: dict[Any, Value] = {}
    graph.transform(lambda x: seen.setdefault((x.op, x.inputs, x.shape, x.dtype), x))
