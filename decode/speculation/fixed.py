"""Draft lengths that the user fixed, with real or synthetic acceptance."""

import random
from collections.abc import Sequence

from twostroke.cluster.draft_schedule import DraftSchedule
from twostroke.decode.speculation.acceptance import DriftAlarm
from twostroke.decode.speculation.planner import fixed_choice
from twostroke.engine.draft_policy import NO_DRAFT, DraftChoice
from twostroke.engine.drafts.lookup import LookupRecord
from twostroke.engine.request import Request
from twostroke.golden.lookup import Golden


class FixedLengths:
    """A `DraftPolicy` that follows a schedule by the number of requests that decode."""

    def __init__(self, schedule: DraftSchedule, golden: Golden, *, has_head: bool) -> None:
        self.longest = max(schedule.lengths)
        self.needs_tokens = not has_head
        self._schedule = schedule
        self._golden = golden
        self._alarm = DriftAlarm(golden)
        self._lookups = None if has_head else LookupRecord()
        self._random = random.Random(0)

    def choose(self, batch: Sequence[Request], prompt_rows: int) -> list[DraftChoice]:
        length = self._schedule.length_at(len(batch))
        if self._golden.synthetic:
            return [self._synthetic(request, length) for request in batch]
        choices = []
        for request in batch:
            own = request.params.draft_length
            choices.append(fixed_choice(request, length if own is None else max(own, 0), self._lookups))
        return choices

    def observe(self, request: Request, choice: DraftChoice, run: list[int]) -> None:
        self._alarm.observe(choice.length, len(run) - 1, request.params.temperature, request.params.thinking)

    def timed(self, choices: Sequence[DraftChoice], seconds: float) -> None:
        """Fixed lengths don't depend on costs."""

    def drift(self) -> tuple[float, float, bool]:
        return self._alarm.report()

    def _synthetic(self, request: Request, length: int) -> DraftChoice:
        """The accepted count is one of the two whole numbers around AL - 1, as in vLLM and SGLang."""
        choice = fixed_choice(request, length, self._lookups)
        if request.params.grammar is not None or not min(length, request.room):
            return choice  # a forced draft would break the grammar
        if choice is NO_DRAFT:  # lookup has no match, and the verifying must run all the same
            rows = min(length, request.room)
            choice = DraftChoice(rows, [request.tokens[-1]] * rows)
        whole, fraction = divmod(self._golden.synthetic_length(length, request.params.thinking) - 1, 1)
        choice.forced = min(int(whole) + (self._random.random() < fraction), choice.length)
        return choice
