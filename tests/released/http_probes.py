"""Sends requests, and describes the replies as facts."""

import contextlib
import http.client
import json
from collections import defaultdict
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from tests.released.surface import shape

# Fields and headers whose values clients match on.
CONSTANTS = ("object", "type", "role", "finish_reason", "stop_reason", "code", "param", "owned_by", "status")
CONSTANTS += ("state", "acceptance", "kind", "precision", "stored_precision", "running_precision")
CONSTANT_HEADERS = ("cache-control", "x-accel-buffering", "x-content-type-options", "x-twostroke-acceptance")
CONSTANT_HEADERS += ("x-twostroke-ignored", "access-control-allow-origin")
LIST_HEADERS = ("allow", "access-control-allow-methods", "access-control-expose-headers")
TRANSPORT_HEADERS = ("date", "content-length", "transfer-encoding", "connection", "vary")
CONSTANT_LABELS = ("engine", "role", "finished_reason", "code", "reason")

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


def send(url, path, body=None, headers=None, method=None):
    """Returns the connection, without waiting for the reply."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=170)
    data = body if body is None or isinstance(body, str) else json.dumps(body)
    method = method or ("GET" if body is None else "POST")
    connection.request(method, path, data, {"content-type": "application/json"} | (headers or {}))
    return connection


def probe(url, *arguments, **options):
    with contextlib.closing(send(url, *arguments, **options)) as connection:
        return describe(connection.getresponse())


def describe(response):
    facts = {"HTTP status": [str(response.status)]}
    for name, value in response.getheaders():
        if name.lower() not in TRANSPORT_HEADERS:
            facts[f"header {name.lower()}"] = header_facts(name.lower(), value)
    kind, text = response.headers.get_content_type(), response.read().decode()
    if kind == "application/json":
        facts |= shape([json.loads(text)], CONSTANTS, opaque=["top_logprobs"] if '"text_offset"' in text else ())
    elif kind == "text/event-stream":
        facts |= stream_facts(text)
    return facts


def header_facts(name, value):
    if name in LIST_HEADERS:
        return value.replace(",", " ").split()
    if name == "x-request-id":
        return [value.rstrip("0123456789abcdef")]
    if name in ("content-type", "www-authenticate"):
        return [value.split()[0].rstrip(";")]
    return [value] if name in CONSTANT_HEADERS else []


def stream_facts(text):
    lines = [line.partition(": ")[::2] for line in text.splitlines() if line]
    data = [value for field, value in lines if field == "data"]
    documents = [json.loads(value) for value in data if value != "[DONE]"]
    facts = shape(documents, CONSTANTS, opaque=["top_logprobs"] if '"text_offset"' in text else ())
    facts["last event"] = [data[-1] if data[-1] == "[DONE]" else documents[-1]["type"]]
    if names := {value for field, value in lines if field == "event"}:
        facts["event names"] = names
    return facts


def metric_facts(text):
    """Each sample's name, with its family's type and its labels."""
    facts = defaultdict(set)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            facts[sample.name] |= {family.type, *(f"label {label}" for label in sample.labels)}
            facts[sample.name] |= {f"{key}={value}" for key, value in sample.labels.items() if key in CONSTANT_LABELS}
    return dict(facts)
