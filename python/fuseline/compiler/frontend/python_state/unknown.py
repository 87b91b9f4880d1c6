"""A stand-in for a value that differs from call to call.

What is computed from it is unknown too, and it forgets what is stored in it. Only a decision, or a
write into a tensor, needs its value: `self.calls += 1` does not, and `if self.calls > 99` does.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Self

from torch import Tensor
from torch.utils._pytree import tree_leaves


class ValueNeeded(BaseException):
    """It is no Exception, so that the model's own handlers let it through."""

    def __init__(self, name: str) -> None:
        self.name = name


class Unknown:
    __slots__ = ("_kind", "_name")
    _kind: type
    _name: str

    def __init__(self, name: str, kind: type = object) -> None:
        """`name` is what it comes from, and `isinstance` takes it for a `kind`."""
        object.__setattr__(self, "_name", name)
        object.__setattr__(self, "_kind", object if issubclass(kind, Tensor) else kind)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def _derived(self, *_: Any, **__: Any) -> "Unknown":
        return Unknown(self._name)

    def _forget(self, *_: Any) -> None:
        pass

    def need(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueNeeded(self._name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.need if name == "shuffle" else self._derived()  # which changes its argument

    def __enter__(self) -> Self:
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> "Unknown":
        first: Unknown = next(filter(is_unknown, tree_leaves((args, kwargs))))
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        writes = name.startswith(("__i", "__set")) or name[-2:].count("_") == 1
        if "out" in kwargs or (writes and not is_unknown(args[0])):
            first.need()
        return first._derived()


def is_unknown(x: Any) -> bool:
    return type(x) is Unknown


def require_known(values: Iterable[Any]) -> None:
    for x in filter(is_unknown, values):
        x.need()


_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
_DERIVING = "lt le eq ne gt ge neg pos abs invert round floor ceil trunc call getitem next"
_NEEDING = "bool index int float complex len iter reversed contains hash str repr format array"
for _names, _method in (
    ([side + x for x in _BINARY.split() for side in ("", "r")], Unknown._derived),
    (_DERIVING.split(), Unknown._derived),
    (["setattr", "delattr", "setitem", "delitem", "exit"], Unknown._forget),
    (_NEEDING.split(), Unknown.need),
):
    for _name in _names:
        setattr(Unknown, f"__{_name}__", _method)
