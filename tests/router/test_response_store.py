"""The two backends of the response store: SQLite, and a real Redis server."""

import contextlib
import os
import random
import sqlite3
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import pytest

from tests.support.clusters import wait_for
from tests.support.tiers import redis_server
from twostroke.engine.kv_cache.tiers.base import Entry, Writing
from twostroke.engine.kv_cache.tiers.server import ServerTier
from twostroke.router.api.store import sqlite
from twostroke.router.api.store.backend import Ending, StoredResponse, Tail, Terms, Write
from twostroke.router.api.store.server import ServerBackend
from twostroke.router.api.store.sqlite import SqliteBackend

TERMS = Terms("space", most_bytes=10**6, seconds=1000, lease_seconds=1000)
ALL = ("response", "input", "output", "plan")
RECORD = StoredResponse(b"{}", b"[1]", b"[2]", b"plan")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as running:
        yield running


@pytest.fixture(params=["sqlite", "redis"])
def connect(request, tmp_path):
    """connect(**terms) gives one more router's way to the same store."""
    if request.param == "sqlite":
        backend = partial(SqliteBackend, tmp_path / "store")
    else:
        request.getfixturevalue("server").client.flushall()
        backend = partial(ServerBackend, request.getfixturevalue("server").url)
    return lambda **terms: backend(replace(TERMS, **terms))


def held(backend, ids):
    return sorted(backend.read(dict.fromkeys(ids, 0)))


@dataclass
class Known:
    stored: StoredResponse
    owner: str | None
    log: bytes = b""
    cancelled: bool = False
    released: bool = False


class Oracle:
    """The contract of `Backend` in a dict, whose order is that of use. No lease runs out unless it is released."""

    def __init__(self, most_bytes):
        self.known, self.most_bytes = {}, most_bytes

    def size(self, only_open=False):
        return sum(each.stored.size + len(each.log) for each in self.known.values() if each.owner or not only_open)

    def use(self, id):
        self.known[id] = self.known.pop(id)

    def make_room(self, spared):
        for id in [id for id, each in self.known.items() if not each.owner and id != spared]:
            if self.size() > self.most_bytes:
                del self.known[id]

    def put(self, id, stored, owner):
        self.known.pop(id, None)
        if self.size(only_open=True) + stored.size > self.most_bytes:
            return False
        self.known[id] = Known(stored, owner)
        self.make_room(id)
        return True

    def get(self, wanted, most_bytes):
        ((id, sections),) = wanted.items()
        if (each := self.known.get(id)) is None:
            return {}
        self.use(id)
        facts = {"is_open": bool(each.owner), "has_plan": bool(each.stored.plan), "log_length": len(each.log)}
        return {id: StoredResponse(**{name: getattr(each.stored, name) for name in sections}, **facts)}

    def delete(self, id):
        return bool(self.known.pop(id, None))

    def cancel(self, id, owner):
        if not ((each := self.known.get(id)) and each.owner):
            return False
        each.cancelled, taken = True, each.released
        if taken:
            each.owner, each.released = owner, False
        return taken

    def write(self, writes):
        return [self.write_one(write) for write in writes]

    def write_one(self, write):
        if not ((each := self.known.get(write.id)) and each.owner == write.owner and write.offset <= len(each.log)):
            return "lost"
        each.log += write.data[len(each.log) - write.offset :]
        each.released = write.release and not write.ending
        if write.ending:
            each.stored, each.owner = each.stored._replace(**write.ending._asdict()), None
            self.use(write.id)
            self.make_room(write.id)
        return "cancelled" if each.cancelled else "held"

    def read(self, offsets):
        found = {id: self.known[id] for id in offsets if id in self.known}
        return {id: Tail(e.log[offsets[id] :], None if e.owner else e.stored.response) for id, e in found.items()}

    def claim(self, owner, most):
        claimed = [id for id, each in self.known.items() if each.released and most]
        for id in claimed:
            self.known[id].owner, self.known[id].released = owner, False
        return claimed


