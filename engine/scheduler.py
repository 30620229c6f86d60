"""Who holds which pages and slots, and who runs in the next step. No tensors."""

from bisect import insort
from collections.abc import Sequence
from operator import attrgetter
from typing import Protocol

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.kv_cache.pool import PagePool, extend_digests
from twostroke.engine.request import Phase, Request
from twostroke.engine.runner.plan import Limits

SCORED_ROWS = 64  # of one prompt in one step, since each is a whole row of logits

_by_rank = attrgetter("rank")


class SlotWriter(Protocol):
    """The part of the runner that the scheduler keeps informed."""

    def open(
        self, slot: int, tokens: Sequence[int], sampling: SamplingParams, length: int = 0, write_from: int = 0
    ) -> None: ...

    def map_pages(self, slot: int, first: int, pages: Sequence[int]) -> None: ...


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Scheduler:
    """The oldest request is admitted first and never loses its pages to a younger one, so none starves.

    Pages and slots are given away as soon as their request leaves. A step in flight may still write to them, but the
    device does things in the order of the calls, and such a write never falls in a page that the cache offers.
    """

    def __init__(
        self, limits: Limits, slots: SlotWriter, drafts: int = 0, cache_pages: int | None = None, block: int = 1
    ) -> None:
        """A step has up to `drafts` drafts for a request. A block draft writes `block` positions however few it has."""
        self.pool = PagePool(limits.pages, cache_pages)
        self.max_length = min(limits.tokens, limits.pages * PAGE_TOKENS)
        self.waiting: list[Request] = []  # both lists have the oldest first
        self.running: list[Request] = []
        self.prefilling: list[Request] = []
        self.preempted: list[Request] = []  # for the engine to report
        self._slots = slots
        self._drafts = drafts
        self._reach = max(drafts + 1, block)
        self._free_slots = list(reversed(range(min(limits.slots, limits.rows))))

    def enqueue(self, request: Request) -> None:
        insort(self.waiting, request, key=_by_rank)

    def remove(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        elif request.slot >= 0:
            self.running.remove(request)
            if request.phase is Phase.PREFILL:
                self.prefilling.remove(request)
            self.pool.release(request.pages)
            self._free_slots.append(request.slot)
            request.pages, request.slot = [], -1
        request.phase = Phase.GONE

    def admit(self) -> list[Request]:
        """Give waiting requests their pages, in order, until one doesn't fit."""
        admitted = []
        for request in self.waiting:
            if not self._free_slots:
                break
            extend_digests(request.digests, request.tokens, len(request.tokens) // PAGE_TOKENS)
            held = self.pool.match(request.digests)
            if self._about_to_be_cached(request, len(held)):
                continue
            if not self._allocate(request, held):
                break
            admitted.append(request)
        if admitted:
            self.waiting = [request for request in self.waiting if request.phase is Phase.WAITING]
        return admitted

    def start_prefill(self, request: Request) -> None:
        request.phase = Phase.PREFILL
        insort(self.prefilling, request, key=_by_rank)
        # The last cached token is computed again, without writing, for its hidden state. Scoring needs all of them.
        cached = request.filled * PAGE_TOKENS
        request.planned = max(cached - 1, 0) if request.prompt_logprobs is None else 0
        self._open(request, write_from=cached)

    def start_decode(self, request: Request) -> None:
        """A reservation's pages are all in, and its tokens end with the one that the prefill worker sampled."""
        request.phase = Phase.DECODE
        request.planned = len(request.tokens) - 1
        self._open(request, write_from=request.planned)

    def publish(self, request: Request, computed: int) -> None:
        """Offer the prefix cache the pages within the first `computed` tokens, whose KV the host knows to be final."""
        complete = computed // PAGE_TOKENS
        if complete > request.filled:
            extend_digests(request.digests, request.tokens, complete)
            for index in range(request.filled, complete):
                self.pool.publish(request.pages[index], request.digests[index])
            request.filled = complete

    def decoding(self) -> list[Request]:
        """The requests that decode in the next step, each with a page for its next row and with its `room` set."""
        batch = []
        reach, last_row = self._reach, self.max_length - 1
        for request in self.running:  # preemption shortens the list, always from beyond this request
            if request.phase is not Phase.DECODE or len(request.tokens) + request.in_flight >= request.end:
                continue
            rows_end = min(request.planned + reach, last_row)
            if rows_end > len(request.pages) * PAGE_TOKENS:
                rows_end = min(rows_end, self._grow(request, rows_end))
            if rows_end > request.planned:
                request.room = min(rows_end - request.planned - 1, self._drafts)
                batch.append(request)
        return batch

    def chunks(self, budget: int) -> list[tuple[Request, int]]:
        """Share `budget` rows among the prompts: a quarter to the oldest, the rest to those nearest their end.

        Equal shares would make every prompt of a burst wait for the last.
        """
        wanted = {request: len(request.tokens) - request.planned for request in self.prefilling}
        order = sorted(wanted, key=wanted.__getitem__)
        for request in order:
            if request.prompt_logprobs is not None:
                wanted[request] = min(wanted[request], SCORED_ROWS)
        oldest = self.prefilling[0]
        given = {oldest: min(wanted[oldest], -(-budget // 4))}
        budget -= given[oldest]
        for request in order:
            more = min(wanted[request] - given.get(request, 0), budget)
            given[request] = given.get(request, 0) + more
            budget -= more
        return [(request, rows) for request, rows in given.items() if rows]

    def advance_prefill(self, request: Request, rows: int) -> bool:
        """Note that a chunk was launched. True if it is the last."""
        request.planned += rows
        if request.planned < len(request.tokens):
            return False
        self.prefilling.remove(request)
        request.phase = Phase.DECODE if request.next_export is None else Phase.SAMPLED
        request.in_flight += 1
        return True

    def _about_to_be_cached(self, request: Request, index: int) -> bool:
        """Whether a running prompt is computing this request's page `index`, so that waiting for it costs nothing."""
        if request.remote or index >= len(request.digests) or not self.pool.cache_limit:
            return False
        digest = request.digests[index]
        return any(
            other.filled <= index < len(other.digests) and other.digests[index] == digest for other in self.prefilling
        )

    def _allocate(self, request: Request, held: list[int]) -> bool:
        decodes = request.next_export is None
        length = len(request.tokens)
        if decodes:
            length = max(length, min(length + 2 * self._reach, request.end - 1))
        missing = pages_for(length) - len(held)
        # A page stays spare for each running request, or a newcomer would be preempted as soon as it had been computed.
        spare = len(self.running) if decodes else 0
        if missing + self.pool.unheld(held) + spare > self.pool.available:
            return False
        self.pool.share(held)
        request.pages = held + self.pool.allocate(missing)
        request.filled = len(held)
        request.held = len(held) * PAGE_TOKENS
        request.slot = self._free_slots.pop()
        request.phase = Phase.RESERVED
        insort(self.running, request, key=_by_rank)
        if not request.remote:
            self.start_prefill(request)
        return True

    def _open(self, request: Request, write_from: int) -> None:
        self._slots.open(request.slot, request.tokens, request.params, request.planned, write_from)
        self._slots.map_pages(request.slot, 0, request.pages)

    def _grow(self, request: Request, tokens: int) -> int:
        """Add pages towards `tokens`, and say how many tokens then fit. Only the next row is worth a preemption."""
        needed = pages_for(request.planned + 1) - len(request.pages)
        while needed > self.pool.available and self.running[-1] is not request:
            youngest = self.running[-1]
            self.remove(youngest)
            self.preempted.append(youngest)
        # The youngest itself keeps its pages, and sits out until an older one ends or takes them.
        pages = self.pool.allocate(min(pages_for(tokens) - len(request.pages), self.pool.available))
        if pages:
            self._slots.map_pages(request.slot, len(request.pages), pages)
            request.pages += pages
        return len(request.pages) * PAGE_TOKENS
