"""What a request may hold."""

import inspect
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json
from transformers import PreTrainedTokenizerBase

MAX_VALUES = 300_000  # in a body's JSON. Each costs a hundred bytes or more, though it may be written in two
MAX_ANSWERS = 128
# A template's own variables are welcome; these would steer the function that runs it.
_NOT_VARIABLES = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages"}
_NOT_VARIABLES |= {"conversations", "load_audio_from_video"}

T = TypeVar("T")
_List = Annotated[list[T], Field(fail_fast=True)]


def _no_nulls(value: Any) -> Any:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


class _Strict(BaseModel):
    """A null is a field left out."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        return _no_nulls(fields)


class _Text(_Strict):
    type: Literal["text"]
    text: str


class _Function(_Strict):
    name: str
    arguments: str = ""


class _ToolCall(_Strict):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Function


class _Tool(_Strict):
    type: Literal["function"]
    function: Annotated[dict[str, Any], BeforeValidator(_no_nulls)]  # a dict keeps the order that the template shows

    @model_validator(mode="after")
    def _check(self) -> "_Tool":
        if not isinstance(self.function.get("name"), str) or not isinstance(self.function.get("parameters", {}), dict):
            raise ValueError("a function must have a name, and its parameters must be an object")
        return self


class _NamedTool(_Strict):
    type: Literal["function"]
    function: _Function


class _Schema(_Strict):
    value: dict[str, Any] = Field({"type": "object"}, alias="schema")


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


def _parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(_Strict):
    """Other fields are dropped, since clients send whole replies back."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[_List[_Text] | None, BeforeValidator(_parts)] = None
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: _List[_ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _check(self) -> "_Message":
        if self.content is None and self.role != "assistant":
            raise ValueError("content is missing")
        return self

    def turn(self) -> dict[str, Any]:
        turn = self.model_dump(exclude={"content"} if self.tool_calls else {"content", "tool_calls"}, exclude_none=True)
        turn["role"] = "system" if self.role == "developer" else self.role  # most templates would drop it
        for call in turn.get("tool_calls", []):
            function = call["function"]
            function["arguments"] = _load((function["arguments"].strip() or "{}").encode(), "a call's arguments")
            if not isinstance(function["arguments"], dict):
                raise ValueError(f"the arguments of {function['name']} are not a JSON object, but must be one")
        return turn | {"content": "".join(part.text for part in self.content or [])}


def _stops(stop: Any) -> Any:
    stops = [stop] if isinstance(stop, str) else stop
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


_TokenKey = Annotated[int, Field(ge=0, strict=False)]
_Bias = Annotated[dict[_TokenKey, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_no_nulls)]
_Stops = Annotated[_List[Annotated[str, Field(max_length=256)]], Field(max_length=16), BeforeValidator(_stops)]


class Common(_Strict):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    stream: bool = False
    stream_options: dict[str, bool | None] = {}
    n: int = Field(1, ge=1, le=MAX_ANSWERS)
    stop: _Stops = []
    ignore_eos: bool = False
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: _Bias = {}
    response_format: _ResponseFormat | None = None
    # No bearing on the answer.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None

    def answer_schema(self) -> dict[str, Any] | None:
        if (form := self.response_format) is None or form.type == "text":
            return None
        if form.type == "json_object":
            return {"type": "object"}
        if form.json_schema is None:
            raise ValueError("response_format.json_schema is missing")
        return form.json_schema.value


class Chat(Common):
    messages: _List[_Message] = Field(min_length=1, max_length=20_000)
    max_tokens: int | None = Field(None, ge=-1)
    max_completion_tokens: int | None = Field(None, ge=-1)
    tools: _List[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    reasoning_effort: str | None = None
    chat_template_kwargs: Annotated[dict[str, bool | int | float | str], BeforeValidator(_no_nulls)] = {}

    @model_validator(mode="after")
    def _check(self) -> "Chat":
        if 0 in (self.max_tokens, self.max_completion_tokens):
            raise ValueError("max_tokens is 0, but must be at least 1, or -1 for the rest of the context")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs is given, but needs logprobs to be true")
        if refused := self.chat_template_kwargs.keys() & _NOT_VARIABLES:
            raise ValueError(f"chat_template_kwargs holds {min(refused)}, but must hold only the template's variables")
        arguments = (call.function.arguments for message in self.messages for call in message.tool_calls or [])
        _check_values("".join(arguments).encode(), "the calls' arguments")
        return self

    def variables(self) -> dict[str, Any]:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return self.chat_template_kwargs | effort

    def forced(self) -> list[dict[str, Any]] | None:
        """The functions of which the answer must call one."""
        if self.tool_choice in ("auto", "none"):
            return None
        name = None if isinstance(self.tool_choice, str) else self.tool_choice.function.name
        if not (functions := [tool.function for tool in self.tools if name in (None, tool.function["name"])]):
            raise ValueError(f"tool_choice asks for {name or 'a tool'}, but tools has no such function")
        return functions


def _prompts(prompt: Any) -> Any:
    one = not isinstance(prompt, list) or (prompt and isinstance(prompt[0], int))
    return [prompt] if one else prompt


class Completion(Common):
    prompt: Annotated[_List[str | _List[Annotated[int, Field(ge=0)]]], BeforeValidator(_prompts)]
    max_tokens: int = Field(16, ge=-1)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    best_of: Literal[1] = 1

    @model_validator(mode="after")
    def _check(self) -> "Completion":
        if not 0 < (count := len(self.prompt) * self.n) <= MAX_ANSWERS:
            raise ValueError(f"prompt and n ask for {count} answers, but must ask for 1 to {MAX_ANSWERS}")
        return self


Kind = TypeVar("Kind", bound=Common)


def parse(kind: type[Kind], body: bytes) -> Kind:
    _check_values(body, "the body")
    try:
        return kind.model_validate(_load(body.removeprefix(b"\xef\xbb\xbf"), "the body"))
    except ValidationError as error:
        if error.error_count() > 1000:  # listing them would cost far more than the body
            raise ValueError(f"the body has {error.error_count()} unknown fields or wrong values") from None
        faults = []
        for fault in error.errors(include_input=False)[:3]:
            place = ".".join(map(str, fault["loc"])) or "the body"
            faults.append(f"{place}: {'not supported' if fault['type'] == 'extra_forbidden' else fault['msg']}")
        raise ValueError("; ".join(faults)) from None


def _load(data: bytes, name: str) -> Any:
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f"Invalid JSON in {name}: {error}") from None


def _check_values(data: bytes, name: str) -> None:
    """Counts commas and brackets outside strings, before anything is parsed."""
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if data.count(b'"') > 4 * MAX_VALUES or sum(map(b"".join(data.split(b'"')[::2]).count, b",[{")) > MAX_VALUES:
        raise ValueError(f"there are over {MAX_VALUES:,} JSON values in {name}, but there must be no more")
