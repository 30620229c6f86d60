"""Structured output: asks each grammar's process which tokens may stand at the positions that a step verifies.

A step waits only briefly for masks. A request whose mask is late sits the step out, and one whose masks are dear
verifies fewer drafts. Neither changes its text.
"""

import contextlib
import itertools
import select
import socket
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from twostroke.cluster.messages import FailureCode
from twostroke.cluster.sampling import SamplingParams
from twostroke.text.grammar.launcher import COMPILE_SECONDS, MASK_TOO_DEAR, TOO_DEAR, Ask, Launcher, Say

STEP_SHARE_SECONDS = 0.05  # that one grammar's masks are planned to take in a step
STEP_WAIT_SECONDS = 0.25  # that a step waits for all masks
LEAST_WAIT_SECONDS = 0.005  # that a grammar is still given when others have used that up
PROCESSES = 256  # in use. A further grammar waits, as it does while these hold over:
PROCESSES_BYTES = 2**32
STARTS_AT_ONCE = 8  # so that a burst of grammars holds up no step
UNUSED_PROCESSES = 16  # are kept for the next request, while they hold no more than:
UNUSED_BYTES = 2**29
DEATHS = 2  # of its process over one token, before a request is blamed: the first may have had another cause
FALSE_STARTS = 3  # in a row, before its requests are given up: a launcher that is dying takes a start with it
NO_PROCESS = "no process could be started for the grammar"


class Grammar:
    """One request's place in its grammar."""

    def __init__(
        self, pool: "GrammarPool", process: "GrammarProcess", number: int, params: SamplingParams, output: Sequence[int]
    ) -> None:
        self.process, self.number, self.output = process, number, list(output)
        self.mask: bytes | None = None  # for the next position, once it has come
        self.ahead: list[bytes] | None = None  # behind each draft
        self.error: str | None = None
        self.error_code: FailureCode = "invalid_request"
        self.deaths = 0
        self.takes_drafts = True
        self._pool, self._params = pool, params

    @property
    def settled(self) -> bool:
        return self.mask is not None or self.error is not None

    @property
    def row_limit(self) -> int:
        """The most positions that the next step may verify."""
        return 0 if self.mask is None else max(self.prompt_rows, 1)

    @property
    def prompt_rows(self) -> int:
        """Those whose masks can be expected within a step, even if it is planned before the tokens that they follow."""
        return self.process.affordable if self.takes_drafts else min(self.process.affordable, 1)

    def advance(self, tokens: Sequence[int]) -> None:
        self.output += tokens
        self.mask, self.deaths = None, 0
        self.process.ask(Ask.ADVANCE, self, tokens)

    def look_ahead(self, drafts: Sequence[int]) -> None:
        """Ask for the masks behind these.

        A draft that its mask forbids can't equal the target's token, so the positions after it are never read.
        """
        assert self.mask is not None
        self.ahead = None
        if drafts and self.process.prompt and self._unpack(self.mask)[drafts[0]]:
            self.process.ask(Ask.LOOK_AHEAD, self, drafts)

    def allowed(self) -> list[NDArray[np.bool_]]:
        """A mask over the vocabulary for the next position and, unless they are late, one after each possible draft."""
        assert self.mask is not None
        masks = [self._unpack(mask) for mask in (self.mask, *(self.ahead or ()))]
        for mask in masks[: max(self._params.min_tokens - len(self.output), 0)]:
            without_stops = mask.copy()
            without_stops[list(self._params.stop_token_ids)] = False
            if without_stops.any():  # a grammar that is complete ends, whatever `min_tokens` says
                mask[:] = without_stops
        return masks

    def close(self) -> None:
        self._pool.release(self)

    def _unpack(self, mask: bytes) -> NDArray[np.bool_]:
        bits = np.frombuffer(mask, dtype=np.uint8)
        return np.unpackbits(bits, count=self._pool.vocab_size, bitorder="little").view(np.bool_)


