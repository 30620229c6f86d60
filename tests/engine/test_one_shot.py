"""Which sums take torch's one-shot all-reduce. Ranks are threads, and Gloo stands in for its kernel and for NCCL."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from twostroke.cluster.parallel import ParallelLayout
from twostroke.cluster.settings import Settings
from twostroke.engine.distributed import one_shot
from twostroke.engine.distributed.collectives import Ranks
from twostroke.engine.distributed.groups import init_group
from twostroke.kernels.reference import ReferenceKernels

SUMS = [  # with whether the kernel takes each
    (torch.bfloat16, 4096, True),
    (torch.float32, one_shot.MOST_BYTES // 4, True),
    (torch.float32, one_shot.MOST_BYTES // 4 + 4, False),
    (torch.float16, 4096, False),
    (torch.bfloat16, 7, False),
]


@pytest.mark.parametrize("fault", [None, "no peer access", "one rank has no memory", "one rank adds wrongly"])
def test_all_ranks_or_none_use_it(tmp_path, fault):
    own = threading.local()

    def kernel(shared, x, operation, group_name, out):
        assert (shared.shape, shared.dtype, operation, group_name) == (x.shape, x.dtype, "sum", "ranks")
        own.taken = True
        own.group.allreduce([shared.copy_(x)]).wait()
        out.copy_(shared + (fault == "one rank adds wrongly") * own.rank)

    def rendezvous(*_):
        if fault == "one rank has no memory" and own.rank:
            raise RuntimeError("CUDA driver error")

    def run(rank):
        own.rank = rank
        store = torch.distributed.FileStore(str(tmp_path / "store"), -1)
        own.group = init_group(Settings(tp=2, start_timeout=20), rank, store, on_gpu=False)._host
        ranks, taken = Ranks(rank, ParallelLayout(2), own.group), []
        group = SimpleNamespace(rank=lambda: rank, size=lambda: 2, group_name="ranks")
        ranks.one_shot = one_shot.open_one_shot(group, torch.device("cpu"), ranks.least)
        for dtype, count, _ in SUMS:
            own.taken, x = False, torch.full((1, count), rank + 2, dtype=dtype)
            ranks.all_reduce(ReferenceKernels(), x)
            assert (x == 5).all()
            taken.append(own.taken)
        return taken

    with (
        torch.library._scoped_library("symm_mem", "IMPL") as library,  # so torch checks the call against its schema
        mock.patch.multiple(one_shot.symmetric, empty=torch.empty, rendezvous=rendezvous),
        mock.patch.object(torch.cuda, "can_device_access_peer", lambda *_: fault != "no peer access"),
        ThreadPoolExecutor() as pool,
    ):
        library.impl("one_shot_all_reduce_copy_out", lambda *arguments: kernel(*arguments) or arguments[-1], "CPU")
        assert list(pool.map(run, range(2))) == [[takes and not fault for _, _, takes in SUMS]] * 2
