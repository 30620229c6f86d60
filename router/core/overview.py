"""The body of GET /cluster."""

from collections import Counter
from collections.abc import Mapping
from statistics import fmean
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from twostroke.cluster.messages import Role, RouterState, RouterUsage, TierName
from twostroke.cluster.settings import Settings
from twostroke.router.core.coordinator import Coordinator
from twostroke.router.core.membership import Member, Membership
from twostroke.router.core.metrics import Metrics, RouterView
from twostroke.router.core.peers import Peers


class DraftOverview(TypedDict):
    kind: str
    checkpoint: str | None
    revision: str | None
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
    hardware: NotRequired[str | None]
    max_length: NotRequired[int]
    waiting: NotRequired[int]
    kv_pool_bytes: NotRequired[int]  # of one rank
    kv_pages_cached: NotRequired[int]
    kv_pages_total: NotRequired[int]
    prompt_tokens_computed: NotRequired[int]
    # Of decode workers
    draft_length: NotRequired[float]
    acceptance_length: NotRequired[float | None]
    golden_acceptance_length: NotRequired[float | None]
    acceptance_drift: NotRequired[bool]


class RouterOverview(TypedDict):
    id: str
    pid: int
    host: str
    url: str
    state: RouterState
    requests: int
    waiting: int


class TierOverview(TypedDict):
    tier: TierName
    bytes: int
    hit_tokens: int
    read_bytes: int
    written_bytes: int
    evictions: int
    faults: int  # errors and damaged entries


class ClusterOverview(TypedDict):
    model: str
    revision: str | None
    acceptance: Literal["real", "synthetic"]
    precision: str | None
    draft: DraftOverview | None
    requests: int
    waiting: int
    generation_tokens: int
    acceptance_length: float | None
    golden_acceptance_length: float | None
    routers: list[RouterOverview]
    workers: list[MemberOverview]
    kv_tiers: list[TierOverview]


def by_name(membership: Membership) -> dict[str, Member]:
    """The members in order of role and name. Where two share a name, the later one goes by its id."""
    named: dict[str, Member] = {}
    for member in membership.members.values():
        named[member.id if member.join.name in named else member.join.name] = member
    order = ("prefill", "decode", "detokenizer")
    return dict(sorted(named.items(), key=lambda item: (order.index(item[1].role), item[0])))


def routers_by_name(peers: Peers, usage: RouterUsage) -> dict[str, RouterView]:
    """In order of name. Those that share a name go by their ids, so that every router shows the same."""
    routers = [RouterView(peers.own, peers.state, usage)]
    routers += (RouterView(peer.info, peer.report.state, peer.report.usage) for peer in peers.peers.values())
    names = Counter(router.info.name for router in routers)
    named = {router.info.name if names[router.info.name] == 1 else router.info.id: router for router in routers}
    return dict(sorted(named.items()))


def overview(settings: Settings, coordinator: Coordinator, metrics: Metrics, usage: RouterUsage) -> ClusterOverview:
    """`usage` is that of this router."""
    totals, routers = metrics.totals(), routers_by_name(coordinator.peers, usage)
    tiers = metrics.tiers(coordinator.membership.members.values(), totals)
    elsewhere: Counter[str] = Counter()
    for peer in coordinator.peers.peers.values():
        elsewhere.update(peer.report.members)
    decoders = [member for member in coordinator.membership.members.values() if member.role == "decode"]
    details = decoders[0].join.details if decoders else {}
    golden = [length for member in decoders if (length := member.stats.gauges.get("golden_al"))]
    return {
        "model": settings.model_name,
        "revision": details.get("revision"),
        "acceptance": "synthetic" if settings.synthetic else "real",
        "precision": details.get("precision"),
        "draft": _draft(details) if "draft_kind" in details else None,
        "requests": sum(router.usage.requests for router in routers.values()),
        "waiting": sum(router.usage.waiting for router in routers.values()),
        "generation_tokens": int(totals["delivered_tokens"]),
        "acceptance_length": 1 + totals["accepted_tokens"] / totals["drafts"] if totals["drafts"] else None,
        "golden_acceptance_length": fmean(golden) if golden else None,
        "routers": [_router(name, router) for name, router in routers.items()],
        "workers": [_worker(name, each, elsewhere[each.id]) for name, each in by_name(coordinator.membership).items()],
        "kv_tiers": [_tier(name, figures) for name, figures in tiers.items()],
    }


def _router(name: str, router: RouterView) -> RouterOverview:
    return {
        "id": name,
        "pid": router.info.pid,
        "host": router.info.host,
        "url": router.info.url,
        "state": router.state,
        "requests": router.usage.requests,
        "waiting": router.usage.waiting,
    }


def _tier(name: TierName, figures: Mapping[str, int]) -> TierOverview:
    return {
        "tier": name,
        "bytes": figures["held_bytes"],
        "hit_tokens": figures["hit_tokens"],
        "read_bytes": figures["read_bytes"],
        "written_bytes": figures["written_bytes"],
        "evictions": figures["evictions"],
        "faults": figures["errors"] + figures["damaged"],
    }


def _draft(details: Mapping[str, str]) -> DraftOverview:
    return {
        "kind": details["draft_kind"],
        "checkpoint": details.get("draft_checkpoint"),
        "revision": details.get("draft_revision"),
        "stored_precision": details.get("draft_stored_precision"),
        "running_precision": details.get("draft_running_precision"),
    }


def _worker(name: str, member: Member, requests_elsewhere: int) -> MemberOverview:
    gauges = member.stats.gauges
    worker: MemberOverview = {
        "id": name,
        "role": member.role,
        "pid": member.join.pid,
        "host": member.join.host,
        "state": "leaving" if member.leaving else "ready",
        "requests": len(member.requests) + requests_elsewhere,
        "kv_pages_used": int(gauges.get("pages_used", 0)),
        "busy_seconds": member.busy_seconds,
    }
    if member.role != "detokenizer":
        worker["hardware"] = member.join.details.get("hardware")
        worker["max_length"] = member.join.max_length
        worker["kv_pool_bytes"] = int(member.join.details.get("kv_pool_bytes", 0))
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
