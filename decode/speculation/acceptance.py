"""How likely the head's drafts are to be accepted, learnt while serving, and an alarm for when too few are."""

import logging
from collections import deque
from collections.abc import Sequence

from twostroke.golden.lookup import Golden
from twostroke.golden.table import AcceptanceCurve, Row

log = logging.getLogger(__name__)

THINKING_MODES = (None, False, True)  # of a request; None is the server's own
UNKNOWN_RATE = 0.6  # where the golden table has no curve
PRIOR_TRIALS = 8.0  # what a prior is worth
WINDOW = 256.0  # trials that an average over all requests remembers
BINS = 20  # of confidence


def rates_from_curve(curve: AcceptanceCurve, depths: int) -> list[float]:
    """For each depth, the chance of acceptance given that the drafts before it were accepted.

    Each cell was measured in a run of its own, so a curve may have gaps or fall. That makes these no more than a prior.
    """
    points = {0: 1.0, **curve}
    rates: list[float] = []
    survival = 1.0
    for depth in range(depths):
        below = max(length for length in points if length <= depth)
        above = min((length for length in points if length > depth), default=None)
        if above is None:
            rate = rates[-1] if rates else UNKNOWN_RATE
        else:
            rate = (points[above] - points[below]) / (above - below) / survival
        rates.append(min(max(rate, 0.2), 0.95))
        survival *= rates[-1]
    return rates


class Averages:
    """Moving averages that start as plain means, so that they leave their priors quickly."""

    __slots__ = ("means", "trials")

    def __init__(self, priors: Sequence[float]) -> None:
        self.means = list(priors)
        self.trials = [PRIOR_TRIALS] * len(priors)

    def add(self, index: int, hit: bool) -> None:
        if self.trials[index] < WINDOW:
            self.trials[index] += 1
        self.means[index] += (hit - self.means[index]) / self.trials[index]


class HeadAcceptance:
    """The head's acceptance over all requests of one kind: by depth, and by the confidence that it stated."""

    REFRESH = 64  # trials between two summaries of the calibration

    def __init__(self, prior: AcceptanceCurve, depths: int) -> None:
        self.by_depth = Averages(rates_from_curve(prior, depths))
        centres = [(index + 0.5) / BINS for index in range(BINS)]
        # A first draft is made from the target's state, a later one from the head's own: they are calibrated apart.
        self.by_confidence = (Averages(centres), Averages(centres))
        self._seen = [[1.0] * BINS, [1.0] * BINS]
        self._trials = 0
        self._summarise()

    def add_confidence(self, depth: int, confidence: float, hit: bool) -> None:
        later, index = depth > 0, confidence_bin(confidence)
        self.by_confidence[later].add(index, hit)
        self._seen[later][index] += 1
        self._trials += 1
        if self._trials % self.REFRESH == 0:
            self._summarise()

    def expected_gain(self, chance: float, price: float) -> float:
        """What a draft not yet proposed is worth in tokens, if its row costs `price` and it survives with `chance`.

        That is more than the difference: once its confidence is known, a doubtful draft won't be given a row.
        """
        scale = chance / self._mean
        if price >= scale:
            return max(chance - price, 0.0)
        place = price / scale * BINS
        low, high = self._surplus[int(place) : int(place) + 2]
        return max(chance - price, scale * (low + (high - low) * (place % 1)))

    def _summarise(self) -> None:
        total = sum(map(sum, self._seen))
        # The surplus over a threshold t is E[max(0, rate - t)], summed here from the highest rates down.
        mass, moment = [0.0] * (BINS + 1), [0.0] * (BINS + 1)
        for averages, seen in zip(self.by_confidence, self._seen, strict=True):
            for rate, count in zip(averages.means, seen, strict=True):
                mass[int(rate * BINS)] += count / total
                moment[int(rate * BINS)] += count / total * rate
            seen[:] = [count * 0.9 for count in seen]
        self._surplus = [0.0] * (BINS + 2)
        mass_above = moment_above = 0.0
        for index in reversed(range(BINS + 1)):
            mass_above += mass[index]
            moment_above += moment[index]
            self._surplus[index] = moment_above - mass_above * index / BINS
        self._mean = max(self._surplus[0], 0.01)


def confidence_bin(confidence: float) -> int:
    return min(int(confidence * BINS), BINS - 1) if 0 < confidence <= 2 else 0  # a broken head may give NaN


