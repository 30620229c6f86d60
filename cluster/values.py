"""Typed values out of flags and files, where 3, "3" and 3.0 all mean three.

pydantic converts and checks them, and this module words its errors. Its core is enough for single values, and starts
in a fifth of the time, which every process pays.
"""

import contextlib
import dataclasses
import difflib
import functools
import re
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any, get_args

from twostroke.cluster import files
from twostroke.cluster.errors import UserError

# By pydantic's type of error, or else by that type's first word.
_EXPECTED = {
    "greater_than_equal": "at least {ge:.16g}",
    "less_than_equal": "at most {le:.16g}",
    "literal": "one of {expected}",
    "int": "a whole number",
    "float": "a number",
    "finite": "a number",
    "bool": "on or off",
    "string": "some text",
}
_WITH_UNIT = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?([kmgt]?)(i?b|i|)", re.IGNORECASE)


def without_unit(text: str, what: str, of_bytes: bool) -> str:
    """8k is 8,000 and 8K is 8,192, as in vLLM. Bytes may also be 10GB or 4GiB. Any other text comes back as it is."""
    found = _WITH_UNIT.fullmatch(text)
    if not found or not (found[2] or found[3].lower() == "b"):
        return text
    number, prefix, unit = found[1], found[2], found[3].lower()
    if unit and not of_bytes:
        raise UserError(f"{what} counts tokens, not bytes: {shown(text)}")
    binary = "i" in unit or (not unit and prefix.isupper())
    return str(int(Fraction(number) * (1024 if binary else 1000) ** " kmgt".index(prefix.lower() or " ")))


def parse(kind: Any, value: Any, what: str, low: float = 0, high: float = 2**53) -> Any:
    """`value` as an int, float, bool, str or `Literal`, never as None. `low` and `high` bound a number."""
    from pydantic_core import ValidationError  # `twostroke --help` does without

    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    plain = (value.strip() or None) if isinstance(value, str) else value
    if isinstance(value, bool):
        plain = str(value)  # pydantic would take true for 1
    elif isinstance(value, str) and kind in (int, float):
        with contextlib.suppress(ValueError):
            plain = float(value)  # 1e5 is whole too
    try:
        return _validator(kind, low, high).validate_python(plain)
    except ValidationError as error:
        fault = error.errors()[0]
        expected = _EXPECTED.get(fault["type"]) or _EXPECTED[fault["type"].partition("_")[0]]
        expected = expected.format(**fault.get("ctx", {})).replace("' or '", ", ").replace("'", "")
        raise UserError(f"{what} must be {expected}, not {shown(value)}") from None


@functools.cache
def _validator(kind: Any, low: float, high: float) -> Any:
    from pydantic_core import SchemaValidator, core_schema

    if kind is int:
        return SchemaValidator(core_schema.int_schema(ge=int(low), le=int(high)))
    if kind is float:
        return SchemaValidator(core_schema.float_schema(ge=low, le=high, allow_inf_nan=False))
    if kind is str:
        return SchemaValidator(core_schema.str_schema(coerce_numbers_to_str=True))
    return SchemaValidator(core_schema.bool_schema() if kind is bool else core_schema.literal_schema([*get_args(kind)]))


def bounded(default: Any, low: float, high: float = 2**53) -> Any:
    """A dataclass's field with the bounds that `parse_fields` enforces."""
    return dataclasses.field(default=default, metadata={"low": low, "high": high})


def parse_fields(record: Any, given: Any, source: str = "") -> dict[str, Any]:
    """The entries of `given` that are not None, typed as the fields of the dataclass `record`.

    A field's metadata may name a function `parse(value, what)` of its own. Without a `source`, errors name flags.
    """
    fields = {field.name: field for field in dataclasses.fields(record)}
    entries = files.normal_mapping(given, source or "the command line")
    check_keys(entries, fields, source or "the command line")
    parsed = {}
    for name, value in entries.items():
        if value is not None:
            field, what = fields[name], f"{source}: {name}" if source else flag_name(name)
            own = field.metadata.get("parse")
            parsed[name] = own(value, what) if own else parse(field.type, value, what, **field.metadata)
    return parsed


def check_keys(mapping: Mapping[str, Any], known: Collection[str], source: str, noun: str = "key") -> None:
    for key in mapping:
        if key not in known:
            close = difflib.get_close_matches(key[:80], known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the {noun}s are {', '.join(known)}"
            raise UserError(f"{source}: unknown {noun} {shown(key)}; {hint}")


def check_version(mapping: Mapping[str, Any], version: int, source: str, oldest: int | None = None) -> None:
    found, known = mapping.get("version"), range(oldest or version, version + 1)
    if found is not None and parse(float, found, f"{source}: version") not in known:
        raise UserError(f"{source} has version {found}, but this release reads version {' or '.join(map(str, known))}")


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def shown(value: Any) -> str:
    """A user's value, short and on one line."""
    return repr(value)[:80]
