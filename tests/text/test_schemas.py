"""Schemas as generators write them: what the grammar allows fits by `jsonschema`, and what users mean is allowed."""

import datetime
import decimal
import enum
import itertools
import json
import pathlib
import random
import re
import sys
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLTokenizer
from pydantic import Field

from tests.support.grammars import multiples, record
from twostroke.text.grammar.compiler import Compiler
from twostroke.text.grammar.launcher import GrammarError
from twostroke.text.grammar.rules import json_rule, lark_rule
from twostroke.text.grammar.schema import _ENFORCED, _NOT_ENFORCED

BYTES = LLTokenizer("byte")
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{draft}/schema#"} for draft in (4, 7))


def compiled(schema, strict=True):
    return Compiler(BYTES, lambda part: None).compile("start: " + json_rule(schema, strict=strict, where="tool 'it'"))


def allows(matcher, value):
    text = list(json.dumps(value, ensure_ascii=False).encode())
    matcher = matcher.deep_copy()
    return matcher.try_consume_tokens(text) == len(text) and matcher.is_accepting()


def samples(start, count):
    """Random walks through the grammar, which lean towards its end."""
    rng = random.Random(0)
    for _ in range(count):
        matcher, text = start.deep_copy(), bytearray()
        while len(text) < 400:
            allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias]
            if matcher.is_accepting() and (not allowed or rng.random() < 0.3):
                yield json.loads(text)
                break
            closing, plain = [byte for byte in allowed if byte in b'"]},@'], [byte for byte in allowed if byte < 128]
            text.append(rng.choice((closing if rng.random() < 0.25 else plain) or allowed))
            matcher.consume_token(text[-1])


def is_valid(schema, value):
    return jsonschema.validators.validator_for(schema)(schema).is_valid(value)


def of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def matching(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]


class Branch(pydantic.BaseModel):
    kind: Literal["branch"]
    child: Annotated["Leaf | Branch", Field(discriminator="kind", deprecated=True)]


class Named(pydantic.BaseModel):
    kind: Literal["named"] = "named"
    name: Colour


class Plain(pydantic.BaseModel):
    kind: Literal["plain"] = "plain"


