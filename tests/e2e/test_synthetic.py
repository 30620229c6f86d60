"""Synthetic acceptance through a real cluster, as a benchmark would read it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.clusters import start_cluster, wait_for


@pytest.mark.parametrize("length, golden", [(3, 3.01), (6, 3.77)])
def test_metrics_show_the_golden_acceptance_length(tiny_model, tiny_head, length, golden):
    flags = {"acceptance": "golden", "golden_model": "deepseek-v4-pro-0813", "thinking": "on", "prefill": 0}
    with start_cluster(tiny_model, draft=str(tiny_head), draft_length=length, **flags) as cluster:
        with ThreadPoolExecutor(16) as clients:
            list(clients.map(lambda index: cluster.complete(f"Prompt {index}", max_tokens=250), range(32)))
        wait_for(lambda: cluster.metric("vllm:generation_tokens_total") == 32 * 250)
        drafts, drafted, accepted = (
            cluster.metric(f"vllm:spec_decode_num_{name}_total")
            for name in ("drafts", "draft_tokens", "accepted_tokens")
        )
        print(f"K = {length}: AL {1 + accepted / drafts:.3f} over {drafts:.0f} verifications")
        assert drafts >= 2000 and drafted == length * drafts
        assert 1 + accepted / drafts == pytest.approx(golden, rel=0.02)
        assert cluster.get("/cluster")["acceptance"] == "synthetic"
