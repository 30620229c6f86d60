"""Loads llguidance's tokenizer, then forks a process for each grammar, which compiles it and computes its masks."""

import contextlib
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

import msgpack
from llguidance import LLMatcher, LLTokenizer

from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.memory import settle
from twostroke.text.grammar.compiler import Compiler, reason
from twostroke.text.grammar.launcher import MASK_SECONDS, MEMORY_BYTES, Ask, GrammarError, Say
from twostroke.text.grammar.rules import json_rule
from twostroke.text.tokenizer import eos_token_ids, load_spec

QUICK_SECONDS = 0.25  # of processor time. A longer compile or mask gives way to other work
# What a first compile sets up is then inherited.
_WARM_UP = "start: " + json_rule({"properties": {"a": {"type": "string", "pattern": "a"}, "b": {"$ref": "#"}}})


def main(model: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent may drain
        signal.signal(number, signal.SIG_IGN)
    tokenizer: LLTokenizer | str
    try:
        checkpoint = Checkpoint.open(model, weights=False)
        tokenizer = LLTokenizer(load_spec(checkpoint.folder).pipeline, None, list(eos_token_ids(checkpoint)) or None)
        Compiler(tokenizer, lambda part: None).compile(_WARM_UP)
    except Exception as error:  # llguidance raises plain ones
        tokenizer = f"this model's tokenizer doesn't work with grammars: {error}"
    # No grammar's process is waited for. Any earlier, this would hide that the tokenizer's conversion had failed.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    settle()
    control = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection, contextlib.suppress(OSError):
            if os.fork() == 0:
                try:
                    control.close()
                    GrammarServer(connection).run(tokenizer)
                finally:
                    os._exit(0)
    os._exit(0)  # freeing the tokenizer would take a while


class GrammarServer:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._compiling = True
        self._inherited = _memory()

    def run(self, tokenizer: LLTokenizer | str) -> None:
        self._confine()
        threading.Thread(target=self._watch, daemon=True).start()
        messages = msgpack.Unpacker(self._connection.makefile("rb", buffering=0), read_size=2**16)
        source, seconds = next(messages)
        _allow(seconds)
        self._say(Say.AT, "")
        try:
            if isinstance(tokenizer, str):
                raise GrammarError(tokenizer)
            start = Compiler(tokenizer, lambda part: self._say(Say.AT, part)).compile(source)
        except GrammarError as error:
            return self._say(Say.REFUSED, str(error))
        self._compiling = False
        self._say(Say.COMPILED, None)

        matchers: dict[int, LLMatcher] = {}
        for ask, number, tokens in messages:
            began = time.process_time()
            _allow(seconds if ask == Ask.OPEN else MASK_SECONDS)
            if ask == Ask.CLOSE:
                matchers.pop(number, None)
                continue
            if ask == Ask.OPEN:
                matchers[number] = start.deep_copy()
            matcher = matchers[number]
            masks = _look_ahead(matcher, tokens) if ask == Ask.LOOK_AHEAD else [_advance(matcher, tokens)]
            if (spent := time.process_time() - began) > QUICK_SECONDS:
                _give_way()
            if matcher.is_error():
                self._say(Say.REFUSED, f"the grammar can't be followed: {reason(matcher.get_error())}")
            else:
                self._say(Say.MASKS, [masks, spent, _memory() - self._inherited])

    def _confine(self) -> None:
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # a panic would write the client's text to the log
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(ValueError):  # the host's own limit is lower
            resource.setrlimit(resource.RLIMIT_DATA, (self._inherited + MEMORY_BYTES,) * 2)
        with contextlib.suppress(OSError):  # a host that is out of memory loses a grammar, not a worker
            Path("/proc/self/oom_score_adj").write_text("1000")

    def _watch(self) -> None:
        """End the process when the other end hangs up, whatever the main thread is doing."""
        hang_up = select.poll()
        hang_up.register(self._connection, select.POLLRDHUP)
        try:
            while self._compiling and not hang_up.poll(50):
                if time.process_time() > QUICK_SECONDS:
                    _give_way()
                    self._say(Say.SLOW, None)
                    break
            hang_up.poll()
        finally:
            os._exit(0)

    def _say(self, kind: Say, value: Any) -> None:
        with self._sending:
            self._connection.sendall(msgpack.packb([kind, value]))


def _allow(seconds: float) -> None:
    """The kernel ends the process after this much more processor time."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _give_way() -> None:
    os.setpriority(os.PRIO_PROCESS, os.getpid(), max(os.getpriority(os.PRIO_PROCESS, os.getpid()), 10))


def _memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _advance(matcher: LLMatcher, tokens: list[int]) -> bytes:
    matcher.consume_tokens(tokens)
    _allow(MASK_SECONDS)
    return matcher.compute_bitmask()


def _look_ahead(matcher: LLMatcher, drafts: list[int]) -> list[bytes]:
    """The first draft is known to be allowed."""
    ahead = matcher.deep_copy()  # an error is for good, and a draft that is never accepted must not cause one
    masks: list[bytes] = []
    for draft in drafts:
        if masks and not int.from_bytes(masks[-1][draft // 8 : draft // 8 + 1]) >> draft % 8 & 1:
            break
        mask = _advance(ahead, [draft])
        if ahead.is_error():
            break
        masks.append(mask)
    return masks


if __name__ == "__main__":
    main(sys.argv[1])
