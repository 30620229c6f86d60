"""The tier in a Redis or Valkey server, which evicts by its own policy.

An entry expires a week after its stamp. So `volatile-ttl` evicts as the other tiers do, within the server's sampling.
"""

import contextlib
import logging
from collections.abc import Sequence
from itertools import islice

import redis

from twostroke.cluster.messages import TierName
from twostroke.cluster.redis_client import redis_client
from twostroke.engine.kv_cache.tiers.base import Entry, Writing

log = logging.getLogger(__name__)

PREFIX = "twostroke:kv:"
KEPT_MILLISECONDS = 7 * 24 * 3600 * 1000
KEYS_A_CALL = 1000


class ServerTier:
    name: TierName = "redis"

    def __init__(self, url: str) -> None:
        self._client = redis_client(url)
        self._server_evictions: int | None = None

    def touch(self, names: Sequence[str], stamps: Sequence[int]) -> list[bool]:
        calls = self._client.pipeline(transaction=False)
        for name, stamp in zip(names, stamps, strict=True):
            calls.pexpireat(PREFIX + name, _expiry(stamp))
        return list(map(bool, calls.execute()))

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        return list(self._client.mget([PREFIX + name for name in names]))

    def write(self, entries: Sequence[Entry], done: Writing) -> None:
        calls = self._client.pipeline(transaction=False)
        for name, stamp, content in entries:
            calls.set(PREFIX + name, content, nx=True, pxat=_expiry(stamp))
        done.size = sum(len(entry.content) for entry, new in zip(entries, calls.execute(), strict=True) if new)
        self._measure(done)

    def remove(self, names: Sequence[str]) -> None:
        self._client.unlink(*(PREFIX + name for name in names))

    def clear(self, prefix: str, done: Writing) -> None:
        keys = self._client.scan_iter(f"{PREFIX}{prefix}*", count=KEYS_A_CALL)
        while batch := list(islice(keys, KEYS_A_CALL)):
            self._client.unlink(*batch)
        self._measure(done)

    def _measure(self, done: Writing) -> None:
        with contextlib.suppress(redis.ResponseError):  # a server may forbid INFO
            memory, stats = self._client.pipeline(transaction=False).info("memory").info("stats").execute()
            done.held_bytes, total = memory["used_memory"], stats["evicted_keys"]
            unbounded = memory.get("maxmemory") == 0 or memory.get("maxmemory_policy") == "noeviction"
            if unbounded and self._server_evictions is None:
                log.warning("the Redis server evicts nothing: give it a maxmemory, and maxmemory-policy volatile-ttl")
            if total != self._server_evictions:  # all workers see the same total, and the first counts its growth
                counted = self._client.getset(f"{PREFIX}evictions", total)
                done.evictions = max(total - int(counted or total), 0)
                self._server_evictions = total


def _expiry(stamp: int) -> int:
    return stamp // 10**6 + KEPT_MILLISECONDS
