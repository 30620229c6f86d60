"""Folders as fine-tuning and merging tools save them. Where transformers loads the folder, it is the oracle."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig

from tests.support.runners import logits_of, open_runner, oracle_logits, some_tokens
from tests.support.tiny_families import FAMILIES, YARN, edit_config, edit_tensors, load_oracle, write_family
from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.tensor_index import fingerprint
from twostroke.cluster.errors import UserError
from twostroke.distill.target import Target
from twostroke.engine.loader.model_config import read_architecture

TOKENS = some_tokens(40)
EMBEDDING, OUTPUT, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
INDEX = "model.safetensors.index.json"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture
def copy(family, tmp_path):
    return lambda name: shutil.copytree(family(name)[0], tmp_path / name)


def assert_loads(folder, oracle=None, **settings):
    logits = logits_of(open_runner(folder, kernels="reference", **settings), TOKENS)
    assert_close(logits, oracle_logits(oracle or load_oracle(folder), TOKENS), atol=2e-4, rtol=0)


def refusal(folder):
    with pytest.raises(UserError) as caught:
        open_runner(folder, kernels="reference")
    assert "\n" not in str(caught.value)
    return str(caught.value)


def rename(folder, new_name):
    edit_tensors(folder, lambda tensors: tensors.update({new_name(name): tensors.pop(name) for name in list(tensors)}))


TIED = {
    "only as the output layer": lambda tensors: tensors.update({OUTPUT: tensors.pop(EMBEDDING)}),
    "twice": lambda tensors: tensors.update({OUTPUT: tensors[EMBEDDING].clone()}),
    "trained apart": lambda tensors: tensors.update({OUTPUT: tensors[EMBEDDING].flip(0)}),
}


@pytest.mark.parametrize("stored", TIED)
def test_a_tied_pair(copy, stored):
    edit_tensors(folder := copy("qwen2"), TIED[stored])
    assert_loads(folder, oracle := load_oracle(folder))
    for_training = Target.load(Checkpoint.open(folder), torch.device("cpu"))
    assert torch.equal(for_training.embedding, oracle.model.embed_tokens.weight)
    assert torch.equal(for_training.output, oracle.lm_head.weight)


def test_an_untied_model_without_an_output_layer(copy):
    edit_config(folder := copy("qwen2"), tie_word_embeddings=False)
    assert "lacks the tensor lm_head.weight, and its config doesn't set tie_word_embeddings" in refusal(folder)


@pytest.mark.parametrize(("name", "padding"), [("qwen2", None), ("mistral", 64)])
def test_a_resized_vocabulary(copy, name, padding):
    model = load_oracle(folder := copy(name))
    model.resize_token_embeddings(262, pad_to_multiple_of=padding, mean_resizing=False)
    model.save_pretrained(folder)
    assert_loads(folder)
    edit_config(folder, vocab_size=259)
    assert "but should have [259, 64]" in refusal(folder)


def test_a_base_model_saved_alone(copy):
    load_oracle(folder := copy("qwen2")).model.save_pretrained(folder)
    assert "norm.weight" in load_file(folder / "model.safetensors")
    assert_loads(folder)


WRAPPED = {
    "torch.compile": lambda name: f"_orig_mod.{name}",
    "compiled layers": lambda name: name.replace(".self_attn", "._orig_mod.self_attn"),
    "DDP": lambda name: f"module._orig_mod.{name}",
    "FSDP": lambda name: name.replace(".mlp", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp"),
    "PEFT": lambda name: "base_model.model." + name.replace("q_proj.", "q_proj.base_layer."),
}


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_names_with_a_trainer_s_wrappers(family, copy, wrapper):
    rename(folder := copy("qwen3"), WRAPPED[wrapper])
    assert_loads(folder, family("qwen3")[1])
    assert fingerprint(folder) == fingerprint(family("qwen3")[0])


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
def test_experts_saved_as_one_tensor(copy, name):
    load_oracle(folder := copy(name)).save_pretrained(folder, save_original_format=False)
    assert "model.layers.2.mlp.experts.gate_up_proj" in load_file(folder / "model.safetensors")
    assert_loads(folder)


def test_tensors_of_several_types(copy):
    """As after training with float32 norms, or a merge of a few matrices in float32."""
    types = {"q_proj": torch.float32, "k_proj": torch.float16, "norm": torch.float32, "": torch.bfloat16}

    def convert(tensors):
        for name, tensor in tensors.items():
            tensors[name] = tensor.to(next(dtype for part, dtype in types.items() if part in name))

    edit_tensors(folder := copy("llama"), convert)
    edit_config(folder, "dtype")
    assert_close(logits_of(open_runner(folder), TOKENS), oracle_logits(load_oracle(folder), TOKENS), atol=2e-4, rtol=0)


def test_a_value_head_old_buffers_and_an_adapter_s_files_are_passed_over(family, copy, caplog):
    extras = ["v_head.summary.weight", "model.layers.0.self_attn.rotary_emb.cos_cached", "model.rotary_emb.inv_freq"]
    edit_tensors(folder := copy("llama"), lambda tensors: tensors.update({name: torch.ones(4) for name in extras}))
    oracle = load_oracle(folder)
    (folder / "adapter_config.json").write_text("{}")
    assert_loads(folder, oracle)
    assert "v_head is no part of the language model" in caplog.text and "adapter is not applied" in caplog.text


def test_an_mtp_layer_that_the_config_no_longer_counts(copy):
    edit_config(folder := copy("deepseek_v3"), num_nextn_predict_layers=0, num_mtp_layers=0)
    assert_loads(folder, draft="auto")


@pytest.mark.parametrize("old_shards_remain", [False, True])
def test_the_index_of_an_earlier_save(family, tmp_path, old_shards_remain):
    folder = write_family(tmp_path, "qwen3", shard="100KB")
    for shard in () if old_shards_remain else folder.glob("model-*"):
        shard.unlink()
    shutil.copy(family("qwen3")[0] / "model.safetensors", folder)
    edit_tensors(folder, lambda tensors: tensors[NORM].mul_(2))
    assert_loads(folder)


def test_the_index_decides_between_shards_and_others_are_not_read(tmp_path):
    folder = write_family(tmp_path, "qwen3", shard="100KB")
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"][NORM] = "patch.safetensors"
    (folder / INDEX).write_text(json.dumps(index))
    for name in ("patch", "model-00009-of-00009", "consolidated"):
        save_file({NORM: torch.rand(64)}, folder / f"{name}.safetensors", {"format": "pt"})
    assert_loads(folder)


def test_shards_without_an_index(tmp_path):
    oracle = load_oracle(folder := write_family(tmp_path, "qwen3", shard="100KB"))
    (folder / INDEX).unlink()
    for name in ("consolidated", "adapter_model", "._model-00001-of-00007"):
        (folder / f"{name}.safetensors").write_text("not read")
    assert_loads(folder, oracle)


def test_a_config_may_name_its_weights(copy):
    shutil.copy((folder := copy("qwen3")) / "model.safetensors", folder / "tuned.safetensors")
    edit_tensors(folder, lambda tensors: tensors[NORM].mul_(2))
    edit_config(folder, transformers_weights="tuned.safetensors")
    assert_loads(folder)


ADAPTER = {"adapter_config.json": '{"base_model_name_or_path": "a/base"}', "adapter_model.safetensors": ""}


@pytest.mark.parametrize(
    ("removed", "added", "named"),
    [
        ("config.json model.safetensors", ADAPTER, "it is a PEFT adapter for 'a/base', so merge it"),
        ("model.safetensors", ADAPTER, "it is a PEFT adapter for 'a/base', so merge it"),
        ("model.safetensors", {"pytorch_model-00001-of-00002.bin": ""}, "is a pickle, which is never loaded"),
        ("config.json model.safetensors", {"Q4_K_M.gguf": ""}, "Q4_K_M.gguf, but GGUF is not supported"),
        ("model.safetensors", {"consolidated.safetensors": "", "params.json": ""}, "Mistral's and Meta's own layouts"),
        ("config.json", {"checkpoint-500/config.json": "{}"}, "its folder checkpoint-500 has one"),
        ("", {"model.safetensors": LFS_POINTER}, "it is a Git LFS pointer"),
        ("model.safetensors", {INDEX: '{"weight_map": {"x": "a.safetensors"}}'}, "a.safetensors: it is missing"),
    ],
)
def test_a_folder_of_another_kind_is_named(copy, removed, added, named):
    folder = copy("qwen3")
    for name in removed.split():
        (folder / name).unlink()
    for name, text in added.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    assert named in refusal(folder)


def test_a_peft_model_that_was_saved_unmerged(copy):
    factor = {"model.layers.0.self_attn.q_proj.lora_A.default.weight": torch.ones(2, 64)}
    edit_tensors(folder := copy("qwen3"), lambda tensors: tensors.update(factor))
    rename(folder, WRAPPED["PEFT"])
    assert "a LoRA adapter that was never merged" in refusal(folder)


@pytest.mark.parametrize("name", [*FAMILIES, "ministral"])
def test_keys_that_are_left_out_have_the_defaults_of_transformers(tmp_path, name):
    sizes = {"head_dim": 128} if name == "ministral" else {"num_attention_heads": 32} if name == "glm4_moe" else {}
    AutoConfig.for_model(name, **sizes).save_pretrained(tmp_path)
    full = Checkpoint.open(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": name} | sizes))
    bare = Checkpoint.open(tmp_path)
    assert (read_architecture(bare), bare.context_length) == (read_architecture(full), full.context_length)


def test_kimi_k2_is_deepseek_v3(tmp_path):
    rope = {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64, "beta_fast": 1.0, "beta_slow": 1.0}
    rope |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    folder = write_family(tmp_path, "deepseek_v3", n_group=1, topk_group=1, num_nextn_predict_layers=0)
    edit_config(folder, "rope_parameters", rope_scaling=rope, rope_theta=50000.0)
    oracle = load_oracle(folder)
    edit_config(folder, model_type="kimi_k2", auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"})
    assert_loads(folder, oracle)


def test_mistral_with_layer_types_which_transformers_saves_as_ministral(copy):
    edit_config(folder := copy("mistral"), layer_types=["sliding_attention", "full_attention", "sliding_attention"])
    load_oracle(folder).save_pretrained(folder)
    assert Checkpoint.open(folder).config["model_type"] == "ministral"
    assert_loads(folder)


PLAIN_ROPE = {"rope_type": "default", "rope_theta": 500.0}
ADDED_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LONGROPE = {"type": "longrope", "short_factor": [1 + i / 4 for i in range(16)], "long_factor": [9.0] * 16}


@pytest.mark.parametrize(
    ("changes", "context"),
    [
        ({"rope_parameters": PLAIN_ROPE, "rope_scaling": ADDED_YARN}, 2048),
        ({"rope_parameters": PLAIN_ROPE, "rope_scaling": ADDED_YARN, "rope_theta": 500.0}, 2048),
        ({"rope_parameters": ADDED_YARN, "rope_scaling": {"type": "linear", "factor": 2.0}}, 512),
        ({"rope_parameters": ADDED_YARN, "rope_scaling": None, "rope_theta": 700}, 2048),
        ({"rope_parameters": PLAIN_ROPE, "rope_theta": 9.0}, 512),
        ({"rope_parameters": YARN, "original_max_position_embeddings": 256}, 2048),
        ({"rope_parameters": YARN | {"factor": None}}, 512),
        ({"rope_parameters": PLAIN_ROPE, "partial_rotary_factor": 0.5}, 512),
        ({"rope_scaling": LONGROPE, "original_max_position_embeddings": 128}, 128),
    ],
)
def test_rope_keys_of_both_generations(copy, changes, context):
    edit_config(folder := copy("qwen3"), **changes)
    assert_loads(folder)
    assert Checkpoint.open(folder).context_length == context


def test_a_rope_theta_that_rope_scaling_hides_is_pointed_out(copy, caplog):
    edit_config(folder := copy("qwen3"), rope_scaling=YARN)
    open_runner(folder, kernels="reference")
    assert "rope_theta" not in caplog.text
    edit_config(folder, rope_scaling=ADDED_YARN)
    open_runner(folder, kernels="reference")
    assert "with its rope_theta of 500.0" in caplog.text


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_parameters": {"full_attention": YARN}}, "rope_parameters must be one object for all layers"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"is_causal": False}, "is_causal"),
    ],
)
def test_a_key_that_changes_the_result_is_never_ignored(copy, changes, named):
    edit_config(folder := copy("qwen3"), **changes)
    assert named in refusal(folder)


def test_sampling_defaults_in_an_old_config(copy):
    edit_config(folder := copy("llama"), do_sample=True, temperature=0.7)
    assert "temperature" not in Checkpoint.open(folder).generation_config
    (folder / "generation_config.json").unlink()
    expected = load_oracle(folder).generation_config
    assert Checkpoint.open(folder).generation_config["temperature"] == expected.temperature == 0.7
