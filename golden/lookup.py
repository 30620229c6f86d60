"""What the golden table says about one launch: the planner's prior, or the synthetic acceptance lengths."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from twostroke.checkpoint.folder import read_config
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.golden.table import (
    UNNAMED_DRAFT,
    AcceptanceCurve,
    Row,
    base_key,
    draft_key,
    list_cells,
    load_rows,
    model_key,
    on_off,
)


@dataclass(frozen=True)
class Golden:
    """The rows of one model and draft. `thinking` is a request's own mode; None means the launch's."""

    rows: Mapping[bool, Row] = field(default_factory=dict)
    default_thinking: bool = False
    synthetic: bool = False
    forced_length: float | None = None  # --acceptance AL

    def row(self, thinking: bool | None = None) -> Row | None:
        return self.rows.get(self.default_thinking if thinking is None else thinking)

    def prior(self, thinking: bool | None = None) -> AcceptanceCurve:
        """Draft length -> AL. It may be empty, have gaps, or fall."""
        row = self.row(thinking) or self.row()
        return row.lengths if row else {}

    def synthetic_length(self, draft_length: int, thinking: bool | None = None) -> float:
        """The AL to average at one of the draft lengths that `resolve` checked."""
        if draft_length == 0:
            return 1.0
        if self.forced_length is not None:
            return self.forced_length
        return self.prior(thinking).get(draft_length) or self.prior()[draft_length]

    @property
    def of_sibling(self) -> bool:
        return _sibling(self.rows.values()) is not None

    @property
    def label(self) -> str:
        """For banners and result files."""
        if not self.synthetic:
            return "real"
        if self.forced_length is not None:
            return f"synthetic (AL {self.forced_length:g})"
        return f"synthetic (golden AL of {self.rows[self.default_thinking].name})"


def resolve(settings: Settings) -> Golden:
    """Look the launch up, reading no weights. Raises UserError when it asks for a cell that doesn't exist."""
    table = load_rows(settings.golden_table)
    schedule = settings.draft_schedule
    if not settings.synthetic or schedule is None:  # Settings refuses synthetic acceptance without a schedule
        return _select(table, settings, required=settings.golden_model is not None)

    lengths = [length for length in schedule.lengths if length > 0]
    if settings.acceptance != "golden":
        return Golden(synthetic=True, forced_length=_forced_length(lengths, table, settings))

    found = _select(table, settings, required=True)
    row = found.rows[found.default_thinking]
    if missing := [length for length in lengths if length not in row.lengths]:
        raise UserError(
            f"the golden table has no cell for {row.name} at draft length {', '.join(map(str, missing))}, "
            f"and nothing is interpolated. Cells that exist: {_cells_near(table, settings)}"
        )
    return Golden(found.rows, found.default_thinking, synthetic=True)


def sibling_of(settings: Settings) -> str | None:
    """The first of the model's drafts that the table names as Hugging Face does, with its owner."""
    return _sibling(_rows_of(load_rows(settings.golden_table), settings.model))


def _sibling(rows: Iterable[Row]) -> str | None:
    return next((row.draft for row in rows if "/" in row.draft), None)


def draft_names(draft: str) -> list[str]:
    """The names under which a table may file `--draft`, best first."""
    if draft == "none":
        return []
    if draft == "auto":
        return ["mtp"]
    if draft in ("mtp", "dspark", "lookup"):
        return [draft]
    folder = Path(draft).expanduser()
    config = read_config(folder / "config.json") if folder.is_dir() else {}
    described = f"{folder.name} {config.get('architectures')} {config.get('speculators_model_type')}".casefold()
    kind = next((kind for kind in ("eagle3", "dspark", "dflash") if kind in described), "mtp")
    return [draft_key(model_key(draft)), kind]


def _select(table: list[Row], settings: Settings, *, required: bool) -> Golden:
    model = settings.golden_model or settings.model
    variants = _variants(table, model)
    if settings.draft == "auto" and not (settings.golden_draft or settings.golden_model):
        # Only a model's own rows make `auto` fetch a sibling.
        variants[1:] = [[row for row in variant if "/" not in row.draft] for variant in variants[1:]]
    wanted = [draft_key(settings.golden_draft)] if settings.golden_draft else draft_names(settings.draft)
    chosen = (_rows_of_draft(variant, wanted, settings) for variant in variants)
    rows = next(filter(None, chosen), dict[bool, Row]())

    # InferenceX's own default is thinking on.
    thinking = True in rows if settings.thinking is None else settings.thinking == "on"
    if required and thinking not in rows:
        drafts = [draft_key(row.draft) for row in rows.values()] or wanted or ["none"]
        asked = f"draft {drafts[0]}"
        if settings.thinking is not None:
            asked += f", thinking {on_off(thinking)}"
        raise UserError(
            f"the golden table has no row for {model} ({asked}); choose one with --golden-model, --golden-draft and "
            f"--thinking, or measure it with `twostroke golden collect`. "
            f"Cells that exist: {_cells_near(table, settings)}"
        )
    return Golden(rows, thinking)


def _rows_of_draft(candidates: list[Row], names: list[str], settings: Settings) -> dict[bool, Row]:
    """Of one model's rows, those of the launch's draft, by thinking mode."""
    drafts, wanted = sorted({draft_key(row.draft) for row in candidates}), list(names)
    if settings.draft == "auto" and not settings.golden_draft:
        if sibling := _sibling(candidates):
            wanted.append(draft_key(sibling))
        elif drafts == ["dspark"]:  # the checkpoint's own, which it has in place of MTP
            wanted.append("dspark")
    if len(names) > 1:  # a head: MiniMax-M3-EAGLE3-GQA takes eagle3-gqa before eagle3
        wanted[1:1] = sorted((name for name in drafts if base_key(names[0]).endswith(f"-{name}")), key=len)[::-1]
    wanted[:0] = [name for name in drafts if "/" in name and model_key(name) in wanted[:1]]
    draft = next((name for name in (*wanted, UNNAMED_DRAFT) if wanted and name in drafts), None)
    if draft is None and settings.golden_model and not settings.golden_draft and len(drafts) == 1:
        draft = drafts[0]  # a borrowed row stands in for whatever draft runs here
    return {row.thinking: row for row in candidates if draft_key(row.draft) == draft}


def _forced_length(lengths: list[int], table: list[Row], settings: Settings) -> float:
    value = float(settings.acceptance)
    shortest = min(lengths, default=0)
    if not 1 <= value <= shortest + 1:
        raise UserError(
            f"--acceptance {value:g} is outside 1..{shortest + 1}, the range of draft length {shortest}. "
            f"Golden cells that exist: {_cells_near(table, settings)}"
        )
    return value


def _rows_of(table: Iterable[Row], model: str) -> list[Row]:
    return [row for row in table if model_key(row.model) == model_key(model)]


def _variants(table: list[Row], model: str) -> list[list[Row]]:
    """The rows under this very name, under the name without its quantization, and under each other quantized one."""
    base = base_key(model)
    names = [model_key(model), base, *(model_key(row.model) for row in table if base_key(row.model) == base)]
    return [[row for row in table if model_key(row.model) == name] for name in dict.fromkeys(names)]


def _cells_near(table: list[Row], settings: Settings) -> str:
    variants = _variants(table, settings.golden_model or settings.model)
    return list_cells([row for variant in variants for row in variant] or table)
