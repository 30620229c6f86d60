"""One router's traffic with the logs of open responses: those that it owns, and those that its clients follow.

Each kind takes one call to the store for all responses, so a busy router makes no more calls than a quiet one.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from twostroke.router.api.store.backend import Ending, Verdict, Write
from twostroke.router.api.store.client import ResponseStore, StoreUnavailable

WRITE_SECONDS = 0.01  # between two batches
READ_SECONDS = 0.025
RETRY_SECONDS = 0.1
_MOST_RENEW_SECONDS = 0.5  # a renewal is also how an owner learns that a response was cancelled


@dataclass(eq=False)
class Lease:
    id: str
    owner: str
    on_stop: Callable[[Verdict], None]  # it was cancelled, or it is no longer this router's
    log: bytearray = field(default_factory=bytearray)
    stored: int = 0  # how much of the log the store is known to have
    ending: Ending | None = None
    release: bool = False
    written_at: float = 0.0

    @property
    def has_news(self) -> bool:
        return len(self.log) > self.stored or self.ending is not None or self.release


class FollowedLog:
    """It has only what the store has. So nothing reaches a client that the next owner might write differently."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.response: bytes | None = None  # once it has ended
        self.is_gone = False
        self.readers = 0
        self._changed = asyncio.Event()

    async def wait(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    def extend(self, offset: int, data: bytes, response: bytes | None) -> None:
        if offset <= len(self.data) and self.response is None and (data or response):
            self.data += data[len(self.data) - offset :]
            self.response = response
            self.wake()


class Logs:
    def __init__(self, store: ResponseStore) -> None:
        self.leases: dict[str, Lease] = {}
        self.followed: dict[str, FollowedLog] = {}
        self.renew_seconds = min(_MOST_RENEW_SECONDS, store.lease_seconds / 5)
        self._store = store
        self._to_write, self._to_read = asyncio.Event(), asyncio.Event()

    def hold(self, lease: Lease) -> None:
        if earlier := self.leases.get(lease.id):
            earlier.on_stop("lost")
        self.leases[lease.id] = lease
        self._share(lease, None)
        self.flush()

    def drop(self, lease: Lease) -> None:
        if self.leases.get(lease.id) is lease:
            del self.leases[lease.id]
            self._to_read.set()

    def flush(self) -> None:
        """A lease has news."""
        self._to_write.set()

    @contextlib.contextmanager
    def following(self, id: str) -> Iterator[FollowedLog]:
        log = self.followed.setdefault(id, FollowedLog())
        log.readers += 1
        if lease := self.leases.get(id):
            self._share(lease, None)
        self._to_read.set()
        try:
            yield log
        finally:
            log.readers -= 1
            if not log.readers:
                del self.followed[id]

    async def keep_writing(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.renew_seconds / 2 if self.leases else None):
                    await self._to_write.wait()
            self._to_write.clear()
            try:
                await self._write()
            except StoreUnavailable:
                self._to_write.set()
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.sleep(WRITE_SECONDS)

    async def keep_reading(self) -> None:
        while True:
            logs = {
                id: log
                for id, log in self.followed.items()
                if id not in self.leases and log.response is None and not log.is_gone
            }
            if not logs:
                self._to_read.clear()
                await self._to_read.wait()
                continue
            offsets = {id: len(log.data) for id, log in logs.items()}
            with contextlib.suppress(StoreUnavailable):
                tails = await self._store.read(offsets)
                for id, log in logs.items():
                    if id in tails:
                        log.extend(offsets[id], *tails[id])
                    else:
                        log.is_gone = True
                        log.wake()
            await asyncio.sleep(READ_SECONDS)

    async def _write(self) -> None:
        now = time.monotonic()
        due = [each for each in self.leases.values() if each.has_news or now - each.written_at >= self.renew_seconds]
        if not due:
            return
        writes = [
            Write(each.id, each.owner, each.stored, bytes(each.log[each.stored :]), each.ending, each.release)
            for each in due
        ]
        for lease, write, verdict in zip(due, writes, await self._store.write(writes), strict=True):
            if verdict != "lost":
                lease.stored, lease.written_at = max(lease.stored, write.offset + len(write.data)), now
                self._share(lease, write.ending and write.ending.response)
            if verdict == "lost" or write.ending or write.release:
                self.drop(lease)
            if verdict != "held":
                lease.on_stop(verdict)

    def _share(self, lease: Lease, response: bytes | None) -> None:
        """This router's own clients need not wait for a read."""
        if log := self.followed.get(lease.id):
            log.extend(len(log.data), bytes(lease.log[len(log.data) : lease.stored]), response)
