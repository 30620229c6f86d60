"""One measured acceptance curve, and what a table of them looks like when printed."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

CostCurve = Mapping[int, float]  # draft length -> tokens emitted per verification, the target's own included
UNNAMED_DRAFT = "any"  # for a file that doesn't say which draft it measured


@dataclass(frozen=True)
class Row:
    """The acceptance lengths of one model, draft and thinking mode, with the conditions behind them."""

    model: str
    draft: str
    thinking: bool
    lengths: CostCurve
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    presence_penalty: float | None = None
    workload: str | None = None
    output_len: int | None = None
    source: str | None = None

    @property
    def key(self) -> tuple[str, str, bool]:
        return model_key(self.model), draft_key(self.draft), self.thinking

    @property
    def name(self) -> str:
        return f"{self.model} (draft {self.draft}, thinking {on_off(self.thinking)})"


def on_off(flag: bool) -> str:
    return "on" if flag else "off"


def model_key(model: str) -> str:
    """One key for a model's hub name, its folder and its snapshot in the hub's cache, in any letter case."""
    if cached := re.search(r"models--.+?--([^/]+)/snapshots/", model):
        return cached[1].casefold()
    return model.strip().rstrip("/").rsplit("/", 1)[-1].casefold()


def draft_key(draft: str) -> str:
    return unicodedata.normalize("NFKC", draft).casefold().strip(" .")


def list_cells(rows: Iterable[Row]) -> str:
    """The cells that exist, for an error message."""
    return "; ".join(f"{row.name} K={_spans(row.lengths)}" for row in rows) or "none"


def _spans(curve: CostCurve) -> str:
    lengths = sorted(curve)
    if len(lengths) > 2 and lengths[-1] - lengths[0] == len(lengths) - 1:
        return f"{lengths[0]}..{lengths[-1]}"
    return ",".join(map(str, lengths))
