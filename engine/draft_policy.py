"""What the engine asks of whoever picks the drafts. `decode/speculation/` has the fixed lengths and the planner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from twostroke.engine.request import Request


@dataclass(slots=True)
class DraftChoice:
    """One request's drafts in one step."""

    length: int = 0  # to verify; never above the request's `room`
    copied: list[int] | None = None  # lookup drafts, for the engine to write into the slot
    in_step: bool = False  # the head has yet to propose them, at the start of the step
    share: int = -1  # of a pool of rows that the device deals out by confidence; `length` is then the most it may get
    forced: int = -1  # synthetic acceptance: how many are accepted
    confidences: list[float] | None = None  # of the drafts that the head has already proposed, verified or not
    unverified: int = -1  # the first of those past `length`: the target's own token will judge it for free


NO_DRAFT = DraftChoice()


class DraftPolicy(Protocol):
    longest: int
    needs_tokens: bool  # it can't choose until the step before has been read

    def choose(self, batch: Sequence[Request], prompt_rows: int) -> list[DraftChoice]:
        """A choice for each decoding request of a step that also has `prompt_rows` rows of prompts."""

    def observe(self, request: Request, choice: DraftChoice, run: list[int]) -> None:
        """`run` is the accepted drafts and the target's own token, before any cut."""

    def timed(self, choices: Sequence[DraftChoice], seconds: float) -> None:
        """A step of decoding alone ended `seconds` after the one before it."""

    def drift(self) -> tuple[float, float, bool]:
        """Live AL, golden AL (0 while unknown), and whether the alarm is raised."""
