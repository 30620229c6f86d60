"""A chat request, in OpenAI's form. Those of the Responses API and of Anthropic's are converted to it."""

from typing import Annotated, Literal

from pydantic import AfterValidator, model_validator

from twostroke.router.api import limits
from twostroke.router.api.body import Part, Schema, Unsupported
from twostroke.router.api.chat.tools import (
    AnyTool,
    AnyToolCall,
    Function,
    FunctionCall,
    NamedFunction,
    NamedToolChoice,
    Tool,
    ToolCall,
    ToolChoice,
)
from twostroke.router.api.errors import invalid
from twostroke.router.api.protocol import Count, GenerationRequest, JsonObject, PositiveCount, TopLogprobs, items

# In a tool's result, these stand for what is not text.
UNSEEN_IMAGE = "[An image, which this model can't see]"
UNREAD_FILE = "[A file, which this model can't read]"

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class TextPart(Part):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str | None = None
    refusal: str | None = None


class ChatMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Annotated[list[TextPart], items(limits.CONTENT_PARTS)] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[AnyToolCall], items(limits.TOOLS)] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    function_call: FunctionCall | None = None
    audio: Unsupported = None
    tools: Unsupported = None
    task: Unsupported = None


def _as_templates_read_them(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Templates know no `refusal`, nor the forms that tool calls and their results have replaced."""
    call_id = None
    for index, message in enumerate(messages):
        for position, part in enumerate(message.content if isinstance(message.content, list) else ()):
            if part.text is None and part.refusal is None:
                raise invalid(f"messages[{index}].content[{position}]", "a text part needs its `text`")
        if message.refusal:
            if isinstance(message.content, list):
                message.content.append(TextPart(type="text", text=message.refusal))
            else:
                message.content = "\n".join(filter(None, (message.content, message.refusal)))
        if message.function_call:
            call_id = f"call_{index}"
            message.tool_calls = [*(message.tool_calls or ()), ToolCall(id=call_id, function=message.function_call)]
        if message.role == "function":
            message.role, message.content = "tool", message.content or ""
            message.tool_call_id = message.tool_call_id or call_id or f"call_{index}"
    return messages


ChatMessages = Annotated[list[ChatMessage], items(limits.MESSAGES, 1), AfterValidator(_as_templates_read_them)]


class TemplateOptions(Schema):
    tools: Annotated[list[AnyTool], items(limits.TOOLS)] | None = None
    chat_template_kwargs: JsonObject | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: ReasoningEffort | None = None


class ChatRequest(GenerationRequest, TemplateOptions):
    messages: ChatMessages
    max_tokens: PositiveCount | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    functions: Annotated[list[Function], items(limits.TOOLS)] | None = None
    function_call: Literal["none", "auto"] | NamedFunction | None = None
    return_draft_characters: bool | None = None

    @model_validator(mode="after")
    def _functions_as_tools(self) -> "ChatRequest":
        """The older form of `tools` and `tool_choice`, which allows one call a turn."""
        choice = self.function_call
        if isinstance(choice, NamedFunction) and choice.name not in (item.name for item in self.functions or ()):
            raise invalid("function_call", f"{choice.name!r} is not among the functions")
        if self.functions:
            if self.tools:
                raise invalid("functions", "can't be combined with tools")
            self.tools = [Tool(function=function) for function in self.functions]
            named = NamedToolChoice(function=choice) if isinstance(choice, NamedFunction) else choice
            self.tool_choice, self.parallel_tool_calls = named or self.tool_choice, False
        return self


class ConvertedChatRequest(ChatRequest):
    max_tokens: Count | None = None  # 0 only fills the prefix cache