class GrammarProcess:
    """This end of one grammar's process, which serves all the requests that have that grammar. It never blocks."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.users: set[Grammar] = set()
        self.asked: deque[tuple[Ask, Grammar]] = deque()  # and not answered yet
        self.connection: socket.socket | None = None
        self.compiled = False
        self.overdue = False  # a step gave up waiting for it, and it has not caught up
        self.memory = 0
        self._mask_seconds = 1e-4  # moving average
        self._began = False  # the present process has said something
        self._false_starts = 0

    @property
    def is_wanted(self) -> bool:
        return any(grammar.error is None for grammar in self.users)

    @property
    def prompt(self) -> bool:
        return self.compiled and not self.overdue

    @property
    def affordable(self) -> int:
        """The masks in a step that each of its requests may wait for."""
        return int(STEP_SHARE_SECONDS / (self._mask_seconds * max(len(self.users), 1))) if self.prompt else 0

    def ask(self, ask: Ask, grammar: Grammar, tokens: Sequence[int] = ()) -> None:
        if self.connection is not None:
            self._unsent += msgpack.packb([ask, grammar.number, tokens])
            if ask is not Ask.CLOSE:
                self.asked.append((ask, grammar))
            self._send()

    def exchange(self) -> None:
        """Send what the socket takes, and act on what has come."""
        self._send()
        while self.connection is not None:
            try:
                data = self.connection.recv(2**18)
            except BlockingIOError:
                return
            except ConnectionError:
                data = b""
            if not data:
                return self._ended()
            self._began, self._false_starts = True, 0
            self._replies.feed(data)
            for kind, value in self._replies:
                self._take(kind, value)

    def close(self) -> None:
        if self.connection is not None:
            self.connection.close()
        self.connection, self.compiled, self.overdue, self.memory = None, False, False, 0
        self.asked.clear()

    def start(self, launcher: Launcher) -> None:
        try:
            self.connection = launcher.launch()
        except OSError as error:
            return self._did_not_start(f"{NO_PROCESS}: {error.strerror}")
        self.connection.setblocking(False)
        self._began = False
        self._replies = msgpack.Unpacker()
        # The router has held it to the limit. Twice that, so that no slower worker refuses a stream that moves to it.
        self._unsent = bytearray(msgpack.packb([self.source, 2 * COMPILE_SECONDS]))
        for grammar in self.users:
            self.ask(Ask.OPEN, grammar, grammar.output)

    def _send(self) -> None:
        if self.connection is not None and self._unsent:
            with contextlib.suppress(BlockingIOError, ConnectionError):  # `exchange` finds out about the second
                del self._unsent[: self.connection.send(self._unsent)]

    def _take(self, kind: Say, value: Any) -> None:
        if kind == Say.COMPILED:
            self.compiled = True
        elif kind == Say.REFUSED and not self.compiled:
            self._fail(self.users, f"the grammar can't be compiled: {value}")
            self.close()
        elif kind == Say.REFUSED:
            self._answered()[1].error = value
        elif kind == Say.MASKS:
            (ask, grammar), (masks, seconds, self.memory) = self._answered(), value
            if ask is not Ask.OPEN:
                self._mask_seconds += (seconds / max(len(masks), 1) - self._mask_seconds) / 8
            if ask is Ask.LOOK_AHEAD:
                grammar.ahead = masks
            elif not any(other is grammar for _, other in self.asked if ask is Ask.OPEN):
                grammar.mask = masks[0]  # unless it has moved on while the process was being replaced

    def _answered(self) -> tuple[Ask, Grammar]:
        self.overdue &= len(self.asked) > 1
        return self.asked.popleft()

    def _ended(self) -> None:
        """Only the request that it was working for can be to blame. The others go on in a new process."""
        if not self._began:
            self._did_not_start(NO_PROCESS)
        elif not self.compiled:
            self._blame(self.users, TOO_DEAR)
        elif self.asked and self.asked[0][0] is Ask.LOOK_AHEAD:
            self.asked[0][1].takes_drafts = False
        elif self.asked:
            self._blame([self.asked[0][1]], MASK_TOO_DEAR)
        self.close()

    def _did_not_start(self, reason: str) -> None:
        """That is the host's fault, whatever the grammar."""
        self._false_starts += 1
        if self._false_starts == FALSE_STARTS:
            self._false_starts = 0
            self._fail(self.users, reason, "unavailable")

    def _blame(self, grammars: Iterable[Grammar], reason: str) -> None:
        for grammar in grammars:
            grammar.deaths += 1
        self._fail([each for each in grammars if each.deaths >= DEATHS], reason)

    def _fail(self, grammars: Iterable[Grammar], reason: str, code: FailureCode = "invalid_request") -> None:
        for grammar in grammars:
            grammar.error, grammar.error_code = reason, code


