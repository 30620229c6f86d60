"""`twostroke inspect`: what `serve` would make of a model, without its weights."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.deploy.checks import check_settings
from twostroke.deploy.revisions import with_folders

OPTIONS = {"as_json": Annotated[bool, typer.Option("--json", help="Print one JSON object.")]}
SIZES = {"weight_bytes": "weights", "kv_bytes_per_token": "KV a token", "state_bytes_per_request": "state a request"}


def inspect(settings: Settings, as_json: bool) -> None:
    """Say whether `serve` takes MODEL with these flags, and how much memory it needs. The config files are enough."""
    from twostroke.engine.loader import inspection  # imports torch, which takes seconds

    try:
        check_settings(settings)
        local = with_folders(settings, weights=False)
        roles = {role: local.for_role(role) for role in ("prefill", "decode") if getattr(settings, role)}
        by_layout = {each: inspection.inspect(each) for each in set(roles.values())}
    except UserError as error:
        if as_json:
            print(json.dumps({"supported": False, "reason": str(error), "draft": None, **dict.fromkeys(SIZES)}))
        raise
    found = by_layout[roles["decode"]]
    report = {"supported": True, "model_type": found.model_type, "draft": found.draft, **asdict(found.whole)}
    report["roles"] = {role: {"ranks": each.tp, **asdict(by_layout[each].rank)} for role, each in roles.items()}
    report["checked_tensors"] = found.checked_tensors
    print(json.dumps(report) if as_json else _as_text(settings.model, report))


def _as_text(model: str, report: dict[str, Any]) -> str:
    count = report["checked_tensors"]
    checked = (
        f"All {count:,} tensors fit the config" if count else "No tensor was checked: the weights' size is an estimate"
    )
    rows = {"whole model": report} | {
        f"{role}, rank 0 of {each['ranks']}": each for role, each in report["roles"].items()
    }
    lines = [f"{model} is supported, as {report['model_type']}. Draft: {report['draft']}.", f"{checked}.", ""]
    lines.append(f"{'':24}" + "".join(f"{title:>18}" for title in SIZES.values()))
    lines += [f"{name:24}" + "".join(f"{decimal(row[key]):>18}" for key in SIZES) for name, row in rows.items()]
    return "\n".join(lines)