def random_call(rng, oracle, owners):
    ids = [f"resp_{index}" for index in range(12)]
    id, blob = rng.choice(ids), lambda most: rng.randbytes(rng.choice([0, rng.randrange(most)]))

    def write(id, may_end):
        known = oracle.known.get(id) or Known(RECORD, None)
        owner = known.owner if known.owner and rng.random() < 0.9 else "stranger"
        offset = max(len(known.log) + rng.choice([0, 0, 0, -3, 2]), 0)
        ending = Ending(b"{" + blob(900), blob(900)) if may_end and rng.random() < 0.3 else None
        return Write(id, owner, offset, blob(40), ending, rng.random() < 0.2)

    batch = rng.sample(ids, rng.randint(1, 6))
    calls = [
        ("put", id, StoredResponse(b"{" + blob(3000), blob(900), blob(90), blob(90)), rng.choice([None, next(owners)])),
        ("write", [write(id, may_end=id == batch[-1]) for id in batch]),
        ("read", {id: rng.randrange(60) for id in batch}),
        ("get", {id: rng.sample(ALL, rng.randint(0, 4))}, 10**9),
        ("cancel", id, next(owners)),
        ("claim", next(owners), rng.choice([0, 100])),
        ("delete", id),
    ]
    return rng.choices(calls, weights=[4, 8, 4, 3, 1, 1, 1])[0]


def test_two_routers_see_what_the_contract_says(connect):
    rng, oracle, owners = random.Random(0), Oracle(12_000), map(str, count())
    routers, seen = [connect(most_bytes=12_000) for _ in range(2)], set()
    for _ in range(1500):
        name, *arguments = random_call(rng, oracle, owners)
        found, expected = getattr(rng.choice(routers), name)(*arguments), getattr(oracle, name)(*arguments)
        assert (sorted(found) == sorted(expected)) if name == "claim" else (found == expected), (name, arguments)
        seen |= set(found) if name == "write" else {(name, bool(found))}
    assert seen >= {"held", "lost", "cancelled", ("put", False), ("cancel", True), ("claim", True)}


def test_a_lease_runs_out_unless_it_is_renewed_and_then_has_one_taker(connect):
    brief, ids = connect(lease_seconds=0.001), [f"resp_{index}" for index in range(40)]
    for id in ids:
        brief.put(id, RECORD, "first")
    assert connect().write([Write(ids[0], "first")]) == ["held"]
    time.sleep(0.002)

    def claim_all(owner):
        backend = connect()
        return [id for claimed in iter(lambda: backend.claim(owner, 3), []) for id in claimed]

    with ThreadPoolExecutor(4) as pool:
        claimed = [id for own in pool.map(claim_all, "abcd") for id in own]
    assert sorted(claimed) == sorted(ids[1:])
    assert brief.write([Write(id, "first", 0, b"late") for id in ids[:2]]) == ["held", "lost"]


def test_only_an_owner_of_the_same_kind_claims_but_any_cancels(connect):
    brief, backend = connect(lease_seconds=0.001), connect()
    for id, owner in (("resp_0", "a:first"), ("resp_1", "a:first"), ("resp_2", "b:first"), ("resp_3", "first")):
        brief.put(id, RECORD, owner)
    time.sleep(0.002)
    assert sorted(backend.claim("b:next", 2)) == ["resp_2", "resp_3"] and not backend.claim("next", 9)
    assert backend.cancel("resp_0", "b:next") and backend.claim("a:next", 9) == ["resp_1"]


def test_a_space_sees_and_takes_nothing_of_another(connect):
    own, other = connect(lease_seconds=0.001), connect(space="other", most_bytes=RECORD.size)
    own.put("resp_0", RECORD, None)
    own.put("resp_1", RECORD, "owner")
    time.sleep(0.002)
    assert other.put("resp_2", RECORD, None) and other.put("resp_3", RECORD, None)
    assert not (other.get({"resp_0": ALL}, 10**6) or held(other, ["resp_0", "resp_1"]) or other.claim("thief", 10))
    assert not (other.delete("resp_0") or other.cancel("resp_1", "thief"))
    assert other.write([Write("resp_1", "owner")]) == ["lost"]
    assert held(own, ["resp_0", "resp_1", "resp_3"]) == ["resp_0", "resp_1"]
    assert own.write([Write("resp_1", "owner")]) == ["held"]


def test_a_read_stops_once_it_is_over_its_limit(connect):
    backend, ids = connect(), [f"resp_{index}" for index in range(10)]
    for id in ids:
        backend.put(id, RECORD._replace(output=b"x" * 100), None)
    assert len(backend.get(dict.fromkeys(ids, ("output",)), 300)) == 4


def test_what_has_expired_is_hidden_at_once_and_erased_by_the_next_claim(connect, request, tmp_path):
    brief = connect(seconds=0.001, lease_seconds=0.001)
    for id, owner in (("resp_0", None), ("resp_1", "owner"), ("resp_2", None)):
        brief.put(id, RECORD._replace(input=b"a private matter"), owner)
    time.sleep(0.003)
    assert not brief.get({"resp_0": ALL}, 10**6) and not brief.delete("resp_0") and not brief.claim("next", 10)
    if isinstance(brief, SqliteBackend):
        with contextlib.closing(sqlite3.connect(tmp_path / "store")) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        assert not any(b"private" in file.read_bytes() for file in tmp_path.iterdir())
    else:
        assert not request.getfixturevalue("server").client.keys("*resp_*")


