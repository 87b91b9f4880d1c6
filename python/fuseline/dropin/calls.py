"""The arguments of a call, in one form however they were written."""

import inspect
from collections import UserDict
from collections.abc import Hashable
from dataclasses import is_dataclass
from typing import Any

from torch import Generator, Tensor
from torch.utils._pytree import keystr, tree_flatten, tree_leaves_with_path

from fuseline.compiler.frontend.pytree_nodes import registering
from fuseline.dropin.decoders import NoCache
from fuseline.runtime.arguments import attributes

_PLAIN = frozenset((type(None), bool, int, str))


class UnsupportedCallError(Exception):
    """No program can take it, but PyTorch can. The message is the cause."""


class Call:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        leaves: Any = kwargs.values()
        structure: Hashable = tuple(kwargs)
        if args or not all(type(x) in _PLAIN or isinstance(x, Tensor) for x in leaves):
            leaves, structure = _flattened((args, kwargs))
        self.tensors = [x for x in leaves if isinstance(x, Tensor)]
        self.shapes = tuple([x.shape for x in self.tensors])
        self.signature = structure, *map(_described, leaves)  # all but the sizes

    def name_of(self, tensor: int) -> str:
        with registering(given := (self.args, self.kwargs)):
            paths = tree_leaves_with_path(given)
        path: Any = [path for path, x in paths if isinstance(x, Tensor)][tensor]
        return path[1].key + keystr(path[2:]) if path[0].idx else f"args{keystr(path[1:])}"


def _flattened(tree: Any) -> tuple[list[Any], Hashable]:
    """Its leaves and its structure. It looks into any dataclass, as a compile does."""
    parts, spec = tree_flatten(tree)
    leaves, inner = list[Any](), list[Any]()
    for x in parts:
        if is_dataclass(type(x)):
            found, structure = _flattened(attributes(x))
            inner.append((len(leaves), type(x), structure))
            leaves += found
        else:
            leaves.append(x)
    return leaves, (repr(spec), *inner)


def _described(x: Any) -> object:
    if isinstance(x, Tensor):
        return x.dtype, x.ndim
    if type(x) in _PLAIN:
        return type(x), x
    if isinstance(x, float):
        return x.hex()
    if isinstance(x, Generator):
        return Generator  # A program takes any, and seeds the call from it.
    if isinstance(x, NoCache):
        x.refuse()
    raise UnsupportedCallError(f"a program cannot take a {type(x).__name__}")


class Binder:
    """Passes by name what can be, in the order of the signature, and leaves out a default None."""

    def __init__(self, signature: inspect.Signature) -> None:
        each = signature.parameters.values()
        self._order = [x.name for x in each if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
        self._optional = {x.name for x in each if x.default is None}
        self._positional = [x.name for x in each if x.kind is x.POSITIONAL_OR_KEYWORD]
        if any(x.kind is x.POSITIONAL_ONLY for x in each):
            self._positional = []

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        names = self._positional[: len(args)]
        if len(names) == len(args) and kwargs.keys().isdisjoint(names):
            args, kwargs = (), dict(zip(names, args, strict=True), **kwargs)
        ordered = {name: kwargs[name] for name in self._order if name in kwargs} | kwargs
        given = {
            name: x.data if isinstance(x, UserDict) else x  # as a tokenizer returns
            for name, x in ordered.items()
            if x is not None or name not in self._optional
        }
        return Call(args, given)
