"""schemathesis against a real cluster. `make fuzz-api` runs the long form."""

import json
import subprocess
import sys

import jsonschema
import pytest

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
HI = [{"role": "user", "content": "Hi"}]
TOOL = {"name": "ping", "input_schema": {"type": "object", "additionalProperties": False}}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "天", "echo": True, "logprobs": 2, "return_token_ids": True}),
        ("/v1/chat/completions", {"messages": HI, "max_tokens": 4, "logprobs": True, "top_logprobs": 2}),
        ("/v1/chat/completions", {"messages": HI, "tools": [{"function": {"name": "a"}}], "tool_choice": "required"}),
        ("/v1/messages", {"messages": HI, "max_tokens": 50, "tools": [TOOL], "tool_choice": {"type": "any"}}),
        ("/tokenize", {"prompt": "a", "return_token_strs": True}),
    ],
)
def test_the_specification_describes_real_exchanges(cluster, path, body):
    specification = cluster.get("/openapi.json")
    operation = specification["paths"][path]["post"]
    for value, part in ((body, operation["requestBody"]), (cluster.post(path, body), operation["responses"]["200"])):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": specification["components"]})


def narrowed(specification):
    """Random values for forty fields are nearly always refused. Narrower ones reach the workers, and end soon."""
    small, token = {"type": "integer", "minimum": 1, "maximum": 3}, {"type": "integer", "minimum": 0, "maximum": 258}
    narrow = {"max_tokens": small, "n": small, "stop_token_ids": {"type": "array", "items": token, "maxItems": 3}}
    often_refused = {"best_of", "min_tokens", "max_completion_tokens", "logit_bias", "top_logprobs", "tool_choice"}
    often_refused |= {"guided_json", "guided_regex", "structured_outputs", "response_format", "output_config"}
    for name in ("ChatRequest", "CompletionRequest", "MessagesRequest"):
        body = specification["components"]["schemas"][name]
        fields = {key: narrow.get(key, value) for key, value in body["properties"].items() if key not in often_refused}
        body |= {
            "properties": fields,
            "required": sorted({*body["required"], "max_tokens"}),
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
