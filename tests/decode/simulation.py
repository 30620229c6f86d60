"""A device and a head made of numbers, to run the planners against."""

import random
from itertools import accumulate
from operator import mul

from twostroke.cluster.draft_schedule import parse_draft_length
from twostroke.cluster.sampling import SamplingParams
from twostroke.decode.speculation.costs import CostCurve, Costs
from twostroke.decode.speculation.fixed import FixedLengths
from twostroke.decode.speculation.planner import Planner, StepwisePlanner
from twostroke.engine.draft_policy import NO_DRAFT
from twostroke.engine.request import Request
from twostroke.golden.lookup import Golden

LONGEST = 8
KNOTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)

# Milliseconds for a step by its rows, and for one draft depth by its requests.
DEVICES = {
    "fast cpu": (lambda rows: max(2.9 + 0.03 * rows, 0.4 + 0.35 * rows), lambda count: 0.17 + 0.03 * count),
    "slow cpu": (lambda rows: max(14.3 + 0.5 * rows, 3 + rows), lambda count: 0.9 + 0.08 * count),
    "gpu": (lambda rows: max(6 + 0.004 * rows, 1.5 + 0.028 * rows), lambda count: 0.45 + 0.002 * count),
    "gpu, block draft": (lambda rows: max(6 + 0.004 * rows, 1.5 + 0.028 * rows), lambda count: 0.1 + 0.001 * count),
}


class Simulation:
    """`quality` gives the mean chance that a request's draft is right; each draft's own chance varies around it."""

    def __init__(self, device, requests, quality, *, honest=True, noise=0.0, seed=0):
        self.step_cost, self.depth_cost = DEVICES[device]
        self.quality, self.honest, self.noise = quality, honest, noise
        self.rng = random.Random(seed)
        self.now = 0.0
        self.batch = [
            Request(slot, [slot], 1, SamplingParams(), 2**30, (0, slot), slot=slot, room=LONGEST)
            for slot in range(requests)
        ]
        self.right = [[] for _ in self.batch]
        self.lengths = []
        self.script = None  # the next token by its position; without one, the text never repeats
        self._slowdown = 1.0

    def planner(self, kind, golden=None, skew=lambda rows: 1.0):
        depth = CostCurve({count: self.depth_cost(count) for count in KNOTS})
        costs = Costs(CostCurve({rows: self.step_cost(rows) * skew(rows) for rows in KNOTS}), depth, depth)
        if kind in ("ahead", "dealing"):
            return Planner(costs, golden or Golden(), LONGEST, deals=kind == "dealing")
        return StepwisePlanner(costs, golden or Golden(), LONGEST, self, lambda: self.now)

    def fixed(self, length, golden=None):
        return FixedLengths(parse_draft_length(str(length)), golden or Golden(), has_head=True)

    def propose(self, slots, depth):
        self._spend(self.depth_cost(len(slots)))
        confidences = []
        for slot in slots:
            mean = self.quality(slot)
            chance = self.rng.betavariate(2 * mean, 2 * (1 - mean)) if mean else 0.0
            self.right[slot][depth:] = [self.rng.random() < chance]
            confidences.append(chance**2 if self.honest else self.rng.random())  # informative, but never calibrated
        return confidences

    def read_tokens(self, slot, position, count):
        depth = position - 1
        return [self._token(self.batch[slot], depth) + (not self.right[slot][depth])]

    def run(self, policy, steps):
        """Tokens for each millisecond that the work would take on an undisturbed device."""
        tokens, self.spent = 0, 0.0
        for _ in range(steps):
            if self.rng.random() < self.noise / 10:
                self._slowdown = self.rng.choice([1.0, 2.0])
            started = self.now
            choices = policy.choose(self.batch, 0)
            drafting = [slot for slot, choice in enumerate(choices) if choice.in_step]
            depths = range(max((choices[slot].length for slot in drafting), default=0))
            stated = dict(zip(drafting, zip(*[self.propose(drafting, depth) for depth in depths])))
            self._deal({slot: choice for slot, choice in enumerate(choices) if choice.share >= 0}, stated)
            self._spend(self.step_cost(len(choices) + sum(choice.length for choice in choices)))
            policy.timed(choices, self.now - started)
            self.lengths = [choice.length for choice in choices]
            for request, choice in zip(self.batch, choices, strict=True):
                tokens += self._verify(policy, request, choice)
        return tokens / self.spent

    def _deal(self, choices, stated):
        offers = []
        for slot, choice in choices.items():
            choice.confidences, choice.length = list(stated[slot][: choice.length]), 0
            offers += [(chance, slot) for chance in accumulate(choice.confidences, mul)]
        for _, slot in sorted(offers, reverse=True)[: sum(choice.share for choice in choices.values())]:
            choices[slot].length += 1

    def _verify(self, policy, request, choice):
        right = self.right[request.slot]
        if choice.copied:
            right = [token == self._token(request, depth) for depth, token in enumerate(choice.copied)]
        run = [self._token(request, depth) for depth in range([*right[: choice.length], False].index(False) + 1)]
        if choice is not NO_DRAFT:
            policy.observe(request, choice, run)
        request.tokens += run
        return len(run)

    def _token(self, request, depth):
        position = len(request.tokens) + depth
        return self.script(position) if self.script else 1000 + position

    def _spend(self, cost):
        self.spent += cost
        spike = 3.0 if self.rng.random() < self.noise / 2 else 1.0
        self.now += cost * self._slowdown * spike * (1 + self.noise * self.rng.random())
