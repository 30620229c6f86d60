"""The tier in a folder: a file for each entry, with its stamp as the time of modification.

Readers take no lock. Writers take turns, and keep the folder's size in a ledger, so that none need list it until it
is full. The ledger is written before the entries, so a writer that is killed leaves it too high, never too low.
"""

import contextlib
import errno
import os
import stat
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from twostroke.cluster.messages import TierName
from twostroke.engine.kv_cache.tiers import direct_io
from twostroke.engine.kv_cache.tiers.base import Entry, Writing

OWN_FOLDER = "twostroke-kv"  # nothing beside it is ever listed or removed
LOCK_SECONDS = 30.0  # for a writer that evicts, or is frozen
LEDGER_DIGITS = 20
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
UNREADABLE = (errno.EIO, errno.EACCES, errno.EBADMSG)  # of one file; the last is a file system's own checksum
EVICTED_SHARE = 0.1  # of a full folder at once, since choosing takes a look at every entry


class Listed(NamedTuple):
    stamp: int
    name: str
    size: int


class FolderTier:
    name: TierName = "folder"

    def __init__(self, folder: Path, most_bytes: int) -> None:
        """Raises OSError for a folder that can't be used, but not for one that is merely full."""
        self._root, self._most_bytes = folder.absolute() / OWN_FOLDER, most_bytes
        self._lock = FileLock(self._root / "lock", timeout=LOCK_SECONDS, mode=0o600)
        self._counted = False  # entries may have been copied in or out by hand since the ledger was written
        try:
            self._make_private()
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise

    def touch(self, names: Sequence[str], stamps: Sequence[int]) -> list[bool]:
        found = []
        for name, stamp in zip(names, stamps, strict=True):
            try:
                os.utime(self._path(name), ns=(stamp, stamp))
                found.append(True)
            except FileNotFoundError:
                found.append(False)
        return found

    def read(self, names: Sequence[str]) -> Iterator[bytes | None]:
        """What is there, but is not this user's own or can't be read, comes back empty, and so counts as damaged."""
        for name in names:
            try:
                with open(self._path(name), "rb", buffering=0) as file:
                    status = os.fstat(file.fileno())
                    content = direct_io.read(file, status.st_size) if status.st_uid == os.geteuid() else b""
            except FileNotFoundError:
                content = None
            except OSError as error:
                if error.errno not in UNREADABLE:
                    raise
                content = b""
            yield content

    def write(self, entries: Sequence[Entry], done: Writing) -> None:
        self._make_private()
        with self._lock:
            new = {entry.name: entry for entry in entries if not os.path.exists(self._path(entry.name))}
            size = self._read_ledger()
            if size is None or size + sum(len(entry.content) for entry in new.values()) > self._most_bytes:
                size = self._evict(self._most_bytes, new, done)
            size += sum(len(entry.content) for entry in new.values())
            try:
                self._write_ledger(size)
                for entry in sorted(new.values(), key=lambda entry: -entry.stamp):
                    self._write_file(entry)
                    done.size += len(entry.content)
            except OSError as error:
                self._counted = False
                (self._root / "partial").unlink(missing_ok=True)
                if error.errno in NO_ROOM:  # or the folder would keep what it has for ever
                    self._evict(None, {}, done)
                raise
            done.held_bytes = size

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(name))

    def clear(self, prefix: str, done: Writing) -> None:
        self._make_private()
        with self._lock:
            for entry in self._list():
                if os.path.basename(entry.name).startswith(prefix):
                    Path(entry.name).unlink(missing_ok=True)
            done.held_bytes = sum(entry.size for entry in self._list())
            self._write_ledger(done.held_bytes)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name[-2:]}/{name}"

    def _make_private(self) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self._root.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise PermissionError(errno.EPERM, f"its {OWN_FOLDER} is a link, or belongs to another user")
        if stat.S_IMODE(status.st_mode) != 0o700:
            self._root.chmod(0o700)

    def _write_file(self, entry: Entry) -> None:
        partial, path = f"{self._root}/partial", self._path(entry.name)
        with open(partial, "wb", buffering=0, opener=_private) as file:
            direct_io.write(file, entry.content)
        os.utime(partial, ns=(entry.stamp, entry.stamp))
        try:
            os.replace(partial, path)
        except FileNotFoundError:
            os.mkdir(os.path.dirname(path), 0o700)
            os.replace(partial, path)

    def _evict(self, most_bytes: int | None, new: dict[str, Entry], done: Writing) -> int:
        """Make room for the `new` entries, which may lose some of their own. Gives the size of what else is left.

        With no `most_bytes`, what there is now is too much.
        """
        # Python's own sort would hold the GIL, and so the worker's step, for a second at a million entries.
        stamps, names, sizes = array("q"), [], array("q")
        coming = [Listed(stamp, name, len(content)) for name, stamp, content in new.values()]
        for entry in chain(self._list(), coming):
            stamps.append(entry.stamp)
            names.append(entry.name)
            sizes.append(entry.size)
        size = int(np.sum(sizes))
        if most_bytes is None or size > most_bytes * (1 - EVICTED_SHARE / 2):  # so that the next listing is far off
            kept = (size if most_bytes is None else most_bytes) * (1 - EVICTED_SHARE)
            for index in np.argsort(stamps):
                if size <= kept:
                    break
                if new.pop(names[index], None) is None:
                    Path(names[index]).unlink(missing_ok=True)
                size -= sizes[index]
                done.evictions += 1
        done.held_bytes = size - sum(len(entry.content) for entry in new.values())
        return done.held_bytes

    def _list(self) -> Iterator[Listed]:
        """By their paths."""
        for folder in [folder for folder in os.scandir(self._root) if folder.is_dir(follow_symlinks=False)]:
            for file in list(os.scandir(folder)):
                with contextlib.suppress(FileNotFoundError):
                    status = file.stat(follow_symlinks=False)
                    if not stat.S_ISDIR(status.st_mode):
                        yield Listed(status.st_mtime_ns, file.path, status.st_size)

    def _read_ledger(self) -> int | None:
        try:
            digits = (self._root / "size").read_bytes()
        except FileNotFoundError:
            return None
        return int(digits) if self._counted and len(digits) == LEDGER_DIGITS and digits.isdigit() else None

    def _write_ledger(self, size: int) -> None:
        """In place, which needs no room."""
        with open(_private(self._root / "size", os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.write(b"%0*d" % (LEDGER_DIGITS, size))
            file.truncate()
        self._counted = True


def _private(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)
