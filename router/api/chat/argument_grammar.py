"""The grammar of a call's arguments, in the format's own notation as far as that can hold them to their schema.

Beyond that they are JSON, which every reader takes too.
"""

import contextlib
import re
from typing import Any, NamedTuple

from twostroke.router.api.chat import element_arguments as elements
from twostroke.router.api.chat.argument_types import STRINGS, Shape, referent
from twostroke.router.api.chat.braced_arguments import BARE_KEY, QUOTE, Braces
from twostroke.router.api.chat.call_format import INPUT_END, INPUT_START, NAME, Notation
from twostroke.router.api.chat.grammar_rules import Rules, any_of, text_without
from twostroke.router.api.chat.json_arguments import dump
from twostroke.router.api.chat.tagged_arguments import KEY, Tags
from twostroke.router.api.chat.tools import AnyTool, CustomTool, Function
from twostroke.router.api.grammar import grammar_rule, json_rule, quote, regex_rule

_NOTES = frozenset({"title", "description", "default", "examples", "$schema", "$comment"})
_DEFINITIONS = ("$defs", "definitions")
_OUTER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_COPIED_DEFINITIONS = 2**15  # characters, for the arguments of one tool
_NESTED_VALUES, _DEPTH, _COUNTED_ITEMS = 1000, 6, 100  # references can make a small schema any size


def arguments_rule(rules: Rules, notation: Notation | None, tool: AnyTool) -> str:
    """For a call that the model chose to make: only a strict tool's schema is enforced."""
    function, checked = tool.function, tool.function.strict or isinstance(tool, CustomTool)
    if notation is None:
        return json_arguments_rule(function) if checked else rules.add("arguments_any", json_rule({"type": "object"}))
    writer: _Tagged | _Braced | _Nested
    if isinstance(notation, Tags):
        writer = _Tagged(rules, notation)
    else:
        writer = _Braced(rules, notation) if isinstance(notation, Braces) else _Nested(rules)
    if not checked:
        return rules.add("arguments_any", writer.any_arguments())
    with contextlib.suppress(_Unfit):
        return writer.arguments(_Schema(function)) or '""'
    return json_arguments_rule(function)


def json_arguments_rule(function: Function) -> str:
    return json_rule(_parameters(function), strict=bool(function.strict), where=_where(function))


def custom_input_rule(tool: AnyTool) -> str | None:
    """The input of a tool that has a grammar. That may take in the closing mark, so the reply can end without."""
    if not isinstance(tool, CustomTool) or tool.grammar is None:
        return None
    definition, syntax, where = tool.grammar.definition, tool.grammar.syntax, _where(tool.function)
    rule = regex_rule(definition) if syntax == "regex" else grammar_rule("tools", definition, syntax, where)
    return f"{quote(INPUT_START)} {rule} {quote(INPUT_END)}?"


class _Unfit(Exception):
    """The notation can't hold the arguments to their schema."""


class _Member(NamedTuple):
    key: str
    schema: Any
    needed: bool


class _Schema:
    """Takes a tool's schema apart, wherever it asks for no more than the types of its parts."""

    def __init__(self, function: Function) -> None:
        self.root, self._where = _parameters(function), _where(function)
        self.kinds = Shape.of(self.root).kinds_of
        self._definitions = {keyword: self.root[keyword] for keyword in _DEFINITIONS if keyword in self.root}
        self._size, self._room, self._values = len(dump(self._definitions)), _COPIED_DEFINITIONS, 0

    def arguments(self) -> list[_Member]:
        members = self.members(self.root)
        if members is None or _OUTER_REFERENCE.search(dump(self.root)):
            raise _Unfit
        return members

    def json(self, schema: Any) -> str:
        refers = '"$ref"' in dump(schema)
        self._room -= self._size * refers
        if self._room < 0 or not isinstance(schema, dict):
            raise _Unfit
        return json_rule(schema | self._definitions if refers else schema, where=self._where)

    def words(self, schema: Any) -> tuple[list[str | None], bool] | None:
        """What a string may be, with None for any text, and whether it may be null instead."""
        words = _bare_words(schema, self.root) if self.kinds(schema) & STRINGS else None
        if words is None:
            return None
        nullable = "null" in words and "null" in self.kinds(schema)
        return [word for word in words if not (nullable and word == "null")], nullable

    def opened(self, schema: Any, depth: int) -> dict[str, Any]:
        """A nested value's keywords, behind any bare reference. None of them, if it is too deep to take apart."""
        self._values += 1
        if self._values > _NESTED_VALUES:
            raise _Unfit
        if isinstance(schema, dict) and schema.keys() - _NOTES == {"$ref"}:
            schema = referent(schema, self.root)
        fits = isinstance(schema, dict) and depth <= _DEPTH
        return {keyword: schema[keyword] for keyword in schema.keys() - _NOTES} if fits else {}

    def members(self, schema: dict[str, Any]) -> list[_Member] | None:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        known = {*_NOTES, *_DEFINITIONS, "type", "properties", "required", "additionalProperties"}
        if not (schema.keys() <= known and schema.get("type") == "object" and isinstance(properties, dict)):
            return None
        if not (isinstance(required, list) and all(isinstance(key, str) and key in properties for key in required)):
            return None
        if not properties and schema.get("additionalProperties") is not False:
            return None
        needed = set(required)
        return [_Member(key, value, key in needed) for key, value in properties.items()]

    def counts(self, schema: dict[str, Any]) -> tuple[int, int | None] | None:
        """The fewest and the most items of a plain list."""
        if schema.keys() - {"minItems", "maxItems"} != {"type", "items"} or schema["type"] != "array":
            return None
        low, high = schema.get("minItems", 0), schema.get("maxItems", _COUNTED_ITEMS)
        if not (type(low) is type(high) is int and 0 <= low <= high and 0 < high <= _COUNTED_ITEMS):
            return None
        return low, schema.get("maxItems")

    def beside_null(self, schema: dict[str, Any]) -> Any:
        """The other option, if the schema is a union with null."""
        options, null = schema.get("anyOf"), {"type": "null"}
        if schema.keys() != {"anyOf"} or not isinstance(options, list) or len(options) != 2 or null not in options:
            return None
        return options[1 - options.index(null)]