def test_routers_that_start_together_make_one_private_file(tmp_path):
    path, ids = tmp_path / "new" / "store", [f"resp_{index}" for index in range(8)]
    with ThreadPoolExecutor(len(ids)) as pool:
        backends = [SqliteBackend(path, TERMS) for _ in ids]
        assert all(pool.map(lambda backend, id: backend.put(id, RECORD, None), backends, ids))
    assert held(SqliteBackend(path, TERMS), ids) == ids
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in (path.parent, *path.parent.iterdir())}
    assert modes == {"new": 0o700, "store": 0o600, "store-wal": 0o600, "store-shm": 0o600}


def test_routers_meet_again_after_the_file_was_deleted(tmp_path):
    first, second = (SqliteBackend(tmp_path / "store", TERMS) for _ in range(2))
    first.put("resp_0", RECORD, None)
    for file in tmp_path.iterdir():
        file.unlink()
    second.put("resp_1", RECORD, None)
    assert held(first, ["resp_0", "resp_1"]) == ["resp_1"]


@pytest.mark.parametrize(
    ("statements", "cause"),
    [
        (f"PRAGMA application_id = {sqlite.APPLICATION_ID}; PRAGMA user_version = 2", "version 2"),
        ("CREATE TABLE accounts (name)", "another program's"),
        (None, "not a database"),
    ],
)
def test_a_file_of_another_kind_or_version_is_left_as_it_is(tmp_path, statements, cause):
    path = tmp_path / "store"
    if statements:
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.executescript(statements)
    else:
        path.write_text("My notes\n" * 100)
    before = path.read_bytes(), path.stat().st_mode
    with pytest.raises((OSError, sqlite3.Error), match=cause):
        SqliteBackend(path, TERMS).put("resp_0", RECORD, None)
    assert (path.read_bytes(), path.stat().st_mode) == before


def test_the_default_file_is_the_hosts_own_and_those_of_vanished_hosts_go(tmp_path, monkeypatch):
    monkeypatch.setenv("TWOSTROKE_CACHE", str(tmp_path))
    own = sqlite.default_file()
    own.parent.mkdir()
    days = {"gone.sqlite": 2, "gone.sqlite-wal": 2, "gone.sqlite-until": 2, own.name: 2, f"{own.name}-until": 2}
    for name, age in (days | {"off.sqlite": 9, "off.sqlite-until": -20, "named.sqlite": 9}).items():
        (own.parent / name).touch()
        os.utime(own.parent / name, (0, time.time() - age * 86400))
    (backend := SqliteBackend(own, TERMS)).claim("owner", 0)
    assert {file.name for file in own.parent.iterdir()} == {
        *("off.sqlite", "off.sqlite-until", "named.sqlite"),
        *(own.name + e for e in ("", "-wal", "-shm", "-until")),
    }
    assert backend.put("resp_0", RECORD, None)


def test_a_full_server_evicts_the_kv_tiers_pages_and_not_the_responses(tmp_path):
    with redis_server(tmp_path, "--maxmemory", "4mb", "--maxmemory-policy", "volatile-ttl") as full:
        backend, tier = ServerBackend(full.url, TERMS), ServerTier(full.url)
        backend.put("resp_0", RECORD, None)
        for index in range(300):
            tier.write([Entry(str(index), time.time_ns(), bytes(30_000))], Writing())
        wait_for(lambda: full.client.info("stats")["evicted_keys"] > 100)
        assert backend.get({"resp_0": ALL}, 10**6) == {"resp_0": RECORD._replace(has_plan=True)}
        assert all(full.client.ttl(key) > 0 for key in full.client.keys("twostroke:responses:*"))


def test_a_response_whose_log_was_evicted_is_gone_rather_than_cut(server):
    backend = ServerBackend(server.url, replace(TERMS, space="evicted"))
    backend.put("resp_0", RECORD, "owner")
    backend.write([Write("resp_0", "owner", 0, b"abcd")])
    server.client.delete(*server.client.keys("*evicted:log:*"))
    assert not backend.read({"resp_0": 0}) and backend.write([Write("resp_0", "owner", 4, b"efgh")]) == ["lost"]
