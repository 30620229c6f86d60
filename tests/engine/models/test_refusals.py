"""Whatever cannot be served is refused at start-up, in one line that names the cause."""

import shutil
import subprocess
import sys

import pytest
import torch

from tests.support.runners import logits_of, open_runner, some_tokens
from tests.support.tiny import write_head, write_model
from tests.support.tiny_drafts import write_dspark, write_eagle3
from tests.support.tiny_families import edit_config, edit_tensors, write_family
from twostroke.checkpoint.tensor_index import fingerprint
from twostroke.cluster.errors import UserError

NORM, DOWN = "model.norm.weight", "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", num_hidden_layers=8)


def refusal(model, draft="none", **settings):
    with pytest.raises(UserError) as caught:
        open_runner(model, draft, **{"kernels": "reference"} | settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ({"quantization_config": "fp8"}, "quantization_config must be an object"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "awq gemv of 4 bits"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_attention_heads": "many"}, "num_attention_heads must be a whole number"),
        ({"num_key_value_heads": 3}, "cannot share 3"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be at most"),
        ({"num_hidden_layers": 7}, "no place for: model.layers.7."),
        ({"num_hidden_layers": 9}, "lacks the tensor model.layers.8."),
        ({"attention_bias": True}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
        ({"intermediate_size": 100}, "model.layers.0.mlp.gate_proj.weight"),
    ],
)
def test_a_config_that_is_unsupported_or_untrue(model, changes, named):
    edit_config(model, **changes)
    assert named in refusal(model)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors.pop(NORM), f"lacks the tensor {NORM}"),
        (lambda tensors: tensors.update({"model.norm.bias": torch.zeros(64)}), "no place for: model.norm.bias"),
        (lambda tensors: tensors.update({DOWN: tensors[DOWN].to(torch.int8)}), "of type I8"),
        (lambda tensors: tensors.update({DOWN: tensors[DOWN].to(torch.float8_e4m3fn)}), f"{DOWN}_scale_inv"),
    ],
)
def test_a_missing_left_over_or_mistyped_tensor(model, change, named):
    edit_tensors(model, change)
    assert named in refusal(model)


def test_a_cut_file_and_a_missing_shard(model, tmp_path):
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    assert f"cannot read {weights}" in refusal(model)
    shard = sorted(write_family(tmp_path / "sharded", "qwen3", shard="100KB").glob("*.safetensors"))[1]
    shard.unlink()
    assert f"cannot read {shard}" in refusal(shard.parent)


def test_harmless_extras_are_let_be(model):
    tokens = some_tokens(5)
    expected = logits_of(open_runner(model), tokens)
    shutil.copy(model / "model.safetensors", model / "consolidated.safetensors")
    edit_tensors(model, lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}))
    assert torch.equal(logits_of(open_runner(model), tokens), expected)


def test_the_fingerprint_ignores_sharding_but_not_weights(tmp_path):
    whole, sharded = (write_family(tmp_path / shard, "qwen3", shard=shard) for shard in ("1GB", "100KB"))
    assert fingerprint(whole) == fingerprint(sharded)
    edit_tensors(whole, lambda tensors: tensors[DOWN].mul_(1.01))
    assert fingerprint(whole) != fingerprint(sharded)


def test_a_head_for_another_model_or_release(model, tmp_path):
    head = write_head(tmp_path / "head", write_model(tmp_path / "sibling", seed=5, num_hidden_layers=8))
    assert "made for another model, sibling" in refusal(model, head)
    edit_config(write_head(head, model), version=3)
    assert "has version 3, but this release reads version 1 or 2" in refusal(model, head)
    edit_config(head, version=1, kind="medusa")
    assert "'medusa' is not a draft that is supported" in refusal(model, head)
    edit_tensors(write_head(head, model), lambda tensors: tensors["draft_token_ids"].add_(100))
    assert "distinct ids below 259" in refusal(model, head)


@pytest.mark.parametrize(
    ("write", "changes", "named"),
    [
        (write_eagle3, {"vocab_size": 300}, "another model, whose vocabulary size is 300 and not 259"),
        (write_eagle3, {"hidden_size": 96}, "another model, whose hidden size is 96 and not 64"),
        (write_eagle3, {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 15, 28]}}, "another model"),
        (write_eagle3, {"target": {"name": "other", "fingerprint": "0" * 16}}, "another model, other"),
        (write_eagle3, {"num_hidden_layers": 2}, "of 2 layers is not supported"),
        (write_dspark, {"num_target_layers": 36}, "another model, whose number of layers is 36 and not 8"),
        (write_dspark, {"markov_head_type": "lstm"}, "lstm"),
        (write_dspark, {"mask_token_id": 259}, "mask_token_id must be at most 258"),
        (write_dspark, {"enable_confidence_head": False}, "no place for: confidence_head.proj.bias"),
        (write_dspark, {"layer_types": ["sliding_attention"] * 2}, "sliding-window"),
    ],
)
def test_a_published_draft_that_does_not_fit(model, tmp_path, write, changes, named):
    edit_config(write(tmp_path / "draft", model), **changes)
    assert named in refusal(model, tmp_path / "draft")


def test_what_is_not_a_draft_at_all(model, tmp_path):
    edit_config(other := shutil.copytree(model, tmp_path / "other"), model_type="gpt2")
    assert "'LlamaForCausalLM' is not a draft" in refusal(model, other)
    assert "--draft must be auto, none, lookup, mtp or" in refusal(model, tmp_path / "nowhere")
    assert "twostroke draft train" in refusal(model, "mtp")


def test_more_drafts_than_a_block_has(model, tmp_path):
    assert "--draft-length 6 is more than the 5" in refusal(model, write_dspark(tmp_path, model), draft_length="6")


def test_auto_takes_a_checkpoint_s_own_mtp_layer_only_if_it_is_there(family, tmp_path):
    folder = shutil.copytree(family("glm4_moe")[0], tmp_path / "model")
    assert open_runner(folder, "auto").identity.details["draft_kind"] == "mtp"

    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.3.enorm.weight"))
    assert "lacks the tensor model.layers.3.enorm.weight" in refusal(folder, "auto")

    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if "layers.3." in name])
    assert open_runner(folder, "auto").identity.details["draft_kind"] == "lookup"
    assert "has no MTP layer" in refusal(folder, "mtp")


def test_the_launcher_s_check_imports_no_torch(tiny_model, tiny_head):
    script = (
        "import sys; from twostroke.engine.loader.model_config import *;"
        "found = read_model_config(Settings(model=sys.argv[1], draft=sys.argv[2]), Checkpoint.open(sys.argv[1]));"
        "print(found.draft_kind, 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-P", "-c", script, tiny_model, tiny_head], text=True)
    assert output.split() == ["mtp", "False"]
