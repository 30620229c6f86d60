"""Builds `Settings` from what users give: flags, then the environment, then a config file."""

import contextlib
import dataclasses
import difflib
import os
import re
from collections.abc import Mapping
from typing import Any, get_args, get_origin

from twostroke.cluster import files
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings, choices_of, flag_name
from twostroke.cluster.values import check_version, switch

CONFIG_VERSION = 1
MIN_SECRET_LENGTH = 16
ENVIRONMENT = {"api_key": "TWOSTROKE_API_KEY", "secret": "TWOSTROKE_SECRET"}
FIELDS = {setting.name: setting for setting in dataclasses.fields(Settings)}

_WHOLE_NUMBER = re.compile(r"[-+]?(?:[0-9]{1,18}|[0-9]{1,3}(?:[,_ ][0-9]{3}){1,5})")
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_KEYWORDS = {
    "draft": ("auto", "none", "lookup", "mtp"),
    "draft_length": ("auto",),
    "acceptance": ("real", "golden"),
    "ray": ("auto",),
}
_PATHS = ("model", "draft", "chat_template", "golden_table", "secret_file", "address_file", "log_dir")


def load_settings(config: files.AnyPath | None = None, flags: Mapping[str, Any] | None = None) -> Settings:
    """The settings of a command. A flag that is None was not given."""
    values = parse_values(read_config(config), str(config)) if config else {}
    values |= parse_values({name: os.environ.get(variable) or None for name, variable in ENVIRONMENT.items()})
    given = parse_values(flags or {})
    values |= given
    if "secret_file" in given or ("secret_file" in values and "secret" not in values):
        values["secret"] = files.read_text(values["secret_file"], max_bytes=4096).strip()
    if "secret" in values and len(values["secret"]) < MIN_SECRET_LENGTH:
        raise UserError(f"the cluster secret must have at least {MIN_SECRET_LENGTH} characters")
    if values.get("slurm"):  # nobody reaches a compute node's loopback, and other jobs may share the node
        values = {"host": "::" if ":" in values.get("advertise", "") else "0.0.0.0", "port": 0} | values
    return Settings(**values)


def read_config(path: files.AnyPath) -> dict[str, Any]:
    """A config file's entries under normal keys, without its version."""
    document = files.read_yaml(path, numbers=False)
    entries = files.normal_mapping({} if document is None else document, str(path))
    check_version(entries, CONFIG_VERSION, str(path))
    entries.pop("version", None)
    return entries


def settings_from_mapping(mapping: Mapping[str, Any], source: str = "", base: Settings | None = None) -> Settings:
    """`base` with the entries of `mapping` laid over it. `source` names the mapping in an error."""
    values = parse_values(mapping, source)
    try:
        return dataclasses.replace(base, **values) if base else Settings(**values)
    except UserError as error:
        raise UserError(f"{source}: {error}" if source else str(error)) from None


def changed_values(settings: Settings) -> dict[str, Any]:
    """The settings that differ from their defaults, secrets included; `settings_from_mapping` reads them back."""
    return {name: value for name, value in vars(settings).items() if value != FIELDS[name].default}


def parse_values(mapping: Mapping[str, Any], source: str = "") -> dict[str, Any]:
    """Typed values under their field names. An entry that is None is left out."""
    prefix = f"{source}: " if source else ""
    values = {}
    for name, raw in files.normal_mapping(dict(mapping), source or "the command line").items():
        if name not in FIELDS:
            close = difflib.get_close_matches(name[:80], FIELDS, n=1)
            raise UserError(f"{prefix}unknown setting {name[:80]!r}" + (f"; did you mean {close[0]}?" if close else ""))
        if raw is None or (raw == "" and source and FIELDS[name].repr):  # an empty key must not mean none
            continue
        try:
            values[name] = _convert(name, raw)
        except ValueError as expected:
            shown = "" if not FIELDS[name].repr else f", not {str(raw)[:80]!r}"
            raise UserError(f"{prefix}{name if source else flag_name(name)} must be {expected}{shown}") from None
    return values


def _convert(name: str, raw: Any) -> Any:
    """Raises a ValueError that says what was expected."""
    annotation = FIELDS[name].type
    if get_origin(annotation) is tuple:
        items = raw if isinstance(raw, list | tuple) else [raw]
        return tuple(word for item in items for word in _scalar_text(item).replace(",", " ").split())

    text, kinds = _scalar_text(raw), get_args(annotation) or (annotation,)
    word = text.lower()
    if choices := choices_of(annotation):
        if word == "none" and type(None) in kinds:
            return None
        if "on" in choices:
            with contextlib.suppress(UserError):
                return "on" if switch(word, name) else "off"
        if word not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return word
    if bool in kinds:
        return switch(word, name)
    if int in kinds:
        return None if word == "auto" and type(None) in kinds else _whole_number(text)
    if float in kinds:
        try:
            return float(text)
        except ValueError:
            raise ValueError("a number") from None
    return _text_value(name, raw, text)


def _scalar_text(raw: Any) -> str:
    if not isinstance(raw, str | int | float | os.PathLike):
        raise ValueError("a single value")
    text = str(int(raw) if isinstance(raw, float) and raw.is_integer() else raw).strip()
    if _CONTROL_CHARACTER.search(text):
        raise ValueError("one line of text")
    return text


def _whole_number(text: str) -> int:
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?[eE]\+?[0-9]{1,2}", text) and float(text).is_integer():
        return int(float(text))
    text = text.removesuffix(".0")
    if not _WHOLE_NUMBER.fullmatch(text):
        raise ValueError("a whole number")
    return int(re.sub("[,_ ]", "", text))


def _text_value(name: str, raw: Any, text: str) -> str:
    if not text:
        raise ValueError("some text")
    if not FIELDS[name].repr and not isinstance(raw, str):
        raise ValueError("in quotes, or it reads as a number")  # 007 would become 7
    if name == "draft_length":
        text = text.removesuffix(".0")
    if text.lower() in _KEYWORDS.get(name, ()):
        return text.lower()
    return os.path.expanduser(text) if name in _PATHS else text
