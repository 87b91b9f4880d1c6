"""The lists and dicts among a model's arguments, of which export hands the model copies."""

import inspect
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from fuseline.compiler.frontend.python_state.finder import Invocation
from fuseline.compiler.frontend.python_state.places import set_attribute
from fuseline.compiler.frontend.python_state.unknown import require_known
from fuseline.errors import FuselineError

# From (args, kwargs) to one of their parts, by indices, keys and the names of fields.
Path = tuple[Any, ...]
_WRITABLE = (dict, list, deque)
_ORDERED = ("__iter__", "__reversed__", "__repr__", "keys", "values", "items", "popitem", "copy")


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


def _children(x: Any) -> dict[Any, Any]:
    if isinstance(x, dict):
        return dict((OrderedDict if isinstance(x, OrderedDict) else dict).items(x))
    if isinstance(x, tuple | list | deque):
        return dict(enumerate(x))
    return dict(getattr(x, "__dict__", {})) if not pytree.tree_is_leaf(x) else {}


def _parts(x: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, x
    for key, child in _children(x).items():
        yield from _parts(child, (*path, key))


def map_in_place(function: Callable[[Any], Any], x: Any) -> Any:
    """Replaces each part, innermost first. What can be changed stays the same object."""
    old = _children(x)
    new = {key: map_in_place(function, child) for key, child in old.items()}
    for key in (key for key in old if new[key] is not old[key]):
        if isinstance(x, tuple):
            return function(tuple.__new__(type(x), new.values()))
        operator.setitem(x, key, new[key]) if isinstance(x, _WRITABLE) else set_attribute(
            x, key, new[key]
        )
    return function(x)


@dataclass
class WriteBack:
    """The new contents of a container."""

    path: Path
    spec: pytree.TreeSpec
    leaves: list[Path | int]  # another part of the arguments, or a position among the results


class WatchedArguments:
    """The arguments of one traced call, and what the model has done with them."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        def watch(x: Any) -> Any:
            if type(x) not in _WATCHING or len(x) < 2 or x is kwargs:
                return x
            return _WATCHING[type(x)](*[x.default_factory] if type(x) is defaultdict else [], x)

        self.args, self.kwargs = map_in_place(watch, (args, kwargs))
        self._parts = [(path, x, _children(x)) for path, x in _parts((self.args, self.kwargs))]
        self.iterated: list[Path] = []
        self.write_backs: list[WriteBack] = []

    def finish(self, result: Any) -> tuple[Any, list[Any]]:
        """The result, and the further leaves that the containers get."""
        self.iterated = [
            path for path, x, _ in self._parts if isinstance(x, _Watched) and x.iterated
        ]
        if any(isinstance(x, _Watched) for _, x, _ in self._parts):
            result = pytree.tree_map(lambda x: x, result)  # which makes plain dicts
        leaves = pytree.tree_leaves(result)
        count = len(leaves)
        given = {
            id(x): path
            for path, x, _ in self._parts
            if isinstance(x, Tensor) or not pytree.tree_is_leaf(x)
        }

        def position(leaf: Any) -> Path | int:
            if id(leaf) in given:
                return given[id(leaf)]
            if not any(leaf is x for x in leaves):
                leaves.append(leaf)
            return next(n for n, x in enumerate(leaves) if x is leaf)

        for path, x, old in self._parts:
            new = _children(x)
            if list(old) == list(new) and all(map(operator.is_, old.values(), new.values())):
                continue
            if not isinstance(x, _WRITABLE):
                raise FuselineError(
                    f"the model changes the fields of a {type(x).__name__} among its arguments, "
                    "which a program does not write back. Return the new values, or pass a dict."
                )
            contents = new if isinstance(x, dict) else list(new.values())
            parts, spec = pytree.tree_flatten(contents, lambda x: id(x) in given)
            self.write_backs.append(WriteBack(path, spec, [*map(position, parts)]))
        require_known(leaves)
        return result, leaves[count:]


def loose_keywords(call: Invocation, signature: inspect.Signature | None) -> list[str]:
    """Those that the model gets in its `**kwargs`, where it can see their order."""
    named = signature.parameters if signature else {}
    return [name for name in call.kwargs if name not in named]


def depends_on_order(
    call: Invocation, path: Path, keys: list[Any], fingerprint: Callable[[Invocation], Hashable]
) -> bool:
    """Every order of a dict's `keys` is made of swaps and rotations. This tries one of each."""

    def reordered(order: list[Any]) -> Hashable:
        def function(*args: Any, **kwargs: Any) -> Any:
            holder = dict(_parts((args, kwargs)))[path]
            for key in order:
                holder[key] = holder.pop(key)
            return call.function(*args, **kwargs)

        return fingerprint(replace(call, function=function))

    orders = {(keys[1], keys[0], *keys[2:]), (*keys[1:], keys[0])}
    try:
        expected = fingerprint(call)
        return any(reordered(list(order)) != expected for order in orders)
    except Exception:
        return True


def keys_at(call: Invocation, path: Path) -> list[Any]:
    return list(dict(_parts((call.args, call.kwargs)))[path])
