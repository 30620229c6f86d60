"""Generating background responses: those that begin on this router, and those that it takes over from others."""

import asyncio
import dataclasses
import hashlib
import logging
import math
import secrets
import time
from collections.abc import Container, Coroutine

from twostroke.router.api.errors import error_body
from twostroke.router.api.openai.responses.output import PATH, failed_state, response_json
from twostroke.router.api.openai.responses.plan import Plan
from twostroke.router.api.openai.responses.prepare import PreparedResponse
from twostroke.router.api.openai.responses.replay import End, Replay, append_end, append_output, tokens_of
from twostroke.router.api.served_model import ServedModel
from twostroke.router.api.store.backend import Ending, StoredResponse, Verdict
from twostroke.router.api.store.client import ResponseStore, StoreUnavailable
from twostroke.router.api.store.logs import Lease, Logs
from twostroke.router.core.dispatcher import Dispatcher, Stream
from twostroke.router.core.sequence import DispatchError

logger = logging.getLogger(__name__)

_CLAIMS_A_CALL = 16  # so that the routers that are left share a dead one's responses
_BETWEEN_CLAIMS_SECONDS = 0.05
_NOT_NOW = ("shutting_down", "queue_full")  # another router, or a later try, may do better


def new_owner() -> str:
    return secrets.token_hex(8)


async def load_plan(id: str, data: bytes) -> Plan:
    try:
        return await asyncio.to_thread(Plan.load, id, data)
    except (ValueError, KeyError):
        raise DispatchError(500, "store_damaged", "the store's copy of the request can't be read") from None


class _Run:
    """One router's turn at a response."""

    def __init__(self, id: str, owner: str) -> None:
        self.lease = Lease(id, owner, self._on_stop)
        self._stream: Stream | None = None
        self._error: DispatchError | None = None

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def attach(self, stream: Stream) -> Stream:
        self._stream = stream
        return stream

    def stop(self, error: DispatchError) -> None:
        self._error = self._error or error
        if self._stream is not None:
            self._stream.fail(error)

    def _on_stop(self, verdict: Verdict) -> None:
        self.stop(DispatchError(499, verdict, f"the response was {verdict}"))


