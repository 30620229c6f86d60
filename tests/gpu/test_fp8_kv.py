"""--kv-dtype fp8: the codes against torch's own, and every kernel that writes or reads them against the reference."""

from dataclasses import replace

import pytest
import torch

from tests.gpu import test_attention
from tests.gpu.pairs import HALF, TOLERANCES, Pair, make_kernels, with_fp8_units
from tests.gpu.test_engine import both, trace
from tests.kernels.sparse_cases import CASES, Case
from twostroke.cluster.errors import UserError
from twostroke.cluster.settings import Settings
from twostroke.engine.loader.runner_loader import load_runner
from twostroke.kernels.reference import ReferenceKernels

E4M3 = torch.float8_e4m3fn


@pytest.fixture
def fp8_pair():
    return Pair(make_kernels(torch.float32, fp8_kv=True), ReferenceKernels(fp8_kv=True))


def test_every_value_gets_the_code_that_torch_gives_it(fp8_pair):
    exact = torch.arange(127, dtype=torch.uint8).view(E4M3).float()
    halves = (exact[1:] + exact[:-1]) / 2
    values = torch.cat([exact, halves, halves * 0.9999, halves * 1.0001, torch.tensor([1e-9, 465, 1e30, torch.inf])])
    values, cache = torch.stack([values, -values]), fp8_pair.gpu.mla_cache(1, len(values), 0, entries=2)
    fp8_pair.gpu.store_entries(fp8_pair.move(values), fp8_pair.move(torch.arange(2).int()), cache)
    assert torch.equal(cache[0].cpu(), values.clamp(-448, 448).to(E4M3).view(torch.uint8))


@pytest.mark.parametrize("units", [False, True], ids=["by bits", "by the chip"])
def test_grouped_heads(units):
    kernels = make_kernels(HALF, fp8_kv=True)
    pair = Pair(with_fp8_units(kernels) if units else kernels)
    test_attention.attention_case(pair, test_attention.make_heads(4, 2, 24), [(150, 2), (3, 20)])


def test_mla(fp8_pair):
    test_attention.test_mla_write_and_attention(fp8_pair, 3, 24, 8, [(70, 3)])


@pytest.mark.parametrize("name", ["select", "window and selected"])
def test_sparse_attention(fp8_pair, name):
    found, expected = (CASES[name](Case(each)).cpu() for each in (fp8_pair.gpu, fp8_pair.reference))
    torch.testing.assert_close(found, expected, atol=TOLERANCES[torch.float32], rtol=0)


def test_a_model_keeps_a_quarter_of_the_bytes_and_matches_the_reference(checkpoints):
    ours, reference = both(*checkpoints, kv_dtype="fp8")
    runner, unrounded = load_runner(ours), load_runner(replace(reference, kv_dtype="auto"))
    assert 4 * runner.layout.groups[0].page_bytes == unrounded.layout.groups[0].page_bytes
    assert runner.identity.fingerprint.required["KV layout"] == "gpu/float32/fp8"
    found, expected, other = (trace(each)[0] for each in (runner, load_runner(reference), unrounded))
    assert (found - expected).norm() < 0.1 * (other - expected).norm()  # a rare tie may round the other way
    assert (other - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("flag", ["kv_dtype", "quantize", "draft_quantize"])
def test_the_cpu_kernels_refuse_fp8_by_name(checkpoints, flag):
    with pytest.raises(UserError, match=f"--{flag.replace('_', '-')} fp8 is not supported by the cpu kernels"):
        load_runner(Settings(model=checkpoints[0], device="cpu", **{flag: "fp8"}))
