"""How Python values map onto a method's inputs and outputs: the `call` of docs/format.md."""

import dataclasses
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils._pytree import SUPPORTED_NODES, TreeSpec

from fuseline.errors import FuselineError
from fuseline.ir.index import Symbolic
from fuseline.program.flat import Json

Records = dict[str, Callable[[dict[str, Any]], Any]]


def fixed(value: Any) -> Json:
    """A leaf that is not a tensor."""
    if isinstance(value, float):
        return {"float": repr(value)}
    if isinstance(value, Symbolic):
        return {"size": value}
    if isinstance(value, int | str | None):
        return {"value": value}
    raise FuselineError(f"a {type(value).__name__} cannot be an argument or a result of a program.")


def _field_names(spec: TreeSpec) -> list[str]:
    context = spec.context
    if spec.type is namedtuple:
        return list(context._fields)
    if isinstance(context, list) and context and isinstance(context[0], list):
        context = context[0]  # a dataclass: the fields that are set, then those that are None
    if isinstance(context, list) and len(context) == spec.num_children:
        return [str(name) for name in context]
    return [f"field{n}" for n in range(spec.num_children)]


def _builder(spec: TreeSpec) -> Callable[[dict[str, Any]], Any]:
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


def tree(spec: TreeSpec, leaves: Iterator[Json], records: Records) -> Json:
    """Describe `spec`, and note in `records` how to build the classes in it."""
    if spec.is_leaf():
        return next(leaves)
    children = [tree(child, leaves, records) for child in spec.children()]
    if spec.type in (tuple, list):
        return {spec.type.__name__: children}
    if spec.type in (dict, OrderedDict):
        return {"dict": [list(item) for item in zip(spec.context, children, strict=True)]}
    kind = spec.context if spec.type is namedtuple else spec.type
    name = f"{kind.__module__}.{kind.__qualname__}"
    name += f"#{len(records)}" if name in records else ""
    records[name] = _builder(spec)
    fields = zip(_field_names(spec), children, strict=True)
    return {"record": name, "fields": [list(field) for field in fields]}
