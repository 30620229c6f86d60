"""How likely the head's drafts are to be accepted, learnt while serving."""

from collections.abc import Sequence

from twostroke.golden.table import AcceptanceCurve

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


class HeadRecord:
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

    __slots__ = ("_bias", "hits", "record", "trials")

    DECAY = 0.96

    def __init__(self, record: HeadRecord) -> None:
        self.record = record
        self.hits = [0.0] * len(record.by_depth.means)
        self.trials = [0.0] * len(self.hits)
        self._bias = 0.0  # how much better than its confidence says the head does on this request

    def rate(self, depth: int) -> float:
        prior = PRIOR_TRIALS * self.record.by_depth.means[depth]
        return (self.hits[depth] + prior) / (self.trials[depth] + PRIOR_TRIALS)

    def calibrated(self, depth: int, confidence: float) -> float:
        rate = self.record.by_confidence[depth > 0].means[confidence_bin(confidence)] + self._bias
        return min(max(rate, 0.0), 0.99)

    def add(self, depth: int, hit: bool, confidence: float | None = None) -> None:
        """The outcome of a draft whose predecessors were all accepted."""
        self.hits[depth] = self.hits[depth] * self.DECAY + hit
        self.trials[depth] = self.trials[depth] * self.DECAY + 1
        self.record.by_depth.add(depth, hit)
        if confidence is not None:
            self._bias += 0.02 * (hit - self.calibrated(depth, confidence))
            self.record.add_confidence(depth, confidence, hit)
