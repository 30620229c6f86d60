"""A rolling restart under load, as its clients see it."""

import contextlib
import http.client
import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from tests.support.clusters import wait_for

PROMPTS = [f"{topic}: tell me all about it. " * words for topic in ("Rivers", "Engines") for words in (1, 20)]


@dataclass
class Seen:
    passed: Counter = field(default_factory=Counter)
    failed: list = field(default_factory=list)
    longest_gap: float = 0.0  # seconds between two events of a stream

    def __str__(self):
        return f"{dict(self.passed)} passed, {len(self.failed)} failed, longest gap {self.longest_gap:.1f} s"


def answer(client, server, prompt, tokens, stream, seen=None):
    reply = client.chat.completions.create(
        model=server.model_name,
        messages=[{"role": "user", "content": prompt}],
        max_tokens=tokens,
        temperature=0.8,
        seed=1,
        stream=stream,
        extra_body={"ignore_eos": True},
    )
    if not stream:
        return reply.choices[0].message.content
    text, last = "", time.monotonic()
    for chunk in reply:
        text += chunk.choices[0].delta.content or ""
        if seen:
            seen.longest_gap = max(seen.longest_gap, time.monotonic() - last)
        last = time.monotonic()
    assert chunk.choices[0].finish_reason == "length"
    return text


def two_turns(client, server, tokens, background):
    """An agent's way: the first response is followed by its id, and the second continues it."""
    fields = {"model": server.model_name, "max_output_tokens": tokens, "extra_body": {"ignore_eos": True, "seed": 1}}
    first = client.responses.create(input=PROMPTS[0], background=background, **fields)
    if background:
        first = list(client.responses.retrieve(first.id, stream=True))[-1].response
    second = list(client.responses.create(input="Go on.", previous_response_id=first.id, stream=True, **fields))
    return first.output_text, second[-1].response.output_text


@contextlib.contextmanager
def under_load(servers, tokens=200, clients=4):
    """Chats, stored responses and health checks, on kept connections and on new ones. Nothing is tried again."""
    with servers[0].client() as client:
        expected = {prompt: answer(client, servers[0], prompt, tokens, stream=False) for prompt in PROMPTS}
        turns = two_turns(client, servers[0], tokens, background=False)
    seen, done = Seen(), threading.Event()

    def repeat(kind, attempt):
        while not done.is_set():
            try:
                attempt()
                seen.passed[kind] += 1
            except Exception as error:
                seen.failed.append(f"{time.strftime('%X')} {kind}: {error!r} {error.__cause__!r}")
                time.sleep(0.1)

    def chat(server, number):
        prompts = itertools.islice(itertools.cycle(PROMPTS), number, None)

        def attempt():
            prompt = next(prompts)
            assert answer(client, server, prompt, tokens, number % 4 != 3, seen) == expected[prompt], "another text"

        with server.client() as client:
            repeat("requests", attempt)

    def respond(server):
        def attempt():
            assert two_turns(client, server, tokens, background=True) == turns, "another text"

        with server.client() as client:
            repeat("pairs of responses", attempt)

    def check_health(server, keeps_connection):
        def attempt():
            time.sleep(0.1)
            try:
                connection.request("GET", "/health", headers={} if keeps_connection else {"Connection": "close"})
                reply = connection.getresponse()
                assert (reply.read(), reply.status)[1] == 200, reply.status
            except OSError:
                connection.close()
                raise

        with contextlib.closing(http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=30)) as connection:
            repeat("health checks", attempt)

    with ThreadPoolExecutor(clients + 1 + 2 * len(servers)) as pool:
        work = [pool.submit(chat, server, number) for number, server in zip(range(clients), itertools.cycle(servers))]
        work += [pool.submit(respond, servers[-1])]
        work += [pool.submit(check_health, server, kept) for server in servers for kept in (False, True)]
        try:
            yield seen
        finally:
            done.set()
    for each in work:
        each.result()


def processes_of(server):
    """Every role's name, with its host and pid."""
    overview = server.get("/cluster")
    return {each["id"]: (each["host"], each["pid"]) for each in (*overview["workers"], *overview["routers"])}


def assert_restart_goes_unnoticed(servers, ask_for_it, log, **load):
    before, start = processes_of(servers[0]), len(log())
    with under_load(servers, **load) as seen:
        ask_for_it()
        wait_for(lambda: "the rolling restart" in log()[start:], log, timeout=500, interval=0.25)
        assert "the rolling restart is done" in log()[start:], log()
        wait_for(lambda: not set(processes_of(servers[0]).values()) & set(before.values()), log, interval=0.25)
        time.sleep(2)  # the last router's address is taken over after it has gone
    print(f"\nRolling restart of {len(before)} processes: {seen}")
    assert not seen.failed, (seen.failed, log())
    assert seen.passed.keys() == {"requests", "pairs of responses", "health checks"}
    assert processes_of(servers[0]).keys() == before.keys()
    return seen
