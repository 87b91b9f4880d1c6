"""Tool calls. The chat template shows how a model writes one, and a grammar holds it to that."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.runtime.text.codec import Codec
from fuseline.runtime.text.detokenizer import Scanner
from fuseline.runtime.text.grammar import json_rule, regex_rule
from fuseline.runtime.text.tokenizer import Tokenizer
from fuseline.serve.errors import ApiError
from fuseline.serve.protocol import Function

_NAME, _ARGUMENTS, _WORDS = "probe_function", {"probe_key": "probe_value"}, "probe words"
_CALL = re.compile(_NAME + r'(.*?)\{\s*"probe_key":\s*"probe_value"\s*\}', re.DOTALL)
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def _written(codec: Codec, count: int) -> list[str]:
    """What the template puts around the names and the arguments of so many calls, if it can."""
    parameters = {
        "type": "object",
        "properties": {"probe_key": {"type": "string", "description": "A"}},
    }
    function = {"name": _NAME, "description": "A probe.", "parameters": parameters}
    variables = {
        "tools": [{"type": "function", "function": function}],
        "add_generation_prompt": False,
    }
    call = {"type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
    calls = [{"id": "call00000", **call}] * count
    try:
        spoken, called = (
            codec.template.render(
                [{"role": "user", "content": "Hi"}, {"role": "assistant", **x}], variables
            )
            for x in ({"content": _WORDS}, {"tool_calls": calls})
        )
    except FuselineError:
        return []
    head, _, tail = (x.strip() for x in spoken.partition(_WORDS))
    if not (
        _NAME in head and (called := called.strip()).startswith(head) and called.endswith(tail)
    ):
        return []
    parts = _CALL.split(called.removeprefix(head).removesuffix(tail).strip())
    return parts if len(parts) == 2 * count + 1 and _NAME not in "".join(parts) else []


@dataclass
class CallFormat:
    """Calls are `before` name `middle` arguments, then more after `between`, and then `after`."""

    tokenizer: Tokenizer
    before: str
    middle: str
    after: str
    between: str | None

    @classmethod
    def of(cls, codec: Codec) -> Self | None:
        one, two = _written(codec, 1), _written(codec, 2)
        if not (one and one[0] and re.match(r"[^\w-]", one[1])):
            return None
        repeats = two and two[:2] == one[:2] and two[3] == one[1]
        return cls(codec.tokenizer, one[0], one[1], one[2], two[2] if repeats else None)

    @cached_property
    def marker(self) -> str:
        """What sets calls off from the words before them. Bare JSON has none, and so no words."""
        special = self.tokenizer.special_pattern.match(self.before)
        return special[0] if special else self.before.partition("{")[0].rstrip("[ \n")

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """In these, the special tokens of a call show."""
        own, table = self.before + self.middle + self.after + (self.between or ""), self.tokenizer
        shown = {n for n, x in table.special.items() if x in own}
        return [table.spelling(n) if n in shown else x for n, x in enumerate(table.bytes)]

    def grammar(
        self, functions: Sequence[Function], answer: str | None, *, required: bool, parallel: bool
    ) -> str:
        """`answer` is the rule for a reply that calls nothing, if that is not any text."""
        more = f"({self._literal(self.between)} call)*" if parallel and self.between else ""
        opening = self._literal(self.before.removeprefix(self.marker))
        rules = [
            f"calls: {opening} call {more} {self._literal(self.after)}",
            "call: " + " | ".join(f"call{n}" for n in range(len(functions))),
        ]
        for n, x in enumerate(functions):
            schema = {"type": "object"} | (x.parameters or _NO_PARAMETERS)
            rules.append(f"call{n}: {self._literal(x.name + self.middle)} arguments{n}")
            rules.append(f"arguments{n}: {json_rule(schema, strict=x.strict)}")
        return "\n".join([*self._start(answer, required=required), *rules])

    def _start(self, answer: str | None, *, required: bool) -> list[str]:
        marker = self._literal(self.marker)
        if required:
            return [f"start: {marker} calls"]
        if answer and self.marker:
            return [f"start: answer | {marker} calls", f"answer: {answer}"]
        if answer:
            raise ApiError("This model's calls cannot be told from a formatted answer.", "tools")
        if not self.marker:
            return ["start: TEXT | calls", f"TEXT: {_text_unlike(re.escape(self.before))}"]
        if self.marker in self.tokenizer.special.values():
            text = _text_unlike(".*" + re.escape(self.marker))
            return [f"start: TEXT | TEXT? {marker} calls", f"TEXT: {text}"]
        return ["start: TEXT | words calls", f"words[lazy]: TEXT {marker}", "TEXT: /(?s:.*)/"]

    def _literal(self, text: str) -> str:
        ids = {x: n for n, x in self.tokenizer.special.items()}
        parts = filter(None, re.split(f"({self.tokenizer.special_pattern.pattern})", text))
        return " ".join(
            f"<[{ids[x]}]>" if x in ids else json.dumps(x, ensure_ascii=False) for x in parts
        )


def _text_unlike(start: str) -> str:
    return f"/(?s:.*)/ & ~{regex_rule(f'(?s:{start}.*)')}"


class CallReader:
    """Parts one reply into its words, which stream, and its calls."""

    def __init__(self, format: CallFormat) -> None:
        self._format = format
        # Without a marker only the start counts, for which a character stands that no text has.
        self._start = "" if format.marker else "\ud800"
        self._scanner = Scanner([format.marker or self._start + format.before])
        self._scanner.held = self._start

    def add(self, text: str, *, is_last: bool) -> str:
        if self._scanner.found:
            self._scanner.held += text
            return ""
        words = self._scanner.add(text)
        if is_last and not self._scanner.found:
            words += self._scanner.held
        return words.removeprefix(self._start)

    def calls(self) -> tuple[list[Json], bool]:
        """Those that have a name so far, and whether the last of them is complete."""
        format, calls = self._format, list[Json]()
        rest = self._scanner.held.removeprefix(self._start) if self._scanner.found else ""
        lead: str | None = format.before
        while lead and rest.startswith(lead) and format.middle in rest[len(lead) :]:
            name, _, rest = rest.removeprefix(lead).partition(format.middle)
            try:
                _, end = json.JSONDecoder().raw_decode(rest)
            except (ValueError, RecursionError):
                return [*calls, {"name": name, "arguments": rest}], False
            calls.append({"name": name, "arguments": rest[:end]})
            rest, lead = rest[end:], format.between
        return calls, bool(calls)
