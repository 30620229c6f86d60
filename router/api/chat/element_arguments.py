"""Arguments as MiniMax M3 writes them: nested XML elements, with a mark before each tag and `item` for a list entry.

Values are bare and an empty element may be a string, a list or an object, so the schema is followed all the way down.
"""

import re
from collections.abc import Sequence
from typing import Any

from twostroke.router.api import limits
from twostroke.router.api.chat.argument_types import STRINGS, Shape, Signature, as_json
from twostroke.router.api.chat.json_arguments import Malformed, dump, escaped, mended
from twostroke.router.api.chat.scanner import Scanner, Scanning, Sink
from twostroke.router.api.chat.tagged_arguments import KEY

NAMESPACE = "]<]minimax[>["
ITEM = "item"
TAG_NAME = re.compile(rf"[^<>/=\s]{{1,{limits.NAME_LENGTH}}}")

_TAG = NAMESPACE + "<"


def opening(name: str) -> str:
    return f"{_TAG}{name}>"


def closing(name: str) -> str:
    return f"{_TAG}/{name}>"


class Elements:
    """Its reader takes JSON too, as the text of any element that isn't a string."""

    marks = (NAMESPACE,)

    def write(self, arguments: dict[str, Any]) -> str:
        return "".join(_element(key, value) for key, value in arguments.items())

    def read(self, scanner: Scanner, sink: Sink, ends: Sequence[str], tool: Signature) -> Scanning[None]:
        """Pass on the arguments as a JSON object, which is closed even if they are `Malformed`."""
        ends = [end for end in ends if end[len(_TAG) : -1] not in tool.kinds]  # an argument may be named `tool_call`
        yield from _read_children(scanner, sink, ends, tool.shape, "{}", 1)
        if not (yield from scanner.ends(ends)):
            raise Malformed


def _element(name: str, value: Any) -> str:
    children = [*value.items()] if isinstance(value, dict) else []
    if isinstance(value, list):
        children = [(ITEM, item) for item in value]
    # Without a schema these would be read back as something else.
    unclear = isinstance(value, dict) and (ITEM in value or not all(map(TAG_NAME.fullmatch, value)))
    if children and not unclear and not any(isinstance(child, str) and mended(child) for _, child in children):
        text = "".join(_element(*child) for child in children)
    else:
        text = value if isinstance(value, str) else dump(value)
    return opening(name) + text + closing(name)


def _read_children(
    scanner: Scanner, sink: Sink, ends: Sequence[str], shape: Shape, brackets: str, depth: int
) -> Scanning[None]:
    """`ends` are the closing tags of the open elements, and the marks at which the call ends."""
    sink(brackets[0])
    try:
        comma = ""
        while not (yield from scanner.ends(ends)) and (yield from scanner.skips(_TAG)):
            name = yield from scanner.run(KEY)
            if len(name) > limits.NAME_LENGTH or not (yield from scanner.skips(">")):
                raise Malformed
            if name.startswith("/"):  # it closes nothing that is open: a misspelt end of the last element
                continue
            lead, child = (comma, shape.item) if brackets == "[]" else (f"{comma}{dump(name)}: ", shape.member(name))
            yield from _read_content(scanner, sink, (closing(name), *ends), child, lead, depth)
            yield from scanner.skips(closing(name))
            comma = ", "
    finally:
        sink(brackets[1])


def _read_content(
    scanner: Scanner, sink: Sink, ends: Sequence[str], shape: Shape, lead: str, depth: int
) -> Scanning[None]:
    containers = [brackets for kind, brackets in (("array", "[]"), ("object", "{}")) if kind in shape.kinds]
    spaces = yield from scanner.spaces()
    if (yield from scanner.sees(_TAG)) and not (yield from scanner.sees(_TAG + "/", *ends)):
        if depth >= limits.NESTING:
            raise Malformed
        if len(containers) != 1:
            containers = ["[]" if (yield from scanner.sees(opening(ITEM))) else "{}"]
        sink(lead)
        yield from _read_children(scanner, sink, ends, shape, containers[0], depth + 1)
        return
    scanner.unread(spaces)
    if shape.kinds and shape.kinds <= STRINGS:
        sink(lead + '"')
        try:
            yield from _read_text(scanner, lambda text: sink(escaped(text)))
        finally:
            sink('"')
        return
    pieces: list[str] = []
    yield from _read_text(scanner, pieces.append)
    text = "".join(pieces)
    is_empty = containers and not text.strip() and not shape.kinds & STRINGS
    sink(lead + (containers[0] if is_empty else as_json(text, shape.kinds)))


def _read_text(scanner: Scanner, sink: Sink) -> Scanning[None]:
    if (yield from scanner.until((NAMESPACE,), sink)):
        scanner.unread(NAMESPACE)
    elif (yield from scanner.is_cut()):
        raise Malformed
