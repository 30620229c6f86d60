"""Arguments between tags, one level deep, as Qwen3-Coder, GLM, MiniMax M2 and DeepSeek's DSML write them."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from twostroke.router.api.chat.argument_types import STRINGS, ArgumentKinds, Kinds, Signature, as_json
from twostroke.router.api.chat.json_arguments import Malformed, dump, escaped
from twostroke.router.api.chat.scanner import Scanner, Scanning, Sink

KEY = re.compile(r"[^<>\n]*")

_IS_STRING = " string="
_STATED_KINDS = {"true": Kinds({"string"}), "false": Kinds({"number", "boolean", "null", "array", "object"})}


class Tags(NamedTuple):
    key_start: str
    key_end: str
    value_start: str
    value_end: str
    padding: str = ""  # around a value
    keys: Literal["bare", "quoted", "typed"] = "bare"  # as in city, "city", and "city" string="true"

    @property
    def marks(self) -> tuple[str, ...]:
        return self.opening("key"), self.value_end

    @property
    def after_key(self) -> str:
        return self.key_end + (self.value_start and "\n" + self.value_start)

    def opening(self, key: str, is_string: bool = True) -> str:
        spelled = key if self.keys == "bare" else f'"{key}"'
        stated = f'{_IS_STRING}"{dump(is_string)}"' if self.keys == "typed" else ""
        return self.key_start + spelled + stated + self.after_key

    def parse_key(self, text: str) -> tuple[str, Kinds | None]:
        """The key, and the value's types if the tag states them."""
        key, _, stated = text.partition(_IS_STRING) if self.keys == "typed" else (text, "", "")
        return key.strip() if self.keys == "bare" else unquoted(key), _STATED_KINDS.get(unquoted(stated))

    def write(self, arguments: dict[str, Any]) -> str:
        return "".join(
            f"{self.opening(key, isinstance(value, str))}{self.padding}"
            f"{value if isinstance(value, str) else dump(value)}{self.padding}{self.value_end}\n"
            for key, value in arguments.items()
        )

    def read(self, scanner: Scanner, sink: Sink, ends: Sequence[str], tool: Signature) -> Scanning[None]:
        """Pass on the arguments as a JSON object, which is closed even if they are `Malformed`."""
        sink("{")
        try:
            comma, kinds = "", tool.kinds
            while (yield from scanner.skips(self.key_start)):
                key, stated = self.parse_key((yield from scanner.run(KEY)))
                if not (yield from scanner.skips(self.key_end)):
                    raise Malformed
                if self.value_start:
                    yield from scanner.skips(self.value_start)
                if (yield from scanner.sees(self.padding)):
                    scanner.take(len(self.padding))
                lead, allowed = f"{comma}{dump(key)}: ", stated or kinds.get(key, kinds.get(None, Kinds()))
                if allowed and allowed <= STRINGS:
                    sink(lead + '"')
                    try:
                        yield from _read_bare(scanner, lambda text: sink(escaped(text)), ends, self, kinds)
                    finally:
                        sink('"')
                else:
                    pieces: list[str] = []
                    yield from _read_bare(scanner, pieces.append, ends, self, kinds)
                    sink(lead + as_json("".join(pieces), allowed))
                comma = ", "
            if not (yield from scanner.ends(ends)) and not (comma and scanner.text):
                raise Malformed
        finally:
            sink("}")


def unquoted(attribute: str) -> str:
    return attribute.strip().strip("\"'")


def _next_key(scanner: Scanner, tags: Tags) -> Scanning[str]:
    scanner.unread(text := (yield from scanner.run(KEY)))
    return tags.parse_key(text)[0]


def _read_bare(scanner: Scanner, sink: Sink, ends: Sequence[str], tags: Tags, keys: ArgumentKinds) -> Scanning[None]:
    """Read a value, which may hold tags as text, and may lack its closing one.

    A closing tag that the next argument or the call's end follows is the value's end. If there is none before the next
    argument, the first tag that could have ended the value did. But where the schema lists the keys, an opening tag
    with another key is text, as in an XML file, and so is the tag that closes it.
    """
    following = (tags.key_start, *ends)
    marks = [tags.value_end, tags.padding + tags.value_end, *following, *("\n" + mark for mark in following)]
    doubtful: list[str] = []  # from that first tag on
    listed, quoted = any(key is not None for key in keys), 0  # `quoted` counts the open tags that are text
    while mark := (yield from scanner.until(marks, doubtful.append if doubtful else sink)):
        if mark.endswith(tags.value_end):
            spaces = yield from scanner.spaces()
            if quoted and (yield from scanner.sees(tags.key_start)):
                start = scanner.take(len(tags.key_start))
                closes = (yield from _next_key(scanner, tags)) in keys
                scanner.unread(start)
            else:
                closes = yield from scanner.ends(following)
            if closes:
                sink("".join(doubtful))
                return
            scanner.unread(spaces)
            if quoted and not doubtful:
                quoted -= 1
                sink(mark)
                continue
        elif mark.endswith(tags.key_start):
            if doubtful or (mark.startswith("\n") and not listed) or (yield from _next_key(scanner, tags)) in keys:
                scanner.unread(mark)
                break
            quoted += listed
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
