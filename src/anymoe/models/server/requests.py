"""What a chat request may hold. transformers' server checks little, and lets a request name files and code to load."""

import inspect
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Json, ValidationError, model_validator
from transformers import PreTrainedTokenizerBase

# A template's own variables are welcome; these would steer the function that runs it.
_NOT_VARIABLES = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages"}
_NOT_VARIABLES |= {"conversations", "load_audio_from_video"}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Text(_Strict):
    type: Literal["text"]
    text: str


class _Function(_Strict):
    name: str
    arguments: Json[dict[str, Any]]


class _ToolCall(_Strict):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Function


class _Tool(_Strict):
    type: Literal["function"]
    function: dict[str, Any]


def _parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(_Strict):
    """Other fields are dropped, since clients send whole replies back."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_Text] | None, BeforeValidator(_parts)] = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _settle(self) -> "_Message":
        if self.content is None and self.role != "assistant":
            raise ValueError("content is missing")
        self.role = "system" if self.role == "developer" else self.role  # most templates would drop it
        self.tool_calls = self.tool_calls or None
        return self


_Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)]


class Chat(_Strict):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    stream: bool | None = None
    stream_options: dict[str, bool | None] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[_Stops | None, BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, bool | int | float | str] | None = None
    # Only the values that change nothing.
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None
    # No bearing on the answer.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    parallel_tool_calls: Any = None

    def prompt(self) -> dict[str, Any]:
        """The fields from which transformers' handler renders the prompt."""
        variables = dict(self.chat_template_kwargs or {})
        if refused := variables.keys() & _NOT_VARIABLES:
            raise ValueError(f"chat_template_kwargs holds {min(refused)}, but must hold only the template's variables")
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
        fields = self.model_dump(include={"messages", "tools"}, exclude_none=True)
        tools = None if self.tool_choice == "none" else fields.get("tools") or None
        return {"messages": fields["messages"], "tools": tools, "chat_template_kwargs": variables}


def parse(body: bytes) -> Chat:
    try:
        return Chat.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        faults = []
        for fault in error.errors()[:3]:
            place = ".".join(map(str, fault["loc"])) or "the body"
            faults.append(f"{place}: {'not supported' if fault['type'] == 'extra_forbidden' else fault['msg']}")
        raise ValueError("; ".join(faults)) from error
