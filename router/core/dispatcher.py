"""The HTTP side's way into the cluster. It gives the coordinator a socket, a clock and the clients' streams."""

import asyncio
import logging
import math
import os
import secrets
import socket
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence

from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.fingerprint import text_fingerprint
from twostroke.cluster import status, wire
from twostroke.cluster.errors import UserError
from twostroke.cluster.member import beat_seconds
from twostroke.cluster.messages import (
    PROTOCOL,
    Fingerprint,
    Message,
    Open,
    Output,
    Refused,
    RouterInfo,
    Routers,
    RouterUsage,
)
from twostroke.cluster.settings import Settings
from twostroke.router.core.coordinator import Coordinator
from twostroke.router.core.exchange import Exchange
from twostroke.router.core.metrics import Metrics
from twostroke.router.core.overview import ClusterOverview, by_name, overview, routers_by_name
from twostroke.router.core.peers import Peers
from twostroke.router.core.sequence import DispatchError, SequenceRequest

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 10.0
# Past either amount of unread output, a client's sequences give up their pages until it has read it.
MOST_UNREAD_BYTES = 2**24
MOST_UNREAD_BYTES_A_SEQUENCE = 2**20
READ_BYTES = 2**18  # that one read takes of it
MOST_PAUSED_SECONDS = 300.0
# A client's other sequences wait here, and so behind those of newcomers.
MOST_OPEN_PROMPT_TOKENS = 2**19
SHARE_OF_SLOTS = 3 / 4
RETRY_AFTER_SECONDS = 1
RESET_SECONDS = 60.0
SURVEY_SECONDS = 1.0  # after which another router's last report must do
BALANCER_SECONDS = 5.0  # that a load balancer gets to notice a drain
FAREWELL_SECONDS = 0.05  # for the last report to leave
COMPLAINT_SECONDS = 15.0
_EPOCH = time.time() - time.monotonic()


def _now() -> float:
    """The time of day, by which workers rank the requests of all routers. But it never jumps."""
    return _EPOCH + time.monotonic()


def _bytes_of(output: Output) -> int:
    """About what it takes in memory. A prompt's logprobs come once, and have a limit of their own."""
    entries = len(output.logprobs) * (2 + len(output.logprobs[0].top)) if output.logprobs else 0
    return 512 + 128 * entries + len(output.text)


class Stream:
    """The text of one client's requests, in order within each request."""

    def __init__(
        self, requests: Iterable[str], on_close: Callable[["Stream"], None], on_drained: Callable[["Stream"], None]
    ) -> None:
        self.unfinished = dict.fromkeys(requests)
        self.backlog: deque[Output] = deque()
        self.unread_bytes = 0
        self.paused_at: float | None = None  # while the client is too far behind, the time of its last read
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
        """Return the next slice of the text that has come, waiting if there is none.

        The list is empty when a keep-alive is due. Raises `DispatchError` once the text before a failure is read.
        """
        if not self.backlog and self.unfinished and self._error is None:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        self.quiet_ticks = 0
        if not self.backlog and self._error is not None:
            raise self._error
        texts, rest = [], self.unread_bytes - READ_BYTES
        while self.backlog and self.unread_bytes > rest:
            texts.append(self.backlog.popleft())
            self.unread_bytes -= _bytes_of(texts[-1])
        if self.paused_at is not None:
            self.paused_at = _now()
            if not self.backlog:
                self._on_drained(self)
        return texts

    def close(self) -> None:
        """Cancel what is unfinished, everywhere. Call it on every way out; twice does no harm."""
        self._on_close(self)
        self.wake()

    def put(self, text: Output) -> None:
        self.backlog.append(text)
        self.unread_bytes += _bytes_of(text)
        if text.finish is not None:
            self.unfinished.pop(text.request, None)
        self.wake()

    def fail(self, error: DispatchError) -> None:
        self._error = self._error or error
        self.close()

    def wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)