LEAF = {"kind": "leaf"}
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"  # as pydantic 2.12 starts them
LIST = {"type": "object", "properties": {"next": {"$ref": "#", "type": "object", "nullable": True}}}
# Each is enforced in full: the schema, values that it must allow, and values that it must not.
CASES = {
    "Decimal": (of(Annotated[decimal.Decimal, Field(max_digits=6, decimal_places=2)]), [1.5, "12.50"], [None]),
    "Decimal's pattern": (matching(DECIMAL + r"\d*\.?\d*$"), ["-1.50", ".5"], ["", "-.", "1a"]),
    "Decimal's digits": (
        matching(DECIMAL + r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"),
        ["123.45", "7", "-0.500"],
        ["", "1.234", "1234.5"],
    ),
    "an address": (
        matching(r"^(?!\.)(?!.*\.\.)[\w.+\-]*\w@(\w+\.)+[a-z]{2,}$", format="email", maxLength=254),
        ["a.b@c.org"],
        [".a@c.org", "a..b@c.org"],
    ),
    "a password": (matching(r"^(?=.*[a-z])(?=.*\d).+$", minLength=4), ["ab12"], ["abcd", "1234", "a1"]),
    "no NUL": (matching(r"^[^\0]+$"), ["a b"], ["a\0", ""]),
    "int64": (of(Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]), [0, -(2**62), 2**63 - 2000], [2**63, -(2**63) - 1]),
    "open int64": (of(Annotated[int, Field(gt=-(2**63), lt=2**63)]), [2**62], [2**63, -(2**63)]),
    "uint64": (of(Annotated[int, Field(ge=0, le=2**64 - 1)]), [2**62], [-1, 2**64]),
    "no double": (of(Annotated[int, Field(ge=0, le=2**60 - 1)]), [2**59], [2**60]),
    "double": (of(Annotated[float, Field(ge=-sys.float_info.max, le=sys.float_info.max)]), [-1.5, 10**15], [10**309]),
    "float": ({"type": "number", "format": "float", "minimum": 0, "maximum": 3.4028235e38}, [0.25], [-1, 10**39]),
    "formats": (
        of(tuple[pathlib.Path, pydantic.UUID4, pydantic.SecretStr, bytes, datetime.date]),
        [["a/b", str(uuid.UUID(int=1, version=4)), "", "x", "2024-02-29"]],
        [["a/b", "no", "", "x", "2024-02-29"]],
    ),
    "a tagged union": (of(Branch), [{"kind": "branch", "child": {"kind": "branch", "child": LEAF}}], [LEAF]),
    "keys of an enum": (of(dict[Colour, int]), [{"green": 1}], [{"blue": 1}, {"red": "1"}]),
    "keys by pattern": (
        {"type": "object", "propertyNames": matching("^x-"), "additionalProperties": INTEGER},
        [{"x-a": 1}],
        [{"a": 1}],
    ),
    "short keys": ({"type": "object", "propertyNames": {"maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
    "any keys": ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, [{"a": 1}], [{"a": ""}]),
    "never": (record(a={"anyOf": [{"not": {}}, STRING]}), [{"a": ""}], [{"a": 1}]),
    "recursion beside a type": (LIST, [{"next": {"next": {}}}], [{"next": {"next": 1}}]),
    "a pointer to a property": (
        record(a=INTEGER, b={"$ref": "#/properties/a"}),
        [{"a": 1, "b": 2}],
        [{"a": 1, "b": ""}],
    ),
    "components": ({"$ref": "#/components/a~1b", "components": {"a/b": matching(r"^[^\0]$")}}, ["a"], ["ab"]),
    "an anchor": ({"$ref": "#a", "$defs": {"x": {"$anchor": "a"} | INTEGER}}, [1], [""]),
    "an id": ({"$id": "urn:a", "$ref": "urn:b", "$defs": {"x": {"$id": "urn:b"} | INTEGER}}, [1], [""]),
    "a relative id": (
        {
            "$id": "http://a.invalid/",
            "$ref": "x/b",
            "$defs": {"b": {"$id": "x/b", "$ref": "c"}, "c": {"$id": "x/c"} | INTEGER},
        },
        [1],
        [""],
    ),
    "draft 4": (DRAFT_4 | INTEGER | {"minimum": 0, "exclusiveMinimum": True, "maximum": 2}, [1, 2], [0, 3]),
    "draft 7": (
        DRAFT_7
        | {"type": "array", "items": [{"$ref": "#/definitions/a"}], "additionalItems": STRING}
        | {"definitions": {"a": INTEGER}},
        [[1, "a"]],
        [["a"], [1, 1]],
    ),
    "Java's sizes": ({"type": "array", "items": STRING | {"maxLength": 2**32}, "maxItems": 2**31 - 1}, [["a"]], [[1]]),
    "idle keywords": ({"type": "array", "items": INTEGER, "uniqueItems": False, "deprecated": True}, [[1, 1]], [[""]]),
    "unevaluated": ({"type": "object", "properties": {"a": INTEGER}, "unevaluatedProperties": False}, [{}], [{"b": 1}]),
    "properties named as keywords": (record(pattern=STRING, format=INTEGER), [{"pattern": "(", "format": 1}], [{}]),
    "cents": ({"type": "number", "multipleOf": 0.25, "minimum": 0, "maximum": 9}, [1.75], [1.8]),
}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_a_schema_is_enforced(name, strict):
    schema, good, bad = CASES[name]
    matcher = compiled(schema, strict)
    assert [value for value in good if not (is_valid(schema, value) and allows(matcher, value))] == []
    assert [value for value in bad if allows(matcher, value)] == []
    drawn = list(samples(matcher, 5))
    assert drawn and [value for value in drawn if not is_valid(schema, value)] == []


# The keyword, a schema that has it, a value that only it forbids, and one that the rest of the schema forbids.
UNENFORCEABLE = [
    ("uniqueItems", of(set[int]), [1, 1], [""]),
    ("pattern", matching(r"^(a)\1$", maxLength=2), "ab", "abc"),
    ("pattern", matching(r"^a+(?<!aa)$"), "aa", 1),
    ("not", INTEGER | {"not": {"const": 1}}, 1, ""),
    ("if", INTEGER | {"if": {"minimum": 1}, "then": {"minimum": 5}}, 2, ""),
    ("contains", {"type": "array", "contains": INTEGER}, [], 1),
    ("dependentRequired", {"type": "object", "dependentRequired": {"a": ["b"]}}, {"a": 1}, 1),
    ("propertyNames", {"type": "object", "propertyNames": {"not": {"const": "ab"}}}, {"ab": 1}, 1),
    ("patternProperties", record() | {"patternProperties": {"a": INTEGER, "b": INTEGER}}, {"c": 1}, 1),
    ("multipleOf", INTEGER | {"multipleOf": 10**9 + 7}, 1, ""),
    ("const", INTEGER | {"const": 2**53 + 1}, 2**53, ""),
    ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}, 1, ""),
]


@pytest.mark.parametrize(("keyword", "schema", "slips", "bad"), UNENFORCEABLE, ids=[case[0] for case in UNENFORCEABLE])
def test_what_cannot_be_enforced_is_skipped_unless_strict(keyword, schema, slips, bad):
    whole = record(a=schema)
    assert not is_valid(whole, {"a": slips})
    lenient = compiled(whole, strict=False)
    assert allows(lenient, {"a": slips}) and not allows(lenient, {"a": bad})
    with pytest.raises(GrammarError, match=f"^tool 'it': `{keyword}` at #/properties/a can't be enforced"):
        compiled(whole)


def test_a_union_whose_tags_have_defaults_is_enforced():
    schema = of(Annotated[Named | Plain, Field(discriminator="kind")])
    matcher = compiled(schema)
    assert allows(matcher, {"kind": "named", "name": "red"}) and allows(matcher, {"kind": "plain"})
    assert not allows(matcher, {"name": "red"})  # it fits both
    assert all(is_valid(schema, value) for value in samples(matcher, 10))


