"""The requests of OpenAI's protocol, as far as they are implemented. Any other key is refused."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json

from fuseline.serve import limits
from fuseline.serve.errors import ApiError

T = TypeVar("T")
Some = Annotated[list[T], Field(min_length=1, fail_fast=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, lt=1 << 31)]
TokenId = Annotated[int, Field(ge=0, lt=1 << 31)]
TopCount = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_LENGTH)]
AsList = BeforeValidator(lambda x: [x] if isinstance(x, str) else x)
Schema = dict[str, Any]


class Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        """A null stands for the default, also of what is not implemented."""
        return {k: x for k, x in data.items() if x is not None} if isinstance(data, dict) else data

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            data = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"The body is not JSON: {error}.") from None
        return cls.of(data)

    @classmethod
    def of(cls, data: Any) -> Self:
        if not isinstance(data, dict):
            raise ApiError("The body must be a JSON object.")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            faults = error.errors(include_url=False, include_input=False)
            raise _refusal(max(faults, key=lambda x: len(x["loc"])), data) from None


def _refusal(fault: ErrorDetails, data: Any) -> ApiError:
    param, place = "", fault["loc"]
    for n, key in enumerate(place, 1):  # The place also names the member of each union on its way.
        is_tag = n > 2 and str(place[n - 3]).startswith("list[")  # of a part of a content
        if isinstance(data, list) and isinstance(key, int):
            param, data = f"{param}[{key}]", data[key]
        elif isinstance(data, dict) and key in data and not is_tag:
            param, data = f"{param}.{key}", data[key]
        elif n == len(place) and fault["type"] == "missing":
            param += f".{key}"
    param = param.removeprefix(".")[:200]
    if fault["type"] == "extra_forbidden":
        return ApiError(f"'{param}' is not supported.", param, code="unsupported_parameter")
    if fault["type"] == "missing":
        return ApiError(f"'{param}' is required.", param, code="missing_required_parameter")
    return ApiError(f"'{param}': {fault['msg'][:500]}.", param, code="invalid_value")


class StreamOptions(Object):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class GenerationRequest(Object):
    model: str
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[
        Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] | None = None
    stop: Annotated[list[Stop], Field(max_length=limits.STOP_STRINGS), AsList] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""
    # Beyond OpenAI's.
    top_k: TokenId | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    regex: Annotated[str, Field(min_length=1)] | None = None

    @property
    def has_pattern(self) -> bool:
        return self.regex is not None


class CompletionRequest(GenerationRequest):
    prompt: str | Some[str] | Some[TokenId] | Some[Some[TokenId]]
    logprobs: TopCount | None = None
    best_of: Literal[1] = 1
    echo: Literal[False] = False
    suffix: Literal[""] = ""


class TextPart(Object):
    type: Literal["text"]
    text: str
    prompt_cache_breakpoint: Schema = {}


class ImageUrl(Object):
    url: str
    detail: Literal["auto", "high"] = "auto"


class ImagePart(Object):
    type: Literal["image_url"]
    image_url: ImageUrl
    prompt_cache_breakpoint: Schema = {}


class FunctionCall(Object):
    name: str
    arguments: str
    parsed_arguments: Any = None  # This and `parsed` are what OpenAI's client makes of a reply.


class ToolCall(Object):
    id: str
    type: Literal["function"]
    function: FunctionCall
    index: int = 0  # which a client keeps when it puts a stream together


class Message(Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Some[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    annotations: list[Any] = []
    parsed: Any = None


class Function(Object):
    name: Annotated[str, Field(pattern="^[a-zA-Z0-9_-]{1,64}$")]
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class Tool(Object):
    type: Literal["function"]
    function: Function


class FunctionName(Object):
    name: str


class NamedTool(Object):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(Object):
    name: str
    description: str = ""
    schema_: Schema = Field({}, alias="schema")
    strict: bool = False


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChatRequest(GenerationRequest):
    messages: Annotated[Some[Message], Field(max_length=limits.MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: Annotated[list[Tool], Field(fail_fast=True)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    modalities: Some[Literal["text"]] = ["text"]
    store: Literal[False] = False
    chat_template_kwargs: dict[str, bool | int | str] = {}
    # These change no result.
    metadata: dict[str, str] = {}
    prediction: Schema = {}
    prompt_cache_key: str = ""
    prompt_cache_options: Schema = {}
    prompt_cache_retention: str = ""
    safety_identifier: str = ""
    service_tier: str = "auto"

    @property
    def has_pattern(self) -> bool:
        return self.regex is not None or self.response_format.type != "text"


class EmbeddingRequest(Object):
    model: str
    input: Annotated[
        Some[Annotated[str, Field(min_length=1)]], Field(max_length=limits.EMBEDDING_INPUTS), AsList
    ]
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] = "float"
    user: str = ""


class TranscriptionRequest(Object):
    """The fields of a form, which are all text."""

    model: str
    file: bytes
    language: str | None = None
    response_format: Literal["json", "text", "srt", "vtt"] = "json"
    temperature: Annotated[float, Field(ge=0, le=0, strict=False)] = 0
    prompt: Literal[""] = ""
    stream: Literal["false"] = "false"
