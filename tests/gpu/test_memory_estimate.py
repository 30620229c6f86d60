"""What `sweep --check` says of a rank, against a launch on the dry device that counts every tensor's bytes."""

import gc
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.gpu.dry import Dry, write_config
from tests.gpu.workloads import DEEPSEEK_V4, DSPARK, QWEN3_5
from twostroke.bench.gpu.models import LLAMA_3_8B
from twostroke.bench.sweep.memory import rank_needs
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import Ranks
from twostroke.engine.loader import gpu as gpu_loading
from twostroke.engine.loader.gpu_plan import CONTEXT_BYTES, SPARE_BYTES, least_pages
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.kernels.gpu import GpuKernels
from twostroke.kernels.gpu.device import Memory

GB = 10**9


def tensor_bytes():
    gc.collect()
    storages = (each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor and each.is_meta)
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


class Counting(Dry):
    def __init__(self, total):
        super().__init__()
        self.total, self._others = total, tensor_bytes()

    def seconds(self, _):
        return 1.0

    def memory(self):
        held = tensor_bytes() - self._others
        return Memory(self.total, self.total - CONTEXT_BYTES - held, held)


class FirstOfEquals(Ranks):
    def collect(self, value):
        return [value] * self.size


def launch(settings, total):
    """The first rank's runner. Only the trial steps run, since the others come after the pool has its size."""
    done = SimpleNamespace(wait=lambda: None)
    group = SimpleNamespace(
        **dict.fromkeys(("_allgather_base", "alltoall_base", "allreduce", "broadcast"), lambda *_: done)
    )
    kernels = GpuKernels(Counting(total), torch.bfloat16, fp8_kv=settings.kv_dtype == "fp8")
    measure, steps = gpu_loading._working_bytes, gpu_loading.run_dummy_steps

    def trial(*arguments):
        with mock.patch.object(gpu_loading, "run_dummy_steps", steps):
            return measure(*arguments)

    with mock.patch.multiple(gpu_loading, _working_bytes=trial, run_dummy_steps=lambda *_: None):
        return load_runner(settings, FirstOfEquals.of(settings, 0, group, group), kernels)


@pytest.mark.long
@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (LLAMA_3_8B | {"num_hidden_layers": 4}, {"draft": "none", "max_model_len": 8192}),
        (QWEN3_5, {"draft": "mtp", "draft_length": 3, "max_running": 2048, "step_tokens": 2048}),
        (DEEPSEEK_V4 | DSPARK, {"draft_length": 3, "max_running": 64, "tp": 4, "dp_attention": True}),
        (DEEPSEEK_V4 | DSPARK, {"draft_length": 3, "tp": 8, "dp_attention": True, "expert_parallel": True}),
    ],
    ids=["llama", "qwen3.5", "v4, DP", "v4, DP and EP"],
)
def test_a_rank_needs_what_a_launch_counts(tmp_path, config, flags):
    total = 40 * GB if "tp" in flags else 16 * GB
    settings = Settings(write_config(tmp_path, config), load_format="dummy", prefill=0, device="cuda", **flags)
    with mock.patch.object(gpu_loading, "count_pool_pages", wraps=gpu_loading.count_pool_pages) as counted:
        limits = launch(settings, total).limits
    _, memory, working, pool_bytes, tokens = counted.call_args.args
    needed = CONTEXT_BYTES + memory.held + working + SPARE_BYTES + pool_bytes(least_pages(settings, tokens))
    (needs,) = rank_needs("arm", settings, total)
    print(f"estimated {needs.least_bytes / GB:.2f} GB, counted {needed / GB:.2f}; {needs.running} running")
    assert needs.least_bytes == pytest.approx(needed, rel=0.1)
    assert needs.running == pytest.approx(limits.slots * settings.layout().replicas, rel=0.05)
