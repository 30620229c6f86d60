"""Pages from one pool to another over a link's process group: NCCL where there are two GPUs, else Gloo."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.gpu.pairs import ON_GPU, make_kernels
from twostroke.cluster.kv_transfer import process_group as link_group
from twostroke.cluster.kv_transfer.process_group import (
    RECEIVER,
    SENDER,
    GlooGroup,
    MirroredStore,
    NcclGroup,
    form_group,
)

PATIENCE = 120  # seconds


def form_both(pool, devices):
    stores = [MirroredStore(lambda *entry, peer=1 - rank: stores[peer].learn(*entry), PATIENCE) for rank in range(2)]
    loopback = dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")
    groups = pool.map(
        lambda rank: form_group(stores[rank], rank, loopback, devices[rank], PATIENCE), [SENDER, RECEIVER]
    )
    return stores, *groups


@pytest.mark.parametrize("gpus", [1, pytest.param(2, marks=pytest.mark.gpu)])
def test_pages_cross_while_the_main_thread_captures_graphs(gpus):
    if gpus > 1 and not (ON_GPU and torch.cuda.device_count() > 1):
        pytest.skip("needs two GPUs")
    kernels = make_kernels(torch.float16)
    cache, steps = kernels.cache(6, 2, 64), kernels.zeros(1, dtype=torch.int32)
    with ThreadPoolExecutor(2) as pool:
        _stores, sender, receiver = form_both(
            pool, [kernels.device, torch.device("cuda:1") if gpus > 1 else kernels.device]
        )
        assert isinstance(sender, NcclGroup if gpus > 1 else GlooGroup)
        if ON_GPU:
            torch.cuda._sleep(10**8)  # the link must wait for the packing, which is still queued
        cache[:3].normal_()
        payload = kernels.pack_pages([cache], [2, 0]).flatten()
        ready = torch.cuda.current_stream().record_event() if ON_GPU else None
        sent, received = pool.submit(sender.send, payload, ready), pool.submit(receiver.receive, len(payload))
        kernels.graphs.eager = True
        for key in range(200):
            kernels.replay(key, lambda: kernels.call(lambda: steps.add_(1)))
        sent.result()
        kernels.unpack_pages(received.result().to(kernels.device).view(2, -1), [cache], [4, 5])
        list(pool.map(lambda group: group.close(), [sender, receiver]))
    assert cache[4:].any() and torch.equal(cache[4:], cache[[2, 0]])
    assert int(steps) == 200


@pytest.mark.parametrize(("own", "other", "backend"), [("a", "b", "nccl"), ("a", "a", "gloo"), ("a", "", "gloo")])
def test_only_two_different_gpus_use_nccl(own, other, backend):
    stand_ins = {"gpu_identity": str, "NcclGroup": lambda *_: "nccl", "GlooGroup": lambda *_: "gloo"}
    with mock.patch.multiple(link_group, **stand_ins), ThreadPoolExecutor(2) as pool:
        assert form_both(pool, [own, other])[1:] == (backend, backend)