class GrammarPool:
    """A worker's grammar processes."""

    def __init__(self, launcher: Launcher, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self._launcher = launcher
        self._used: dict[str, GrammarProcess] = {}  # both by source
        self._unused: dict[str, GrammarProcess] = {}  # the oldest first
        self._numbers = itertools.count()
        self._patience = STEP_WAIT_SECONDS  # what is left of it in this step

    def open(self, params: SamplingParams, output: Sequence[int]) -> Grammar:
        """The request's grammar as it stands after `output`, once it has `settled`."""
        source = params.grammar
        assert source is not None
        if source not in self._used:
            self._used[source] = self._unused.pop(source, GrammarProcess(source))
        process = self._used[source]
        grammar = Grammar(self, process, next(self._numbers), params, output)
        process.users.add(grammar)
        process.ask(Ask.OPEN, grammar, output)
        return grammar

    def release(self, grammar: Grammar) -> None:
        process = grammar.process
        process.users.remove(grammar)
        process.ask(Ask.CLOSE, grammar)
        if process.users:
            return
        del self._used[process.source]
        if not process.compiled or (process.asked and not process.affordable):
            return process.close()  # it would be hard at work for nobody
        unused = self._unused
        unused[process.source] = process
        while len(unused) > UNUSED_PROCESSES or sum(each.memory for each in unused.values()) > UNUSED_BYTES:
            unused.pop(next(iter(unused))).close()

    def poll(self) -> None:
        for process in self._used.values():
            if process.asked:
                process.exchange()
        running = [process for process in self._used.values() if process.connection]
        if len(running) < len(self._used) and sum(process.memory for process in running) < PROCESSES_BYTES:
            waiting = [each for each in self._used.values() if not each.connection and each.is_wanted]
            for process in waiting[: min(PROCESSES - len(running), STARTS_AT_ONCE)]:
                process.start(self._launcher)

    def begin_step(self) -> None:
        """Wait for the masks that should come soon."""
        self._patience = STEP_WAIT_SECONDS
        self.poll()
        self._wait([process for process in self._used.values() if process.affordable])

    def wait_for(self, grammars: Iterable[Grammar]) -> None:
        self._wait([process for process in {grammar.process for grammar in grammars} if process.prompt])

    def _wait(self, processes: list[GrammarProcess]) -> None:
        deadline = time.monotonic() + max(self._patience, LEAST_WAIT_SECONDS)
        while processes := [process for process in processes if process.asked and process.compiled]:
            if time.monotonic() > deadline:
                break
            sockets = select.poll()
            for process in processes:
                assert process.connection is not None
                sockets.register(process.connection, select.POLLIN)
            sockets.poll(1000 * LEAST_WAIT_SECONDS)
            for process in processes:
                process.exchange()
        self._patience = deadline - time.monotonic()
        for process in processes:
            process.overdue = True

    def close(self) -> None:
        for process in (*self._used.values(), *self._unused.values()):
            process.close()
