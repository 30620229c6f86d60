"""Traces written here, replayed against servers that record what arrives and when."""

import asyncio
import json
import os
import random
import time
from itertools import takewhile
from operator import eq

import pytest
from aiohttp import web

from tests.bench.mock_server import DONE, MockServer, chunk, ending, event, mock_server
from tests.support.clusters import run_cli
from twostroke.bench.load import replay
from twostroke.bench.load.measure import build_workload, measure
from twostroke.bench.load.options import parse_options
from twostroke.bench.load.stream import Outcome
from twostroke.bench.load.summary import summarize
from twostroke.bench.load.traces import read_traces
from twostroke.cluster.errors import UserError


def turn(t, blocks, rest=0, out=4, **fields):
    return {"t": t, "type": "n", "in": 64 * len(blocks) + rest, "out": out, "hash_ids": list(blocks), **fields}


def subagent(t, seconds, *requests):
    return {"t": t, "type": "subagent", "duration_ms": seconds and 1000 * seconds, "requests": list(requests)}


def conversation(*requests, scope="local"):
    return {"id": "c", "block_size": 64, "hash_id_scope": scope, "requests": list(requests)}


def arrival(milliseconds, tokens, blocks, out=4):
    return {"timestamp": milliseconds, "input_length": tokens, "output_length": out, "hash_ids": blocks}


