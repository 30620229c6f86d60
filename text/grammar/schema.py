"""Adapts a JSON schema, of any draft and as generators write them, to the part of draft 2020-12 that llguidance knows.

What comes out accepts only values that fit the schema, but for the keywords that are skipped when it is not strict.
Which those are depends on the schema alone.
"""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from referencing import Registry
from referencing.jsonschema import DRAFT202012, specification_with

from twostroke.text.grammar.disjoint import are_disjoint, referenced
from twostroke.text.grammar.launcher import GrammarError
from twostroke.text.grammar.pattern import rust_patterns

Node = dict[str, Any]

_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_LEAST, _MOST = ("minLength", "minItems", "minProperties"), ("maxLength", "maxItems", "maxProperties")
_APPLICATORS = ("$ref", "anyOf", "oneOf", "allOf")
# The keywords that llguidance enforces, with the types of their values.
_ENFORCED: dict[str, Any] = {
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems", "required", "enum"), list),
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("items", "additionalProperties"), dict | bool),
    **dict.fromkeys((*_LOWER, *_UPPER, *_LEAST, *_MOST, "multipleOf"), int | float),
    "type": str | list,
    "const": object,
}
# Any keyword that is in neither table says nothing of the value.
_NOT_ENFORCED = (
    "not", "if", "contains", "uniqueItems", "propertyNames", "dependencies", "dependentRequired", "dependentSchemas",
    "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
)  # fmt: skip
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_UUIDS = {f"uuid{version}": "uuid" for version in "1345678"}
_ASCII_FORMATS = {"idn-email": "email", "idn-hostname": "hostname", "iri": "uri"}  # narrower, so only if strict
_OTHER_FORMATS = ("uri-reference", "iri-reference", "uri-template", "json-pointer", "relative-json-pointer", "regex")
_LARGEST = 2**63 - 1024  # llguidance reads a bound as a double, and then as an int64
_UNREACHABLE = 2**24  # no answer has so many characters, items or properties


@dataclass
class Budget:
    """What one grammar's schemas may spend together."""

    remainders: int = 400_000  # llguidance visits each that a `multipleOf` can leave
    divisors: set[float] = field(default_factory=set)  # that are paid for


class Unenforceable(Exception):
    """A valid keyword that no grammar here can hold an answer to."""


