"""Starts a process for a grammar. `process.py` is the other end.

llguidance is native code, which a grammar can keep busy for minutes, or run out of memory or stack, and a thread can't
be stopped. A process takes that harm alone, and ends as soon as its socket is closed.
"""

import functools
import socket
import subprocess
import sys
import weakref
from enum import IntEnum

import msgpack

COMPILE_SECONDS = 10  # of processor time, as is the next
MASK_SECONDS = 1
MEMORY_BYTES = 2**30
TOO_DEAR = f"the grammar is too complex: it overflows the stack, or takes over {COMPILE_SECONDS} s or 1 GiB to compile"
MASK_TOO_DEAR = f"the grammar is too complex: one token's mask takes over {MASK_SECONDS} s or 1 GiB"


class Ask(IntEnum):
    """After [grammar, seconds to compile it], the process is sent [ask, a matcher's number, tokens]."""

    OPEN = 0  # a new matcher, behind these tokens
    ADVANCE = 1
    LOOK_AHEAD = 2  # a mask behind each of these drafts, up to the first that is forbidden
    CLOSE = 3  # the only one with no reply


class Say(IntEnum):
    """The process sends [say, value]."""

    AT = 0  # the part of the grammar that it turns to, and that is to blame if it ends now
    SLOW = 1  # this compile is not a quick one
    COMPILED = 2
    REFUSED = 3  # with the reason, for the grammar or for the last ask
    MASKS = 4  # [a bit for each token, for each mask], seconds, bytes of memory


class GrammarError(Exception):
    """The grammar is invalid, or too complex to go on with."""


class Launcher:
    """Keeps a child that has loaded the tokenizer, which takes seconds, and that forks for each grammar."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._control: socket.socket | None = None
        self._child: subprocess.Popen[bytes]

    def start(self) -> socket.socket:
        """Returns at once, and the tokenizer loads meanwhile. A child that has died is replaced."""
        if self._control is None or self._child.poll() is not None:
            self._control, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-P", "-m", "twostroke.text.grammar.process", self._model]
                self._child = subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL)
            self.stop = weakref.finalize(self, _stop, self._control, self._child)
        return self._control

    def launch(self) -> socket.socket:
        """The socket of a new process."""
        control = self.start()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(control, [b"."], [theirs.fileno()])
        return ours

    def wait_until_loaded(self) -> None:
        with self.launch() as connection:
            connection.sendall(msgpack.packb(['start: "a"', COMPILE_SECONDS]))
            connection.recv(1)


@functools.lru_cache(maxsize=2)
def launcher_for(model: str) -> Launcher:
    return Launcher(model)


def _stop(control: socket.socket, child: subprocess.Popen[bytes]) -> None:
    control.close()
    child.kill()
    child.wait()
