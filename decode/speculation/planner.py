"""`--draft-length auto`: each step, the lengths that give the most tokens for the time.

A draft's *survival* is the chance that it and all before it are accepted: the tokens that its row is expected to add.
`Planner` decides ahead of the step, and `StepwisePlanner` looks at each draft first.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from twostroke.decode.speculation.acceptance import (
    PRIOR_TRIALS,
    THINKING_MODES,
    AcceptanceEstimate,
    DriftAlarm,
    HeadAcceptance,
)
from twostroke.decode.speculation.costs import Costs
from twostroke.engine.draft_policy import NO_DRAFT, DraftChoice
from twostroke.engine.drafts.lookup import LONGEST_MATCH, Lookup, LookupRecord
from twostroke.engine.request import Request
from twostroke.engine.runner.plan import NOT_READY
from twostroke.golden.lookup import Golden

PROBE_EVERY = 32  # steps between two that draft more than seems to pay, to find out whether it still doesn't
UNLIKELY = 0.3  # a first draft accepted against such odds brings the next probe forward
LONG_MATCH_RATE = 0.8  # a match that goes on this often is taken without asking the head
LOOK_AHEAD = 3  # rows
DEALT_BATCH = 8  # requests. With fewer, a GPU's rows cost next to nothing, and one step says little of the next
# Weighing a large batch's drafts costs the host a few percent of a step. Where they gain less, it rests between plans.
LARGE_BATCH, SLIGHT_GAIN, REST_STEPS = 8, 1.03, 7


def useful_room(request: Request) -> int:
    """Drafts past `max_tokens` would be cut even if accepted."""
    return min(request.room, request.end - len(request.tokens) - request.in_flight - 1)


def current_lookup(request: Request, record: LookupRecord) -> Lookup:
    if request.lookup is None:
        request.lookup = Lookup(request.tokens, record)
    else:
        request.lookup.catch_up()
    return request.lookup


def fixed_choice(request: Request, length: int, lookups: LookupRecord | None) -> DraftChoice:
    """`length` drafts, or as many as fit: from lookup where `lookups` is given, else from the head."""
    length = min(length, request.room)
    if not length:
        return NO_DRAFT
    if lookups is None:
        return DraftChoice(length, in_step=True)
    copied = current_lookup(request, lookups).propose(length)
    return DraftChoice(length, copied) if copied else NO_DRAFT


class Planner:
    """A `DraftPolicy` for a head. It plans before the head has drafted, so it suits the overlapped loop.

    It goes by averages. But if it `deals`, it plans only how many drafts a batch verifies, by the last step's
    confidences, and the device gives the rows to this step's likeliest. The idea is from DeepSeek's DSpark paper.
    """

    needs_tokens = False

    def __init__(self, costs: Costs, golden: Golden, longest: int, deals: bool = False) -> None:
        self.longest = longest
        self._deals = deals
        self._costs = costs
        self._priors = {mode: golden.prior(mode) for mode in THINKING_MODES}
        self._alarm = DriftAlarm(golden)
        self._overall: dict[tuple[bool | None, bool], HeadAcceptance] = {}
        self._until_probe = PROBE_EVERY
        self._turn = 0
        self._all_planned = True  # requests with their own lengths are measuring the planner, and must not teach it

    def choose(self, batch: Sequence[Request], prompt_rows: int) -> list[DraftChoice]:
        free = [request for request in batch if request.params.draft_length is None]
        self._all_planned = len(free) == len(batch)
        if self._all_planned:
            return self._choose(free, len(batch), prompt_rows)
        fixed = {
            request: self._fixed(request, max(request.params.draft_length, 0))
            for request in batch
            if request.params.draft_length is not None
        }
        other_rows = prompt_rows + sum(choice.length for choice in fixed.values())
        planned = iter(self._choose(free, len(batch), other_rows) if free else ())
        return [fixed.get(request) or next(planned) for request in batch]

    def observe(self, request: Request, choice: DraftChoice, run: list[int]) -> None:
        accepted = len(run) - 1
        if choice.in_step and request.params.draft_length is None:
            if hits := [depth < accepted for depth in range(min(accepted + 1, choice.length))]:
                self._learn(request, hits, choice.confidences)
            estimate = self._estimate(request)
            estimate.latest = [estimate.calibrated(*each) for each in enumerate(choice.confidences or ())]

    def timed(self, choices: Sequence[DraftChoice], seconds: float) -> None:
        if not self._all_planned:
            return
        rows = len(choices) + sum(choice.length for choice in choices)
        drafted = [choice.length for choice in choices if choice.in_step]
        drafting = sum(self._costs.drafting(len(drafted), depth) for depth in range(max(drafted, default=0)))
        self._costs.observe(len(choices), rows, seconds, drafting)

    def drift(self) -> tuple[float, float, bool]:
        return self._alarm.report()

    def _fixed(self, request: Request, length: int) -> DraftChoice:
        return fixed_choice(request, length, None)

    def _choose(self, batch: list[Request], requests: int, other_rows: int) -> list[DraftChoice]:
        """Choices for `batch`, in a step where `requests` decode in all, beside `other_rows` rows of other work."""
        rooms = [useful_room(request) for request in batch]
        dealt = self._deals and len(batch) >= DEALT_BATCH
        survival = self._survival(batch, dealt)
        survival[np.arange(self.longest) >= np.array(rooms)[:, None]] = 0
        rows = requests + other_rows
        table = self._costs.step.table(rows + survival.size)
        # Drafts are charged what they add to this step; the time of its prompt rows is not theirs to win back.
        step_costs = np.array(table[rows : rows + survival.size + 1]) - table[rows] + table[requests]

        best_rate, best_depth, best_count = requests / table[requests], 0, 0
        drafting = 0.0
        for depth in range(1, self.longest + 1):
            drafting += self._costs.drafting(len(batch), depth - 1)
            tokens = requests + np.cumsum(np.sort(survival[:, :depth], axis=None)[::-1])
            rates = tokens / (step_costs[1 : len(tokens) + 1] + drafting)
            count = int(rates.argmax())
            if rates[count] > best_rate:
                best_rate, best_depth, best_count = float(rates[count]), depth, count + 1
            elif depth > best_depth + 2:
                break

        lengths = [0] * len(batch)
        if best_depth:
            ranked = np.argsort(-survival[:, :best_depth], axis=None, kind="stable")[:best_count]
            lengths = np.bincount(ranked // best_depth, minlength=len(batch)).tolist()
        if self._probing():
            for _ in range(-(-len(batch) // 8)):
                self._turn += 1
                lengths[self._turn % len(batch)] += 1
        lengths = [max(min(length, room), 0) for length, room in zip(lengths, rooms, strict=True)]
        if dealt and (most := max(lengths)):
            return [
                DraftChoice(min(most, room), in_step=True, share=length) if room > 0 else NO_DRAFT
                for length, room in zip(lengths, rooms, strict=True)
            ]
        return [DraftChoice(length, in_step=True) if length else NO_DRAFT for length in lengths]

    def _survival(self, batch: list[Request], dealt: bool) -> np.ndarray:
        """[requests, longest]: `AcceptanceEstimate.rate`, for all at once, multiplied along the depths."""
        estimates = [self._estimate(request) for request in batch]
        hits = np.array([estimate.hits for estimate in estimates])
        trials = np.array([estimate.trials for estimate in estimates])
        priors = np.array([estimate.overall.by_depth.means for estimate in estimates])
        rates = (hits + PRIOR_TRIALS * priors) / (trials + PRIOR_TRIALS)
        for own, estimate in zip(rates, estimates, strict=True) if dealt else ():
            own[: len(estimate.latest)], estimate.latest = estimate.latest, []
        return np.cumprod(rates, axis=1)

    def _estimate(self, request: Request) -> AcceptanceEstimate:
        if request.acceptance is None:
            kind = (request.params.thinking, request.params.temperature > 0)
            if kind not in self._overall:
                self._overall[kind] = HeadAcceptance(self._priors[request.params.thinking], self.longest)
            request.acceptance = AcceptanceEstimate(self._overall[kind])
        return request.acceptance

    def _learn(self, request: Request, hits: list[bool], confidences: list[float] | None = None) -> None:
        acceptance = self._estimate(request)
        if hits[0] and acceptance.rate(0) < UNLIKELY:
            self._until_probe = min(self._until_probe, 2)
        # Lengths picked by their prospects can't be compared with the golden cells, but every first draft can.
        self._alarm.observe(1, hits[0], request.params.temperature, request.params.thinking)
        for depth, hit in enumerate(hits):
            acceptance.add(depth, hit, confidences[depth] if confidences else None)

    def _probing(self) -> bool:
        self._until_probe -= 1
        if self._until_probe > 0:
            return False
        self._until_probe = PROBE_EVERY
        return True


class Drafter(Protocol):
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
    """A `DraftPolicy` for a head and lookup together, or with no head for lookup alone.

    It needs a host that keeps in step with its device: it has the head draft one depth at a time, reads the
    confidence, and stops each request where a further draft isn't worth its time.

    Time is priced at the rate that recent steps achieved, in tokens a second. Taking whatever is worth more than its
    price maximises that rate over many steps, which the best ratio of each single step would not.
    """

    needs_tokens = True

    def __init__(
        self,
        costs: Costs,
        golden: Golden,
        longest: int,
        head: Drafter | None,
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
        candidates, asking = [], []
        for request in batch:
            room, acceptance, lookup = useful_room(request), self._estimate(request), current_lookup(request, lookups)
            candidate = Candidate(request, room, acceptance, lookup)
            candidates.append(candidate)
            if room and match_rates[lookup.matched] < max(LONG_MATCH_RATE, acceptance.rate(0)):
                asking.append(candidate)
        self._drafting = self._drafting_seconds = 0.0
        if self._head and asking:
            self._draft(self._head, asking, table, rows, rate, probing)
        for candidate in candidates:
            if candidate.lookup.matched and candidate.room:
                self._offer_lookup(candidate)

        gained, added = self._select(candidates, table, rows, rate, probing)
        spent = (table[rows + added] - table[rows] + self._drafting) / table[requests]
        if len(batch) == requests:
            tokens, cost = tokens + (requests + gained - tokens) / 16, cost + (1 + spent - cost) / 16
            self._achieved[requests] = tokens, cost
            best = max(tokens / cost, (requests + gained) / (1 + spent))
            self._resting = REST_STEPS if best < SLIGHT_GAIN * requests else 0
        return [self._choice(candidate) for candidate in candidates]

    def _draft(
        self, head: Drafter, candidates: list[Candidate], table: list[float], rows: int, rate: float, probing: bool
    ) -> None:
        costs = self._costs
        for depth in range(self.longest):
            count = len(candidates)
            # A few rows further too, or a bump in the curve would hide the flat stretch behind it.
            near, far = table[rows + count] - table[rows], table[rows + count + LOOK_AHEAD] - table[rows]
            row_price = rate * min(near / count, far / (count + LOOK_AHEAD))
            seat_price = rate * (costs.drafting(count, depth) - costs.drafting(count - 1, depth))
            going, total = [], 0.0
            for candidate in candidates:
                acceptance = candidate.acceptance
                gain = acceptance.overall.expected_gain(candidate.chance * acceptance.rate(depth), row_price)
                if gain > seat_price:
                    going.append(candidate)
                    total += gain
            if not going or total <= rate * costs.drafting(len(going), depth):
                if not probing:
                    return
                probing = False
                self._turn += 1
                going = candidates[self._turn % min(count, 4) :: 4]

            started = self._clock()
            confidences = head.propose([candidate.request.slot for candidate in going], depth)
            self._drafting_seconds += self._clock() - started
            self._drafting += costs.drafting(len(going), depth)
            candidates = []
            for candidate, confidence in zip(going, confidences, strict=True):
                if confidence == NOT_READY:
                    continue
                candidate.chance *= candidate.acceptance.calibrated(depth, confidence)
                candidate.survival.append(candidate.chance)
                candidate.confidences.append(confidence)
                if candidate.chance > row_price:
                    rows += 1
                    if depth + 1 < candidate.room:
                        candidates.append(candidate)
            if not candidates:
                return

    def _offer_lookup(self, candidate: Candidate) -> None:
        rates, matched = self._lookups.rates, candidate.lookup.matched
        if candidate.survival and candidate.survival[0] >= rates[matched]:
            return
        survival, chance = [], 1.0
        for depth in range(candidate.room):
            chance *= rates[min(matched + depth, LONGEST_MATCH)]
            if chance < 0.05:
                break
            survival.append(chance)
        candidate.survival, candidate.copying = survival, True

    def _select(
        self, candidates: list[Candidate], table: list[float], rows: int, rate: float, probing: bool
    ) -> tuple[float, int]:
        """Give rows to the likeliest drafts. Returns the tokens that they are expected to add, and their number."""
        offers = [(chance, index) for index, candidate in enumerate(candidates) for chance in candidate.survival]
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
            candidates[index].length += 1
        return gained, taken

    def _choice(self, candidate: Candidate) -> DraftChoice:
        request, length = candidate.request, candidate.length
        if candidate.copying:
            return DraftChoice(length, candidate.lookup.propose(length)) if length else NO_DRAFT
        if not candidate.confidences:
            return NO_DRAFT
        choice = DraftChoice(length, confidences=candidate.confidences)
        if length < len(candidate.confidences):
            assert self._head is not None
            [choice.unverified] = self._head.read_tokens(request.slot, request.planned + 1 + length, 1)
        return choice
