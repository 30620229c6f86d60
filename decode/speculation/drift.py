"""The drift alarm. A broken draft changes no text, so only its acceptance gives it away."""

import logging
from collections import deque

from twostroke.golden.lookup import Golden

log = logging.getLogger(__name__)

WINDOW = 500  # verifications
MIN_VERIFICATIONS = 200
# Shares of the drafts that the table expects to be accepted. Two levels, so that the alarm doesn't flap.
RAISE_BELOW = 0.5
CLEAR_ABOVE = 0.65
TEMPERATURE_SLACK = 0.2


class DriftAlarm:
    """Compares recent verifications with the golden cells of their own draft lengths."""

    def __init__(self, golden: Golden) -> None:
        self.raised = False
        self._golden = golden
        self._recent: deque[tuple[int, float]] = deque()
        self._accepted = 0
        self._expected = 0.0

    def observe(self, drafted: int, accepted: int, temperature: float, thinking: bool | None = None) -> None:
        """Count one request's verification. `accepted` leaves out the target's own token."""
        row = self._golden.row(thinking)
        if self._golden.synthetic or row is None or drafted not in row.lengths:
            return
        # Hotter sampling than the table's lowers acceptance by itself; colder sampling can't excuse a shortfall.
        if row.temperature is not None and temperature > row.temperature + TEMPERATURE_SLACK:
            return
        expected = row.lengths[drafted] - 1
        self._recent.append((accepted, expected))
        self._accepted += accepted
        self._expected += expected
        if len(self._recent) > WINDOW:
            old_accepted, old_expected = self._recent.popleft()
            self._accepted -= old_accepted
            self._expected -= old_expected
        if len(self._recent) >= MIN_VERIFICATIONS:
            self._judge(row.name)

    @property
    def live_length(self) -> float | None:
        """The AL of the recent verifications that have a golden cell."""
        return 1 + self._accepted / len(self._recent) if self._recent else None

    @property
    def golden_length(self) -> float | None:
        """The AL that the table expects of those same verifications."""
        return 1 + self._expected / len(self._recent) if self._recent else None

    def _judge(self, row_name: str) -> None:
        if not self.raised and self._accepted < RAISE_BELOW * self._expected:
            self.raised = True
            log.warning(
                "acceptance length is %.2f, where the golden table has %.2f for %s: "
                "the draft may be broken, or the traffic unlike the table's workload",
                self.live_length,
                self.golden_length,
                row_name,
            )
        elif self.raised and self._accepted > CLEAR_ABOVE * self._expected:
            self.raised = False
            log.info("acceptance length is back at %.2f (golden %.2f)", self.live_length, self.golden_length)
