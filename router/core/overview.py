"""The body of GET /cluster."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from twostroke.cluster.settings import Settings
from twostroke.router.core.coordinator import Coordinator
from twostroke.router.core.membership import Member, Membership

DRAFT_DETAILS = ("kind", "checkpoint", "stored_precision", "running_precision")


def by_name(membership: Membership) -> dict[str, Member]:
    """The members in order of role and name. Where two share a name, the later one goes by its id."""
    named: dict[str, Member] = {}
    for member in membership.members.values():
        named[member.id if member.join.name in named else member.join.name] = member
    order = ("prefill", "decode", "detokenizer")
    return dict(sorted(named.items(), key=lambda item: (order.index(item[1].role), item[0])))


def overview(settings: Settings, coordinator: Coordinator, totals: Mapping[str, int]) -> dict[str, Any]:
    decoders = [member for member in coordinator.membership.members.values() if member.role == "decode"]
    details = decoders[0].join.details if decoders else {}
    golden = [length for member in decoders if (length := member.stats.gauges.get("golden_al"))]
    return {
        "model": settings.model_name,
        "acceptance": "synthetic" if settings.synthetic else "real",
        "precision": details.get("precision"),
        "draft": {key: details.get(f"draft_{key}") for key in DRAFT_DETAILS} if "draft_kind" in details else None,
        "requests": len(coordinator.journal),
        "waiting": len(coordinator.queued),
        "generation_tokens": totals["delivered_tokens"],
        "acceptance_length": 1 + totals["accepted_tokens"] / totals["drafts"] if totals["drafts"] else None,
        "golden_acceptance_length": fmean(golden) if golden else None,
        "workers": [_worker(name, member) for name, member in by_name(coordinator.membership).items()],
    }


def _worker(name: str, member: Member) -> dict[str, Any]:
    gauges = member.stats.gauges
    worker = {
        "id": name,
        "role": member.role,
        "pid": member.join.pid,
        "host": member.join.host,
        "state": "leaving" if member.leaving else "ready",
        "requests": len(member.requests),
        "kv_pages_used": int(gauges.get("pages_used", 0)),
        "busy_seconds": member.busy_seconds,
    }
    if member.role != "detokenizer":
        worker["waiting"] = int(gauges.get("waiting", 0))
        worker["kv_pages_cached"] = int(gauges.get("pages_cached", 0))
        worker["kv_pages_total"] = int(gauges.get("pages_total", 0))
        worker["prompt_tokens_computed"] = member.stats.counters.get("prompt_tokens_computed", 0)
    if member.role == "decode":
        worker["draft_length"] = gauges.get("draft_length", 0.0)
        worker["acceptance_length"] = gauges.get("live_al") or None
        worker["golden_acceptance_length"] = gauges.get("golden_al") or None
        worker["acceptance_drift"] = bool(gauges.get("drifting"))
    return worker
