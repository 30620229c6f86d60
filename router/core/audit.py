"""Finds lost messages, by comparing what members hold with the journal.

It counts pings, not seconds: a member in a long step answers late, and so is never blamed.
"""

from collections.abc import Mapping

from twostroke.cluster.messages import Cancel, Held, Inventory
from twostroke.router.core.journal import JournalEntry, Stage
from twostroke.router.core.membership import Member

GRACE_PINGS = 2  # a message that is merely on its way explains a difference for this long


class Audit:
    def __init__(self, journal: Mapping[str, JournalEntry]) -> None:
        self.serial = 0  # of the latest ping
        self.doubted: dict[JournalEntry, int] = {}  # since which ping; any progress ends the doubt
        self._journal = journal

    def compare(self, member: Member, inventory: Inventory) -> list[Cancel]:
        """Note the attempts that look stuck, and return cancellations for those that nobody wants."""
        member.answered = max(member.answered, inventory.serial)
        wanted: dict[str, Held] = {}
        unwanted = []
        for held in inventory.held:
            if held.request in member.requests and self._journal[held.request].attempt == held.attempt:
                wanted[held.request] = held
            else:
                unwanted.append(Cancel(held.request, held.attempt))
        for request in member.requests:
            entry = self._journal[request]
            if entry.serial < inventory.serial and _differs(entry, wanted.get(request)):
                self.doubted.setdefault(entry, self.serial)
        return unwanted

    def lost(self) -> list[JournalEntry]:
        return [
            entry
            for entry, since in self.doubted.items()
            if all(member.answered >= since + GRACE_PINGS for member in entry.members)
        ]


def _differs(entry: JournalEntry, held: Held | None) -> bool:
    if held is None:
        return True
    return held.position > len(entry.output) or (held.reserved and entry.stage is not Stage.PREFILLING)
