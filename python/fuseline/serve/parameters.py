"""A function's schema, taken apart for a model that writes each argument by itself."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter

from fuseline.format.flat import Json
from fuseline.serve.errors import ApiError
from fuseline.serve.protocol import Function

_DEFINITIONS = {"$defs", "definitions"}
_NOTES = {"type", "title", "description", "default", "examples", "$schema", "$comment"}
_OF_OBJECT = _NOTES | _DEFINITIONS | {"properties", "required", "additionalProperties"}
_BRANCHES = {"$ref", "anyOf", "oneOf", "allOf"}
_OUTSIDE_DEFINITIONS = re.compile(r'"\$ref": "#("|/(?!(\$defs|definitions)/))')
_GROWTH = 32  # of a schema, as its references and alternatives are written out
_names, _values = (TypeAdapter(x).validate_python for x in (list[str], list[Any]))


def is_bare_string(kind: Json) -> bool:
    return "enum" not in kind and kind.get("type", "string") == "string"


class Parameters:
    """`kinds` has the schemas that each may fit: an `enum`, or of at most one type."""

    def __init__(self, function: Function) -> None:
        self._name, self.strict = function.name, function.strict
        self._schema = schema = function.parameters or {}
        self._room = _GROWTH * len(text := json.dumps(schema))
        self._needs_root = bool(_OUTSIDE_DEFINITIONS.search(text))
        if branches := schema.keys() & _BRANCHES:
            raise self._refusal(f"they must be listed as properties, without '{min(branches)}'")
        self._pass_over(schema.keys() - _OF_OBJECT)
        try:
            self.required = {*(required := _names(schema.get("required", [])))}
            listed = schema.get("properties", {})
            listed = listed | {x: {} for x in required if x not in listed}
            self.kinds = {key: [*self._kinds(x)] for key, x in listed.items()}
        except (AttributeError, LookupError, TypeError, ValueError):
            raise self._refusal("they are no valid schema") from None
        if not all(x and all(y.get("enum", True) for y in x) for x in self.kinds.values()):
            raise self._refusal("one of them can have no value")
        for kinds in self.kinds.values():  # Beside a bare string, any text passes for the others.
            if any(map(is_bare_string, kinds)):
                self._pass_over(
                    {key for x in kinds for key in x} - _NOTES - _DEFINITIONS - {"enum"}
                )

    def _kinds(self, schema: Any) -> Iterator[Json]:
        pending = [{} if schema is True else schema]
        while pending:
            kind = pending.pop()
            if branches := kind.keys() & _BRANCHES:
                pending += map(self._counted, self._branches(kind, min(branches)))
            elif "const" in kind or "enum" in kind:
                yield {"enum": [kind["const"]] if "const" in kind else _values(kind["enum"])}
            elif isinstance(type := kind.get("type", "string"), list):
                pending += (self._counted(kind | {"type": x}) for x in type)
            elif type in ("boolean", "null"):
                yield {"enum": [True, False] if type == "boolean" else [None]}
            elif type == "string":
                self._pass_over(kind.keys() - _NOTES)
                yield kind
            elif '"$ref"' in json.dumps(kind):
                yield self._counted(self._with_root(kind))
            else:
                yield kind

    def _branches(self, kind: Json, key: str) -> Iterator[Json]:
        rest = {k: x for k, x in kind.items() if k != key}
        if key == "oneOf" or (key == "allOf" and len(kind[key]) > 1):
            self._pass_over({key})
        for branch in [self._referred(kind[key])] if key == "$ref" else kind[key]:
            self._pass_over((rest.keys() & branch.keys()) - _NOTES)
            yield rest | branch

    def _with_root(self, kind: Json) -> Json:
        """As a schema of its own, whose references lead into the function's."""
        if not self._needs_root:
            return kind | {k: self._schema.get(k, {}) for k in _DEFINITIONS}

        def moved(part: Json) -> Json:
            is_local = isinstance(target := part.get("$ref"), str) and target[:2] in ("#", "#/")
            return part | {"$ref": f"#/$defs/root{part['$ref'][1:]}"} if is_local else part

        root = {k: x for k, x in self._schema.items() if k not in ("$id", "$schema")}
        found: Json = json.loads(json.dumps(kind | {"$defs": {"root": root}}), object_hook=moved)
        return found

    def _referred(self, reference: str) -> Any:
        found: Any = {"#": self._schema}
        for key in reference.split("/"):
            name = key.replace("~1", "/").replace("~0", "~")
            found = found[int(name) if isinstance(found, list) else name]
        return found

    def _counted(self, kind: Json) -> Json:
        self._room -= len(json.dumps(kind)) + _GROWTH
        if self._room < 0:
            raise self._refusal("they are too large with their references written out")
        return kind

    def _pass_over(self, keywords: set[str]) -> None:
        if keywords and self.strict:
            raise self._refusal(f"'{min(keywords)[:40]}' cannot be enforced, and it is strict")

    def _refusal(self, cause: str) -> ApiError:
        message = f"The model writes the parameters of '{self._name}' as tags: {cause}."
        return ApiError(message, "tools")
