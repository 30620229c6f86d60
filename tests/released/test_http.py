"""The release's routes, request fields, response fields, headers, errors and metrics."""

import contextlib
import json
import subprocess
from collections import defaultdict

import pytest

from tests.released.http_probes import CHAT, describe, metric_facts, probe, send
from tests.released.stored_files import STORED
from tests.released.surface import FOLDER, assert_still_offered
from tests.support.clusters import TWOSTROKE, Server, as_flags, wait_for

CHATS, TEXTS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
REQUESTS = json.loads((FOLDER / "requests.json").read_text())

# Grammars and limits decide these answers, so that the model's random weights do not.
SHORT = {"max_tokens": 4, "ignore_eos": True}
STOPPED = {"guided_choice": ["one two"], "stop": "two"}
USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
CALL = {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}], "max_tokens": 200}
CALL |= {"tool_choice": "required", "parallel_tool_calls": False}
USE = {"tools": [{"name": "f", "input_schema": SCHEMA}], "max_tokens": 200}
USE |= {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
SAYS = {"output_config": {"format": {"type": "json_schema", "schema": {"const": "one two"}}}, "max_tokens": 50}

ANSWERS = {
    "chat": (CHATS, CHAT | STOPPED),
    "chat with extras": (
        CHATS,
        CHAT | SHORT | {"logprobs": True, "top_logprobs": 2, "return_token_ids": True, "logit_bias": {"70": 100}},
    ),
    "chat with a tool call": (CHATS, CHAT | CALL),
    "text": (TEXTS, {"prompt": "Hi"} | STOPPED),
    "text to a stop token": (TEXTS, {"prompt": "Hi", "logit_bias": {"70": 100}, "stop_token_ids": [70]}),
    "text with extras": (TEXTS, {"prompt": "Hi", "logprobs": 2, "echo": True, "return_token_ids": True} | SHORT),
    "message": (MESSAGES, CHAT | SAYS),
    "message to a stop sequence": (MESSAGES, CHAT | SAYS | {"stop_sequences": ["two"]}),
    "message to its limit": (MESSAGES, CHAT | SAYS | {"max_tokens": 1}),
    "message with a tool call": (MESSAGES, CHAT | USE),
}
OTHER_REPLIES = {
    "chat with usage": (CHATS, CHAT | STOPPED | {"stream": True, "stream_options": {"include_usage": True}}),
    "chat with running usage and drafts": (
        CHATS,
        CHAT | STOPPED | USAGE | {"stream": True, "return_draft_characters": True},
    ),
    "text with running usage": (TEXTS, {"prompt": "Hi", "stream": True} | STOPPED | USAGE),
    "count_tokens": (f"{MESSAGES}/count_tokens", CHAT),
    "tokenize": ("/tokenize", {"prompt": "Hi", "return_token_strs": True}),
    "tokenize with an unknown field": ("/tokenize", CHAT | {"colour": "blue"}),
    "detokenize": ("/detokenize", {"tokens": [70]}),
    **{path: (path,) for path in ("/v1/models", "/v1/models/", "/v1/models/tiny", "/health", "/metrics", "/")},
}
ERRORS = {
    "a bad value": (CHATS, CHAT | {"stop": ["x" * 2000]}),
    "a missing field": (CHATS, {}),
    "a near miss": (CHATS, CHAT | {"max_token": 1}),
    "an unsupported field": (TEXTS, {"prompt": "Hi", "use_beam_search": True}),
    "a bad grammar": (TEXTS, {"prompt": "Hi", "guided_regex": "("}),
    "a prompt that is too long": (TEXTS, {"prompt": [70] * 9000}),
    "a body that is not JSON": (CHATS, "{"),
    "a browser's form": (CHATS, "{}", {"origin": "http://localhost:3000", "content-type": "text/plain"}),
    "another model": (CHATS, CHAT | {"model": "another"}),
    "another model's card": ("/v1/models/another",),
    "an unknown route": ("/v1/unknown",),
    "the wrong method": (CHATS,),
    "a message without a limit": (MESSAGES, CHAT),
    "a message to another model": (MESSAGES, CHAT | {"max_tokens": 1, "model": "another"}),
}


def test_responses(cluster):
    sections = {}
    for name, (path, body) in ANSWERS.items():
        sections[name] = probe(cluster.url, path, body)
        sections[f"{name}, streamed"] = probe(cluster.url, path, body | {"stream": True})
    sections |= {name: probe(cluster.url, *request) for name, request in OTHER_REPLIES.items()}
    assert {facts["HTTP status"][0] for facts in sections.values()} == {"200"}
    assert_still_offered("responses", sections)


def test_errors(cluster):
    assert_still_offered("errors", {name: probe(cluster.url, *request) for name, request in ERRORS.items()})


def test_errors_of_a_router_without_workers(tmp_path):
    address = tmp_path / "address.json"
    settings = {"port": 0, "router": "tcp://127.0.0.1:0", "address_file": address, "max_queue": 2, "drain_timeout": 0}
    with contextlib.ExitStack() as stack:
        router = stack.enter_context(subprocess.Popen([*TWOSTROKE, "router", STORED / "model", *as_flags(settings)]))
        stack.callback(router.terminate)
        wait_for(lambda: address.exists() or router.poll() is not None)
        published = json.loads(address.read_text())
        assert published.keys() >= {"version", "url", "router"}
        url, body = published["url"], CHAT | {"max_tokens": 1, "stream": True}
        waiting = {path: stack.enter_context(contextlib.closing(send(url, path, body))) for path in (CHATS, MESSAGES)}
        wait_for(lambda: Server(url, "").get("/cluster")["waiting"] == 2)
        sections = {"/health": probe(url, "/health")}
        sections |= {f"{path} with a full queue": probe(url, path, body) for path in waiting}
        begun = {path: connection.getresponse() for path, connection in waiting.items()}  # by the first keep-alive
        router.terminate()
        sections |= {f"{path} failing in its stream": describe(response) for path, response in begun.items()}
    assert_still_offered("overload", sections)


def test_cluster_and_metrics(cluster):
    def drafts_counted():
        cluster.complete(max_tokens=64, temperature=1)
        return cluster.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total")

    wait_for(drafts_counted)
    metrics = metric_facts(cluster.request("/metrics")[1])
    assert_still_offered("monitoring", {"/cluster": probe(cluster.url, "/cluster"), "/metrics": metrics})


@pytest.mark.parametrize("path", REQUESTS)
def test_every_request_field_is_taken(cluster, path):
    for body in REQUESTS[path]:
        with contextlib.closing(send(cluster.url, path, body)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        assert response.status == 200 and '"error"' not in text, (body, text)
        assert response.getheader("x-twostroke-ignored") is None


def fields_of(schema, specification):
    """The types and the allowed words of each field, at any depth."""
    facts = defaultdict(set)

    def visit(node, path):
        if "$ref" in node:
            node = specification["components"]["schemas"][node["$ref"].rpartition("/")[2]]
        facts[path] |= {node.get("type", "null")} - {"null"}
        facts[path] |= set(map(json.dumps, node.get("enum", [node["const"]] if "const" in node else [])))
        for option in (*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())):
            visit(option, path)
        for name, member in node.get("properties", {}).items():
            visit(member, f"{path}.{name}".lstrip("."))
        if node.get("items"):
            visit(node["items"], f"{path}[]")

    visit(schema, "")
    return {path: found for path, found in facts.items() if path}


def test_the_specification_has_every_route_and_request_field(cluster):
    specification, sections = cluster.get("/openapi.json"), {"routes": {}}
    for path, operations in specification["paths"].items():
        sections["routes"][path.partition("{")[0]] = operations.keys()
        if "requestBody" in operations.get("post", ()):
            schema = operations["post"]["requestBody"]["content"]["application/json"]["schema"]
            sections[path] = fields_of(schema, specification)
    assert_still_offered("specification", sections)
