"""The lists and dicts among a model's arguments, of which export hands the model copies."""

import itertools
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from fuseline.compiler.frontend.python_state.places import set_attribute
from fuseline.compiler.frontend.python_state.unknown import require_known
from fuseline.errors import FuselineError
from fuseline.runtime.arguments import attributes

# From (args, kwargs) to one of their parts, by indices, keys and the names of fields.
Path = tuple[Any, ...]
_WRITABLE = (dict, list, deque)


def _children(x: Any) -> dict[Any, Any]:
    if isinstance(x, dict):
        return dict((OrderedDict if isinstance(x, OrderedDict) else dict).items(x))
    if isinstance(x, tuple | list | deque):
        return dict(enumerate(x))
    return attributes(x) if not pytree.tree_is_leaf(x) else {}


def parts_of(x: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, x
    for key, child in _children(x).items():
        yield from parts_of(child, (*path, key))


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
    moved: list[Any]  # the keys of a dict that the model has put last
    maxlen: int | None  # of a deque


def _moved(old: list[Any], new: list[Any]) -> list[Any]:
    """The keys from the first one that is new, or is out of its old order."""
    rest = iter(old)
    return list(itertools.dropwhile(lambda key: key in rest, new))


class WatchedArguments:
    """The arguments of one traced call, and what the model has done with them."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._parts = [(path, x, _children(x)) for path, x in parts_of((args, kwargs))]
        self.write_backs: list[WriteBack] = []

    def finish(self, result: Any) -> tuple[Any, list[Any]]:
        """The result, and the further leaves that the containers get."""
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
            moved = _moved(list(old), list(new)) if isinstance(x, dict) else []
            self.write_backs.append(
                WriteBack(path, spec, [*map(position, parts)], moved, getattr(x, "maxlen", None))
            )
        require_known(leaves)
        return result, leaves[count:]
