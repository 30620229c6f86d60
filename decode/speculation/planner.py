"""`--draft-length auto`: each step, the lengths that give the most tokens for the time. Pure logic.

A draft's *survival* is the chance that it and all before it are accepted: the tokens that its row is expected to add.
`Planner` decides ahead of the step, from averages alone, so it suits the overlapped loop. `stepwise.py` has the planner
that looks at each draft first.
"""

from collections.abc import Sequence

import numpy as np

from twostroke.decode.speculation.acceptance import PRIOR_TRIALS, AcceptanceEstimate, HeadRecord
from twostroke.decode.speculation.costs import Costs
from twostroke.decode.speculation.drift import DriftAlarm
from twostroke.decode.speculation.fixed import drift_of, fixed_choice
from twostroke.engine.drafts.policy import NO_DRAFT, DraftChoice
from twostroke.engine.request import Request
from twostroke.golden.lookup import Golden

PROBE_EVERY = 32  # steps between two that draft more than seems to pay, to find out whether it still doesn't
UNLIKELY = 0.3  # a first draft accepted against such odds brings the next probe forward


def useful_room(request: Request) -> int:
    """Drafts past `max_tokens` would be cut even if accepted."""
    return min(request.room, request.end - len(request.tokens) - request.in_flight - 1)


class Planner:
    """A `DraftPolicy` for a head."""

    needs_tokens = False

    def __init__(self, costs: Costs, golden: Golden, longest: int) -> None:
        self.longest = longest
        self._costs = costs
        self._golden = golden
        self._alarm = DriftAlarm(golden)
        self._records: dict[tuple[bool | None, bool], HeadRecord] = {}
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
            self._learn(request, [depth < accepted for depth in range(min(accepted + 1, choice.length))])

    def timed(self, choices: Sequence[DraftChoice], seconds: float) -> None:
        if not self._all_planned:
            return
        rows = len(choices) + sum(choice.length for choice in choices)
        drafted = [choice.length for choice in choices if choice.in_step]
        drafting = sum(self._costs.drafting(len(drafted), depth) for depth in range(max(drafted, default=0)))
        self._costs.observe(len(choices), rows, seconds, drafting)

    def drift(self) -> tuple[float, float, bool]:
        return drift_of(self._alarm)

    def _fixed(self, request: Request, length: int) -> DraftChoice:
        return fixed_choice(request, length, None)

    def _choose(self, batch: list[Request], requests: int, other_rows: int) -> list[DraftChoice]:
        """Choices for `batch`, in a step where `requests` decode in all, beside `other_rows` rows of other work."""
        rooms = [useful_room(request) for request in batch]
        survival = self._survival(batch)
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
        return [
            DraftChoice(min(length, room), in_step=True) if length and room > 0 else NO_DRAFT
            for length, room in zip(lengths, rooms, strict=True)
        ]

    def _survival(self, batch: list[Request]) -> np.ndarray:
        """[requests, longest]: `Belief.rate`, for all at once, multiplied along the depths."""
        beliefs = [self._belief(request) for request in batch]
        hits = np.array([acceptance.hits for acceptance in beliefs])
        trials = np.array([acceptance.trials for acceptance in beliefs])
        priors = np.array([acceptance.record.by_depth.means for acceptance in beliefs])
        return np.cumprod((hits + PRIOR_TRIALS * priors) / (trials + PRIOR_TRIALS), axis=1)

    def _belief(self, request: Request) -> AcceptanceEstimate:
        if request.acceptance is None:
            kind = (request.params.thinking, request.params.temperature > 0)
            if kind not in self._records:
                self._records[kind] = HeadRecord(self._golden.prior(request.params.thinking), self.longest)
            request.acceptance = AcceptanceEstimate(self._records[kind])
        return request.acceptance

    def _learn(self, request: Request, hits: list[bool], confidences: list[float] | None = None) -> None:
        acceptance = self._belief(request)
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
