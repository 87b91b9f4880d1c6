"""Tool calls. The chat template shows how a model writes one, and a grammar holds it to that."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.runtime.text.codec import Codec
from fuseline.runtime.text.detokenizer import Scanner
from fuseline.runtime.text.grammar import json_rule, literal_rule, regex_rule
from fuseline.runtime.text.tokenizer import Tokenizer
from fuseline.serve.errors import ApiError
from fuseline.serve.parameters import Parameters
from fuseline.serve.protocol import Function
from fuseline.serve.tags import Tags

_NAME, _WORDS = "probe_function", "probe words"
_ARGUMENTS = {"probe_key": "probe_value", "probe_list": [{"a": 1}]}
_IN_JSON = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", json.dumps(_ARGUMENTS))))
_IN_TAGS = re.compile(
    r"probe_key(?P<middle>.+?)probe_value(?P<closing>[^>]*>)(?P<opening>.+?)probe_list(?P=middle)"
    r'\[\{"a": 1\}\](?P=closing)',
    re.DOTALL,
)
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
# Hermes' form, which a template may ask for in its prompt and leave the caller to write.
_HERMES = '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"
_HERMES_PROMPT = '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}'


def _probe(codec: Codec, count: int) -> tuple[str, str | None]:
    """The template's prompt with a tool, and what it writes for so many calls, if it can."""
    types = {"probe_key": "string", "probe_list": "array"}
    properties = {key: {"type": x, "description": "A"} for key, x in types.items()}
    parameters = {"type": "object", "properties": properties}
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
        return "", None
    head, _, tail = (x.strip() for x in spoken.partition(_WORDS))
    if not (
        _NAME in head and (called := called.strip()).startswith(head) and called.endswith(tail)
    ):
        return head, None
    return head, called.removeprefix(head).removesuffix(tail).strip()


def _around(written: str | None, arguments: str, count: int) -> list[str]:
    """What stands around the names and the arguments."""
    parts = re.split(f"(?s){_NAME}(.*?){arguments}", written or "")
    return parts if len(parts) == 2 * count + 1 and "probe_" not in "".join(parts) else []


