"""`twostroke serve --kernels gpu`: router, prefill, link and decode, with drafts."""

import json
import os
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.gpu.pairs import ON_GPU, SLOW_WITHOUT_GPU
from tests.support.clusters import start_cluster
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.engine.offline import generate
from twostroke.engine.worker import make_engine

PROMPTS = [list(range(40, 75)), [90, 17, 200]]
TOKENS = 8
WHOLE_AS_IDS = {"ignore_eos": True, "return_token_ids": True}
DEVICE = {"kernels": "gpu", "device": "cuda" if ON_GPU else "cpu", "local_prefill_tokens": 0, "max_running": 2}
PATIENT = {"heartbeat_timeout": 120, "env": None if ON_GPU else {"TRITON_INTERPRET": "0"}}  # serve must set it


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=SLOW_WITHOUT_GPU)])
def test_the_cluster_gives_the_references_tokens(checkpoints, tp):
    if ON_GPU and torch.cuda.device_count() < tp:
        pytest.skip("needs two GPUs")
    model, head = checkpoints
    params = [SamplingParams(TOKENS), SamplingParams(TOKENS, temperature=0.8, seed=3)]
    reference = make_engine(Settings(model=model, kernels="reference", draft="none", kv_tokens=256))
    expected = dict(generate(reference, PROMPTS, params))

    def complete(index):
        sampling = {"temperature": params[index].temperature, "seed": params[index].seed, "max_tokens": TOKENS}
        body = {"prompt": PROMPTS[index], **WHOLE_AS_IDS, **sampling}
        return cluster.post("/v1/completions", body)["choices"][0]["token_ids"]

    sizes = {"step_tokens": 32, "max_model_len": 128, "kv_tokens": 256, "activations": "float32"}
    with start_cluster(model, draft=head, draft_length=2, tp=tp, **sizes, **DEVICE, **PATIENT) as cluster:
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(complete, range(2))) == [expected[0], expected[1]]
        assert cluster.metric("twostroke_kv_transfer_bytes_total") > 0
        assert cluster.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
        assert ("Triton's interpreter" in cluster.log()) != ON_GPU
        assert ("uses CUDA IPC" in cluster.log()) == ON_GPU


def stream(cluster, body):
    """Yields each event's tokens."""
    request = urllib.request.Request(
        f"{cluster.url}/v1/completions",
        json.dumps(body | {"stream": True}).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=170) as response:
        for line in response:
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])["choices"][0].get("token_ids") or []


@SLOW_WITHOUT_GPU
@pytest.mark.timeout(300 if ON_GPU else 600)  # a worker starts twice
def test_reproducible_text_outlives_its_workers(checkpoints):
    model, head = checkpoints
    count = 4000 if ON_GPU else 12  # enough that the stream is still running when its worker dies
    body = {"prompt": PROMPTS[0], "max_tokens": count, "temperature": 1, "seed": 1, **WHOLE_AS_IDS}
    sizes = {"step_tokens": 128, "max_model_len": 4096 if ON_GPU else 128, "kv_tokens": 16384}
    with start_cluster(model, reproducible=True, draft=head, draft_length=2, **sizes, **DEVICE, **PATIENT) as cluster:
        expected = [token for run in stream(cluster, body) for token in run]
        assert len(expected) == count
        with ThreadPoolExecutor() as pool:  # in a batch, from cached pages
            for answer in pool.map(lambda _: cluster.post("/v1/completions", body), range(2)):
                assert answer["choices"][0]["token_ids"] == expected

        tokens, victim = [], cluster.pid_of("decode-0")
        for run in stream(cluster, body):
            tokens += run
            if victim and len(tokens) > 2:
                os.kill(victim, signal.SIGKILL)
                victim = None
        assert tokens == expected and cluster.metric("twostroke_readmissions_total", reason="worker_lost") > 0
        cluster.post("/v1/completions", body | {"prompt": PROMPTS[1], "max_tokens": 2})
        assert cluster.log().count("uses CUDA IPC") == 4 * ON_GPU  # each end of two links
