"""A rank other than the first: it makes the first rank's calls on its own runner, link and tiers."""

import contextlib
import itertools
import threading

import torch
from torch import Tensor

from twostroke.cluster.kv_transfer.connector import Broken, Received, Sent, TierConnector
from twostroke.cluster.messages import TierName
from twostroke.cluster.network import Network
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import Ranks
from twostroke.engine.executor import messages as m
from twostroke.engine.executor.payloads import Payloads
from twostroke.engine.executor.pieces import PieceConnector
from twostroke.engine.executor.remote import Line
from twostroke.engine.executor.replica import Replica
from twostroke.engine.executor.slots import apply_to_slot
from twostroke.engine.executor.tiers import open_own_tiers, submit_own
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.engine.runner.batch import Shape
from twostroke.engine.runner.plan import Logits, Plan


class RankWorker:
    def __init__(self, settings: Settings, ranks: Ranks, channel: m.Channel | Line) -> None:
        self._settings, self._channel, self._ranks = settings, channel, ranks
        self._runner = load_runner(settings, self._ranks)
        self._payloads, self._replica = Payloads(self._runner, ranks), Replica(self._runner, ranks)
        self._kept: dict[int, Tensor] = {}  # payloads, by ticket
        self._held: dict[int, int] = {}  # the sizes of those that count against the link's cap
        self._tickets = itertools.count(-1, -1)  # the first rank numbers what it packs upwards
        self._reporting = threading.Lock()
        self._tiers: dict[TierName, TierConnector] = {}

    def handle(self, message: m.RankMessage) -> None:
        runner = self._runner
        match message:
            case m.Step(entries, drafting, depth, hooked):
                runner.step(Plan(entries, drafting, depth, after_sampling=self._take_tokens if hooked else None))
            case m.Propose(slots, depth):
                runner.propose(slots, depth)
            case m.ReplicaStep(m.Step(entries, drafting, depth, hooked), shape, dealt):
                hooks = (self._lend_logits, self._report_chosen) if hooked else (None, None)
                self._replica.step(Plan(entries, drafting, depth, *hooks), Shape(*shape), dealt)
            case m.ReplicaPropose(slots, depth, most):
                self._replica.propose(slots, depth, most)
            case m.ReplicaRead(slot, position, count):
                self._replica.read_tokens(slot, position, count)
            case m.OpenSlot() | m.MapPages() | m.RestoreState() | m.WriteTokens() | m.CatchUp():
                apply_to_slot(runner, message)
            case m.Pack():
                self._kept[message.ticket] = self._payloads.pack(message.pages, message.slot)
            case m.Unpack():
                self._payloads.unpack(message.pages, message.slot, self._kept[message.ticket])
                self._make_room(message.ticket)
            case m.UnpackKept():
                self._payloads.from_keepers(message.pages, message.keepers, self._find(message.ticket), message.holder)
            case m.Release(ticket):
                del self._kept[ticket]
                self._make_room(ticket)
            case m.OpenConnector():
                self._link = PieceConnector(self._settings, runner, Network(self._settings), self._report)
                self._channel.send(m.Ready(*self._link.addresses))
            case m.Save(peer, chunk, ticket):
                self._link.save(peer, chunk, self._kept[ticket])
            case m.CancelTransfer(key):
                with self._reporting:
                    self._link.cancel(key)
            case m.Disconnect(peers):
                self._link.disconnect(peers)
            case m.OpenTiers(namespace):
                tiers = open_own_tiers(self._settings, runner, namespace, self._report_results)
                self._tiers = {tier.name: tier for tier in tiers}
                self._channel.send(m.Ready())
            case m.ShardOrder():
                packed = self._find(message.ticket) if message.packed else None
                submit_own(self._tiers[message.tier], self._payloads, message, packed)
            case _:
                raise ValueError(f"a rank does not expect {type(message).__name__}")

    def _take_tokens(self, logits: Logits) -> None:
        self._ranks.broadcast(logits.chosen)

    def _lend_logits(self, logits: Logits) -> None:
        self._replica.lend_logits(logits)
        self._replica.take_back_logits(logits)

    def _report_chosen(self, logits: Logits) -> None:
        self._replica.report_chosen(logits)

    def _report(self) -> None:
        """Each link's thread calls this. Events must stay in order, and pieces be joined on the steps' stream."""
        device = self._runner.kernels.device
        steps = torch.cuda.stream(torch.cuda.default_stream(device)) if device.type == "cuda" else None
        with self._reporting, steps or contextlib.nullcontext():
            for event in self._link.poll():
                match event:
                    case Received(chunk, payload):
                        self._channel.send(m.ShardReceived(chunk, self._take_in(payload)))
                    case Sent(chunk, size):
                        self._channel.send(m.ShardSent(chunk, size))
                    case Broken(key):
                        self._channel.send(m.ShardBroken(key))

    def _report_results(self) -> None:
        with self._reporting:
            for name, tier in self._tiers.items():
                for result, payload in tier.poll():
                    self._channel.send(m.ShardResult(name, result, None if payload is None else self._keep(payload)))

    def _take_in(self, payload: Tensor) -> int:
        """Under tensor parallelism the first rank's link holds the sender up, and a second limit could deadlock."""
        ticket = self._keep(payload)
        if self._ranks.layout.dp_attention:
            self._held[ticket] = len(payload)
            self._link.hold(len(payload))
        return ticket

    def _make_room(self, ticket: int) -> None:
        if size := self._held.pop(ticket, 0):
            self._link.hold(-size)

    def _keep(self, payload: Tensor) -> int:
        ticket = next(self._tickets)
        self._kept[ticket] = payload
        return ticket

    def _find(self, ticket: int | None) -> Tensor:
        return self._payloads.empty() if ticket is None else self._kept[ticket]