@dataclass
class CallFormat:
    """Calls are `before` name `middle` arguments, then more after `between`, and then `after`."""

    tokenizer: Tokenizer
    before: str
    middle: str
    after: str
    between: str | None
    tags: Tags | None = None  # or else the arguments are JSON
    is_in_content: bool = False  # The template drops a message's `tool_calls`.

    @classmethod
    def of(cls, codec: Codec) -> Self | None:
        (prompt, written), has_special = _probe(codec, 1), codec.tokenizer.special_pattern.search
        if written == "" and _HERMES_PROMPT in prompt and not has_special("".join(_HERMES)):
            between = f"{_HERMES[2]}\n{_HERMES[0]}"
            return cls(codec.tokenizer, *_HERMES, between, is_in_content=True)
        tags, arguments = None, _IN_JSON
        if (found := _IN_TAGS.search(written or "")) and not has_special(found[0]):
            tags, arguments = Tags(**found.groupdict()), re.escape(found["opening"] + found[0])
        one, two = _around(written, arguments, 1), _around(_probe(codec, 2)[1], arguments, 2)
        if not (one and one[0]):
            return None
        after_name = [one[1] + x for x in ((tags.opening, one[2]) if tags else ("",))]
        if not all(re.match(r"[^\w-]", x) for x in after_name):
            return None
        repeats = two and two[:2] == one[:2] and two[3] == one[1]
        return cls(codec.tokenizer, one[0], one[1], one[2], two[2] if repeats else None, tags)

    def written(self, calls: Sequence[Json]) -> str:
        """For a message's content, with arguments in JSON."""
        each = (
            x["name"] + self.middle + json.dumps(x["arguments"], ensure_ascii=False) for x in calls
        )
        return self.before + (self.between or "").join(each) + self.after

    @cached_property
    def marker(self) -> str:
        """What sets calls off from the words before them. Bare JSON has none, and so no words."""
        tag = self.tokenizer.special_pattern.match(self.before) or re.match(r"<\w+>", self.before)
        return tag[0] if tag else self.before.partition("{")[0].rstrip("[ \n")

    def scanner(self, *, has_words: bool = True) -> Scanner:
        """Of where the calls begin."""
        return Scanner([self.marker or self.before], only_at_start=not (self.marker and has_words))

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
        rules += [self.tags.text_rule()] if self.tags else []
        for n, x in enumerate(functions):
            rules.append(f"call{n}: {self._literal(x.name + self.middle)} arguments{n}")
            rules.append(f"arguments{n}: {self._arguments_rule(x)}")
        return "\n".join([*self._start(answer, required=required), *rules])

    def grammar_without_calls(self) -> str:
        start = ".*" + re.escape(self.marker) if self.marker else re.escape(self.before)
        return f"start: TEXT\nTEXT: {_text_unlike(start)}"

    def readers(
        self, functions: Sequence[Function], count: int, *, has_words: bool = True
    ) -> list["CallReader"]:
        """Without words before the calls, a marker within a reply is a part of its answer."""
        parameters = {x.name: Parameters(x) for x in functions} if self.tags else {}
        return [CallReader(self, parameters, has_words=has_words) for _ in range(count)]

    def _arguments_rule(self, function: Function) -> str:
        if self.tags:
            return self.tags.rule(Parameters(function))
        schema = {"type": "object"} | (function.parameters or _NO_PARAMETERS)
        return json_rule(schema, strict=function.strict)

    def _start(self, answer: str | None, *, required: bool) -> list[str]:
        marker = self._literal(self.marker)
        if required:
            return [f"start: {marker} calls"]
        if answer and answer.startswith("/") and self.marker:  # which must not begin as calls do
            unlike = _text_unlike(re.escape(self.marker))
            return [f"start: ANSWER | {marker} calls", f"ANSWER: {answer} & {unlike}"]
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
        return " ".join(f"<[{ids[x]}]>" if x in ids else literal_rule(x) for x in parts)


def _text_unlike(start: str) -> str:
    return f"/(?s:.*)/ & ~{regex_rule(f'(?s:{start}.*)')}"


class CallReader:
    """Parts one reply into its words, which stream, and its calls."""

    def __init__(
        self, format: CallFormat, parameters: Mapping[str, Parameters], *, has_words: bool
    ) -> None:
        self._format, self._parameters = format, parameters
        self._scanner = format.scanner(has_words=has_words)

    def add(self, text: str, *, is_last: bool) -> str:
        if self._scanner.found:
            self._scanner.held += text
            return ""
        words = self._scanner.add(text)
        if is_last and not self._scanner.found:
            words += self._scanner.held
        return words

    def calls(self) -> tuple[list[Json], bool]:
        """Those that have a name so far, and whether the last of them is complete."""
        format, calls = self._format, list[Json]()
        rest = self._scanner.held if self._scanner.found else ""
        lead: str | None = format.before
        name, is_whole = r"([\w-]+)(?=[^\w-])" + re.escape(format.middle), False
        while lead and (found := re.match(re.escape(lead) + name, rest)):
            arguments, rest, is_whole = self._arguments(found[1], rest[found.end() :])
            calls.append({"name": found[1], "arguments": arguments})
            lead = format.between
        return calls, is_whole

    def _arguments(self, name: str, text: str) -> tuple[str, str, bool]:
        """In JSON, with the rest of the text, and whether they are complete."""
        format = self._format
        if format.tags:
            arguments, rest = format.tags.read(self._parameters[name], text)
            if rest.startswith((format.after, format.between or format.after)):
                return arguments, rest, True
            return arguments.removesuffix("}"), "", False
        try:
            _, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):
            return text, "", False
        return text[:end], text[end:], True
