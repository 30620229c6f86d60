"""The real state machines of every role, joined by a network that loses, delays and repeats, on a simulated clock."""

import heapq
import itertools
import random

from tests.support import fake_runner
from twostroke.cluster import messages as m
from twostroke.cluster import wire
from twostroke.cluster.draft_schedule import parse_draft_length
from twostroke.cluster.kv_transfer.connector import Broken, Received, Sent
from twostroke.cluster.settings import Settings
from twostroke.decode.speculation.fixed import FixedLengths
from twostroke.decode.worker import DecodeWorker
from twostroke.detokenizer.worker import DetokenizerWorker
from twostroke.engine.engine import Engine
from twostroke.golden.lookup import Golden
from twostroke.prefill.worker import PrefillWorker
from twostroke.router.core.coordinator import Coordinator
from twostroke.router.core.metrics import Metrics

STEP = 0.05  # seconds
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
        self.frozen_until = self.pinged_at = -10.0
        self.inbox, self.link_events, self.leaving = [], [], False
        runner = Runner(slots=64, rows=64, tokens=4000, pages=world.pages, model=world.model, alphabet=ALPHABET)
        self.engine = Engine(runner, FixedLengths(parse_draft_length("2"), Golden(), has_head=True))
        if role == "detokenizer":
            self.work = DetokenizerWorker(world.vocabulary, self)
        else:
            self.work = {"prefill": PrefillWorker, "decode": DecodeWorker}[role](self.engine, self, self)

    def to_router(self, message):
        self.world.post(lambda got: self.world.coordinator.handle(self.name, got, self.world.now), message)

    def to_detokenizer(self, address, tokens):
        self.world.send(address, tokens)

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
        self.to_router(m.Heartbeat(self.name, 0))
        if self.world.now - self.pinged_at > 2:
            join = m.Join(m.PROTOCOL, self.role, self.name, 1, "", m.Fingerprint({}), (self.name,), 10**6, 100)
            self.to_router(join)
        if self.leaving:
            self.to_router(m.Leaving())

    def turn(self):
        inbox, self.inbox = self.inbox, []
        for message in inbox:
            if isinstance(message, m.Dismissed) and self.leaving:
                self.world.kill(self.name)
                return
            self.work.handle(message)
            if isinstance(message, m.Ping):
                self.pinged_at = self.world.now
                self.to_router(m.Inventory(message.serial, self.work.held()))
        try:
            self.work.step()
        except Crash:
            self.world.kill(self.name)


class World:
    """Also the coordinator's `Outside`. A node that ends is replaced, unless `replace` is off."""

    def __init__(self, vocabulary, seed=0, prefill=2, decode=2, detokenizer=1, pages=1000, model="dense", **settings):
        self.vocabulary, self.rng, self.pages = vocabulary, random.Random(seed), pages
        self.model = model
        self.loss = self.repeat = self.delay = self.now = 0.0
        self.replace = True
        self.nodes, self.texts, self.errors, self.sent = {}, {}, {}, []
        self.metrics = Metrics("toy")
        self.coordinator = Coordinator(Settings(**settings), m.Fingerprint({}), self.metrics, self)
        self._due, self._order, self._steps = [], itertools.count(), 0
        for role, count in {"prefill": prefill, "decode": decode, "detokenizer": detokenizer}.items():
            for _ in range(count):
                self.start(role)
        self.run(0.2)

    def start(self, role):
        node = Node(self, role, f"{role}-{next(self._order)}")
        self.nodes[node.name] = node
        node.beat()
        return node

    def of_role(self, role):
        return [node for node in self.nodes.values() if node.role == role]

    def kill(self, name):
        role = self.nodes.pop(name).role
        self.later(STEP, lambda: self.coordinator.lose(name, self.now, crashed=True))
        if self.replace:
            self.later(self.rng.uniform(0.5, 3), lambda: self.start(role))

    def later(self, seconds, action):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action))

    def post(self, receiver, message, on_wire=True):
        for _ in range(1 + (self.rng.random() < self.repeat)):
            if self.rng.random() >= self.loss:
                copy = wire.decode(wire.encode([message]))[0] if on_wire else message
                delay = self.rng.uniform(0, 4) if self.rng.random() < self.delay else 0
                self.later(delay, lambda copy=copy: receiver(copy))

    def send(self, member, message):
        self.sent.append((member, message))
        if node := self.nodes.get(member):
            self.post(lambda got: node.inbox.append(got), message)

    def deliver(self, text):
        self.texts.setdefault(text.request, []).append(text)

    def fail(self, request, error):
        self.errors[request] = error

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
            beat = self._steps % round(1 / STEP) == 0
            while self._due and self._due[0][0] <= self.now:
                heapq.heappop(self._due)[2]()
            if beat:
                self.coordinator.tick(self.now)
            for node in list(self.nodes.values()):
                if node.frozen_until <= self.now:
                    if beat:
                        node.beat()
                    node.turn()

    def run_until_done(self, most=600):
        deadline = self.now + most
        while self.coordinator.journal:
            assert self.now < deadline, f"still open: {list(self.coordinator.journal.values())}"
            self.run(STEP)