class AcceptanceEstimate:
    """One request's acceptance by depth, drawn towards that of all requests while its own trials are few."""

    __slots__ = ("_bias", "hits", "latest", "overall", "trials")

    DECAY = 0.96

    def __init__(self, overall: HeadAcceptance) -> None:
        self.overall = overall
        self.hits = [0.0] * len(overall.by_depth.means)
        self.trials = [0.0] * len(self.hits)
        self.latest: list[float] = []  # the calibrated confidences of its last drafts, until a plan has used them
        self._bias = 0.0  # how much better than its confidence says the head does on this request

    def rate(self, depth: int) -> float:
        prior = PRIOR_TRIALS * self.overall.by_depth.means[depth]
        return (self.hits[depth] + prior) / (self.trials[depth] + PRIOR_TRIALS)

    def calibrated(self, depth: int, confidence: float) -> float:
        rate = self.overall.by_confidence[depth > 0].means[confidence_bin(confidence)] + self._bias
        return min(max(rate, 0.0), 0.99)

    def add(self, depth: int, hit: bool, confidence: float | None = None) -> None:
        """The outcome of a draft whose predecessors were all accepted."""
        self.hits[depth] = self.hits[depth] * self.DECAY + hit
        self.trials[depth] = self.trials[depth] * self.DECAY + 1
        self.overall.by_depth.add(depth, hit)
        if confidence is not None:
            self._bias += 0.02 * (hit - self.calibrated(depth, confidence))
            self.overall.add_confidence(depth, confidence, hit)


class DriftAlarm:
    """Compares recent verifications with the golden cells of their own draft lengths.

    A broken draft changes no text, so only its acceptance gives it away.
    """

    WINDOW = 500  # verifications
    MIN_VERIFICATIONS = 200
    # Shares of the drafts that the table expects to be accepted. Two levels, so that the alarm doesn't flap.
    RAISE_BELOW = 0.5
    CLEAR_ABOVE = 0.65
    TEMPERATURE_SLACK = 0.2

    def __init__(self, golden: Golden) -> None:
        self.raised = False
        self._rows = {} if golden.synthetic else {mode: golden.row(mode) for mode in THINKING_MODES}
        self._recent: deque[tuple[int, float]] = deque()
        self._accepted = 0
        self._expected = 0.0

    def observe(self, drafted: int, accepted: int, temperature: float, thinking: bool | None = None) -> None:
        """Count one request's verification. `accepted` leaves out the target's own token."""
        row = self._rows.get(thinking)
        if row is None or drafted not in row.lengths:
            return
        # Hotter sampling than the table's lowers acceptance by itself; colder sampling can't excuse a shortfall.
        if row.temperature is not None and temperature > row.temperature + self.TEMPERATURE_SLACK:
            return
        expected = row.lengths[drafted] - 1
        self._recent.append((accepted, expected))
        self._accepted += accepted
        self._expected += expected
        if len(self._recent) > self.WINDOW:
            old_accepted, old_expected = self._recent.popleft()
            self._accepted -= old_accepted
            self._expected -= old_expected
        if len(self._recent) >= self.MIN_VERIFICATIONS:
            self._judge(row)

    @property
    def live_length(self) -> float | None:
        """The AL of the recent verifications that have a golden cell."""
        return 1 + self._accepted / len(self._recent) if self._recent else None

    @property
    def golden_length(self) -> float | None:
        """The AL that the table expects of those same verifications."""
        return 1 + self._expected / len(self._recent) if self._recent else None

    def report(self) -> tuple[float, float, bool]:
        """As `DraftPolicy.drift` gives it."""
        return self.live_length or 0.0, self.golden_length or 0.0, self.raised

    def _judge(self, row: Row) -> None:
        if not self.raised and self._accepted < self.RAISE_BELOW * self._expected:
            self.raised = True
            log.warning(
                "acceptance length is %.2f, where the golden table has %.2f for %s: "
                "the draft may be broken, or the traffic unlike the table's workload",
                self.live_length,
                self.golden_length,
                row.name,
            )
        elif self.raised and self._accepted > self.CLEAR_ABOVE * self._expected:
            self.raised = False
            log.info("acceptance length is back at %.2f (golden %.2f)", self.live_length, self.golden_length)
