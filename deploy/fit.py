"""Refuses a model whose weights this host can't hold, before they are downloaded or loaded.

A rough figure from the config clears most launches at once. Only the rest pay for a dry run of the model, which needs
torch, and so has a process of its own. The dry run counts what is sure to be needed, against all the memory that there
is, in use or not: a launch that is refused could not have run.
"""

import itertools
import json
import logging
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from rich.filesize import decimal

from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.hub import is_cached
from twostroke.cluster.errors import USER_ERROR_STATUS, UserError
from twostroke.cluster.memory import host_memory
from twostroke.cluster.settings import Settings, flag_name
from twostroke.deploy.config import changed_values, settings_from_mapping

log = logging.getLogger(__name__)

RANK_BYTES = 150 * 10**6  # the least that a process with torch and its kernels takes
ADVISED_SHARE = 0.85  # of the memory, for flags that are offered as a cure: the KV and the steps need room too
MOST_CURES = 3
_QUANTIZED_BYTES = {"int8": 1.1, "fp8": 1.1, "int4": 0.75}  # for each weight, or a little more


@dataclass(frozen=True)
class Host:
    memory: int  # with swap, and within the container's limit
    gpus: int = 0  # that the workers are to use
    gpu_memory: int = 0  # of the largest


@dataclass(frozen=True)
class Demand:
    needed: int
    room: int
    copies: int  # of the weights in that room


def check_fit(settings: Settings, workers: int, gpus: int) -> None:
    """For that many workers on this host, and the GPUs that it shows. `settings` name folders in place of revisions."""
    # Elsewhere swap grows as it is needed, and other kernels on a CPU may read the checkpoint where it lies.
    if sys.platform != "linux" or settings.kernels == "reference":
        return
    memory, largest_gpu = host_memory(), _gpu_memory(settings)
    widest = max(each.local_ranks for each in _workers(settings, workers))
    rough, size = Host(memory, max(gpus, widest) if largest_gpu else 0, largest_gpu), _rough_bytes(settings)
    demand = demand_of(settings, workers, rough, lambda each: size * (each.tp if each.dp_attention else 1))
    if demand.needed <= demand.room:
        return
    log.info("checking that %s fits this host", settings.model_name)
    order = {"settings": changed_values(settings), "workers": workers, "memory": memory}
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, input=json.dumps(order), capture_output=True, text=True, check=False)
    if done.returncode == USER_ERROR_STATUS:
        raise UserError(json.loads(done.stdout.splitlines()[-1]))
    if done.returncode:  # whatever is wrong with the model, loading it will say
        log.debug("the check of memory gave no answer: %s", done.stderr[-2000:])


def _gpu_memory(settings: Settings) -> int:
    """The bytes of the host's largest GPU, without loading CUDA; 0 if the workers will use none."""
    if settings.device == "cpu" or settings.kernels == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        sizes = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False).stdout.splitlines()
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return max((int(size) * 2**20 for size in sizes if size.strip().isdecimal()), default=0)


