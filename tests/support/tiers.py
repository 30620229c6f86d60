"""Workers with KV tiers, for tests: on a simulated clock with faults, or with the real threads. And a Redis server."""

import contextlib
import signal
import socket
import subprocess
from collections import deque
from types import SimpleNamespace

import redis

from tests.support.clusters import wait_for
from tests.support.engines import Pair
from tests.support.programs import require
from twostroke.cluster.kv_transfer.tier_orders import TierResult
from twostroke.cluster.messages import Job
from twostroke.engine.kv_cache.tiers.entries import Entries
from twostroke.engine.kv_cache.tiers.tiered_cache import TieredCache


class StepwiseConnector:
    """The real entries in a real tier, but an order is carried out only if `ready()`, and fails if `fails()`."""

    def __init__(self, tier, name, layout):
        sizes = [group.page_bytes for group in layout.groups]
        self.name, self.entries = name, Entries(tier, "test", sizes, pinned=False)
        self.ready, self.fails = lambda order: True, lambda order: False
        self.queues, self.orders = {False: deque(), True: deque()}, []

    def submit(self, order, payload=None):
        self.orders.append(order)
        self.queues[order.writes].append((order, payload))

    def poll(self):
        results = []
        for queue in self.queues.values():
            while queue and self.ready(queue[0][0]):
                order, payload = queue.popleft()
                if self.fails(order):
                    results.append((TierResult(order.writes, [False] * len(order.keys), error="planted"), None))
                else:
                    results.append(self.entries.carry_out(order, None if payload is None else payload.numpy))
        return results


class TieredPair(Pair):
    """`tiers_of(engine)` gives a worker's `TieredCache`."""

    def __init__(self, decode, prefill, tiers_of, capacity=2**27):
        super().__init__(decode, prefill, capacity)
        self.workers = [type(old)(old.engine, old.connector, old.outbox, tiers_of(old.engine)) for old in self.workers]
        self.decode, self.prefill = (*self.workers, None)[:2]
        self.served = 0

    @property
    def busy(self):
        return super().busy or self.total("pending_pages") > 0

    def total(self, figure, tier=None):
        stats = (item for worker in self.workers for item in worker.tiers.stats.items())
        return sum(getattr(each, figure) for name, each in stats if tier in (None, name))

    @property
    def computed(self):
        return sum(worker.engine.counters.prompt_tokens_computed for worker in self.workers)

    def serve(self, prompt, params, **fields):
        self.served += 1
        self.open(Job(str(self.served), prompt, params, **fields))
        return self.finish()[-1]


class SimulatedPair(TieredPair):
    """`tiers_for()` gives a worker's tiers by name. Each step takes `tick` seconds."""

    def __init__(self, decode, prefill, tiers_for, in_flight=2**20, capacity=2**27):
        self.now, self.tick, self.connectors = 0.0, 0.001, []

        def tiers_of(engine):
            own = [StepwiseConnector(tier, name, engine.cache.layout) for name, tier in tiers_for().items()]
            self.connectors += own
            tiers = TieredCache(engine.cache, engine.executor, own, in_flight, lambda: self.now)
            tiers.loader.timed = lambda tokens, seconds: None  # so that a token always costs the same
            return tiers

        super().__init__(decode, prefill, tiers_of, capacity)

    def step(self):
        self.now += self.tick
        super().step()


@contextlib.contextmanager
def redis_server(folder, *options, port=None):
    """On loopback. Gives its `url`, `port`, `process` and a `client`."""
    program = require("redis-server", "valkey-server")
    if port is None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
    password = "hunter2-of-the-store"
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", password, *options]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        url = f"redis://:{password}@127.0.0.1:{port}"
        client = redis.Redis.from_url(url, retry=None)

        def answers():
            assert process.poll() is None, "the server ended"
            with contextlib.suppress(redis.ConnectionError):
                return client.ping()

        try:
            wait_for(answers, "the Redis server", interval=0.01)
            yield SimpleNamespace(url=url, port=port, password=password, process=process, client=client)
        finally:
            client.close()
            process.terminate()
            process.send_signal(signal.SIGCONT)  # it may have been frozen
