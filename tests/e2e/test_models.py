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
from tests.support.tiny_families import FAMILIES, RELEASED, VARIANTS, load_oracle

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
        ("llama", "dspark", {"overlap": "on"}),
        ("mistral", "lookup", {"draft_length": 3}),
        pytest.param("qwen2", "lookup", {"draft_length": 3}, marks=pytest.mark.long),
        ("qwen3", "eagle3", {"draft_length": 3}),
        pytest.param("qwen3_moe", "dspark", {"draft_length": 4, "overlap": "on"}, marks=pytest.mark.long),
        ("qwen3_5_moe_text", "mtp", {"draft_length": 3, "overlap": "on"}),
        ("deepseek_v4 dspark", "own dspark", {}),
        pytest.param("glm4_moe", "mtp", {"draft_length": 2}, marks=pytest.mark.long),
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
        assert described["kind"] == kind.split()[-1]
        if kind != "lookup":
            assert (described["stored_precision"], described["running_precision"]) == ("float32", "float32")
            wait_for(lambda: cluster.metric("vllm:spec_decode_num_draft_tokens_total"))


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in (*FAMILIES, *VARIANTS) if name not in RELEASED])
def test_text_and_logprobs_outlive_a_decode_worker(family, name):
    def stream(cluster, victims=()):
        options = {"return_token_ids": True, "ignore_eos": True}
        sampling = {"max_tokens": 400, "temperature": 0.8, "seed": 5, "logprobs": 1, "extra_body": options}
        found = []
        for chunk in cluster.client().completions.create(
            model=cluster.model_name, prompt=PROMPTS[2], stream=True, **sampling
        ):
            if chunk.choices[0].token_ids:
                found += zip(chunk.choices[0].token_ids, chunk.choices[0].logprobs.token_logprobs, strict=True)
            while victims and len(found) > 20:
                os.kill(victims.pop()["pid"], signal.SIGKILL)
        return found

    with start_cluster(family(name)[0], draft_length=3, **SMALL) as cluster:
        disturbed = stream(cluster, cluster.workers("decode"))
        assert cluster.metric("twostroke_readmissions_total"), "the answer ended before the kill"
        assert len(disturbed) == 400 and disturbed == stream(cluster)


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