class SchemaAdapter:
    def __init__(self, schema: Node, problem: Callable[[str], str], budget: Budget) -> None:
        """`problem` gives llguidance's objection to a rule, or an empty string."""
        self._schema, self._problem, self._budget = schema, problem, budget
        self._options = schema["x-guidance"]
        self._draft = specification_with(str(schema.get("$schema")), default=DRAFT202012)
        self._probed: dict[str, str] = {}

    def rule(self) -> str:
        if not (problem := self._problem(rule := self._rule(plain=False))):
            return rule
        if self._options["lenient"] and not self._problem(rule := self._rule(plain=True)):
            return rule
        if problem.startswith("oneOf") and self._overlapping:
            self._skip("oneOf", self._overlapping[0], "a value may fit two of its options")
        raise GrammarError(problem)

    def _rule(self, plain: bool) -> str:
        """If `plain`, skip `not` and all that stands beside an applicator: llguidance can't intersect everything."""
        self._plain = plain
        self._names: dict[int, str] = {}  # by the id of a reference's target
        self._targets: list[tuple[Any, Any, str]] = []
        self._later: list[tuple[Node, Any, str]] = []  # nodes that need the definitions, with their `discriminator`
        self._overlapping: list[str] = []  # the paths of each `oneOf` that stays one
        with _references("$id", "#"):
            resolver = Registry().resolver_with_root(self._draft.create_resource(self._schema))
        root = self._adapt(self._schema, resolver, "#")
        definitions = {str(name): self._adapt(*target) for name, target in enumerate(self._targets)}  # it grows
        for node, discriminator, path in self._later:
            target = referenced(node, definitions) if "$ref" in node else None
            if isinstance(target, dict) and target is not node and target.get("type") == node.get("type"):
                node.pop("type", None)  # llguidance takes nothing beside a recursive reference
            if "oneOf" in node:
                self._settle_union(node, discriminator, path, definitions)
        return "%json " + json.dumps({"allOf": [root], "$defs": definitions, "x-guidance": self._options})

    def _settle_union(self, node: Node, discriminator: Any, path: str, definitions: Node) -> None:
        _require_tag(node["oneOf"], discriminator, definitions)
        if "anyOf" in node or not are_disjoint(node["oneOf"], definitions):
            return self._overlapping.append(path)
        for key in list(node):  # all move, since the keywords' order gives that of the properties
            node["anyOf" if key == "oneOf" else key] = node.pop(key)

    def _adapt(self, schema: Any, resolver: Any, path: str) -> Node | bool:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise GrammarError(f"{path} must be a schema: an object or a boolean")
        if schema.get("not") in ({}, True) and not self._plain:  # zod's `never`
            return False
        given = _modern(schema)
        if self._plain and (applicator := next((key for key in _APPLICATORS if key in given), None)):
            given = {applicator: given[applicator][:1] if applicator == "allOf" else given[applicator]}
        node: Node = {}
        for key, value in _without_property_names(given, resolver).items():
            try:
                node |= self._keyword(key, value, given, resolver, path)
            except Unenforceable as why:
                self._skip(key, path, str(why))
        if "patternProperties" in given and "patternProperties" not in node:
            node.pop("additionalProperties", None)  # or it would apply to the properties that were to match those
        self._check_string(node, path)
        self._check_number(node, path)
        if "oneOf" in node or "$ref" in node:
            self._later.append((node, given.get("discriminator"), path))
        return node

    def _keyword(self, key: str, value: Any, given: Node, resolver: Any, path: str) -> Node:
        def adapt(inner: Any, *steps: object) -> Node | bool:
            place, scope = "/".join(map(str, (path, key, *steps))), resolver
            if isinstance(inner, dict) and any(isinstance(inner.get(name), str) for name in ("$id", "id")):
                with _references("$id", place):
                    scope = resolver.in_subresource(self._draft.create_resource(inner))
            return self._adapt(inner, scope, place)

        if key in _NOT_ENFORCED and not _is_idle(key, value, given) and self._probe({key: value}, in_its_draft=True):
            raise Unenforceable
        if key not in _ENFORCED:
            return {}
        if not _is_valid(key, value):
            raise GrammarError(f"`{key}` at {path} can't be {json.dumps(value)[:100]}")
        match key:
            case "$ref":
                return {key: self._reference(value, resolver, path)}
            case "anyOf" | "oneOf" | "allOf" | "prefixItems":
                value = [adapt(inner, index) for index, inner in enumerate(value)]
            case "items" | "additionalProperties":
                value = adapt(value)
            case "properties":
                value = {name: adapt(inner, name) for name, inner in value.items()}
            case "patternProperties":
                value = {self._name_pattern(name): adapt(inner, name) for name, inner in value.items()}
                self._require({key: dict.fromkeys(value, True)})
            case "format":
                known: Node = {key: (_UUIDS if self._options["lenient"] else _UUIDS | _ASCII_FORMATS).get(value, value)}
                if not self._probe({"type": "string"} | known):
                    return known
                if value in _OTHER_FORMATS:
                    raise Unenforceable
                return {}  # a generator's own, such as pydantic's `path`, is an annotation
            case "const" | "enum" if any(map(_is_rounded, value if key == "enum" else [value])):
                raise Unenforceable("it has an integer that no double holds")
            case "multipleOf":
                self._spend_on_divisor(value)
            case _ if key in _MOST and value >= _UNREACHABLE:
                return {}
        return {key: int(value) if key in _LEAST + _MOST else value}

    def _reference(self, reference: str, resolver: Any, path: str) -> str:
        try:
            with _references("$ref", path):
                target = resolver.lookup(reference)
        except GrammarError:
            if reference.startswith("#"):
                raise
            if self._probe({"$ref": reference, "x-guidance": self._options}):
                raise Unenforceable("it leads to another document") from None
            return reference  # llguidance has the drafts' own schemas
        if id(target.contents) not in self._names:
            self._names[id(target.contents)] = f"#/$defs/{len(self._targets)}"
            self._targets.append((target.contents, target.resolver, reference))
        return self._names[id(target.contents)]

    def _name_pattern(self, pattern: str) -> str:
        first, *others = self._patterns(pattern)
        if others:
            raise Unenforceable("it has a lookahead")
        return first

    def _patterns(self, pattern: str) -> list[str]:
        if not self._probe({"type": "string", "pattern": pattern}):  # pydantic's are in Rust's syntax already
            return [pattern]
        try:
            return rust_patterns(pattern)
        except (ValueError, OverflowError) as error:
            raise Unenforceable(error) from None

    def _check_string(self, node: Node, path: str) -> None:
        if not {"pattern", "format"} & node.keys():
            return
        lengths = {key: node[key] for key in ("minLength", "maxLength") if key in node}
        formats = [{"format": node.pop("format")}] if "format" in node else []
        pattern = node.pop("pattern", None)
        try:
            patterns = [{"pattern": each} for each in self._patterns(pattern)] if pattern is not None else []
            if patterns and formats and self._probe({"type": "string", "allOf": patterns + formats} | lengths):
                formats = []  # zod spells a format out in its pattern
            self._require({"type": "string", "allOf": patterns + formats} | lengths)
        except Unenforceable as why:
            self._skip("format" if pattern is None else "pattern", path, str(why))
            if pattern is not None and formats:
                node |= formats[0]
                self._check_string(node, path)
            return
        first, *others = patterns + formats
        node |= first
        if others:
            node["allOf"] = [*node.get("allOf", ()), *others]

    def _check_number(self, node: Node, path: str) -> None:
        whole = node.get("type") in ("integer", ["integer", "null"])
        checked: Node = {"type": "integer" if whole else "number"}
        for key in [key for key in (*_LOWER, *_UPPER, "multipleOf") if key in node]:
            try:
                if key != "multipleOf" and abs(node[key]) > 2**53:
                    node[key] = _inward(node[key], 1 if key in _LOWER else -1)
                if key == "multipleOf" or node[key] % 1 or abs(node[key]) > 2**53:  # any other always works
                    self._require(checked | {key: node[key]})
                checked[key] = node[key]
            except Unenforceable as why:
                del node[key]
                self._skip(key, path, str(why))

    def _spend_on_divisor(self, divisor: float) -> None:
        remainders = int("".join(map(str, Decimal(str(divisor)).as_tuple().digits)))
        if divisor not in self._budget.divisors:
            if remainders > self._budget.remainders:
                raise Unenforceable(f"a grammar's divisors may add up to {Budget.remainders:,}")
            self._budget.remainders -= remainders
            self._budget.divisors.add(divisor)

    def _require(self, schema: Node) -> None:
        """One that nothing fits passes: it may be an optional part, and if not the whole is refused."""
        if (problem := self._probe(schema)) and "Unsatisfiable" not in problem:
            raise Unenforceable(problem)

    def _probe(self, schema: Node, in_its_draft: bool = False) -> str:
        if in_its_draft and "$schema" in self._schema:
            schema = schema | {"$schema": self._schema["$schema"]}
        rule = f"%json {json.dumps(schema)}"
        if rule not in self._probed:
            self._probed[rule] = self._problem(rule)
        return self._probed[rule]

    def _skip(self, key: str, path: str, why: str) -> None:
        if not self._options["lenient"]:
            raise GrammarError(f"`{key}` at {path} can't be enforced" + (f": {why}" if why else ""))


