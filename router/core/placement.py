"""Chooses workers by cached prefix and load. What each worker holds is estimated from what was sent to it."""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from twostroke.cluster.pages import PAGE_TOKENS, PageHashes, hash_seed
from twostroke.router.core.journal import JournalEntry
from twostroke.router.core.membership import Member

MOST_PAGES_TRACKED = 2**16  # for each worker
STICKY_TOKENS = 3 * PAGE_TOKENS  # a shorter prefix, such as a chat template's opening, isn't worth any imbalance
SPARE_REQUESTS = 4  # a prefix draws requests until its worker has twice the lightest load, and this many more
SHORTEST_REST_SECONDS, LONGEST_REST_SECONDS = 10.0, 600.0  # of a pair whose link broke


class _Rest(NamedTuple):
    until: float
    seconds: float


_NO_REST = _Rest(-math.inf, 0.0)


@dataclass
class _Estimate:
    capacity: int
    seed: bytes  # of its page hashes
    pages: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # least recently used first
    prompt_tokens: int = 0  # that it has yet to compute
    turn: int = 0  # when it was last chosen: equals take turns
    rests: dict[Member | None, _Rest] = field(default_factory=dict)  # by decode worker

    def cached_tokens(self, entry: JournalEntry) -> int:
        # A page is never kept without those before it, so the first missing one can be found by bisection.
        return PAGE_TOKENS * bisect_left(_page_hashes(entry, self.seed), True, key=lambda page: page not in self.pages)

    def remember(self, entry: JournalEntry) -> None:
        for page in reversed(_page_hashes(entry, self.seed)):
            self.pages[page] = None
            self.pages.move_to_end(page)
        while len(self.pages) > self.capacity:
            self.pages.popitem(last=False)


class Placement:
    def __init__(self, local_prefill_tokens: int) -> None:
        self._local_prefill_tokens = local_prefill_tokens
        self._workers: dict[Member, _Estimate] = {}
        self._choices: dict[str, set[JournalEntry]] = {}  # by parent, those that are on a decode worker
        self._turns = count(1)

    def add(self, member: Member) -> None:
        capacity = min(max(member.join.cache_pages, 0), MOST_PAGES_TRACKED)
        self._workers[member] = _Estimate(capacity, hash_seed(member.join.fingerprint))

    def remove(self, member: Member) -> None:
        del self._workers[member]
        for worker in self._workers.values():
            worker.rests.pop(member, None)

    def choose_detokenizer(self, members: Sequence[Member]) -> Member:
        return min(members, key=lambda member: len(member.requests))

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
        most = 2 * min(len(member.requests) for member in members) + SPARE_REQUESTS
        # What a prefill worker holds costs only a transfer, so a shared system prompt must not leave workers idle.
        prefills = [worker for member, worker in self._workers.items() if member.role == "prefill"]
        on_offer = max((worker.cached_tokens(entry) for worker in prefills), default=0)

        def rank(member: Member) -> tuple[int, int, int, int]:
            worker = self._workers[member]
            cached = worker.cached_tokens(entry) if len(member.requests) <= most else 0
            cached = cached if cached >= STICKY_TOKENS else 0
            return -max(cached - on_offer, 0), len(member.requests), -cached, worker.turn

        return self._take(min(members, key=rank), entry)

    def choose_prefill(
        self, entry: JournalEntry, members: Sequence[Member], held_tokens: int, now: float
    ) -> Member | None:
        """The prefill worker that should be done soonest; None if the decode worker is to compute the rest itself."""
        missing = {
            member: entry.length - self._workers[member].cached_tokens(entry)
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
            return self._workers[member].prompt_tokens + missing[member], self._workers[member].turn

        chosen = self._take(min(missing, key=rank), entry)
        entry.prefill_tokens = missing[chosen]
        self._workers[chosen].prompt_tokens += entry.prefill_tokens
        return chosen

    def prefill_ended(self, entry: JournalEntry) -> None:
        if entry.prefill in self._workers:
            self._workers[entry.prefill].prompt_tokens -= entry.prefill_tokens

    def decode_ended(self, entry: JournalEntry) -> None:
        if entry.decode in self._workers and entry.output:
            self._workers[entry.decode].remember(entry)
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
        self._workers[member].remember(entry)
        return member


def _page_hashes(entry: JournalEntry, seed: bytes) -> list[bytes]:
    """As a worker with this seed has them. Workers differ in their seeds only if they differ in their arithmetic."""
    if seed not in entry.page_hashes:
        entry.page_hashes[seed] = PageHashes(seed, entry.request.cache_salt)
    hashes = entry.page_hashes[seed]
    if len(hashes.values) < entry.length // PAGE_TOKENS:
        hashes.extend(entry.request.prompt + entry.output, entry.length)
    return hashes.values
