"""Pages that leave the gpu kernels' pools for a tier, and come back."""

import pytest

from tests.engine.models.test_stored_kv import Served
from tests.gpu.pairs import ON_GPU
from tests.support.engines import prompt
from twostroke.cluster.sampling import SamplingParams
from twostroke.engine.kv_cache.tiers import loading

GPU = {"kernels": "gpu", "device": "cuda" if ON_GPU else "cpu", "reproducible": True, "activations": "float32"}


@(pytest.mark.gpu if ON_GPU else pytest.mark.long)
@pytest.mark.parametrize("tier", ["host", "folder"])
def test_a_prompt_from_a_tier_has_the_same_bits(checkpoints, even_gemms, monkeypatch, tmp_path, tier):
    monkeypatch.setattr(loading, "SLACK_SECONDS", 60)
    model, head = checkpoints
    store, host_bytes = (tmp_path, 0) if tier == "folder" else (None, 2**24)
    sizes = {"step_tokens": 32, "max_model_len": 128, "kv_tokens": 256}
    served = Served(model, store, draft=head, kv_host_bytes=host_bytes, **GPU | sizes)
    tokens, params = prompt(35), SamplingParams(4, logprobs=2)
    text, hit = served.cold(tokens, params)
    assert hit == 0 and served.cold(tokens, params) == (text, 32) and served.total("hit_tokens", tier) == 32
