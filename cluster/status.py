"""What a role tells the launcher that started it, as JSON lines on an inherited pipe."""

import contextlib
import json
import os
from typing import Literal

Event = Literal["bound", "ready", "heartbeat", "failed"]

_pipe: int | None = None


def attach(pipe: int) -> None:
    global _pipe
    os.set_inheritable(pipe, False)
    os.set_blocking(pipe, False)
    _pipe = pipe


def report(event: Event, **fields: str) -> None:
    """Never blocks, and does nothing in a role that was started by hand.

    bound:  the router's sockets are open; carries `url` and `router`
    ready:  the role has joined, or joined again
    heartbeat:  sent about every second; a ready role that falls silent is frozen, and gets replaced
    failed: carries the `message` of a UserError
    """
    if _pipe is not None:
        with contextlib.suppress(OSError):
            os.write(_pipe, json.dumps({"event": event, **fields}).encode() + b"\n")
