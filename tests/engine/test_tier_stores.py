"""The three tiers alone: in memory, in a real folder and in a real Redis server."""

import errno
import fcntl
import os
import random
import stat
import struct
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.clusters import wait_for
from tests.support.tiers import redis_server
from twostroke.cluster import redis_client
from twostroke.cluster.errors import UserError
from twostroke.cluster.kv_transfer.tier_orders import TierOrder
from twostroke.cluster.settings import Settings
from twostroke.engine.executor.tiers import _open_store
from twostroke.engine.kv_cache.tiers import direct_io
from twostroke.engine.kv_cache.tiers import folder as folders
from twostroke.engine.kv_cache.tiers.base import Entry, Writing
from twostroke.engine.kv_cache.tiers.entries import HEADER, VERSION, Entries
from twostroke.engine.kv_cache.tiers.folder import FolderTier
from twostroke.engine.kv_cache.tiers.host import HostTier
from twostroke.engine.kv_cache.tiers.server import ServerTier

PAGE = 1000
NOW = time.time_ns()


@pytest.fixture(params=["host", "folder", "redis"])
def tier(request, tmp_path):
    if request.param == "redis":
        with redis_server(tmp_path) as server:
            yield ServerTier(server.url)
    else:
        yield HostTier(2**30) if request.param == "host" else FolderTier(tmp_path, 2**30)


def keys_of(prompt, pages):
    return [(0, struct.pack(">QQ", prompt, index)) for index in range(pages)]


def content(keys, size):
    return np.concatenate([np.random.default_rng(list(key[1])).integers(256, size=size, dtype="u1") for key in keys])


class Store:
    """Prompts are numbered in the order of their use."""

    def __init__(self, tier, namespace="ours", size=PAGE):
        self.entries, self.size = Entries(tier, namespace, [size], pinned=False), size

    def order(self, kind, prompt=0, pages=0, used=None):
        keys, since = keys_of(prompt, pages), NOW + 10**9 * (prompt if used is None else used)
        order = TierOrder(kind, keys, [since - 10**6 * index for index in range(pages)])
        return self.entries.carry_out(order, lambda: content(keys, self.size))

    def save(self, prompt, pages):
        return self.order("save", prompt, pages)[0]

    def held(self, prompt, pages):
        """Checks the bytes too."""
        result, payload = self.order("load", prompt, pages)
        expected = content(keys_of(prompt, pages), self.size).reshape(pages, -1) * np.array(result.found)[:, None]
        assert not result.error and np.array_equal(payload.numpy(), expected.flatten())
        return result.found


def files(folder):
    return list(folder.glob("twostroke-kv/*/*"))


def test_pages_come_back_as_they_were_and_only_to_their_own_model(tier):
    ours, theirs = Store(tier), Store(tier, "theirs")
    assert ours.save(1, 3).size == 3 * (PAGE + HEADER.size) and ours.save(1, 4).size == PAGE + HEADER.size
    assert ours.held(1, 5) == ours.order("look up", 1, 5)[0].found == [True] * 4 + [False]
    assert theirs.held(1, 4) == [False] * 4
    theirs.save(1, 2)
    assert not ours.order("clear")[0].error
    assert (ours.held(1, 4), theirs.held(1, 2)) == ([False] * 4, [True] * 2)


FOREIGN = {
    "a later version": lambda entry: entry[:4] + struct.pack("<I", VERSION + 1) + entry[8:],
    "another program's": lambda entry: b"GGUF" + entry[4:],
    "longer": lambda entry: entry + b"\0",
    "a header alone": lambda entry: entry[: HEADER.size],
    "empty": lambda entry: b"",
    "zeros, as after a power cut": lambda entry: bytes(len(entry)),
}


def test_a_foreign_entry_is_a_counted_miss_and_makes_way(tier):
    store = Store(tier)
    store.save(1, 3)
    name = f"ours-0-{keys_of(1, 3)[1][1].hex()}"
    for what, change in FOREIGN.items():
        (entry,) = tier.read([name])
        tier.remove([name])
        tier.write([Entry(name, NOW, change(entry))], Writing())
        result, _ = store.order("load", 1, 3)
        assert (result.found, result.damaged, result.error) == ([True, False, True], 1, ""), what
        store.save(1, 3)
        assert all(store.held(1, 3))


