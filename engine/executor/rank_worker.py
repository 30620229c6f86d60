"""A rank other than the first: it repeats the first rank's calls on its own runner and link."""

import itertools
import threading

from torch import Tensor

from twostroke.cluster.kv_transfer.connector import Broken, Received, Sent
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import init_group
from twostroke.engine.executor import messages as m
from twostroke.engine.executor.connector import open_link
from twostroke.engine.loader.runner_loader import load_runner, uses_gpu
from twostroke.engine.runner.plan import Logits, Plan


class RankWorker:
    def __init__(self, settings: Settings, rank: int, store: str, channel: m.Channel) -> None:
        self._settings, self._channel = settings, channel
        self._ranks = init_group(settings, rank, store, uses_gpu(settings))
        self._runner = load_runner(settings, self._ranks)
        self._payloads: dict[int, Tensor] = {}  # by ticket
        self._tickets = itertools.count(-1, -1)  # the first rank numbers what it packs upwards
        self._reporting = threading.Lock()

    def handle(self, message: m.RankMessage) -> None:
        runner = self._runner
        match message:
            case m.Step(entries, drafting, depth, hooked):
                runner.step(Plan(entries, drafting, depth, after_sampling=self._take_tokens if hooked else None))
            case m.Propose(slots, depth):
                runner.propose(slots, depth)
            case m.OpenSlot(slot, tokens, sampling, length, write_from):
                runner.open(slot, tokens, sampling, length, write_from)
            case m.MapPages(slot, group, first, pages):
                runner.map_pages(slot, group, first, pages)
            case m.RestoreState(slot, group, page):
                runner.restore_state(slot, group, page)
            case m.WriteTokens(slot, position, tokens):
                runner.write_tokens(slot, position, tokens)
            case m.Pack():
                self._payloads[message.ticket] = runner.pack(message.pages, message.slot)
            case m.Unpack():
                runner.unpack(message.pages, message.slot, self._payloads[message.ticket])
            case m.Release(ticket):
                del self._payloads[ticket]
            case m.OpenConnector():
                self._link = open_link(self._settings, runner, Network(self._settings), self._report)
                self._channel.send(m.Ready(*self._link.addresses))
            case m.Save(peer, chunk, ticket):
                self._link.save((peer,), chunk, self._payloads[ticket])
            case m.CancelTransfer(key):
                self._link.cancel(key)
            case m.Disconnect(peers):
                self._link.disconnect(peers)
            case _:
                raise ValueError(f"a rank does not expect {type(message).__name__}")

    def _take_tokens(self, logits: Logits) -> None:
        self._ranks.broadcast(logits.chosen)

    def _report(self) -> None:
        with self._reporting:  # each link's thread calls this, and events must stay in order
            for event in self._link.poll():
                match event:
                    case Received(chunk, payload):
                        ticket = next(self._tickets)
                        self._payloads[ticket] = payload
                        self._channel.send(m.ShardReceived(chunk, ticket))
                    case Sent(chunk, size):
                        self._channel.send(m.ShardSent(chunk, size))
                    case Broken(key):
                        self._channel.send(m.ShardBroken(key))
