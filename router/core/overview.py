"""The body of GET /cluster."""

from collections.abc import Mapping
from statistics import fmean
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from twostroke.cluster.messages import Role
from twostroke.cluster.settings import Settings
from twostroke.router.core.coordinator import Coordinator
from twostroke.router.core.membership import Member, Membership


class DraftOverview(TypedDict):
    kind: str
    checkpoint: str | None
    stored_precision: str | None
    running_precision: str | None


class MemberOverview(TypedDict):
    id: str
    role: Role
    pid: int
    host: str
    state: Literal["ready", "leaving"]
    requests: int
    kv_pages_used: int
    busy_seconds: int
    # Of prefill and decode workers
    waiting: NotRequired[int]
    kv_pages_cached: NotRequired[int]
    kv_pages_total: NotRequired[int]
    prompt_tokens_computed: NotRequired[int]
    # Of decode workers
    draft_length: NotRequired[float]
    acceptance_length: NotRequired[float | None]
    golden_acceptance_length: NotRequired[float | None]
    acceptance_drift: NotRequired[bool]


class ClusterOverview(TypedDict):
    model: str
    acceptance: Literal["real", "synthetic"]
    precision: str | None
    draft: DraftOverview | None
    requests: int
    waiting: int
    generation_tokens: int
    acceptance_length: float | None
    golden_acceptance_length: float | None
    workers: list[MemberOverview]


def by_name(membership: Membership) -> dict[str, Member]:
    """The members in order of role and name. Where two share a name, the later one goes by its id."""
    named: dict[str, Member] = {}
    for member in membership.members.values():
        named[member.id if member.join.name in named else member.join.name] = member
    order = ("prefill", "decode", "detokenizer")
    return dict(sorted(named.items(), key=lambda item: (order.index(item[1].role), item[0])))


def overview(settings: Settings, coordinator: Coordinator, totals: Mapping[str, int]) -> ClusterOverview:
    decoders = [member for member in coordinator.membership.members.values() if member.role == "decode"]
    details = decoders[0].join.details if decoders else {}
    golden = [length for member in decoders if (length := member.stats.gauges.get("golden_al"))]
    return {
        "model": settings.model_name,
        "acceptance": "synthetic" if settings.synthetic else "real",
        "precision": details.get("precision"),
        "draft": _draft(details) if "draft_kind" in details else None,
        "requests": len(coordinator.journal),
        "waiting": len(coordinator.queued),
        "generation_tokens": totals["delivered_tokens"],
        "acceptance_length": 1 + totals["accepted_tokens"] / totals["drafts"] if totals["drafts"] else None,
        "golden_acceptance_length": fmean(golden) if golden else None,
        "workers": [_worker(name, member) for name, member in by_name(coordinator.membership).items()],
    }


def _draft(details: Mapping[str, str]) -> DraftOverview:
    return {
        "kind": details["draft_kind"],
        "checkpoint": details.get("draft_checkpoint"),
        "stored_precision": details.get("draft_stored_precision"),
        "running_precision": details.get("draft_running_precision"),
    }


def _worker(name: str, member: Member) -> MemberOverview:
    gauges = member.stats.gauges
    worker: MemberOverview = {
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
