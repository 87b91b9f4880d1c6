"""How Python values map onto a method's inputs and outputs: the `call` of docs/format.md."""

import dataclasses
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils._pytree import SUPPORTED_NODES, TreeSpec, tree_leaves

from fuseline.compiler.frontend.pytree_nodes import build_dataclass
from fuseline.compiler.ir.index import Symbolic
from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.runtime.arguments import context_text

Records = dict[str, Callable[[dict[str, Any]], Any]]


def fixed(value: Any) -> Json:
    """A leaf that is not a tensor."""
    if isinstance(value, float):
        return {"float": repr(float(value))}
    if isinstance(value, Symbolic):
        return {"size": value}
    if isinstance(value, int | str | None):
        return {"value": value}
    raise FuselineError(f"a {type(value).__name__} cannot be an argument or a result of a program.")


def _key(key: Any) -> Any:
    if not isinstance(key, str | int | float | None):
        raise FuselineError(f"the key {key!r} of a dict must be a str or a Python number.")
    return key


def _field_names(spec: TreeSpec) -> list[str]:
    context = spec.context
    if spec.type is namedtuple:
        return list(context._fields)
    if issubclass(spec.type, tuple) and hasattr(spec.type, "__match_args__"):
        return list(spec.type.__match_args__)  # such as the result of `max`
    if isinstance(context, list) and context and isinstance(context[0], list):
        context = context[0]  # a dataclass: the fields that are set, then those that are None
    if isinstance(context, list) and len(context) == spec.num_children:
        return [str(name) for name in context]
    return [f"field{n}" for n in range(spec.num_children)]


def _has_fields(spec: TreeSpec) -> bool:
    """Whether its children are attributes, and their names all that the context holds."""
    if spec.type is namedtuple or spec.type not in SUPPORTED_NODES:
        return True
    if not dataclasses.is_dataclass(spec.type):
        return issubclass(spec.type, tuple) and hasattr(spec.type, "__match_args__")
    names = {field.name for field in dataclasses.fields(spec.type)}
    is_names = isinstance(spec.context, list) and all(
        isinstance(x, str) and x in names for x in tree_leaves(spec.context)
    )
    return is_names and set(_field_names(spec)) <= names


def _builder(spec: TreeSpec) -> Callable[[dict[str, Any]], Any]:
    if spec.type not in SUPPORTED_NODES:  # it was while the model was traced
        return lambda fields: build_dataclass(spec.type, fields.values(), spec.context)
    unflatten, kind, context = SUPPORTED_NODES[spec.type].unflatten_fn, spec.type, spec.context
    initialiser = getattr(getattr(kind, "__post_init__", None), "__qualname__", "")
    if initialiser != "ModelOutput.__post_init__" or not issubclass(kind, OrderedDict):
        return lambda fields: unflatten(list(fields.values()), context)
    unset = {field.name: None for field in dataclasses.fields(kind)}

    def model_output(fields: dict[str, Any]) -> Any:
        """What its constructor leaves, without checks that cost more than the rest of a call."""
        output = kind.__new__(kind)
        vars(output).update(unset, **fields)
        for name, value in fields.items():
            OrderedDict.__setitem__(output, name, value)
        return output

    return model_output


def tree(spec: TreeSpec, leaves: Iterator[Json], records: Records | None) -> Json:
    """Describe `spec`, and note in `records` how to build the classes. Arguments have none."""
    if spec.is_leaf():
        return next(leaves)
    children = [tree(child, leaves, records) for child in spec.children()]
    if spec.type in (tuple, list):
        return {spec.type.__name__: children}
    if spec.type is deque and records is None:
        return {"list": children}
    if spec.type in (dict, OrderedDict) or (spec.type is defaultdict and records is None):
        keys = spec.context[1] if spec.type is defaultdict else spec.context
        return {"dict": [list(item) for item in zip(map(_key, keys), children, strict=True)]}
    kind = spec.context if spec.type is namedtuple else spec.type
    name = f"{kind.__module__}.{kind.__qualname__}"
    if records is None and not _has_fields(spec):
        return {"node": name, "context": context_text(spec.context), "children": children}
    fields = dict(zip(_field_names(spec), children, strict=True))
    if records is not None:
        name += f"#{len(records)}" if name in records else ""
        records[name] = _builder(spec)
    elif dataclasses.is_dataclass(kind):  # export leaves out what is None, which must stay so
        own = [x.name for x in dataclasses.fields(kind)]
        unset = own if kind in SUPPORTED_NODES else spec.context[1]
        fields |= {x: fixed(None) for x in unset if x not in fields}
    unpacks = {"unpacks": True} if issubclass(kind, tuple) else {}
    return {"record": name, "fields": [list(field) for field in fields.items()], **unpacks}
