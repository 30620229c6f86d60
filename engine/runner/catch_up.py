"""Writes a lazy draft's KV: for a prompt as it is computed, and for an answer only once the draft is asked again.

Proposing leaves the right KV behind accepted drafts, so a request that drafts in every step needs nothing here, and one
that never drafts costs nothing. The host doesn't wait to learn how many drafts were accepted, so it counts them all,
and may write a few rows twice. A long lag is made up over several steps, so that none is held up for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from twostroke.engine.drafts.base import Draft
from twostroke.engine.kv_cache.storage import Caches, first_table, lay_out
from twostroke.engine.models.workspace import Workspace
from twostroke.engine.runner.batch import StepInputs
from twostroke.engine.runner.plan import Limits, Plan, PlanEntry
from twostroke.kernels.interface import LocalKey, Rows


@dataclass(slots=True)
class Lag:
    given: int = 0  # tokens that the slot was opened with
    least_length: int = 0
    rows: int = 0  # at most this many of the slot's last tokens lack the draft's KV
    proposed: int = 0  # positions from its length on that have it


class CatchUp:
    def __init__(self, draft: Draft, caches: Caches, limits: Limits, work: Workspace) -> None:
        self._draft, self._caches, self._work, self._most_rows = draft, caches, work, limits.rows
        self._inputs = StepInputs(work.kernels, limits)
        self._lags = [Lag() for _ in range(limits.slots)]
        # The pages behind a window go to other requests, so there is no writing them later.
        self._windowed = any(getattr(layer.cache_spec, "window", 0) for layer in draft.cached_layers)

    def open(self, slot: int, tokens: int, length: int) -> None:
        self._lags[slot] = Lag(tokens, length, min(length, 1))

    def is_behind(self, slot: int) -> bool:
        """After `before_proposing`: whether the slot's drafts are made without some of its KV."""
        return self._lags[slot].rows > 0

    def replace_drafts(self, slot: int) -> None:
        self._lags[slot].proposed = min(self._lags[slot].proposed, 1)

    def before_proposing(self, slots: Sequence[int], depths: range) -> None:
        if depths.start == 0:  # which itself writes one row more
            self._write([slot for slot in slots if self._lags[slot].rows > 1], whole=False)
        for lag in (self._lags[slot] for slot in slots):
            if lag.rows <= 1:
                lag.rows, lag.proposed = 0, depths.stop

    def after_step(self, plan: Plan) -> None:
        due = []
        for entry in plan.entries:
            lag = self._lags[entry.slot]
            lag.rows, lag.proposed = lag.rows + max(entry.known + entry.drafts - lag.proposed, 0), 0
            # A prompt's pages are cached and handed off, and whoever gets them takes them for whole.
            if lag.least_length < lag.given or (self._windowed and lag.rows > 1):
                due.append(entry.slot)
            lag.least_length += entry.known
        self._write(due, whole=True)

    def complete(self, slot: int) -> None:
        self._write([slot], whole=True)

    def _write(self, slots: list[int], whole: bool) -> None:
        """The oldest rows first. Unless `whole`, only as many as one step can have."""
        while slots := [slot for slot in slots if self._lags[slot].rows]:
            entries, firsts, room = [], [], self._most_rows
            for slot in slots:
                lag = self._lags[slot]
                lag.rows = min(lag.rows, lag.least_length)
                if count := min(lag.rows, room):
                    entries.append(PlanEntry(slot, count, sample=False))
                    firsts.append(-lag.rows)
                    lag.rows, room = lag.rows - count, room - count
            if entries:
                self._run(entries, firsts)
            if not whole:
                return

    def _run(self, entries: list[PlanEntry], firsts: list[int]) -> None:
        kernels, shape = self._work.kernels, self._inputs.stage(Plan(entries), firsts)
        rows = self._inputs.rows(shape, first_table(self._caches), self._work)
        kernels.replay(LocalKey(("catch up", kernels.shape_key(rows))), partial(self._extend, rows))

    def _extend(self, rows: Rows) -> None:
        lay_out(self._work.kernels, rows, self._inputs.parts["offsets"][: len(rows)], self._caches)
        self._draft.extend(rows, self._work.take("no features", 0, 1), self._caches, self._work)
