"""Who runs in the next step, and with how many rows. No tensors. docs/scheduling.md explains the rules."""

from bisect import insort
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter, ge
from typing import NamedTuple

from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.engine.draft_policy import NO_DRAFT, DraftChoice, DraftPolicy
from twostroke.engine.kv_cache.layout import UNBOUNDED
from twostroke.engine.kv_cache.manager import KVCacheManager, Place
from twostroke.engine.kv_cache.tiers.tiered_cache import TieredCache
from twostroke.engine.kv_cache.tiers.visit import Visit
from twostroke.engine.request import Phase, Request
from twostroke.engine.runner.plan import SCORED_ROWS, Executor, Plan, PlanEntry

# On a CPU every further row lengthens the step, so prompts get few of them while streams are waiting on it.
CPU_PROMPT_ROWS = 64
MATCHED_TOKENS = 2**18  # that admission looks up between two steps, since streams wait meanwhile

_by_rank = attrgetter("rank")


@dataclass(slots=True)
class ScheduledBatch:
    """One step. The plan's entries are the decoding requests, then the prompt chunks."""

    plan: Plan
    decoding: list[Request]
    choices: list[DraftChoice]
    chunks: list[tuple[Request, int, int]]  # with the chunk's rows, and the position where it ends


class _Blocked(NamedTuple):
    """A request that did not fit, and how things stood then."""

    request: Request
    running: tuple[int, int]  # how many requests had pages, and how many of those still lacked KV
    available: list[int]  # pages, by group

    def covers(self, now: "_Blocked") -> bool:
        return self[:2] == now[:2] and all(map(ge, self.available, now.available))


