"""Golden tables: rows of measured acceptance lengths, read from our format or InferenceX's, and written in ours."""

import dataclasses
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twostroke.cluster import files, values
from twostroke.cluster.errors import UserError

VERSION = 1
SHIPPED_TABLE = Path(__file__).with_name("table.yaml")

AcceptanceCurve = Mapping[int, float]  # draft length -> tokens emitted per verification, the target's own included
UNNAMED_DRAFT = "any"  # for a file that doesn't say which draft it measured

_PRECISION = r"(nv|mx)?fp[468]|(bf|fp)16|int[48]|w\d+a(fp)?\d+|\d-?bit|awq|gptq|autoround|quantized"
_QUANTIZED = re.compile(rf"[-_.]({_PRECISION})([-_.]({_PRECISION}|dynamic|static|block|pertensor|[gv]\d+|\d+g))*$")


def _curve(cells: Any, what: str) -> AcceptanceCurve:
    if not isinstance(cells, dict) or not cells:
        raise UserError(f"{what} needs `draft length: acceptance length` pairs, not {values.shown(cells)}")
    curve: dict[int, float] = {}
    for key, value in cells.items():
        length = values.parse(int, key, f"{what}: a draft length", low=1)
        if length in curve:
            raise UserError(f"{what} gives draft length {length} twice")
        curve[length] = values.parse(float, value, f"{what}: the AL at draft length {length}", 1, length + 1)
    return dict(sorted(curve.items()))


@dataclass(frozen=True)
class Row:
    """The acceptance lengths of one model, draft and thinking mode, with the conditions behind them."""

    model: str
    draft: str
    thinking: bool
    lengths: AcceptanceCurve = dataclasses.field(metadata={"parse": _curve})
    temperature: float | None = values.bounded(None, -math.inf)
    top_p: float | None = values.bounded(None, -math.inf)
    top_k: int | None = values.bounded(None, -1)
    presence_penalty: float | None = values.bounded(None, -math.inf)
    workload: str | None = None
    output_len: int | None = values.bounded(None, -1)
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


def base_key(model: str) -> str:
    """One key for a model and its quantized variants, such as GLM-5.2 and GLM-5.2-FP8."""
    return _QUANTIZED.sub("", model_key(model))


def draft_key(draft: str) -> str:
    return unicodedata.normalize("NFKC", draft).casefold().strip(" .")


def list_cells(rows: Iterable[Row]) -> str:
    """The cells that exist, for an error message."""
    return "; ".join(f"{row.name} K={_spans(row.lengths)}" for row in rows) or "none"


def _spans(curve: AcceptanceCurve) -> str:
    lengths = sorted(curve)
    if len(lengths) > 2 and lengths[-1] - lengths[0] == len(lengths) - 1:
        return f"{lengths[0]}..{lengths[-1]}"
    return ",".join(map(str, lengths))


def load_rows(path: str | Path | None = None) -> list[Row]:
    """The rows of a file, of every YAML file in a folder, or of the shipped table."""
    location = Path(path).expanduser() if path else SHIPPED_TABLE
    if not location.is_dir():
        return _read_file(location)
    rows: dict[tuple[str, str, bool], Row] = {}
    for file in sorted(location.iterdir(), key=lambda file: file.stem):
        if file.suffix.lower() not in (".yaml", ".yml") or file.name.startswith("."):
            continue
        found = _read_file(file)
        if any(row.key in rows for row in found):  # a second draft of the same kind: only its file's name tells
            found = [dataclasses.replace(row, draft=file.stem) for row in found]
        rows.update((row.key, row) for row in found)
    if not rows:
        raise UserError(f"{location} holds no golden table (*.yaml)")
    return list(rows.values())


def existing_rows(path: Path) -> list[Row]:
    """The rows of a file that is about to be updated."""
    if not path.is_file() or not path.stat().st_size:
        if path.is_dir():
            raise UserError(f"{path} is a folder; name a file")
        return []
    if not _is_ours(files.read_yaml(path)):
        raise UserError(f"{path} is not a golden table in twostroke's format, so it won't be rewritten")
    return _read_file(path)


