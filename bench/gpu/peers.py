"""What the GPU benchmark compares with, in the same run: a plain copy, transformers' `generate`, and torch's SDPA."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from twostroke.bench.gpu.models import Sizes, Workload
from twostroke.cluster.pages import PAGE_TOKENS
from twostroke.kernels.gpu import GpuKernels
from twostroke.kernels.interface import FIELDS, Heads, Rows, Slots


def mean_seconds(kernels: GpuKernels, works: list[Callable[[], Any]]) -> float:
    """Of each piece of work, when they all run as one graph."""

    def calls() -> None:
        for work in works:
            work()

    calls()
    return kernels.gpu.seconds(calls) / len(works)


def copy_bandwidth(kernels: GpuKernels, workload: Workload) -> float:
    """Bytes read and written in a second."""
    source = torch.rand(workload.flushing_bytes // 4, device=kernels.device)
    copy = partial(kernels.gpu.run, partial(torch.empty_like(source).copy_, source))
    return 2 * source.nbytes / mean_seconds(kernels, [copy] * 8)


def attention_seconds(
    kernels: GpuKernels, workload: Workload, requests: int, new: int, keys: int
) -> tuple[float, float]:
    """Ours over shuffled pages, and SDPA's over contiguous KV: one new row of each request, or a whole prompt."""
    sizes, count = Sizes.of(workload.config), keys // PAGE_TOKENS

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=kernels.dtype, device=kernels.device)

    def indices(values: Tensor) -> Tensor:
        return values.to(kernels.device, torch.int32)

    table = indices(torch.randperm(requests * count).view(requests, count))
    slots = indices(torch.arange(requests).repeat_interleave(new))
    positions = indices(torch.arange(keys - new, keys).repeat(requests))
    state = Slots(kernels.zeros(requests, FIELDS, dtype=torch.int32), table, table)
    rows = Rows(state, slots, indices(torch.arange(requests + 1) * new), new, positions, positions, slots, slots)
    heads = Heads(sizes.queries, sizes.kv, sizes.head, sizes.head**-0.5, random(1, 2))
    queries, out = (random(requests * new, sizes.queries * sizes.head) for _ in range(2))
    by_head = queries.view(requests, new, sizes.queries, sizes.head).transpose(1, 2)

    # As in a model, each layer has its own KV, so that little of it comes from the processor's cache.
    layer_bytes = requests * keys * 2 * sizes.kv * sizes.head * kernels.dtype.itemsize
    ours: list[Callable[[], Any]] = []
    theirs: list[Callable[[], Any]] = []
    for _ in range(min(max(workload.flushing_bytes // layer_bytes, 1), 2 * sizes.layers)):
        cache = kernels.cache(requests * count, sizes.kv, sizes.head).normal_()
        ours.append(partial(kernels.attention, queries, rows, heads, cache, out))
        key, value = random(2, requests, sizes.kv, keys, sizes.head)
        sdpa = partial(scaled_dot_product_attention, by_head, key, value, is_causal=new > 1, enable_gqa=True)
        theirs.append(partial(kernels.gpu.run, sdpa))
    return mean_seconds(kernels, ours), mean_seconds(kernels, theirs)


class Generate:
    """transformers with its defaults, greedy, on random weights of the same shape and precision."""

    def __init__(self, kernels: GpuKernels, workload: Workload) -> None:
        import transformers

        self._kernels, self._workload = kernels, workload
        config = transformers.LlamaConfig.from_dict(workload.config)
        with kernels.device:
            self._model = transformers.AutoModelForCausalLM.from_config(config, dtype=kernels.dtype).eval()

    def tokens_per_second(self, requests: int) -> float:
        """Of decoding alone: the time to the first token is taken off."""
        prompt, steps = self._workload.prompt, max(self._workload.output // 4, 1)
        return requests * steps / (self.seconds(requests, prompt, 1 + steps) - self.seconds(requests, prompt, 1))

    def seconds(self, requests: int, prompt: int, new: int) -> float:
        ids = torch.randint(self._workload.config["vocab_size"], (requests, prompt), device=self._kernels.device)
        times = []
        for _ in range(2):  # the first warms up
            self._kernels.gpu.wait()
            start = time.perf_counter()
            lengths = {"min_new_tokens": new, "max_new_tokens": new}
            self._model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths)
            self._kernels.gpu.wait()
            times.append(time.perf_counter() - start)
        return min(times)
