"""Grammars for tool calls: calls alone, or free text in which a call, once begun, is one that may be made."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from tokenizers import Tokenizer

from twostroke.router.api.chat.json_arguments import dump
from twostroke.router.api.chat.tagged_arguments import KEY, STRINGS, Tags, argument_kinds, referent
from twostroke.router.api.chat.tool_formats import INPUT_END, INPUT_START, MARK, NAME, Frame, ToolFormat
from twostroke.router.api.chat.tools import AnyTool, CustomTool, Function
from twostroke.router.api.grammar import Constraint, json_rule, lark_rule, quote, regex_rule

_ANY = "/(?s:.*)/"
_NOTES = frozenset({"title", "description", "default", "examples", "$schema", "$comment"})
_DEFINITIONS = ("$defs", "definitions")
_OUTER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_BARE_NAMES = 1200  # characters; with many more to tell from other words, llguidance's lexer gives up
_COPIED_DEFINITIONS = 2**15  # characters, for the arguments of one tool


def calls_constraint(tools: Sequence[AnyTool], single: bool) -> Constraint:
    """One call as a plain JSON object, or a list of them: every model can write those, whatever its own format.

    A list has an end that a model knows. Calls on lines of their own would go on for ever.
    """
    calls, last_calls = [], []
    for tool in tools:
        # Piece by piece, as the JSON compiler cuts them: the lexer is greedy, and would never leave a longer literal.
        pieces = ("{", '"name"', ": ", dump(tool.function.name), ", ", '"arguments"', ": ")
        head = " ".join(map(quote, pieces))
        if text := _custom_input(tool):
            last_calls.append(f"{head} {text}")
        else:
            calls.append(f'{head} {_json_arguments(tool.function)} "}}"')
    rules = {"call": _any_of(calls), "call_last": _any_of(last_calls)}
    if single:
        body = " | ".join(name for name in rules if rules[name])
    else:
        endings = ['call "]"'] * bool(calls) + ["call_last"] * bool(last_calls)
        body = '"[" ' + '(call ", ")* ' * bool(calls) + _any_of(endings)
    return Constraint("tools", _with_rules(body, rules))


class FreeText:
    """Writes the grammar of a reply that is free but for its calls, which are in the model's own format."""

    def __init__(self, tool_format: ToolFormat, tokenizer: Tokenizer, reasoning_tags: Sequence[str]) -> None:
        self._format = tool_format
        # llguidance lets no text match these tokens: a grammar must name them.
        added = [
            (token, id)
            for id, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        ]
        self._tokens = {token.content: id for token, id in added}
        reserved = {*tool_format.openers, *reasoning_tags}
        self._text_tokens = sorted(id for token, id in added if not token.special and token.content not in reserved)
        self._rules: dict[str, str] = {}

    def without_calls(self) -> Constraint:
        """A model that has begun to spell a call would write something like one, so the reply may not even start so."""
        usual = self._format.frames[0]
        spelled = usual.opener not in self._tokens
        lookalikes = [f"{_ANY} {quote(self._format.opener[:-1])}"]
        lookalikes += [rf"/\s*/ {quote((usual.opener + usual.head)[0])}"] * spelled
        return Constraint("tool_choice", _with_rules(f"{self._prose(lookalikes)} PROSE?", self._rules))

    def with_calls(self, tools: Sequence[AnyTool], single: bool) -> Constraint:
        names = [tool.function.name for tool in tools]
        any_name = sum(map(len, names)) > _BARE_NAMES
        prose = self._prose([_bare_call(None if any_name else names)] if self._format.bare else [])
        arguments: dict[str, str] = {}  # the rule for each tool
        inputs: dict[str, str] = {}
        for index, tool in enumerate(tools):
            text = _custom_input(tool)
            rule = self._rule(f"arguments_{index}", text or self._arguments(tool))
            (inputs if text else arguments)[tool.function.name] = rule
        blocks: list[str] = []
        endings = ["PROSE?"]
        whole_replies: list[str] = []
        for index, frame in enumerate(self._format.frames):
            start = f"{self._opener(frame.opener)} {self._text(frame.start and ' ' + frame.start)}"
            if arguments:
                heads = self._heads(frame, arguments, any_name)
                call = self._rule(f"call_{index}", f"{heads} {self._text(frame.tail)}")
                if frame.between is not None and not single:
                    start += f" ({call} {self._text(frame.between)})*"
                block = f"{start} {call} {self._text(frame.end)}"
                (whole_replies if not frame.opener else endings if single else blocks).append(block)
            if inputs:
                heads = self._heads(frame, inputs, any_name)
                (endings if frame.opener else whole_replies).append(f"{start} {heads}")
        repeated = f"({_any_of(blocks)} {prose})*" if blocks else ""
        body = " | ".join([f"{prose} {repeated} {_any_of(endings)}", *whole_replies])
        return Constraint("tools", _with_rules(body, self._rules))

    def _prose(self, starts: Sequence[str]) -> str:
        """Defines PROSE, with no opener and none of `starts`. Returns a rule for what may precede its last run."""
        self._rules["PROSE"] = _text_without(self._format.openers) + "".join(f" & ~({each} {_ANY})" for each in starts)
        if not self._text_tokens:
            return ""
        return self._rule("prose", f"(PROSE? <[{','.join(map(str, self._text_tokens))}]>)*")

    def _opener(self, mark: str) -> str:
        return mark and self._up_to(mark, "PROSE", f"prose_{self._format.openers.index(mark)}")

    def _up_to(self, mark: str, terminal: str, name: str) -> str:
        if mark in self._tokens:
            return self._rule(name, f"{terminal}? <[{self._tokens[mark]}]>")
        self._rules[f"{name}[lazy]"] = f"{terminal}? {quote(mark)}"
        return name

    def _heads(self, frame: Frame, rules: dict[str, str], any_name: bool) -> str:
        head, shared = frame.head if frame.opener else "\n\n" + frame.head, ""
        if any_name and not frame.opener:  # free text ends before the name, so one lexeme will do until there
            shared, head = head[: head.index(NAME)], head[head.index(NAME) :]
        named = _any_of(f"{self._text(head, frame.spell(name))} {rule}" for name, rule in rules.items())
        return f"{self._text(shared)} {named}"

    def _arguments(self, tool: AnyTool) -> str:
        function, tags = tool.function, self._format.tags
        if function.strict or isinstance(tool, CustomTool):
            return (tags and self._tagged_arguments(function, tags)) or _json_arguments(function)
        if tags is None:
            return self._rule("arguments_any", json_rule({"type": "object"}))
        start, end = self._text(tags.key_start), self._text(_after_key(tags))
        return self._rule("arguments_any", rf'({start} /[^<>\n]+/ {end} {self._bare_string(tags)} "\n"?)*')

    def _tagged_arguments(self, function: Function, tags: Tags) -> str | None:
        """None if tags can't hold the arguments to their schema. They are then JSON, which the readers take too."""
        root = _parameters(function)
        properties, required = root.get("properties", {}), root.get("required", [])
        known = {*_NOTES, *_DEFINITIONS, "type", "properties", "required", "additionalProperties"}
        if not (root.keys() <= known and root["type"] == "object" and isinstance(properties, dict)):
            return None
        if not (isinstance(required, list) and all(isinstance(key, str) and key in properties for key in required)):
            return None
        if (not properties and root.get("additionalProperties") is not False) or _OUTER_REFERENCE.search(dump(root)):
            return None
        definitions = {keyword: root[keyword] for keyword in _DEFINITIONS if keyword in root}
        room, size = _COPIED_DEFINITIONS, len(dump(definitions))
        kinds, needed, members = argument_kinds(root), set(required), []
        for key, schema in properties.items():
            if not (KEY.fullmatch(key) and key == key.strip() and kinds[key]):
                return None
            refers = '"$ref"' in dump(schema)
            if (room := room - size * refers) < 0:
                return None
            if not kinds[key] & STRINGS:
                value = json_rule(schema | definitions if refers else schema, where=_where(function))
                value = f"{self._text(tags.padding)} {value} {self._text(tags.padding + tags.value_end)}"
            elif (words := _bare_words(schema, root)) is None:
                return None
            elif None in words:
                value = self._bare_string(tags)
            else:
                value = self._text(tags.padding + NAME + tags.padding + tags.value_end, *map(str, words))
            member = self._text(f"{tags.key_start}{NAME}{_after_key(tags)}", key)
            members.append(rf'({member} {value} "\n"?)' + "?" * (key not in needed))
        return " ".join(members) or '""'

    def _bare_string(self, tags: Tags) -> str:
        self._rules["ARGUMENT"] = _text_without((tags.key_start, tags.value_end))
        return self._up_to(tags.value_end, "ARGUMENT", "arguments_string")

    def _text(self, text: str, *names: str) -> str:
        """Part of a frame. What stands between tokens is one lexeme, to outlast free text that starts alike."""
        parts, pattern = [], ""
        for piece in re.split(f"({MARK.pattern})", text):
            if piece in self._tokens:
                parts += [pattern and f"/{pattern}/", f"<[{self._tokens[piece]}]>"]
                pattern = ""
            else:
                spaced = _literally(piece).replace(" ", " ?").replace(_literally("\n"), r"\n?")
                pattern += spaced.replace(NAME, f"({'|'.join(map(_literally, names))})")
        return " ".join(filter(None, [*parts, pattern and f"/{pattern}/"]))

    def _rule(self, name: str, body: str) -> str:
        self._rules[name] = body
        return name