@pytest.mark.parametrize(("kind", "kept"), [("host", 100), ("folder", 90)])
def test_the_prefix_that_was_used_longest_ago_is_evicted_from_its_end(kind, kept, tmp_path):
    most = 100 * (PAGE + HEADER.size)
    store = Store(HostTier(most) if kind == "host" else FolderTier(tmp_path, most))
    store.save(1, 40)
    store.save(2, 40)
    store.order("look up", 1, 40, used=3)
    result = store.save(4, 40)
    assert (result.evictions, result.held_bytes) == (120 - kept, kept * most / 100)
    assert all(store.held(1, 40) + store.held(4, 40))
    assert store.held(2, 40) == [True] * (kept - 80) + [False] * (120 - kept)
    store.save(5, 150)  # more than all of it
    assert store.held(5, 150) == [True] * kept + [False] * (150 - kept)


def test_the_host_tier_evicts_as_sorting_all_stamps_would():
    rng, tier, stamps = random.Random(0), HostTier(50), {}
    for now in range(0, 200_000, 100):
        names = [str(number) for number in rng.sample(range(150), 5)]
        own = [now - 100 * rng.randrange(30) + index for index in range(5)]
        own = [stamp * 10**4 + now // 100 for stamp in own]  # no two are equal
        if (action := rng.random()) < 0.5:
            tier.write([Entry(name, stamp, b"x") for name, stamp in zip(names, own, strict=True)], done := Writing())
            stamps = dict(zip(names, own, strict=True)) | stamps
            assert done.evicted == sorted(stamps, key=stamps.get)[:-50]
            stamps = {name: stamp for name, stamp in stamps.items() if name not in done.evicted}
        elif action < 0.9:
            assert tier.touch(names, own) == [name in stamps for name in names]
            stamps |= {name: max(stamp, stamps[name]) for name, stamp in zip(names, own, strict=True) if name in stamps}
        else:
            tier.remove(names)
            stamps = {name: stamp for name, stamp in stamps.items() if name not in names}
    assert len(tier._oldest) < 100


def test_a_full_host_tier_looks_at_no_more_entries_than_it_evicts():
    """A pass over them all holds the GIL, and so the worker's steps."""

    class Unlisted(dict):
        __iter__ = keys = values = items = None

    store = Store(tier := HostTier(100 * (PAGE + HEADER.size)))
    tier._entries = Unlisted()
    assert [store.save(prompt, 40).evictions for prompt in range(5)] == [0, 0, 20, 40, 40]


def test_a_server_with_the_advised_policy_keeps_the_starts_of_recent_prefixes(tmp_path, caplog):
    options = ["--maxmemory", "8mb", "--maxmemory-policy", "volatile-ttl", "--maxmemory-samples", "64"]
    with redis_server(tmp_path, *options) as server:
        store, other = Store(ServerTier(server.url), size=60_000), Store(ServerTier(server.url))
        evictions = store.order("measure")[0].evictions + other.order("measure")[0].evictions
        for prompt, pages in ((1, 70), (2, 70)):
            evictions += sum(store.save(prompt, end).evictions for end in range(10, pages + 1, 10))
        server.client.config_set("maxmemory", "1gb")  # or the commands below could evict one more
        evictions += other.order("measure")[0].evictions
        old, new = (
            [bool(server.client.exists(f"twostroke:kv:ours-0-{key.hex()}")) for _, key in keys_of(prompt, 70)]
            for prompt in (1, 2)
        )
        assert all(new) and all(old[:5]) and not any(old[-10:])
        assert evictions == old.count(False)  # once, though two workers saw them
    assert not caplog.records


def test_a_server_that_evicts_nothing_gets_one_warning_and_when_full_a_counted_error(tmp_path, caplog):
    with redis_server(tmp_path, "--maxmemory", "3mb") as server:
        store = Store(ServerTier(server.url), size=60_000)
        assert not store.save(1, 3).error and not store.save(2, 3).error
        assert store.save(3, 70).error and all(store.held(1, 3))
    assert ["maxmemory-policy" in record.message for record in caplog.records] == [True]


def test_a_wrong_password_and_a_frozen_server_are_errors_that_name_no_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(redis_client, "TIMEOUT_SECONDS", 0.2)
    with redis_server(tmp_path) as server:
        wrong = Store(ServerTier(server.url.replace("hunter2", "hunter3")))
        assert wrong.order("measure")[0].error == wrong.order("look up", 1, 1)[0].error == "AuthenticationError"
        store = Store(ServerTier(server.url))
        server.client.client_pause(60_000)
        assert store.order("look up", 1, 1)[0].error == store.save(1, 1).error == "TimeoutError"
    with pytest.raises(UserError) as refusal:
        _open_store(f"{server.url}?pasword=hunter2", 0)
    assert "hunter2" not in str(refusal.value)


def test_the_folder_is_private_whatever_the_umask_and_nothing_beside_it_is_touched(tmp_path):
    (tmp_path / "twostroke-kv").mkdir(0o777)
    (tmp_path / "ab").mkdir()
    (tmp_path / "ab/notes").write_bytes(bytes(10**5))
    before = os.umask(0)
    try:
        store = Store(FolderTier(tmp_path, 10 * PAGE))
        store.save(1, 30)
    finally:
        os.umask(before)
    made = [tmp_path / "twostroke-kv", *tmp_path.glob("twostroke-kv/**/*")]
    assert len(files(tmp_path)) == 8 and not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in made)
    store.order("clear")
    assert not files(tmp_path) and (tmp_path / "ab/notes").exists()


