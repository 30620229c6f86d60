"""A tiny checkpoint of each family, made and saved by transformers, so that keys and tensor names are the real ones."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.support.own_drafts import OwnDraft
from tests.support.tiny import write_tokenizer

COMMON = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
EXPERTS = {"moe_intermediate_size": 24, "num_experts_per_tok": 3}
GROUPED = EXPERTS | {
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "num_nextn_predict_layers": 1,
}
HYBRID = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 24,
    "head_dim": 32,
    "mtp_num_hidden_layers": 1,
}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 500.0}
INDEXER = {"index_n_heads": 20, "index_head_dim": 24, "index_topk": 5}
GEMMA = {
    "head_dim": 24,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "tie_word_embeddings": False,
}
RELEASED = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True, "num_hidden_layers": 6},
    "mistral": {"sliding_window": 21, "head_dim": 24},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 32, "rope_parameters": YARN},
    "qwen3_moe": EXPERTS | {"num_experts": 7, "norm_topk_prob": True, "mlp_only_layers": [1], "head_dim": 32},
    "glm4_moe": GROUPED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v3": GROUPED
    | {
        "num_key_value_heads": 4,
        "n_shared_experts": 2,
        "q_lora_rank": 28,
        "kv_lora_rank": 40,
        "qk_nope_head_dim": 20,
        "qk_rope_head_dim": 8,
        "v_head_dim": 12,
        "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0},
    },
}
FAMILIES = RELEASED | {
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS | {"num_experts": 7, "shared_expert_intermediate_size": 40},
    "deepseek_v32": RELEASED["deepseek_v3"] | INDEXER,
    "glm_moe_dsa": RELEASED["deepseek_v3"]
    | INDEXER
    | {
        "indexer_types": ["full", "full", "shared"],
        "index_share_for_mtp_iteration": True,
        "rope_parameters": PLAIN_ROPE,
    },
    "deepseek_v4": EXPERTS
    | INDEXER
    | {
        "intermediate_size": 24,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 28,
        "o_groups": 2,
        "o_lora_rank": 20,
        "n_routed_experts": 7,
        "num_hash_layers": 1,
        "sliding_window": 9,
        "compress_ratios": [4, 0, 128],
        "compress_rate_hca": 16,
        "rope_theta": 300.0,
        "compress_rope_theta": 900.0,
        "rope_parameters": YARN,
        "swiglu_limit": 1.5,
        "num_nextn_predict_layers": 1,
    },
    "gpt_oss": {
        "head_dim": 16,
        "intermediate_size": 64,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "sliding_window": 9,
        "swiglu_limit": 1.5,
        "rope_parameters": YARN | {"truncate": False},
    },
    "gemma3_text": GEMMA
    | {
        "query_pre_attn_scalar": 11,
        "rope_parameters": {"sliding_attention": PLAIN_ROPE, "full_attention": {"rope_type": "linear", "factor": 8.0}},
    },
    "gemma4_text": GEMMA
    | {
        "global_head_dim": 48,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 9.0,
        "enable_moe_block": True,
        "num_experts": 7,
        "top_k_experts": 3,
        "moe_intermediate_size": 24,
    },
    "minimax_m2": {
        "head_dim": 32,
        "rotary_dim": 8,
        "intermediate_size": 24,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
    },
    "minimax_m3_vl_text": {
        "head_dim": 32,
        "rope_parameters": PLAIN_ROPE | {"partial_rotary_factor": 0.5},
        "intermediate_size": 24,
        "dense_intermediate_size": 104,
        "shared_intermediate_size": 40,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "swiglu_limit": 1.5,
        "index_n_heads": 2,
        "index_head_dim": 24,
        "index_block_size": 4,
        "index_topk_blocks": 3,
        "layer_types": ["full_attention", "indexed_attention", "indexed_attention"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
    },
}
DSPARK = {
    "dspark_block_size": 5,
    "dspark_markov_rank": 48,
    "dspark_noise_token_id": 0,
    "dspark_target_layer_ids": [0, 2],
}
# A family's name, a word, and what that changes
VARIANTS = {
    "deepseek_v4 dspark": DSPARK | {"compress_rate_hca": 128},
    "gemma4_text small": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 12,
        "vocab_size_per_layer_input": 259,
        "attention_k_eq_v": False,
        "enable_moe_block": False,
    },
}


def randomise(tensors):
    """Sizes at which every tensor matters. As in `tiny.write_model`, the last token still says most about the next."""
    for name, tensor in tensors.items():
        if name.endswith("A_log"):  # from heads that remember for a hundred tokens to those that forget at once
            tensor.copy_(torch.linspace(-5, 1, len(tensor)))
        elif name.endswith("tid2eid"):  # some tokens name an expert twice
            tensor.random_(7)
        elif re.search(r"(sinks|scale|layer_scalar)$", name):
            tensor.uniform_(0.5, 1.5)
        elif tensor.dim() == 1:
            tensor.copy_(0.1 * torch.randn_like(tensor) + (tensor if "norm" in name else 0))
        elif "embed_tokens" in name:
            tensor.normal_(std=0.5)
        else:
            tensor.normal_(std=(0.2 if re.search("(o|o_b|out|down)_proj", name) else 1.5) / tensor.shape[-1] ** 0.5)


def write_family(folder, family, dtype=torch.float32, shard="1GB", **changes):
    """A family with MTP layers gets one too, unless their count is 0."""
    changes, family = VARIANTS.get(family, {}) | changes, family.split()[0]
    folder, settings = Path(folder), json.loads(json.dumps(COMMON | FAMILIES[family] | changes))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    randomise(model.state_dict())
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    write_tokenizer(folder)
    if settings.get("num_nextn_predict_layers") and family in ("deepseek_v32", "glm_moe_dsa", "deepseek_v4"):
        edit_tensors(folder, lambda tensors: tensors.update(OwnDraft(model, randomise).stored(dtype)))
    elif settings.get("num_nextn_predict_layers") or settings.get("mtp_num_hidden_layers"):
        edit_tensors(folder, lambda tensors: tensors.update(stored_mtp(model, dtype)))
    return folder


def load_oracle(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def is_qwen(model):
    return model.config.model_type.startswith("qwen")


def mtp_oracle(model):
    """transformers' own MTP model, with the weights that `write_family` stores."""
    if is_qwen(model):
        model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    mtp = MtpModel(model, 1).float().eval()
    torch.manual_seed(1)
    tensors = mtp.layers[0].state_dict()
    randomise(tensors)
    tensors["eh_proj.weight"].mul_(0.2).add_(0.5 * torch.eye(*tensors["eh_proj.weight"].shape))
    return mtp


