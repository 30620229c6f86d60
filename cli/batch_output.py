"""A batch's results, which are also all that it needs to resume.

Results are appended as they come, and put in the input's order at the end. A result's `id` has the format's version, a
digest of what decides the model's text, and a digest of its request.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from twostroke.cli.batch_input import Line
from twostroke.cluster.errors import UserError

VERSION = 1

_OPENING = b'{"id": "batch_req_v'
_ID = re.compile(r"batch_req_v\d+_[0-9a-f]+_[0-9a-f]+")
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # some readers split lines at these


class _Span(NamedTuple):
    offset: int
    size: int


class Output:
    def __init__(self, path: Path, file: BinaryIO, model_digest: str, lines: Sequence[Line]) -> None:
        self.path, self.old_path = path, path.with_name(path.name + ".old")
        self._file, self._prefix, self._lines = file, f"batch_req_v{VERSION}_{model_digest}_", lines
        self._spans: dict[str, _Span] = {}  # by the request's digest
        self._superseded: list[_Span] = []
        self._resume()

    def has(self, line: Line) -> bool:
        return line.digest in self._spans

    def add(self, line: Line, response: dict[str, Any] | None, error: tuple[str, str] | None = None) -> None:
        failure = {"code": error[0], "message": error[1]} if error else None
        record = {"id": self._prefix + line.digest, "custom_id": line.custom_id, "response": response, "error": failure}
        # Only a lone surrogate can't be encoded, and its replacement is JSON's own escape.
        data = json.dumps(record, ensure_ascii=False).translate(_LINE_BREAKS).encode(errors="backslashreplace") + b"\n"
        with _naming_failure(self.path):
            self._spans[line.digest] = _Span(self._file.seek(0, os.SEEK_END), len(data))
            self._file.write(data)
            self._file.flush()

    def finish(self) -> int:
        """Put the results in order, in one step. Returns how many that no line asks for went to `old_path`."""
        target = self.path.resolve()
        partial = target.with_name(f".{target.name}.partial")
        with _naming_failure(self.path):
            if self._superseded:
                self._copy(self._superseded, self.old_path, "ab")
            try:
                self._copy([self._spans[line.digest] for line in self._lines], partial, "wb")
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
        return len(self._superseded)

    def _copy(self, spans: Sequence[_Span], path: Path, mode: str) -> None:
        with path.open(mode) as copy:
            shutil.copymode(self.path, path)
            for span in spans:
                copy.write(os.pread(self._file.fileno(), span.size, span.offset).rstrip() + b"\n")
            copy.flush()
            os.fsync(copy.fileno())

    def _resume(self) -> None:
        """Failed lines count as missing, so they are tried again."""
        wanted = {line.digest for line in self._lines}
        offset, ours, torn, data = 0, False, False, b""
        self._file.seek(0)
        for data in self._file:
            span, offset = _Span(offset, len(data)), offset + len(data)
            if result := _parse(data):
                ours, (name, succeeded) = True, result
                if succeeded and not name.startswith(self._prefix):
                    raise UserError(
                        f"{self.path} has answers of another model, precision, template or parser; "
                        "run with the settings that made them, or name another --out"
                    )
                if succeeded and name.removeprefix(self._prefix) in wanted:
                    self._spans[name.removeprefix(self._prefix)] = span
                elif succeeded:
                    self._superseded.append(span)
            elif not data.endswith(b"\n") and _OPENING.startswith(data[: len(_OPENING)].rstrip(b"\0")):
                torn = True  # a write that was cut short, or that a crashed host left as zeros
            elif data.strip():
                self._superseded.append(span)
        if self._superseded and not ours:
            raise UserError(f"{self.path} exists, and holds no results of `twostroke batch`; name another --out")
        if torn:
            self._file.truncate(offset - len(data))
        elif data and not data.endswith(b"\n"):
            self._file.write(b"\n")


@contextlib.contextmanager
def open_output(path: Path, model_digest: str, lines: Sequence[Line]) -> Iterator[Output]:
    if path.exists() and not path.is_file():
        raise UserError(f"--out {path} is not a plain file, which a batch needs to resume")
    with _naming_failure(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    try:
        with _naming_failure(path):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            output = Output(path, file, model_digest, lines)
        yield output
    finally:
        with contextlib.suppress(OSError):  # a write that failed has said so
            file.close()


def _parse(data: bytes) -> tuple[str, bool] | None:
    """A result's id, and whether it has an answer."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        record = json.loads(data)
        if _ID.fullmatch(record["id"]):
            return record["id"], bool(record["response"]) and record["response"]["status_code"] == 200
    return None


@contextlib.contextmanager
def _naming_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise UserError(f"another batch is writing {path}") from None
    except OSError as error:
        raise UserError(f"cannot write {error.filename or path}: {error.strerror}") from None
