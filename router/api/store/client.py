"""The event loop's way to the store. Calls run in threads, and fail at once while the store is known to be down."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import MOST_BYTES, Settings
from twostroke.router.api.store.backend import Backend, Section, StoredResponse, Tail, Terms, Verdict, Write
from twostroke.router.api.store.sqlite import SqliteBackend, default_file
from twostroke.router.core.sequence import DispatchError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

CALL_SECONDS = 5  # its wait for the thread included


class StoreUnavailable(DispatchError):
    def __init__(self) -> None:
        message = "the response store (--response-store) is unavailable; the router's log has the cause"
        super().__init__(503, "store_unavailable", message, retry_after=1)


class _Lane:
    def __init__(self, backend: Backend, name: str) -> None:
        self.backend, self.thread = backend, ThreadPoolExecutor(1, f"store-{name}")


class ResponseStore:
    """See `Backend` for the calls. Each raises `StoreUnavailable`, after which it may or may not have had its effect.

    A call is carried out even if its caller is cancelled.
    """

    def __init__(self, settings: Settings, model_identity: str, on_error: Callable[[], None]) -> None:
        self.is_on = settings.response_store_bytes > 0
        self.is_down = False  # until a `claim` works
        self.lease_seconds = settings.heartbeat_timeout
        self._on_error = on_error
        space = _space(settings.api_key, model_identity)
        terms = Terms(space, settings.response_store_bytes, settings.response_store_seconds, self.lease_seconds)
        # A lease must not run out behind other clients' large bodies.
        self._requests, self._logs = (_Lane(_backend(settings, terms), name) for name in ("requests", "logs"))
        url = settings.response_server
        self._place = urlsplit(url).netloc.rpartition("@")[2] if url else settings.response_store or default_file()

    def check(self) -> None:
        if self.is_down:
            raise StoreUnavailable

    async def put(self, id: str, response: StoredResponse, owner: str | None = None) -> bool:
        return await self._call(self._requests, lambda backend: backend.put(id, response, owner))

    async def get(self, wanted: Mapping[str, Sequence[Section]], most: int = MOST_BYTES) -> dict[str, StoredResponse]:
        return await self._call(self._requests, lambda backend: backend.get(wanted, most)) if self.is_on else {}

    async def find(self, id: str, *sections: Section) -> StoredResponse | None:
        return (await self.get({id: sections})).get(id)

    async def delete(self, id: str) -> bool:
        return self.is_on and await self._call(self._requests, lambda backend: backend.delete(id))

    async def cancel(self, id: str, owner: str) -> bool:
        return await self._call(self._requests, lambda backend: backend.cancel(id, owner))

    async def write(self, writes: Sequence[Write]) -> list[Verdict]:
        """It is tried even while the store is down, so that an owner's lease is renewed before others look for it."""
        return await self._call(self._logs, lambda backend: backend.write(writes), even_if_down=True)

    async def read(self, offsets: Mapping[str, int]) -> dict[str, Tail]:
        return await self._call(self._logs, lambda backend: backend.read(offsets))

    async def claim(self, owner: str, most: int) -> list[str]:
        was_down = self.is_down

        def work(backend: Backend) -> list[str]:
            if was_down:  # a store that is locked or full can still be read
                backend.put(probe := f"probe_{owner}", StoredResponse(), None)
                backend.delete(probe)
            return backend.claim(owner, most)

        claimed = await self._call(self._logs, work, even_if_down=True)
        if was_down:
            self.is_down = False
            logger.info("the response store %s is back", self._place)
        return claimed

    async def _call(self, lane: _Lane, work: Callable[[Backend], Result], even_if_down: bool = False) -> Result:
        def job() -> Result | StoreUnavailable:
            try:
                if not even_if_down:
                    self.check()  # or each call in the queue would wait for its own timeout
                return work(lane.backend)
            except Exception as error:  # whatever is wrong with the store, other requests go on
                self._went_down(str(error) or type(error).__name__)
                return StoreUnavailable()

        if not even_if_down:
            self.check()
        future = asyncio.get_running_loop().run_in_executor(lane.thread, job)
        for _ in range(CALL_SECONDS):  # second by second, or the router would blame the store for its own long pause
            if future.done():
                break
            await asyncio.wait([future], timeout=1)
        if future.cancel():
            self._went_down(f"no answer in {CALL_SECONDS:g} s")
        elif not isinstance(result := future.result(), StoreUnavailable):
            return result
        self._on_error()
        raise StoreUnavailable

    def _went_down(self, cause: str) -> None:
        if not self.is_down:
            self.is_down = True
            logger.warning("the response store %s is unavailable: %s", self._place, cause)


def _space(api_key: str | None, model_identity: str) -> str:
    """The store shows it, so it must be slow to test guesses of the key against."""
    if not api_key:
        return hashlib.sha256(model_identity.encode()).hexdigest()[:32]
    return hashlib.scrypt(api_key.encode(), salt=model_identity.encode(), n=2**14, r=8, p=1, dklen=16).hex()


def _backend(settings: Settings, terms: Terms) -> Backend:
    if settings.response_server is None:
        return SqliteBackend(Path(settings.response_store or default_file()), terms)
    from twostroke.router.api.store.server import ServerBackend  # its library is slow to import

    try:
        return ServerBackend(settings.response_server, terms)
    except (ValueError, TypeError):
        flag = "--response-store" if settings.response_store else "--kv-store"
        raise UserError(f"{flag}: the Redis client does not take the options after this URL's ?") from None
