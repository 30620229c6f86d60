"""The GEMMs of one rank of several."""

from unittest import mock

import pytest
import torch

from tests.gpu.dry import DryKernels, write_config
from tests.gpu.pairs import HALF, make_kernels
from tests.gpu.workloads import QWEN3_MOE
from tests.support.quantized import random_weight
from twostroke.cluster.parallel import ParallelLayout
from twostroke.engine.distributed.collectives import Ranks
from twostroke.engine.models.experts import Experts
from twostroke.engine.models.spec import MoESpec
from twostroke.engine.models.weight_loader import WeightLoader
from twostroke.engine.models.weights import DummyWeights
from twostroke.engine.models.workspace import Workspace


@pytest.mark.parametrize("kind", [None, "int4-zeros"])
def test_a_reproducible_output_has_the_same_bits_in_a_shard_of_any_width(even_gemms, kind):
    kernels = make_kernels(HALF, reproducible=True)
    width = 256 * kernels.gpu.chip.processors
    weight = random_weight(kind, width, 256)[0] if kind else torch.randn(width, 256)
    x = torch.randn(3, 256).to(kernels.device, HALF)
    whole, shard = (kernels.zeros(3, outputs, dtype=torch.float32) for outputs in (width, 40))
    kernels.linear(x, kernels.matrix(weight), whole)
    kernels.linear(x, kernels.matrix(weight[24:64]), shard)
    assert whole.any() and torch.equal(shard, whole[:, 24:64])


@pytest.mark.parametrize(("rows", "tile"), [(256, 16), (1024, 64), (4096, 128)])
def test_whole_experts_get_the_tile_that_suits_their_own_rows(tmp_path, rows, tile):
    """Each of 128 experts gets a sixteenth of the rows, however few of them this rank has."""
    write_config(tmp_path, QWEN3_MOE)
    kernels, ranks = DryKernels(), Ranks(0, ParallelLayout(8, expert_parallel=True))
    load = WeightLoader(kernels, DummyWeights(tmp_path, kernels.device), ranks, 2048, 1e-6, 16, None)
    experts = Experts(load, "experts.", MoESpec(count=128, picked=8, inner=768, normalise=True))
    x, places = kernels.zeros(rows, 2048, dtype=kernels.dtype), kernels.zeros(rows, 8, dtype=torch.int32)
    with mock.patch.object(kernels.gpu, "launch") as launch:
        experts.run(x, places, Workspace(kernels, rows))
    assert [call.kwargs["ROWS"] for call in launch.call_args_list if "EXPERTS" in call.kwargs] == [tile] * 2
