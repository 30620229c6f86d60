"""What a tool's schema says of its arguments' types. Where strings are bare, only that tells 7 from "7"."""

from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple
from urllib.parse import unquote

from twostroke.router.api import limits
from twostroke.router.api.chat.json_arguments import LITERALS, dump, mended

Kinds = frozenset[str]  # the JSON types that a value may have, with "word" for a listed string; empty if unknown
ArgumentKinds = dict[str | None, Kinds]  # by key; None stands for any other
STRINGS = frozenset({"string", "word"})

_KIND_BY_TYPE = {str: "word", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_KIND_BY_START = {'"': "quoted", "t": "boolean", "f": "boolean", "n": "null", "[": "array", "{": "object"}
_OPTIONS = 64  # of a nested value's unions and references, only so many are looked into


def as_json(text: str, allowed: Kinds) -> str:
    """The JSON value that a bare text stands for."""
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


class _Types:
    """Visits each part of a tool's schema once, whatever its references."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._known: dict[int, Kinds] = {}

    def parts(self, schema: dict[str, Any], most: int | None = None) -> list[Any]:
        lists = [each for keyword in ("anyOf", "oneOf", "allOf") if isinstance(each := schema.get(keyword), list)]
        return [referent(schema, self._root), *islice(chain(*lists), most)]

    def kinds(self, schema: Any, depth: int = 0) -> Kinds:
        if not isinstance(schema, dict) or depth > limits.NESTING:
            return Kinds()
        if id(schema) not in self._known:
            self._known[id(schema)] = Kinds()
            found = _stated_kinds(schema) or Kinds().union(
                *(self.kinds(part, depth + 1) for part in self.parts(schema))
            )
            self._known[id(schema)] = found | {"null"} if found and schema.get("nullable") is True else found
        return self._known[id(schema)]

    def visit_all(self) -> None:
        waiting, seen = [self._root], set()
        while waiting:
            if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
                seen.add(id(schema))
                self.kinds(schema)
                inner: list[Any] = [schema.get("items"), schema.get("additionalProperties")]
                waiting += [*self.parts(schema), *_properties(schema).values(), *inner]


class Shape:
    """The types of a value and of its parts, at any depth. They are looked up as the value is read."""

    def __init__(self, types: _Types, schemas: list[Any]) -> None:
        self._types, self._schemas = types, schemas

    @classmethod
    def of(cls, root: dict[str, Any]) -> "Shape":
        """Takes time by the schema's size, so that no look-up on the event loop does."""
        types = _Types(root)
        types.visit_all()
        return cls(types, [root])

    @cached_property
    def kinds(self) -> Kinds:
        return Kinds().union(*map(self._types.kinds, self._schemas))

    @cached_property
    def item(self) -> "Shape":
        return Shape(self._types, [option.get("items") for option in self._options])

    def member(self, key: str) -> "Shape":
        found = [_properties(option).get(key, option.get("additionalProperties")) for option in self._options]
        return Shape(self._types, found)

    def kinds_of(self, part: Any) -> Kinds:
        """Of any part of the same tool's schema."""
        return self._types.kinds(part)

    @cached_property
    def _options(self) -> list[dict[str, Any]]:
        options: dict[int, dict[str, Any]] = {}
        waiting = list(self._schemas)
        while waiting and len(options) < _OPTIONS:
            if isinstance(schema := waiting.pop(), dict) and id(schema) not in options:
                options[id(schema)] = schema
                waiting += self._types.parts(schema, _OPTIONS)
        return list(options.values())


class Signature(NamedTuple):
    """A tool's parameters, as the readers of arguments need them."""

    kinds: ArgumentKinds
    shape: Shape

    @classmethod
    def of(cls, root: dict[str, Any]) -> "Signature":
        return cls(_argument_kinds(root), Shape.of(root))


def _argument_kinds(root: dict[str, Any]) -> ArgumentKinds:
    types = _Types(root)
    arguments: ArgumentKinds = {}
    objects, seen = [root], set()
    while objects:
        schema = objects.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            objects += types.parts(schema)
            for key, value in [*_properties(schema).items(), (None, schema.get("additionalProperties"))]:
                arguments[key] = arguments.get(key, Kinds()) | types.kinds(value)
    return arguments


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _stated_kinds(schema: dict[str, Any]) -> Kinds:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return Kinds(_KIND_BY_TYPE.get(type(value), "null") for value in values)
    stated = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    names = ("string", "number", "integer", "boolean", "null", "array", "object")
    return Kinds(name.replace("integer", "number") for name in names if name in stated)


UNTYPED = Signature.of({})