def _rough_bytes(settings: Settings) -> int:
    from twostroke.checkpoint.tensor_index import stored_bytes  # these bring numpy
    from twostroke.engine.loader.model_config import read_architecture

    checkpoint = Checkpoint.open(settings.model, weights=False)
    target, config = read_architecture(checkpoint), checkpoint.config
    columns = sum(4 * target.hidden + 3 * each.mlp.inner * getattr(each.mlp, "count", 1) for each in target.layers)
    plain = 2 if (config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16") else 4
    size = int(target.hidden * (columns + 2 * target.vocab) * _QUANTIZED_BYTES.get(str(settings.quantize), plain))
    if settings.load_format == "dummy" or not is_cached(settings.model):
        return size
    try:
        stored = stored_bytes(checkpoint.folder)
    except UserError:
        return 0
    return min(size, stored) if settings.quantize else stored


def deal_gpus(sizes: Sequence[int], count: int) -> list[range]:
    """Runs of `count` GPUs, one after another, and from the first again when the rest are too few."""
    runs: list[range] = []
    for size in sizes:
        start = runs[-1].stop if runs and runs[-1].stop + size <= count else 0
        runs.append(range(start, start + size))
    return runs


def _workers(settings: Settings, count: int) -> list[Settings]:
    """Each in its role's layout, in the order in which they get GPUs."""
    prefill = min(settings.prefill, count - 1)
    return [settings.for_role("decode")] * (count - prefill) + [settings.for_role("prefill")] * prefill


def demand_of(settings: Settings, workers: int, host: Host, weights: Callable[[Settings], int]) -> Demand:
    """On the host, or on its fullest GPU. `weights` gives the bytes in all the ranks of one worker."""
    each = _workers(settings, workers)
    if host.gpus:
        held: defaultdict[int, list[int]] = defaultdict(list)
        for worker, own in zip(each, deal_gpus([worker.local_ranks for worker in each], host.gpus)):
            for index in own:
                held[index].append(weights(worker) // worker.tp)
        fullest = max(held.values(), key=sum)
        return Demand(sum(fullest), int(host.gpu_memory * settings.gpu_memory_fraction), len(fullest))
    # Workers of one layout map the same files.
    copies = {one.layout() if _is_shared(one, weights(one)) else index: one for index, one in enumerate(each)}
    needed = sum(weights(one) * one.local_ranks // one.tp for one in copies.values())
    return Demand(needed + sum(one.local_ranks for one in each) * RANK_BYTES, host.memory, len(copies))


def _is_shared(settings: Settings, weight_bytes: int) -> bool:
    return settings.load_format != "dummy" and weight_bytes / settings.tp <= settings.weight_cache_gb * 1e9


def refusal(settings: Settings, workers: int, host: Host) -> str | None:
    from twostroke.engine.loader.inspection import inspect, packed_bytes
    from twostroke.engine.loader.weight_cache import WeightCache

    measure = cache(lambda quantize: packed_bytes(replace(settings, quantize=quantize), on_gpu=host.gpus > 0))
    rank_bytes = cache(lambda each: inspect(replace(each, device="cuda" if host.gpus else "cpu")).rank.weight_bytes)

    def one_copy(changed: Settings) -> int:
        target, draft = measure(changed.quantize)
        return target + (draft if changed.draft == settings.draft else 0)

    def weights(worker: Settings) -> int:
        """With data-parallel attention every rank has all but the experts."""
        if not worker.dp_attention:
            return one_copy(worker)
        unpacked = rank_bytes(replace(worker, tp=1).for_role("decode")) - one_copy(worker)
        return max(worker.tp * (rank_bytes(worker) - unpacked), one_copy(worker))

    demand, each = demand_of(settings, workers, host, weights), _workers(settings, workers)
    if demand.needed <= demand.room:
        return None
    # Only packing needs them all in memory. A copy that was packed with more memory is paged in as it is read.
    may_be_packed = WeightCache(0).largest_file() * min(one.tp for one in each) >= measure(settings.quantize)[0]
    if may_be_packed and not host.gpus and all(_is_shared(one, weights(one)) for one in each):
        return None
    holders = f", which {demand.copies} workers hold a copy of" if demand.copies > 1 else ""
    if host.gpus:
        place = f"on a GPU, which has {decimal(demand.room)} within --gpu-memory-fraction"
    else:
        place = f"of memory, and this host has {decimal(demand.room)}, counting swap and any container's limit"
    cures = list(itertools.islice(_cures(settings, workers, host, weights), MOST_CURES))
    advice = f"It would fit with {'; or '.join(cures)}" if cures else "No flag makes it fit: it needs a larger host"
    return (
        f"{settings.model_name} won't fit: with {decimal(one_copy(settings))} of weights{holders}, it needs at least "
        f"{decimal(demand.needed)} {place}. {advice}"
    )


def _cures(settings: Settings, workers: int, host: Host, weights: Callable[[Settings], int]) -> Iterator[str]:
    """Sets of flags with which it fits. The fewest come first, then those that keep the text, and none has a spare."""
    changes: list[dict[str, Any]] = []
    if workers > 1:
        changes += [{"prefill": 0}] * (settings.prefill > 0) + [{"decode": 1}] * (settings.decode > 1)
    if host.gpus:
        names = ["tp", *(name for name in ("prefill_tp", "decode_tp") if getattr(settings, name))]
        fewest = min(one.tp for one in _workers(settings, workers))
        sizes = [2**power for power in range(7) if fewest < 2**power <= host.gpus]
        changes += [dict.fromkeys(names, size) for size in sizes if not settings.rank_hosts]
        changes += [{"gpu_memory_fraction": 0.9}] * (settings.gpu_memory_fraction < 0.9)
    else:
        changes.append({"weight_cache_gb": int(max(map(weights, _workers(settings, workers))) * 1.2e-9) + 1})
    changes.append({"draft": "lookup", "draft_revision": None})
    changes += [{"quantize": format} for format in ("fp8" if host.gpus else "int8", "int4")]

    found: list[dict[str, Any]] = []
    for count in range(1, 5):
        for chosen in itertools.combinations(changes, count):
            flags = {name: value for change in chosen for name, value in change.items()}
            if len(flags) < sum(map(len, chosen)) or any(known.items() <= flags.items() for known in found):
                continue
            try:
                changed = replace(settings, **flags)
                demand = demand_of(changed, min(workers, changed.prefill + changed.decode), host, weights)
            except UserError:  # this model or these kernels don't take them
                continue
            if demand.needed <= ADVISED_SHARE * demand.room:
                found.append(flags)
                yield " ".join(f"{flag_name(name)} {value}" for name, value in flags.items() if value is not None)


def main() -> None:
    import torch

    from twostroke.engine.loader.runner_loader import uses_gpu

    order = json.load(sys.stdin)
    settings = settings_from_mapping(order["settings"])
    gpus = range(torch.cuda.device_count() if uses_gpu(settings) else 0)
    largest = max((torch.cuda.get_device_properties(index).total_memory for index in gpus), default=0)
    if reason := refusal(settings, order["workers"], Host(order["memory"], len(gpus), largest)):
        print(json.dumps(reason))
        sys.exit(USER_ERROR_STATUS)


if __name__ == "__main__":
    main()
