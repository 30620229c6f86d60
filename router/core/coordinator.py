"""The router's state machine: messages and the time in, messages and text out. It has no socket and no clock.

A dead worker, a lost message, a broken link, a preemption, a drain and a slow client all end in `_restart`: the request
is admitted again as attempt + 1, with the output that the journal holds.

Each request has one router. Routers share the members, and need to agree on nothing.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Protocol

from twostroke.cluster import messages as m
from twostroke.cluster.settings import Settings
from twostroke.router.core import peers
from twostroke.router.core.journal import MOST_CRASHES, Audit, JournalEntry, Stage, WaitingQueue
from twostroke.router.core.membership import Member, Membership
from twostroke.router.core.metrics import Metrics
from twostroke.router.core.placement import STICKY_TOKENS, Placement
from twostroke.router.core.sequence import DispatchError, SequenceRequest

log = logging.getLogger(__name__)

MOST_LOSSES = 20
PROMPT_TAIL = 8
FAILURE_STATUS: dict[m.FailureCode, int] = {"invalid_request": 400, "nan_logits": 500, "unavailable": 503}


class Outside(peers.Outside, Protocol):
    def deliver(self, text: m.Output) -> None: ...

    def fail(self, request: str, error: DispatchError) -> None: ...


class Coordinator:
    def __init__(
        self,
        settings: Settings,
        own: m.RouterInfo,
        fingerprint: m.Fingerprint,
        metrics: Metrics,
        outside: Outside,
        listed: Iterable[str] = (),
    ) -> None:
        """Other routers are looked for at the `listed` addresses. Times are compared with theirs, as times of day."""
        self.membership = Membership(fingerprint, settings.heartbeat_timeout)
        self.peers = peers.Peers(own, listed, settings.heartbeat_timeout, self.membership, metrics, outside)
        self._timeout = settings.heartbeat_timeout
        self.journal: dict[str, JournalEntry] = {}
        self._queue = WaitingQueue()
        self.queued = self._queue.queued
        self._placement = Placement(settings.local_prefill_tokens)
        self._audit = Audit(self.journal)
        self._worker_wait = settings.worker_wait
        self._metrics = metrics
        self._outside = outside
        self._resets: dict[int, dict[str, bool | None]] = {}  # by serial, then by worker
        self._reset_serials = count()
        self._asked_to_list: set[Member] = set()  # since the last beat

    @property
    def missing_role(self) -> m.Role | None:
        return self.membership.missing_role

    def open(self, request: SequenceRequest, now: float) -> None:
        if request.parent and len(request.prompt) < STICKY_TOKENS:  # too little to share: the choices spread out
            request = replace(request, parent="")
        entry = self.journal[request.id] = JournalEntry(request, now, output=list(request.output))
        self._enqueue(entry, now)

    def close(self, request: str) -> None:
        if entry := self.journal.pop(request, None):
            self._withdraw(entry)

    def pause(self, request: str) -> None:
        if (entry := self.journal.get(request)) and entry.stage is not Stage.PAUSED:
            self._withdraw(entry)
            entry.stage = Stage.PAUSED

    def resume(self, request: str, now: float) -> None:
        if (entry := self.journal.get(request)) and entry.stage is Stage.PAUSED:
            self._restart(entry, "slow_client", now)

    @contextmanager
    def resetting(self, running_requests: bool, tiers: bool, now: float) -> Iterator[dict[str, bool | None]]:
        """Reset the workers' caches. Gives their answers, which are None until they come."""
        entries = [entry for entry in self.journal.values() if entry.decode and running_requests]
        for entry in entries:
            self._withdraw(entry)
        order = m.ResetCache(next(self._reset_serials), tiers, running_requests)
        workers = [member.id for member in self.membership.members.values() if member.role != "detokenizer"]
        for worker in workers:
            self._outside.send(worker, order)
        for entry in entries:
            self._restart(entry, "preempted", now)
        self._resets[order.serial] = dict.fromkeys(workers)
        try:
            yield self._resets[order.serial]
        finally:
            del self._resets[order.serial]

    def handle(self, sender: str, message: m.Message, now: float) -> None:
        member = self.membership.members.get(sender)
        if isinstance(message, m.Output | m.Reserved | m.Started | m.Decoding | m.Dropped | m.Failed):
            entry = self.journal.get(message.request)
            if member and entry and entry.attempt == message.attempt and entry.id in member.requests:
                self._on_progress(entry, member, message, now)
        elif isinstance(message, m.Heartbeat):
            if beating := self.membership.members.get(message.member):
                beating.heard_at, beating.busy_seconds = now, message.busy_seconds
        elif isinstance(message, m.BetweenRouters):
            self.peers.handle(sender, message, now)
        elif member is None:
            self._on_stranger(sender, message, now)
        else:
            self._on_report(member, message, now)

    def tick(self, now: float) -> None:
        """Call once a beat."""
        for member in self.membership.silent(now):
            self.lose(member.id, now, crashed=False)
        for entry in self._audit.lost():
            entry.losses += 1
            self._restart(entry, "lost_message", now)
        self._admit_waiting(now)
        self._see_off_leavers(now)
        if role := self.missing_role:
            for entry in self._queue.in_order():
                if now - entry.waiting_since >= self._worker_wait:
                    self._fail(entry, 503, "no_worker", f"no {role} worker became ready within {self._worker_wait:g} s")
        self._asked_to_list.clear()
        self._audit.serial += 1
        ping = self._ping(self.membership.gone_for_ping(self.peers.has_member))
        for member_id in self.membership.members:
            self._outside.send(member_id, ping)
        self.peers.tick(now)

    def lose(self, member_id: str, now: float, *, crashed: bool) -> None:
        """A member's connection closed (`crashed`), or it fell silent."""
        if (member := self.membership.members.get(member_id)) is None:
            return
        entries = self._entries_of(member)
        if lost := bool(entries) or not member.leaving:
            fate = "is gone" if crashed else "has fallen silent"
            log.warning("%s (pid %d) %s, with %d requests", member.id, member.join.pid, fate, len(entries))
        self._remove(member, now, lost=lost)
        for entry in entries:
            if crashed:
                entry.count_crash(member)
            self._withdraw(entry)
        for entry in entries:
            self._restart(entry, "worker_lost", now)

    def _ping(self, gone: tuple[str, ...] = ()) -> m.Ping:
        return m.Ping(self._audit.serial, gone, self.peers.own.id, self._timeout)

    def _on_stranger(self, sender: str, message: m.Message, now: float) -> None:
        if not isinstance(message, m.Join):
            if isinstance(message, m.Inventory | m.Leaving):
                self._outside.send(sender, m.Rejoin() if isinstance(message, m.Inventory) else m.Dismissed())
        elif reason := self.membership.join_check(message):
            log.error("refused %s: %s", sender, reason)
            self._outside.send(sender, m.Refused(reason))
        else:
            member = Member(sender, message, heard_at=now, answered=self._audit.serial)
            self.membership.add(member)
            self._placement.add(member)
            log.info("%s (pid %d on %s) joined", member.id, message.pid, message.host)
            self._metrics.joined(member.id, member.role)
            self._outside.send(sender, self._ping())
            if self.peers.peers:
                self._outside.send(sender, self.peers.directory())
                self._outside.send(sender, m.ListCache())  # it may have served the others for long
            self._admit_waiting(now)
            self._see_off_leavers(now)
            self.peers.refresh(now)

    def _on_report(self, member: Member, message: m.Message, now: float) -> None:
        member.heard_at = now
        match message:
            case m.Inventory():
                for cancel in self._audit.compare(member, message):
                    self._outside.send(member.id, cancel)
            case m.Load():
                member.others = message
            case m.Stats():
                member.stats = message
                self._metrics.take_stats(member.id, message)
            case m.CacheReport():
                if not self._placement.take_report(member, message) and member not in self._asked_to_list:
                    self._asked_to_list.add(member)
                    self._outside.send(member.id, m.ListCache())
            case m.CacheReset() if member.id in self._resets.get(message.serial, ()):
                self._resets[message.serial][member.id] = message.success
            case m.Leaving():
                member.leaving = True
                self._see_off_leavers(now)
                self.peers.refresh(now)

    def _on_progress(self, entry: JournalEntry, sender: Member, message: m.Message, now: float) -> None:
        match message:
            case m.Output():
                self._on_text(entry, message, now)
            case m.Reserved() if entry.stage is Stage.ADMITTED:
                self._on_reserved(entry, message.held_tokens, message.rank, now)
            case m.Started() if sender is entry.prefill:
                entry.prefill_started = True
            case m.Started() if entry.stage is Stage.ADMITTED:
                self._start_decoding(entry, now)
            case m.Decoding() if entry.stage is Stage.PREFILLING and entry.prefill and entry.decode:
                self._placement.link_worked(entry.prefill, entry.decode)
                self._start_decoding(entry, now)
            case m.Dropped():
                if message.reason == "link" and entry.prefill and entry.decode:
                    self._placement.link_broke(entry.prefill, entry.decode, now)
                self._restart(entry, message.reason, now)
            case m.Failed():
                self._fail(entry, FAILURE_STATUS[message.code], message.code, message.reason)

    def _on_reserved(self, entry: JournalEntry, held_tokens: int, rank: int | None, now: float) -> None:
        assert entry.decode is not None
        entry.scheduled_at = entry.scheduled_at or now
        entry.serial = self._audit.serial
        entry.prefill = self._placement.choose_prefill(entry, self.membership.ready("prefill"), held_tokens, now)
        self._metrics.reserved(entry.length - held_tokens, handed_off=entry.prefill is not None)
        if entry.prefill is None:
            self._outside.send(entry.decode.id, m.PrefillHere(entry.id, entry.attempt))
            self._start_decoding(entry, now)
            return
        entry.stage = Stage.PREFILLING
        entry.prefill.requests.add(entry.id)
        self.queued.discard(entry)
        self._audit.doubted.pop(entry, None)
        ends = entry.decode.join.addresses if rank is None else entry.decode.join.addresses[rank : rank + 1]
        self._outside.send(entry.prefill.id, m.Prefill(_job(entry), held_tokens, ends, entry.prefill_tokens))

    def _start_decoding(self, entry: JournalEntry, now: float) -> None:
        self._release_prefill(entry)
        entry.stage, entry.scheduled_at = Stage.DECODING, entry.scheduled_at or now
        self.queued.discard(entry)
        self._audit.doubted.pop(entry, None)

    def _on_text(self, entry: JournalEntry, text: m.Output, now: float) -> None:
        if text.position != len(entry.output):
            if text.position > len(entry.output):
                self._restart(entry, "lost_message", now)
            return
        if entry.stage is Stage.ADMITTED or (entry.stage is Stage.PREFILLING and text.position > entry.replayed):
            self._start_decoding(entry, now)
        entry.output += text.tokens
        entry.characters_sent += len(text.text)
        entry.crashes = entry.losses = 0
        self._audit.doubted.pop(entry, None)
        self._metrics.text(entry, text, now)
        if self._queue.acquit(entry):
            self._admit_waiting(now)
        if text.finish is not None:
            self.close(entry.id)
        self._outside.deliver(text)

    def _restart(self, entry: JournalEntry, reason: str, now: float) -> None:
        if entry.id not in self.journal:
            return  # it went with a failed request of the same client
        if entry.crashes >= MOST_CRASHES:
            self._fail(entry, 500, "worker_crashed", f"{entry.crashes} workers in a row crashed while running it")
        elif entry.losses >= MOST_LOSSES:
            self._fail(entry, 500, "messages_lost", f"the cluster lost it {entry.losses} times in a row")
        else:
            self._withdraw(entry)
            entry.attempt += 1
            log.info("request %s: attempt %d from token %d (%s)", entry.id, entry.attempt, len(entry.output), reason)
            self._metrics.restarted(reason)
            self._enqueue(entry, now)

    def _enqueue(self, entry: JournalEntry, now: float) -> None:
        self._queue.enter(entry, now)
        self._admit(entry)

    def _admit_waiting(self, now: float) -> None:
        if not self.missing_role:
            for entry in self._queue.in_order():
                entry.waiting_since = now
                self._admit(entry)

    def _admit(self, entry: JournalEntry) -> None:
        decoders, detokenizers = self.membership.ready("decode"), self.membership.ready("detokenizer")
        if not decoders or not detokenizers or not self._queue.let_through(entry):
            return
        entry.stage, entry.replayed, entry.serial = Stage.ADMITTED, len(entry.output), self._audit.serial
        beside = self._placement.join_choices(entry, decoders)
        entry.decode = beside or self._placement.choose_decode(entry, decoders)
        entry.detokenizer = self._placement.choose_detokenizer(detokenizers, self.peers.place)
        for member in entry.members:
            member.requests.add(entry.id)
        job, request = _job(entry), entry.request
        tail = request.prompt[-PROMPT_TAIL:]
        opening = m.Open(entry.id, entry.attempt, tail, job.output, entry.characters_sent, request.options, job.params)
        log.debug("request %s: attempt %d goes to %s", entry.id, entry.attempt, entry.decode.id)
        self._outside.send(entry.detokenizer.id, opening)
        self._outside.send(entry.decode.id, m.Admit(job, local=not self.membership.ready("prefill")))

    def _withdraw(self, entry: JournalEntry) -> None:
        """End the present attempt everywhere."""
        for member in entry.members:
            member.requests.discard(entry.id)
            if member.id in self.membership.members:
                self._outside.send(member.id, m.Cancel(entry.id, entry.attempt))
        self._placement.decode_ended(entry)
        self._release_prefill(entry)
        entry.decode = entry.detokenizer = None
        self._audit.doubted.pop(entry, None)
        self._queue.leave(entry)

    def _release_prefill(self, entry: JournalEntry) -> None:
        if entry.prefill is not None:
            self._placement.prefill_ended(entry)
            entry.prefill.requests.discard(entry.id)
            entry.prefill, entry.prefill_started = None, False

    def _fail(self, entry: JournalEntry, status: int, code: str, reason: str) -> None:
        if entry.id in self.journal:
            log.warning("request %s: failed (%s)", entry.id, code)
            self.close(entry.id)
            self._metrics.failed(code)
            self._outside.fail(entry.id, DispatchError(status, code, reason))

    def _see_off_leavers(self, now: float) -> None:
        """The last decode worker or detokenizer keeps its requests until they end or a successor joins."""
        for member in [member for member in self.membership.members.values() if member.leaving]:
            if not self.missing_role:
                for entry in self._entries_of(member):
                    self._restart(entry, "worker_left", now)
            if not member.requests:
                log.info("%s left", member.id)
                self._remove(member, now, lost=False)
                self._outside.send(member.id, m.Dismissed())

    def _remove(self, member: Member, now: float, *, lost: bool) -> None:
        self.membership.remove(member)
        self._placement.remove(member)
        self._metrics.ended(member.id, member.role, lost=lost)
        self.peers.refresh(now)

    def _entries_of(self, member: Member) -> list[JournalEntry]:
        return sorted((self.journal[request] for request in member.requests), key=lambda entry: entry.rank)


def _job(entry: JournalEntry) -> m.Job:
    assert entry.detokenizer is not None
    request = entry.request
    return m.Job(
        entry.id,
        request.prompt,
        request.params,
        output=list(entry.output),
        attempt=entry.attempt,
        arrival=entry.arrived_at,
        detokenizer=entry.detokenizer.join.addresses[0],
        cache_salt=request.cache_salt,
        parent=request.parent,
    )
