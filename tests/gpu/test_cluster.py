"""`twostroke serve --kernels gpu`: router, prefill, link and decode, with drafts."""

from concurrent.futures import ThreadPoolExecutor

from tests.gpu.pairs import ON_GPU
from tests.support.clusters import start_cluster
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.engine.offline import generate
from twostroke.engine.worker import make_engine

PROMPTS = [list(range(40, 75)), [90, 17, 200]]
TOKENS = 8


def test_the_cluster_gives_the_references_tokens(checkpoints):
    model, head = checkpoints
    params = [SamplingParams(TOKENS), SamplingParams(TOKENS, temperature=0.8, seed=3)]
    reference = make_engine(Settings(model=model, kernels="reference", draft="none", kv_tokens=256))
    expected = dict(generate(reference, PROMPTS, params))

    def complete(index):
        sampling = {"temperature": params[index].temperature, "seed": params[index].seed, "max_tokens": TOKENS}
        body = {"prompt": PROMPTS[index], "ignore_eos": True, "return_token_ids": True, **sampling}
        return cluster.post("/v1/completions", body)["choices"][0]["token_ids"]

    sizes = {"max_running": 2, "step_tokens": 32, "max_model_len": 128, "kv_tokens": 256, "local_prefill_tokens": 0}
    device = {"device": "cuda", "activations": "float32"} if ON_GPU else {"device": "cpu"}
    patient = {"heartbeat_timeout": 120, "env": None if ON_GPU else {"TRITON_INTERPRET": "0"}}  # serve must set it
    with start_cluster(model, kernels="gpu", draft=head, draft_length=2, **sizes, **device, **patient) as cluster:
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(complete, range(2))) == [expected[0], expected[1]]
        assert cluster.metric("twostroke_kv_transfer_bytes_total") > 0
        assert cluster.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
        assert ("Triton's interpreter" in cluster.log()) != ON_GPU
