"""Draft lengths fixed by the user: one number, or one for each range of concurrency."""

import re
from dataclasses import dataclass

from twostroke.cluster.errors import UserError

MAX_DRAFT_LENGTH = 16

_RANGE = re.compile(r"([0-9]{1,9})(?:(-)([0-9]{0,9}))?:([0-9]{1,9})")


@dataclass(frozen=True, slots=True)
class DraftSchedule:
    """`steps` holds (fewest running requests, draft length) in rising order, starting at one request."""

    steps: tuple[tuple[int, int], ...]

    def length_at(self, running: int) -> int:
        for first, length in reversed(self.steps):
            if running >= first:
                return length
        return self.steps[0][1]

    @property
    def lengths(self) -> tuple[int, ...]:
        """Every distinct length, shortest first."""
        return tuple(sorted({length for _, length in self.steps}))


def parse_draft_length(text: str) -> DraftSchedule | None:
    """Read `auto` (None), `3` or `1-16:6,17-:3`. The ranges must cover every concurrency once."""
    compact = "".join(text.split()).lower().replace("\N{EN DASH}", "-")
    if compact == "auto":
        return None
    if re.fullmatch(r"[0-9]{1,9}", compact):
        compact = f"1-:{compact}"

    def refuse(reason: str) -> UserError:
        return UserError(f"--draft-length {text[:80]!r}: {reason}")

    ranges: list[tuple[int, int | None, int]] = []
    for part in compact.rstrip(",").split(","):
        match = _RANGE.fullmatch(part)
        if match is None:
            raise refuse("expected auto, a length such as 3, or a schedule such as 1-16:6,17-:3")
        first, length = int(match[1]), int(match[4])
        last = first if not match[2] else int(match[3]) if match[3] else None
        if length > MAX_DRAFT_LENGTH:
            raise refuse(f"a draft is at most {MAX_DRAFT_LENGTH} tokens long")
        if first < 1 or (last is not None and last < first):
            raise refuse(f"{part} is not a rising range of one or more requests")
        ranges.append((first, last, length))

    ranges.sort(key=lambda entry: entry[0])
    uncovered: int | None = 1
    for first, last, _ in ranges:
        if uncovered is None or first < uncovered:
            raise refuse(f"two ranges cover {first} requests")
        if first > uncovered:
            raise refuse(f"no range covers {uncovered} requests")
        uncovered = None if last is None else last + 1
    if uncovered is not None:
        raise refuse(f"no range covers {uncovered} or more requests; end with one such as {uncovered}-:0")
    return DraftSchedule(tuple((first, length) for first, _, length in ranges))
