"""The real state machines of every role, joined by a network that loses, delays and repeats, on a simulated clock."""

import heapq
import itertools
import random
from collections import deque
from types import SimpleNamespace

from tests.support import fake_runner
from twostroke.cluster import messages as m
from twostroke.cluster import wire
from twostroke.cluster.draft_schedule import parse_draft_length
from twostroke.cluster.kv_transfer.connector import Broken, Received, Sent
from twostroke.cluster.pages import hash_seed
from twostroke.cluster.settings import Settings
from twostroke.cluster.switchboard import Switchboard
from twostroke.decode.speculation.fixed import FixedLengths
from twostroke.decode.worker import DecodeWorker
from twostroke.detokenizer.worker import DetokenizerWorker
from twostroke.engine.engine import Engine
from twostroke.golden.lookup import Golden
from twostroke.prefill.worker import PrefillWorker
from twostroke.router.core.coordinator import Coordinator
from twostroke.router.core.metrics import Metrics

STEP, BEAT = 0.05, 1.0  # seconds
ALPHABET = range(3, 259)
POISON = 1  # a prompt that starts with it kills whoever computes it


def expected_output(prompt, params):
    return fake_runner.expected_output(prompt, params, alphabet=ALPHABET)


class Crash(Exception):
    pass


class Runner(fake_runner.FakeRunner):
    def step(self, plan):
        if any(self.slots[entry.slot].tokens[0] == POISON for entry in plan.entries):
            raise Crash
        return super().step(plan)


class Node:
    """A member: its real state machine and engine, with this as its loop, outbox and KV connector."""

    capacity = 2000

    def __init__(self, world, role, name):
        self.world, self.role, self.name = world, role, name
        self.frozen_until = -10.0
        self.inbox, self.link_events, self.leaving = [], [], False
        runner = Runner(slots=64, rows=64, tokens=4000, pages=world.pages, model=world.model, alphabet=ALPHABET)
        policy = FixedLengths(parse_draft_length("2"), Golden(), has_head=True)
        self.engine = Engine(runner, policy, hash_seed=hash_seed(m.Fingerprint({})))
        if role == "detokenizer":
            self.work = DetokenizerWorker(world.vocabulary, self)
        else:
            self.work = {"prefill": PrefillWorker, "decode": DecodeWorker}[role](self.engine, self, self)
        join = m.Join(m.PROTOCOL, role, name, 1, "", m.Fingerprint({}), (name,), 10**6, 100)
        self.lines = set(world.listed)
        lines = SimpleNamespace(
            connect=self.lines.add,
            disconnect=self.lines.remove,
            is_connected=lambda address: world.router_at(address) is not None,
            send=lambda address, message: world.to_router(name, address, message),
        )
        self.switchboard = Switchboard(self.work, join, world.listed, BEAT, lines)

    def to_router(self, message):
        self.switchboard.to_router(message)

    def to_detokenizer(self, address, tokens):
        if node := self.world.nodes.get(address):
            self.world.post(lambda got: node.inbox.append((None, got)), tokens)

    def flush(self):
        pass

    def save(self, peer, chunk, payload):
        receiver = self.world.nodes.get(peer[0])
        if receiver is None or self.world.rng.random() < self.world.loss:
            self.link_events.append(Broken((chunk.request, chunk.attempt)))
            return
        self.link_events.append(Sent(chunk, len(payload)))
        self.world.post(receiver.link_events.append, Received(chunk, payload), on_wire=False)

    def poll(self):
        happened, self.link_events[:] = list(self.link_events), []
        return happened

    def cancel(self, key):
        pass

    def disconnect(self, peers):
        pass

    def beat(self):
        for address in self.switchboard.live:
            self.world.to_router(self.name, address, m.Heartbeat(self.name, 0))
        self.to_router(self.work.stats())

    def turn(self):
        inbox, self.inbox, board = self.inbox, [], self.switchboard
        for address, message in inbox:
            if address is None:
                self.work.handle(message)
            else:
                board.handle(address, message, self.world.now)
        board.leaving = self.leaving
        board.keep_in_touch(self.world.now)
        if self.leaving and not board.live:
            self.world.kill(self.name)
            return
        try:
            self.work.step()
        except Crash:
            self.world.kill(self.name)
        board.report_load()


class Router:
    """A real coordinator, with this as its `Outside`."""

    def __init__(self, world, name, address):
        self.world, self.name, self.address = world, name, address
        self.frozen_until, self.inbox = -10.0, deque()
        self.metrics = Metrics("toy", router=name)
        own = m.RouterInfo(name, address, name, protocol=m.PROTOCOL)
        self.coordinator = Coordinator(world.settings, own, m.Fingerprint({}), self.metrics, self, world.listed)

    def open(self, request):
        self.coordinator.open(request, self.world.now)

    def receive(self, action):
        self.inbox.append(action)
        self.turn()

    def turn(self):
        while self.inbox and self.frozen_until <= self.world.now and self.name in self.world.routers:
            self.inbox.popleft()(self.coordinator)

    def send(self, member, message):
        if self.name in self.world.routers:
            self.world.send(member, message, self)

    def send_to_router(self, address, message):
        self.world.to_router(self.name, address, message)

    def usage(self):
        return m.RouterUsage(len(self.coordinator.journal), len(self.coordinator.queued))

    def on_standing(self):
        pass

    def deliver(self, text):
        self.world.texts.setdefault(text.request, []).append(text)

    def fail(self, request, error):
        self.world.errors[request] = error


