"""A client's connection: the limits on it, its requests' ids, and the end of its work when it closes."""

import asyncio
import contextlib
import ctypes
import re
import secrets
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from typing import Any, Generic, TypeVar

import httptools
from starlette.types import Receive, Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from twostroke.router.api import limits

Result = TypeVar("Result")

_HEAD_TOO_LARGE = f"The request's line and headers are larger than the limit of {limits.HEAD_BYTES:,} bytes."
_INTERRUPT_AGAIN_SECONDS = 0.5
_PRINTABLE_ID = re.compile(rb"[ -~]{1,%d}" % limits.REQUEST_ID_LENGTH)


class HttpConnection(HttpToolsProtocol):
    """uvicorn's own limits no head, pipeline or stalled write, and loses the body of a request to upgrade."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._head_bytes = 0  # that have come since the last of a body, so trailers count too
        self._body_chunks = 0
        self._head_again = b""
        self._write_timer: asyncio.TimerHandle | None = None
        self._await_head()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._head_timer.cancel()
        if self._write_timer:
            self._write_timer.cancel()
        self._abandon_requests()

    def eof_received(self) -> None:
        self._abandon_requests()

    def send_400_response(self, message: str) -> None:
        super().send_400_response(message)
        self._abandon_requests()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._head_bytes += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                data = b""
            except httptools.HttpParserUpgrade as upgrade:
                self.parser = httptools.HttpRequestParser(self)
                data, self._head_again = self._head_again + data[upgrade.args[0] :], b""
            except httptools.HttpParserError as error:
                refusal = error.__context__
                self.send_400_response(str(refusal) if isinstance(refusal, _Refusal) else "The request is not HTTP.")
                return
        if self._head_bytes > limits.HEAD_BYTES:
            self.send_400_response(_HEAD_TOO_LARGE)
        elif self.pipeline and not self.cycle.more_body:
            self.flow.resume_reading()  # or a hang-up would go unnoticed

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers) > limits.HEAD_BYTES:
            raise _Refusal(_HEAD_TOO_LARGE)
        if len(self._unanswered) >= limits.PIPELINED_REQUESTS:
            raise _Refusal(f"At most {limits.PIPELINED_REQUESTS} requests may be pipelined.")
        self._head_bytes = self._body_chunks = 0
        if self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT":
            # The parser skips the body of such a request. We decline, so it gets the head again, without the offer.
            start = b" ".join([self.parser.get_method(), self.url, b"HTTP/" + self.parser.get_http_version().encode()])
            headers = (name + b": " + value for name, value in self.headers if name != b"upgrade")
            self._head_again = b"\r\n".join([start, *headers, b"\r\n"])
            return
        self._head_timer.cancel()
        super().on_headers_complete()
        self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._head_bytes, self._body_chunks = 0, self._body_chunks + 1
        if self._body_chunks > limits.BODY_CHUNKS:
            raise _Refusal(f"A body may come in at most {limits.BODY_CHUNKS:,} chunks.")
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._head_again:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()
        if not self._unanswered:
            self._await_head()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(limits.UNREAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def _abandon_requests(self) -> None:
        """uvicorn tells only the last of a pipeline, and only once the client has taken all that was written."""
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()

    def _await_head(self) -> None:
        self._head_timer = self.loop.call_later(limits.HEAD_SECONDS, self.transport.close)


class _Refusal(Exception):
    pass


def id_headers(scope: Scope, own_id: str | None = None) -> dict[str, str]:
    """A client's own id is only echoed. The cluster goes by ours, which no client can make collide with another's."""
    own_id = own_id or f"req_{secrets.token_hex(12)}"
    given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
    headers = {"x-request-id": given.decode() if _PRINTABLE_ID.fullmatch(given) else own_id}
    return headers | {"request-id": own_id} if scope["path"].startswith("/v1/messages") else headers


class ClientLeft(Exception):
    pass


@contextlib.asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """Cancel the block and raise `ClientLeft` if the client hangs up. Its body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if deadline.expired():
            raise ClientLeft from None
        raise


async def in_thread(executor: Executor | None, work: Callable[[], Result]) -> Result:
    """Run `work` off the event loop. A cancellation interrupts it between any two lines, so it must take no lock."""
    job = _Job(work)
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, job.run)
    except asyncio.CancelledError:
        job.interrupt()
        raise


class _Interrupted(BaseException):
    pass


class _Job(Generic[Result]):
    """Templates and validators are others' code, which would look at no flag. So their thread gets an exception."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work: Callable[[], Any] = work
        self._thread: int | None = None
        self._lock = threading.Lock()  # the exception must not reach the thread's next job

    def run(self) -> Result:
        try:
            try:
                with self._lock:
                    self._thread = threading.get_ident()
                return self._work()
            finally:
                self._leave()
        except _Interrupted:
            self._leave()  # the exception may have come during the first try
            raise

    def _leave(self) -> None:
        with self._lock:
            self._thread = None

    def interrupt(self) -> None:
        """Until it works: Python drops an exception that comes during a finalizer or a weak reference's callback."""
        with self._lock:
            self._work = lambda: None  # a job that is still queued lets go of its body
            if self._thread is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(_Interrupted))
                asyncio.get_running_loop().call_later(_INTERRUPT_AGAIN_SECONDS, self.interrupt)
