"""Reads the text, JSON and YAML files that users write, writes files whole, and finds the cache folder.

A file reads the same whatever its line ends or byte order mark. Anything wrong with it is a `UserError` that names it.
Libraries are imported where they are used, since `twostroke --help` imports this module.
"""

import json
import os
import re
import secrets
from pathlib import Path
from typing import Any

from twostroke.cluster.errors import UserError

MAX_BYTES = 2**30
MAX_YAML_BYTES = 2**20
MAX_DEPTH = 64

AnyPath = str | os.PathLike[str]


def read_text(path: AnyPath, max_bytes: int = MAX_BYTES) -> str:
    """The file's text with \\n line ends, from UTF-8, marked UTF-16 or UTF-32, or else Windows-1252."""
    from charset_normalizer import from_bytes

    too_large = UserError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            if os.fstat(file.fileno()).st_size > max_bytes:
                raise too_large
            data = bytearray()
            while chunk := file.read(2**20):  # a pipe has no size to check beforehand
                data += chunk
                if len(data) > max_bytes:
                    raise too_large
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    text = from_bytes(
        data,
        cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"],
        # Any bytes decode as Windows-1252, so it must not compete for UTF-8, intact or damaged.
        cp_exclusion=None if data.decode("utf-8", "ignore").isascii() else ["cp1252"],
        threshold=1.2,  # the default takes a line such as "¿Qué? ¡Sí!" for noise
    ).best()
    if text is None or "\0" in str(text):
        raise UserError(f"{path} is not a text file in a known encoding; save it as UTF-8")
    return str(text).replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, source: str) -> Any:
    """`source` names the text in an error."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise UserError(f"{source} is nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise UserError(f"{source} is not valid JSON: {error}") from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        if not containers:
            return value
        level = [item for container in containers for item in container]
    raise UserError(f"{source} is nested more than {MAX_DEPTH} deep")


def read_json(path: AnyPath) -> Any:
    return parse_json(read_text(path), str(path))


def read_yaml(path: AnyPath, *, numbers: bool = True) -> Any:
    """Plain data from a YAML or JSON file; None if it is empty. See `yaml_loader` for how scalars read.

    With `numbers=False`, numbers stay the text they were written as: 007, 3.10.
    """
    from twostroke.cluster.yaml_loader import parse_yaml

    return parse_yaml(read_text(path, MAX_YAML_BYTES), str(path), MAX_DEPTH, numbers)


def normal_key(key: object) -> str:
    """`Draft-Length`, `--draft-length` and `draft length` all become `draft_length`."""
    return re.sub(r"[-_\s]+", "_", str(key).strip().lstrip("-")).lower()


def normal_mapping(value: Any, source: str) -> dict[str, Any]:
    """A mapping under normal keys. Refuses anything else, and two spellings of one key."""
    if not isinstance(value, dict):
        raise UserError(f"{source} must hold `name: value` pairs")
    mapping: dict[str, Any] = {}
    for key, item in value.items():
        if normal_key(key) in mapping:
            raise UserError(f"{source} gives {str(key)[:80]!r} twice")
        mapping[normal_key(key)] = item
    return mapping


def write_text(path: AnyPath, text: str, mode: int = 0o666) -> None:
    """Replace the file in one step, so that neither a reader nor a crash sees half of it."""
    target = Path(path).expanduser()
    try:
        if target.exists() and not target.is_file():  # such as /dev/stdout, which must not be replaced
            target.write_text(text, encoding="utf-8")
            return
        target = target.resolve()  # through a link, not over it
        partial = target.parent / f".{secrets.token_hex(8)}.partial"
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8") as file:
                file.write(text)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def remove(path: AnyPath) -> None:
    """Remove a plain file, if it is still there."""
    if os.path.isfile(path) and not os.path.islink(path):
        Path(path).unlink(missing_ok=True)


def cache_dir() -> Path:
    """Where everything that can be made again is kept. It may not exist yet."""
    import platformdirs

    return Path(os.environ.get("TWOSTROKE_CACHE") or platformdirs.user_cache_dir("twostroke"))
