"""Builds `Settings` from what users give: flags, then the environment, then a config file."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from twostroke.cluster import files
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings, parse_setting
from twostroke.cluster.values import check_keys, check_version, flag_name

CONFIG_VERSION = 1
MIN_SECRET_LENGTH = 16
ENVIRONMENT = {"api_key": "TWOSTROKE_API_KEY", "secret": "TWOSTROKE_SECRET"}
FIELDS = {setting.name: setting for setting in dataclasses.fields(Settings)}


def load_settings(config: files.AnyPath | None = None, flags: Mapping[str, Any] | None = None) -> Settings:
    """The settings of a command. A flag that is None was not given."""
    values = _read_config(config) if config else {}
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


def _read_config(path: files.AnyPath) -> dict[str, Any]:
    document = files.read_yaml(path, numbers=False)
    entries = files.normal_mapping({} if document is None else document, str(path))
    check_version(entries, CONFIG_VERSION, str(path))
    entries.pop("version", None)
    return parse_values(entries, str(path))


def settings_from_mapping(mapping: Mapping[str, Any]) -> Settings:
    return Settings(**parse_values(mapping))


def changed_values(settings: Settings) -> dict[str, Any]:
    """The settings that differ from their defaults, secrets included; `settings_from_mapping` reads them back."""
    return {name: value for name, value in vars(settings).items() if value != FIELDS[name].default}


def parse_values(mapping: Mapping[str, Any], source: str = "") -> dict[str, Any]:
    """Typed values under their field names. An entry that is None is left out."""
    entries = files.normal_mapping(dict(mapping), source or "the command line")
    check_keys(entries, FIELDS, source or "the command line", "setting")
    return {
        name: parse_setting(FIELDS[name], value, f"{source}: {name}" if source else flag_name(name))
        for name, value in entries.items()
        if value is not None and not (value == "" and source and FIELDS[name].repr)  # an empty key must not mean none
    }
