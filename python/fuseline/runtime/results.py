"""From a method's flat outputs to the structure that the model returns."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from fuseline.format.flat import Json, Records
from fuseline.format.sizes import evaluate
from fuseline.runtime.pairs import as_complex

# Takes the outputs, the values of the symbols and, if there are host steps, what those held.
Builder = Callable[[list[Any]], Any]


class Record(Mapping[str, Any]):
    """Stands in for the model's own class: its fields, by key, by attribute or by position."""

    def __init__(self, kind: str, fields: dict[str, Any]) -> None:
        self._kind = kind
        self._fields = fields

    def __getitem__(self, key: str | int | slice) -> Any:
        return self._fields[key] if isinstance(key, str) else tuple(self._fields.values())[key]

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling look attributes up before there are any.
        fields = self.__dict__.get("_fields", {})
        if name not in fields:
            raise AttributeError(f"The result has no field '{name}'. It has {list(fields)}.")
        return fields[name]

    def __contains__(self, key: object) -> bool:
        return key in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._fields.items())
        return f"{self._kind.rpartition('.')[2]}({fields})"


class NamedValues(tuple[Any, ...]):
    """Stands in for a named tuple."""

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "NamedValues":
        values = cls(fields.values())
        vars(values).update(fields)
        return values


def converter(method: Json) -> Callable[[list[Any]], None] | None:
    """What cuts a call's outputs to their real sizes, and joins pairs into complex numbers."""
    counted, paired = method.get("counted", ()), method["call"].get("complex", ())

    def convert(values: list[Any]) -> None:
        for each in counted:
            part = (*[slice(None)] * each["axis"], slice(int(values[each["size"]])))
            x = values[each["output"]][part]
            is_array = isinstance(x, np.ndarray)
            values[each["output"]] = np.ascontiguousarray(x) if is_array else x.contiguous()
        for n in paired:
            values[n] = as_complex(values[n])

    return convert if counted or paired else None


def result_builder(
    method: Json,
    records: Records,
    result: Json | None = None,
    given: Mapping[Any, Any] | None = None,
) -> Builder:
    """Walks the result's tree once, so that a call does not have to.

    It may be another `result`, which has parts of the arguments in it: `given`, by their paths.
    """
    names = [symbol["name"] for symbol in method["symbols"]]
    count = len(method["outputs"])

    def build_dict(pairs: list[tuple[Any, Json]]) -> Builder:
        items = [(key, build(tree)) for key, tree in pairs]
        return lambda values: {key: item(values) for key, item in items}

    def build(tree: Json) -> Builder:
        if "tensor" in tree:
            return itemgetter(tree["tensor"])
        if "value" in tree or "float" in tree:
            fixed = tree["value"] if "value" in tree else float(tree["float"])
            return lambda _: fixed
        if "size" in tree:
            size = tree["size"]
            return lambda values: evaluate(size, dict(zip(names, values[count:], strict=False)))
        if "argument" in tree and given:
            return lambda _: given[tuple(tree["argument"])]
        if "held" in tree:
            return lambda values: values[-1](tree["held"])
        if "dict" in tree:
            return build_dict(tree["dict"])
        if "record" in tree:
            stand_in = NamedValues.of if tree.get("unpacks") else partial(Record, tree["record"])
            make = records.get(tree["record"], stand_in)
            fields = build_dict(tree["fields"])
            return lambda values: make(fields(values))
        sequence = tuple if "tuple" in tree else list
        items = [build(item) for item in tree[sequence.__name__]]
        return lambda values: sequence([item(values) for item in items])

    return build(result or method["call"]["result"])
