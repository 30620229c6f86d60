"""Language models inside multimodal checkpoints, as transformers saves them and as they are published."""

import json

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.runners import logits_of, open_runner, oracle_logits, some_tokens
from tests.support.tiny import write_tokenizer
from tests.support.tiny_families import COMMON, FAMILIES, edit_config, edit_tensors, randomise
from twostroke.checkpoint.config import Checkpoint
from twostroke.checkpoint.quantization import read_quantization

TOKENS = some_tokens(40)
SMALL = {"hidden_size": 32, "intermediate_size": 32}
QWEN_VISION = SMALL | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
VISION = SMALL | {"num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "qwen3_5": ("qwen3_5_text", QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_VISION),
    "kimi_k25": ("deepseek_v3", VISION),
    "mistral3": ("mistral", VISION | {"model_type": "pixtral"}),
    "minimax_m3_vl": ("minimax_m3_vl_text", VISION),
    "gemma3": ("gemma3_text", VISION),
    "gemma4": ("gemma4_text", VISION | {"num_key_value_heads": 2, "head_dim": 16}),
}


def write_wrapper(folder, name, **outer):
    family, vision = WRAPPERS[name]
    text = json.loads(json.dumps(COMMON | FAMILIES[family] | {"model_type": family}))
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, text_config=text, vision_config=vision, **outer)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    randomise({name: tensor for name, tensor in model.state_dict().items() if tensor.dim()})
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


@pytest.mark.parametrize(("name", "tied"), [*((name, "gemma" in name) for name in WRAPPERS), ("qwen3_5", True)])
def test_logits_match_the_whole_model(tmp_path, name, tied, caplog):
    model = write_wrapper(tmp_path, name, tie_word_embeddings=tied)
    assert_close(logits_of(open_runner(tmp_path), TOKENS), oracle_logits(model, TOKENS), atol=2e-4, rtol=0)
    assert "is not loaded" not in caplog.text


@pytest.mark.parametrize(
    ("wrapper", "name", "prefix", "encoder"),
    [
        ("qwen3_5_moe", "qwen3_5_moe_text", "model.language_model.", "model.visual.merger.norm.weight"),
        ("kimi_k25", "deepseek_v3", "language_model.model.", "mm_projector.proj.0.weight"),
    ],
)
def test_published_names_and_nested_keys(family, tmp_path, wrapper, name, prefix, encoder):
    folder, oracle = family(name)

    def rename(tensors):
        for old in list(tensors):
            new = old.replace("model.", prefix, 1) if old.startswith("model.") else old
            tensors[f"language_model.{new}" if new == "lm_head.weight" and wrapper == "kimi_k25" else new] = (
                tensors.pop(old)
            )
        tensors[encoder] = torch.ones(3, dtype=torch.int64)

    (tmp_path / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    edit_tensors(tmp_path, rename)
    text = json.loads((folder / "config.json").read_text())
    outer = {"model_type": wrapper, "architectures": ["WrapperForConditionalGeneration"], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    runner = open_runner(tmp_path, "auto")
    assert runner.identity.details["draft_kind"] == "mtp"
    assert_close(logits_of(runner, TOKENS), oracle_logits(oracle, TOKENS), atol=2e-4, rtol=0)

    edit_config(tmp_path, text_config=text | {"quantization_config": {"quant_method": "fp8"}}, eos_token_id=[7, 8])
    assert read_quantization(tmp_path).precision == "float8_e4m3fn"
    assert Checkpoint.open(tmp_path).eos_token_ids == (7, 8)
