"""What passes between the HTTP side and the dispatcher: requests in, a stream of `Output` out."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from twostroke.cluster.messages import Output, TextOptions
from twostroke.cluster.sampling import SamplingParams


@dataclass(frozen=True, slots=True)
class SequenceRequest:
    """One sequence to generate. An HTTP request with several prompts or choices makes several."""

    id: str
    prompt: list[int]
    params: SamplingParams
    options: TextOptions = field(default_factory=TextOptions)
    cache_salt: str = ""  # requests with different salts share no KV
    parent: str = ""  # the same for all choices of one prompt, which share its KV


class DispatchError(Exception):
    """A request was refused or given up. `status` is the HTTP status that says so."""

    def __init__(self, status: int, code: str, message: str, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.retry_after = retry_after  # seconds


class Stream:
    """The text of one client's requests, in order within each request."""

    def __init__(
        self, requests: Iterable[str], on_close: Callable[["Stream"], None], on_drained: Callable[["Stream"], None]
    ) -> None:
        self.unfinished = set(requests)
        self.backlog: list[Output] = []
        self.paused_at: float | None = None  # set while the client is too far behind
        self.quiet_ticks = 0
        self._error: DispatchError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._on_close = on_close
        self._on_drained = on_drained

    @property
    def done(self) -> bool:
        """Every request has finished, and all its text has been read."""
        return not self.unfinished and not self.backlog and self._error is None

    async def read(self) -> list[Output]:
        """Return all text that has come since the last call, waiting if there is none.

        The list is empty when a keep-alive is due. Raises `DispatchError` once the text before a failure is read.
        """
        if not self.backlog and self.unfinished and self._error is None:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        self.quiet_ticks = 0
        if not self.backlog and self._error is not None:
            raise self._error
        texts, self.backlog = self.backlog, []
        if self.paused_at is not None:
            self._on_drained(self)
        return texts

    def close(self) -> None:
        """Cancel what is unfinished, everywhere. Call it on every way out; twice does no harm."""
        self._on_close(self)
        self.wake()

    def put(self, text: Output) -> None:
        self.backlog.append(text)
        if text.finish is not None:
            self.unfinished.discard(text.request)
        self.wake()

    def fail(self, error: DispatchError) -> None:
        self._error = self._error or error
        self.close()

    def wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)
