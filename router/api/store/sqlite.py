"""The store in a SQLite file, which the routers of one host share.

A batch travels as one JSON value. Each statement and each row gives up the interpreter's lock, and getting that back
from a busy event loop takes a millisecond, during which other routers would wait for the file.
"""

import contextlib
import json
import os
import socket
import sqlite3
import stat
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from twostroke.cluster.files import cache_dir
from twostroke.router.api.store.backend import (
    EXPIRED_A_CALL,
    VERSION,
    Ending,
    Section,
    StoredResponse,
    Tail,
    Terms,
    Verdict,
    Write,
)

APPLICATION_ID = int.from_bytes(b"2str")
BUSY_SECONDS = 2.0
_TOUCH_SECONDS = 60
_MARK = "-until"  # an empty file beside a host's, dated to when all in that will have expired
_DAY = 86400

# What changes often lies apart from what is large, since SQLite writes a row whole.
_TABLES = (
    """CREATE TABLE responses (
        id TEXT PRIMARY KEY, space TEXT NOT NULL, size INTEGER NOT NULL, used REAL NOT NULL, expires REAL NOT NULL,
        owner TEXT, lease REAL, cancelled INTEGER NOT NULL DEFAULT 0, log_length INTEGER NOT NULL DEFAULT 0
    ) WITHOUT ROWID""",
    "CREATE TABLE sections (id TEXT, name TEXT, data BLOB NOT NULL, PRIMARY KEY (id, name))",
    "CREATE TABLE logs (id TEXT, end INTEGER, data BLOB NOT NULL, PRIMARY KEY (id, end)) WITHOUT ROWID",
    "CREATE TABLE spaces (space TEXT PRIMARY KEY, size INTEGER NOT NULL)",
    "CREATE INDEX open ON responses (space, lease) WHERE owner IS NOT NULL",
    "CREATE INDEX ended ON responses (space, used) WHERE owner IS NULL",
    "CREATE INDEX expiry ON responses (expires)",
    """CREATE TRIGGER added AFTER INSERT ON responses BEGIN
        INSERT INTO spaces VALUES (new.space, new.size) ON CONFLICT (space) DO UPDATE SET size = size + new.size;
    END""",
    """CREATE TRIGGER grown AFTER UPDATE OF size ON responses BEGIN
        UPDATE spaces SET size = size + new.size - old.size WHERE space = new.space;
    END""",
    """CREATE TRIGGER removed AFTER DELETE ON responses BEGIN
        UPDATE spaces SET size = size - old.size WHERE space = old.space;
        DELETE FROM sections WHERE id = old.id;
        DELETE FROM logs WHERE id = old.id;
    END""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_LIVE = "space = :space AND expires > :now"
_LAPSED = f"{_LIVE} AND owner IS NOT NULL AND lease <= :now"
_SAME_KIND = "substr(owner, 1, instr(owner, ':')) IN ('', substr(:owner, 1, instr(:owner, ':')))"
_TAKE = "UPDATE responses SET owner = :owner, lease = :lease"
# CROSS JOIN fixes the order of the loops: the batch outside, and the table by its key.
_NAMED = f"json_each(:batch) AS named CROSS JOIN responses ON responses.id = named.key WHERE {_LIVE}"
_opening = threading.Lock()  # closing any descriptor of a file drops all of the process's locks on it


def default_file() -> Path:
    """Hosts may share a home folder, and SQLite's locks don't reach from one to another."""
    return cache_dir() / "responses" / f"{socket.gethostname()}.sqlite"


class SqliteBackend:
    def __init__(self, path: Path, terms: Terms) -> None:
        self._path, self._terms = path, terms
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._touched_at = self._now = 0.0

    def put(self, id: str, response: StoredResponse, owner: str | None) -> bool:
        with self._transaction("IMMEDIATE"):
            self._run("DELETE FROM responses WHERE id = :id AND space = :space", id=id)
            held = self._value("SELECT total(size) FROM responses WHERE space = :space AND owner IS NOT NULL")
            if held + response.size > self._terms.most_bytes:
                return False
            self._run(
                """INSERT INTO responses (id, space, size, used, expires, owner, lease)
                VALUES (:id, :space, :size, :now, :expires, :owner, :lease)""",
                id=id,
                size=response.size,
                owner=owner,
            )
            self._run(
                """INSERT INTO sections VALUES
                (:id, 'response', :response), (:id, 'input', :input), (:id, 'output', :output), (:id, 'plan', :plan)""",
                id=id,
                **response._asdict(),
            )
            self._make_room(id)
        return True

    def get(self, wanted: Mapping[str, Sequence[Section]], most_bytes: int) -> dict[str, StoredResponse]:
        found: dict[str, StoredResponse] = {}
        with self._transaction("DEFERRED"):
            plan_length = "SELECT length(data) FROM sections WHERE sections.id = responses.id AND name = 'plan'"
            columns = f"responses.id, owner IS NOT NULL, ({plan_length}), log_length"
            for id, is_open, plan, length in self._rows(columns, _NAMED, wanted):
                select = "SELECT data FROM sections WHERE id = :id AND name = :name"
                sections: dict[str, Any] = {name: self._value(select, id=id, name=name) for name in wanted[id]}
                found[id] = StoredResponse(**sections, is_open=bool(is_open), has_plan=plan > 0, log_length=length)
                if (most_bytes := most_bytes - sum(map(len, sections.values()))) < 0:
                    break
        if ended := [id for id, response in found.items() if not response.is_open]:
            with self._transaction("IMMEDIATE"):
                update = "UPDATE responses SET used = :now WHERE id IN (SELECT value FROM json_each(:ids))"
                self._run(update, ids=json.dumps(ended))
        return found

    def delete(self, id: str) -> bool:
        with self._transaction("IMMEDIATE"):
            return self._run(f"DELETE FROM responses WHERE id = :id AND {_LIVE}", id=id).rowcount > 0

    def cancel(self, id: str, owner: str) -> bool:
        with self._transaction("IMMEDIATE"):
            self._run(f"UPDATE responses SET cancelled = 1 WHERE id = :id AND {_LIVE}", id=id)
            return self._run(f"{_TAKE} WHERE id = :id AND {_LAPSED}", id=id, owner=owner).rowcount > 0

    def write(self, writes: Sequence[Write]) -> list[Verdict]:
        verdicts: list[Verdict] = []
        data, changes = bytearray(), {}
        with self._transaction("IMMEDIATE"):
            rows = self._rows("responses.id, owner, cancelled, log_length", _NAMED, {each.id: 0 for each in writes})
            known = {id: rest for id, *rest in rows}
            for each in writes:
                owner, cancelled, length = known.get(each.id, (None, False, 0))
                if owner != each.owner or length < each.offset:
                    verdicts.append("lost")
                    continue
                verdicts.append("cancelled" if cancelled else "held")
                size = len(added := each.data[length - each.offset :])
                changes[each.id] = {"at": len(data) + 1, "new": size, "end": length + size, "release": each.release}
                data += added
            new, batch = "json_extract(value, '$.new')", json.dumps(changes)
            self._run(
                f"""INSERT INTO logs
                SELECT key, json_extract(value, '$.end'), substr(:data, json_extract(value, '$.at'), {new})
                FROM json_each(:batch) WHERE {new}""",
                batch=batch,
                data=data,
            )
            self._run(
                f"""UPDATE responses SET log_length = log_length + {new}, size = size + {new}, expires = :expires,
                lease = iif(json_extract(value, '$.release'), 0, :lease)
                FROM json_each(:batch) WHERE responses.id = key""",
                batch=batch,
            )
            for each, verdict in zip(writes, verdicts, strict=True):
                if each.ending and verdict != "lost":
                    self._end(each.id, each.ending)
        return verdicts

    def read(self, offsets: Mapping[str, int]) -> dict[str, Tail]:
        with self._transaction("DEFERRED"):
            pieces: dict[str, list[bytes]] = {}
            behind = "json_each(:batch) AS named CROSS JOIN logs ON logs.id = named.key AND end > named.value"
            for id, end, spelled in sorted(self._rows("logs.id, end, hex(data)", behind, offsets)):
                pieces.setdefault(id, []).append(bytes.fromhex(spelled)[offsets[id] - end :])
            select = "SELECT data FROM sections WHERE id = :id AND name = 'response'"
            return {
                id: Tail(b"".join(pieces.get(id, ())), self._value(select, id=id) if has_ended else None)
                for id, has_ended in self._rows("responses.id, owner IS NULL", _NAMED, offsets)
            }

    def claim(self, owner: str, most: int) -> list[str]:
        expired = f"SELECT id FROM responses WHERE expires <= :now LIMIT {EXPIRED_A_CALL}"
        lapsed = f"SELECT id FROM responses WHERE {_LAPSED} AND {_SAME_KIND} LIMIT {most}"
        with self._transaction("DEFERRED"):  # an idle router takes no lock
            counts = f"SELECT (SELECT count(*) FROM ({expired})) + (SELECT count(*) FROM ({lapsed}))"
            has_work = self._value(counts, owner=owner)
        self._touch()
        if not has_work:
            return []
        with self._transaction("IMMEDIATE"):
            self._run(f"DELETE FROM responses WHERE id IN ({expired})")
            return [id for (id,) in self._run(f"{_TAKE} WHERE id IN ({lapsed}) RETURNING id", owner=owner)]

    def _end(self, id: str, ending: Ending) -> None:
        self._run(
            """UPDATE responses SET owner = NULL, used = :now, size = size + :size
            - (SELECT sum(length(data)) FROM sections WHERE id = :id AND name IN ('response', 'output'))
            WHERE id = :id""",
            id=id,
            size=sum(map(len, ending)),
        )
        replace = "REPLACE INTO sections VALUES (:id, 'response', :response), (:id, 'output', :output)"
        self._run(replace, id=id, **ending._asdict())
        # As a row for each step, a log takes many times its length.
        pieces = sorted(self._rows("end, hex(data)", "logs WHERE id = :id", id=id))
        log = bytes.fromhex("".join(spelled for _, spelled in pieces))
        self._run("DELETE FROM logs WHERE id = :id", id=id)
        self._run("INSERT INTO logs VALUES (:id, :end, :data)", id=id, end=len(log), data=log)
        self._make_room(id)

    def _make_room(self, spared: str) -> None:
        excess = self._value("SELECT size FROM spaces WHERE space = :space") - self._terms.most_bytes
        oldest = "SELECT id, size FROM responses WHERE space = :space AND owner IS NULL AND id != :id ORDER BY used"
        while excess > 0 and (rows := self._rows("id, size", f"({oldest} LIMIT 256)", id=spared)):
            dropped = []
            for id, size in rows:
                if excess > 0:
                    excess -= size
                    dropped.append(id)
            self._run("DELETE FROM responses WHERE id IN (SELECT value FROM json_each(:ids))", ids=json.dumps(dropped))

    def _run(self, statement: str, **values: object) -> sqlite3.Cursor:
        assert self._connection is not None
        terms, now = self._terms, self._now
        lease = now + terms.lease_seconds
        usual = {"space": terms.space, "now": now, "expires": now + terms.seconds, "lease": lease}
        return self._connection.execute(statement, usual | values)

    def _value(self, statement: str, **values: object) -> Any:
        return self._run(statement, **values).fetchall()[0][0]

    def _rows(self, columns: str, source: str, batch: object = None, **values: object) -> list[Any]:
        select = f"SELECT json_group_array(json_array({columns})) FROM {source}"
        return list(json.loads(self._value(select, batch=json.dumps(batch), **values)))

    @contextlib.contextmanager
    def _transaction(self, kind: str) -> Iterator[None]:
        if self._connection is not None and _inode(self._path) != self._inode:  # somebody has emptied the cache
            self._close()
        if self._connection is None:
            self._connection = _connect(self._path)
            self._inode = _inode(self._path)
        try:
            self._connection.execute(f"BEGIN {kind}")
            self._now = time.time()
            yield
            self._connection.execute("COMMIT")
        except BaseException:
            self._close()  # which rolls back
            raise

    def _close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def _touch(self) -> None:
        """A container leaves its file behind under a name that never returns, where nothing else would expire it."""
        if self._now - self._touched_at < _TOUCH_SECONDS or self._path != default_file():
            return
        self._touched_at = self._now
        with contextlib.suppress(OSError):
            mark = Path(f"{self._path}{_MARK}")
            mark.touch(0o600)
            os.utime(mark, (self._now, max(mark.stat().st_mtime, self._now + self._terms.seconds)))
            for other in self._path.parent.glob(f"*{_MARK}"):
                if self._now - other.stat().st_mtime > _DAY:
                    for ending in ("-wal", "-shm", "", _MARK):
                        Path(str(other).removesuffix(_MARK) + ending).unlink(missing_ok=True)


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None


def _connect(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with _opening, contextlib.suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
        raise OSError("it is not a plain file of this user")
    with _opening:
        connection = sqlite3.connect(path, BUSY_SECONDS, isolation_level=None)
    try:
        if _is_new(connection):
            path.chmod(0o600)  # SQLite's own files take their mode from it
            _create_tables(connection)
        # A loss of power may take the last writes, but leaves the file whole.
        for setting in ("synchronous = NORMAL", "secure_delete = ON", "journal_size_limit = 4194304"):
            connection.execute(f"PRAGMA {setting}")
    except BaseException:
        connection.close()
        raise
    return connection


def _is_new(connection: sqlite3.Connection) -> bool:
    select = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ((application, version, tables),) = connection.execute(select).fetchall()
    if application == APPLICATION_ID and version != VERSION:
        raise OSError(f"its format is version {version}, and this release reads version {VERSION}")
    if application != APPLICATION_ID and (application or tables):
        raise OSError("it is another program's database")
    return application != APPLICATION_ID


def _create_tables(connection: sqlite3.Connection) -> None:
    deadline = time.monotonic() + BUSY_SECONDS
    while True:  # when routers start together, this one statement fails at once instead of waiting
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        if _is_new(connection):
            for statement in _TABLES:
                connection.execute(statement)
