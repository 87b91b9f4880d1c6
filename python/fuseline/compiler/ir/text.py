"""A graph as text."""

import os
import sys

from fuseline.compiler.ir.graph import (
    Constant,
    ControlFlow,
    Graph,
    HostCall,
    Loop,
    State,
    Value,
)


def _describe(value: Value) -> str:
    match value.op:
        case Loop(body=body):
            return f"{'view' if value.is_view else 'loop'} {body}"
        case Constant():
            return "constant"
        case State(name=name):
            return f"state {name}"
        case HostCall(call=call):
            return f"host {call['operator']}"
        case ControlFlow():
            return type(value.op).__name__.lower()
    return repr(value.op)


def format_graph(graph: Graph) -> str:
    """A line for each value. `$n` in a body is its nth input."""
    values = dict.fromkeys([*graph.inputs, *graph.updates, *graph.nodes()])
    names = {value: f"%{number}" for number, value in enumerate(values)}
    lines = []
    for value, name in names.items():
        operands = " of " + ", ".join(names[x] for x in value.inputs) if value.inputs else ""
        note = f"  # {value.origin}" if str(value.origin) else ""
        lines.append(f"{name}: {value} = {_describe(value)}{operands}{note}")
    lines += [f"{names[target]} <- {names[new]}" for target, new in graph.updates.items()]
    return "\n".join([*lines, "return " + ", ".join(names[value] for value in graph.outputs)])


def is_debugging() -> bool:
    return os.environ.get("FUSELINE_DEBUG", "0") != "0"


def dump(title: str, text: Graph | str) -> None:
    if is_debugging():
        sys.stderr.write(f"== {title}\n{text if isinstance(text, str) else format_graph(text)}\n")