def test_a_folder_that_cant_be_private_is_refused(tmp_path, monkeypatch):
    for name in ("link", "theirs", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "link/twostroke-kv").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="is a link"):
        _open_store(str(tmp_path / "link"), 2**20)
    with pytest.raises(UserError, match="Not a directory"):
        _open_store(str(tmp_path / "file"), 2**20)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(UserError, match="another user"):
        _open_store(str(tmp_path / "theirs"), 2**20)


@pytest.mark.parametrize("place", ["none", "Off", "true", "localhost:6379", ":sesame@10.0.0.5:6379/1"])
def test_a_switch_or_an_address_is_not_taken_for_a_folder(place):
    with pytest.raises(UserError, match="looks like a switch or an address") as refusal:
        Settings(kv_store=place)
    assert "sesame" not in str(refusal.value)
    assert Settings(kv_store=f"./{place}").kv_store == os.path.abspath(place)


def test_a_host_tier_without_its_unit_is_refused():
    with pytest.raises(UserError, match="give it a unit"):
        Settings(kv_host_bytes=64)


@pytest.mark.parametrize("fault", ["a bad sector", "another user's"])
def test_a_file_that_cant_be_read_or_trusted_is_a_counted_miss_and_makes_way(tmp_path, monkeypatch, fault):
    store = Store(FolderTier(tmp_path, 2**20))
    store.save(1, 3)
    (bad,) = [path for path in files(tmp_path) if path.name.endswith("01")]
    fstat = os.fstat

    def faulty(file):
        status = fstat(file)
        if status.st_ino == bad.stat().st_ino and fault == "a bad sector":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return SimpleNamespace(st_uid=status.st_uid + (status.st_ino == bad.stat().st_ino), st_size=status.st_size)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", faulty)
        result, _ = store.order("load", 1, 3)
    assert (result.found, result.damaged, result.error) == ([True, False, True], 1, "")
    assert store.save(1, 3).size == PAGE + HEADER.size and all(store.held(1, 3))


@pytest.mark.parametrize("refused", ["never", "when asked for", "when tried"])
def test_a_folder_keeps_entries_of_any_size_with_direct_io_or_without(tmp_path, monkeypatch, refused):
    def refuse(file, command, flags):
        if flags:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    if refused == "when asked for":
        monkeypatch.setattr(fcntl, "fcntl", refuse)
    elif refused == "when tried":
        monkeypatch.setattr(direct_io, "BLOCK", 3)  # which no disk takes
    entries = [Entry(f"e{size:02}", NOW, random.Random(size).randbytes(size)) for size in (1, 4095, 4096, 4097, 10**6)]
    folder = FolderTier(tmp_path, 2**30)
    folder.write(entries, Writing())
    assert {path.name: path.read_bytes() for path in files(tmp_path)} == {each.name: each.content for each in entries}
    assert list(folder.read([each.name for each in entries])) == [each.content for each in entries]