class _Window:
    """Which of one client's sequences are open in the cluster."""

    def __init__(self, requests: Iterable[SequenceRequest]) -> None:
        self.unopened = deque(requests)
        self._open: dict[str, SequenceRequest] = {}
        self._choices: Counter[str] = Counter()  # that are open, by prompt
        self._prompt_tokens = 0  # a prompt counts once, however many its choices

    def open_next(self, most_sequences: float) -> SequenceRequest | None:
        if not self.unopened:
            return None
        request = self.unopened[0]
        prompt = request.parent or request.id
        tokens = self._prompt_tokens + (0 if self._choices[prompt] else len(request.prompt))
        too_many_tokens = tokens > max(self._prompt_tokens, MOST_OPEN_PROMPT_TOKENS)
        if self._open and (too_many_tokens or len(self._open) + 1 > most_sequences):
            return None
        self._open[request.id], self._prompt_tokens = request, tokens
        self._choices[prompt] += 1
        return self.unopened.popleft()

    def finished(self, request_id: str) -> None:
        request = self._open.pop(request_id)
        prompt = request.parent or request.id
        self._choices[prompt] -= 1
        if not self._choices[prompt]:
            self._prompt_tokens -= len(request.prompt)


class Dispatcher:
    def __init__(self, settings: Settings, model_name: str | None = None) -> None:
        checkpoint = Checkpoint.open(settings.model, weights=False)
        self._settings = settings
        self._id = f"{(settings.worker_id or 'router')[:60]}-{secrets.token_hex(3)}"
        self._metrics = Metrics(model_name or settings.model_name, settings.synthetic, self._id)
        serving = {"acceptance": settings.acceptance}
        self._fingerprint = Fingerprint(text_fingerprint(checkpoint).required, serving=serving)
        self.on_change: Callable[[], None] = lambda: None  # of the routers' states, or of `refusal`
        self.connections: Callable[[], int] = lambda: 0
        self.refusal: UserError | None = None  # why the cluster won't have this router
        self._streams: dict[str, Stream] = {}  # by unfinished request
        self._windows: dict[Stream, _Window] = {}  # of the streams that have sequences yet to open
        self._beat = beat_seconds(settings)
        self._max_length: int | None = None
        self._draining_since: float | None = None
        self._deadline = math.inf  # of the drain
        self._said_ready = False

    async def start(self, url: str = "", listener: str = "") -> None:
        """`listener` is the same for all routers that share a listening socket."""
        settings = self._settings
        self._exchange = exchange = Exchange(settings, self)
        name, host = settings.worker_id or "router", settings.advertise or socket.gethostname()
        own = RouterInfo(self._id, exchange.address, name, os.getpid(), host, url, listener, PROTOCOL)
        self._coordinator = Coordinator(settings, own, self._fingerprint, self._metrics, self, exchange.listed)
        self._complaint = asyncio.get_running_loop().call_later(COMPLAINT_SECONDS, self._complain)
        self._tick()

    async def stop(self) -> None:
        self._fail_all()
        self._timer.cancel()
        self._complaint.cancel()
        if self.peers.peers:
            self.peers.leave(_now())
            self.peers.report()
            await asyncio.sleep(FAREWELL_SECONDS)
        self._exchange.close()

    @property
    def address(self) -> str:
        """The ZMQ address at which other processes join."""
        return self._exchange.meeting_point

    @property
    def peers(self) -> Peers:
        return self._coordinator.peers

    @property
    def fingerprint(self) -> Fingerprint:
        """All that this router and its members have agreed on."""
        return self._coordinator.membership.fingerprint()

    @property
    def healthy(self) -> bool:
        """Whether a request to this port would be served."""
        return self._coordinator.missing_role is None and (self._draining_since is None or self._has_successor)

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
                self._check_fit(request)
            _check_encoding(requests[0])  # the others differ from it only in small numbers
        except DispatchError as error:
            self._metrics.failed(error.code)
            raise
        stream = Stream((request.id for request in requests), self._close, self._resume)
        self._streams |= dict.fromkeys(stream.unfinished, stream)
        self._windows[stream] = _Window(requests)
        self._open_more(stream)
        return stream

    async def reset_prefix_cache(self, *, running_requests: bool = False, external: bool = False) -> bool:
        """Have all workers forget their cached pages. False if one did not confirm it.

        `running_requests` start again without their KV. `external` also empties the tiers.
        """
        with self._coordinator.resetting(running_requests, external, _now()) as answers:
            members, deadline = self._coordinator.membership.members, _now() + RESET_SECONDS
            while any(answer is None and member in members for member, answer in answers.items()):
                if _now() > deadline:
                    break
                await asyncio.sleep(0.01)
            return all(answers.values()) and bool(answers or not external)  # only workers reach the tiers

    def drain(self, hand_over: bool = False) -> None:
        """Take no more requests, but for those that are on their way here while another router serves.

        Open ones get `--drain-timeout`. To `hand_over` sets them no limit, until a later call does.
        """
        self._draining_since = self._draining_since or _now()
        if not hand_over:
            self._deadline = min(self._deadline, _now() + self._settings.drain_timeout)
        self.peers.leave(_now())

    async def drained(self, in_use: Callable[[], bool] = lambda: False) -> None:
        """Return when the open requests have ended. Those that outlast their time get a 503.

        `in_use` says whether a client may be about to send another, on a connection that is open.
        """
        while self._streams or (in_use() if self._has_successor else self._awaits_balancer):
            if _now() >= self._deadline:
                break
            await asyncio.sleep(0.02)
        self._fail_all()

    async def survey(self) -> None:
        """Bring the other routers' part of `cluster` and `metrics` up to date."""
        if self.peers.peers:
            survey, deadline = self.peers.survey(), _now() + SURVEY_SECONDS
            while not self.peers.has_answers(survey, _now()) and _now() < deadline:
                await asyncio.sleep(0.002)

    def cluster(self) -> ClusterOverview:
        return overview(self._settings, self._coordinator, self._metrics, self.usage())

    def count(self, counter: str) -> None:
        """An event outside the dispatcher, under its key in `metrics.COUNTERS`."""
        self._metrics.own[counter] += 1

    def metrics(self) -> bytes:
        routers = routers_by_name(self.peers, self.usage())
        requests = sum(router.usage.requests for router in routers.values())
        waiting = sum(router.usage.waiting for router in routers.values())
        return self._metrics.render(by_name(self._coordinator.membership), requests - waiting, waiting, routers)

    # The coordinator's `Outside`

    def send(self, member: str, message: Message) -> None:
        self._exchange.send(member, message)

    def send_to_router(self, address: str, message: Message) -> None:
        self._exchange.send_to_router(address, message)

    def usage(self) -> RouterUsage:
        self._metrics.own["malformed_frames"] = self._exchange.network.malformed_frames
        return RouterUsage(len(self._streams), self._waiting(), self.connections())

    def on_standing(self) -> None:
        if self.peers.state == "ready" and not self._said_ready:
            self._said_ready = True
            status.report("ready")
        self.on_change()

    def deliver(self, text: Output) -> None:
        stream = self._streams[text.request] if text.finish is None else self._streams.pop(text.request)
        stream.put(text)
        most = min(MOST_UNREAD_BYTES, MOST_UNREAD_BYTES_A_SEQUENCE * len(stream.unfinished))
        if stream.unread_bytes > most and stream.paused_at is None:
            stream.paused_at = _now()
            for request in stream.unfinished:
                self._coordinator.pause(request)
        if text.finish is not None and stream in self._windows:
            self._windows[stream].finished(text.request)
            self._open_more(stream)

    def fail(self, request: str, error: DispatchError) -> None:
        self._streams.pop(request).fail(error)

    # The exchange's `Inside`

    def on_messages(self, sender: str, messages: list[Message]) -> None:
        now = _now()
        for message in messages:
            try:
                self._coordinator.handle(sender, message, now)
            except Exception:  # it counts as lost; the rest of the batch belongs to other requests
                log.exception("cannot handle a %s from %r", type(message).__name__, sender)

    def on_answer(self, address: str, message: Message) -> None:
        if isinstance(message, Routers):
            self.peers.handle(address, message, _now())
        elif isinstance(message, Refused) and self.peers.state == "starting" and not self.peers.peers:
            self.refusal = UserError(f"the router at {address} refused this one: {message.reason}")
            self.on_change()

    def on_gone(self, sender: str) -> None:
        self._coordinator.lose(sender, _now(), crashed=True)
        self.peers.lose(sender)

    def senders(self) -> list[str]:
        return [*self._coordinator.membership.members, *(peer.connection for peer in self.peers.peers.values())]

    def directory(self) -> Routers:
        return self.peers.directory()

    @property
    def _has_successor(self) -> bool:
        return any(peer.report.state != "leaving" for peer in self.peers.siblings)

    @property
    def _awaits_balancer(self) -> bool:
        """Another router serves at another address, and clients may not have been sent there yet."""
        lately = self._draining_since is not None and _now() - self._draining_since < BALANCER_SECONDS
        return lately and any(peer.report.state == "ready" for peer in self.peers.peers.values())

    def _complain(self) -> None:
        if self._exchange.listed and not self.peers.peers and not self._coordinator.membership.members:
            log.warning("no answer from %s: is a router up, with the same secret?", ", ".join(self._exchange.listed))

    def _check_room(self, count: int) -> None:
        if self._draining_since is not None and not (self._has_successor or self._awaits_balancer):
            raise DispatchError(503, "shutting_down", "the server is shutting down", RETRY_AFTER_SECONDS)
        waiting, most = self._waiting(), self._settings.max_queue
        if waiting and waiting + count > most:
            message = f"{waiting} requests are waiting, and the queue holds {most} (--max-queue)"
            raise DispatchError(429, "queue_full", message, RETRY_AFTER_SECONDS)

    def _check_fit(self, request: SequenceRequest) -> None:
        """An answer may be cut short by the pool's end, but it must be able to start."""
        prompt, room = len(request.prompt), self.max_length
        if room is not None and prompt + min(request.params.max_tokens, 1) > room:
            message = f"a prompt of {prompt} tokens can never fit: a worker holds {room} tokens (--kv-tokens)"
            raise DispatchError(400, "context_length_exceeded", message)

    def _waiting(self) -> int:
        return len(self._coordinator.queued) + sum(len(window.unopened) for window in self._windows.values())

    def _open_more(self, stream: Stream) -> None:
        window, now = self._windows[stream], _now()
        slots = sum(member.join.slots for member in self._coordinator.membership.ready("decode"))
        while stream.paused_at is None and (request := window.open_next(SHARE_OF_SLOTS * slots or math.inf)):
            self._coordinator.open(request, now)
        if not window.unopened:
            del self._windows[stream]

    def _close(self, stream: Stream) -> None:
        self._windows.pop(stream, None)
        while stream.unfinished:
            request, _ = stream.unfinished.popitem()
            if self._streams.pop(request, None):
                log.debug("request %s: abandoned", request)
                self._metrics.aborted()
                self._coordinator.close(request)

    def _resume(self, stream: Stream) -> None:
        stream.paused_at = None
        # In order, so that the choices of a prompt share one copy of it on the wire.
        for request in list(stream.unfinished):
            self._coordinator.resume(request, _now())
        if stream in self._windows:
            self._open_more(stream)

    def _fail_all(self) -> None:
        for stream in set(self._streams.values()):
            stream.fail(DispatchError(503, "shutting_down", "the server shut down before the answer was complete"))

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._beat, self._tick)
        status.report("heartbeat")
        self._exchange.turn()
        self._exchange.tend(self.peers.addresses)
        now = _now()
        self._coordinator.tick(now)
        for stream in set(self._streams.values()):
            stream.quiet_ticks += 1
            if stream.paused_at is not None and now - stream.paused_at > MOST_PAUSED_SECONDS:
                message = f"the client read nothing for {MOST_PAUSED_SECONDS:g} s"
                stream.fail(DispatchError(408, "client_too_slow", message))
            elif stream.quiet_ticks * self._beat >= KEEP_ALIVE_SECONDS:
                stream.wake()


def _check_encoding(request: SequenceRequest) -> None:
    """What can't cross the wire would take its whole batch of messages with it."""
    try:
        wire.decode(wire.encode([Open(request.id, 0, [], [], 0, request.options, request.params)]))
    except (ValueError, OverflowError):
        message = "a parameter holds invalid Unicode, or a whole number beyond 64 bits"
        raise DispatchError(400, "invalid_request", message) from None
