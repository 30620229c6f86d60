"""What a step costs by its rows, and a draft depth by its requests."""

import math
from collections.abc import Mapping


class CostCurve:
    """A rising, piecewise linear function of a count, which goes on straight past its last knot.

    A `padded` one is a staircase: the device rounds each count up to the next knot.
    """

    def __init__(self, points: Mapping[int, float], padded: bool = False) -> None:
        self._padded = padded
        self._knots = sorted(points)
        self._values = [points[knot] for knot in self._knots]
        if len(self._knots) == 1:
            self._knots.append(2 * self._knots[0])
            self._values.append(2 * self._values[0])
        # Timing errs upwards only, so where a larger count measured cheaper, that is the figure to believe.
        for index in reversed(range(len(self._values) - 1)):
            self._values[index] = min(self._values[index], self._values[index + 1])
        self._table: list[float] = []

    def table(self, upto: int) -> list[float]:
        """The value at every count from 0 to `upto` at least."""
        if len(self._table) <= upto:
            self._reach(upto)
            values, knots = self._values, self._knots
            table = self._table or [values[0]] * (knots[0] + 1)
            segment = 0
            while len(table) <= upto:
                while knots[segment + 1] < len(table):
                    segment += 1
                low, high = knots[segment], knots[segment + 1]
                slope = 0 if self._padded else (values[segment + 1] - values[segment]) / (high - low)
                table += [values[segment + 1] - slope * (high - count) for count in range(len(table), high + 1)]
            self._table = table
        return self._table

    def shares(self, count: int) -> dict[int, float]:
        """The knots around `count`, by index, with their weights."""
        self._reach(count)
        upper = max(1, next(index for index, knot in enumerate(self._knots) if knot >= count))
        low, high = self._knots[upper - 1], self._knots[upper]
        weight = float(count > low) if self._padded else max(0.0, (count - low) / (high - low))
        return {upper - 1: 1 - weight, upper: weight}

    def scale(self, log_factors: Mapping[int, float]) -> None:
        """Move knots, given by index, and push the others aside so that the curve still rises."""
        values = self._values
        for index, log_factor in log_factors.items():
            values[index] *= math.exp(log_factor)
        first = min(log_factors)
        for index in range(first + 1, len(values)):
            values[index] = max(values[index], values[index - 1])
        for index in reversed(range(first)):
            values[index] = min(values[index], values[index + 1])
        self._table = []

    def _reach(self, count: int) -> None:
        knots, values = self._knots, self._values
        while knots[-1] < count:
            middle = max(index for index, knot in enumerate(knots) if index == 0 or 2 * knot <= knots[-1])
            slope = (values[-1] - values[middle]) / (knots[-1] - knots[middle])
            values.append(values[-1] + slope * (knots[-1] // 2))
            knots.append(knots[-1] + knots[-1] // 2)


class Costs:
    """Curves measured at start-up, then corrected by ratios of times taken right after one another.

    Plans depend on the curves' shapes alone. Whatever slows everything alike, such as a prefill worker on the same
    cores, cancels in a ratio, and a ratio is clipped so that one interrupted step teaches little.
    """

    RATE = 0.03
    CLIP = 0.2
    BATCH = 8  # corrections are gathered over this many steps, since each one rebuilds a table

    def __init__(self, step: CostCurve, first_depth: CostCurve, later_depth: CostCurve) -> None:
        """Seconds by a step's rows, and by the requests that the head drafts one token for.

        A block draft does nearly all its work at the first depth.
        """
        self.step = step
        self._depths = (first_depth, later_depth)
        self._depth_scale = 1.0
        self._corrections = 0
        self._previous = (0, 0, 0.0)
        self._gathered: dict[int, float] = {}
        self._gathered_steps = 0

    def observe(self, requests: int, rows: int, seconds: float, drafting: float = 0.0) -> None:
        """A step of decoding alone. `drafting` is the predicted cost of any drafting that `seconds` includes."""
        predicted = self.step.table(rows)[rows]
        seconds *= predicted / (predicted + drafting)
        previous_requests, previous_rows, previous_seconds = self._previous
        self._previous = (requests, rows, seconds)
        if requests != previous_requests or rows == previous_rows or min(seconds, previous_seconds) <= 0:
            return
        expected = predicted / self.step.table(previous_rows)[previous_rows]
        correction = self._correction(seconds / previous_seconds / expected)
        blame = self.step.shares(rows)
        for knot, share in self.step.shares(previous_rows).items():
            blame[knot] = blame.get(knot, 0.0) - share
        # Two counts between the same knots differ little, so the same error says more about those knots.
        correction *= 2 / (0.25 + sum(share * share for share in blame.values()))
        for knot, share in blame.items():
            self._gathered[knot] = self._gathered.get(knot, 0.0) + share * correction
        self._gathered_steps += 1
        if self._gathered_steps == self.BATCH:
            self.step.scale(self._gathered)
            self._gathered, self._gathered_steps = {}, 0

    def observe_drafting(self, predicted: float, seconds: float, rows: int, step_seconds: float) -> None:
        """Drafting that was timed apart from the step that followed it."""
        if min(predicted, seconds, step_seconds) > 0:
            ratio = (seconds / predicted) / (step_seconds / self.step.table(rows)[rows])
            self._depth_scale *= math.exp(self._correction(ratio))

    def drafting(self, requests: int, depth: int) -> float:
        return self._depths[depth > 0].table(requests)[requests] * self._depth_scale

    def _correction(self, ratio: float) -> float:
        # Start-up is a noisy time to measure, so the first corrections count for more.
        self._corrections += 1
        rate = self.RATE * (1 + 800 / (200 + self._corrections))
        return rate * max(-self.CLIP, min(self.CLIP, math.log(ratio)))
