"""Arguments between tags, as Qwen3-Coder and GLM write them. Strings are bare, so only the schema tells 7 from "7"."""

import re
from collections.abc import Container, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from twostroke.router.api import limits
from twostroke.router.api.chat.json_arguments import LITERALS, Malformed, dump, escaped, mended
from twostroke.router.api.chat.scanner import Scanner, Scanning, Sink

KEY = re.compile(r"[^<>\n]*")

Kinds = frozenset[str]  # the JSON types that a value may have, with "word" for a listed string; empty if unknown
ArgumentKinds = dict[str | None, Kinds]  # by key; None stands for any other
STRINGS = frozenset({"string", "word"})

_KIND_BY_TYPE = {str: "word", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_KIND_BY_START = {'"': "quoted", "t": "boolean", "f": "boolean", "n": "null", "[": "array", "{": "object"}


class Tags(NamedTuple):
    key_start: str
    key_end: str
    value_start: str
    value_end: str
    padding: str = ""  # around a value

    def write(self, arguments: dict[str, Any]) -> str:
        opening = self.key_end + (self.value_start and "\n" + self.value_start) + self.padding
        return "".join(
            f"{self.key_start}{key}{opening}{value if isinstance(value, str) else dump(value)}"
            f"{self.padding}{self.value_end}\n"
            for key, value in arguments.items()
        )


def read_tagged(scanner: Scanner, sink: Sink, ends: Sequence[str], tags: Tags, kinds: ArgumentKinds) -> Scanning[None]:
    """Pass on the arguments as a JSON object, which is closed even if they are `Malformed`."""
    sink("{")
    try:
        comma = ""
        while (yield from scanner.skips(tags.key_start)):
            key = (yield from scanner.run(KEY)).strip()
            if not (yield from scanner.skips(tags.key_end)):
                raise Malformed
            if tags.value_start:
                yield from scanner.skips(tags.value_start)
            if (yield from scanner.sees(tags.padding)):
                scanner.take(len(tags.padding))
            lead, allowed = f"{comma}{dump(key)}: ", kinds.get(key, kinds.get(None, Kinds()))
            if allowed and allowed <= STRINGS:
                sink(lead + '"')
                try:
                    yield from _read_bare(scanner, lambda text: sink(escaped(text)), ends, tags, kinds)
                finally:
                    sink('"')
            else:
                pieces: list[str] = []
                yield from _read_bare(scanner, pieces.append, ends, tags, kinds)
                sink(lead + _as_json("".join(pieces), allowed))
            comma = ", "
        if not (yield from scanner.ends(ends)) and not (comma and scanner.text):
            raise Malformed
    finally:
        sink("}")


def _read_bare(
    scanner: Scanner, sink: Sink, ends: Sequence[str], tags: Tags, keys: Container[object]
) -> Scanning[None]:
    """Read a value, which may hold tags as text, and may lack its closing one.

    A closing tag that the next argument or the call's end follows is the value's end. If there is none before the next
    argument, the first tag that could have ended the value did.
    """
    following = (tags.key_start, *ends)
    marks = [tags.value_end, tags.padding + tags.value_end, *following, *("\n" + mark for mark in following)]
    doubtful: list[str] = []  # from that first tag on
    while mark := (yield from scanner.until(marks, doubtful.append if doubtful else sink)):
        if mark.endswith(tags.value_end):
            spaces = yield from scanner.spaces()
            if (yield from scanner.ends(following)):
                sink("".join(doubtful))
                return
            scanner.unread(spaces)
        elif mark.endswith(tags.key_start):
            scanner.unread(key := (yield from scanner.run(KEY)))
            if doubtful or mark.startswith("\n") or key.strip() in keys:
                scanner.unread(mark)
                break
            sink(mark)
            continue
        doubtful.append(mark)
    cut = yield from scanner.is_cut()
    if doubtful and doubtful[0].endswith(tags.value_end):
        del doubtful[0]
        if mark and not any(piece.endswith(tuple(ends)) for piece in doubtful):
            return  # stray text between two arguments
    scanner.unread("".join(doubtful))
    if cut:
        raise Malformed


def _as_json(text: str, allowed: Kinds) -> str:
    value = mended(text)
    if value is None:
        return dump(text)
    if allowed and not allowed & STRINGS:
        return value
    kind = _KIND_BY_START.get(value[0], "number")
    as_written = value == text.strip() or text.strip() in LITERALS
    fits = not allowed or (kind in allowed and not (kind == "number" and "string" in allowed))
    return value if as_written and fits else dump(text)


def referent(schema: dict[str, Any], root: dict[str, Any]) -> Any:
    """What a schema's `$ref` points to, if that is inside `root`."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    node: Any = root
    for part in reference.split("/")[1:]:
        part = unquote(part).replace("~1", "/").replace("~0", "~")
        if isinstance(node, list) and part.isdecimal() and len(part) < 10 and int(part) < len(node):
            node = node[int(part)]
        else:
            node = node.get(part) if isinstance(node, dict) else None
    return node


def argument_kinds(root: dict[str, Any]) -> ArgumentKinds:
    """Visits each part of a tool's schema once, whatever its references."""
    known: dict[int, Kinds] = {}

    def parts(schema: dict[str, Any]) -> list[Any]:
        lists = [schema.get(keyword) for keyword in ("anyOf", "oneOf", "allOf")]
        return [referent(schema, root), *(part for each in lists if isinstance(each, list) for part in each)]

    def kinds(schema: Any, depth: int = 0) -> Kinds:
        if not isinstance(schema, dict) or depth > limits.NESTING:
            return Kinds()
        if id(schema) not in known:
            known[id(schema)] = Kinds()
            found = _stated_kinds(schema) or Kinds().union(*(kinds(part, depth + 1) for part in parts(schema)))
            known[id(schema)] = found | {"null"} if found and schema.get("nullable") is True else found
        return known[id(schema)]

    arguments: ArgumentKinds = {}
    objects, seen = [root], set()
    while objects:
        schema = objects.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            objects += parts(schema)
            properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
            for key, value in [*properties.items(), (None, schema.get("additionalProperties"))]:
                arguments[key] = arguments.get(key, Kinds()) | kinds(value)
    return arguments


def _stated_kinds(schema: dict[str, Any]) -> Kinds:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return Kinds(_KIND_BY_TYPE.get(type(value), "null") for value in values)
    stated = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    names = ("string", "number", "integer", "boolean", "null", "array", "object")
    return Kinds(name.replace("integer", "number") for name in names if name in stated)
