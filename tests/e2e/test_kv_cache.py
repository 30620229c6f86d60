"""Windows, choices and salts, through real clusters."""

import pytest

from tests.support.clients import Listener, computed, prompt_of, wait_until_idle
from tests.support.clusters import start_cluster, wait_for
from tests.support.runners import assert_greedy_but_for_near_ties
from tests.support.tiny_families import load_oracle, write_family

PLAIN = {"model": "tiny", "ignore_eos": True, "return_token_ids": True}
TRANSFERS, BYTES = "twostroke_kv_transfers_total", "twostroke_kv_transfer_bytes_total"


def test_a_window_of_64_generates_4000_tokens_in_a_pool_of_512(tmp_path):
    folder = write_family(tmp_path, "mistral", sliding_window=64, max_position_embeddings=8192)
    oracle, body = load_oracle(folder), PLAIN | {"prompt": prompt_of(40, 0), "max_tokens": 4000, "temperature": 0}
    with start_cluster(folder, kv_tokens=512, served_model_name="tiny") as cluster:
        output = cluster.post("/v1/completions", body)["choices"][0]["token_ids"]
        # As a recovery would: most of the answer goes through the prefill worker's pool, which is as small.
        again = body | {"prompt": body["prompt"] + output[:3000], "max_tokens": 1000, "cache_salt": "cold"}
        assert cluster.post("/v1/completions", again)["choices"][0]["token_ids"] == output[3000:]
        wait_until_idle(cluster)
        assert computed(cluster, "prefill") == 40 + 3040
        assert cluster.metric("vllm:num_preemptions_total") == 0
    assert len(output) == 4000
    assert assert_greedy_but_for_near_ties(oracle, body["prompt"], output, 1e-3) <= 2


def test_40_choices_are_transferred_once_and_hold_their_prompt_once(cluster):
    def cost_of(**fields):
        wait_until_idle(cluster)
        before = cluster.metric(TRANSFERS), cluster.metric(BYTES), computed(cluster, "prefill")
        choices = cluster.post("/v1/completions", body | fields)["choices"]
        wait_until_idle(cluster)
        after = cluster.metric(TRANSFERS), cluster.metric(BYTES), computed(cluster, "prefill")
        return [choice["token_ids"] for choice in choices], [new - old for new, old in zip(after, before)]

    body = PLAIN | {"prompt": prompt_of(2000, "choices"), "max_tokens": 12, "temperature": 1, "seed": 7}
    (one,), cost = cost_of(cache_salt="one")
    many, cost_of_many = cost_of(n=40, cache_salt="many")
    assert cost_of_many == cost and cost[0] == 1 and cost[2] == 2000
    assert many[0] == one and len(set(map(tuple, many))) > 30

    before = cluster.get("/cluster")["generation_tokens"]
    listener = Listener(cluster, body | {"n": 40, "max_tokens": 5000}).wait_for_text()
    pages = wait_for(lambda: (worker := cluster.workers("decode")[0])["waiting"] == 0 and worker["kv_pages_used"])
    generated = cluster.metric("vllm:generation_tokens_total") - before
    listener.hang_up()
    assert 125 < pages <= 125 + 40 * 2 + generated // 16 < 5000


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_two_salts_share_no_page(cluster, route):
    text = f"Only the test of {route} sends this prompt. " * 8
    body = {"model": "tiny", "max_tokens": 4, "temperature": 0}
    body |= {"prompt": text} if route == "/v1/completions" else {"messages": [{"role": "user", "content": text}]}
    found = []
    for salt in ("a", "b", None, "a", "b", None):
        wait_until_idle(cluster)
        before = cluster.metric("vllm:prefix_cache_hits_total")
        answer = cluster.post(route, body | {"cache_salt": salt})
        wait_until_idle(cluster)
        hits = cluster.metric("vllm:prefix_cache_hits_total") - before  # on both workers
        found.append((answer["usage"]["prompt_tokens_details"]["cached_tokens"], hits))
    whole = answer["usage"]["prompt_tokens"] // 16 * 16
    assert [found[:2], found[3:]] == [[(0, 0)] * 2, [(whole, 2 * whole)] * 3]
    assert found[2][0] <= 32  # other tests have sent the template's opening, without a salt
