"""Chooses workers by load, and by the cached prefixes that they report."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from twostroke.cluster.messages import CacheReport, Join
from twostroke.cluster.pages import HASH_BYTES, PAGE_TOKENS, PageHashes, hash_seed
from twostroke.router.core.journal import JournalEntry
from twostroke.router.core.membership import Member

LOADED_FOR_ONE = 16  # tokens that a store is taken to supply in the time that one is computed
STICKY_TOKENS = 3 * PAGE_TOKENS  # a shorter prefix, such as a chat template's opening, isn't worth any imbalance
SPARE_REQUESTS = 4  # a prefix draws requests until its worker has twice the lightest load, and this many more
SPARE_SEQUENCES = 64  # likewise for a router's own share of the detokenizers
SHORTEST_REST_SECONDS, LONGEST_REST_SECONDS = 10.0, 600.0  # of a pair whose link broke


class _Rest(NamedTuple):
    until: float
    seconds: float


_NO_REST = _Rest(-math.inf, 0.0)


@dataclass
class _Worker:
    join: Join
    seed: bytes  # of its page hashes
    pages: set[bytes] = field(default_factory=set)  # as it has reported them
    serial: int = 0  # of that report
    # A burst that shares a prefix should meet on one worker, before that has anything to report.
    coming: Counter[bytes] = field(default_factory=Counter)
    placed: dict[JournalEntry, list[bytes]] = field(default_factory=dict)  # with the pages that each has among those
    prompt_tokens: int = 0  # that it has yet to compute
    turn: int = 0  # when it was last chosen: equals take turns
    rests: dict[Member | None, _Rest] = field(default_factory=dict)  # by decode worker

    def reported_tokens(self, entry: JournalEntry) -> int:
        hashes = _page_hashes(entry, self.seed)
        if self.join.sparse_cache:
            return PAGE_TOKENS * next((end for end in range(len(hashes), 0, -1) if hashes[end - 1] in self.pages), 0)
        # A page is never kept without those before it, so the first missing one can be found by bisection.
        return PAGE_TOKENS * bisect_left(hashes, True, key=lambda page: page not in self.pages)

    def cached_tokens(self, entry: JournalEntry) -> int:
        coming = bisect_left(_page_hashes(entry, self.seed), True, key=lambda page: page not in self.coming)
        return max(self.reported_tokens(entry), PAGE_TOKENS * coming)

    def expect(self, entry: JournalEntry) -> None:
        self.release(entry)
        if self.join.cache_pages > 0:
            self.placed[entry] = _page_hashes(entry, self.seed).copy()
            self.coming.update(self.placed[entry])

    def release(self, entry: JournalEntry) -> None:
        for page in self.placed.pop(entry, ()):
            if others := self.coming.pop(page) - 1:
                self.coming[page] = others


class Placement:
    def __init__(self, local_prefill_tokens: int) -> None:
        self._local_prefill_tokens = local_prefill_tokens
        self._workers: dict[Member, _Worker] = {}
        self._choices: dict[str, set[JournalEntry]] = {}  # by parent, those that are on a decode worker
        self._turns = count(1)

    def add(self, member: Member) -> None:
        self._workers[member] = _Worker(member.join, hash_seed(member.join.fingerprint))

    def take_report(self, member: Member, report: CacheReport) -> bool:
        """False if one before it is missing."""
        worker = self._workers[member]
        if report.serial <= worker.serial:  # late or repeated
            return True
        if report.whole:
            worker.pages = set()
        elif report.serial != worker.serial + 1:
            return False
        worker.serial = report.serial
        worker.pages.difference_update(_split(report.evicted))
        worker.pages.update(_split(report.stored))
        return True

    def remove(self, member: Member) -> None:
        del self._workers[member]
        for worker in self._workers.values():
            worker.rests.pop(member, None)

    def choose_detokenizer(self, members: Sequence[Member], place: tuple[int, int] = (0, 1)) -> Member:
        """`place` is this router's index, and the number of routers.

        Each keeps to its share of them. Text then travels in few large frames, which cost far less than many small.
        """
        index, routers = place
        lightest = min(members, key=lambda member: member.load)
        if routers == 1:
            return lightest
        share = sorted(members, key=lambda member: member.id)[index % len(members) :: routers]
        own = min(share, key=lambda member: member.load)
        return own if own.load <= 2 * lightest.load + SPARE_SEQUENCES else lightest

    def join_choices(self, entry: JournalEntry, members: Sequence[Member]) -> Member | None:
        """The decode worker that has another choice of the same prompt, and so has or awaits that prompt's KV."""
        if not entry.request.parent:
            return None
        others = self._choices.setdefault(entry.request.parent, set())
        found = next((other for other in others if other.decode in members), None)
        others.add(entry)
        if found and not entry.page_hashes:
            length = len(entry.request.prompt)
            entry.page_hashes = {seed: hashes.prefix(length) for seed, hashes in found.page_hashes.items()}
        return found.decode if found else None

    def choose_decode(self, entry: JournalEntry, members: Sequence[Member]) -> Member:
        most = 2 * min(member.load for member in members) + SPARE_REQUESTS
        # What a prefill worker holds costs only a transfer, so a shared system prompt must not leave workers idle.
        prefills = [worker for member, worker in self._workers.items() if member.role == "prefill"]
        on_offer = max((worker.cached_tokens(entry) for worker in prefills), default=0)

        def rank(member: Member) -> tuple[int, int, int, int]:
            worker = self._workers[member]
            cached = worker.cached_tokens(entry) if member.load <= most else 0
            cached = cached if cached >= STICKY_TOKENS else 0
            return -max(cached - on_offer, 0), member.load, -cached, worker.turn

        return self._take(min(members, key=rank), entry)

    def choose_prefill(
        self, entry: JournalEntry, members: Sequence[Member], held_tokens: int, now: float
    ) -> Member | None:
        """The prefill worker that should be done soonest; None if the decode worker is to compute the rest itself."""
        # The router keeps no list of a store. But what any worker holds, it has also saved.
        savers = [worker for worker in self._workers.values() if worker.join.has_store]
        stored = max((worker.reported_tokens(entry) for worker in savers), default=0)
        missing = {
            member: self._cost(self._workers[member], entry, stored)
            for member in members
            if self._workers[member].rests.get(entry.decode, _NO_REST).until <= now
            and entry.length < member.join.max_length
        }
        if not missing:
            return None
        # A history: the decode worker generated pages that no prefill worker has, and which it would compute again.
        rest = entry.length - held_tokens
        if rest <= self._local_prefill_tokens and rest < min(missing.values()):
            return None
        # Another choice has brought the prompt's full pages. Only a prompt that is scored needs all its rows again.
        shares = entry.request.parent and entry.request.params.prompt_logprobs is None
        if shares and rest <= min(held_tokens, max(self._local_prefill_tokens, PAGE_TOKENS)):
            return None

        def rank(member: Member) -> tuple[int, int]:
            worker = self._workers[member]
            return worker.prompt_tokens + member.others.prompt_tokens + missing[member], worker.turn

        chosen = self._take(min(missing, key=rank), entry)
        entry.prefill_tokens = missing[chosen]
        self._workers[chosen].prompt_tokens += entry.prefill_tokens
        return chosen

    def prefill_ended(self, entry: JournalEntry) -> None:
        if entry.prefill in self._workers:
            self._workers[entry.prefill].prompt_tokens -= entry.prefill_tokens
            self._workers[entry.prefill].release(entry)

    def decode_ended(self, entry: JournalEntry) -> None:
        if entry.decode in self._workers:
            self._workers[entry.decode].release(entry)
        if others := self._choices.get(entry.request.parent):
            others.discard(entry)
            if not others:
                del self._choices[entry.request.parent]

    def link_broke(self, prefill: Member, decode: Member, now: float) -> None:
        """Rest the pair, for longer each time: behind a firewall, every try holds its requests up until a timeout."""
        rests = self._workers[prefill].rests
        last = rests.get(decode, _NO_REST)
        if last.until <= now:
            seconds = min(max(2 * last.seconds, SHORTEST_REST_SECONDS), LONGEST_REST_SECONDS)
            rests[decode] = _Rest(now + seconds, seconds)

    def link_worked(self, prefill: Member, decode: Member) -> None:
        self._workers[prefill].rests.pop(decode, None)

    def _take(self, member: Member, entry: JournalEntry) -> Member:
        self._workers[member].turn = next(self._turns)
        self._workers[member].expect(entry)
        return member

    def _cost(self, worker: _Worker, entry: JournalEntry, stored: int) -> int:
        """In tokens to compute."""
        cached = worker.cached_tokens(entry)
        loaded = max(stored - cached, 0) * worker.join.has_store
        return entry.length - cached - loaded + math.ceil(loaded / LOADED_FOR_ONE)


def _split(hashes: bytes) -> Iterator[bytes]:
    return (hashes[start : start + HASH_BYTES] for start in range(0, len(hashes), HASH_BYTES))


def _page_hashes(entry: JournalEntry, seed: bytes) -> list[bytes]:
    """As a worker with this seed has them. Workers differ in their seeds only if they differ in their arithmetic."""
    if seed not in entry.page_hashes:
        entry.page_hashes[seed] = PageHashes(seed, entry.request.cache_salt)
    hashes = entry.page_hashes[seed]
    if len(hashes.values) < entry.length // PAGE_TOKENS:
        hashes.extend(entry.request.prompt + entry.output, entry.length)
    return hashes.values
