"""/openapi.json against real exchanges, and schemathesis against a real cluster. `make fuzz-api` runs the long form."""

import json
import subprocess
import sys

import jsonschema
import pytest

from tests.support.plain_http import send
from twostroke.router.core.sequence import DispatchError

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
HI = [{"role": "user", "content": "Hi"}]
TOOL = {"name": "ping", "input_schema": {"type": "object", "additionalProperties": False}}
CHAT, TEXT, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
RESPONSES, STORED = "/v1/responses", "/v1/responses/{response_id}"
EXTRAS = {"return_token_ids": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}


def closed(schema):
    """JSON Schema allows an object any field that it doesn't list. This allows none."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if "properties" in schema else {}
    return {key: closed(value) for key, value in schema.items()} | strict


def check_exchange(url, path, body=None, template=None, method=None):
    """Send a request, and check it and its response against the specification."""
    specification = send(url, "/openapi.json").json
    components = {"components": specification["components"]}
    operation = specification["paths"][template or path][(method or ("get" if body is None else "post")).lower()]
    reply = send(url, path, body, method=method)
    if body is not None and reply.status == 200:
        jsonschema.validate(body, operation["requestBody"]["content"]["application/json"]["schema"] | components)
    media_type = reply.headers.get_content_type()
    schema = operation["responses"][str(reply.status)]["content"][media_type]["schema"]
    if media_type == "text/event-stream":
        schema = schema["properties"]["data"]["contentSchema"]
        values = [json.loads(event) for event in reply.events if event != "[DONE]"]
    else:
        values = [reply.json if media_type == "application/json" else reply.text]
    assert values
    validator = jsonschema.Draft202012Validator(closed(schema | components))
    for value in values:
        validator.validate(value)
    return reply


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, {"prompt": "a"}),
        (TEXT, {"prompt": "天", "echo": True, "logprobs": 2} | EXTRAS),
        (CHAT, {"messages": HI, "max_tokens": 9, "stream_options": {"include_usage": True}}),
        (CHAT, {"messages": HI, "max_tokens": 4, "logprobs": True, "top_logprobs": 2, "return_draft_characters": True}),
        (CHAT, {"messages": HI, "tools": [{"function": {"name": "a"}}], "tool_choice": "required"} | EXTRAS),
        (MESSAGES, {"messages": HI, "max_tokens": 50, "tools": [TOOL], "tool_choice": {"type": "any"}}),
        (RESPONSES, {"input": HI, "max_output_tokens": 5, "metadata": {"a": "b"}}),
        (RESPONSES, {"input": "Hi", "tools": [{"type": "function", "name": "a"}], "tool_choice": "required"}),
    ],
)
def test_generated_responses_have_only_described_fields(cluster, path, body, stream):
    assert check_exchange(cluster.url, path, body | {"stream": stream}).status == 200


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        *((path, None, 200) for path in ("/v1/models", "/health", "/version", "/cluster", "/metrics", "/")),
        ("/tokenize", {"prompt": "a", "return_token_strs": True}, 200),
        ("/detokenize", {"tokens": [5]}, 200),
        ("/v1/messages/count_tokens", {"messages": HI}, 200),
        ("/v1/responses/input_tokens", {"input": HI}, 200),
        (RESPONSES, {}, 400),
        (CHAT, {}, 400),
        (MESSAGES, {}, 400),
    ],
)
def test_other_responses_have_only_described_fields(cluster, path, body, status):
    assert check_exchange(cluster.url, path, body).status == status


@pytest.mark.parametrize(("name", "status"), [("tiny", 200), ("other", 404)])
def test_a_model_card_has_only_described_fields(cluster, name, status):
    assert check_exchange(cluster.url, f"/v1/models/{name}", template="/v1/models/{model}").status == status


def test_stored_responses_have_only_described_fields(cluster):
    id = check_exchange(cluster.url, RESPONSES, {"input": "Hi", "max_output_tokens": 2}).json["id"]
    calls = [("", "GET"), ("/input_items", "GET"), ("/cancel", "POST"), ("", "DELETE")]
    for status in (200, 404):
        for tail, method in calls:
            assert check_exchange(cluster.url, f"{RESPONSES}/{id}{tail}", None, STORED + tail, method).status == status


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_reasoning_and_failures_have_only_described_fields(scripted, path):
    body = {"input": HI} if path == RESPONSES else {"messages": HI, "max_tokens": 50}
    scripted.script = ["<think>Hm.</think>", "Yes"]
    assert "Hm." in check_exchange(scripted.url, path, body).text
    scripted.script.append(DispatchError(503, "no_worker", "no decode worker"))
    streamed = check_exchange(scripted.url, path, body | {"stream": True}).text
    assert "Hm." in streamed and "no_worker" in streamed


def narrowed(specification):
    """Random values for forty fields are nearly always refused. Narrower ones reach the workers, and end soon."""
    small, token = {"type": "integer", "minimum": 1, "maximum": 3}, {"type": "integer", "minimum": 0, "maximum": 258}
    narrow = {"max_tokens": small, "n": small, "stop_token_ids": {"type": "array", "items": token, "maxItems": 3}}
    often_refused = {"best_of", "min_tokens", "max_completion_tokens", "logit_bias", "top_logprobs", "tool_choice"}
    often_refused |= {"guided_json", "guided_regex", "structured_outputs", "response_format", "output_config"}
    often_refused |= {"guided_grammar", "previous_response_id", "background", "text"}
    narrow["max_output_tokens"] = small
    for name in ("ChatRequest", "CompletionRequest", "MessagesRequest", "ResponsesRequest"):
        body = specification["components"]["schemas"][name]
        fields = {key: narrow.get(key, value) for key, value in body["properties"].items() if key not in often_refused}
        needed = {"input", "max_output_tokens"} if name == "ResponsesRequest" else {*body["required"], "max_tokens"}
        if name == "ResponsesRequest":
            fields["n"] = body["properties"]["n"]
        body |= {
            "properties": fields,
            "required": sorted(needed),
            "additionalProperties": False,
        }
    return specification


LONG = [pytest.mark.long, pytest.mark.timeout(3600)]


@pytest.mark.parametrize(
    ("change", "phases", "examples"),
    [
        (narrowed, "fuzzing", 10),
        pytest.param(narrowed, "fuzzing", 100, marks=LONG),
        pytest.param(dict, "coverage,fuzzing", 50, marks=LONG),
    ],
)
def test_schemathesis_finds_no_500_and_kills_no_process(cluster, tmp_path, change, phases, examples):
    before = [worker["pid"] for worker in cluster.workers()], cluster.pid_of("router")
    (tmp_path / "openapi.json").write_text(json.dumps(change(cluster.get("/openapi.json"))))
    options = ["--url", cluster.url, "--checks", CHECKS, "--phases", phases, "--max-examples", str(examples)]
    options += ["--seed", "0", "--request-timeout", "600", "--suppress-health-check", "all", "--no-color"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", "openapi.json", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(result.stdout, result.stderr)
    assert result.returncode == 0 and "generated" in result.stdout
    assert ([worker["pid"] for worker in cluster.workers()], cluster.pid_of("router")) == before
