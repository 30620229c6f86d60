"""What a role tells the launcher that started it, as JSON lines on an inherited pipe."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Literal

Event = Literal["bound", "phase", "ready", "heartbeat", "failed"]

_pipe: int | None = None
_phases = ["starting"]


def attach(pipe: int) -> None:
    global _pipe
    os.set_inheritable(pipe, False)
    os.set_blocking(pipe, False)
    _pipe = pipe


def report(event: Event, **fields: str) -> None:
    """Never blocks, and does nothing in a role that was started by hand.

    bound:  the router's sockets are open; carries `url` and `router`
    phase:  what a role that is starting does now, as `phase`
    ready:  a member has joined its routers; a router has the members to serve
    heartbeat:  sent about every second; a ready role that falls silent is frozen, and gets replaced
    failed: carries the `message` of a UserError
    """
    if _pipe is not None:
        with contextlib.suppress(OSError):
            os.write(_pipe, json.dumps({"event": event, **fields}).encode() + b"\n")


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Say what takes the time, such as "loading". Phases nest, and the innermost shows."""
    _phases.append(name)
    report("phase", phase=name)
    try:
        yield
    finally:
        _phases.pop()
        report("phase", phase=_phases[-1])