def stored_mtp(model, dtype):
    """That layer under DeepSeek's names, with its copies of the embedding and the output layer; or under Qwen's."""
    if is_qwen(model):
        own = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}
        parts = ((*name.split(".", 1), tensor) for name, tensor in mtp_oracle(model).layers[0].state_dict().items())
        return {
            f"mtp.{own.get(first, 'layers.0')}.{rest}": tensor.to(dtype, copy=True) for first, rest, tensor in parts
        }
    tensors = {"embed_tokens.weight": model.model.embed_tokens.weight, "shared_head.head.weight": model.lm_head.weight}
    for name, tensor in mtp_oracle(model).layers[0].state_dict().items():
        name = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        if name == "mlp.experts.gate_up_proj":
            for index, (gate, up) in enumerate(expert.chunk(2) for expert in tensor):
                tensors |= {f"mlp.experts.{index}.gate_proj.weight": gate, f"mlp.experts.{index}.up_proj.weight": up}
        elif name == "mlp.experts.down_proj":
            tensors |= {f"mlp.experts.{index}.down_proj.weight": down for index, down in enumerate(tensor)}
        else:
            tensors[name] = tensor
    prefix = f"model.layers.{model.config.num_hidden_layers}."
    return {prefix + name: tensor.detach().to(dtype, copy=True) for name, tensor in tensors.items()}


def edit_tensors(folder, change):
    """Let `change` alter the dictionary of an unsharded checkpoint's tensors."""
    path = Path(folder) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def edit_config(folder, *removed, **changes):
    path = Path(folder) / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(config | changes))
