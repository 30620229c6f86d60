"""Streamed requests of every kind, and their answers in a form that doesn't depend on how the events were cut."""

import http.client
import json
import math
import random
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from urllib.parse import urlsplit

from tests.support.clients import varied_requests

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "pattern": "^[a-z ]{10,20}$"},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 31}, "maxItems": 4},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "forecast", "parameters": SCHEMA, "strict": True}}
COMPLETIONS = [
    {},
    {"n": 3, "temperature": 1},
    {"logprobs": 2},
    {"guided_regex": "([a-f]{3} [0-9]{2}; ){8}", "ignore_eos": False},
]
CHATS = [
    {"n": 2, "logprobs": True, "top_logprobs": 3, "ignore_eos": True},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}},
    {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
    {"tools": [TOOL], "tool_choice": "auto", "n": 2},
]
MESSAGES = [
    {"stop_sequences": ["zq"]},
    {"tools": [{"name": "forecast", "input_schema": SCHEMA}], "tool_choice": {"type": "tool", "name": "forecast"}},
]
# These name a response or an event, or say what the prefix cache held.
VARYING = {"id", "created", "object", "model", "type", "index", "input_tokens", "cache_read_input_tokens"}


def mixed_requests(count, max_tokens, seed):
    """(path, body) pairs: half are completions, and the rest chats on OpenAI's route and on Anthropic's."""
    rng, requests = random.Random(seed), []
    chats = [("/v1/chat/completions", kind) for kind in CHATS] + [("/v1/messages", kind) for kind in MESSAGES]
    for index, plain in enumerate(varied_requests(count // 2, max_tokens, (1, 40, 300, 700, 1500), seed)):
        requests.append(("/v1/completions", plain | {"ignore_eos": True} | COMPLETIONS[index % len(COMPLETIONS)]))
        question = {"role": "user", "content": "".join(rng.choices("abcdefg ", k=rng.choice([5, 300, 1000])))}
        path, kind = chats[index % len(chats)]
        requests.append(
            (path, {"messages": [question], "max_tokens": max_tokens, "seed": index, "temperature": 1} | kind)
        )
    return requests


@dataclass
class Answer:
    content: defaultdict = field(default_factory=lambda: defaultdict(list))  # characters or numbers, by their place
    error: object = None
    heard_at: list = field(default_factory=list)  # the time of each event
    port: int | None = None  # of the client's end

    def longest_pause(self, since=-math.inf, until=math.inf):
        """Of those that began in this time, and as far as they lie in it."""
        pauses = (min(end, until) - begin for begin, end in pairwise(self.heard_at) if since <= begin < until)
        return max(pauses, default=0.0)

    def take(self, value, place=()):
        if isinstance(value, dict):
            for key in value.keys() - VARYING:
                self.take(value[key], (*place, value.get("index"), key))
        elif isinstance(value, list):
            for item in value:
                self.take(item, place)
        elif value not in (None, ""):
            self.content[place] += value if isinstance(value, str) else [value]


def read_stream(cluster, path, body):
    url, answer, is_whole = urlsplit(cluster.url), Answer(), False
    body = json.dumps(body | {"model": cluster.model_name, "stream": True})
    try:
        with closing(http.client.HTTPConnection(url.hostname, url.port, timeout=170)) as connection:
            connection.connect()
            answer.port = connection.sock.getsockname()[1]
            connection.request("POST", path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                answer.error = (response.status, response.read())
            for line in response:
                is_whole |= line.startswith((b"data: [DONE]", b'data: {"type":"message_stop"'))
                if line.startswith(b"data: {") and line.endswith(b"\n"):
                    answer.heard_at.append(time.monotonic())
                    event = json.loads(line[6:])
                    answer.error = answer.error or event.get("error")
                    answer.take(event)
    except (OSError, http.client.HTTPException) as error:
        answer.error = error
    if not is_whole:
        answer.error = answer.error or "the stream was cut short"
    return answer
