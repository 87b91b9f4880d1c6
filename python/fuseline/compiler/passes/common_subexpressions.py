"""Compute equal values once."""

from typing import Any

from fuseline.compiler.ir.graph import Constant, Graph, Value


def _key(x: Value) -> Any:
    return x.op.weight if isinstance(x.op, Constant) else (x.op, x.inputs, x.shape, x.dtype)


def merge_common_subexpressions(graph: Graph) -> None:
    seen: dict[Any, Value] = {}
    graph.transform(lambda x: seen.setdefault(_key(x), x))
