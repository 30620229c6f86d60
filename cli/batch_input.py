"""Reads a file in OpenAI's batch format. Each line is judged alone, down to its bytes."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twostroke.cluster import files, values
from twostroke.cluster.errors import UserError

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_KEYS = ("custom_id", "method", "url", "body")


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    digest: str  # of all that it asks for, whatever its place and its spacing
    custom_id: str | int | None = None
    url: str = ""
    body: bytes = b""
    error: tuple[str, str] | None = None  # a code and a message, if it cannot be sent
    model: Any = None  # as the body names it


class _Refusal(Exception):
    """Takes a code and a message."""


def read_lines(path: Path) -> list[Line]:
    """All but blank ones. Raises only if none can be sent."""
    lines: list[Line] = []
    taken: dict[str, int] = {}
    for number, text in enumerate(_read_text(path).replace("\r", "\n").split("\n"), start=1):
        if text := text.strip().removeprefix("\ufeff"):  # files that were joined keep their marks
            lines.append(_line(number, text, taken))
    if not lines:
        raise UserError(f"{path} holds no requests")
    if all(line.error for line in lines):
        cause = next(line.error[1] for line in lines if line.error)
        raise UserError(f"{path}: {cause}. No line is a request: each must be one JSON object with {', '.join(_KEYS)}")
    return lines


def _read_text(path: Path) -> str:
    """Unlike `files.read_text`, it keeps damaged bytes for their own line to fail."""
    try:
        with path.open("rb") as file:
            data = file.read(files.MAX_BYTES + 1)
        if len(data) > files.MAX_BYTES:
            raise UserError(f"{path} is larger than the limit of {files.MAX_BYTES:,} bytes")
        return data.decode(json.detect_encoding(data), "surrogateescape").replace("\r\n", "\n")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UserError(f"{path} is not a text file in a known encoding; save it as UTF-8") from None


def _line(number: int, text: str, taken: dict[str, int]) -> Line:
    """`taken` has the line of each id so far. A second use gets no id, so that it can't hide the first one's result."""
    custom_id = None
    try:
        fields = _fields(text)
        given = fields.get("custom_id")
        if type(given) not in (str, int) or given == "":
            raise _Refusal("invalid_custom_id", f"custom_id must be some text, not {values.shown(given)}")
        if (first := taken.setdefault(str(given), number)) != number:
            raise _Refusal("duplicate_custom_id", f"custom_id {values.shown(given)} is already that of line {first}")
        custom_id = given
        url, body = _url(fields), _body(fields.get("body"), str(given))
    except _Refusal as refusal:
        code, message = refusal.args
        return Line(number, _digest(f"line {number}"), custom_id, error=(code, f"line {number}: {message}"))
    # The order of keys inside a body can reach the prompt, as that of a tool's parameters does.
    digest = _digest(json.dumps([custom_id, url, body]))
    return Line(number, digest, custom_id, url, json.dumps(body).encode(), model=body.get("model"))


def _fields(text: str) -> dict[str, Any]:
    try:
        text.encode()
        return files.normal_mapping(files.parse_json(text.removesuffix(","), "it"), "it")
    except UnicodeError:
        raise _Refusal("invalid_json_line", "it has bytes that are not UTF-8; save the file as UTF-8") from None
    except UserError as error:
        raise _Refusal("invalid_json_line", str(error).replace("line 1 column", "column")) from None


def _url(fields: dict[str, Any]) -> str:
    if str(fields.get("method") or "POST").strip().upper() != "POST":
        raise _Refusal("invalid_method", f"method must be POST, not {values.shown(fields['method'])}")
    url = "/v1/" + str(fields.get("url")).strip().lower().strip("/").removeprefix("v1/")  # Azure's have no /v1
    if url not in ROUTES:
        raise _Refusal("invalid_url", f"url must be one of {', '.join(ROUTES)}, not {values.shown(fields.get('url'))}")
    return url


def _body(given: Any, custom_id: str) -> dict[str, Any]:
    """Without a seed it gets one from its id, so that its answer is the same in whichever run it is made."""
    if not isinstance(given, dict):
        raise _Refusal("invalid_body", f"body must be an object, not {values.shown(given)}")
    # These say how an answer is delivered, which the format has decided.
    body = {key: given[key] for key in sorted(given) if key not in ("stream", "stream_options", "background")}
    if body.get("seed") in (None, -1):
        body["seed"] = int(_digest(custom_id)[:12], 16)
    return body


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]
