"""Evaluates the header's postfix expressions."""

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}


def evaluate(expr: int | list[int | str], symbols: Mapping[str, int]) -> int:
    if isinstance(expr, int):
        return expr
    stack: list[int] = []
    for term in expr:
        if isinstance(term, int):
            stack.append(term)
        elif term in OPERATORS:
            right = stack.pop()
            stack[-1] = OPERATORS[term](stack[-1], right)
        else:
            stack.append(symbols[term])
    return stack[0]


def bounds(expr: int | list[int | str], symbols: list[dict[str, Any]]) -> tuple[int, int]:
    """The least and the greatest of its values, where each symbol is at one of its ends."""
    used = [x for x in symbols if isinstance(expr, list) and x["name"] in expr]
    corners = itertools.product(*([(x["name"], x["min"]), (x["name"], x["max"])] for x in used))
    values = [evaluate(expr, dict(corner)) for corner in corners]
    return max(min(values), 0), max(values)  # below 0 are sizes that the program refuses