class BackgroundResponses:
    def __init__(self, model: ServedModel, dispatcher: Dispatcher, store: ResponseStore, logs: Logs) -> None:
        self._runs: set[_Run] = set()
        self._model, self._dispatcher, self._store, self._logs = model, dispatcher, store, logs
        self._tasks: set[asyncio.Task[None]] = set()
        self._draining = False

    async def begin(self, request: PreparedResponse, stream: Stream) -> Plan:
        """Return once the store has it. From then on it depends on neither its client nor this router."""
        assert request.plan is not None and request.stored_input is not None
        run = _Run(request.id, self._new_owner())
        stored = StoredResponse(request.head.encode(), request.stored_input, b"[]", request.stored_plan)
        try:
            self._store.check()
            await self._put(run.lease, stored)
        except BaseException:
            stream.close()
            raise
        self._start(run, self._generate(run, request.plan, run.attach(stream)))
        return request.plan

    def take_over(self, id: str, owner: str, cancelled: bool = False) -> None:
        """The store has made `owner` its owner."""
        run = _Run(id, owner)
        if cancelled:
            run.lease.on_stop("cancelled")
        self._start(run, self._resume(run))

    def drain(self) -> None:
        self._draining = True
        self.hand_over(keeping=self._logs.followed)

    def hand_over(self, keeping: Container[str] = ()) -> None:
        for run in self._runs:
            if run.lease.id not in keeping:
                run.stop(DispatchError(503, "shutting_down", "the router is shutting down"))

    async def keep_claiming(self) -> None:
        """Also how the router learns that the store is back, and what removes expired responses."""
        quiet_until = 0.0
        while True:
            if self._store.is_down:  # no owner could renew its lease, so they get the time to do that first
                quiet_until = time.monotonic() + self._store.lease_seconds
            if self._draining:
                self.drain()
            is_fit = self._dispatcher.healthy and not self._draining and time.monotonic() >= quiet_until
            try:
                claimed = await self._store.claim(owner := self._new_owner(), _CLAIMS_A_CALL if is_fit else 0)
            except StoreUnavailable:
                claimed = []
            for id in claimed:
                self.take_over(id, owner)
            await asyncio.sleep(_BETWEEN_CLAIMS_SECONDS if claimed else self._logs.renew_seconds)

    def _new_owner(self) -> str:
        """Clusters may share a store and a model's name. Only one with the same weights may go on with a text."""
        known = self._dispatcher.fingerprint.required
        if "weights" not in known:  # no worker has joined
            return new_owner()
        kind = hashlib.sha256(f"{known['weights']} {known.get('precision')}".encode()).hexdigest()[:16]
        return f"{kind}:{new_owner()}"

    async def _put(self, lease: Lease, stored: StoredResponse) -> None:
        try:
            fits = await self._store.put(lease.id, stored, lease.owner)
        except StoreUnavailable as error:
            # It may yet arrive there, and must not be generated for a client that was refused.
            _end_unread(lease, stored.response, error)
            self._logs.hold(lease)
            raise
        most = self._model.settings.response_store_bytes
        if stored.size > most:
            message = f"background: it takes {stored.size:,} bytes to store, and the store holds {most:,}"
            raise DispatchError(413, "store_too_small", f"{message} (--response-store-bytes)")
        if not fits:
            message = "the response store is full of responses that have not ended (--response-store-bytes)"
            raise DispatchError(429, "store_full", message, retry_after=1)

    def _start(self, run: _Run, work: Coroutine[None, None, None]) -> None:
        async def guarded() -> None:
            try:
                await work
            except Exception:
                logger.exception("%s: the router failed", run.lease.id)
                failure = DispatchError(500, "internal_error", "the router failed; its log has the cause")
                await self._fail_unread(run.lease, failure)
            finally:
                run.stop(DispatchError(499, "ended", "its turn has ended"))
                self._runs.discard(run)
                self._logs.flush()

        self._runs.add(run)
        self._logs.hold(run.lease)
        task = asyncio.create_task(guarded())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _resume(self, run: _Run) -> None:
        lease = run.lease
        try:
            stored = await self._store.find(lease.id, "plan")
            tail = (await self._store.read({lease.id: 0})).get(lease.id)
        except StoreUnavailable:
            stored = tail = None
        if stored is None or tail is None or tail.response is not None:
            self._logs.drop(lease)
            return
        lease.log, lease.stored = bytearray(tail.data), len(tail.data)
        try:
            if not stored.plan:
                message = "its router stopped, and only a background response outlives that"
                raise DispatchError(500, "router_lost", message)
            plan = await load_plan(lease.id, stored.plan)
        except DispatchError as error:
            await self._fail_unread(lease, error)
            return
        await self._generate(run, plan, None)

    async def _generate(self, run: _Run, plan: Plan, stream: Stream | None) -> None:
        lease, replay, began = run.lease, Replay(self._model, plan, after=math.inf), time.monotonic()
        failure, end = None, End.CANCELLED
        while replay.offset < len(lease.log):
            replay.take(lease.log)
            await asyncio.sleep(0)
        try:
            stream = stream or self._submit(run, plan)
            finish = None
            while finish is None:
                for output in await stream.read():
                    append_output(lease.log, output)
                    finish = output.finish
                while replay.offset < len(lease.log):
                    replay.take(lease.log)
                self._logs.flush()
            end = End.STOP if finish == "stop" else End.LENGTH
        except DispatchError as error:
            if error.code == "lost" or error.code in _NOT_NOW:
                self._leave(lease, error.code)
                return
            if error.code != "cancelled":
                failure, end = error_body(error, PATH), End.FAILED
        # Nothing is awaited since the last tokens, so an open response's log never holds them.
        append_end(lease.log, end)
        replay.take(lease.log)
        lease.ending = replay.ending(failure)
        outcome = f"failed ({failure['error']['code']})" if failure else f"ended ({end.name.lower()})"
        counts = f"{replay.prompt_tokens} prompt and {replay.completion_tokens} output tokens"
        logger.info("%s %s: %s in %.2f s", lease.id, outcome, counts, time.monotonic() - began)
        if self._model.settings.log_text:
            prompt, text = map(self._model.decode, (plan.sequence.prompt, tokens_of(bytes(lease.log))[:-1]))
            logger.info("%s prompt %r, output %r", lease.id, prompt, text)

    def _submit(self, run: _Run, plan: Plan) -> Stream:
        run.check()
        lease, output = run.lease, tokens_of(bytes(run.lease.log))
        # Workers may still hold the job of the last owner, under its name.
        sequence = dataclasses.replace(plan.sequence, id=f"{lease.id}.{new_owner()}", output=output)
        stream = self._dispatcher.submit([sequence])
        logger.info("%s is taken over at token %d", lease.id, len(output))
        self._dispatcher.count("taken_over")
        return run.attach(stream)

    def _leave(self, lease: Lease, code: str) -> None:
        logger.info("%s is left to another router (%s)", lease.id, code)
        if code == "shutting_down":
            lease.release = True
        else:
            self._logs.drop(lease)

    async def _fail_unread(self, lease: Lease, error: DispatchError) -> None:
        try:
            stored = await self._store.find(lease.id, "response")
        except StoreUnavailable:
            stored = None
        if stored is None:
            self._logs.drop(lease)
        else:
            logger.warning("%s failed (%s)", lease.id, error.code)
            _end_unread(lease, stored.response, error)


def _end_unread(lease: Lease, head: bytes, error: DispatchError) -> None:
    """End a response without its items."""
    append_end(lease.log, End.FAILED)
    lease.ending = Ending(response_json(head.decode(), failed_state(error, store=True)).encode(), b"[]")
