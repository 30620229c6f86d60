"""The HTTP side's way into the cluster. It gives the coordinator a socket, a clock and the clients' streams."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Sequence

from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.fingerprint import text_fingerprint
from twostroke.cluster import status, wire
from twostroke.cluster.member import beat_seconds
from twostroke.cluster.messages import Fingerprint, Message, Open, Output
from twostroke.cluster.settings import Settings
from twostroke.router.core.coordinator import Coordinator
from twostroke.router.core.exchange import Exchange
from twostroke.router.core.metrics import Metrics
from twostroke.router.core.overview import ClusterOverview, by_name, overview
from twostroke.router.core.sequence import DispatchError, SequenceRequest

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 10.0
MOST_UNREAD_EVENTS = 1024  # for each unfinished request of a stream; then its requests give up their pages
MOST_PAUSED_SECONDS = 300.0
RETRY_AFTER_SECONDS = 1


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


class Dispatcher:
    def __init__(self, settings: Settings, model_name: str | None = None) -> None:
        checkpoint = Checkpoint.open(settings.model, weights=False)
        self._settings = settings
        self._context_length = checkpoint.max_model_len(settings.max_model_len)
        self._metrics = Metrics(model_name or settings.model_name, settings.synthetic)
        fingerprint = Fingerprint(text_fingerprint(checkpoint).required, serving={"acceptance": settings.acceptance})
        self._coordinator = Coordinator(settings, fingerprint, self._metrics, self)
        self._streams: dict[str, Stream] = {}  # by unfinished request
        self._beat = beat_seconds(settings)
        self._max_length: int | None = None
        self._draining = False
        self._malformed_frames = 0

    async def start(self) -> None:
        members = self._coordinator.membership.members
        self._exchange = Exchange(self._settings, self._on_messages, self._on_gone, members.keys)
        self._tick()

    async def stop(self) -> None:
        self._fail_all()
        self._timer.cancel()
        self._exchange.close()

    @property
    def address(self) -> str:
        """The ZMQ address that was bound, for members to connect to."""
        return self._exchange.address

    @property
    def healthy(self) -> bool:
        return not self._draining and self._coordinator.missing_role is None

    @property
    def max_length(self) -> int | None:
        """The most tokens, prompt and output together, that fit every decode worker. None until one has joined."""
        if decoders := self._coordinator.membership.ready("decode"):
            self._max_length = min(member.join.max_length for member in decoders)
        return self._max_length

    def submit(self, requests: Sequence[SequenceRequest]) -> Stream:
        """Take all of a client's requests, or none."""
        try:
            self._check_room(len(requests))
            for request in requests:
                self._check(request)
        except DispatchError as error:
            self._metrics.failed(error.code)
            raise
        stream = Stream((request.id for request in requests), self._close, self._resume)
        now = time.monotonic()
        for request in requests:
            self._streams[request.id] = stream
            self._coordinator.open(request, now)
        return stream

    def drain(self) -> None:
        """Take no more requests."""
        self._draining = True

    async def drained(self) -> None:
        """Return when the open requests have ended. Those that outlast `--drain-timeout` get a 503."""
        deadline = time.monotonic() + self._settings.drain_timeout
        while self._streams and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        self._fail_all()

    def cluster(self) -> ClusterOverview:
        return overview(self._settings, self._coordinator, self._metrics.totals)

    def metrics(self) -> bytes:
        counted, self._malformed_frames = self._malformed_frames, self._exchange.network.malformed_frames
        self._metrics.totals["malformed_frames"] += self._malformed_frames - counted
        waiting = len(self._coordinator.queued)
        return self._metrics.render(by_name(self._coordinator.membership), len(self._streams) - waiting, waiting)

    # The coordinator's `Outside`

    def send(self, member: str, message: Message) -> None:
        self._exchange.send(member, message)

    def deliver(self, text: Output) -> None:
        stream = self._streams[text.request] if text.finish is None else self._streams.pop(text.request)
        stream.put(text)
        if len(stream.backlog) > MOST_UNREAD_EVENTS * len(stream.unfinished) and stream.paused_at is None:
            stream.paused_at = time.monotonic()
            for request in stream.unfinished:
                self._coordinator.pause(request)

    def fail(self, request: str, error: DispatchError) -> None:
        self._streams.pop(request).fail(error)

    def _check_room(self, count: int) -> None:
        if self._draining:
            raise DispatchError(503, "shutting_down", "the server is shutting down", RETRY_AFTER_SECONDS)
        waiting, most = len(self._coordinator.queued), self._settings.max_queue
        if waiting and waiting + count > most:
            message = f"{waiting} requests are waiting, and the queue holds {most} (--max-queue)"
            raise DispatchError(429, "queue_full", message, RETRY_AFTER_SECONDS)

    def _check(self, request: SequenceRequest) -> None:
        prompt, wanted, room = len(request.prompt), request.params.max_tokens, self.max_length
        if room is not None and min(prompt + wanted, self._context_length) > room:
            raise DispatchError(
                400,
                "context_length_exceeded",
                f"a prompt of {prompt} tokens and max_tokens of {wanted} can never fit: "
                f"a worker holds {room} tokens (--kv-tokens)",
            )
        try:  # what can't cross the wire would take its whole batch of messages with it
            wire.decode(wire.encode([Open(request.id, 0, [], [], 0, request.options, request.params)]))
        except (ValueError, OverflowError):
            message = "a parameter holds invalid Unicode, or a whole number beyond 64 bits"
            raise DispatchError(400, "invalid_request", message) from None

    def _close(self, stream: Stream) -> None:
        while stream.unfinished:
            request = stream.unfinished.pop()
            if self._streams.pop(request, None):
                log.debug("request %s: abandoned", request)
                self._metrics.aborted()
                self._coordinator.close(request)

    def _resume(self, stream: Stream) -> None:
        stream.paused_at = None
        for request in list(stream.unfinished):
            self._coordinator.resume(request, time.monotonic())

    def _fail_all(self) -> None:
        for stream in set(self._streams.values()):
            stream.fail(DispatchError(503, "shutting_down", "the server shut down before the answer was complete"))

    def _on_messages(self, sender: str, messages: list[Message]) -> None:
        now = time.monotonic()
        for message in messages:
            try:
                self._coordinator.handle(sender, message, now)
            except Exception:  # it counts as lost; the rest of the batch belongs to other requests
                log.exception("cannot handle a %s from %r", type(message).__name__, sender)

    def _on_gone(self, member: str) -> None:
        self._coordinator.lose(member, time.monotonic(), crashed=True)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._beat, self._tick)
        status.report("heartbeat")
        self._exchange.turn()
        now = time.monotonic()
        self._coordinator.tick(now)
        for stream in set(self._streams.values()):
            stream.quiet_ticks += 1
            if stream.paused_at is not None and now - stream.paused_at > MOST_PAUSED_SECONDS:
                message = f"the client read nothing for {MOST_PAUSED_SECONDS:g} s"
                stream.fail(DispatchError(408, "client_too_slow", message))
            elif stream.quiet_ticks * self._beat >= KEEP_ALIVE_SECONDS:
                stream.wake()
