"""A stand-in for a value that differs from call to call.

What is computed from it is unknown too, and it forgets what is stored in it. Only a decision, or a
write into a tensor, needs its value: `self.calls += 1` does not, and `if self.calls > 99` does.
Other threads still get the value that it stands in for.
"""

import builtins
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from torch import Tensor
from torch.utils._pytree import tree_leaves

from fuseline.compiler.frontend.python_state.places import ABSENT, LIBRARIES, package_of
from fuseline.compiler.frontend.python_state.statements import Statement, identity_tests

_NEVER_FAIL = {"append", "appendleft", "extend", "add", "update", "write", "flush", "random"}
_PLACEHOLDERS = {"str": "?", "repr": "?", "format": "?", "int": 0, "index": 0, "float": 0.0}

# Those that may be any object, even None, such as an item of an unknown list.
arbitrary_unknowns: list["Unknown"] = []


class ValueNeeded(BaseException):
    """It is no Exception, so that the model's own handlers let it through."""

    def __init__(self, name: str) -> None:
        self.name = name


class Unknown:
    __slots__ = ("_attribute", "_is_arbitrary", "_name", "_thread", "_value")
    _attribute: str
    _is_arbitrary: bool
    _name: str
    _thread: int
    _value: Any

    def __init__(self, name: str, value: Any = ABSENT, *, attribute: str | None = None) -> None:
        """`name` is what it comes from. With an `attribute`, even an empty one, it is arbitrary."""
        fields = attribute or name.rpartition(".")[2], attribute is not None, name
        for slot, x in zip(Unknown.__slots__, (*fields, threading.get_ident(), value), strict=True):
            object.__setattr__(self, slot, x)
        if self._is_arbitrary:
            arbitrary_unknowns.append(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` takes it for its value."""
        if self._is_arbitrary and _package(sys._getframe(1)) not in LIBRARIES:
            self._need()
        return object if isinstance(self._value, Tensor) else type(self._value)

    def _is_real(self) -> bool:
        return self._value is not ABSENT and self._thread != threading.get_ident()

    def _need(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueNeeded(self._name)

    def __getattr__(self, name: str) -> Any:
        if self._is_real():
            return getattr(self._value, name)
        if name.startswith("__"):
            raise AttributeError(name)
        # `shuffle` changes its argument.
        return self._need if name == "shuffle" else Unknown(self._name, attribute=name)

    def _apply(self, method: str, frame: FrameType, args: tuple[Any, ...]) -> Any:
        """`frame` calls the special method of this name."""
        may_fail = method in _FAILING and self._attribute not in _NEVER_FAIL
        if may_fail and any(Statement(x, is_unknown).catches() for x in _model_frames(frame)):
            self._need()
        if method in _NEEDING:
            return self._placeholder(method, frame)
        is_slice = method == "getitem" and isinstance(args[0], slice)
        is_arbitrary = method in _ARBITRARY and not is_slice
        result = Unknown(self._name, attribute="" if is_arbitrary else None)
        return None if method in _STORING else result

    def _placeholder(self, method: str, frame: FrameType) -> Any:
        """What will do in place of its value, where that can make no difference."""
        statement = Statement(frame, is_unknown)
        if method == "bool" and (answer := statement.any_answer()) is not None:
            return answer
        if method in _PLACEHOLDERS and (_package(frame) == "logging" or statement.only_logs()):
            return _PLACEHOLDERS[method]
        return self._need()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> "Unknown":
        first: Unknown = next(filter(is_unknown, tree_leaves((args, kwargs))))
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        writes = name.startswith(("__i", "__set")) or name[-2:].count("_") == 1
        if "out" in kwargs or (writes and not is_unknown(args[0])):
            first._need()
        return Unknown(first._name)


def is_unknown(x: Any) -> bool:
    return type(x) is Unknown


def value_of(x: Any) -> Any:
    """What an unknown was put in place of, or ABSENT."""
    return x._value if is_unknown(x) else ABSENT


def require_known(values: Iterable[Any]) -> None:
    for x in filter(is_unknown, values):
        x._need()


def _package(frame: FrameType) -> str:
    return package_of(frame.f_globals.get("__name__"))


def _model_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame and _package(frame) != "fuseline":
        if _package(frame) not in LIBRARIES:
            yield frame
        frame = frame.f_back


@contextmanager
def watching_identity() -> Iterator[None]:
    """`is` needs the value of an arbitrary unknown, and calls none of its methods.

    But it lets go of its operands, which shows in their counts of references.
    """
    counts: list[int] = []

    def step(frame: FrameType, event: str, _: Any) -> Any:
        if event == "opcode":
            now = map(sys.getrefcount, arbitrary_unknowns)
            dropped = [n for n, was in enumerate(counts) if next(now) < was]
            tests = frame.f_lasti in identity_tests(frame.f_code)
            counts[:] = map(sys.getrefcount, arbitrary_unknowns) if tests else ()
            require_known(arbitrary_unknowns[n] for n in dropped)
        return step

    def enter(frame: FrameType, *_: Any) -> Any:
        if _package(frame) in LIBRARIES or not identity_tests(frame.f_code):
            return None
        frame.f_trace, frame.f_trace_opcodes = step, True
        return step

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # or Python 3.12 reports no opcodes at all
    sys.settrace(enter)
    try:
        yield
    finally:
        sys.settrace(previous)


def _special_method(name: str) -> Callable[..., Any]:
    real = getattr(operator, f"__{name}__", None) or getattr(builtins, name, None)

    def method(self: Unknown, *args: Any, **kwargs: Any) -> Any:
        if not self._is_real():
            return self._apply(name, sys._getframe(1), args)
        return (real or getattr(type(self._value), f"__{name}__"))(self._value, *args, **kwargs)

    return method


_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
_COMPUTING = [side + x for x in _BINARY.split() for side in ("", "r")]
_COMPUTING += ["neg", "pos", "abs", "invert", "round", "floor", "ceil", "trunc", "enter"]
_ARBITRARY = {"lt", "le", "eq", "ne", "gt", "ge", "call", "getitem", "next"}
_STORING = {"setattr", "delattr", "setitem", "delitem", "exit"}
_NEEDING = {
    *_PLACEHOLDERS,
    "bool",
    "complex",
    "len",
    "iter",
    "reversed",
    "contains",
    "hash",
    "array",
}
_FAILING = {"call", "getitem", "delitem", "next", "rtruediv", "rfloordiv", "rmod"}
for _name in (*_COMPUTING, *_ARBITRARY, *_STORING, *_NEEDING):
    setattr(Unknown, f"__{_name}__", _special_method(_name))
