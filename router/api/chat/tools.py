"""The tools that a request offers, its choice among them, and the calls in its history.

Models know only functions. So a custom tool, whose input is free text, is to them a function of one string.
"""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Discriminator, Tag

from twostroke.router.api import limits
from twostroke.router.api.body import Schema
from twostroke.router.api.protocol import JsonObject, Name, items

CUSTOM_ARGUMENT = "input"


def _by_type(*types: str) -> Discriminator:
    """Picks a union's member by its `type`, which a function may leave out."""

    def tag(value: Any) -> str:
        given = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
        return f"type {given or 'function'}"  # unlike any field's name, so that an error's path can leave it out

    message = f"its type must be one of {', '.join(types)}"
    return Discriminator(tag, custom_error_type="unknown_tag", custom_error_message=message)


def _model_may_call(callers: list[str]) -> list[str]:
    if callers and "direct" not in callers:
        raise ValueError("must include 'direct', since no code is executed here")
    return callers


Callers = Annotated[list[str], items(limits.FIELDS), AfterValidator(_model_may_call)]


class Function(Schema):
    name: Name
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function

    def definition(self) -> JsonObject:
        """As a chat template reads it."""
        return self.model_dump(exclude_none=True)


class InputGrammar(Schema):
    syntax: Literal["lark", "regex", "gbnf", "ebnf"]
    definition: str


class TextFormat(Schema):
    type: Literal["text"]


class GrammarFormat(Schema):
    type: Literal["grammar"]
    grammar: InputGrammar


_Format = Annotated[TextFormat, Tag("type text")] | Annotated[GrammarFormat, Tag("type grammar")]


class Custom(Schema):
    name: Name
    description: str | None = None
    format: Annotated[_Format, _by_type("text", "grammar")] | None = None


class CustomTool(Schema):
    type: Literal["custom"]
    custom: Custom

    @property
    def grammar(self) -> InputGrammar | None:
        return self.custom.format.grammar if isinstance(self.custom.format, GrammarFormat) else None

    @property
    def function(self) -> Function:
        meaning = "The tool's whole input, as plain text."
        if grammar := self.grammar:
            meaning += f" It must match this {grammar.syntax} grammar:\n{grammar.definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_ARGUMENT: {"type": "string", "description": meaning}},
            "required": [CUSTOM_ARGUMENT],
        }
        return Function(name=self.custom.name, description=self.custom.description, parameters=parameters)

    def definition(self) -> JsonObject:
        return Tool(function=self.function).definition()


_Custom, _Function = Tag("type custom"), Tag("type function")
AnyTool = Annotated[Annotated[Tool, _Function] | Annotated[CustomTool, _Custom], _by_type("function", "custom")]


class NamedFunction(Schema):
    name: Name


class NamedToolChoice(Schema):
    type: Literal["function"] = "function"
    function: NamedFunction


class NamedCustomToolChoice(Schema):
    type: Literal["custom"]
    custom: NamedFunction

    @property
    def function(self) -> NamedFunction:
        return self.custom


_Named = Annotated[NamedToolChoice, _Function] | Annotated[NamedCustomToolChoice, _Custom]


class AllowedTools(Schema):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Annotated[_Named, _by_type("function", "custom")]], items(limits.TOOLS)]


class AllowedToolsChoice(Schema):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


_Allowed = Annotated[AllowedToolsChoice, Tag("type allowed_tools")]
ToolChoice = (
    Annotated[_Named | _Allowed, _by_type("function", "custom", "allowed_tools")] | Literal["none", "auto", "required"]
)


class FunctionCall(Schema):
    name: Name
    arguments: str | JsonObject | None = None


class ToolCall(Schema):
    id: str | None = None
    function: FunctionCall


class CustomCall(Schema):
    name: Name
    input: str


class CustomToolCall(Schema):
    type: Literal["custom"]
    id: str | None = None
    custom: CustomCall

    @property
    def function(self) -> FunctionCall:
        return FunctionCall(name=self.custom.name, arguments={CUSTOM_ARGUMENT: self.custom.input})


AnyToolCall = ToolCall | CustomToolCall