def save_row(path: Path, row: Row) -> None:
    """Add `row` to a table, in place of any row with its key. The file's opening comment stays."""
    rows = {old.key: old for old in existing_rows(path)} | {row.key: row}
    opening = re.match(r"(#.*\n)*", files.read_text(path) if path.is_file() else "")
    files.write_text(path, (opening[0] if opening else "") + dump(rows.values()))


def dump(rows: Iterable[Row]) -> str:
    from ruamel.yaml import YAML

    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.width, yaml.representer.sort_base_mapping_type_on_output = 2**20, False
    entries = [{key: value for key, value in vars(row).items() if value is not None} for row in rows]
    yaml.dump({"version": VERSION, "rows": entries}, text)
    return text.getvalue()


def looks_like_table(document: Any) -> bool:
    """Tells a table from a config."""
    if not isinstance(document, dict):
        return False
    inner_keys = (key for value in document.values() if isinstance(value, dict) for key in value)
    return _is_ours(document) or any(files.normal_key(key).startswith("thinking_") for key in inner_keys)


def _is_ours(document: Any) -> bool:
    return isinstance(document, dict) and "rows" in map(files.normal_key, document)


def _read_file(path: Path) -> list[Row]:
    document = files.read_yaml(path)
    if not looks_like_table(document):
        raise UserError(f"{path} is not a golden table: it needs `rows`, or models with thinking_on or thinking_off")
    rows = _our_rows(document, str(path)) if _is_ours(document) else _inferencex_rows(document, path)
    seen = set()
    for row in rows:
        if row.key in seen:
            raise UserError(f"{path} has two rows for {row.name}")
        seen.add(row.key)
    return rows


def _our_rows(document: Any, source: str) -> list[Row]:
    table = files.normal_mapping(document, source)
    values.check_version(table, VERSION, source)
    values.check_keys(table, ("version", "rows"), source)
    if not isinstance(table["rows"], list):
        raise UserError(f"{source}: rows must be a list")
    return [_row(entry, f"{source}, row {number}") for number, entry in enumerate(table["rows"], start=1)]


def _row(entry: Any, source: str) -> Row:
    given = values.parse_fields(Row, entry, source)
    if missing := [key for key in ("model", "draft", "thinking", "lengths") if key not in given]:
        raise UserError(f"{source} has no {' and no '.join(missing)}")
    return Row(**given)


def _inferencex_rows(document: dict[Any, Any], path: Path) -> list[Row]:
    """model -> thinking_on | thinking_off -> draft length -> AL. The draft and the sampling are only in comments."""
    lines = (line.strip() for line in files.read_text(path).split("\n"))
    comments = [line.lstrip("# ") for line in lines if line.startswith("#")]
    methods = (
        re.search(r"(?<![a-z])(mtp|eagle3|dspark|dflash)(?![a-z])", text.lower()) for text in (*comments, path.name)
    )
    draft = next((method[1] for method in methods if method), UNNAMED_DRAFT)
    rows = []
    for model, entry in document.items():
        modes = files.normal_mapping(entry, f"{path}, {model}")
        values.check_keys(modes, ("thinking_on", "thinking_off"), f"{path}, {model}")
        for mode, cells in modes.items():
            row = {"model": model, "draft": draft, "thinking": mode == "thinking_on", "lengths": cells}
            rows.append(_row(row | _conditions(comments, mode), f"{path}, {model}, {mode}"))
    return rows


def _conditions(comments: list[str], mode: str) -> dict[str, str]:
    """What the comments say of one mode. A line that opens with a mode's name speaks of that mode alone."""
    general = [line for line in comments if not line.startswith("thinking_")]
    text = "\n".join([line for line in comments if line.startswith(mode)] + general)
    numbers = ("top_p", "top_k", "presence_penalty", "output_len")
    patterns = {key: rf"\b{key}[:= ] *(-?\d+(?:\.\d+)?)" for key in numbers} | {
        "temperature": r"\btemp(?:erature)?[:= ] *(\d+(?:\.\d+)?)",
        "workload": r"\bdataset: *([\w-]+)",
        "source": r"(https://\S+)",
    }
    return {key: found[1] for key, pattern in patterns.items() if (found := re.search(pattern, text))}
