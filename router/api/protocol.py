"""The fields that every request to generate has: OpenAI's, with vLLM's additions."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from twostroke.router.api import limits
from twostroke.router.api.body import RequestBody, Schema, Unsupported, at_most, whole_number


def items(most: int, fewest: int = 0) -> Any:
    return Field(min_length=fewest, max_length=most, fail_fast=True)


Count = Annotated[int, Field(ge=0, le=limits.TOKENS), BeforeValidator(whole_number)]
PositiveCount = Annotated[int, Field(ge=1, le=limits.TOKENS), BeforeValidator(whole_number)]
ChoiceCount = Annotated[int, Field(ge=1, le=limits.CHOICES), BeforeValidator(whole_number)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS), BeforeValidator(whole_number)]
TopK = Annotated[int, Field(ge=-1, le=limits.TOKENS), BeforeValidator(whole_number)]
Seed = Annotated[int, Field(ge=-(2**63), le=2**64 - 1), BeforeValidator(whole_number)]
Priority = Annotated[int, Field(ge=-(2**63), le=2**63 - 1), BeforeValidator(whole_number)]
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
    dict[str, Bias], Field(max_length=limits.LOGIT_BIAS), BeforeValidator(partial(at_most, limits.LOGIT_BIAS))
]
Alternatives = Annotated[list[str], items(limits.GRAMMAR_CHOICES, 1)]
JsonObject = dict[str, Any]


class StreamOptions(Schema):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Schema):
    schema_: JsonObject | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: JsonObject | None = Field(None, alias="schema")  # llama.cpp's place for it, beside `json_object`


class StructuredOutputs(Schema):
    model_config = ConfigDict(extra="forbid")

    json_: JsonObject | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Alternatives | None = None
    grammar: str | None = None
    disable_any_whitespace: bool | None = None  # JSON never has free white space here
    disable_fallback: bool | None = None  # and there is one backend
    disable_additional_properties: Unsupported = None
    structural_tag: Unsupported = None
    whitespace_pattern: Unsupported = None


class SamplingFields(Schema):
    """Those that the Responses API has too, under the same names."""

    stream: bool | None = None

    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    seed: Seed | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Biases | None = None

    min_tokens: Count | None = None
    stop: StopString | StopStrings | None = None
    stop_token_ids: Annotated[list[int], items(limits.STOP_TOKEN_IDS)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: Alternatives | None = None
    guided_grammar: str | None = None

    cache_salt: CacheSalt | None = None
    priority: Priority | None = None
    draft_length: Annotated[int, Field(ge=0, le=limits.DRAFT_LENGTH), BeforeValidator(whole_number)] | None = None


class GenerationRequest(RequestBody, SamplingFields):
    stream_options: StreamOptions | None = None
    n: ChoiceCount | None = None
    best_of: ChoiceCount | None = None
    max_completion_tokens: PositiveCount | None = None
    add_special_tokens: bool | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool | None = None
