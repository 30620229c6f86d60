"""Count the source files outside kernels/ in which a function runs while a warm cluster streams a chat.

The cluster is the default one, and every thread of its four roles is traced. A file counts if each of five chats runs
a function in it. That leaves out what only a first step of some shape does, such as running a model's layers to record
them. Files whose only functions run in an idle cluster too, for heartbeats and polling, are counted apart.
"""

import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.clients import wait_until_idle

TRACER = Path(__file__).with_name("tracer")
ROLES = ("router", "detokenizer", "prefill-0", "decode-0")
# Of one length, so that their steps have the same shapes.
QUESTIONS = [f"Why is the {subject}?" for subject in ("sea blue", "sun red", "grass green", "snow white", "night dark")]
IDLE_SECONDS = 6


class Call(NamedTuple):
    role: str
    file: str
    function: str


def stream_chat(cluster, question):
    chat = {"messages": [{"role": "user", "content": question}], "stream": True, "max_tokens": 64, "temperature": 0}
    status, events = cluster.request("/v1/chat/completions", chat)
    assert status == 200 and events.endswith("data: [DONE]\n\n"), events


def trace(checkout):
    """The calls during each chat, and those of the idle cluster."""
    with tempfile.NamedTemporaryFile("r") as log:
        env = {"PYTHONPATH": str(TRACER), "TRACED_CHECKOUT": str(checkout.root), "TRACED_CALLS": log.name}
        with checkout.serve(env=env) as cluster:
            roles = {str(cluster.pid_of(role)): role.removesuffix("-0") for role in ROLES}

            def calls_during(action, *arguments):
                wait_until_idle(cluster)
                time.sleep(1)  # for the workers' last reports
                log.read()
                action(*arguments)
                lines = map(str.split, set(log.readlines()))
                return {Call(roles[pid], file, function) for pid, file, function in lines if pid in roles}

            chats = [calls_during(stream_chat, cluster, question) for question in QUESTIONS]
            return chats, calls_during(time.sleep, IDLE_SECONDS)


def files_in_all(traces):
    return set.intersection(*({call.file for call in calls} for calls in traces))


def run(checkouts, options):
    this, other = checkouts
    for checkout in [this] if this.root == other.root else checkouts:
        chats, idle = trace(checkout)
        crossed, running = files_in_all(calls - idle for calls in chats), files_in_all(chats)
        for file in sorted(running):
            roles = ", ".join(sorted({call.role for call in chats[-1] if call.file == file}))
            print(f"  {file:48}{roles}{'' if file in crossed else ' (when idle too)'}")
        print(f"{checkout.name}: {len(crossed)} files, or {len(running)} with those that run when idle too", flush=True)
