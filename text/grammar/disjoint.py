"""Tells whether no value can fit two options of a `oneOf`, which makes it an `anyOf`. In doubt the answer is no."""

from itertools import combinations
from typing import Any

_DEPTH = 8  # of references and properties to look through


def are_disjoint(options: list[Any], definitions: dict[str, Any]) -> bool:
    """For schemas as `SchemaAdapter` leaves them. llguidance has such a test too, but it follows no reference."""

    def apart(one: Any, other: Any, depth: int) -> bool:
        if one is False or other is False:
            return True
        if one is True or other is True or depth == _DEPTH:
            return False
        if _differ(one, other):
            return True
        for first, second in ((one, other), (other, one)):
            if "$ref" in first:
                return apart(referenced(first, definitions), second, depth + 1)
        if "object" in (one.get("type"), other.get("type")):
            for name in dict.fromkeys([*one.get("required", ()), *other.get("required", ())]):
                if apart(_property(one, name), _property(other, name), depth + 1):
                    return True
        for first, second in ((one, other), (other, one)):
            if union := first.get("anyOf") or first.get("oneOf"):
                return all(apart(option, second, depth + 1) for option in union)
            if "allOf" in first:
                return any(apart(part, second, depth + 1) for part in first["allOf"])
        return False

    return all(apart(one, other, 0) for one, other in combinations(options, 2))


def referenced(schema: dict[str, Any], definitions: dict[str, Any]) -> Any:
    return definitions.get(schema["$ref"].removeprefix("#/$defs/"), True)


def _differ(one: dict[str, Any], other: dict[str, Any]) -> bool:
    if "type" in one and "type" in other and not _types(one) & _types(other):
        return True
    ours, theirs = _values(one), _values(other)
    return ours is not None and theirs is not None and not any(value in theirs for value in ours)


def _types(schema: dict[str, Any]) -> set[str]:
    names = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
    return {"number" if name == "integer" else name for name in names}


def _values(schema: dict[str, Any]) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _property(schema: dict[str, Any], name: str) -> Any:
    others = True if "patternProperties" in schema else schema.get("additionalProperties", True)
    return schema.get("properties", {}).get(name, others)