def test_writers_share_one_bound_which_a_restart_may_lower(tmp_path):
    def write(first):
        store = Store(FolderTier(tmp_path, 100 * PAGE))
        return [store.save(prompt, 10) for prompt in range(first, 60, 3)]

    with ThreadPoolExecutor() as threads:
        results = [result for own in threads.map(write, range(3)) for result in own]
    assert not any(result.error or result.held_bytes > 100 * PAGE for result in results)
    assert 80 <= len(files(tmp_path)) == 600 - sum(result.evictions for result in results) < 100
    result, _ = Store(FolderTier(tmp_path, 50 * PAGE)).order("measure")
    assert 40 * PAGE < result.held_bytes == sum(path.stat().st_size for path in files(tmp_path)) <= 50 * PAGE


def test_a_folder_that_is_deleted_while_in_use_starts_again(tmp_path):
    store = Store(FolderTier(tmp_path / "store", 2**20))
    store.save(1, 3)
    subprocess.run(["rm", "-r", tmp_path / "store"], check=True)
    assert not any(store.held(1, 3))
    assert store.save(1, 3).held_bytes == 3 * (PAGE + HEADER.size) and all(store.held(1, 3))


WRITER = """
import os, signal, sys
from pathlib import Path
from twostroke.engine.kv_cache.tiers.base import Entry, Writing
from twostroke.engine.kv_cache.tiers.folder import FolderTier

os.replace = lambda partial, _: (os.truncate(partial, 500), os.kill(os.getpid(), signal.SIGSTOP))
FolderTier(Path(sys.argv[1]), 2**20).write([Entry(sys.argv[2], 0, bytes(1012))], Writing())
"""


def test_a_writer_that_is_frozen_and_then_killed_midway_leaves_no_entry_and_no_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "LOCK_SECONDS", 0.1)
    store, partial = Store(FolderTier(tmp_path, 2**20)), tmp_path / "twostroke-kv/partial"
    store.save(1, 1)
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, f"ours-0-{keys_of(1, 2)[1][1].hex()}"]) as writer:
        try:
            wait_for(lambda: partial.exists() and partial.stat().st_size == 500, interval=0.01)
            assert store.save(1, 2).error == "Timeout" and store.held(1, 2) == [True, False]
        finally:
            writer.kill()
    assert not store.save(1, 2).error and all(store.held(1, 2)) and not partial.exists()


def test_a_full_disk_is_a_counted_error_after_which_the_oldest_pages_make_room(tmp_path, monkeypatch):
    store, write_file = Store(FolderTier(tmp_path, 2**30)), FolderTier._write_file

    def on_a_small_disk(self, entry):
        if len(files(tmp_path)) >= 50:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write_file(self, entry)

    monkeypatch.setattr(FolderTier, "_write_file", on_a_small_disk)
    store.save(1, 48)
    result = store.save(2, 5)
    assert (result.error, result.evictions) == ("No space left on device", 5)
    assert not store.save(2, 5).error and all(store.held(2, 5)) and store.held(1, 48) == [True] * 43 + [False] * 5


def test_a_folders_work_for_each_page_is_the_same_at_ten_times_the_entries(tmp_path, monkeypatch):
    looked_at, listing = Counter(), FolderTier._list

    def counted(self):
        for entry in listing(self):
            looked_at[self._most_bytes] += 1
            yield entry

    monkeypatch.setattr(FolderTier, "_list", counted)
    for pages in (100, 1000):
        most = pages * (8 + HEADER.size)
        store = Store(FolderTier(tmp_path / str(pages), most), size=8)
        for prompt in range(2 * pages // 5):
            store.save(prompt, 5)
        assert 0 < looked_at.pop(most) < 12 * pages  # while as many pages again were saved to the full folder
        assert all(store.order("look up", prompt, 5)[0].found + store.held(prompt, 5)) and not looked_at
