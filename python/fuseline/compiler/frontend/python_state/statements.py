"""What the statement that a frame is running does with a value, as far as its source shows.

None of the model's code runs here. Without the source, every answer is the cautious one.
"""

import ast
import builtins
import contextlib
import dis
import functools
import inspect
import linecache
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fuseline.compiler.frontend.python_state.places import ABSENT, is_users

_LOGGING = {"print", "debug", "info", "warning", "warn", "error", "critical", "exception", "log"}
_PURE = {"len", "str", "repr", "int", "float", "format", "round", "abs", "min", "max", "sum"}
_TEXT = (ast.JoinedStr, ast.FormattedValue, ast.BinOp, ast.keyword, ast.Tuple, ast.Dict)
_BOOLEAN = (ast.BoolOp, ast.UnaryOp, ast.Compare)
_BRANCHES = (ast.If, ast.While, ast.IfExp)
_NOT_FROM_DATA = (RuntimeError, ImportError, TypeError)  # unlike KeyError or StopIteration


@functools.lru_cache(32)
def _parsed(source: str) -> ast.AST:
    with contextlib.suppress(SyntaxError):
        return ast.parse(source)
    return ast.Module([], [])


def _around(node: ast.AST, start: Any, end: Any) -> Iterator[ast.AST]:
    """The nodes whose text includes that span, from the innermost."""
    child: Any
    for child in ast.iter_child_nodes(node):
        placed = hasattr(child, "lineno")
        first = (getattr(child, "decorator_list", None) or [child])[0]
        if isinstance(child, ast.Constant) or (placed and (first.lineno, first.col_offset) > start):
            continue
        if placed and (child.end_lineno, child.end_col_offset) < end:
            continue
        if (inner := list(_around(child, start, end))) or placed:
            yield from (*inner, child)
            return


@functools.lru_cache(1024)
def identity_tests(code: CodeType) -> frozenset[int]:
    """The offsets of its instructions for `is`, and of those that may be for `type(x)`."""
    each = list(dis.get_instructions(code))
    lines = {x.offset: x.positions and x.positions.lineno for x in each}
    typing = {lines[x.offset] for x in each if (x.opname, x.argval) == ("LOAD_GLOBAL", "type")}
    calls = (x.offset for x in each if x.opname == "CALL" and lines[x.offset] in typing)
    return frozenset([*calls, *(x.offset for x in each if x.opname.endswith(("IS_OP", "_NONE")))])


