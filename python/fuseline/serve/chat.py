"""`/v1/chat/completions`."""

import secrets
from collections.abc import Iterator, Sequence

from fastapi import Response
from pydantic_core import from_json, to_json

from fuseline.format.flat import Json
from fuseline.runtime.language_model import LanguageModel
from fuseline.runtime.scheduler import Token
from fuseline.runtime.text.codec import Codec
from fuseline.runtime.text.grammar import SCHEMA_BYTES, json_rule, regex_rule
from fuseline.serve.choices import Choice, Choices
from fuseline.serve.completions import Plan, submit
from fuseline.serve.errors import ApiError
from fuseline.serve.metrics import Metrics
from fuseline.serve.pictures import Pictures
from fuseline.serve.protocol import ChatRequest, Function, ImagePart, Message, NamedTool, ToolCall
from fuseline.serve.responses import GenerationResponse
from fuseline.serve.tools import CallFormat, CallReader

_NO_TOOLS = (
    "The model's chat template has no tool calls that can be served: a name, and then its "
    "arguments in JSON or a tag for each."
)


class Chat:
    def __init__(self, lm: LanguageModel, metrics: Metrics) -> None:
        self._lm, self._codec, self._metrics = lm, lm._codec, metrics
        self._template, self._pictures = lm._codec.template, Pictures(lm._codec)
        self._calls = CallFormat.of(lm._codec)

    def answer(self, request: ChatRequest) -> Response:
        if request.top_logprobs and not request.logprobs:
            raise ApiError("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        grammar, readers = self._grammar(request)
        calls = self._calls if readers else None
        ids, inputs = self._prompt(request)
        plan = Plan(
            [ids],
            request.max_completion_tokens or request.max_tokens,
            self._codec.generation["max_length"],
            request.top_logprobs if request.logprobs else None,
            grammar,
            calls.token_bytes if calls else self._codec.tokenizer.bytes,
            is_chat=True,
            inputs=inputs,
            calls=calls,
        )
        choices = submit(self._lm, request, plan, self._metrics)
        return _ChatCompletion(request, choices, self._codec, readers)

    def _prompt(self, request: ChatRequest) -> tuple[list[int], Json]:
        if not self._calls and any(x.tool_calls or x.role == "tool" for x in request.messages):
            raise ApiError(_NO_TOOLS, "messages")
        messages = [_for_template(x, f"messages[{n}]") for n, x in enumerate(request.messages)]
        if self._calls and self._calls.is_in_content:
            messages = [_with_calls_in_content(x, self._calls) for x in messages]
        parts = (y for x in request.messages if isinstance(x.content, list) for y in x.content)
        pictures = self._pictures.read([x.image_url.url for x in parts if isinstance(x, ImagePart)])
        shown = [] if request.tool_choice == "none" else request.tools
        tools = [x.model_dump(exclude_unset=True) for x in shown] or None
        rendered = self._template.render(messages, {**request.chat_template_kwargs, "tools": tools})
        if pictures:
            return self._pictures.encode(rendered, pictures)
        return self._codec.tokenizer.encode_chat(rendered), {}

    def _grammar(self, request: ChatRequest) -> tuple[str | None, list[CallReader]]:
        """That of the reply, and a reader for each choice if it may call a tool."""
        answer, functions = _answer_rule(request), _callable(request)
        if request.tools and not self._calls:
            raise ApiError(_NO_TOOLS, "tools")
        if self._calls and request.tools and not (functions or answer):
            return self._calls.grammar_without_calls(), []
        if not (functions and self._calls):
            return answer and f"start: {answer}", []
        is_named = isinstance(request.tool_choice, NamedTool)
        grammar = self._calls.grammar(
            functions,
            answer,
            required=request.tool_choice != "auto",
            parallel=request.parallel_tool_calls and not is_named,
        )
        return grammar, self._calls.readers(functions, request.n, has_words=not request.has_pattern)


def _answer_rule(request: ChatRequest) -> str | None:
    format = request.response_format
    if (format.type == "json_schema") != (format.json_schema is not None):
        raise ApiError("The type 'json_schema' and that key go together.", "response_format")
    if format.type == "text":
        return request.regex and regex_rule(request.regex)
    if request.regex:
        raise ApiError("A reply cannot have both a 'response_format' and a 'regex'.", "regex")
    return json_rule(format.json_schema.schema_ if format.json_schema else {"type": "object"})


def _callable(request: ChatRequest) -> Sequence[Function]:
    if len(to_json(request.tools)) > SCHEMA_BYTES:
        raise ApiError(f"The tools together are over {SCHEMA_BYTES >> 10} KiB.", "tools")
    functions, choice = {x.function.name: x.function for x in request.tools}, request.tool_choice
    if len(functions) < len(request.tools):
        raise ApiError("Two tools have the same name.", "tools")
    if isinstance(choice, NamedTool):
        if choice.function.name not in functions:
            raise ApiError("'tool_choice' names a function that is not in 'tools'.", "tool_choice")
        return [functions[choice.function.name]]
    if choice == "required" and not functions:
        raise ApiError("'tool_choice' requires a call, and there are no 'tools'.", "tool_choice")
    return [] if choice == "none" else [*functions.values()]


def _for_template(message: Message, param: str) -> Json:
    """In the form that transformers gives to a template."""
    role, content = message.role, message.content
    if message.tool_calls and role != "assistant":
        raise ApiError("Only the assistant calls tools.", f"{param}.tool_calls")
    if content is None and not message.tool_calls:
        raise ApiError(f"'{param}.content' is required.", f"{param}.content")
    if (role == "tool") != (message.tool_call_id is not None):
        raise ApiError("The role 'tool' and 'tool_call_id' go together.", f"{param}.tool_call_id")
    found = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    found |= {"role": "system" if role == "developer" else role, "content": content}
    if isinstance(content, list):
        found["content"] = [
            {"type": "image"} if isinstance(x, ImagePart) else {"type": "text", "text": x.text}
            for x in content
        ]
    if message.tool_calls:
        found["tool_calls"] = [_past_call(x, f"{param}.tool_calls") for x in message.tool_calls]
    return found


def _with_calls_in_content(message: Json, format: CallFormat) -> Json:
    if not (calls := message.pop("tool_calls", None)):
        return message
    content, written = message["content"] or [], format.written([x["function"] for x in calls])
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": [*parts, {"type": "text", "text": written}]}


def _past_call(call: ToolCall, param: str) -> Json:
    try:
        arguments = from_json(call.function.arguments or "{}", allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"A call's arguments are not JSON: {error}.", param) from None
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


class _ChatCompletion(GenerationResponse):
    id_prefix, kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, request: ChatRequest, choices: Choices, codec: Codec, readers: list[CallReader]
    ) -> None:
        super().__init__(request, choices, codec)
        self._has_logprobs, self._readers = request.logprobs, readers
        self._begun: set[Choice] = set()

    def whole(self, choice: Choice) -> Json:
        text, logprobs = self._take(choice)
        calls, reason = self._ending(choice)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if calls:
            message |= {"content": text.strip() or None, "tool_calls": calls}
        return _choice(choice, "message", message, logprobs, reason)

    def deltas(self, choice: Choice) -> Iterator[Json]:
        if choice not in self._begun:
            self._begun.add(choice)
            yield _choice(choice, "delta", {"role": "assistant", "content": ""})
        text, logprobs = self._take(choice)
        if text or (logprobs and logprobs["content"]):
            yield _choice(choice, "delta", {"content": text}, logprobs)
        if choice.finish_reason:
            calls, reason = self._ending(choice)
            for n, call in enumerate(calls):
                yield _choice(choice, "delta", {"tool_calls": [{"index": n, **call}]})
            yield _choice(choice, "delta", {}, None, reason)

    def _take(self, choice: Choice) -> tuple[str, Json | None]:
        text = choice.take()
        if self._readers:
            text = self._readers[choice.index].add(text, is_last=choice.finish_reason is not None)
        if not self._has_logprobs:
            return text, None
        content = [self._logprob(x) for _, x in self.tokens_of(choice, text)]
        return text, {"content": content, "refusal": None}

    def _logprob(self, token: Token) -> Json:
        top = [self.scored(*x) for x in token.top]
        return self.scored(token.id, token.logprob) | {"top_logprobs": top}

    def _ending(self, choice: Choice) -> tuple[list[Json], str | None]:
        found, is_whole = self._readers[choice.index].calls() if self._readers else ([], False)
        # Some templates take only an id of nine letters and digits back.
        calls = [{"id": secrets.token_hex(5)[:9], "type": "function", "function": x} for x in found]
        is_called = is_whole and choice.finish_reason == "stop"
        return calls, "tool_calls" if is_called else choice.finish_reason


def _choice(
    choice: Choice, key: str, message: Json, logprobs: Json | None = None, reason: str | None = None
) -> Json:
    return {"index": choice.index, key: message, "logprobs": logprobs, "finish_reason": reason}
