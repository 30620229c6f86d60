"""The body of a request to the Responses API."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from twostroke.router.api import limits
from twostroke.router.api.body import Part, RequestBody, Schema, Unsupported, at_most
from twostroke.router.api.chat.protocol import ReasoningEffort
from twostroke.router.api.chat.tools import Callers, Function, InputGrammar, TextFormat
from twostroke.router.api.protocol import JsonObject, Name, PositiveCount, SamplingFields, items
from twostroke.router.api.store.backend import Section

RESPONSE_ID = re.compile("resp_[0-9a-f]{1,64}")  # no store is asked for any other
ItemId = Annotated[str, Field(max_length=limits.NAME_LENGTH)]
ItemStatus = Literal["in_progress", "completed", "incomplete"]


def response_id_of(item_id: str) -> str:
    """An output item's id is KIND_RESPONSE_INDEX, so that a store needs no index of items."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class InputText(Part):
    type: Literal["input_text", "output_text", "text"]
    text: str


class Refusal(Part):
    type: Literal["refusal"]
    refusal: str


class Media(Part):
    type: Literal["input_image", "input_file", "input_audio"]


class ReasoningText(Part):
    type: Literal["reasoning_text", "text"]
    text: str


class Flat(Schema):
    """A chat request nests its fields under the name of its type, which is an easy mistake to make here."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_nested(cls, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(kind := value.get("type"), str) and isinstance(value.get(kind), dict):
            raise ValueError("that is the form of a chat request; here its fields lie beside `type`")
        return value


class BaseTool(Flat):
    name: Name
    description: str | None = None
    allowed_callers: Callers | None = None


class FunctionTool(BaseTool, Function):
    type: Literal["function"]


class InputFormat(Flat, InputGrammar):
    type: Literal["grammar"]


class FreeformTool(BaseTool):
    type: Literal["custom"]
    format: Annotated[TextFormat | InputFormat, Field(discriminator="type")] | None = None


class Namespace(Schema):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Annotated[list[Annotated[FunctionTool | FreeformTool, Field(discriminator="type")]], items(limits.TOOLS)]


class SkippedTool(Part):
    """Agents offer these unasked, and do without them. An answer depends on the other hosted tools: they get a 400."""

    type: Literal[
        "web_search", "web_search_2025_08_26", "web_search_preview", "web_search_preview_2025_03_11",
        "image_generation", "tool_search",
    ]  # fmt: skip


OfferedTool = FunctionTool | FreeformTool | Namespace | SkippedTool
OfferedTools = Annotated[list[Annotated[OfferedTool, Field(discriminator="type")]], items(limits.TOOLS)]


class ChosenTool(Flat):
    type: Literal["function", "custom"]
    name: Name
    namespace: Name | None = None


class ChosenTools(Flat):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ChosenTool], items(limits.TOOLS)]


class BaseItem(Schema):
    id: ItemId | None = None
    status: ItemStatus | None = None


MessagePart = Annotated[InputText | Refusal, Field(discriminator="type")]
# An agent can't help what its tools return, and a refusal would end its session. So media are taken here.
ReturnedPart = Annotated[InputText | Media, Field(discriminator="type")]


class MessageItem(BaseItem):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[MessagePart], items(limits.CONTENT_PARTS)]


class ReasoningItem(BaseItem):
    type: Literal["reasoning"]
    content: Annotated[list[ReasoningText], items(limits.CONTENT_PARTS)] | None = None


class CallItem(BaseItem):
    call_id: str
    name: Name
    namespace: Name | None = None


class FunctionCallItem(CallItem):
    type: Literal["function_call"]
    arguments: str


class CustomCallItem(CallItem):
    type: Literal["custom_tool_call"]
    input: str


class ResultItem(BaseItem):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: str | Annotated[list[ReturnedPart], items(limits.CONTENT_PARTS)]


class ToolsItem(BaseItem):
    type: Literal["additional_tools"]
    role: Literal["developer"] = "developer"
    tools: OfferedTools


class ItemReference(Schema):
    type: Literal["item_reference"] = "item_reference"
    id: ItemId


def _item_type(item: Any) -> str:
    """Messages and references may leave theirs out. A tag is unlike any field's name, so an error's path omits it."""
    fields = item if isinstance(item, dict) else getattr(item, "__dict__", {})
    kind = fields.get("type") or ("item_reference" if "id" in fields and "role" not in fields else "message")
    return f"type {kind}".replace("custom_tool_call_output", "function_call_output")


def _refuse_compaction(item: Any) -> Any:
    """Codex shows this to its user, whose session has just outgrown the context."""
    if isinstance(item, dict) and item.get("type") in ("compaction", "compaction_trigger"):
        raise ValueError(
            "compaction by the server is not supported. Codex compacts by itself under a `model_provider` of its own, "
            "in place of `openai_base_url`: see docs/agents.md"
        )
    return item


_ITEM_TYPES = (
    "its type must be one of message, reasoning, function_call, function_call_output, custom_tool_call, "
    "custom_tool_call_output, additional_tools, item_reference"
)
Item = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | ResultItem | ToolsItem
InputItem = Annotated[
    Annotated[MessageItem, Tag("type message")]
    | Annotated[ReasoningItem, Tag("type reasoning")]
    | Annotated[FunctionCallItem, Tag("type function_call")]
    | Annotated[CustomCallItem, Tag("type custom_tool_call")]
    | Annotated[ResultItem, Tag("type function_call_output")]
    | Annotated[ToolsItem, Tag("type additional_tools")]
    | Annotated[ItemReference, Tag("type item_reference")],
    Discriminator(_item_type, custom_error_type="unknown_tag", custom_error_message=_ITEM_TYPES),
    BeforeValidator(_refuse_compaction),
]
InputItems = Annotated[list[InputItem], items(limits.ITEMS)]


class PlainFormat(Schema):
    type: Literal["text", "json_object"]


class SchemaFormat(Flat):
    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None
    schema_: JsonObject = Field(alias="schema")
    strict: bool | None = None


class TextOptions(Schema):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")


class ReasoningOptions(Schema):
    effort: ReasoningEffort | None = None


class CacheOptions(Schema):
    prewarm: bool | None = None


_HINTS = (
    "access_programs", "background_options", "client_metadata", "image", "max_tool_calls", "personality",
    "stream_options", "storage_routing",
)  # fmt: skip


class InputTokensRequest(RequestBody):
    harmless = RequestBody.harmless.union(_HINTS)

    input: str | InputItems | None = None
    instructions: str | None = None
    previous_response_id: ItemId | None = None
    tools: OfferedTools | None = None
    tool_choice: (
        Annotated[ChosenTool | ChosenTools, Field(discriminator="type")] | Literal["none", "auto", "required"]
    ) = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: JsonObject | None = None

    conversation: Unsupported = None
    prompt: Unsupported = None
    # The names that these have in a chat request. Taken as unknown, they would be ignored.
    messages: Unsupported = None
    reasoning_effort: Unsupported = None
    response_format: Unsupported = None

    @property
    def input_items(self) -> list[Item | ItemReference]:
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input or []

    def references(self) -> dict[str, tuple[Section, ...]]:
        ids = (response_id_of(item.id) for item in self.input_items if isinstance(item, ItemReference))
        wanted: dict[str, tuple[Section, ...]] = dict.fromkeys(ids, ("output",))
        if self.previous_response_id:
            wanted[self.previous_response_id] = "input", "output"
        return {id: sections for id, sections in wanted.items() if RESPONSE_ID.fullmatch(id)}

    def skipped(self) -> Iterator[str]:
        declared = (tool for item in self.input_items if isinstance(item, ToolsItem) for tool in item.tools)
        tools = (*(self.tools or ()), *declared)
        yield from dict.fromkeys(f"tools.{tool.type}" for tool in tools if isinstance(tool, SkippedTool))


class ResponsesRequest(InputTokensRequest, SamplingFields):
    max_output_tokens: PositiveCount | None = None
    store: bool = True
    background: bool = False
    metadata: Annotated[dict[str, str], BeforeValidator(partial(at_most, limits.FIELDS))] | None = None
    include: Annotated[list[str], items(limits.FIELDS)] | None = None
    prompt_cache_options: CacheOptions = CacheOptions()

    n: Literal[1] | None = None
    max_tokens: Unsupported = None
    max_completion_tokens: Unsupported = None
    enable_response_messages: Unsupported = None
    previous_input_messages: Unsupported = None