class Scheduler:
    """Requests are admitted in the order of their rank, and none loses its pages to one that ranks after it."""

    def __init__(self, executor: Executor, cache: KVCacheManager, policy: DraftPolicy | None, replica: int = 0) -> None:
        limits = executor.limits
        slots = range(replica, limits.slots, cache.layout.replicas)[: limits.rows]
        self.max_length = min(limits.tokens, cache.layout.max_length)
        self.slots = len(slots)
        self.waiting: list[Request] = []  # these three are in the order of rank
        self.running: list[Request] = []
        self._prefilling: list[Request] = []
        self.admitted: list[Request] = []  # these two are for the engine to report
        self.preempted: list[Request] = []
        self.more_to_admit = False  # the last round of admission was cut short
        self.tiers: TieredCache | None = None  # whoever sets it calls `poll_tiers` between steps
        self._matched = 0  # tokens looked up since the last step was scheduled
        self._blocked: _Blocked | None = None
        self._executor, self._cache, self._policy = executor, cache, policy
        self._drafts = policy.longest if policy else 0
        # A block draft writes its whole block, however few drafts are verified.
        self._lookahead = max(self._drafts + 1, executor.draft_block if policy else 1)
        self._free_slots = list(reversed(slots))

    def schedule(self) -> ScheduledBatch | None:
        return schedule_together([self], self._policy)

    def grow(self) -> list[Request]:
        """The requests that decode in the next step."""
        decoding, self._matched = self._grow_running(), 0
        self.admit()
        return decoding

    def share_rows(self, decoding: list[Request], most_decoding: int) -> list[tuple[Request, int]]:
        """Set their `room`, and give the prompts with their rows. Streams on any replica wait for those."""
        spare = self._executor.limits.rows - len(decoding)
        chunks = self._chunks(self._prompt_budget(spare, most_decoding)) if self._prefilling else []
        if decoding and (share := (spare - sum(rows for _, rows in chunks)) // len(decoding)) < self._drafts:
            for request in decoding:
                request.room = min(request.room, share)
        return chunks

    def enqueue(self, request: Request) -> None:
        request.phase = Phase.WAITING
        insort(self.waiting, request, key=_by_rank)

    def remove(self, request: Request) -> None:
        if self.tiers and request.visit:
            self._catch_up(request)
            self.tiers.end(request.visit)
            request.visit = None
        if request.phase is Phase.WAITING and request in self.waiting:
            self.waiting.remove(request)
        elif request.slot >= 0:
            self._free(request)
        request.phase = Phase.GONE

    def poll_tiers(self) -> bool:
        """Start the requests whose pages are loaded, and save what is new. True if more may be able to run now."""
        assert self.tiers is not None
        news = self.tiers.poll()
        self.follow_tiers(self.tiers, news)
        self.tiers.save()
        return news

    def follow_tiers(self, tiers: TieredCache, news: bool) -> None:
        for request in list(self.running):
            if request.phase is Phase.LOADING and news:
                self._go_on_if_loaded(request)
            if request.visit and tiers.has_offer(request.visit):
                self._catch_up(request)
                tiers.offer(request.visit)

    def admit(self) -> None:
        """Give waiting requests their pages, in order, until one doesn't fit.

        Looking a prompt up costs as much as it is long, so one that must wait is left alone until something changes.
        """
        self.more_to_admit = False
        if not self.waiting:
            return
        filling = [other for other in self.running if other.kv.computed < other.kv.length]
        for request in list(self.waiting):
            if not self._free_slots and not self.tiers:  # with tiers, the next in line reads ahead
                break
            if self._still_awaits(request, filling):
                continue
            if request.visit and request.visit.wait_until:
                filling.append(request)  # for those that share its prompt to wait too
                continue
            available = [pool.available for pool in self._cache.pools_of(request.kv)]
            now = _Blocked(request, (len(self.running), len(filling)), available)
            self.more_to_admit = self._matched >= MATCHED_TOKENS
            if self.more_to_admit or (self._blocked and self._blocked.covers(now)):
                break
            self._matched += len(request.tokens)
            hit = self._hit_unless_more_is_coming(request, filling)
            if hit is not None:
                if not self._asks_tiers(request, hit) and not self._allocate(request, hit):
                    self._blocked = now
                    break
                filling.append(request)

    def start_decode(self, request: Request) -> None:
        """A reservation's KV is all in, and its tokens end with the one that the prefill worker sampled."""
        request.phase = Phase.DECODE
        request.planned = len(request.tokens) - 1
        self._open(request)

    def _still_awaits(self, request: Request, filling: list[Request]) -> bool:
        """Whether its prompt's KV is on its way, to the request that it waited for before or to another choice."""
        if request.awaits and request.awaits in filling and _computes_for(request.awaits, request):
            return True
        parent, shared = request.job.parent, self._cache.boundary(request.prompt_length)
        return bool(parent) and any(other.job.parent == parent and other.kv.computed < shared for other in filling)

    def _hit_unless_more_is_coming(self, request: Request, filling: list[Request]) -> int | None:
        """None while another request is filling the pages that this one needs next, so that waiting costs nothing."""
        if request.prompt_logprobs is not None and not self._cache.rewinds:
            return 0
        hit = self._cache.match(request.kv, request.tokens)
        ahead = (other for other in filling if other.kv.computed // PAGE_TOKENS >= hit // PAGE_TOKENS)
        request.awaits = next((other for other in ahead if _computes_for(other, request)), None)
        return None if request.awaits else hit

    def _asks_tiers(self, request: Request, hit: int) -> bool:
        """Look a newcomer up. True if it is to wait for the answer."""
        if not self.tiers or request.visit:
            return False
        request.visit = Visit(request.kv, request.remote)
        if request.prompt_logprobs is None or (request.remote and self._cache.rewinds):  # else every row is computed
            self.tiers.loader.look_up(request.visit, len(request.tokens), hit)
        return bool(request.visit.wait_until)

    def _allocate(self, request: Request, own_hit: int) -> bool:
        hit, lacking = own_hit, list[Place]()
        if self.tiers and request.visit:
            hit, lacking = self.tiers.loader.extend(request.visit, request.tokens, own_hit)
        length = end = len(request.tokens)
        spare = 0
        if not request.prefill_only:
            end = max(length, min(length + 2 * self._lookahead, request.end - 1))
            spare = len(self.running)  # or a newcomer would be preempted as soon as it had been computed
        rows = 0 if request.remote else self._executor.limits.rows
        if not self._free_slots or not self._cache.allocate(request.kv, hit, length, end, rows, spare, lacking):
            return False
        request.slot = self._free_slots.pop()
        if self._blocked and self._blocked.request is request:
            self._blocked = None
        self.waiting.remove(request)
        insort(self.running, request, key=_by_rank)
        if self.tiers and request.visit and lacking:
            request.phase, request.kv.computed = Phase.LOADING, own_hit
            self.tiers.loader.fill(request.visit, lacking)
            self._go_on_if_loaded(request)
        else:
            self._start(request)
        return True

    def _go_on_if_loaded(self, request: Request) -> None:
        assert self.tiers and request.visit
        filled = self.tiers.loader.is_filled(request.visit)
        if filled:
            request.kv.computed = request.kv.hit
            self._start(request)
        elif filled is False:  # what did arrive stays cached, for its next hit
            self.tiers.loader.stop(request.visit)
            self._free(request)
            self.enqueue(request)

    def _start(self, request: Request) -> None:
        if request.cached_tokens is None:
            self.admitted.append(request)
        request.cached_tokens = request.kv.hit
        if self.tiers and request.visit:
            self.tiers.start(request.visit)
        if request.remote:
            request.phase = Phase.RESERVED
        else:
            self._start_prefill(request, request.kv.hit)

    def _free(self, request: Request) -> None:
        self.running.remove(request)
        if request.phase is Phase.PREFILL:
            self._prefilling.remove(request)
        self._cache.free(request.kv)
        self._free_slots.append(request.slot)
        request.slot = -1

    def _catch_up(self, request: Request) -> None:
        """A page is saved with its draft's KV, which may be late for an answer."""
        if request.phase is Phase.DECODE:
            self._executor.catch_up(request.slot)

    def _start_prefill(self, request: Request, hit: int) -> None:
        request.phase = Phase.PREFILL
        insort(self._prefilling, request, key=_by_rank)
        # Logits need a row: the last of a prompt that is cached whole, or all of one that is scored. It writes no KV.
        request.planned = min(hit, len(request.tokens) - 1) if request.prompt_logprobs is None else 0
        self._open(request)
        for number, group in enumerate(self._cache.layout.groups):
            if group.is_state and 0 < hit == request.planned:
                self._executor.restore_state(request.slot, number, request.kv.tables[number][hit // PAGE_TOKENS - 1])

    def _open(self, request: Request) -> None:
        self._executor.open(request.slot, request.tokens, request.params, request.planned, request.kv.computed)
        for group, table in enumerate(request.kv.tables):
            self._executor.map_pages(request.slot, group, 0, table)

    def _grow_running(self) -> list[Request]:
        """Find pages for the next rows. Gives the requests that decode in this step, each with its `room` set."""
        decoding = []
        for request in self.running:  # preemption shortens the list, always from beyond this request
            if request.phase is Phase.PREFILL:
                self._grow(request, min(request.planned + self._executor.limits.rows, len(request.tokens)))
            elif request.phase is Phase.DECODE and len(request.tokens) + request.in_flight < request.end:
                end = self._grow(request, min(request.planned + self._lookahead, self.max_length - 1))
                end = min(end, request.planned + request.row_limit)
                if end > request.planned:
                    request.room = min(end - request.planned - 1, self._drafts)
                    decoding.append(request)
        return decoding

    def _grow(self, request: Request, end: int) -> int:
        """Add pages towards `end`, and say how far they reach. Only the next row is worth a preemption."""
        kv = request.kv
        if end <= kv.capacity:
            return end
        mapped = [len(table) for table in kv.tables]
        self._cache.grow(kv, end)
        # The last itself keeps its pages, and sits out until another ends or takes them.
        while kv.capacity <= request.planned and (last := self.running[-1]) is not request:
            self.remove(last)
            self.preempted.append(last)
            self._cache.grow(kv, end)
        for group, (table, first) in enumerate(zip(kv.tables, mapped, strict=True)):
            if len(table) > first:
                self._executor.map_pages(request.slot, group, first, table[first:])
        return min(end, kv.capacity)

    def _prompt_budget(self, spare: int, decoding: int) -> int:
        if not decoding:
            return spare
        budget = (spare + 1) // 2  # the other half is for drafts
        return min(budget, max(CPU_PROMPT_ROWS, 2 * decoding)) if self._executor.kernels.synchronous else budget

    def _chunks(self, budget: int) -> list[tuple[Request, int]]:
        """Share `budget` rows among the prompts: a quarter to the first, then by priority and nearness to their end.

        Equal shares would make every prompt of a burst wait for the last.
        """
        scored = SCORED_ROWS if self._cache.layout.replicas > 1 else UNBOUNDED  # all replicas' logits go to one rank
        nearest = sorted(self._prefilling, key=lambda each: (each.params.priority, len(each.tokens) - each.planned))
        given: Counter[Request] = Counter()
        for request, parts in [(self._prefilling[0], 4), *((each, 1) for each in nearest)]:
            had = given[request]
            more = min(min(len(request.tokens), request.kv.capacity) - request.planned - had, -(-budget // parts))
            if request.prompt_logprobs is not None:
                more = min(more, SCORED_ROWS - had, -(-scored // parts))
                scored -= more
            given[request] += more
            budget -= more
        return [(request, rows) for request, rows in given.items() if rows]

    def plan_decoding(self, request: Request, choice: DraftChoice) -> PlanEntry:
        if choice.copied:
            self._executor.write_tokens(request.slot, request.planned + 1, choice.copied[: choice.length])
        request.planned += 1 + choice.length
        request.in_flight += 1
        return PlanEntry(request.slot, 1, choice.length, True, choice.forced)

    def plan_chunk(self, request: Request, rows: int) -> PlanEntry:
        request.planned += rows
        if last := request.planned == len(request.tokens):
            self._prefilling.remove(request)
            request.phase = Phase.PREFILLED if request.prefill_only else Phase.DECODE
            request.in_flight += 1
        return PlanEntry(request.slot, rows, 0, last, scored=0 if request.prompt_logprobs is None else rows - last)


def schedule_together(schedulers: Sequence[Scheduler], policy: DraftPolicy | None) -> ScheduledBatch | None:
    """One step of all replicas, whose drafts are chosen at once."""
    grown = [scheduler.grow() for scheduler in schedulers]
    decoding, most = [request for own in grown for request in own], max(map(len, grown))
    chunks = [chunk for each, own in zip(schedulers, grown, strict=True) for chunk in each.share_rows(own, most)]
    if not decoding and not chunks:
        return None
    choices = [NO_DRAFT] * len(decoding)
    if policy and decoding:
        choices = policy.choose(decoding, sum(rows for _, rows in chunks))
    chosen = zip(decoding, choices, strict=True)
    entries = [schedulers[request.kv.replica].plan_decoding(request, choice) for request, choice in chosen]
    drafting = [entry for entry, choice in zip(entries, choices, strict=True) if choice.in_step]
    entries += [schedulers[request.kv.replica].plan_chunk(request, rows) for request, rows in chunks]
    plan = Plan(entries, [entry.slot for entry in drafting], max((entry.drafts for entry in drafting), default=0))
    return ScheduledBatch(plan, decoding, choices, [(request, rows, request.planned) for request, rows in chunks])


def _computes_for(other: Request, request: Request) -> bool:
    """Whether the page that `other` computes next is also one of the request's."""
    index, own, theirs = other.kv.computed // PAGE_TOKENS, request.kv.hashes.values, other.kv.hashes.values
    same = index < min(len(own), len(theirs)) and own[index] == theirs[index]
    return same and not request.remote and other.phase is not Phase.RESERVED
