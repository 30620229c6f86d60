"""Each published layout against the weights that its own library dequantizes, run by transformers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.quantizing_libraries import DENSE, MOE, write_layouts
from tests.support.runners import logits_of, open_runner, oracle_logits, some_tokens
from tests.support.tiny_families import edit_config, edit_tensors, load_oracle, write_family
from twostroke.checkpoint.config import Checkpoint
from twostroke.cluster.errors import UserError
from twostroke.engine.models.weights import Weights
from twostroke.kernels.cpu.processor import BYTE_DOT

TOKENS = some_tokens(40)
SIZES = {"hidden_size": 512, "intermediate_size": 768, "head_dim": 64, "num_hidden_layers": 2}
DOWN = "model.layers.0.mlp.down_proj."


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    out = tmp_path_factory.mktemp("layouts")
    write_layouts(write_family(out / "dense", "qwen3", **SIZES), out, *DENSE)
    experts = {"moe_intermediate_size": 512, "num_experts": 4, "mlp_only_layers": []}
    write_layouts(write_family(out / "moe", "qwen3_moe", **SIZES | experts), out, *MOE)
    return out


def largest_error(folder, **settings):
    runner = open_runner(folder, **settings)
    try:
        logits = logits_of(runner, TOKENS)
    finally:
        getattr(runner, "close", lambda: None)()
    return float((logits - oracle_logits(load_oracle(f"{folder}-plain"), TOKENS)).abs().max())


@pytest.mark.parametrize("name", [name for name in (*DENSE, *MOE) if name != "NVFP4"])
def test_the_logits_are_those_of_the_librarys_weights(layouts, name):
    assert largest_error(layouts / name, kernels="reference") < 2e-4


def test_nvfp4_of_compressed_tensors_which_dequantizes_it_to_bfloat16(layouts):
    ours, theirs = Weights(layouts / "NVFP4"), load_file(layouts / "NVFP4-plain" / "model.safetensors")
    for name in [name for name in theirs if "_proj" in name]:
        assert theirs[name].dtype == torch.bfloat16
        torch.testing.assert_close(ours.take(name, *theirs[name].shape), theirs[name].float(), rtol=2**-8, atol=0)
    assert largest_error(layouts / "NVFP4", kernels="reference") < 0.03


@pytest.mark.parametrize("name", ["gptq-v2", "modelopt-nvfp4", "deepseek-v4"])
def test_on_the_cpu_kernels(layouts, name):
    assert largest_error(layouts / name, activations="float32") < 2e-4


@pytest.mark.skipif(not BYTE_DOT, reason="this processor keeps the inputs in float32")
@pytest.mark.parametrize("name", ["gptq-v2", "modelopt-nvfp4"])
def test_int8_inputs_stay_close_and_invariant(layouts, name):
    assert 2e-4 < largest_error(layouts / name) < 0.15
    runner = open_runner(layouts / name)
    assert torch.equal(logits_of(runner, TOKENS, [1, 30, 2, 7], company=True), logits_of(runner, TOKENS))


@pytest.mark.parametrize("name", ["gptq-act-order", pytest.param("awq-experts", marks=pytest.mark.long)])
def test_ranks_may_cut_through_groups(layouts, name):
    assert largest_error(layouts / name, activations="float32", tp=3) < 2e-4


@pytest.mark.parametrize("name", [*DENSE, *MOE])
def test_memory_is_at_most_15_percent_over_the_file(layouts, name):
    tensors = load_file(layouts / name / "model.safetensors")
    model, stored = open_runner(layouts / name).model, sum(tensors[key].nbytes for key in tensors if "_proj" in key)
    assert 0.8 * stored < model.matrix_bytes - model.output.matrix.nbytes <= 1.15 * stored


@pytest.mark.long
def test_the_real_model_as_compressed_tensors_quantizes_it(tmp_path):
    """Its scales are bfloat16, and so are the products that the library dequantizes to."""
    write_layouts(Checkpoint.open("HuggingFaceTB/SmolLM2-135M-Instruct").folder, tmp_path, "W4A16-of-64")
    runner, tokens = open_runner(tmp_path / "W4A16-of-64"), list(range(1000, 1040))
    assert runner.identity.details["precision"] == "int4"
    expected = oracle_logits(load_oracle(tmp_path / "W4A16-of-64-plain"), tokens).log_softmax(1)
    assert (expected.exp() * (expected - logits_of(runner, tokens).log_softmax(1))).sum(1).mean() < 0.01


@pytest.mark.parametrize(
    ("name", "damage", "named"),
    [
        ("awq", lambda tensors: tensors.pop(f"{DOWN}qzeros"), r"lacks the tensor .*down_proj\.qzeros"),
        ("awq", lambda tensors: tensors.update({f"{DOWN}qweight": torch.zeros(3, 3).int()}), r"has shape \[3, 3\]"),
        ("gptq", lambda tensors: tensors[f"{DOWN}g_idx"].add_(1), "names a group outside the 6"),
        ("gptq", lambda tensors: tensors[f"{DOWN}bias"].add_(1), r"no place for: .*down_proj\.bias"),
        ("W4A16", lambda tensors: tensors[f"{DOWN}weight_shape"].add_(1), r"is \[513, 769\]"),
        ("NVFP4", lambda tensors: tensors.pop(f"{DOWN}weight_global_scale"), "lacks the tensor .*weight_global_scale"),
        ("FP8", lambda tensors: tensors[f"{DOWN}weight"].view(torch.uint8)[0].fill_(0x7F), "holds NaN"),
    ],
)
def test_damage_is_named(layouts, tmp_path, name, damage, named):
    folder = shutil.copytree(layouts / name, tmp_path / name)
    edit_tensors(folder, damage)
    with pytest.raises(UserError, match=named):
        open_runner(folder, kernels="reference")


def test_packed_words_are_never_guessed_at(layouts, tmp_path):
    folder = shutil.copytree(layouts / "awq", tmp_path / "model")
    edit_config(folder, "quantization_config")
    with pytest.raises(UserError, match="packed by AWQ or GPTQ, but the quantization_config names neither"):
        open_runner(folder, kernels="reference")
