"""The bodies of OpenAI's requests, with vLLM's additions."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from twostroke.router.api import limits


def _whole(value: Any) -> Any:
    """JSON doesn't tell 5 from 5.0, so both are integers."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _at_most(most: int, value: Any) -> Any:
    """pydantic would first check every entry of an object, and make an error of each."""
    if isinstance(value, dict) and len(value) > most:
        raise ValueError(f"at most {most} entries are allowed")
    return value


def items(most: int, fewest: int = 0) -> Any:
    return Field(min_length=fewest, max_length=most, fail_fast=True)


Count = Annotated[int, Field(ge=0, le=limits.TOKENS), BeforeValidator(_whole)]
PositiveCount = Annotated[int, Field(ge=1, le=limits.TOKENS), BeforeValidator(_whole)]
Choices = Annotated[int, Field(ge=1, le=limits.CHOICES), BeforeValidator(_whole)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS), BeforeValidator(_whole)]
TopK = Annotated[int, Field(ge=-1, le=limits.TOKENS), BeforeValidator(_whole)]
Temperature = Annotated[float, Field(ge=0, le=100)]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_LENGTH)]
CacheSalt = Annotated[str, Field(min_length=1, max_length=limits.CACHE_SALT_LENGTH)]
StopString = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
StopStrings = Annotated[list[StopString], items(limits.STOP_STRINGS)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Biases = Annotated[
    dict[str, Bias], Field(max_length=limits.LOGIT_BIAS), BeforeValidator(partial(_at_most, limits.LOGIT_BIAS))
]
Alternatives = Annotated[list[str], items(limits.GRAMMAR_CHOICES, 1)]
JsonObject = dict[str, Any]


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in _at_most(limits.FIELDS, value).items() if item is not None}


class StreamOptions(Schema):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Schema):
    schema_: JsonObject = Field(alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Schema):
    model_config = ConfigDict(extra="forbid")

    json_: JsonObject | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Alternatives | None = None


class GenerationRequest(Schema):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Choices | None = None
    best_of: Choices | None = None

    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    seed: Annotated[int, Field(ge=-(2**63), le=2**64 - 1), BeforeValidator(_whole)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Biases | None = None

    max_completion_tokens: PositiveCount | None = None
    min_tokens: Count | None = None
    stop: StopString | StopStrings | None = None
    stop_token_ids: Annotated[list[int], items(limits.STOP_TOKEN_IDS)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: Alternatives | None = None

    cache_salt: CacheSalt | None = None
    return_token_ids: bool | None = None
    draft_length: Annotated[int, Field(ge=0, le=limits.DRAFT_LENGTH), BeforeValidator(_whole)] | None = None


class CompletionRequest(GenerationRequest):
    prompt: (
        str
        | TokenIds
        | Annotated[list[str], items(limits.SEQUENCES)]
        | Annotated[list[TokenIds], items(limits.SEQUENCES)]
    )
    max_tokens: Count | None = None
    echo: bool | None = None
    logprobs: TopLogprobs | None = None


class TextPart(Schema):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _has_text(self) -> "TextPart":
        if self.text is None and self.refusal is None:
            raise ValueError("a text part needs its `text`")
        return self


class FunctionCall(Schema):
    name: Name
    arguments: str | JsonObject | None = None


class ToolCall(Schema):
    id: str | None = None
    function: FunctionCall


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], items(limits.CONTENT_PARTS)] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], items(limits.TOOLS)] | None = None
    tool_call_id: str | None = None


class Function(Schema):
    name: Name
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function


class NamedFunction(Schema):
    name: Name


class NamedToolChoice(Schema):
    type: Literal["function"] = "function"
    function: NamedFunction


Messages = Annotated[list[Message], items(limits.MESSAGES, 1)]


class TemplateOptions(Schema):
    tools: Annotated[list[Tool], items(limits.TOOLS)] | None = None
    chat_template_kwargs: JsonObject | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ChatRequest(GenerationRequest, TemplateOptions):
    messages: Messages
    max_tokens: PositiveCount | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None
    return_draft_characters: bool | None = None


class TokenizeRequest(TemplateOptions):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Schema):
    model: str | None = None
    tokens: TokenIds