@contextlib.contextmanager
def _references(key: str, path: str) -> Iterator[None]:
    try:
        yield
    except Exception:  # `referencing` takes the schema for valid, and fails in any way on one that is not
        raise GrammarError(f"`{key}` at {path} leads nowhere") from None


def _modern(schema: Node) -> Node:
    """The same in the words of draft 2020-12."""
    node = {key: value for key, value in schema.items() if value is not None or key == "const"}
    if isinstance(node.get("type"), str):
        node["type"] = node["type"].lower()  # Gemini's are in capitals
    if isinstance(node.get("required"), bool):  # draft 3's, on the property itself
        del node["required"]
    if node.get("properties") == []:  # PHP writes an empty object so
        del node["properties"]
    for inclusive, exclusive in (_LOWER, _UPPER):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and inclusive in node:
            node[exclusive] = node.pop(inclusive)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    if not node.keys() & {*_APPLICATORS, "if", "contains", "dependentSchemas", "$dynamicRef"}:
        for unevaluated, key in (("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items")):
            if unevaluated in node:
                node.setdefault(key, node.pop(unevaluated))
    return node


def _without_property_names(node: Node, resolver: Any) -> Node:
    """Spell out a map whose keys are an enum's or match a pattern."""
    names, values = node.get("propertyNames"), node.get("additionalProperties", True)
    if not isinstance(names, dict):
        return node
    if isinstance(names.get("$ref"), str) and not _constraints(names).keys() - {"$ref"}:
        with contextlib.suppress(GrammarError), _references("$ref", ""):
            names = dict(resolver.lookup(names["$ref"]).contents)
    rest, names = {key: value for key, value in node.items() if key != "propertyNames"}, _constraints(names)
    if names.get("type") == "string":
        del names["type"]
    if not names:
        return rest
    if names.keys() <= {"minLength", "maxLength"}:
        names = {"pattern": rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"}
    if len(names) == 1 and not node.keys() & {"properties", "patternProperties"}:
        match names:
            case {"enum": list(keys)}:
                properties = {key: values for key in keys if isinstance(key, str)}
                return rest | {"properties": properties, "additionalProperties": False}
            case {"pattern": str(pattern)}:
                return rest | {"patternProperties": {pattern: values}, "additionalProperties": False}
    return node


def _require_tag(options: list[Any], discriminator: Any, definitions: Node) -> None:
    """pydantic needs a union's tag, but leaves it out of `required` if it has a default."""
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    for option in options if isinstance(tag, str) else ():
        if isinstance(option, dict) and "$ref" in option:
            option = referenced(option, definitions)
        if isinstance(option, dict) and tag in option.get("properties", ()):
            option["required"] = [*option.get("required", ()), tag]


def _constraints(node: Node) -> Node:
    return {key: value for key, value in node.items() if key in _ENFORCED or key in _NOT_ENFORCED}


def _is_idle(key: str, value: Any, node: Node) -> bool:
    match key:
        case "uniqueItems":
            return not value or node.get("maxItems") in (0, 1)
        case "if":
            return not node.keys() & {"then", "else"}
        case "not":
            return value is False
    return key != "contains" and value in ({}, True)


def _is_valid(key: str, value: Any) -> bool:
    if not isinstance(value, _ENFORCED[key]) or (isinstance(value, bool) and _ENFORCED[key] == int | float):
        return False
    if key == "type":
        return all(name in _TYPES for name in ([value] if isinstance(value, str) else value))
    if key == "required":
        return all(isinstance(name, str) for name in value)
    if key in _LEAST + _MOST:
        return value >= 0 and value % 1 == 0
    return value == value  # NaN isn't


def _is_rounded(value: Any) -> bool:
    return isinstance(value, int) and abs(value) > 2**53


def _inward(bound: float, direction: int) -> int:
    """The nearest number that llguidance holds exactly and that lets nothing more in."""
    if -bound * direction >= _LARGEST:
        return -_LARGEST * direction
    if abs(bound) > _LARGEST:
        raise Unenforceable("it leaves no int64")
    near = float(bound)
    return int(near if (int(near) - bound) * direction >= 0 else math.nextafter(near, direction * math.inf))
