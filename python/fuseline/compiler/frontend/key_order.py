"""Whether a model's result depends on the order of the keys of a dict among its arguments."""

import itertools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils import _pytree as pytree

from fuseline.compiler.frontend.containers import Path, map_in_place, parts_of
from fuseline.compiler.frontend.python_state.finder import Invocation
from fuseline.runtime.arguments import in_order_of, reorder

Fingerprint = Callable[[Invocation], Hashable]

KEYWORDS: Path = (1,)
_ORDERED = ("__iter__", "__reversed__", "__repr__", "keys", "values", "items", "popitem", "copy")
_FEW_KEYS = 3  # whose orders are tried in a model of any size
_MOST_OPERATORS = 5000  # that the dry runs for more keys may take


class _Watched:
    """A dict that notes whether anything has seen the order of its keys."""

    iterated = False


def _watching(base: Any) -> type:
    def noting(name: str) -> Callable[..., Any]:
        def method(self: _Watched, *args: Any, **kwargs: Any) -> Any:
            self.iterated = True
            return getattr(base, name)(self, *args, **kwargs)

        return method

    kind = type(base.__name__, (_Watched, base), {name: noting(name) for name in _ORDERED})
    node = pytree.SUPPORTED_NODES[base]
    pytree.register_pytree_node(
        kind, node.flatten_fn, node.unflatten_fn, flatten_with_keys_fn=node.flatten_with_keys_fn
    )
    return kind


_WATCHING = {base: _watching(base) for base in (dict, OrderedDict, defaultdict)}


def dicts_among(call: Invocation) -> dict[Path, list[Any]]:
    """The keys of those that have more than one order."""
    parts = parts_of((call.args, call.kwargs))
    return {path: list(x) for path, x in parts if isinstance(x, dict) and len(x) > 1}


def iterated(call: Invocation, fingerprint: Fingerprint, *, sees_types: bool) -> set[Path]:
    """The dicts whose order the model sees. To tell, a dry run gives it subclasses of them."""
    watched: dict[Path, Any] = {}

    def watch(x: Any) -> Any:
        if type(x) not in _WATCHING or len(x) < 2:
            return x
        return _WATCHING[type(x)](*[x.default_factory] if type(x) is defaultdict else [], x)

    def function(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_in_place(watch, (args, kwargs))
        watched.update(parts_of((args, kwargs)))
        result = call.function(*args, **kwargs)
        pytree.tree_leaves(result)  # so that to return one is to see it
        found.update(x for x in paths if getattr(watched[x], "iterated", True))
        return result

    paths, found = dicts_among(call).keys() - {KEYWORDS}, set[Path]()
    with suppress(Exception):
        seen = fingerprint(replace(call, function=function))
        if found == paths or not sees_types or seen == fingerprint(call):
            return found
    return paths


@dataclass
class KeyOrders:
    """What a call must keep of the order of its dicts' keys, and what follows that order."""

    fixed: dict[Path, list[Any]] = field(default_factory=dict)
    followed: dict[Path, Path] = field(default_factory=dict)  # from a dict in the result

    def add(
        self, call: Invocation, path: Path, keys: list[Any], fingerprint: Fingerprint, size: int
    ) -> None:
        """Tries every order, as a model can tell any one by its keys. It has `size` operators."""
        if len(keys) <= _FEW_KEYS or math.factorial(len(keys)) * size <= _MOST_OPERATORS:
            with suppress(Exception):
                if (followers := _followers(call, path, keys, fingerprint)) is not None:
                    self.followed |= dict.fromkeys(followers, path)
                    return
        self.fixed[path] = keys


def _followers(
    call: Invocation, path: Path, keys: list[Any], fingerprint: Fingerprint
) -> set[Path] | None:
    """The dicts in the result that take the argument's order. None, if more than that changes."""

    def run(order: tuple[Any, ...]) -> tuple[Hashable, dict[Path, list[Any]]]:
        returned: dict[Path, list[Any]] = {}

        def function(*args: Any, **kwargs: Any) -> Any:
            reorder(dict(parts_of((args, kwargs)))[path], order)
            result = call.function(*args, **kwargs)
            returned.update((at, list(x)) for at, x in parts_of(result) if isinstance(x, dict))
            return result

        return fingerprint(replace(call, function=function)), returned

    orders = itertools.permutations(keys)
    expected, example = run(next(orders))
    constant, following = set(example), set(example)
    for order in orders:
        found, returned = run(order)
        constant = {x for x in constant if returned[x] == example[x]}
        following = {x for x in following if returned[x] == in_order_of(order, example[x])}
        if found != expected or constant | following != set(example):
            return None
    return following - constant
