"""A call's arguments as tags, such as `<parameter=city>Paris</parameter>`."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from fuseline.format.flat import Json
from fuseline.runtime.text.grammar import json_rule, literal_rule
from fuseline.serve.parameters import Parameters, is_bare_string

_IN_PYTHON = {"True": True, "False": False, "None": None}  # as some templates write them
_json = partial(json.dumps, ensure_ascii=False)
_TYPES = {int: ("integer", "number"), float: ("number",), list: ("array",), dict: ("object",)}


@dataclass
class Tags:
    """Each argument is `opening` key `middle` value `closing`. A string is bare, the rest JSON."""

    opening: str
    middle: str
    closing: str

    def rule(self, parameters: Parameters) -> str:
        """It refers to `text_rule`."""
        parts = []
        for key, kinds in parameters.kinds.items():
            values = " | ".join(self._value_rule(x, strict=parameters.strict) for x in kinds)
            part = f"({literal_rule(self.opening + key + self.middle)} ({values}))"
            parts.append(part if key in parameters.required else part + "?")
        return " ".join(parts)

    def text_rule(self) -> str:
        return f"text[lazy]: /(?s:.*)/ {literal_rule(self.closing)}"

    def _value_rule(self, kind: Json, *, strict: bool) -> str:
        if values := kind.get("enum"):
            texts = [x if isinstance(x, str) else _json(x) for x in values]
            texts += [x for x, y in _IN_PYTHON.items() if any(y is z for z in values)]
            return " | ".join(literal_rule(x + self.closing) for x in texts)
        if is_bare_string(kind):
            return "text"
        return f"{json_rule(kind, strict=strict)} {literal_rule(self.closing)}"

    def read(self, parameters: Parameters, text: str) -> tuple[str, str]:
        """The finished arguments at the start of the text, in JSON, and the rest of it."""
        found = []
        for key, kinds in parameters.kinds.items():
            if text.startswith(start := self.opening + key + self.middle):
                if not (read := self._value(kinds, text.removeprefix(start))):
                    break
                value, text = read
                found.append(f"{_json(key)}: {value}")
        return f"{{{', '.join(found)}}}", text

    def _value(self, kinds: list[Json], text: str) -> tuple[str, str] | None:
        """In JSON. It is a string only if it can be nothing else that is allowed."""
        bare, is_closed, rest = text.partition(self.closing)
        with suppress(ValueError, RecursionError):
            value, end = _IN_PYTHON.get(bare), len(bare)
            if bare not in _IN_PYTHON:
                value, end = json.JSONDecoder(parse_constant=int).raw_decode(text)  # NaN raises.
            if any(map(is_bare_string, kinds)):  # An infinity or half a surrogate pair raises.
                _json(value, allow_nan=False).encode()
            if text.startswith(self.closing, end) and any(_allows(x, value) for x in kinds):
                written = _json(value) if bare in _IN_PYTHON else text[:end]
                return written, text[end + len(self.closing) :]
        return (_json(bare), rest) if is_closed else None


def _allows(kind: Json, value: Any) -> bool:
    if isinstance(value, str):
        return False
    if "enum" in kind:
        return any(type(x) is type(value) and x == value for x in kind["enum"])
    return "type" not in kind or kind["type"] in _TYPES.get(type(value), ())
