"""The router's list of members: who may join, and who has fallen silent."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from twostroke.cluster.messages import PROTOCOL, Fingerprint, Join, Load, Role, RouterReport, Stats

log = logging.getLogger(__name__)

GONE_PINGS = 10  # how many pings name a lost member's addresses


@dataclass(eq=False)
class Member:
    id: str
    join: Join
    heard_at: float
    answered: int  # the serial of the last ping that it answered
    leaving: bool = False
    busy_seconds: int = 0
    requests: set[str] = field(default_factory=set)
    stats: Stats = field(default_factory=lambda: Stats({}, {}))
    others: Load = field(default_factory=Load)  # what it holds for the other routers

    @property
    def load(self) -> int:
        return len(self.requests) + self.others.requests

    @property
    def role(self) -> Role:
        return self.join.role


class Membership:
    def __init__(self, own: Fingerprint, timeout: float) -> None:
        self.members: dict[str, Member] = {}
        self.elsewhere: dict[str, Fingerprint] = {}  # of the other routers, by id
        self._own = own
        self._timeout = timeout
        self._gone: dict[str, tuple[str, int]] = {}  # address -> whose it was, and pings that are still to name it
        self._checked_at: float | None = None

    @property
    def missing_role(self) -> Role | None:
        """The role without which no request can be served."""
        if not self.ready("decode"):
            return "decode"
        return None if self.ready("detokenizer") else "detokenizer"

    def ready(self, role: Role) -> list[Member]:
        return [member for member in self.members.values() if member.role == role and not member.leaving]

    def join_check(self, join: Join) -> str | None:
        """Why a process may not join, naming each field and both values."""
        if join.protocol != PROTOCOL:
            return f"its protocol is {join.protocol}, but the router's is {PROTOCOL}"
        if not join.addresses:
            return "it has no address"
        return self._mismatch(join.fingerprint)

    def router_check(self, report: RouterReport) -> str | None:
        """The same, for another router."""
        if report.router.protocol != PROTOCOL:
            return f"its protocol is {report.router.protocol}, but the router's is {PROTOCOL}"
        return self._mismatch(report.fingerprint)

    def fingerprint(self) -> Fingerprint:
        """All that this router and its members have agreed on."""
        required, serving = dict(self._own.required), dict(self._own.serving)
        for member in self.members.values():
            required |= member.join.fingerprint.required
            serving |= member.join.fingerprint.serving
        return Fingerprint(required, serving=serving)

    def add(self, member: Member) -> None:
        for name, other in self._fingerprints():
            if differences := _differences(member.join.fingerprint.advisory, other.advisory, name):
                log.warning("%s may give other text than its peers: %s", member.id, differences)
                break
        for peer in self.members.values():
            if _on_loopback(peer) != _on_loopback(member):
                hidden, remote = (member, peer) if _on_loopback(member) else (peer, member)
                log.warning("%s listens on loopback, where %s may not reach it: set --advertise", hidden.id, remote.id)
                break
        for address in member.join.addresses:
            self._gone.pop(address, None)
        self.members[member.id] = member

    def remove(self, member: Member) -> None:
        del self.members[member.id]
        taken = {address for other in self.members.values() for address in other.join.addresses}
        self._gone |= {address: (member.id, GONE_PINGS) for address in member.join.addresses if address not in taken}

    def silent(self, now: float) -> list[Member]:
        """The members to take for dead. If the caller was itself held up, it couldn't have heard anyone."""
        if self._checked_at is not None and now - self._checked_at > self._timeout / 2:
            for member in self.members.values():
                member.heard_at = now
        self._checked_at = now
        return [member for member in self.members.values() if now - member.heard_at > self._timeout]

    def gone_for_ping(self, serves_elsewhere: Callable[[str], bool]) -> tuple[str, ...]:
        """While a member serves another router, the links to it are needed."""
        gone = tuple(address for address, (member, _) in self._gone.items() if not serves_elsewhere(member))
        for address in gone:
            member, pings = self._gone.pop(address)
            if pings > 1:
                self._gone[address] = member, pings - 1
        return gone

    def _mismatch(self, own: Fingerprint) -> str | None:
        for name, other in self._fingerprints():
            if differences := _differences(own.required | own.serving, other.required | other.serving, name):
                return differences
        return None

    def _fingerprints(self) -> Iterator[tuple[str, Fingerprint]]:
        yield "the router", self._own
        for member in self.members.values():
            yield member.id, member.join.fingerprint
        yield from self.elsewhere.items()


def _on_loopback(member: Member) -> bool:
    return member.join.addresses[0].startswith(("tcp://127.", "tcp://[::1]"))


def _differences(new: dict[str, str], known: dict[str, str], holder: str) -> str:
    return "; ".join(
        f"its {name} is {value}, but that of {holder} is {known[name]}"
        for name, value in new.items()
        if known.get(name, value) != value
    )
