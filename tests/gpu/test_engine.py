"""Whole models on the gpu kernels, with graphs and the overlapped loop, against the reference kernels."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.dry import write_config
from tests.gpu.pairs import ON_GPU
from tests.support.tiny import write_model
from tests.support.tiny_drafts import write_dspark, write_eagle3
from twostroke.bench.gpu.models import LLAMA_3_8B
from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.sampling import SamplingParams
from twostroke.cluster.settings import Settings
from twostroke.decode.engine import make_decode_engine
from twostroke.engine.loader.runner_loader import load_runner, make_kernels
from twostroke.engine.offline import generate
from twostroke.engine.runner.plan import Plan, PlanEntry

on_gpu_only = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
SMALL = {"max_running": 4, "step_tokens": 32, "max_model_len": 128, "kv_tokens": 512, "draft_length": "2"}
TINY_DEEPSEEK = {
    "model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "vocab_size": 259, "hidden_size": 48,
    "intermediate_size": 40, "moe_intermediate_size": 24, "num_hidden_layers": 1, "first_k_dense_replace": 0,
    "num_nextn_predict_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": 20,
    "kv_lora_rank": 24, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12, "n_routed_experts": 4,
    "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "norm_topk_prob": True,
    "routed_scaling_factor": 1.5, "max_position_embeddings": 128, "rms_norm_eps": 1e-6, "torch_dtype": "float32",
}  # fmt: skip


def both(model, draft, **changes):
    """Settings for the gpu kernels in float32, where they must give the reference's tokens; and for the reference."""
    settings = Settings(model=str(model), draft=str(draft), **SMALL | changes)
    ours = replace(settings, kernels="gpu", device="cuda" if ON_GPU else "cpu", activations="float32")
    return ours, replace(settings, kernels="reference", device="cpu")


def prompt(length, seed):
    return torch.randint(3, 259, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def texts(engine, prompts, params, concurrency=None):
    return dict(generate(engine, prompts, params, concurrency))


def test_the_engine_gives_the_references_tokens_with_drafts(checkpoints):
    ours, reference = both(*checkpoints)
    count = 60 if ON_GPU else 7
    prompts = [prompt(35, 0), prompt(3, 1), prompt(9, 2)]
    params = [
        SamplingParams(count),
        SamplingParams(count, temperature=0.8, top_k=30, seed=5),
        SamplingParams(3, repetition_penalty=1.3),
    ]
    engine = make_decode_engine(ours, load_runner(ours))
    engine.executor.kernels.graphs.eager = True
    assert texts(engine, prompts, params) == texts(
        make_decode_engine(replace(reference, draft="none")), prompts, params
    )
    assert engine.overlap
    assert sum(engine.counters.accepted_per_position) > 0


def trace(runner):
    """A prompt, then a step of drafts twice, the second time as a graph: the logits, drafts and confidences."""
    runner.open(0, prompt(18, 0), SamplingParams())
    for group in range(len(runner.layout.groups)):
        runner.map_pages(0, group, 0, [2, 1])
    found = []
    runner.step(
        Plan(
            [PlanEntry(0, 18, scored=17)],
            before_sampling=lambda logits: found.append(logits.values.to("cpu", copy=True)),
        )
    )()
    length = 18
    for _ in range(2):
        found.append(torch.tensor([runner.propose([0], depth) for depth in range(2)]))
        found.append(torch.tensor(runner.read_tokens(0, length, 3)))
        length += len(runner.step(Plan([PlanEntry(0, 1, 2)]))()[0])
    return found


@pytest.mark.parametrize("kind", ["experts and latent attention", "eagle3", "dspark"])
def test_other_models_and_drafts_match_the_reference(tmp_path, kind, monkeypatch):
    if kind == "experts and latent attention":
        from twostroke.engine.models.weights import DummyWeights

        on_host = DummyWeights.__init__  # a GPU's random numbers are not a CPU's
        monkeypatch.setattr(
            DummyWeights, "__init__", lambda self, folder, _: on_host(self, folder, torch.device("cpu"))
        )
        ours, reference = both(write_config(tmp_path, TINY_DEEPSEEK), "mtp", load_format="dummy")
    else:
        model = write_model(tmp_path / "model", num_hidden_layers=2 if kind == "eagle3" else 3)
        if kind == "eagle3":
            write_eagle3(tmp_path / "draft", model, "deepspec", aux_count=2, target_layer_ids=[0, 1])
        else:
            write_dspark(tmp_path / "draft", model, target_layer_ids=[0, 1, 2])
        ours, reference = both(model, tmp_path / "draft")
    runner = load_runner(ours)
    runner.kernels.graphs.eager = True
    torch.testing.assert_close(trace(runner), trace(load_runner(reference)), rtol=1e-4, atol=1e-4)


@pytest.fixture
def real_size(tmp_path):
    model = write_config(tmp_path, LLAMA_3_8B | {"num_hidden_layers": 2})
    sizes = {"max_running": 16, "step_tokens": 512, "max_model_len": 2048, "kv_tokens": 32768}
    return Settings(model=model, load_format="dummy", device="cuda", draft="mtp", draft_length="3", **sizes)


def real_requests():
    prompts = [prompt(length, length) for length in (1100, 1, 17, 300, 64, 5, 129)]
    return prompts, [SamplingParams(40, temperature=index % 2, top_p=0.9, seed=index) for index in range(len(prompts))]


@on_gpu_only
@pytest.mark.gpu
def test_reproducible_text_depends_on_the_request_alone(real_size):
    settings = replace(real_size, reproducible=True)
    together = texts(make_decode_engine(settings), *real_requests())
    plain = make_decode_engine(replace(settings, draft="none", step_tokens=100, overlap="off"))
    assert texts(plain, *real_requests(), concurrency=1) == together


@on_gpu_only
@pytest.mark.gpu
def test_graphs_and_early_launch_change_no_token(real_size):
    """A race between two kernels would show here, since the same kernels run with and without the overlap."""
    settings = replace(real_size, reproducible=True, prefix_cache_tokens=0)
    engine = make_decode_engine(settings)
    kernels = make_kernels(settings, Checkpoint.open(settings.model, weights=False))
    kernels.gpu.early = False
    plain = make_decode_engine(settings, load_runner(settings, kernels=kernels))
    kernels.graphs.enabled = False
    expected = texts(plain, *real_requests())
    for _ in range(5):
        assert texts(engine, *real_requests()) == expected


@on_gpu_only
@pytest.mark.gpu
def test_cuda_sees_no_synchronisation_in_a_step(real_size):
    runner = load_runner(real_size)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for slot in range(2):
            runner.open(slot, prompt(20, slot), SamplingParams(temperature=1, top_p=0.9))
            runner.map_pages(slot, 0, 0, range(1 + 8 * slot, 9 + 8 * slot))
        runner.step(Plan([PlanEntry(0, 20), PlanEntry(1, 20)]))
        pending = [
            runner.step(Plan([PlanEntry(0, 1, 3, forced=2), PlanEntry(1, 1, 1, forced=0)], [0, 1], 3))
            for _ in range(12)
        ]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [[len(run) for run in result()] for result in pending] == [[3, 1]] * 12
