"""What a router knows of the other routers, and tells them. It has no socket and no clock.

No request depends on any of it. It lets members find every router, makes /cluster and /metrics whole, and says who
takes new connections while one starts or leaves.
"""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from twostroke.cluster import messages as m
from twostroke.router.core.membership import Membership
from twostroke.router.core.metrics import Metrics

log = logging.getLogger(__name__)

HISTORY_TICKS = 30  # between two whole histories, which make good a lost one
FORGET_SECONDS = 30.0  # after which an address that nobody names is given up


class Outside(Protocol):
    def send(self, member: str, message: m.Message) -> None: ...

    def send_to_router(self, address: str, message: m.Message) -> None: ...

    def usage(self) -> m.RouterUsage:
        """This router's own."""

    def on_standing(self) -> None:
        """This router or another has come, gone, or changed its state."""


@dataclass(eq=False)
class Peer:
    report: m.RouterReport
    connection: str  # on which that came
    heard_at: float
    connections: int  # of HTTP clients
    asked: int = 0  # its latest survey

    @property
    def info(self) -> m.RouterInfo:
        return self.report.router


class Peers:
    def __init__(
        self,
        own: m.RouterInfo,
        listed: Iterable[str],
        timeout: float,
        membership: Membership,
        metrics: Metrics,
        outside: Outside,
    ) -> None:
        self.own = own
        self.state: m.RouterState = "starting"
        self.peers: dict[str, Peer] = {}
        self._listed = [address for address in listed if address != own.address]
        self._named: dict[str, float] = {}  # addresses, with when a router was last said to be there
        self._timeout = timeout
        self._membership, self._metrics, self._outside = membership, metrics, outside
        self._serial = self._survey = self._ticks = 0
        self._ticked_at: float | None = None
        self._servable_since = math.inf
        self._told: tuple[m.RouterState, bool] = (self.state, False)
        self._told_connections = 0

    @property
    def addresses(self) -> list[str]:
        """Where the reports go."""
        return list(dict.fromkeys([*self._listed, *self._named]))

    @property
    def siblings(self) -> list[Peer]:
        """Those that take connections from the same listening socket."""
        return [peer for peer in self.peers.values() if self.own.listener and peer.info.listener == self.own.listener]

    @property
    def accepts(self) -> bool:
        """Whether to take new connections: not while a sibling would serve them better."""
        own = _fitness(self.state, self._membership.missing_role is None)
        return all(_fitness(peer.report.state, peer.report.servable) <= own for peer in self.siblings)

    @property
    def place(self) -> tuple[int, int]:
        """This router's index among those that stay, and their number."""
        others = [router for router, peer in self.peers.items() if peer.report.state != "leaving"]
        return sum(router < self.own.id for router in others), len(others) + 1

    def directory(self) -> m.Routers:
        return m.Routers({info.id: info.address for info in (self.own, *(peer.info for peer in self.peers.values()))})

    def has_member(self, member: str) -> bool:
        return any(member in peer.report.members for peer in self.peers.values())

    def leave(self, now: float) -> None:
        self.state = "leaving"
        self.refresh(now)

    def refresh(self, now: float) -> None:
        """Call when the members have changed."""
        servable = self._membership.missing_role is None
        self._servable_since = min(self._servable_since, now) if servable else math.inf
        if self.state == "starting" and servable:
            known = self._membership.members.keys()
            complete = all(peer.report.members.keys() <= known for peer in self.peers.values())
            if complete or now - self._servable_since > self._timeout:
                self.state = "ready"
        if self._told != (self.state, servable):
            self._told = self.state, servable
            self.report()
            self._outside.on_standing()

    def survey(self) -> int:
        """Ask all routers to report now. Returns the number for `has_answers`."""
        self._survey += 1
        self.report(with_process=True)
        return self._survey

    def has_answers(self, survey: int, now: float) -> bool:
        """One that has been quiet for a while is not waited for."""
        awaited = (peer for peer in self.peers.values() if now - peer.heard_at < self._timeout / 2)
        return all(peer.report.answers.get(self.own.id, 0) >= survey for peer in awaited)

    def report(self, addresses: Iterable[str] | None = None, with_process: bool = False) -> None:
        if not (addresses := self.addresses if addresses is None else list(addresses)):
            return
        self._serial += 1
        report = m.RouterReport(
            self.own,
            self._serial,
            self._membership.fingerprint(),
            self.state,
            self._membership.missing_role is None,
            self._outside.usage(),
            members={member.id: len(member.requests) for member in self._membership.members.values()},
            routers=self.directory().addresses,
            figures=self._metrics.figures(with_process),
            survey=self._survey,
            answers={router: peer.asked for router, peer in self.peers.items() if peer.asked},
        )
        for address in addresses:
            self._outside.send_to_router(address, report)

    def count_connections(self, connections: int) -> bool:
        """Keep the siblings informed. True if one of them has clearly fewer, and should have the next."""
        siblings, margin = [peer for peer in self.siblings if peer.report.state == self.state], connections // 8
        if abs(connections - self._told_connections) > margin:
            self._told_connections = connections
            for peer in siblings:
                self._outside.send_to_router(peer.info.address, m.Connections(self.own.id, connections))
        return any(peer.connections + margin < connections for peer in siblings)

    def handle(self, connection: str, message: m.Message, now: float) -> None:
        match message:
            case m.RouterReport() if message.router.id != self.own.id:
                self._on_report(connection, message, now)
            case m.Routers():
                self._learn(message.addresses, now)
            case m.History():
                self._metrics.ledger.take(message)
            case m.Connections() if peer := self.peers.get(message.router):
                peer.connections = message.count

    def tick(self, now: float) -> None:
        """Call once a beat."""
        held_up = self._ticked_at is not None and now - self._ticked_at > self._timeout / 2
        self._ticked_at, self._ticks = now, self._ticks + 1
        for peer in list(self.peers.values()):
            if held_up:
                peer.heard_at = now
            elif now - peer.heard_at > self._timeout:
                self._remove(peer, "has fallen silent")
        if self.peers:  # alone, any address may be the way back
            self._named = {address: at for address, at in self._named.items() if now - at < FORGET_SECONDS}
            self._tell_members()
        self.refresh(now)
        self.report()
        self._share_history()

    def lose(self, connection: str) -> None:
        for peer in [peer for peer in self.peers.values() if peer.connection == connection]:
            self._named.pop(peer.info.address, None)  # if it lives, it will connect again
            self._remove(peer, "is gone")

    def _on_report(self, connection: str, report: m.RouterReport, now: float) -> None:
        info, peer = report.router, self.peers.get(report.router.id)
        if peer is not None and report.serial <= peer.report.serial:
            return
        if peer is None and (reason := self._membership.router_check(report)):
            log.error("refused the router %s at %s: %s", info.id, info.address, reason)
            self._outside.send(connection, m.Refused(reason))
            return
        before = peer and (peer.report.state, peer.report.servable)
        asked = peer.asked if peer else 0
        self.peers[info.id] = Peer(report, connection, now, report.usage.connections, report.survey)
        self._membership.elsewhere[info.id] = report.fingerprint
        self._metrics.take_figures(info.id, report.figures)
        self._learn(report.routers, now)
        if peer is None:
            log.info("the router %s (pid %d on %s) joined", info.id, info.pid, info.host)
            self._metrics.joined(info.id, "router")
            self._outside.send_to_router(info.address, self._metrics.ledger.history())
            self._tell_members()
        if report.survey > asked:
            self.report(with_process=True)  # to all, so that a counter which has been shown outlives the one who asked
        elif peer is None:
            self.report([info.address])
        self.refresh(now)
        if before != (report.state, report.servable):
            self._outside.on_standing()

    def _learn(self, routers: dict[str, str], now: float) -> None:
        named = [address for address in routers.values() if address != self.own.address]
        new = [address for address in named if address not in self._named]
        self._named |= dict.fromkeys(named, now)
        self.report(new)

    def _remove(self, peer: Peer, fate: str) -> None:
        del self.peers[peer.info.id], self._membership.elsewhere[peer.info.id]
        if peer.report.state == "leaving":
            log.info("the router %s left", peer.info.id)
        else:
            log.warning("the router %s (pid %d) %s", peer.info.id, peer.info.pid, fate)
        self._metrics.ended(peer.info.id, "router", lost=peer.report.state != "leaving")
        self._outside.on_standing()

    def _tell_members(self) -> None:
        directory = self.directory()
        for member in self._membership.members:
            self._outside.send(member, directory)

    def _share_history(self) -> None:
        peers = list(self.peers.values())
        living = {self.own.id, *self.peers, *self._membership.members}.union(*(peer.report.members for peer in peers))
        if news := self._metrics.ledger.tick(living, folds=all(self.own.id < router for router in self.peers)):
            for peer in peers:
                self._outside.send_to_router(peer.info.address, news)
        if peers and self._ticks % HISTORY_TICKS == 0:
            peer = peers[self._ticks // HISTORY_TICKS % len(peers)]
            self._outside.send_to_router(peer.info.address, self._metrics.ledger.history())


def _fitness(state: m.RouterState, servable: bool) -> int:
    return 0 if state == "leaving" else 2 if state == "ready" and servable else 1
