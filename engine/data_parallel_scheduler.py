"""Under data-parallel attention each rank has a scheduler of its own. This places requests, and joins their steps."""

from twostroke.cluster.pages import pages_for
from twostroke.engine.draft_policy import DraftPolicy
from twostroke.engine.kv_cache.manager import KVCacheManager
from twostroke.engine.kv_cache.tiers.tiered_cache import TieredCache
from twostroke.engine.request import Request
from twostroke.engine.runner.plan import Executor
from twostroke.engine.scheduler import ScheduledBatch, Scheduler, schedule_together

# What a token of a rank's requests counts against it, where a token that the newcomer would lack there counts 1.
LOAD_WEIGHT = 0.25


class DataParallelScheduler:
    """It stands in for a `Scheduler`. A request stays on the rank where it is queued."""

    def __init__(self, executor: Executor, cache: KVCacheManager, policy: DraftPolicy | None) -> None:
        self._cache, self._policy = cache, policy
        self._replicas = [Scheduler(executor, cache, policy, replica) for replica in range(cache.layout.replicas)]
        first = self._replicas[0]
        self.max_length, self.slots = first.max_length, sum(each.slots for each in self._replicas)
        self.admitted, self.preempted = first.admitted, first.preempted
        for each in self._replicas:
            each.admitted, each.preempted = self.admitted, self.preempted

    @property
    def waiting(self) -> list[Request]:
        return [request for each in self._replicas for request in each.waiting]

    @property
    def running(self) -> list[Request]:
        return [request for each in self._replicas for request in each.running]

    @property
    def more_to_admit(self) -> bool:
        return any(each.more_to_admit for each in self._replicas)

    @property
    def tiers(self) -> TieredCache | None:
        return self._replicas[0].tiers

    @tiers.setter
    def tiers(self, tiers: TieredCache | None) -> None:
        for each in self._replicas:
            each.tiers = tiers

    def schedule(self) -> ScheduledBatch | None:
        return schedule_together(self._replicas, self._policy)

    def enqueue(self, request: Request) -> None:
        usable = [replica for replica, each in enumerate(self._replicas) if each.slots]
        request.kv.replica = min(usable, key=lambda replica: self._cost(request, replica))
        self._replicas[request.kv.replica].enqueue(request)

    def remove(self, request: Request) -> None:
        self._replicas[request.kv.replica].remove(request)

    def poll_tiers(self) -> bool:
        assert self.tiers is not None
        news = self.tiers.poll()
        for each in self._replicas:
            each.follow_tiers(self.tiers, news)
        self.tiers.save()
        return news

    def admit(self) -> None:
        for each in self._replicas:
            each.admit()

    def start_decode(self, request: Request) -> None:
        self._replicas[request.kv.replica].start_decode(request)

    def _cost(self, request: Request, replica: int) -> tuple[bool, float]:
        """Whether it would have to wait there; then what it would lack there, against the rank's load."""
        scheduler, kv, length = self._replicas[replica], request.kv, len(request.tokens)
        others = scheduler.running + scheduler.waiting
        kv.replica = replica
        has_sibling = request.job.parent and any(other.job.parent == request.job.parent for other in others)
        lacking = length - (request.prompt_length if has_sibling else self._cache.match(kv, request.tokens))
        needed = pages_for(lacking + sum(len(other.tokens) for other in scheduler.waiting))
        waits = len(others) >= scheduler.slots or needed > self._cache.pools_of(kv)[0].available
        return waits, lacking + LOAD_WEIGHT * sum(len(other.tokens) for other in others)