def _parameters(function: Function) -> dict[str, Any]:
    return {"type": "object"} | (function.parameters or {"additionalProperties": False})


def _where(function: Function) -> str:
    return f"tool {function.name!r}"


def _json_arguments(function: Function) -> str:
    return json_rule(_parameters(function), strict=bool(function.strict), where=_where(function))


def _custom_input(tool: AnyTool) -> str | None:
    """The input of a tool that has a grammar. That may take in the closing mark, so the reply can end without."""
    if not isinstance(tool, CustomTool) or tool.grammar is None:
        return None
    definition, where = tool.grammar.definition, _where(tool.function)
    rule = regex_rule(definition) if tool.grammar.syntax == "regex" else lark_rule(definition, where=where)
    return f"{quote(INPUT_START)} {rule} {quote(INPUT_END)}?"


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


def _bare_call(names: Sequence[str] | None) -> str:
    """The start of a text that a reader may take for a call without a mark, of one of these tools or of any."""
    name = "" if names is None else f"""({"|".join(map(_literally, names))})["']"""
    others = r"""(["'](id|type|index)["'][^,]*,\s*)*"""
    return rf"""/[\s,;}}]*\{{\s*{others}["']((arguments|parameters)["']|name["']\s*:\s*["']{name})/"""


def _after_key(tags: Tags) -> str:
    return tags.key_end + (tags.value_start and "\n" + tags.value_start)


def _text_without(marks: Iterable[str]) -> str:
    return f"/(?s:.+)/ & ~({_ANY} {_any_of(map(quote, marks))} {_ANY})"


def _literally(text: str) -> str:
    return re.sub(r'[^A-Za-z0-9_ ",:<>=]', lambda other: rf"\x{{{ord(other[0]):x}}}", text)


def _any_of(alternatives: Iterable[str]) -> str:
    joined = " | ".join(alternatives)
    return joined and f"({joined})"


def _with_rules(body: str, rules: dict[str, str]) -> str:
    return "\n".join([body, *(f"{name}: {rule}" for name, rule in rules.items() if rule)])
