"""Roles with layouts of their own, from the HTTP API: the same bits, also when a rank is killed."""

import functools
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
            return flags, answers(cluster), stream(cluster, PROMPTS[0], LONG_ANSWER)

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
    def of_role(role, mode, ranks):
        return {f"{role}_{flag}": value for flag, value in (MODES[mode] | {"tp": ranks}).items()}

    flags, expected, long_answer = single(name)
    with start_cluster(**flags, **of_role("prefill", *prefill), **of_role("decode", *decode)) as cluster:
        assert answers(cluster) == expected
        wait_for(lambda: cluster.metric("vllm:spec_decode_num_draft_tokens_total"))
        (first,) = cluster.workers("decode")
        assert first["prompt_tokens_computed"] == 0
        ranks = [child for child in psutil.Process(first["pid"]).children() if LAUNCHER not in child.cmdline()]
        assert len(ranks) == decode[1] - 1

        own = dict.fromkeys(of_role("decode", *decode)) | of_role("decode", *spare)
        other = cluster.start_role("decode", worker_id="spare", **own)
        wait_for(lambda: len(cluster.workers("decode", "ready")) == 2, cluster.log, timeout=300)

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