class World:
    """A node or router that ends is replaced, unless `replace` is off. `coordinator` is that of the oldest router.

    All processes are given the one address `listed`. As on a host, a router that starts takes it if it is free, and
    otherwise the oldest points the way there.
    """

    listed = ("listed",)

    def __init__(
        self, vocabulary, seed=0, prefill=2, decode=2, detokenizer=1, pages=1000, model="dense", routers=1, **settings
    ):
        self.vocabulary, self.rng, self.pages = vocabulary, random.Random(seed), pages
        self.model, self.settings = model, Settings(**settings)
        self.loss = self.repeat = self.delay = self.now = 0.0
        self.replace = True
        self.nodes, self.routers, self.texts, self.errors, self.sent = {}, {}, {}, {}, []
        self._due, self._order, self._steps = [], itertools.count(), 0
        self._router_numbers = itertools.count()
        for _ in range(routers):
            self.start_router()
        for role, count in {"prefill": prefill, "decode": decode, "detokenizer": detokenizer}.items():
            for _ in range(count):
                self.start(role)
        self.run(0.2 if routers == 1 else 0.5)

    @property
    def coordinator(self):
        return next(iter(self.routers.values())).coordinator

    @property
    def metrics(self):
        return next(iter(self.routers.values())).metrics

    def start(self, role):
        node = Node(self, role, f"{role}-{next(self._order)}")
        self.nodes[node.name] = node
        node.switchboard.keep_in_touch(self.now)
        return node

    def start_router(self, listed_if_free=True):
        name = f"router-{next(self._router_numbers)}"
        takes_listed = listed_if_free and not any(router.address == "listed" for router in self.routers.values())
        router = self.routers[name] = Router(self, name, "listed" if takes_listed else f"at-{name}")
        router.coordinator.peers.report()
        return router

    def router_at(self, address):
        routers = list(self.routers.values())
        found = next((router for router in routers if router.address == address), None)
        return found or (routers[0] if routers and address in self.listed else None)

    def of_role(self, role):
        return [node for node in self.nodes.values() if node.role == role]

    def kill(self, name):
        """Its connections close."""
        node = self.nodes.pop(name, None) or self.routers.pop(name)

        def notice(coordinator):
            coordinator.lose(name, self.now, crashed=True)
            coordinator.peers.lose(name)

        for router in self.routers.values():
            self.later(STEP, lambda router=router: router.receive(notice))
        if self.replace and isinstance(node, Router):
            self.later(self.rng.uniform(0.1, 3), lambda: self.start_router(self.rng.random() < 0.5))
        elif self.replace:
            self.later(self.rng.uniform(0.5, 3), lambda: self.start(node.role))

    def later(self, seconds, action):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action))

    def post(self, receiver, message, on_wire=True):
        for _ in range(1 + (self.rng.random() < self.repeat)):
            if self.rng.random() >= self.loss:
                copy = wire.decode(wire.encode([message]))[0] if on_wire else message
                delay = self.rng.uniform(0, 4) if self.rng.random() < self.delay else 0
                self.later(delay, lambda copy=copy: receiver(copy))

    def send(self, member, message, router):
        self.sent.append((member, message))
        if node := self.nodes.get(member):
            self.post(lambda got: node.inbox.append((router.address, got)), message)

    def to_router(self, sender, address, message):
        if (router := self.router_at(address)) is None:
            return
        if router.address == address:
            self.post(lambda got: router.receive(lambda own: own.handle(sender, got, self.now)), message)
        elif node := self.nodes.get(sender):
            self.post(lambda got: node.inbox.append((address, got)), router.coordinator.peers.directory())
        elif asker := self.routers.get(sender):
            directory = router.coordinator.peers.directory()
            self.post(lambda got: asker.receive(lambda own: own.peers.handle(address, got, self.now)), directory)

    def open(self, request):
        self.coordinator.open(request, self.now)

    def output(self, request):
        return [token for text in self.texts.get(request, []) for token in text.tokens]

    def restarts(self):
        return sum(isinstance(message, m.Admit) and message.job.attempt > 0 for _, message in self.sent)

    def run(self, seconds):
        for _ in range(round(seconds / STEP)):
            self._steps += 1
            self.now = self._steps * STEP
            beat = self._steps % round(BEAT / STEP) == 0
            while self._due and self._due[0][0] <= self.now:
                heapq.heappop(self._due)[2]()
            for router in self.routers.values():
                router.turn()
                if beat and router.frozen_until <= self.now:
                    router.coordinator.tick(self.now)
            for node in list(self.nodes.values()):
                if node.frozen_until <= self.now:
                    if beat:
                        node.beat()
                    node.turn()

    def run_until_done(self, most=600):
        deadline = self.now + most
        while entries := [entry for router in self.routers.values() for entry in router.coordinator.journal.values()]:
            assert self.now < deadline, f"still open: {entries}"
            self.run(STEP)
