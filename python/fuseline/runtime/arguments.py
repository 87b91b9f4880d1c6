"""From the arguments of a Python call to a method's flat inputs."""

import dataclasses
import enum
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from itertools import zip_longest
from typing import Any

from fuseline.errors import FuselineError
from fuseline.format.flat import Json, Records
from fuseline.runtime.results import result_builder


class Arguments:
    """Holds each call against the example that the method was compiled with."""

    def __init__(self, method: Json) -> None:
        call = method["call"]
        self._names: list[str] = [
            name or f"args[{position}]"
            for position, (_, name) in enumerate(zip_longest(call["args"], call["names"]))
        ]
        self._trees: dict[str, Json] = dict(zip(self._names, call["args"], strict=False))
        self._trees |= call["kwargs"]
        self._count = len(method["inputs"])
        flat = [{"tensor": index} for index in range(self._count)]
        # Most models take nothing but tensors, and then there is no tree to walk.
        self._only_tensors = list(self._trees.values()) == flat
        self._in_order = self._only_tensors and list(self._trees) == self._names
        self._method = method
        self._ordered: list[Json] = call.get("ordered", [])
        self.written: list[Json] = call.get("written", [])
        self.followed: list[Json] = call.get("followed", [])

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if self._in_order and not kwargs and len(args) == self._count:
            return args
        given = self._by_name(args, kwargs) if args else kwargs
        if given.keys() != self._trees.keys():
            missing = [f"'{name}' is missing" for name in self._trees if name not in given]
            extra = [f"'{name}' is unexpected" for name in given if name not in self._trees]
            raise self._refusal(", ".join(missing + extra))
        if self._only_tensors and not self._ordered:
            return tuple(map(given.__getitem__, self._trees))
        inputs = self._collected(given)[: self._count]
        for each in self._ordered:
            name, holder = self._part(given, each["path"])
            if (keys := [key for key in holder if key in each["keys"]]) != each["keys"]:
                raise FuselineError(
                    f"{name}: expected the keys in the order {each['keys']}, got {keys}.\n"
                    "The model's result depends on their order. Keep the example's."
                )
        return tuple(inputs)

    def generator(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The argument that the method draws from, if there is one."""
        return None if self._only_tensors else self._collected(self._by_name(args, kwargs))[-1]

    def _collected(self, given: dict[str, Any]) -> list[Any]:
        """The inputs, and then the generator."""
        found = [None] * (self._count + 1)
        for name, tree in self._trees.items():
            _collect(tree, given[name], name, found)
        return found

    def writer(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], records: Records
    ) -> Callable[[list[Any]], None]:
        """What gives the caller's lists and dicts their new contents, from a call's values."""
        given = self._by_name(args, kwargs)
        positional = [given[name] for name in self._names]
        parts = dict(
            _parts((positional, {x: given[x] for x in self._method["call"]["kwargs"]}), ())
        )
        holders = [parts[tuple(each["path"])] for each in self.written]
        for each, holder in zip(self.written, holders, strict=True):
            twice = sum(x is holder for x in parts.values()) > 1
            if twice or not isinstance(holder, MutableMapping | list | deque):
                raise FuselineError(
                    f"{self._part(given, each['path'])[0]}: the model changes it.\n"
                    "Pass a list or a dict that is nowhere else among the arguments."
                )
            if (maxlen := getattr(holder, "maxlen", None)) != each.get("maxlen"):
                raise FuselineError(
                    f"{self._part(given, each['path'])[0]}: expected a maxlen of "
                    f"{each.get('maxlen')}, got {maxlen}.\n"
                    "The model changes it. Keep the example's maxlen."
                )

        def write(values: list[Any]) -> None:
            for each, holder in zip(self.written, holders, strict=True):
                contents = result_builder(self._method, records, each["contents"], parts)(values)
                if isinstance(holder, MutableMapping):
                    for key in holder.keys() - contents.keys():
                        del holder[key]
                    holder.update(contents)
                    reorder(holder, each.get("moved", ()))
                else:
                    holder.clear()
                    holder.extend(contents)

        return write

    def orderer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None]:
        """What gives the dicts in a result the order that they take from the caller's."""
        given = self._by_name(args, kwargs)
        orders = [list(self._part(given, each["path"])[1]) for each in self.followed]

        def order(result: Any) -> None:
            parts = dict(_parts(result, ()))
            for each, keys in zip(self.followed, orders, strict=True):
                holder = parts[tuple(each["result"])]
                reorder(holder, in_order_of(keys, list(holder)))

        return order

    def _part(self, given: dict[str, Any], path: list[Any]) -> tuple[str, Any]:
        """Its name in messages, and the part of the arguments that a path leads to."""
        if len(path) == 1:
            return "keyword arguments", given
        name = self._names[path[1]] if path[0] == 0 else path[1]
        found = dict(_parts(given[name], ()))[tuple(path[2:])]
        return f"argument '{name}{''.join(f'[{key!r}]' for key in path[2:])}'", found

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if len(args) > len(self._names):
            raise self._refusal(
                f"expected at most {len(self._names)} positional arguments, got {len(args)}"
            )
        given = dict(zip(self._names, args, strict=False), **kwargs)
        if len(given) < len(args) + len(kwargs):
            twice = next(name for name in self._names if name in kwargs)
            raise self._refusal(f"'{twice}' is given twice")
        return given

    def _refusal(self, problem: str) -> FuselineError:
        usage = ", ".join(name if name in self._names else f"{name}=..." for name in self._trees)
        return FuselineError(
            f"Wrong arguments: {problem}.\nCall the program as it was compiled: program({usage})."
        )


def reorder(holder: MutableMapping[Any, Any], keys: Iterable[Any]) -> None:
    """Moves these keys to the end."""
    for key in keys:
        holder[key] = holder.pop(key)


def in_order_of(order: Sequence[Any], keys: list[Any]) -> list[Any]:
    """Those of `keys` that are in `order` change places to follow it."""
    shared = (key for key in order if key in keys)
    return [next(shared) if key in order else key for key in keys]


def attributes(x: Any) -> dict[str, Any]:
    """Its fields, which may be slots, and whatever else it holds."""
    fields = dataclasses.fields(x) if dataclasses.is_dataclass(x) else ()
    own = {field.name: getattr(x, field.name) for field in fields if hasattr(x, field.name)}
    return own | getattr(x, "__dict__", {})


def context_text(x: Any) -> str:
    """What a pytree node holds beside its children, as text that differs where that does."""
    if isinstance(x, enum.Enum | int | float | str | bytes | None):
        return repr(x)
    if isinstance(x, Mapping):
        return f"{{{', '.join(f'{context_text(k)}: {context_text(v)}' for k, v in x.items())}}}"
    if isinstance(x, tuple | list | set | frozenset):
        items = [*map(context_text, x)]
        return f"[{', '.join(items if isinstance(x, tuple | list) else sorted(items))}]"
    if hasattr(x, "tolist"):
        return context_text([x.dtype, x.tolist()])
    if isinstance(x, type):
        return f"{x.__module__}.{x.__qualname__}"
    if (held := attributes(x)) and not callable(x):
        return f"{type(x).__name__}{context_text(held)}"
    return repr(x)


def _parts(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    yield path, value
    children: Any = ()
    if isinstance(value, Mapping):
        children = value.items()
    elif isinstance(value, tuple | list | deque):
        children = enumerate(value)
    elif not hasattr(value, "shape"):
        children = attributes(value).items()
    for key, child in children:
        yield from _parts(child, (*path, key))


def _collect(tree: Json, value: Any, path: str, inputs: list[Any]) -> None:
    """Puts the tensors of `value` into `inputs`, and checks all the rest of it."""
    if "tensor" in tree:
        inputs[tree["tensor"]] = value
    elif "value" in tree or "float" in tree:
        _check_fixed(tree["value"] if "value" in tree else float(tree["float"]), value, path)
    elif "generator" in tree:
        if not isinstance(value, getattr(sys.modules.get("torch"), "Generator", ())):
            raise _mismatch(path, "a torch.Generator", value)
        inputs[-1] = value if tree["generator"] else inputs[-1]
    elif "dict" in tree:
        keys = [key for key, _ in tree["dict"]]
        if not isinstance(value, Mapping) or value.keys() != set(keys):
            raise _mismatch(path, f"a dict with keys {keys}", value)
        for key, item in tree["dict"]:
            _collect(item, value[key], f"{path}[{key!r}]", inputs)
    elif "record" in tree:
        for name, item in tree["fields"]:
            if not hasattr(value, name):
                raise _mismatch(path, f"a {tree['record']} with a field '{name}'", value)
            _collect(item, getattr(value, name), f"{path}.{name}", inputs)
    elif "node" in tree:
        for index, child in enumerate(_node_children(tree, value, path)):
            _collect(tree["children"][index], child, f"{path}[{index}]", inputs)
    else:
        ((kind, items),) = tree.items()
        if not isinstance(value, tuple | list | deque) or len(value) != len(items):
            raise _mismatch(path, f"a {kind} of {len(items)}", value)
        for index, item in enumerate(items):
            _collect(item, value[index], f"{path}[{index}]", inputs)


def _node_children(tree: Json, value: Any, path: str) -> list[Any]:
    """Its class is registered as a pytree, so PyTorch is loaded."""
    kind = type(value)
    node = getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {}).get(kind)
    if node is None or kind.__qualname__.split(".")[-1] != tree["node"].split(".")[-1]:
        raise _mismatch(path, f"a {tree['node']}, registered as a pytree", value)
    children, context = node.flatten_fn(value)
    children = list(children)
    expected, given = (
        (len(tree["children"]), tree["context"]),
        (len(children), context_text(context)),
    )
    if given != expected:
        raise FuselineError(
            f"argument '{path}': expected {expected[0]} children and the context {expected[1]}, "
            f"got {given[0]} and {given[1]}.\n"
            "Only tensors can change from call to call. Compile again with this value."
        )
    return children


def _check_fixed(fixed: object, value: object, path: str) -> None:
    # Equality would take 1 for True and 0.0 for -0.0, and would refuse NaN.
    if isinstance(fixed, float):
        same = isinstance(value, float) and value.hex() == fixed.hex()
    else:
        same = value is fixed or (type(value) is type(fixed) and value == fixed)
    if not same:
        raise FuselineError(
            f"argument '{path}': expected {fixed!r}, got {_describe(value)}.\n"
            "Only tensors can change from call to call. Compile again with this value, or make "
            "it a tensor."
        )


def _mismatch(path: str, expected: str, value: object) -> FuselineError:
    return FuselineError(
        f"argument '{path}': expected {expected}, got {_describe(value)}.\n"
        "Give it the structure that it had when the model was compiled."
    )


def _describe(value: object) -> str:
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, Mapping):
        return f"a dict with keys {list(value)}"
    size = f" of {len(value)}" if isinstance(value, tuple | list) else ""
    return f"a {type(value).__name__}{size}"
