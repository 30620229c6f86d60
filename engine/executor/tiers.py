"""A worker's tier connectors. A tier holds whole pages, so workers of any layouts can share it.

Of several ranks, each reads and writes the pages that it is the keeper of.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

from torch import Tensor

from twostroke.cluster.errors import UserError
from twostroke.cluster.kv_transfer.connector import TierConnector
from twostroke.cluster.kv_transfer.tier_orders import TierOrder, TierResult
from twostroke.cluster.messages import SHARED_TIERS
from twostroke.cluster.settings import Settings
from twostroke.engine.executor import messages as m
from twostroke.engine.executor.base import MultiRankExecutor
from twostroke.engine.executor.payloads import Payloads, keeper_of
from twostroke.engine.executor.tickets import Location
from twostroke.engine.kv_cache.page_map import width_of
from twostroke.engine.kv_cache.tiers.base import Tier
from twostroke.engine.kv_cache.tiers.connector import ThreadedConnector
from twostroke.engine.kv_cache.tiers.entries import Entries
from twostroke.engine.kv_cache.tiers.folder import FolderTier
from twostroke.engine.kv_cache.tiers.host import HostTier
from twostroke.engine.loader.kv_namespace import kv_namespace
from twostroke.engine.runner.plan import Executor
from twostroke.engine.runner.runner import Runner


def open_tiers(settings: Settings, executor: Executor, wake: Callable[[], None]) -> list[TierConnector]:
    """The nearest first."""
    if not settings.kv_host_bytes and not settings.kv_store:
        return []
    namespace = kv_namespace(settings, executor.identity) if settings.kv_store else "own"
    if not isinstance(executor, MultiRankExecutor):
        assert isinstance(executor, Runner)
        return open_own_tiers(settings, executor, namespace, wake)
    tiers = {own.name: ShardedTier(own, executor) for own in open_own_tiers(settings, executor.runner, namespace, wake)}

    def on_result(rank: int, report: m.ShardResult) -> None:
        tiers[report.tier].on_report(rank, report)
        wake()

    executor.processes.on_result = on_result
    executor.processes.broadcast(m.OpenTiers(namespace))
    executor.processes.wait_until_ready()
    return list(tiers.values())


def open_own_tiers(settings: Settings, runner: Runner, namespace: str, wake: Callable[[], None]) -> list[TierConnector]:
    """One rank's."""
    tiers: list[Tier] = [HostTier(settings.kv_host_bytes // settings.tp)] if settings.kv_host_bytes else []
    if settings.kv_store:
        tiers.append(_open_store(settings.kv_store, settings.kv_store_bytes))
    page_bytes, pinned = list(map(width_of, runner.page_map.whole[:-1])), runner.kernels.device.type != "cpu"
    entries = [Entries(tier, namespace, page_bytes, pinned=pinned) for tier in tiers]
    return [ThreadedConnector(each, runner.kernels, wake) for each in entries]


def _open_store(place: str, most_bytes: int) -> Tier:
    if Path(place).is_absolute():
        try:
            return FolderTier(Path(place), most_bytes)
        except OSError as error:
            raise UserError(f"--kv-store: cannot use the folder {place}: {error.strerror}") from None
    from twostroke.engine.kv_cache.tiers.server import ServerTier  # its client takes a while to import

    try:
        return ServerTier(place)
    except (ValueError, TypeError):
        raise UserError("--kv-store: the Redis client does not take the options after this URL's ?") from None


def submit_own(tier: TierConnector, payloads: Payloads, order: m.ShardOrder, packed: Tensor | None) -> None:
    """Every rank calls this for a save, since it puts the pages together."""
    whole = None if packed is None else payloads.to_keepers(order.packed, packed, order.holder)
    if order.order:
        tier.submit(order.order, whole)


@dataclass(frozen=True, slots=True)
class _Pending:
    keepers: list[int]  # by key
    ranks: list[int]  # that will answer


class ShardedTier:
    """Each rank answers its parts of the orders in turn."""

    def __init__(self, own: TierConnector, executor: MultiRankExecutor) -> None:
        self.name, self._own, self._executor, self._size = own.name, own, executor, executor.ranks.size
        self._held_bytes = [0] * self._size
        # By whether they write. With each rank's result comes its payload, or the ticket of that.
        self._pending = {writes: deque[_Pending]() for writes in (False, True)}
        self._answers = {
            writes: [deque[tuple[TierResult, Tensor | int | None]]() for _ in range(self._size)]
            for writes in (False, True)
        }

    def submit(self, order: TierOrder, payload: Tensor | None = None) -> None:
        keepers = [keeper_of(key, self._size) for key in order.keys]
        ranks = sorted(set(keepers) or range(self._size))
        location = Location({}) if payload is None else self._executor.tickets.of(payload)
        self._pending[order.writes].append(_Pending(keepers, ranks))
        for rank in reversed(ranks if payload is None else range(self._size)):  # this one last, as it may wait
            own = _own_part(order, [keeper == rank for keeper in keepers]) if rank in ranks else None
            packed = [] if payload is None else order.keys
            part = m.ShardOrder(self.name, own, packed, location.tickets.get(rank), location.holder)
            if rank:
                self._executor.processes.send(rank, part)
            else:
                submit_own(self._own, self._executor.payloads, part, payload)

    def on_report(self, rank: int, report: m.ShardResult) -> None:
        """Any thread may call it."""
        self._answers[report.result.wrote][rank].append((report.result, report.ticket))

    def poll(self) -> list[tuple[TierResult, Tensor | None]]:
        self._executor.tickets.release()
        for result, payload in self._own.poll():
            self._answers[result.wrote][0].append((result, payload))
        whole = []
        for writes, pending in self._pending.items():
            answers = self._answers[writes]
            while pending and all(answers[rank] for rank in pending[0].ranks):
                oldest = pending.popleft()
                own = {rank: answers[rank].popleft() for rank in oldest.ranks}
                result = self._join(writes, oldest.keepers, {rank: result for rank, (result, _) in own.items()})
                whole.append((result, self._payload(oldest.keepers, {rank: kept for rank, (_, kept) in own.items()})))
        return whole

    def _join(self, wrote: bool, keepers: list[int], results: dict[int, TierResult]) -> TierResult:
        found = {rank: iter(result.found) for rank, result in results.items()}
        whole = TierResult(wrote, [next(found[keeper]) for keeper in keepers])
        for rank, result in results.items():
            whole.seconds, whole.error = max(whole.seconds, result.seconds), whole.error or result.error
            whole.size += result.size
            whole.damaged += result.damaged
            whole.evictions += result.evictions
            whole.evicted += result.evicted
            if result.held_bytes is not None:
                self._held_bytes[rank], largest = result.held_bytes, max(whole.held_bytes or 0, result.held_bytes)
                whole.held_bytes = largest if self.name in SHARED_TIERS else sum(self._held_bytes)
        return whole

    def _payload(self, keepers: list[int], kept: dict[int, Tensor | int | None]) -> Tensor | None:
        """None unless every rank has its part. Those that do let go of it then."""
        own, tickets = kept.get(0), {rank: each for rank, each in kept.items() if isinstance(each, int)}
        payload = own if isinstance(own, Tensor) else self._executor.payloads.empty()
        self._executor.tickets.tie(payload, Location(tickets, keepers=keepers))
        return None if any(each is None for each in kept.values()) else payload


def _own_part(order: TierOrder, own: list[bool]) -> TierOrder:
    return replace(order, keys=list(compress(order.keys, own)), stamps=list(compress(order.stamps, own)))
