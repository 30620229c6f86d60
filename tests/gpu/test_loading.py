"""What a GPU worker refuses at start-up, and the size of its pool."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.dry import GIB, DryKernels, write_config
from tests.gpu.pairs import ON_GPU
from twostroke.bench.gpu.models import LLAMA_3_8B
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.engine.loader.gpu import count_pool_pages
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.kernels.gpu.device import Memory
from twostroke.kernels.gpu.gemm import FEW_ROW_TILES

PAGE = 2**21  # Llama-3-8B's
IDLE = Memory(total=80 * GIB, free=63 * GIB, held=16 * GIB)


def pool_gib(memory=IDLE, **settings):
    return (
        count_pool_pages(Settings(**settings), memory, 3 * GIB, lambda pages: (pages + 1) * PAGE, tokens=131_072)
        * PAGE
        / GIB
    )


def test_the_pool_fills_the_workers_share_of_what_is_free():
    assert 51 < pool_gib() <= 72 - 16 - 3
    assert pool_gib() - pool_gib(gpu_memory_fraction=0.45) == 36
    assert 6 - 0.01 < pool_gib(replace(IDLE, free=10 * GIB)) <= 7
    assert pool_gib(kv_tokens=8192) == 1


@pytest.mark.parametrize(
    ("memory", "settings", "words"),
    [
        (IDLE, {"gpu_memory_fraction": 0.2}, "weights take 16.0 GiB.*--gpu-memory-fraction 0.2"),
        (replace(IDLE, free=GIB), {}, "1.0 GiB are free"),
        (IDLE, {"kv_tokens": 1_000_000}, "KV of 1000000 tokens 122.1.*Lower --kv-tokens"),
        (replace(IDLE, free=10 * GIB), {"max_model_len": 131_072}, "KV of 131072 tokens.*Lower --max-model-len"),
    ],
)
def test_too_little_memory_says_what_is_needed(memory, settings, words):
    with pytest.raises(UserError, match=f"too little GPU memory.*{words}"):
        pool_gib(memory, **settings)


def test_weights_that_do_not_fit_are_a_clear_message(tmp_path):
    class Full(DryKernels):
        def matrix(self, *_, **__):
            raise torch.OutOfMemoryError(
                "CUDA out of memory. Tried to allocate 224.00 MiB. GPU 0 has a total capacity of 7.6 GiB of which "
                "20.1 MiB is free. Including non-PyTorch memory, this process has"
            )

    settings = Settings(model=write_config(tmp_path, LLAMA_3_8B), load_format="dummy")
    with pytest.raises(UserError, match=r"too little GPU memory.*224.00 MiB.*20.1 MiB is free\)\. Raise --tp"):
        load_runner(settings, kernels=Full())


def test_an_int8_cache_is_refused_by_name(checkpoints):
    with pytest.raises(UserError, match="--kv-dtype int8 is not supported"):
        load_runner(Settings(model=checkpoints[0], kernels="gpu", kv_dtype="int8"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_refused(checkpoints):
    with pytest.raises(UserError, match="finds no GPU"):
        load_runner(Settings(model=checkpoints[0], device="cuda"))


@pytest.mark.parametrize("winner", range(len(FEW_ROW_TILES) + 1))
def test_few_rows_use_the_product_that_was_fastest(winner):
    kernels, launched = DryKernels(), []
    matrix = kernels.matrix(torch.empty(4096, 4096, device="meta"))
    times = iter(1.0 if index == winner else 2.0 for index in range(9))
    kernels.gpu.seconds = lambda _: next(times)
    kernels.tune()
    kernels.gpu.launch = lambda *_, **constants: launched.append((constants["COLUMNS"], constants["DEPTH"]))
    x = kernels.zeros(2, 4096, dtype=kernels.dtype)
    kernels.linear(x, matrix, x.clone())
    assert launched == [(tile.outputs, tile.inputs) for tile in FEW_ROW_TILES[winner : winner + 1]]  # or cuBLAS


@pytest.mark.gpu
@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_real_pool_stays_within_its_fraction(tmp_path):
    model = write_config(tmp_path, LLAMA_3_8B | {"num_hidden_layers": 2})
    allowed = 12 * GIB  # the tests that run beside this one take up to 13 GB each
    fraction = allowed / torch.cuda.mem_get_info()[1]
    settings = Settings(model=model, load_format="dummy", draft="none", max_running=4, gpu_memory_fraction=fraction)
    runner = load_runner(settings)
    assert allowed - 3 * GIB < runner.kernels.gpu.memory().held < allowed