def test_a_standard_format_is_enforced_or_refused_if_strict():
    assert allows(compiled(of(re.Pattern), strict=False), "(")
    with pytest.raises(GrammarError, match="`format` at # can't be enforced"):
        compiled(of(re.Pattern))


def test_another_document_is_never_fetched():
    schema = record(a={"$ref": "https://example.invalid/a.json"})
    assert allows(compiled(schema, strict=False), {"a": 1})
    with pytest.raises(GrammarError, match=r"`\$ref` at #/properties/a can't be enforced"):
        compiled(schema)


def test_divisors_share_a_budget_so_that_sixteen_large_ones_are_refused_at_once():
    with pytest.raises(GrammarError, match=r"`multipleOf` at #/properties/f\d+ can't be enforced"):
        compiled(multiples(16))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "nonsense"}, "`type` at #/properties/a can't be"),
        ({"minLength": "3"}, "`minLength` at #/properties/a can't be"),
        ({"multipleOf": False}, "`multipleOf` at #/properties/a can't be"),
        ({"required": [1]}, "`required` at #/properties/a can't be"),
        ({"items": [3]}, "#/properties/a/prefixItems/0 must be a schema"),
        ({"$ref": "#/$defs/absent"}, r"`\$ref` at #/properties/a leads nowhere"),
        (INTEGER | {"minimum": 2, "maximum": 1}, "required property 'a' is unsatisfiable"),
    ],
)
def test_an_invalid_schema_is_refused_even_if_not_strict(schema, cause):
    with pytest.raises(GrammarError, match=f"^tool 'it': .*{cause}"):
        compiled(record(a=schema), strict=False)


def test_loose_spellings_mean_what_they_seem_to():
    schema = {"type": "OBJECT", "required": None, "properties": {"a": {"type": "INTEGER", "required": True}}}
    matcher = compiled(schema)
    assert allows(matcher, {"a": 1}) and not allows(matcher, {"a": ""})


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[^]\0$", "\n\0", "a"),
        (r"^(?<name>[[\]\b])\cJ$", "[\n", "b\n"),
        (r"^\ud83d\ude00\u{41}$", "😀A", "A"),
        (r"^{a}{,2}\Z", "{a}}", "{a}}}"),
        (r"^\p{Lu}[[:digit:]]$", "É1", "é1"),
    ],
)
def test_each_dialect_of_patterns(pattern, good, bad):
    matcher = compiled(matching(pattern))
    assert allows(matcher, good) and not allows(matcher, bad)


def test_lookaheads_agree_with_pythons():
    rng = random.Random(0)
    texts = ["".join(letters) for size in range(4) for letters in itertools.product("ab.", repeat=size)]

    def sequence():
        atoms = ("a", "b", r"\.", ".", "[^a]", "(a|bb)", r"\w")
        return "".join(rng.choice(atoms) + rng.choice(("", "", "*", "?", "+?")) for _ in range(rng.randint(1, 2)))

    for _ in range(40):
        ahead = (f"(?{rng.choice('=!')}{sequence()}{rng.choice(('', '$', '|b$'))})" for _ in range(rng.randint(1, 2)))
        pattern = f"^{''.join(ahead)}{sequence()}{rng.choice(('', '$'))}"
        matcher = compiled({"anyOf": [matching(pattern), {"type": "null"}]})
        assert [text for text in texts if allows(matcher, text) != bool(re.search(pattern, text))] == [], pattern


def test_a_clients_own_rules_are_named_and_may_hold_what_looks_like_a_mark():
    def compile_rules(definition):
        return Compiler(BYTES, lambda part: None).compile("start: " + lark_rule(definition, where="tool 'it'"))

    assert allows(compile_rules('start: %json\t{"type": "integer"}\t'), 7)
    with pytest.raises(GrammarError, match=r"^tool 'it': .*missing"):
        compile_rules("start: missing")


def test_any_value_under_any_keyword_compiles_or_is_refused_by_name():
    rng = random.Random(0)
    keywords = [*_ENFORCED, *_NOT_ENFORCED, "$id", "$schema", "$anchor", "$defs", "discriminator", "additionalItems"]
    texts = ["", "#", "#/0", "string", "object", "(?=", "(?!a", "[", "\\", r"\u{fffffffffff}", r"\ud800", "http://["]
    leaves = [None, True, False, 0, -1, 0.5, 1e300, float("inf"), float("nan"), 10**400, *texts]

    def value(depth):
        kind = rng.randrange(4) if depth else 0
        if kind == 1:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        return rng.choice(leaves) if kind == 0 else schema(depth - 1)

    def schema(depth):
        return {rng.choice(keywords): value(depth) for _ in range(rng.randrange(4))}

    outcomes = set()
    for index in range(1000):
        try:
            outcomes.add(compiled(schema(2), strict=index % 2 == 0).is_error())
        except GrammarError as error:
            outcomes.add(str(error)[:9])
    assert outcomes == {False, "tool 'it'"}
