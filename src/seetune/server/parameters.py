"""The body of a request for a chat completion. Each parameter is honoured, changes nothing, or is refused by name."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from seetune.config.schema import GenerationSettings
from seetune.core.errors import BadRow
from seetune.data.sources.json_values import parse_json
from seetune.data.sources.limits import MAX_NESTING, MAX_ROW_VALUES
from seetune.server import limits
from seetune.server.errors import ApiError

COLDEST = 1e-5
"""A lower temperature counts as 0, since dividing by it could overflow."""
_INSTEAD = {
    "images": "Send each picture as a part of the type image_url.",
    "schema": "Put it under response_format.json_schema.schema.",
    "chat_template_kwargs": "Give enable_thinking when you start the server.",
    "do_sample": "Send a temperature.",
} | dict.fromkeys(("top_k", "repetition_penalty", "enable_thinking"), "Give it when you start the server.")
"""The advice for the parameters of other servers."""


class _Object(BaseModel):
    """An object of the request, in which null counts as absent."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """The keys that are not supported, with the values that ask for nothing."""
    labels: ClassVar[tuple[str, ...]] = ()
    """The keys that ask for nothing, whatever their value."""

    @model_validator(mode="before")
    @classmethod
    def _without_idle_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {key: value for key, value in given.items() if value is not None and key not in cls.labels}
        return {key: value for key, value in kept.items() if value not in cls.neutral.get(key, ())}


T = TypeVar("T", bound=_Object)


class Address(_Object):
    """Where a picture or a video is. `detail` changes nothing, since the run's limits decide its size."""

    labels = ("detail",)
    url: str


_Address = Annotated[Address, BeforeValidator(lambda given: {"url": given} if isinstance(given, str) else given)]


class Part(_Object):
    """A piece of a message."""

    type: Literal["text", "image_url", "video_url"]
    text: str | None = None
    image_url: _Address | None = None
    video_url: _Address | None = None

    @model_validator(mode="after")
    def _has_what_it_says(self) -> "Part":
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of the type {self.type} must have the key {self.type}, and no other")
        return self


class Called(_Object):
    """The function of an earlier call."""

    labels = ("parsed_arguments",)
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(_Object):
    """A call in an earlier answer."""

    labels = ("index",)
    id: str | None = None
    type: Literal["function"] = "function"
    function: Called


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(_Object):
    """One message. Clients send earlier answers back with the fields that their library has added."""

    labels = ("name", "parsed", "annotations")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], BeforeValidator(_as_parts), Field(max_length=limits.MESSAGES)] = []
    reasoning_content: str = ""
    tool_calls: Annotated[list[ToolCall], Field(max_length=limits.TOOLS)] = []
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> "Message":
        if self.role == "assistant" and any(part.type != "text" for part in self.content):
            raise ValueError("an assistant's message can hold only text")
        if self.role != "assistant" and (self.reasoning_content or self.tool_calls):
            raise ValueError("only an assistant's message can have tool_calls and reasoning_content")
        return self


class Function(_Object):
    """A function that the model may call."""

    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(_Object):
    """A tool on offer."""

    type: Literal["function"]
    function: Function


class NamedSchema(_Object):
    """A schema for the answer. It is always enforced, and like a run's `json_schema` it is not shown to the model."""

    labels = ("name", "description", "strict")
    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Object):
    """What the answer must be."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the key json_schema go together")
        return self


class StreamOptions(_Object):
    """What a stream has beside the answer."""

    neutral = {"include_obfuscation": (False,)}
    include_usage: bool = False


def _as_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


_Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]


class Parameters(_Object):
    """All that a request asks for."""

    labels = ("user", "safety_identifier", "prompt_cache_key", "metadata")
    neutral = {
        "n": (1,),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "logit_bias": ({},),
        "store": (False,),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
    }

    messages: Annotated[list[Message], Field(min_length=1, max_length=limits.MESSAGES)]
    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[_Stop], BeforeValidator(_as_list), Field(max_length=limits.STOPS)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=limits.ALTERNATIVES)] = 0
    response_format: ResponseFormat | None = None
    tools: Annotated[list[dict[str, Any]], Field(max_length=limits.TOOLS)] = []
    """As they were written, since the prompt keeps the order of their keys. `functions` checks them."""
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True

    def functions(self) -> list[Function]:
        """Returns those that the answer may call."""
        offered = [_validated(Tool, tool, "tools", number).function for number, tool in enumerate(self.tools)]
        if len({function.name for function in offered}) < len(offered):
            raise ApiError("two functions have the same name.", "tools")
        if self.tool_choice in ("auto", "none"):
            return offered if self.tool_choice == "auto" else []
        if self.tool_choice != "required":
            offered = [
                one for one in offered if self.tool_choice == {"type": "function", "function": {"name": one.name}}
            ]
        if not offered:
            named = '{"type": "function", "function": {"name": ...}}'
            raise ApiError(f'it must be "none" or "auto", or beside tools also "required" or {named}.', "tool_choice")
        return offered

    def decoding(self, run: GenerationSettings, room: int) -> GenerationSettings:
        """Returns the run's settings under this request's. `room` is the most tokens that may follow the prompt."""
        asked = self.max_completion_tokens or self.max_tokens or run.max_new_tokens
        changes: dict[str, Any] = {"max_new_tokens": min(asked, room), "json_schema": None}
        if self.temperature is not None or self.top_p is not None:
            # What neither of them sets has OpenAI's default, and not that of a run.
            temperature = next(one for one in (self.temperature, run.temperature, 1.0) if one is not None)
            samples = temperature >= COLDEST and self.top_p != 0
            changes |= {"do_sample": samples, "temperature": temperature}
            changes |= {"top_p": self.top_p or run.top_p or 1.0, "top_k": run.top_k or 0}
        return run.model_copy(update=changes)


def read_parameters(body: bytes | bytearray) -> Parameters:
    try:
        given = parse_json(body.decode("utf-8-sig"))
    except BadRow:
        text = f"The body is above the limit of {MAX_NESTING} levels or {MAX_ROW_VALUES:,} values."
        raise ApiError(text, code="limit") from None
    except ValueError as error:
        raise ApiError(f"The body is not JSON in UTF-8: {error}.", code="invalid_json") from None
    if not isinstance(given, dict):
        raise ApiError("The body must be a JSON object.", code="invalid_json")
    asked = _validated(Parameters, given)
    if asked.top_logprobs and not asked.logprobs:
        raise ApiError("it needs logprobs: true.", "top_logprobs")
    if len({asked.max_tokens, asked.max_completion_tokens} - {None}) > 1:
        raise ApiError("it differs from max_completion_tokens. Send one of them.", "max_tokens")
    return asked


def _validated(kind: type[T], given: Any, *place: str | int) -> T:
    try:
        return kind.model_validate(given)
    except ValidationError as invalid:
        error = invalid.errors(include_url=False, include_context=False, include_input=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in (*place, *error["loc"]))
    param = "".join(steps).removeprefix(".")
    if error["type"] != "extra_forbidden":
        message = error["msg"].removeprefix("Value error, ").partition(" or instance of")[0]
        raise ApiError(f"{message[0].lower()}{message[1:]}.", param, "invalid_value")
    neutral = Parameters.neutral.get(param)
    advice = _INSTEAD.get(str(error["loc"][-1]), "Leave it out.")
    text = f"only {neutral[0]!r} is supported." if neutral else f"this parameter is not supported. {advice}"
    raise ApiError(text, param, "unsupported_parameter")
