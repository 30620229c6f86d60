"""How each family of models writes a tool call. The names are those of vLLM's `--tool-call-parser`."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from twostroke.router.api.chat.scanner import Scanner, Scanning, discard
from twostroke.router.api.chat.tools import Function
from twostroke.router.api.grammar import Constraint, json_rule, quote


class CallSink(Protocol):
    """Takes the calls that a format reads."""

    schemas: dict[str, dict[str, Any]]  # the parameters of each tool on offer, by name

    def begin_call(self, name: str) -> bool:
        """False if no call has this name, so the text is not a call after all."""

    def add_arguments(self, text: str) -> None: ...


@dataclass(frozen=True)
class ToolFormat:
    name: str
    opener: str  # a call follows this mark
    read: Callable[[Scanner, CallSink], Scanning[None]]  # from behind the opener to the call's end
    write: Callable[[str, dict[str, Any]], str]  # a whole call, for a template that can't
    signs: tuple[str, ...]  # a chat template of this format holds all of these
    bare: bool = False  # a reply that starts with a JSON object may be a call too


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _json_string(scanner: Scanner) -> Scanning[str | None]:
    yield from scanner.spaces()
    if not scanner.text.startswith('"'):
        return None
    pieces: list[str] = []
    yield from scanner.json_value(pieces.append)
    try:
        return str(json.loads("".join(pieces), strict=False)).encode(errors="replace").decode()
    except ValueError:
        return None


def read_json_call(scanner: Scanner, calls: CallSink) -> Scanning[bool]:
    """Read `{"name": ..., "arguments": ...}`, with its keys in any order. Return whether it was a call."""
    if not (yield from scanner.skips("{")):
        return False
    begun = has_arguments = False
    early: list[str] = []  # arguments that came before the name
    while (key := (yield from _json_string(scanner))) is not None and (yield from scanner.skips(":")):
        if key == "name" and not begun:
            name = yield from _json_string(scanner)
            if not name or not calls.begin_call(name):
                return False
            begun = True
            calls.add_arguments("".join(early))
        elif key in ("arguments", "parameters") and not has_arguments:
            has_arguments = True
            sink = calls.add_arguments if begun else early.append
            if (quoted := (yield from _json_string(scanner))) is not None:
                sink(quoted)
            else:
                yield from scanner.json_value(sink)
        else:
            yield from scanner.json_value(discard)
        if not (yield from scanner.skips(",")):
            break
    if (yield from scanner.skips("}")) and begun and not has_arguments:
        calls.add_arguments("{}")
    return begun


def read_json_calls(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    """Read calls that follow one another, with a comma, a semicolon or only white space between them."""
    while (yield from read_json_call(scanner, calls)):
        if not (yield from scanner.skips(",")):
            yield from scanner.skips(";")
        scanner.record()


def calls_constraint(functions: list[Function], single: bool) -> Constraint:
    """One call as a plain JSON object, or a list of them: every model can write those, whatever its own format.

    A list has an end that a model knows. Calls on lines of their own would go on for ever.
    """
    alternatives = []
    for function in functions:
        schema = {"type": "object"} | (function.parameters or {"additionalProperties": False})
        # Piece by piece, as the JSON compiler cuts them: the lexer is greedy, and would never leave a longer literal.
        pieces = ("{", '"name"', ": ", quote(function.name), ", ", '"arguments"', ": ")
        opening = " ".join(map(quote, pieces))
        arguments = json_rule(schema, strict=bool(function.strict), where=f"tool {function.name!r}")
        alternatives.append(f'{opening} {arguments} "}}"')
    calls = "call" if single else '"[" call (", " call)* "]"'
    return Constraint("tools", f"{calls}\ncall: {' | '.join(alternatives)}")


def _read_hermes(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    if (yield from read_json_call(scanner, calls)):
        yield from scanner.skips("</tool_call>")


def _read_mistral(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    yield from scanner.spaces()
    if (yield from scanner.sees("[")):
        scanner.take(1)
        while (yield from read_json_call(scanner, calls)) and (yield from scanner.skips(",")):
            pass
        yield from scanner.skips("]")
        return
    name, mark = yield from scanner.before("[ARGS]", "[CALL_ID]")
    if mark == "[CALL_ID]":
        _, mark = yield from scanner.before("[ARGS]")
    if mark and calls.begin_call(name.strip()):
        yield from scanner.json_value(calls.add_arguments)


_CALLS_BEGIN, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL_BEGIN, _SEPARATOR, _CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


def _read_deepseek(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    while (yield from scanner.skips(_CALL_BEGIN)):
        name, mark = yield from scanner.before(_SEPARATOR)
        if name == "function" and not (yield from scanner.sees("{")):  # V3 puts the name behind the separator
            name, mark = yield from scanner.before("\n")
            yield from scanner.skips("```json")
        if not mark or not calls.begin_call(name.strip()):
            return
        yield from scanner.json_value(calls.add_arguments)
        yield from scanner.until((_CALL_END,), discard)
    yield from scanner.skips(_CALLS_END)


def _allows_string(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    kinds, members = schema.get("type"), schema.get("anyOf") or schema.get("oneOf") or schema.get("enum")
    if kinds is None and isinstance(members, list):
        return any(isinstance(member, str) or _allows_string(member) for member in members)
    return kinds == "string" or (isinstance(kinds, list) and "string" in kinds)


def _tagged_argument(parameters: dict[str, Any], key: str, value: str) -> str:
    """A JSON member. Formats with tags write strings bare, so only the tool's schema tells 7 from "7"."""
    properties = parameters.get("properties")
    schema = properties.get(key) if isinstance(properties, dict) else None
    if not _allows_string(schema) or (value == "null" and '"null"' in _dump(schema)):
        try:
            spelled = {"True": "true", "False": "false", "None": "null"}.get(value.strip(), value)
            return f"{_dump(key)}: {json.dumps(json.loads(spelled), allow_nan=False)}"
        except (ValueError, RecursionError):
            pass
    return f"{_dump(key)}: {_dump(value)}"


