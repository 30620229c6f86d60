"""The planner for a host that keeps in step with its device: it has the head draft one depth at a time, reads the
confidence, and stops each request where a further draft isn't worth its time.

Time is priced at the rate that recent steps achieved, in tokens a second. Taking whatever is worth more than its price
maximises that rate over many steps, which the best ratio of each single step would not.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from twostroke.decode.speculation.acceptance import AcceptanceEstimate
from twostroke.decode.speculation.costs import Costs
from twostroke.decode.speculation.fixed import current_lookup, fixed_choice
from twostroke.decode.speculation.planner import Planner, useful_room
from twostroke.engine.drafts.lookup import LONGEST_MATCH, Lookup, LookupRecord
from twostroke.engine.drafts.policy import NO_DRAFT, DraftChoice
from twostroke.engine.request import Request
from twostroke.golden.lookup import Golden

LONG_MATCH_RATE = 0.8  # a match that goes on this often is taken without asking the head
LOOK_AHEAD = 3  # rows
# Weighing a large batch's drafts costs the host a few percent of a step. Where they gain less, it rests between plans.
LARGE_BATCH, SLIGHT_GAIN, REST_STEPS = 8, 1.03, 7


class Head(Protocol):
    """The part of the runner that drafts."""

    def propose(self, slots: Sequence[int], depth: int) -> list[float]: ...

    def read_tokens(self, slot: int, position: int, count: int) -> list[int]: ...


@dataclass(slots=True)
class Candidate:
    """The drafts that one request has on offer."""

    request: Request
    room: int
    acceptance: AcceptanceEstimate
    lookup: Lookup
    copying: bool = False
    chance: float = 1.0  # that all its drafts so far are accepted
    survival: list[float] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    length: int = 0


class StepwisePlanner(Planner):
    """A `DraftPolicy` for a head and lookup together, or with no head for lookup alone."""

    needs_tokens = True

    def __init__(
        self,
        costs: Costs,
        golden: Golden,
        longest: int,
        head: Head | None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        super().__init__(costs, golden, longest)
        self._head = head
        self._clock = clock
        self._lookups = LookupRecord()
        self._achieved: dict[int, tuple[float, float]] = {}  # requests -> averages of a step's tokens and its cost
        self._drafting = self._drafting_seconds = 0.0  # the latest step's, predicted and measured
        self._resting = 0  # steps left

    def observe(self, request: Request, choice: DraftChoice, run: list[int]) -> None:
        if not choice.confidences:
            super().observe(request, choice, run)
            return
        accepted = len(run) - 1
        hits = [True] * accepted
        if accepted < choice.length:
            hits.append(False)
        elif choice.unverified >= 0:
            hits.append(choice.unverified == run[-1])
        self._learn(request, hits, choice.confidences)

    def timed(self, choices: Sequence[DraftChoice], seconds: float) -> None:
        seconds -= self._drafting_seconds
        if self._drafting:
            rows = len(choices) + sum(choice.length for choice in choices)
            self._costs.observe_drafting(self._drafting, self._drafting_seconds, rows, seconds)
        self._drafting = self._drafting_seconds = 0.0
        super().timed(choices, seconds)

    def _fixed(self, request: Request, length: int) -> DraftChoice:
        return fixed_choice(request, length, None if self._head else self._lookups)

    def _choose(self, batch: list[Request], requests: int, other_rows: int) -> list[DraftChoice]:
        if self._resting and requests >= LARGE_BATCH:
            self._resting -= 1
            return [NO_DRAFT] * len(batch)
        rows = requests + other_rows
        table = self._costs.step.table(rows + len(batch) * self.longest + LOOK_AHEAD)
        # Costs are kept relative to a step without drafts, since the curve's level wanders as it is corrected.
        tokens, cost = self._achieved.get(requests) or (requests, 1.0)
        rate = max(tokens / cost, requests) / table[requests]
        probing = self._probing()

        lookups, match_rates = self._lookups, self._lookups.rates
        bids, asking = [], []
        for request in batch:
            bid = Candidate(request, useful_room(request), self._belief(request), current_lookup(request, lookups))
            bids.append(bid)
            if bid.room and match_rates[bid.lookup.matched] < max(LONG_MATCH_RATE, bid.acceptance.rate(0)):
                asking.append(bid)
        self._drafting = self._drafting_seconds = 0.0
        if self._head and asking:
            self._draft(self._head, asking, table, rows, rate, probing)
        for bid in bids:
            if bid.lookup.matched and bid.room:
                self._offer_lookup(bid)

        gained, added = self._select(bids, table, rows, rate, probing)
        spent = (table[rows + added] - table[rows] + self._drafting) / table[requests]
        if len(batch) == requests:
            tokens, cost = tokens + (requests + gained - tokens) / 16, cost + (1 + spent - cost) / 16
            self._achieved[requests] = tokens, cost
            best = max(tokens / cost, (requests + gained) / (1 + spent))
            self._resting = REST_STEPS if best < SLIGHT_GAIN * requests else 0
        return [self._choice(bid) for bid in bids]

    def _draft(
        self, head: Head, bids: list[Candidate], table: list[float], rows: int, rate: float, probing: bool
    ) -> None:
        costs = self._costs
        for depth in range(self.longest):
            count = len(bids)
            # A few rows further too, or a bump in the curve would hide the flat stretch behind it.
            near, far = table[rows + count] - table[rows], table[rows + count + LOOK_AHEAD] - table[rows]
            row_price = rate * min(near / count, far / (count + LOOK_AHEAD))
            seat_price = rate * (costs.drafting(count, depth) - costs.drafting(count - 1, depth))
            going, total = [], 0.0
            for bid in bids:
                gain = bid.acceptance.record.expected_gain(bid.chance * bid.acceptance.rate(depth), row_price)
                if gain > seat_price:
                    going.append(bid)
                    total += gain
            if not going or total <= rate * costs.drafting(len(going), depth):
                if not probing:
                    return
                probing = False
                self._turn += 1
                going = bids[self._turn % min(count, 4) :: 4]

            started = self._clock()
            confidences = head.propose([bid.request.slot for bid in going], depth)
            self._drafting_seconds += self._clock() - started
            self._drafting += costs.drafting(len(going), depth)
            bids = []
            for bid, confidence in zip(going, confidences, strict=True):
                bid.chance *= bid.acceptance.calibrated(depth, confidence)
                bid.survival.append(bid.chance)
                bid.confidences.append(confidence)
                if bid.chance > row_price:
                    rows += 1
                    if depth + 1 < bid.room:
                        bids.append(bid)
            if not bids:
                return

    def _offer_lookup(self, bid: Candidate) -> None:
        rates, matched = self._lookups.rates, bid.lookup.matched
        if bid.survival and bid.survival[0] >= rates[matched]:
            return
        survival, chance = [], 1.0
        for depth in range(bid.room):
            chance *= rates[min(matched + depth, LONGEST_MATCH)]
            if chance < 0.05:
                break
            survival.append(chance)
        bid.survival, bid.copying = survival, True

    def _select(
        self, bids: list[Candidate], table: list[float], rows: int, rate: float, probing: bool
    ) -> tuple[float, int]:
        """Give rows to the likeliest drafts. Returns the tokens that they are expected to add, and their number."""
        offers = [(chance, index) for index, bid in enumerate(bids) for chance in bid.survival]
        offers.sort(reverse=True)
        total = best = gained = 0.0
        taken = 0
        for count, (chance, _) in enumerate(offers, 1):
            total += chance
            profit = total - rate * (table[rows + count] - table[rows])
            if profit > best:
                best, gained, taken = profit, total, count
        if probing:  # the cost of rows that are never tried would never be corrected
            extra = offers[taken : taken + 1 + rows // 8]
            gained += sum(chance for chance, _ in extra)
            taken += len(extra)
        for _, index in offers[:taken]:
            bids[index].length += 1
        return gained, taken

    def _choice(self, bid: Candidate) -> DraftChoice:
        if bid.copying:
            return DraftChoice(bid.length, bid.lookup.propose(bid.length)) if bid.length else NO_DRAFT
        if not bid.confidences:
            return NO_DRAFT
        choice = DraftChoice(bid.length, confidences=bid.confidences)
        if bid.length < len(bid.confidences):
            assert self._head is not None
            [choice.unverified] = self._head.read_tokens(bid.request.slot, bid.request.planned + 1 + bid.length, 1)
        return choice
