"""Evaluates the header's postfix expressions."""

import operator
from collections.abc import Callable, Mapping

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
