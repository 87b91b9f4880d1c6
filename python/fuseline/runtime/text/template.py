"""A model's chat template, in a sandbox, with what transformers gives to one."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NoReturn

from fuseline.errors import FuselineError
from fuseline.format.flat import Json
from fuseline.runtime.text.tokenizer import Tokenizer

try:
    import jinja2.ext
    import jinja2.parser
    import jinja2.sandbox
except ImportError:
    raise FuselineError('A chat needs the package jinja2: pip install ".[text]".') from None

Messages = Sequence[Mapping[str, Any]]
_PROBE = "fuseline probe"


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(change, k): _map_strings(change, x) for k, x in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(change, x) for x in value]
    return value


class ChatTemplate:
    def __init__(self, text: Json, tokenizer: Tokenizer) -> None:
        sources, environment = text.get("chat_templates", {}), _environment()
        if "default" not in sources:
            raise FuselineError("The model has no chat template. It can only continue a text.")
        try:
            self._templates = {name: environment.from_string(x) for name, x in sources.items()}
        except jinja2.TemplateError as error:
            raise FuselineError(f"The model's chat template cannot be read: {error}") from None
        self._tokenizer, self._special_tokens = tokenizer, text.get("special_tokens", {})

    def render(self, messages: Messages, variables: Mapping[str, Any] | None = None) -> str:
        """The text for `Tokenizer.encode_chat`, whose special tokens are all the template's own."""
        if isinstance(messages, str | Mapping) or not messages:
            raise FuselineError('messages must be a list, as [{"role": "user", "content": "Hi"}].')
        if (variables or {}).get("continue_final_message"):
            raise FuselineError("continue_final_message is not supported. Use a raw prompt.")
        context = {**(variables or {}), "messages": [*map(self._fitted, messages)]}
        escape, specials = self._tokenizer.escape, self._tokenizer.special_pattern.findall
        usual = _map_strings(escape, context)
        rendered = self._render(usual)
        self._tokenizer.check_length(len(rendered))
        # A template that joins or edits texts might put a special token together from parts.
        if (strict := _map_strings(partial(escape, parts_too=True), context)) == usual:
            return rendered
        safe = self._render(strict)
        return rendered if specials(rendered) == specials(safe) else safe

    def _render(self, context: Json) -> str:
        has_own = context.get("tools") and "tool_use" in self._templates
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        try:
            template = self._templates["tool_use" if has_own else "default"]
            return template.render(self._special_tokens | defaults | context)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise FuselineError(f"The chat template refuses these messages: {error}") from None

    def _fitted(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """With its content as a string or as parts. A template may drop the form that it lacks."""
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
            raise FuselineError("Each message must be a dict with a role and a content.")
        match message.get("content"):
            case None if message.get("tool_calls"):
                return self._fitted({**message, "content": ""})
            case str(words) if self._takes_parts and not self._takes_strings:
                return {**message, "content": [{"type": "text", "text": words}]}
            case str():
                return message
            case list(parts) if all(isinstance(x, Mapping) for x in parts):
                if self._takes_parts:
                    return message
                if all(isinstance(x.get("text"), str) for x in parts):
                    return {**message, "content": "\n".join(x["text"] for x in parts)}
                raise FuselineError("The model's chat template takes only text.")
        raise FuselineError("A message's content must be a string or a list of parts.")

    @cached_property
    def _takes_strings(self) -> bool:
        return self._shows(_PROBE)

    @cached_property
    def _takes_parts(self) -> bool:
        return self._shows([{"type": "text", "text": _PROBE}])

    def _shows(self, content: Any) -> bool:
        try:
            rendered = self._render({"messages": [{"role": "user", "content": content}]})
        except FuselineError:
            return False
        return _PROBE in rendered and not any(x + _PROBE + x in rendered for x in "'\"")
