"""Every family, every kind of draft and tensor parallelism, from the HTTP API through the hand-off."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.clusters import is_running, start_cluster, wait_for
from tests.support.grammars import LAUNCHER
from tests.support.runners import oracle_greedy, some_tokens
from tests.support.tiny import write_head
from tests.support.tiny_drafts import write_dspark, write_eagle3
from tests.support.tiny_families import load_oracle

PROMPTS = [some_tokens(length, seed=length) for length in (1, 32, 75)]
SMALL = {"step_tokens": 32, "max_running": 8, "kv_tokens": 4096, "local_prefill_tokens": 0}
AUX_LAYERS = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}


def request(prompt, count, **more):
    return {
        "prompt": prompt,
        "max_tokens": count,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    } | more


def tokens(cluster, prompt, count=20, **more):
    return cluster.post("/v1/completions", request(prompt, count, **more))["choices"][0]["token_ids"]


def check_greedy_tokens(cluster, oracle):
    """Together on a cold cache, then alone on a warm one."""
    expected = [oracle_greedy(oracle, prompt, 20) for prompt in PROMPTS]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda prompt: tokens(cluster, prompt), PROMPTS)) == expected
    assert [tokens(cluster, prompt) for prompt in PROMPTS] == expected
    wait_for(lambda: cluster.workers("prefill")[0]["prompt_tokens_computed"] >= sum(map(len, PROMPTS)))
    assert cluster.workers("decode")[0]["prompt_tokens_computed"] == 0


@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        ("llama", "dspark", {}),
        ("mistral", "lookup", {"draft_length": 3}),
        ("qwen2", "lookup", {"draft_length": 3}),
        ("qwen3", "eagle3", {"draft_length": 3}),
        ("qwen3_moe", "dspark", {"draft_length": 4, "overlap": "on"}),
        ("glm4_moe", "mtp", {"draft_length": 2}),
        ("deepseek_v3", "mtp", {"draft_length": 2}),
    ],
)
def test_greedy_tokens_match_transformers(family, tmp_path, name, kind, settings):
    folder, oracle = family(name)
    draft = "auto"
    if kind == "eagle3":
        draft = write_eagle3(tmp_path, folder, "speculators", **AUX_LAYERS)
    elif kind == "dspark":
        draft = write_dspark(tmp_path, folder)
    with start_cluster(folder, draft=draft, **SMALL, **settings) as cluster:
        check_greedy_tokens(cluster, oracle)
        described = cluster.get("/cluster")["draft"]
        assert described["kind"] == kind
        if kind != "lookup":
            assert (described["stored_precision"], described["running_precision"]) == ("float32", "float32")
            wait_for(lambda: cluster.metric("vllm:spec_decode_num_draft_tokens_total"))


def ranks_of(worker):
    return [child for child in psutil.Process(worker["pid"]).children() if LAUNCHER not in child.cmdline()]


def test_two_ranks_hand_off_to_their_twins_and_live_and_die_together(tiny_model, tmp_path):
    oracle, head = load_oracle(tiny_model), write_head(tmp_path, tiny_model)
    with start_cluster(tiny_model, draft=head, draft_length=3, tp=2, **SMALL) as cluster:
        check_greedy_tokens(cluster, oracle)
        assert wait_for(lambda: cluster.metric("vllm:spec_decode_num_accepted_tokens_total"))
        (prefill,), (decode,) = cluster.workers("prefill"), cluster.workers("decode")
        (sender,), (receiver,) = ranks_of(prefill), ranks_of(decode)
        ends = {connection.laddr for connection in receiver.net_connections("tcp")}
        assert any(connection.raddr in ends for connection in sender.net_connections("tcp"))

        shaped = {"temperature": 0.9, "seed": 3, "frequency_penalty": 1.0}
        expected = tokens(cluster, PROMPTS[2], 400, **shaped)
        streamed = []
        options = {"return_token_ids": True, "ignore_eos": True}
        for chunk in cluster.client().completions.create(
            model=cluster.model_name, prompt=PROMPTS[2], max_tokens=400, stream=True, extra_body=options, **shaped
        ):
            if not streamed:
                receiver.kill()
            streamed += chunk.choices[0].token_ids
        assert streamed == expected
        wait_for(lambda: [worker for worker in cluster.workers("decode", "ready") if worker["pid"] != decode["pid"]])

        os.kill(prefill["pid"], signal.SIGKILL)
        wait_for(lambda: not is_running(sender), "a rank to follow its first rank")
        everyone = cluster.children()
    wait_for(lambda: not any(map(is_running, everyone)))