@functools.lru_cache(1024)
def _nodes_at(code: CodeType, file: str, offset: int) -> list[ast.AST]:
    line, last, column, end = next(islice(code.co_positions(), offset // 2, None))
    tree = _parsed("".join(linecache.getlines(file)))
    return [] if column is None else [*_around(tree, (line, column), (last, end))]


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def only_logs(function: Callable[..., Any]) -> bool:
    """Whether all that its code names are the functions of a log."""
    code = getattr(function, "__code__", None)
    return code is not None and not code.co_freevars and {*code.co_names} <= _LOGGING


def is_only_indexed(function: Callable[..., Any], parameter: str) -> bool:
    """Whether the function does nothing with that argument but `x[key]` and `x.get(key)`."""
    code = getattr(function, "__code__", None)
    if code is None or parameter not in code.co_varnames[: code.co_argcount]:
        return False
    tree = _parsed("".join(linecache.getlines(code.co_filename)))
    place = code.co_name, code.co_firstlineno
    for x in ast.walk(tree):
        if isinstance(x, ast.FunctionDef) and (x.name, x.lineno) == place:
            nodes = list(ast.walk(x))
            by_key = (
                y for y in nodes if type(y) is ast.Subscript or getattr(y, "attr", "") == "get"
            )
            others = set(nodes) - {y.value for y in by_key}  # type: ignore[attr-defined]
            return not any(getattr(y, "id", "") in (parameter, "locals", "vars") for y in others)
    return False


class Statement:
    """`is_unknown` tells the values that forget what is stored in them."""

    def __init__(
        self, frame: FrameType, is_unknown: Callable[[Any], bool] = lambda _: False
    ) -> None:
        self._frame, self._is_unknown = frame, is_unknown

    @functools.cached_property
    def _nodes(self) -> list[ast.AST]:
        """Those around the frame's instruction, from the innermost."""
        code = self._frame.f_code
        linecache.lazycache(code.co_filename, self._frame.f_globals)
        return _nodes_at(code, code.co_filename, self._frame.f_lasti)

    def any_answer(self) -> bool | None:
        """An answer to the decision that is being made, if it is as good as the other."""
        if not self._nodes:
            return None
        # The instruction has the place of the whole branch, or of a part of its test.
        branch = next(x for x in self._nodes if not isinstance(x, _BOOLEAN))
        inner = self._nodes[: self._nodes.index(branch)]
        test = inner[-1] if inner else branch.test if isinstance(branch, _BRANCHES) else None
        if test is None or not self._is_pure(test):
            return None
        if isinstance(test, ast.BoolOp) and self._truth(test) is not None:
            return isinstance(test.op, ast.And)
        negates = any(isinstance(x, ast.Not | ast.NotIn) for x in ast.walk(test))
        is_idle = isinstance(branch, ast.If | ast.While) and self._is_idle(branch)
        return False if is_idle and not negates else None

    def only_logs(self) -> bool:
        """Whether the text that is being made goes nowhere but into a log."""
        return self._ends_in_log(self._nodes)

    def catches(self) -> bool:
        """Whether the frame would go on after an error, such as a KeyError."""
        if not self._nodes:
            return bool(self._frame.f_code.co_exceptiontable)
        for inner, x in pairwise(self._nodes):
            if isinstance(x, ast.FunctionDef | ast.Lambda):
                break
            if isinstance(x, ast.Try) and inner in x.body and any(map(self._goes_on, x.handlers)):
                return True
            managers = (getattr(y.context_expr, "func", y) for y in getattr(x, "items", ()))
            if any(self._value(y) is contextlib.suppress for y in managers):
                return True
        return False

    def only_makes_contiguous(self) -> bool:
        """Whether it is the test in `if ...: x = x.contiguous()`, or in such an expression."""
        branch = next((x for x in self._nodes[1:] if not isinstance(x, _BOOLEAN)), None)
        match branch:
            case ast.If(_, [ast.Assign([a], b)], []) | ast.IfExp(_, a, b):
                one, other = sorted(map(ast.unparse, (a, b)), key=len)
                return branch.test in self._nodes and other == f"{one}.contiguous()"
        return False

    def tests_identity(self) -> bool:
        """Whether the result of the call that is being made meets `is`, other than with None."""
        may_test = dis.opmap["IS_OP"] in self._frame.f_code.co_code[::2]
        if not may_test or len(self._nodes) < 2:
            return may_test
        names = {ast.unparse(x) for x in (self._nodes[0], *getattr(self._nodes[1], "targets", ()))}
        scope = next((x for x in self._nodes if isinstance(x, ast.FunctionDef)), self._nodes[-1])
        for x in ast.walk(scope):
            match x:
                case ast.Compare(a, [ast.Is() | ast.IsNot()], [b]):
                    if not isinstance(b, ast.Constant) and names & {*map(ast.unparse, (a, b))}:
                        return True
        return False

    def _goes_on(self, handler: ast.ExceptHandler) -> bool:
        kinds = map(self._value, getattr(handler.type, "elts", [handler.type]))
        other = all(isinstance(x, type) and issubclass(x, _NOT_FROM_DATA) for x in kinds)
        return not (other or isinstance(handler.body[-1], ast.Raise))

    def _ends_in_log(self, nodes: list[ast.AST]) -> bool:
        for x, parent in pairwise(nodes):
            match x:
                case ast.Call() if isinstance(parent, ast.Expr):
                    return self._is_log(x)
                case ast.Call() if _called(x) in _PURE:
                    pass
                case ast.Assign(targets=[ast.Name(id=name)]) if nodes is self._nodes:
                    return self._is_only_logged(name)
                case _ if not isinstance(x, _TEXT):
                    break
        return False

    def _is_only_logged(self, name: str) -> bool:
        function = next((x for x in self._nodes if isinstance(x, ast.FunctionDef)), None)
        if function is None or name not in self._frame.f_code.co_varnames:
            return False
        parents = {y: x for x in ast.walk(function) for y in ast.iter_child_nodes(x)}

        def outward(x: ast.AST) -> list[ast.AST]:
            return [parents[x], *outward(parents[x])] if x in parents else []

        uses = (x for x in parents if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load))
        return all(self._ends_in_log(outward(x)) for x in uses if x.id == name)

    def _is_log(self, call: ast.Call) -> bool:
        function = self._value(call.func)
        if self._is_unknown(function):
            return True
        is_own = isinstance(function, FunctionType) and is_users(function.__globals__)
        return _called(call) in _LOGGING and not (is_own or isinstance(function, nn.Module))

    def _is_idle(self, statement: ast.stmt) -> bool:
        """Whether it does no more than log, and change what is unknown anyway."""
        match statement:
            case ast.If(test, body, []) | ast.While(test, body, []):
                return self._is_pure(test) and all(map(self._is_idle, body))
            case ast.Expr(ast.Call(args=args, keywords=keywords) as call):
                return self._is_log(call) and all(map(self._is_pure, [*args, *keywords]))
            case ast.Assign([target], value) | ast.AugAssign(target, _, value):
                x = self._value(value)  # not one that `is` would tell from an unknown
                plain = type(x) in (int, float) or isinstance(x, Tensor) or self._is_unknown(x)
                plain |= isinstance(value, ast.BinOp)
                return plain and self._is_pure(value) and self._is_unknown(self._value(target))
            case ast.Delete([ast.Subscript(holder) as target]):
                return self._is_pure(target) and self._is_unknown(self._value(holder))
        return False

    def _is_pure(self, expression: ast.AST) -> bool:
        def is_pure(call: ast.Call) -> bool:
            name, function = _called(call), self._value(call.func)
            owner = getattr(call.func, "value", None)
            if isinstance(owner, ast.Call) or isinstance(self._value(owner), Tensor | str):
                return not name.endswith("_") and (hasattr(torch.Tensor, name) or name in _PURE)
            return self._is_unknown(function) or (owner is None and name in _PURE)

        nodes = list(ast.walk(expression))
        assigns = any(isinstance(x, ast.NamedExpr | ast.Yield | ast.Await) for x in nodes)
        return not assigns and all(is_pure(x) for x in nodes if isinstance(x, ast.Call))

    def _truth(self, test: ast.AST) -> bool | None:
        """None if it turns on more than flags."""
        match test:
            case ast.BoolOp(op, values):
                decisive = isinstance(op, ast.Or)
                return decisive if decisive in map(self._truth, values) else None
            case ast.UnaryOp(ast.Not(), operand):
                return None if (truth := self._truth(operand)) is None else not truth
        value = self._value(test)
        return bool(value) if type(value) in (bool, int, float, type(None)) else None

    def _value(self, node: ast.AST | None) -> Any:
        """Of a constant, a variable, or a part of one. Anything else is ABSENT."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                scopes = self._frame.f_locals, self._frame.f_globals, vars(builtins)
                return next((x[name] for x in scopes if name in x), ABSENT)
            case ast.Attribute(owner, name):
                if self._is_unknown(x := self._value(owner)):
                    return getattr(x, name, ABSENT)
                children = x._modules if isinstance(x, nn.Module) else {}
                return inspect.getattr_static(x, name, children.get(name, ABSENT))
            case ast.Subscript(owner, index):
                x, key = self._value(owner), self._value(index)
                if self._is_unknown(x):
                    return x
                if isinstance(x, dict) and type(key) in (str, int):
                    return dict.get(x, key, ABSENT)
        return ABSENT