def written(folder, *records):
    (folder / "trace.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / "trace.jsonl"


class Recorder:
    """A server with a perfect cache of words. It knows a request by its `max_tokens`."""

    def __init__(self, seconds=lambda name: 0):
        self.seconds, self.prompts, self.began, self.ended = seconds, [], {}, {}

    async def __call__(self, server, body, send):
        name, words = body["max_tokens"], body["messages"][0]["content"].split()
        cached = max((sum(takewhile(bool, map(eq, words, earlier))) for earlier in self.prompts), default=0)
        self.prompts.append(words)
        self.began[name] = time.perf_counter()
        await asyncio.sleep(self.seconds(name))
        self.ended[name] = time.perf_counter()
        usage = {"prompt_tokens": len(words), "completion_tokens": name}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        await send(chunk("length", content=words[-1]) + event({"choices": [], "usage": usage}) + DONE)


def run(path, script, **flags):
    options = parse_options({"workload": str(path), "warmup": 0} | flags)
    workload = build_workload(options, whole_trace="num_prompts" not in flags)
    with mock_server(script) as server:
        return measure(server.url, options, detailed=True, workload=workload), server


def test_prompts_share_what_their_blocks_share(tmp_path):
    first = conversation(turn(0, [1, 2], 10), turn(1, [1, 2, 3], 5, out=0), turn(2, [1, 4, 3], out=9))
    result, server = run(written(tmp_path, first, first), seen := Recorder(), time_scale=0, max_concurrency=1)
    one, two, three, other = seen.prompts[:4]
    assert result["input_lens"] == [138, 197, 192] * 2 and result["output_lens"] == [4, 1, 9] * 2
    assert one[:128] == two[:128] and one[128:] != two[128:138]
    assert three[:64] == two[:64] and three[64:70] != two[64:70] and three[128:] == two[128:192]
    assert other[:6] != one[:6] and all(body["ignore_eos"] for body in server.bodies)
    assert result["ideal_computed_tokens"] == 2 * (138 + 69 + 128)
    assert result["ideal_cache_hit_rate"] == pytest.approx(192 / 527)


def test_ids_are_shared_by_global_traces_and_by_mooncakes_requests(tmp_path):
    shared = conversation(turn(0, [1, 2]), scope="global")
    result, _ = run(written(tmp_path, shared, shared), Recorder(), max_concurrency=1)
    assert result["cache_hit_rate"] == result["ideal_cache_hit_rate"] == 0.5

    path = written(tmp_path, arrival(0, 600, [0, 1]), arrival(0, 1100, [0, 2, 3]), arrival(0, 600, [0, 1]))
    result, _ = run(path, Recorder(), max_concurrency=1)
    assert result["ideal_computed_tokens"] == 600 + 588 and result["total_input_tokens"] == 2300


@pytest.mark.parametrize("scale", [1, "1/3", 0.05, "1/100"])
def test_the_ideal_is_what_a_perfect_cache_hits(tmp_path, scale):
    rng, ids, records = random.Random(0), iter(range(10**6)), []
    for _ in range(3):
        blocks, turns = [], []
        for t in range(8):
            blocks = blocks[: len(blocks) - rng.choice([0, 0, 30])] + [next(ids) for _ in range(rng.randint(40, 90))]
            turns.append(turn(t, blocks, rng.randrange(64)))
        records.append(conversation(*turns))
    result, _ = run(written(tmp_path, *records), Recorder(), scale=scale, time_scale=0)
    factor = result["options"].get("scale", 1)
    assert result["input_lens"] == [round(each["in"] * factor) for record in records for each in record["requests"]]
    chance = result["total_cached_tokens"] - (result["total_input_tokens"] - result["ideal_computed_tokens"])
    assert 0 <= chance <= 4 and 0.5 < result["ideal_cache_hit_rate"] < 0.9  # other blocks may open with one word


def test_a_trace_that_runs_out_returns_with_other_words(tmp_path):
    path = written(tmp_path, arrival(0, 512, [0]), arrival(1, 1024, [0, 1]))
    result, _ = run(path, whole := Recorder(), num_prompts=4, max_concurrency=1)
    assert result["ideal_computed_tokens"] == 2048 and whole.prompts[0][:9] != whole.prompts[2][:9]
    run(path, later := Recorder(), num_prompts=3, skip=1, max_concurrency=1)
    run(path, reseeded := Recorder(), seed=1, max_concurrency=1)
    assert later.prompts == whole.prompts[1:] and reseeded.prompts[0] != whole.prompts[0]


@pytest.mark.parametrize("inner", [0, 40], ids=["its own times", "the conversation's times"])
def test_pauses_follow_answers_and_a_parent_waits_for_its_subagents(tmp_path, inner):
    path = written(
        tmp_path,
        conversation(
            turn(0, [1], out=1, api_time=20),
            subagent(40, 300, turn(inner, [5], out=2, api_time=200), turn(inner + 220, [5, 6], out=3, api_time=80)),
            subagent(41, None, turn(0, [7], out=4, api_time=9)),
            turn(60, [1, 2], out=5, api_time=None),  # while the first subagent runs
            turn(350, [1, 2, 3], out=6, think_time=280),
        ),
    )
    result, _ = run(path, seen := Recorder(lambda name: 0.8 if name == 2 else 0.05), time_scale=0.01)
    began, ended = seen.began, seen.ended
    assert result["output_lens"] == [1, 2, 3, 4, 5, 6]
    for later, earlier, pause in [(2, 1, 0.2), (3, 2, 0.2), (5, 4, 0.1), (6, 3, 0.1)]:
        assert pause - 0.01 < began[later] - ended[earlier] < pause + 1.5, (later, earlier)
    assert began[4] < ended[2] and began[5] < ended[2]


def test_mooncakes_requests_arrive_however_slow_the_answers(tmp_path):
    path = written(tmp_path, *(arrival(9000 + 2000 * n, 9, [n], out=n) for n in (3, 1, 2)))
    run(path, seen := Recorder(lambda name: 1.0 if name == 1 else 0), time_scale=0.1)
    assert list(seen.began) == [1, 2, 3] and seen.began[3] - seen.began[1] > 0.3 and seen.began[3] < seen.ended[1]


def test_concurrency_counts_conversations(tmp_path):
    each = conversation(subagent(0, 9, turn(0, [1], api_time=9)), subagent(0, 9, turn(0, [2], api_time=9)))
    result, server = run(written(tmp_path, *[each] * 4), Recorder(lambda _: 0.3), max_concurrency=2)
    assert (result["completed"], server.most_open) == (8, 4) and result["p99_client_wait_ms"] > 250


def test_long_pauses_are_cut_and_a_duration_ends_the_run(tmp_path, monkeypatch):
    path = written(tmp_path, conversation(*(turn(10**6 * n, [1], out=n + 1) for n in range(3))))
    assert 0.55 < run(path, Recorder(), time_scale=0.001)[0]["duration"] < 60
    assert run(path, Recorder(), duration=0.2)[0]["output_lens"] == [1]
    monkeypatch.setattr(replay, "LONGEST_IDLE", 0.1)
    assert 0.2 < run(path, Recorder())[0]["duration"] < 60


def test_a_failed_request_ends_no_conversation_and_fills_no_ideal_cache(tmp_path):
    async def script(server, body, send):
        if len(server.bodies) == 1:
            raise web.HTTPBadRequest
        await send(chunk(content="a") + ending(1))

    result, _ = run(written(tmp_path, conversation(*(turn(t, [1, 2]) for t in range(3)))), script, time_scale=0)
    assert (result["completed"], result["failed"], result["ideal_cache_hit_rate"]) == (2, 1, 0.5)


def test_requests_that_the_server_cant_hold_are_announced_with_a_scale_that_fits(tmp_path, monkeypatch, capsys):
    async def models(*_):
        return web.json_response({"data": [{"id": "mock", "max_model_len": 200}, {"id": "other", "max_model_len": 9}]})

    monkeypatch.setattr(MockServer, "models", models)
    path = written(tmp_path, arrival(0, 150, [0], out=50), arrival(0, 150, [0], out=51), arrival(0, 1000, [0, 1]))
    run(path, Recorder())
    warning = "warning: 2 of the trace's 3 requests exceed the server's context of 200; --scale 1/6 fits them all\n"
    assert capsys.readouterr().err == warning
    result, _ = run(path, Recorder(), scale="1/6")
    assert not capsys.readouterr().err and max(result["input_lens"]) + max(result["output_lens"]) <= 200


def test_the_score_counts_the_first_token_and_the_slow_tail():
    outcomes = [Outcome(ended=10.0 * n, chunk_times=[10.0 * n], output_tokens=100) for n in range(1, 12)]
    assert summarize(outcomes, {})["p90_e2e_norm_intvty"] == pytest.approx(1.0)


def test_every_layout_reads_the_same(tmp_path):
    records = [conversation(turn(0, [1], api_time=2), turn(5, [1, n])) for n in (2, 3)]
    clean = read_traces(written(tmp_path, *records))
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/README.md").write_text("Two traces")
    for name, record in zip(("a.json", "b.JSON"), records, strict=True):
        (tmp_path / "folder" / name).write_text(json.dumps(record, indent=1), encoding="utf-16", newline="\r\n")
    loose = json.dumps(records).replace("hash_ids", "Hash_IDs").replace("[1, 2]", '["1", 2.0]').replace("128", '"128"')
    (tmp_path / "array.txt").write_text(loose, encoding="utf-8-sig")
    assert read_traces(tmp_path / "folder") == read_traces(tmp_path / "array.txt") == clean
    assert replay.is_trace(str(tmp_path / "array.txt")) and replay.is_trace(str(tmp_path / "folder/a.json"))
    assert not replay.is_trace(str(written(tmp_path, {"prompt": 'Explain {"hash_ids": [1]}'})))


@pytest.mark.parametrize(
    ("record", "flags", "cause"),
    [
        ({"input_length": 9, "output_length": 1, "hash_ids": [1]}, {}, "line 2 has no `timestamp`"),
        (arrival(0, 64, [1, 2, 3, 4]), {}, "too many for 64 tokens in blocks of 512; give its block_size"),
        (arrival(0, 10**9, [1]), {}, "input_length must be at most"),
        (arrival(float("nan"), 9, [1]), {}, "timestamp must be a number"),
        (arrival(0, 9, [[1]]), {}, "each of hash_ids must be a whole number"),
        (conversation(subagent(1, 1, turn(0, [1], out="many"))), {}, "line 2, request 1, request 1: out must be"),
        (conversation(turn(0, [1]), scope="team"), {}, "local or global"),
        (arrival(0, 9, [1]), {"request_rate": 2}, "its own timing"),
        (arrival(0, 9, [1]), {"scale": 32}, "--scale must be at most 1"),
        (arrival(0, 9, [1]), {"scale": "1/0"}, "--scale must be at least 1"),
        (arrival(0, 9, [1]), {"scale": 0.5, "workload": "chat"}, "--scale is only for traces"),
    ],
)
def test_mistakes_are_named(tmp_path, record, flags, cause):
    path = written(tmp_path, arrival(0, 9, [1]), record)
    with pytest.raises(UserError, match=cause):
        build_workload(parse_options({"workload": str(path)} | flags))


def test_the_command_replays_a_whole_trace_and_records_its_origin(tmp_path):
    path = written(tmp_path, *(arrival(n, 1024, [0, n + 1]) for n in range(70)))

    def answering(body):
        async def handle(_):
            return web.json_response(body)

        return handle

    described = {"revision": "abc", "workers": [{"id": "decode-0", "hardware": "a chip"}, {"id": "detokenizer"}]}
    routes = [web.get("/version", answering({"version": "9.9"})), web.get("/cluster", answering(described))]
    with mock_server(Recorder(), routes=routes) as server:
        done = run_cli("bench", server.url, "--workload", path, "--scale", "1/16", "--out", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "out.json").read_text())
    assert (result["completed"], result["num_prompts"], result["longest_prompt"]) == (70, 70, 64)
    assert "ideal 49.3%" in " ".join(done.stdout.split())
    assert f"twostroke {result['twostroke_version']}\n" == run_cli("--version").stdout
    assert (result["server_version"], result["revision"]) == ("9.9", "abc")
    assert result["hardware"]["workers"] == {"decode-0": "a chip"}
    assert f", {len(os.sched_getaffinity(0))} cores, " in result["hardware"]["client"]
