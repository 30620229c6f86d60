"""The real state machines of every role, joined by a network that loses, delays and repeats, on a simulated clock."""

import heapq
import itertools
import random
import zlib
from dataclasses import dataclass, field

from twostroke.cluster import messages as m
from twostroke.cluster import wire
from twostroke.cluster.kv_transfer.connector import Arrived, Broken, Delivered
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.cluster.settings import Settings
from twostroke.decode.worker import DecodeWork
from twostroke.detokenizer.worker import DetokenizerWork
from twostroke.engine import events
from twostroke.prefill.worker import PrefillWork
from twostroke.router.core.coordinator import Coordinator
from twostroke.router.core.metrics import Metrics

STEP = 0.05  # seconds
CHUNK = 2 * PAGE_TOKENS
POISON = 9999  # a prompt that starts with it kills whoever computes it


def next_token(history, seed):
    """A model whose token depends on all before it, so that a misplaced page changes the text."""
    return 3 + zlib.crc32(repr((seed, history)).encode()) % 256


def expected_output(prompt, params):
    tokens = list(prompt)
    for _ in range(params.max_tokens):
        tokens.append(next_token(tokens, params.seed))
    return tokens[len(prompt) :]


class Crash(Exception):
    pass


@dataclass
class Sequence:
    tokens: list
    prompt_length: int
    params: object
    arrival: float
    remote: bool = False
    exported: int | None = None
    kv: list = field(default_factory=list)
    pages: int = 0


class ToyEngine:
    """Engine's interface over a pool of counted pages. A token's "KV" is the token."""

    compiling = False

    def __init__(self, pages, rng):
        self.total = self.free = pages
        self.rng = rng
        self.sequences = {}
        self.counters = events.Counters()

    def add(self, key, prompt, params, output=(), *, arrival, handoff_from=None):
        self.sequences[key] = Sequence([*prompt, *output], len(prompt), params, arrival, exported=handoff_from)

    def reserve(self, key, prompt, params, output=(), *, arrival):
        self.sequences[key] = Sequence([*prompt, *output], len(prompt), params, arrival, remote=True)

    def prefill_here(self, key):
        self.sequences[key].remote = False

    def cancel(self, key):
        if sequence := self.sequences.pop(key, None):
            self.free += sequence.pages

    def receive(self, key, first_page, page_count, payload, first_token):
        sequence = self.sequences.get(key)
        if not sequence or not sequence.remote or first_page * PAGE_TOKENS != len(sequence.kv):
            return False
        sequence.kv += payload
        if first_token is not None:
            sequence.tokens.append(first_token)
            sequence.remote = False
        return True

    @property
    def idle(self):
        return not self.sequences

    def admit(self):
        happened = []
        for key, sequence in self._oldest_first():
            if not sequence.pages:
                if (needed := len(sequence.tokens) // PAGE_TOKENS + 1) > self.free:
                    break
                sequence.pages, self.free = needed, self.free - needed
                happened += [events.Reserved(key, 0)] * sequence.remote
        return happened

    def step(self):
        happened = self.admit()
        for key, sequence in self._oldest_first():
            if key in self.sequences and sequence.pages and not sequence.remote:
                happened += self._advance(key, sequence)
        return happened

    def _oldest_first(self):
        return sorted(self.sequences.items(), key=lambda item: (item[1].arrival, item[0]))

    def _advance(self, key, sequence):
        if sequence.tokens[0] == POISON:
            raise Crash
        happened, start = [], len(sequence.kv)
        while sequence.pages * PAGE_TOKENS < len(sequence.tokens) + 3 * (sequence.exported is None):
            if self.free:
                sequence.pages, self.free = sequence.pages + 1, self.free - 1
                continue
            youngest = [key for key, other in self._oldest_first() if other.pages][-1]
            self.cancel(youngest)
            happened.append(events.Preempted(youngest))
            if youngest == key:
                return happened
        sequence.kv += sequence.tokens[start : start + CHUNK]
        payload, run = sequence.kv[start:], []
        if len(sequence.kv) == len(sequence.tokens):
            position = len(sequence.tokens) - sequence.prompt_length
            left = sequence.params.max_tokens - position
            for _ in range(min(self.rng.randint(1, 3) if sequence.exported is None else 1, left)):
                run.append(next_token(sequence.kv + run, sequence.params.seed))
            sequence.tokens += run
            sequence.kv += run[:-1]
            happened.append(events.Output(key, position, run, "length" if len(run) == left else None))
            if len(run) == left:
                self.cancel(key)
                return happened
        if sequence.exported is not None:
            happened.append(events.Handoff(key, start // PAGE_TOKENS, 2, payload, run[0] if run else None))
            if run:
                self.cancel(key)
        return happened


class Node:
    """A member: the real `Work`, with this as its loop, outbox and links."""

    def __init__(self, world, role, name):
        self.world, self.role, self.name = world, role, name
        self.frozen_until = self.pinged_at = -10.0
        self.inbox, self.link_events, self.leaving = [], [], False
        self.engine = ToyEngine(world.pages, world.rng)
        if role == "detokenizer":
            self.work = DetokenizerWork(world.vocabulary, self)
        else:
            self.work = {"prefill": PrefillWork, "decode": DecodeWork}[role](self.engine, self, self)

    def to_router(self, message):
        self.world.post(lambda got: self.world.coordinator.handle(self.name, got, self.world.now), message)

    def to_detokenizer(self, address, tokens):
        self.world.send(address, tokens)

    def send(self, peer, parcel):
        receiver = self.world.nodes.get(peer[0])
        if receiver is None or self.world.rng.random() < self.world.loss:
            self.link_events.append(Broken(parcel.key))
            return
        self.link_events.append(Delivered(parcel.key, 1, parcel.first_token is not None))
        self.world.post(receiver.link_events.append, Arrived(parcel), on_wire=False)

    def events(self):
        happened, self.link_events[:] = list(self.link_events), []
        return happened

    def forget(self, key):
        pass

    def abandon(self, peers):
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

    def __init__(self, vocabulary, seed=0, prefill=2, decode=2, detokenizer=1, pages=10_000, **settings):
        self.vocabulary, self.rng, self.pages = vocabulary, random.Random(seed), pages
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