class _Tagged:
    def __init__(self, rules: Rules, tags: Tags) -> None:
        self._rules, self._tags = rules, tags
        self._blank = r'"\n"? ' * (tags.keys == "typed")  # DSML has an empty line for no arguments

    def any_arguments(self) -> str:
        start, end = self._rules.text(self._tags.key_start), self._rules.text(self._tags.after_key)
        return rf'{self._blank}({start} /[^<>\n]+/ {end} {self._string()} "\n"?)*'

    def arguments(self, tool: _Schema) -> str:
        members = (rf'({self._member(tool, each)} "\n"?)' + "?" * (not each.needed) for each in tool.arguments())
        return self._blank + " ".join(members)

    def _member(self, tool: _Schema, member: _Member) -> str:
        text, tags, (key, schema, _) = self._rules.text, self._tags, member
        typed, kinds, end = tags.keys == "typed", tool.kinds(schema), tags.padding + tags.value_end
        if not (KEY.fullmatch(key) and tags.parse_key(key)[0] == key and (kinds or typed)):
            raise _Unfit
        as_string, as_json = (text(tags.opening(NAME, is_string), key) for is_string in (True, False))
        if (found := tool.words(schema)) is None:
            if kinds & STRINGS and not typed:
                raise _Unfit
            return f"{as_json} {text(tags.padding)} {tool.json(schema)} {text(end)}"
        words, nullable = found
        if nullable and not typed:
            words.append("null")
        value = self._string() if None in words else text(tags.padding + NAME + end, *map(str, words))
        return any_of([f"{as_string} {value}", *[f"{as_json} {text('null' + end)}"] * (nullable and typed)])

    def _string(self) -> str:
        self._rules.add("ARGUMENT", text_without((self._tags.key_start, self._tags.value_end)))
        return self._rules.up_to(self._tags.value_end, "ARGUMENT", "arguments_string")


class _Braced:
    def __init__(self, rules: Rules, braces: Braces) -> None:
        self._rules, self._braces = rules, braces

    def any_arguments(self) -> str:
        scalar = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false|null/"
        member = self._rules.add("any_member", f'/{BARE_KEY.pattern}/ ":" any_value')
        self._rules.add("any_value", f'{scalar} | {self._string()} | arguments_any | "[" any_items? "]"')
        self._rules.add("any_items", 'any_value ("," any_value)*')
        return f'"{{" ({member} ("," {member})*)? "}}"'

    def arguments(self, tool: _Schema) -> str:
        return self._object(tool, tool.arguments(), 0)

    def _object(self, tool: _Schema, members: list[_Member], depth: int) -> str:
        """Keys are sorted, as Gemma's template has them. From the back: what may come first, and what later."""
        first, later = "", ""
        for key, schema, needed in sorted(members, key=lambda member: member.key.lower())[::-1]:
            value = self._value(tool, schema, depth + 1)
            member = self._rules.named(f"{quote(self._braces.key(key) + ':')} {value}")
            first = self._rules.named(f"{member} {later}" + ("" if needed else f""" | {first or '""'}"""))
            later = self._rules.named(f'("," {member}){"" if needed else "?"} {later}')
        return f'"{{" {first} "}}"'

    def _value(self, tool: _Schema, schema: Any, depth: int) -> str:
        opened = tool.opened(schema, depth)
        if found := tool.words(schema):
            words, nullable = found
            string = self._string() if None in words else self._rules.text(QUOTE + NAME + QUOTE, *map(str, words))
            return any_of([string, *['"null"'] * nullable])
        if other := tool.beside_null(opened):
            return any_of([self._value(tool, other, depth + 1), '"null"'])
        if (members := tool.members(opened)) is not None:
            return self._object(tool, members, depth)
        if (counts := tool.counts(opened)) is None:
            return tool.json(schema)
        (low, high), item = counts, self._rules.named(self._value(tool, opened["items"], depth + 1))
        rest = _repeated(f'"," {item}', max(low - 1, 0), high and high - 1)
        return f'"[" ({item} {rest}){"" if low else "?"} "]"'

    def _string(self) -> str:
        self._rules.add("ARGUMENT", text_without((QUOTE,)))
        return f"{self._rules.literal(QUOTE)} {self._rules.up_to(QUOTE, 'ARGUMENT', 'arguments_string')}"


