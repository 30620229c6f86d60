"""The tools that a request offers, its choice among them, and the calls in its history."""

from typing import Literal

from twostroke.router.api.body import Schema
from twostroke.router.api.protocol import JsonObject, Name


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


ToolChoice = Literal["none", "auto", "required"] | NamedToolChoice


class FunctionCall(Schema):
    name: Name
    arguments: str | JsonObject | None = None


class ToolCall(Schema):
    id: str | None = None
    function: FunctionCall
