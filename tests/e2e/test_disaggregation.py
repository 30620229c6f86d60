"""The hand-off, and the promise that the text depends on the request alone, through real clusters."""

import random
import time

import pytest

from tests.support.clients import (
    Listener,
    complete_all,
    computed,
    post,
    prompt_of,
    varied_requests,
    wait_until_idle,
)
from tests.support.clusters import start_cluster

REQUESTS = varied_requests(14) + varied_requests(2, lengths=(1025, 5000), seed=1)
PRESSING = varied_requests(32, max_tokens=300, lengths=(20, 33, 64), seed=2)


@pytest.fixture(scope="module")
def plain(tiny_model):
    """The texts of the simplest server: one worker, no drafts, no cache, one request at a time."""
    with start_cluster(tiny_model, prefill=0, draft="none", prefix_cache_tokens=0) as cluster:
        texts = [cluster.complete(**request) for request in REQUESTS]
        assert computed(cluster, "decode") == sum(len(request["prompt"]) for request in REQUESTS)
        assert cluster.metric("twostroke_kv_transfer_bytes_total") == 0
        assert len(set(texts)) == len(texts)
        return {"usual": texts, "pressing": complete_all(cluster, PRESSING)}


@pytest.fixture(scope="module")
def cramped(tiny_model):
    with start_cluster(tiny_model, draft="lookup", draft_length=5, kv_tokens=2048) as cluster:
        yield cluster


def test_prefill_computes_every_prompt_token_and_decode_none(cluster):
    wait_until_idle(cluster)
    before = {role: computed(cluster, role) for role in ("prefill", "decode")}
    sent, drafts = (
        cluster.metric(name) for name in ("twostroke_kv_transfer_bytes_total", "vllm:spec_decode_num_drafts_total")
    )
    lengths = (1, 16, 17, 1025, 5000)
    for length in lengths:
        body = {"model": "tiny", "prompt": prompt_of(length, f"own {length}"), "max_tokens": 24, "ignore_eos": True}
        assert cluster.post("/v1/completions", body)["usage"]["completion_tokens"] == 24
    wait_until_idle(cluster)
    assert computed(cluster, "prefill") - before["prefill"] == sum(lengths)
    assert computed(cluster, "decode") == before["decode"]
    assert cluster.metric("twostroke_kv_transfer_bytes_total") > sent
    assert cluster.metric("vllm:spec_decode_num_drafts_total") > drafts


def test_one_and_one_with_a_head_gives_the_same_text_cold_and_warm(plain, cluster):
    assert complete_all(cluster, REQUESTS) == plain["usual"]
    before = computed(cluster, "prefill"), computed(cluster, "decode")
    assert [cluster.complete(**request) for request in REQUESTS] == plain["usual"]
    assert computed(cluster, "prefill") - before[0] <= 16 * len(REQUESTS)
    assert computed(cluster, "decode") == before[1]


def test_two_and_two_with_planned_lengths_gives_the_same_text(plain, wide):
    assert complete_all(wide, REQUESTS) == plain["usual"]
    wait_until_idle(wide)
    assert all(worker["prompt_tokens_computed"] for worker in wide.workers("prefill"))
    assert all(worker["kv_pages_cached"] for worker in wide.workers("decode"))


def test_lookup_drafts_give_the_same_text(plain, cramped):
    assert complete_all(cramped, REQUESTS[:-1]) == plain["usual"][:-1]


def test_requests_that_outgrow_the_pool_are_preempted_and_keep_their_text(plain, cramped):
    assert complete_all(cramped, PRESSING) == plain["pressing"]
    assert cramped.metric("vllm:num_preemptions_total") > 0
    assert cramped.metric("twostroke_readmissions_total", reason="preempted") > 0
    wait_until_idle(cramped)


def test_a_prompt_that_can_never_fit_gets_a_400(cramped):
    body = {"model": cramped.model_name, "prompt": prompt_of(3000, 0), "max_tokens": 1, "stream": True}
    status, text = cramped.request("/v1/completions", body)
    assert status == 400 and "--kv-tokens" in text


def test_an_answer_that_outgrows_the_pool_ends_with_it(cramped):
    answer = cramped.post("/v1/completions", {"prompt": prompt_of(2000, 0), "max_tokens": 100, "ignore_eos": True})
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == ("length", 2048)


def test_a_first_token_that_is_eos_never_reaches_decode(cluster):
    wait_until_idle(cluster)
    drafts = cluster.metric("vllm:spec_decode_num_drafts_total")
    body = {"model": "tiny", "prompt": prompt_of(100, "eos"), "logit_bias": {"2": 100}}
    (choice,) = cluster.post("/v1/completions", body)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    wait_until_idle(cluster)
    assert cluster.metric("vllm:spec_decode_num_drafts_total") == drafts


def test_clients_that_hang_up_around_the_transfer_free_their_pages(plain, cluster):
    rng = random.Random(0)
    aborted = cluster.metric("vllm:request_success_total", finished_reason="abort")
    for index in range(200):
        request = {"prompt": prompt_of(rng.choice([20, 200, 600]), f"abort {index}"), "max_tokens": 7000}
        if index % 4 == 0:
            Listener(cluster, request).wait_for_text().hang_up()
        else:
            connection = post(cluster, request, stream=index % 4 != 1)
            time.sleep(rng.uniform(0, 0.008))
            connection.close()
    wait_until_idle(cluster)
    assert cluster.metric("vllm:request_success_total", finished_reason="abort") - aborted >= 50
    assert cluster.complete(**REQUESTS[5]) == plain["usual"][5]


def test_a_follow_up_turn_runs_where_its_history_is(cluster):
    letters = {str(token): 100 for token in range(67, 93)}  # a to z, so that the text tokenizes back to the same ids
    opening = "A conversation that no other test has had. " * 3
    history = opening + cluster.complete(opening, max_tokens=64, logit_bias=letters)
    wait_until_idle(cluster)
    before = computed(cluster, "prefill"), computed(cluster, "decode")
    cluster.complete(history + " And then?")
    assert computed(cluster, "prefill") == before[0]
    assert 10 <= computed(cluster, "decode") - before[1] <= 10 + 17