class _Nested:
    """For `Elements`. Each tag is one lexeme, since the lexer can't go back from a tag that only starts alike."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def any_arguments(self) -> str:
        name = r"/[^<>\x2f=\s]+/"
        opening, closing = (self._rules.literal(elements.NAMESPACE + start) for start in ("<", "</"))
        children = f'"<" any_element ({opening} any_element)* {closing}'
        self._rules.add("any_element", f'{name} ">" {self._text()} ("</" | {children}) {name} ">"')
        return f"({opening} any_element)*"

    def arguments(self, tool: _Schema) -> str:
        return self._members(tool, tool.arguments(), 0)

    def _members(self, tool: _Schema, members: list[_Member], depth: int) -> str:
        return " ".join(
            f"({self._element(tool, key, part, depth)}){'' if needed else '?'}" for key, part, needed in members
        )

    def _element(self, tool: _Schema, name: str, schema: Any, depth: int) -> str:
        if not elements.TAG_NAME.fullmatch(name):
            raise _Unfit
        content = self._content(tool, schema, elements.closing(name), depth + 1)
        return f"{self._rules.literal(elements.opening(name))} {content}"

    def _content(self, tool: _Schema, schema: Any, closing: str, depth: int) -> str:
        """With the closing tag."""
        opened, end = tool.opened(schema, depth), self._rules.literal(closing)
        if tool.kinds(schema) & STRINGS:
            if (found := tool.words(schema)) is None:
                raise _Unfit
            words, nullable = found
            if None in words:
                return f"{self._text()} {self._rules.literal(closing.removeprefix(elements.NAMESPACE))}"
            return f"{self._rules.text(NAME, *map(str, words), *['null'] * nullable)} {end}"
        if other := tool.beside_null(opened):
            return any_of([self._content(tool, other, closing, depth + 1), f'"null" {end}'])
        if (members := tool.members(opened)) is not None:
            return f"{self._members(tool, members, depth)} {end}"
        if (counts := tool.counts(opened)) is None:
            return f"{tool.json(schema)} {end}"
        return f"{_repeated(self._element(tool, elements.ITEM, opened['items'], depth), *counts)} {end}"

    def _text(self) -> str:
        self._rules.add("ARGUMENT", text_without((elements.NAMESPACE,)))
        return self._rules.up_to(elements.NAMESPACE, "ARGUMENT", "arguments_string")


def _repeated(rule: str, low: int, high: int | None) -> str:
    return "" if high == 0 else f"({rule}){{{low},{high or ''}}}"


def _parameters(function: Function) -> dict[str, Any]:
    return {"type": "object"} | (function.parameters or {"additionalProperties": False})


def _where(function: Function) -> str:
    return f"tool {function.name!r}"


def _bare_words(schema: Any, root: dict[str, Any], depth: int = 0) -> list[str | None] | None:
    """What a string argument may be, with None for any text. No list if its schema asks for more than that."""
    if not isinstance(schema, dict) or depth > 2:
        return None
    keywords, stated = schema.keys() - _NOTES, schema.get("type", ["string", "null"])
    types = stated if isinstance(stated, list) else [stated]
    if keywords == {"$ref"}:
        return _bare_words(referent(schema, root), root, depth + 1)
    if keywords == {"anyOf"} and isinstance(schema["anyOf"], list) and len(schema["anyOf"]) == 2:
        first, second = (_bare_words(member, root, depth + 1) for member in schema["anyOf"])
        return first + second if first and second else None
    if not all(kind in ("string", "null") for kind in types):
        return None
    if keywords == {"type"}:
        return [None if kind == "string" else "null" for kind in types]
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if keywords - {"type"} not in ({"const"}, {"enum"}) or not isinstance(listed, list) or not listed:
        return None
    plain = all(
        "null" in types if word is None else "string" in types and isinstance(word, str) and KEY.fullmatch(word)
        for word in listed
    )
    return ["null" if word is None else word for word in listed] if plain else None
