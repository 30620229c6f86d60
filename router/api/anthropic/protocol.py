"""The body of Anthropic's Messages API."""

from typing import Annotated, Any, Literal

from pydantic import Field

from twostroke.router.api import limits
from twostroke.router.api.body import Part, RequestBody, Schema, Unsupported
from twostroke.router.api.chat.tools import Callers
from twostroke.router.api.protocol import (
    CacheSalt,
    Count,
    JsonObject,
    Name,
    Priority,
    Probability,
    Seed,
    StopStrings,
    Temperature,
    TopK,
    items,
)


class TextBlock(Part):
    type: Literal["text"]
    text: str


Texts = str | Annotated[list[TextBlock], items(limits.CONTENT_PARTS)]


class ImageBlock(Part):
    type: Literal["image"]


class Citations(Schema):
    enabled: Unsupported = None


class TextSource(Part):
    type: Literal["text"]
    data: str


class ContentSource(Part):
    type: Literal["content"]
    content: Texts


class FileSource(Part):
    type: Literal["base64", "url", "file"]


class DocumentBlock(Part):
    type: Literal["document"]
    source: Annotated[TextSource | ContentSource, Field(discriminator="type")]
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None


class ReturnedDocumentBlock(DocumentBlock):
    source: Annotated[TextSource | ContentSource | FileSource, Field(discriminator="type")]  # type: ignore[assignment]


class SearchResultBlock(Part):
    type: Literal["search_result"]
    source: str
    title: str
    content: Texts
    citations: Citations | None = None


class ToolReferenceBlock(Part):
    type: Literal["tool_reference"]
    tool_name: Name


# An agent can't help what its tools return, and a refusal would end its session. So images and files are taken here.
ReturnedBlock = Annotated[
    TextBlock | ImageBlock | ReturnedDocumentBlock | SearchResultBlock | ToolReferenceBlock, Field(discriminator="type")
]


class ThinkingBlock(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str | None = None
    signature: str | None = None


class ToolUseBlock(Part):
    type: Literal["tool_use"]
    id: str
    name: Name
    input: JsonObject


class ToolResultBlock(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Annotated[list[ReturnedBlock], items(limits.CONTENT_PARTS)] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None


Block = Annotated[
    TextBlock | DocumentBlock | SearchResultBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
]


class MessageParam(Schema):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], items(limits.CONTENT_PARTS)] | None = None  # only a system turn may have none
    clear_at: Literal["next_user_message", "never"] | None = None


class CustomTool(Schema):
    type: Literal["custom"] | None = None
    name: Name
    description: str | None = None
    input_schema: JsonObject
    input_examples: Annotated[list[JsonObject], items(limits.CONTENT_PARTS)] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: Callers | None = None


class ToolUseChoice(Schema):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Schema):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None


class OutputFormat(Schema):
    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")


class OutputConfig(Schema):
    format: OutputFormat | None = None


class Conversation(RequestBody):
    messages: Annotated[list[MessageParam], items(limits.MESSAGES, 1)]
    system: Texts | None = None
    tools: Annotated[list[CustomTool], items(limits.TOOLS)] | None = None
    tool_choice: ToolUseChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: JsonObject | None = None


class CountTokensRequest(Conversation):
    compaction: Any = None  # the count is that of the messages as they were sent


class MessagesRequest(Conversation):
    max_tokens: Count  # 0 only fills the prefix cache
    stream: bool | None = None
    stop_sequences: StopStrings | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    seed: Seed | None = None
    cache_salt: CacheSalt | None = None
    priority: Priority | None = None