def _read_glm(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    name, mark = yield from scanner.before("<arg_key>", "</tool_call>")
    if not mark or not calls.begin_call(name := name.strip()):
        return
    calls.add_arguments("{")
    comma = ""
    while mark == "<arg_key>":
        key, _ = yield from scanner.before("</arg_key>")
        yield from scanner.skips("<arg_value>")
        value, closed = yield from scanner.before("</arg_value>")
        if closed:
            calls.add_arguments(comma + _tagged_argument(calls.schemas.get(name, {}), key.strip(), value))
        comma = ", "
        mark = yield from scanner.until(("<arg_key>", "</tool_call>"), discard)
    if mark:
        calls.add_arguments("}")


def _read_qwen_coder(scanner: Scanner, calls: CallSink) -> Scanning[None]:
    if not (yield from scanner.skips("<function=")):
        return
    name, mark = yield from scanner.before(">")
    if not mark or not calls.begin_call(name := name.strip()):
        return
    calls.add_arguments("{")
    comma = ""
    while (mark := (yield from scanner.until(("<parameter=", "</function>"), discard))) == "<parameter=":
        key, _ = yield from scanner.before(">")
        value, closed = yield from scanner.before("</parameter>")
        if closed:
            value = value.removeprefix("\n").removesuffix("\n")
            calls.add_arguments(comma + _tagged_argument(calls.schemas.get(name, {}), key.strip(), value))
        comma = ", "
    if mark:
        calls.add_arguments("}")
    yield from scanner.skips("</tool_call>")


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else _dump(value)


def _write_hermes(name: str, arguments: dict[str, Any]) -> str:
    return f"<tool_call>\n{_dump({'name': name, 'arguments': arguments})}\n</tool_call>"


def _write_llama(name: str, arguments: dict[str, Any]) -> str:
    return _dump({"name": name, "parameters": arguments})


def _write_mistral(name: str, arguments: dict[str, Any]) -> str:
    return "[TOOL_CALLS]" + _dump([{"name": name, "arguments": arguments}])


def _write_deepseek_v3(name: str, arguments: dict[str, Any]) -> str:
    call = f"function{_SEPARATOR}{name}\n```json\n{_dump(arguments)}\n```"
    return _CALLS_BEGIN + _CALL_BEGIN + call + _CALL_END + _CALLS_END


def _write_deepseek_v31(name: str, arguments: dict[str, Any]) -> str:
    return _CALLS_BEGIN + _CALL_BEGIN + name + _SEPARATOR + _dump(arguments) + _CALL_END + _CALLS_END


def _write_glm(name: str, arguments: dict[str, Any]) -> str:
    tags = (f"<arg_key>{key}</arg_key>\n<arg_value>{_bare(value)}</arg_value>\n" for key, value in arguments.items())
    return f"<tool_call>{name}\n{''.join(tags)}</tool_call>"


def _write_qwen_coder(name: str, arguments: dict[str, Any]) -> str:
    tags = (f"<parameter={key}>\n{_bare(value)}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{''.join(tags)}</function>\n</tool_call>"


# In the order in which they are tried on a template. The last fits any.
TOOL_FORMATS = (
    ToolFormat("glm45", "<tool_call>", _read_glm, _write_glm, ("<arg_key>",)),
    ToolFormat("qwen3_coder", "<tool_call>", _read_qwen_coder, _write_qwen_coder, ("<function=", "<parameter=")),
    ToolFormat("mistral", "[TOOL_CALLS]", _read_mistral, _write_mistral, ("[TOOL_CALLS]",)),
    ToolFormat("deepseek_v3", _CALLS_BEGIN, _read_deepseek, _write_deepseek_v3, (_CALLS_BEGIN, "```json")),
    ToolFormat("deepseek_v31", _CALLS_BEGIN, _read_deepseek, _write_deepseek_v31, (_CALLS_BEGIN,)),
    ToolFormat("llama3_json", "<|python_tag|>", read_json_calls, _write_llama, ("ipython", '"parameters"'), bare=True),
    ToolFormat("hermes", "<tool_call>", _read_hermes, _write_hermes, ()),
)
