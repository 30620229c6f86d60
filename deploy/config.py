"""Builds `Settings` from what users give: flags, then the environment, then a config file."""

import dataclasses
import difflib
import logging
import os
from collections.abc import Mapping
from typing import Any

from twostroke.cluster import files
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings, parse_setting
from twostroke.cluster.values import check_keys, check_version, flag_name, shown
from twostroke.deploy import vllm

log = logging.getLogger(__name__)

CONFIG_VERSION = 1
MIN_SECRET_LENGTH = 16
ENVIRONMENT = {
    "api_key": "TWOSTROKE_API_KEY",
    "secret": "TWOSTROKE_SECRET",
    "kv_store": "TWOSTROKE_KV_STORE",
    "response_store": "TWOSTROKE_RESPONSE_STORE",
}
FIELDS = {setting.name: setting for setting in dataclasses.fields(Settings)}
_FLAGS = "the command line"


def load_settings(config: files.AnyPath | None = None, flags: Mapping[str, Any] | None = None) -> Settings:
    """The settings of a command, from our flags and vLLM's. A flag that is None was not given."""
    flags = files.normal_mapping({key: value for key, value in (flags or {}).items() if value is not None}, _FLAGS)
    overridden = {key.removeprefix("no_") for key in flags if vllm.is_switch(key)}
    entries = _read_config(config) if config else {}
    entries = {key: value for key, value in entries.items() if key.removeprefix("no_") not in overridden}
    model = flags.get("model") or entries.get("model")
    sources = _Source(entries, str(config or ""), model), _Source(flags, "", model)
    _refuse_unsupported([line for source in sources for line in source.unsupported()])

    values, given = (source.values() for source in sources)
    values |= parse_values({name: os.environ.get(variable) or None for name, variable in ENVIRONMENT.items()})
    values |= given
    if "secret_file" in given or ("secret_file" in values and "secret" not in values):
        values["secret"] = files.read_text(values["secret_file"], max_bytes=4096).strip()
    if "secret" in values and len(values["secret"]) < MIN_SECRET_LENGTH:
        raise UserError(f"the cluster secret must have at least {MIN_SECRET_LENGTH} characters")
    if values.get("slurm"):  # nobody reaches a compute node's loopback, and other jobs may share the node
        values = {"host": "::" if ":" in values.get("advertise", "") else "0.0.0.0", "port": 0} | values
    # Unlike the other keywords, this one yields to a folder of that name.
    if values.get("draft", "").lower() == "dspark" and not os.path.isdir(values["draft"]):
        values["draft"] = "dspark"
    settings = Settings(**values)
    notes = [note for source in sources for note in source.notes()]
    if os.environ.get(vllm.KEY_VARIABLE) and not settings.api_key:
        notes.append((f"${vllm.KEY_VARIABLE}", f"it is not read, so no key is required; set ${ENVIRONMENT['api_key']}"))
    _tell_notes(notes)
    return settings


class _Source:
    """The entries of a config file, or without a `path` those of the command line."""

    def __init__(self, entries: Mapping[str, Any], path: str, model: object) -> None:
        self._path = path
        self._reading = vllm.read(entries, self._name, model)

    def _name(self, key: str) -> str:
        return f"{self._path}: {key}" if self._path else _as_flag(key)

    def unsupported(self) -> list[str]:
        """A value is never shown, since an unknown flag's may be a secret."""
        lines = [f"{self._name(key)} is not supported: {reason}" for key, reason in self._reading.refusals.items()]
        for key in self._reading.rest:
            if key not in FIELDS:
                meant = _misspelt(key)
                hint = f"; did you mean {meant if self._path else flag_name(meant)}?" if meant else ""
                what = f"{self._path}: unknown setting {shown(key)}" if self._path else f"unknown flag {_as_flag(key)}"
                lines.append(what + hint)
        return lines

    def values(self) -> dict[str, Any]:
        typed = parse_values(self._reading.rest, self._path)
        origins = {name: name for name in typed}
        for key, becomes in self._reading.settings:
            value = parse_setting(FIELDS[becomes.setting], becomes.value, self._name(key))
            if typed.setdefault(becomes.setting, value) != value:
                raise UserError(f"{self._name(key)} contradicts {self._name(origins[becomes.setting])}")
            origins.setdefault(becomes.setting, key)
        return typed

    def notes(self) -> list[tuple[str, str]]:
        return [(key if self._path else _as_flag(key), text) for key, text in self._reading.notes.items()]


def _as_flag(key: str) -> str:
    name, dot, inner = shown(key)[1:].removesuffix("'").partition(".")
    return (flag_name(name) if len(name) > 1 else f"-{name}") + dot + inner


def _misspelt(key: str) -> str | None:
    """The name that is one slip away. A looser match would offer a flag that means something else."""
    for name in difflib.get_close_matches(key[:80], [*FIELDS, *vllm.KNOWN], n=1, cutoff=0.75):
        if sum(line[0] in "+-" for line in difflib.ndiff(key, name)) <= 2:
            return name
    return None


def _refuse_unsupported(lines: list[str]) -> None:
    if len(lines) > 1:
        raise UserError(
            f"{len(lines)} flags can't be used (docs/from-vllm.md has those of vLLM):\n  " + "\n  ".join(lines)
        )
    if lines:
        raise UserError(lines[0])


def _tell_notes(notes: list[tuple[str, str]]) -> None:
    for text in dict.fromkeys(text for _, text in notes):
        log.warning("note: %s: %s", ", ".join(name for name, other in notes if other == text), text)


def _read_config(path: files.AnyPath) -> dict[str, Any]:
    document = files.read_yaml(path, numbers=False)
    entries = files.normal_mapping({} if document is None else document, str(path))
    check_version(entries, CONFIG_VERSION, str(path))
    entries.pop("version", None)
    return entries


def settings_from_mapping(mapping: Mapping[str, Any]) -> Settings:
    return Settings(**parse_values(mapping))


def changed_values(settings: Settings) -> dict[str, Any]:
    """The settings that differ from their defaults, secrets included; `settings_from_mapping` reads them back."""
    return {name: value for name, value in vars(settings).items() if value != FIELDS[name].default}


def parse_values(mapping: Mapping[str, Any], source: str = "") -> dict[str, Any]:
    """Typed values under their field names. An entry that is None is left out."""
    entries = files.normal_mapping(dict(mapping), source or _FLAGS)
    check_keys(entries, FIELDS, source or _FLAGS, "setting")
    return {
        name: parse_setting(FIELDS[name], value, f"{source}: {name}" if source else flag_name(name))
        for name, value in entries.items()
        if value is not None and not (value == "" and source and FIELDS[name].repr)  # an empty key must not mean none
    }
