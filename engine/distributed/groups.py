"""Forms the process groups of one worker's ranks."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from twostroke.cluster.errors import UserError
from twostroke.cluster.kv_transfer.process_group import confine_nccl
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed.collectives import Ranks


def init_group(settings: Settings, rank: int, store: dist.Store, on_gpu: bool) -> Ranks:
    """Form groups of the worker's own, through a store that is not needed afterwards."""
    if on_gpu and (found := torch.cuda.device_count()) < settings.local_ranks:
        each = f"{settings.local_ranks} GPUs on each host" if settings.rank_hosts else "as many GPUs for each worker"
        raise UserError(f"--tp {settings.tp} needs {each}, but this one has {found}")
    timeout, spans = timedelta(seconds=settings.start_timeout), bool(settings.rank_hosts)
    store.set_timeout(timeout)
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=(spans and settings.advertise) or "127.0.0.1")]
    options._timeout, options._threads = timeout, 1
    host = dist.ProcessGroupGloo(dist.PrefixStore("host", store), rank, settings.tp, options)  # type: ignore[call-overload]
    gpus = _init_gpu_group(settings, dist.PrefixStore("gpus", store), rank, timeout) if on_gpu else None
    ranks = Ranks.of(settings, rank, host, gpus)
    if gpus is not None and not spans:
        from twostroke.engine.distributed.one_shot import open_one_shot  # torch's part is slow to import

        ranks.one_shot = open_one_shot(gpus, torch.device("cuda", rank), ranks.least)
    ranks.collect(rank)  # once this returns, every rank has done with the store
    return ranks


def _init_gpu_group(settings: Settings, store: dist.Store, rank: int, timeout: timedelta) -> Any:
    for polling_the_store in ("TORCH_NCCL_ENABLE_MONITORING", "TORCH_NCCL_DUMP_ON_TIMEOUT"):
        os.environ.setdefault(polling_the_store, "0")
    if settings.rank_hosts and settings.advertise:
        confine_nccl(settings.advertise)
    size, device = settings.tp, torch.device("cuda", rank % settings.local_ranks)
    torch.cuda.set_device(device)
    # torch deals streams in turn from one pool for each priority, and KV links draw from the ordinary one.
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout
    # Symmetric memory finds a group by its name, which only a registered one has.
    dist.init_process_group("nccl", timeout=timeout, world_size=size, rank=rank, store=store, pg_options=options)
    group: Any = dist.group.WORLD
    # NCCL connects at its first collective, which must not be one that a CUDA graph is capturing.
    group.allreduce([torch.zeros(1, device=device)]).wait()
    torch.cuda.synchronize()
    return group
