"""The client against scripted servers. Times are compared with what the server itself saw, so load can't skew them."""

import asyncio
import json
import socket
import statistics
import time

import pytest
from aiohttp import web

from tests.bench.mock_server import chunk, ending, event, mock_server
from tests.support.clusters import run_cli
from twostroke.bench.load.client import server_root
from twostroke.bench.load.measure import measure
from twostroke.bench.load.options import BenchOptions, parse_options
from twostroke.cluster.errors import UserError


def run(server, **options):
    return measure(server.url, BenchOptions(**{"warmup": 0, "num_prompts": 1} | options), detailed=True)


async def short_answer(server, body, send):
    await send(chunk(content="Hi") + ending(12, "stop"))


def test_the_queue_in_the_client_is_not_in_ttft():
    delays = []

    async def script(server, body, send):
        began = time.perf_counter()
        await send(chunk(role="assistant"))
        await asyncio.sleep(0.05)
        delays.append(1000 * (time.perf_counter() - began))
        await send(chunk(content="a"))
        await asyncio.sleep(0.01)
        await send(chunk(content="b") + ending(2))

    with mock_server(script) as server:
        result = run(server, num_prompts=200, max_concurrency=4)
    print(f"server {statistics.median(delays):.1f} ms", {key: result[key] for key in result if "median" in key})
    assert (result["completed"], server.most_open) == (200, 4)
    assert 50 <= result["median_ttft_ms"] < statistics.median(delays) + 40
    assert result["median_client_wait_ms"] > 24 * 60


def test_a_role_chunk_is_not_the_first_token():
    async def script(server, body, send):
        await send(chunk(role="assistant", content=""))
        await asyncio.sleep(0.3)
        await send(chunk(content="a"))
        await asyncio.sleep(0.6)
        await send(chunk(content="b") + ending(2))

    with mock_server(script) as server:
        assert 300 <= run(server, num_prompts=3)["median_ttft_ms"] < 600


def test_time_per_token_is_not_the_gap_between_chunks():
    async def script(server, body, send):
        began = time.perf_counter()
        for step in range(1, 26):
            await asyncio.sleep(began + 0.04 * step - time.perf_counter())
            await send(chunk(content="a b c d "))
        await send(ending(100))

    with mock_server(script) as server:
        result = run(server, num_prompts=3, max_concurrency=2)
    assert result["median_tpot_ms"] == pytest.approx(10, rel=0.25)
    assert result["median_itl_ms"] == pytest.approx(40, rel=0.25)
    assert result["itl_unit"] == "chunk"


def test_256_requests_are_open_at_once():
    everyone = asyncio.Event()

    async def script(server, body, send):
        if server.open == 256:
            everyone.set()
        await asyncio.wait_for(everyone.wait(), 60)
        await short_answer(server, body, send)

    with mock_server(script) as server:
        assert run(server, num_prompts=300, max_concurrency=256)["completed"] == 300
    assert server.most_open == 256


@pytest.mark.parametrize("fault", ["error event", "close", "reset", "silence", "status"])
def test_a_failure_is_counted_and_left_out(fault):
    async def script(server, body, send):
        if len(server.bodies) != 2:
            return await short_answer(server, body, send)
        if fault == "status":
            raise web.HTTPServiceUnavailable(text='{"error": {"message": "no worker"}}')
        await send(chunk(content="x") * 3)
        if fault == "error event":
            await send(event({"error": {"message": "worker died"}}) + ending(3))
        elif fault == "reset":
            await send(None)
        elif fault == "silence":
            await asyncio.sleep(5)

    with mock_server(script) as server:
        result = run(server, num_prompts=3, max_concurrency=1, timeout=1 if fault == "silence" else 60)
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (2, 1, 24)
    assert [bool(error) for error in result["errors"]] == [False, True, False]
    assert result["median_itl_ms"] is None  # only the failed stream had more than one chunk
    assert result["output_throughput"] == 24 / result["duration"]
    if fault == "status":
        assert result["failures"] == {"HTTP 503: no worker": 1}


