"""A chat request, in OpenAI's form. Anthropic's is converted to it."""

from typing import Annotated, Literal

from pydantic import model_validator

from twostroke.router.api import limits
from twostroke.router.api.body import Schema
from twostroke.router.api.chat.tools import Tool, ToolCall, ToolChoice
from twostroke.router.api.protocol import GenerationRequest, JsonObject, PositiveCount, TopLogprobs, items


class TextPart(Schema):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _has_text(self) -> "TextPart":
        if self.text is None and self.refusal is None:
            raise ValueError("a text part needs its `text`")
        return self


class ChatMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], items(limits.CONTENT_PARTS)] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], items(limits.TOOLS)] | None = None
    tool_call_id: str | None = None


ChatMessages = Annotated[list[ChatMessage], items(limits.MESSAGES, 1)]


class TemplateOptions(Schema):
    tools: Annotated[list[Tool], items(limits.TOOLS)] | None = None
    chat_template_kwargs: JsonObject | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ChatRequest(GenerationRequest, TemplateOptions):
    messages: ChatMessages
    max_tokens: PositiveCount | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    return_draft_characters: bool | None = None
