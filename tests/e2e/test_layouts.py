"""Roles with layouts of their own, from the HTTP API: the same bits, also when a rank is killed."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.clusters import start_cluster, wait_for
from tests.support.grammars import LAUNCHER
from tests.support.layouts import MODES, write_tiny
from tests.support.runners import some_tokens

pytestmark = pytest.mark.long

SMALL = {"step_tokens": 64, "max_running": 8, "kv_tokens": 8192, "local_prefill_tokens": 0, "draft_length": 3}
PATIENT = {"heartbeat_timeout": 60, "transfer_timeout": 120, "threads": 1}
PROMPTS = [some_tokens(length, seed=length) for length in (75, 1, 150, 32)]
LONG_ANSWER = 300
LONG_PROMPT = some_tokens(480, seed=7)


def of_role(role, mode, ranks):
    return {f"{role}_{flag}": value for flag, value in (MODES[mode] | {"tp": ranks}).items()}


def other_ranks(worker):
    return [child for child in psutil.Process(worker["pid"]).children() if LAUNCHER not in child.cmdline()]


def start_spare(cluster, role, usual, own):
    layout = dict.fromkeys(of_role(role, *usual)) | of_role(role, *own)
    spare = cluster.start_role(role, worker_id="spare", **layout)
    wait_for(lambda: len(cluster.workers(role, "ready")) == 2, cluster.log, timeout=300)
    return spare


def stream(cluster, prompt, count=24, on_progress=lambda found: None, **more):
    options = {"return_token_ids": True, "ignore_eos": True} | more
    sampling = {"max_tokens": count, "temperature": 0.8, "seed": 5, "logprobs": 1, "extra_body": options}
    found = []
    for chunk in cluster.client().completions.create(model=cluster.model_name, prompt=prompt, stream=True, **sampling):
        if chunk.choices[0].token_ids:
            found += zip(chunk.choices[0].token_ids, chunk.choices[0].logprobs.token_logprobs, strict=True)
        on_progress(found)
    return found


def answers(cluster):
    letters = {"structured_outputs": {"regex": "[a-d]{12}"}, "ignore_eos": False}
    with ThreadPoolExecutor() as pool:
        constrained = pool.submit(stream, cluster, PROMPTS[3], **letters)
        return [*pool.map(functools.partial(stream, cluster), PROMPTS), constrained.result()]


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """single(name) gives the model's settings, and what it answers with one rank in each role."""

    @functools.cache
    def served(name):
        flags = write_tiny(tmp_path_factory.mktemp("layouts"), name) | SMALL | PATIENT
        with start_cluster(**flags) as cluster:
            return flags, answers(cluster), stream(cluster, PROMPTS[0], LONG_ANSWER), stream(cluster, LONG_PROMPT)

    return served


@pytest.mark.parametrize(
    ("name", "prefill", "decode", "spare"),
    [
        ("dense", ("TP", 2), ("TP", 4), ("DP", 2)),
        ("qwen3.5", ("DP+EP", 2), ("EP", 2), ("TP", 1)),
        ("v4", ("EP", 2), ("DP+EP", 4), ("TP", 2)),
    ],
)
def test_a_killed_rank_s_stream_moves_to_a_worker_of_another_size(single, name, prefill, decode, spare):
    flags, expected, long_answer, _ = single(name)
    with start_cluster(**flags, **of_role("prefill", *prefill), **of_role("decode", *decode)) as cluster:
        assert answers(cluster) == expected
        wait_for(lambda: cluster.metric("vllm:spec_decode_num_draft_tokens_total"))
        (first,) = cluster.workers("decode")
        assert first["prompt_tokens_computed"] == 0
        ranks = other_ranks(first)
        assert len(ranks) == decode[1] - 1

        other = start_spare(cluster, "decode", decode, spare)

        def kill_a_rank(found):
            if len(found) > 20 and ranks:
                ranks.pop().kill()
                ranks.clear()

        # The first worker has this prompt's pages, so it gets the request.
        assert stream(cluster, PROMPTS[0], LONG_ANSWER, kill_a_rank) == long_answer
        assert cluster.metric("twostroke_readmissions_total"), "the answer ended before the kill"
        wait_for(
            lambda: any(each["pid"] == other.pid and each["kv_pages_cached"] for each in cluster.workers("decode"))
        )
        assert "other text" not in cluster.log()


@pytest.mark.parametrize(
    ("name", "prefill", "decode", "spare"),
    [
        ("dense", ("TP", 3), ("TP", 2), ("TP", 1)),
        ("qwen3.5", ("DP+EP", 2), ("TP", 1), ("TP", 3)),
        ("v4", ("EP", 2), ("DP+EP", 2), ("TP", 1)),
    ],
)
def test_a_prompt_whose_rank_is_killed_moves_to_a_worker_of_another_size(single, name, prefill, decode, spare):
    flags, _, _, expected = single(name)
    layouts = of_role("prefill", *prefill) | of_role("decode", *decode)
    with ThreadPoolExecutor() as pool, start_cluster(**flags | {"step_tokens": 4}, **layouts) as cluster:
        (first,), lengths = cluster.workers("prefill"), [0]
        victim = other_ranks(first)[-1]

        def some_kv_has_crossed():
            """The rank runs only for moments, so the prompt cannot get far between two looks."""
            victim.resume()
            time.sleep(0.01)
            victim.suspend()
            return cluster.metric("twostroke_kv_transfer_bytes_total")

        victim.suspend()
        try:
            answer = pool.submit(stream, cluster, LONG_PROMPT, on_progress=lambda found: lengths.append(len(found)))
            wait_for(some_kv_has_crossed)
            other = start_spare(cluster, "prefill", prefill, spare)
            assert not any(lengths), "the prompt ended before the kill"
        finally:
            victim.kill()
        assert answer.result() == expected
        assert cluster.metric("twostroke_readmissions_total") == 1
        wait_for(lambda: any(each["pid"] == other.pid and each["prompt_tokens_computed"] for each in cluster.workers()))
        assert cluster.workers("decode")[0]["prompt_tokens_computed"] == 0