def test_tokens_come_from_usage():
    with mock_server(short_answer) as server:
        result = run(server, output_len=100)
    assert server.bodies[0]["max_tokens"] == 100
    assert (result["total_output_tokens"], result["output_lens"], result["total_input_tokens"]) == (12, [12], 7)
    assert result["mean_tpot_ms"] == pytest.approx((result["mean_e2el_ms"] - result["mean_ttft_ms"]) / 11)


def test_arrivals_keep_their_rate_however_slow_the_answers():
    times, everyone = [], asyncio.Event()

    async def script(server, body, send):
        times.append(time.perf_counter())
        if len(times) == 100:
            everyone.set()
        await asyncio.wait_for(everyone.wait(), 60)
        await short_answer(server, body, send)

    with mock_server(script) as server:
        assert run(server, num_prompts=100, request_rate=100)["completed"] == 100
    assert 0.6 < times[-1] - times[0] < 2.5


def test_agentic_turns_carry_the_history_and_stop_at_a_failure():
    async def script(server, body, send):
        if len(server.bodies) == 5:
            raise web.HTTPBadRequest
        await send(chunk(content=f"answer {len(server.bodies)}") + ending(2))

    with mock_server(script) as server:
        result = run(server, workload="agentic", turns=3, num_prompts=7, max_concurrency=1)
    first, second, third, other = (body["messages"] for body in server.bodies[:4])
    assert second[:3] == [*first, {"role": "assistant", "content": "answer 1"}]
    assert third[:5] == [*second, {"role": "assistant", "content": "answer 2"}]
    assert other[0] == first[0] and len(first[0]["content"]) > 8000 and other[1] != first[1]
    assert (result["completed"], result["failed"], len(server.bodies)) == (5, 2, 6)


def test_acceptance_length_covers_the_measured_requests_alone():
    async def script(server, body, send):
        warm = sum("Warm-up" in each["messages"][0]["content"] for each in server.bodies)
        real = len(server.bodies) - warm
        counts = {"drafts": 500 + 9 * warm + 10 * real, "draft_tokens": 27 * warm + 30 * real}
        counts["accepted_tokens"] = 27 * warm + 15 * real
        server.metrics = "".join(
            f'vllm:spec_decode_num_{name}_total{{model_name="a b",engine="{engine}"}} {count}.0\n'
            for name, count in counts.items()
            for engine in (0, 1)
        )
        await short_answer(server, body, send)

    with mock_server(script, {"x-twostroke-acceptance": "synthetic"}) as server:
        result = run(server, num_prompts=4, warmup=2)
    assert (result["spec_decode_acceptance_length"], result["spec_decode_num_drafts"]) == (2.5, 80)
    assert result["acceptance"] == "synthetic"


def test_the_command_prints_a_table_and_writes_json(tmp_path):
    out = tmp_path / "new" / "result.json"
    flags = ["--num-prompts", 5, "--max-concurrency", 2, "--goodput", "ttft:60000", "--no-chat", "--api-key", "s3cret"]
    with mock_server(short_answer, {"x-twostroke-acceptance": "synthetic"}) as server:
        done = run_cli("bench", server.url + "/v1", *flags, "--out", out)
    result = json.loads(out.read_text())
    assert done.returncode == 0 and "per chunk" in done.stdout and "SYNTHETIC" in done.stdout
    assert set(server.paths) == {"/v1/completions"} and "s3cret" not in out.read_text()
    assert (result["version"], result["model_id"], result["completed"]) == (1, "mock", 5)
    assert result["request_goodput"] == result["request_throughput"]


def test_an_absent_server_is_one_clear_error():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="cannot reach"):
            measure(f"127.0.0.1:{reserved.getsockname()[1]}", BenchOptions())


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_spellings_of_a_url(suffix):
    assert server_root("localhost:8000" + suffix) == "http://localhost:8000"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"num_prompts": 0}, "--num-prompts must be at least 1"),
        ({"request_rate": float("nan")}, "must be a number"),
        ({"goodput": ["tfft:5"]}, "did you mean ttft"),
        ({"goodput": "ttft"}, "must be a number"),
        ({"extra_body": "[1]"}, "must be an object"),
    ],
)
def test_bad_options_are_named(given, message):
    with pytest.raises(UserError, match=message):
        parse_options(given)
