"""The bodies of OpenAI's two routes for generation. A field is honoured, known to be harmless, or refused by name."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from torchless import InvalidArgumentError

_MAX_MESSAGES = 10_000
_MAX_ALTERNATIVES = 20

_Count = Annotated[int, Field(ge=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Alternatives = Annotated[int, Field(ge=0, le=_MAX_ALTERNATIVES)]
_StopString = Annotated[str, Field(max_length=256)]
_TokenIdText = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


def _unsupported(what: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{what} is not supported", "NotSupported")


def _whole_as_int(value: Any) -> Any:
    """Some languages write every number with a point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


class _Fields(BaseModel):
    """A null counts as a field that was left out."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    harmless: ClassVar[list[str]] = []
    """Fields that cannot change the answer, whatever their value."""
    unsupported: ClassVar[dict[str, list[Any]]] = {}
    """For each feature that the server lacks, the values that do not ask for it."""

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: _whole_as_int(value) for name, value in given.items() if value is not None}
        for name, value in given.items():
            if name in cls.unsupported:
                if value not in cls.unsupported[name]:
                    raise _unsupported(f"{name!r} other than 1" if 1 in cls.unsupported[name] else repr(name))
            elif name not in cls.model_fields and name not in cls.harmless:
                raise _unsupported(f"the field {name[:80]!r}")
        return given


class StreamOptions(_Fields):
    harmless = ["include_obfuscation"]
    unsupported = {"continuous_usage_stats": [False]}

    include_usage: bool = False


class Message(_Fields):
    harmless = ["annotations", "cache_control", "parsed", "refusal"]
    unsupported = {"tool_calls": [[]], "tool_call_id": [], "function_call": [], "audio": []}

    role: Literal["system", "developer", "user", "assistant"]
    content: str = Field(description="Text, or a list of parts of the type `text`.")
    name: str | None = None
    reasoning_content: str | None = None

    @field_validator("role", mode="before")
    @classmethod
    def _refuse_tools(cls, role: Any) -> Any:
        if role in ("tool", "function"):
            raise _unsupported(f"the role {role!r}")
        return role

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, str]])
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return "\n".join(map(_text_of, content)) if isinstance(content, list) else content

    def for_template(self) -> dict[str, str]:
        fields: dict[str, str] = self.model_dump(exclude_none=True)
        if self.role == "developer":  # OpenAI's newer word, which few templates know
            fields["role"] = "system"
        if self.reasoning_content is None:
            return fields
        return {"thinking": self.reasoning_content} | fields  # transformers gives it under both names


def _text_of(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise _unsupported(f"content of the type {kind[:80]!r}")
    raise ValueError('a part must look like {"type": "text", "text": "..."}')


class GenerationRequest(_Fields):
    """What both routes take. A setting that is left out comes from the model's `generation_config.json`."""

    harmless = (
        "user safety_identifier metadata store service_tier parallel_tool_calls prediction "
        "prompt_cache_key prompt_cache_options prompt_cache_retention"
    ).split()
    unsupported = {
        "n": [1],
        "best_of": [1],
        "echo": [False],
        "suffix": [""],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "audio": [],
        "moderation": [],
        "reasoning_effort": ["none"],
        "verbosity": ["medium"],
        "web_search_options": [],
    }

    model: str = Field(description="A module's handle.")
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = Field(None, description="It overrules `max_tokens`.")
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = Field(None, description="0 and -1 mean no limit.")
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[_TokenIdText, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    stop: list[_StopString] = Field([], max_length=16)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report beside each one, or None if no probabilities are wanted."""
        raise NotImplementedError


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1, max_length=_MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    chat_template_kwargs: dict[str, bool | int | float | str] = Field({}, max_length=32)

    @model_validator(mode="after")
    def _check_logprobs(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise InvalidArgumentError("'top_logprobs' needs \"logprobs\": true")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class CompletionRequest(GenerationRequest):
    prompt: str | Annotated[list[int], Field(fail_fast=True)] = Field(description="Text, or token ids.")
    logprobs: _Alternatives | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _only_prompt(cls, prompt: Any) -> Any:
        match prompt:
            case [str() | list() as only]:
                return only
            case [str() | list(), *_]:
                raise _unsupported("more than one 'prompt' in a request")
        return prompt

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _one_message(cls, prompt: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """pydantic would report a fault for each type that a prompt may have."""
        try:
            return validate(prompt)
        except ValidationError as error:
            raise InvalidArgumentError("'prompt' must be text, or a list of token ids") from error

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_as_none(cls, logprobs: Any) -> Any:
        """Some clients send a chat's default to this route too."""
        return None if logprobs is False else logprobs

    @property
    def alternatives(self) -> int | None:
        return self.logprobs
