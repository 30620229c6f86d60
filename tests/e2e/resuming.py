"""A client that resumes background responses with the `openai` library, and what it must end up with."""

import random
import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import cycle

import httpx2
import openai

from tests.e2e.traffic import SCHEMA

FORECAST = {"type": "function", "name": "forecast", "parameters": SCHEMA, "strict": True}
SHELL = {
    "type": "custom",
    "name": "shell",
    "format": {"type": "grammar", "syntax": "regex", "definition": "([a-f]{3} [0-9]{2}; ){8}"},
}
KINDS = [
    {"extra_body": {"ignore_eos": True}},
    {"text": {"format": {"type": "json_schema", "name": "trip", "schema": SCHEMA}}},
    {"tools": [FORECAST], "tool_choice": "required"},
    {"tools": [SHELL], "tool_choice": {"type": "custom", "name": "shell"}},
    {"extra_body": {"ignore_eos": True, "stop": ["zq", "e "], "frequency_penalty": 0.5}},
    {"extra_body": {"ignore_eos": True}, "begun": "<think>Hm"},  # reasoning, under --reasoning-parser think
]
LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
PATIENCE_SECONDS = 170


def response_requests(count, max_tokens, seed):
    rng, requests = random.Random(seed), []
    for index in range(count):
        kind = dict(KINDS[index % len(KINDS)])
        items = [{"role": "user", "content": "".join(rng.choices("abcdefg ", k=rng.choice([5, 300, 1000])))}]
        if begun := kind.pop("begun", None):
            items.append({"role": "assistant", "content": begun, "status": "incomplete"})
        kind["extra_body"] = kind.get("extra_body", {}) | {"seed": index}
        requests.append({"input": items, "max_output_tokens": max_tokens, "temperature": 1} | kind)
    return requests


def text_of(item):
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    return item.input if item.type == "custom_tool_call" else item.arguments


def outcome(response):
    """All that the request decides."""
    items = [(item.type, getattr(item, "name", None), text_of(item), item.status) for item in response.output]
    return response.status, items, response.usage and response.usage.output_tokens


@dataclass
class Resumed:
    events: list = field(default_factory=list)  # of all its connections
    broken: int = 0  # connections that broke after its first event
    refused: int = 0  # times that the store was unavailable
    longest_pause: float = 0.0

    def fault(self, expected):
        """How it differs from `expected`, a response that was generated in the foreground and undisturbed."""
        if not self.events or self.events[-1].type not in LAST_EVENTS:
            return "it never ended"
        if [event.sequence_number for event in self.events] != list(range(len(self.events))):
            return "an event came twice or never"
        response, deltas, ids = self.events[-1].response, defaultdict(str), defaultdict(set)
        for event in self.events:
            if event.type.endswith(".delta"):
                deltas[event.output_index] += event.delta
            elif event.type.startswith("response.output_item."):
                ids[event.output_index].add((event.item.id, getattr(event.item, "call_id", None)))
        if outcome(response) != outcome(expected):
            return f"{response.id} is another answer: {response.error or outcome(response)}"
        if [deltas[index] for index in range(len(expected.output))] != list(map(text_of, expected.output)):
            return f"the deltas of {response.id} don't add up to its items"
        if list(ids.values()) != [{(item.id, getattr(item, "call_id", None))} for item in response.output]:
            return f"the ids in {response.id} changed"
        return None


def read_resumed(clients, model, fields, rng, answer=None, hang_up=0.005):
    """Resume whenever the connection breaks, with the next of `clients`. It also hangs up now and then."""
    answer, heard_at, turns = answer or Resumed(), time.monotonic(), cycle(clients)
    events = answer.events
    while time.monotonic() - heard_at < PATIENCE_SECONDS and not (events and events[-1].type in LAST_EVENTS):
        client = next(turns)
        try:
            if events:
                cursor = events[-1].sequence_number
                stream = client.responses.retrieve(events[0].response.id, stream=True, starting_after=cursor)
            else:
                stream = client.responses.create(model=model, background=True, stream=True, **fields)
            with stream:
                for event in stream:
                    events.append(event)
                    now = time.monotonic()
                    answer.longest_pause, heard_at = max(answer.longest_pause, now - heard_at), now
                    if rng.random() < hang_up:
                        break
        except (openai.APIConnectionError, httpx2.TransportError):
            answer.broken += bool(events)
            time.sleep(0.05)
        except openai.APIError as error:  # a router that freezes in a write keeps SQLite's lock
            if error.code != "store_unavailable":
                raise
            answer.refused += 1
            time.sleep(1)
    return answer
